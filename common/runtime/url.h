// Parses and decodes HTTP URLs with libcurl, which the including library must link. Pure.
#pragma once

#include <curl/curl.h>

#include <memory>
#include <string>

#include "common/base/error.h"

namespace lockstep {

using CurlString = std::unique_ptr<char, decltype(&curl_free)>;

class Url {
 public:
  explicit Url(const std::string& text)
      : status_(curl_url_set(handle_.get(), CURLUPART_URL, text.c_str(), 0)) {}

  [[nodiscard]] CURLUcode status() const { return status_; }

  // Returns "" if `part` is absent or the URL is malformed. The port defaults to the scheme's.
  [[nodiscard]] std::string GetPart(CURLUPart part) const {
    char* text = nullptr;
    if (status_ == CURLUE_OK) curl_url_get(handle_.get(), part, &text, CURLU_DEFAULT_PORT);
    return text ? CurlString(text, &curl_free).get() : "";
  }

 private:
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> handle_{curl_url(), &curl_url_cleanup};
  const CURLUcode status_;
};

// Throws unless `status` is CURLUE_OK. The message omits the URL, which may contain a password.
inline void CheckUrlStatus(CURLUcode status) {
  if (status != CURLUE_OK) ThrowInvalidInput("the URL is malformed: {}", curl_url_strerror(status));
}

inline std::string DecodePercentEscapes(const std::string& text) {
  int length = 0;
  const CurlString decoded(curl_easy_unescape(nullptr, text.c_str(), 0, &length), &curl_free);
  return {decoded.get(), static_cast<size_t>(length)};
}

}  // namespace lockstep
