#include "sdk/cache/net/url.h"

#include <curl/curl.h>

#include <memory>

#include "common/base/error.h"
#include "common/base/text.h"

namespace lockstep::cache::internal {

Url ParseUrl(const std::string& text, int default_port) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url_handle(curl_url(),
                                                                       curl_url_cleanup);
  const CURLUcode parse_status =
      curl_url_set(url_handle.get(), CURLUPART_URL, text.c_str(), CURLU_NON_SUPPORT_SCHEME);
  if (parse_status != CURLUE_OK)
    ThrowInvalidInput("the URL is malformed: {}", curl_url_strerror(parse_status));
  const auto get_part = [&](CURLUPart part) {
    char* value = nullptr;
    const CURLUcode code = curl_url_get(url_handle.get(), part, &value, CURLU_URLDECODE);
    const std::unique_ptr<char, decltype(&curl_free)> value_owner(value, curl_free);
    if (code == CURLUE_URLDECODE) ThrowInvalidInput("the URL has an escaped control character");
    return std::string(value ? value : "");
  };

  // Text after an unescaped / ? or # in a password would be parsed as the host or the path.
  const std::string path = get_part(CURLUPART_PATH);
  if (!get_part(CURLUPART_FRAGMENT).empty() ||
      (path + get_part(CURLUPART_QUERY)).find('@') != text.npos) {
    ThrowInvalidInput("the URL is malformed: escape any / ? # or @ in its password");
  }
  std::string host = get_part(CURLUPART_HOST);
  if (host.starts_with('[')) host = host.substr(1, host.size() - 2);
  const std::string port = get_part(CURLUPART_PORT);
  Url url{.user = get_part(CURLUPART_USER),
          .password = get_part(CURLUPART_PASSWORD),
          .address = {host, port.empty() ? default_port : std::stoi(port)},
          .path = path.empty() ? "" : path.substr(1)};

  constexpr std::string_view kSeedPrefix = "seed=";
  for (const std::string& parameter : Split(get_part(CURLUPART_QUERY), '&')) {
    if (parameter.empty()) continue;
    if (!parameter.starts_with(kSeedPrefix))
      ThrowInvalidInput("the URL has a parameter other than seed");
    url.seeds.push_back(
        ParseUrl("tcp://" + parameter.substr(kSeedPrefix.size()), default_port).address);
  }
  return url;
}

}  // namespace lockstep::cache::internal
