#include "common/artifact/location.h"

#include <algorithm>
#include <cctype>

#include "common/base/text.h"
#include "common/runtime/url.h"

namespace lockstep {
namespace {

constexpr std::string_view kSchemeEnd = "://";

size_t FindHostStart(std::string_view url) { return url.find(kSchemeEnd) + kSchemeEnd.size(); }

bool HasOnlyAlphanumericsAnd(std::string_view text, std::string_view punctuation) {
  return !text.empty() && std::ranges::all_of(text, [&](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) || punctuation.contains(c);
  });
}

// Percent-encodes everything except letters, digits, "-._~" and "/".
std::string EscapePath(std::string_view path) {
  std::vector<std::string> names = Split(path, '/');
  for (std::string& name : names) {
    name = CurlString(curl_easy_escape(nullptr, name.c_str(), 0), &curl_free).get();
  }
  return Join(names, "/");
}

}  // namespace

Scheme GetScheme(std::string_view location) {
  const size_t end = location.find(kSchemeEnd);
  const std::string_view scheme = location.substr(0, end);
  if (end == std::string_view::npos || !HasOnlyAlphanumericsAnd(scheme, "+-."))
    return Scheme::kPath;
  if (scheme == "http" || scheme == "https") return Scheme::kHttp;
  return scheme == "s3" ? Scheme::kS3 : Scheme::kCustom;
}

// Only an HTTP URL goes to libcurl, which would reject valid S3 keys and fetch hook locations.
std::string ValidateSourceUrl(std::string url) {
  const std::string host = Split(url.substr(FindHostStart(url)), '/').front();
  const Scheme scheme = GetScheme(url);
  // A password may contain a slash, which would hide the '@'. So a colon must precede a numeric
  // port.
  const size_t colon = host.ends_with(']') ? std::string::npos : host.rfind(':');
  const bool has_invalid_port =
      colon != std::string::npos &&
      host.find_first_not_of("0123456789", colon + 1) != std::string::npos;
  if (host.contains('@') || has_invalid_port ||
      (scheme != Scheme::kS3 && url.find_first_of("?#") != std::string::npos)) {
    ThrowInvalidInput(
        "a URL may have no user, password, query or fragment, since ZooKeeper would show it to "
        "every reader. Put the agents' secrets in ~/.netrc, their S3 settings or a fetch hook");
  }
  if (scheme == Scheme::kS3 && !HasOnlyAlphanumericsAnd(host, "._-")) {
    ThrowInvalidInput("{} is not a valid bucket name; write s3://BUCKET/KEY", Quote(host));
  }
  if (scheme == Scheme::kHttp) {
    CheckUrlStatus(Url(url).status());
    // libcurl takes the "a" in http:///a as the host.
    if (host.empty()) CheckUrlStatus(CURLUE_NO_HOST);
  }
  while (url.size() > FindHostStart(url) && url.ends_with('/')) url.pop_back();
  return url;
}

std::string JoinLocation(const std::string& location, std::string_view path) {
  if (path.empty()) return location;
  return fmt::format("{}/{}", location,
                     GetScheme(location) == Scheme::kHttp ? EscapePath(path) : std::string(path));
}

std::string GetParentLocation(const std::string& location) {
  const size_t slash = location.rfind('/');
  if (GetScheme(location) != Scheme::kPath && slash < FindHostStart(location)) return "";
  return location.substr(0, slash);
}

std::string GetBaseName(const std::string& location) {
  const std::string name = location.substr(location.rfind('/') + 1);
  return GetScheme(location) == Scheme::kHttp ? DecodePercentEscapes(name) : name;
}

}  // namespace lockstep
