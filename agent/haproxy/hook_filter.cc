#include "agent/haproxy/hook_filter.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cctype>
#include <set>

#include "common/base/text.h"
#include "common/runtime/url.h"

namespace lockstep {
namespace {

// libcurl rejects the placeholder as a host, so it is parsed as this reserved name.
constexpr std::string_view kBackendUrlPlaceholder = "{backend}";
constexpr std::string_view kBackendPlaceholderHost = "backend.invalid";

// Servers differ in how they normalize a target, so these accept what any common one would.
constexpr const char* kOriginPattern =
    R"((?:[a-z][a-z0-9+.-]*+:(?://[^/?#]*+|/{3,}+[^/?#]*+|(?!//)))?(?:[/\\]{2,}+[^/\\?#]*+)?)";
constexpr const char* kSeparatorPattern = R"((?:[/\\]|%(?:25)*(?:2f|5c)))";
constexpr const char* kDotPattern = R"((?:\.|%(?:25)*2e))";
constexpr const char* kParametersPattern = R"((?:(?:;|%(?:25)*3b)[^/?#]*+))";
constexpr const char* kTerminatorPattern = R"([?#;]|%(?:25)*(?:00|09|0a|0d|20|23|3b|3f)|$)";

// Matches `text` with each byte literal or percent-encoded any number of times.
std::string BuildTextPattern(const std::string& text) {
  std::string pattern;
  for (const unsigned char byte : text) {
    pattern += fmt::format(R"((?:\x{:02x}|%(?:25)*(?:{:02x}|{:02x})))", byte, std::tolower(byte),
                           std::toupper(byte));
  }
  return pattern;
}

// Matches a path that consists of `segments`, or begins with them.
std::string BuildPathPattern(const std::vector<std::string>& segments) {
  const std::string ignored_text_pattern =
      fmt::format("(?:{}|{}|{}(?={}|;))*+", kSeparatorPattern, kParametersPattern, kDotPattern,
                  kSeparatorPattern);
  std::string direct_path_pattern = kOriginPattern;
  // A regular expression cannot resolve "..", so with one the segments may have others between.
  std::string dot_dot_path_pattern = fmt::format("(?=[^?]*?{0}{0})", kDotPattern);
  for (const std::string& segment : segments) {
    const std::string pattern = fmt::format("{}(?={}|{})", BuildTextPattern(segment),
                                            kSeparatorPattern, kTerminatorPattern);
    direct_path_pattern += ignored_text_pattern + pattern;
    dot_dot_path_pattern += fmt::format("(?>[^?]*?{}{})", kSeparatorPattern, pattern);
  }
  return direct_path_pattern + "|" + dot_dot_path_pattern;
}

// Returns "" if the endpoint is indistinguishable from the service's root.
std::string BuildEndpointPattern(const std::string& path, const std::string& query) {
  std::vector<std::string> segments;
  for (const std::string& segment : Split(DecodePercentEscapes(path), '/')) {
    const std::string name = segment.substr(0, segment.find(';'));
    if (!name.empty()) segments.push_back(name);
  }
  if (!segments.empty()) return BuildPathPattern(segments);
  const std::string parameter = DecodePercentEscapes(query.substr(0, query.find('&')));
  if (parameter.empty()) return "";
  return fmt::format(R"([^?]*+.*?[?&;]{}(?:[&;#=]|$))", BuildTextPattern(parameter));
}

}  // namespace

std::string BuildAllowedTargetPattern(const std::vector<std::string>& hook_urls,
                                      std::optional<int> backend_port) {
  std::set<std::string> patterns;
  for (std::string text : hook_urls) {
    if (const size_t index = text.find(kBackendUrlPlaceholder); index != std::string::npos)
      text.replace(index, kBackendUrlPlaceholder.size(), kBackendPlaceholderHost);
    const Url url(text);
    const bool is_on_backend_port =
        backend_port && url.GetPart(CURLUPART_PORT) == std::to_string(*backend_port);
    if (!is_on_backend_port && url.GetPart(CURLUPART_HOST) != kBackendPlaceholderHost) continue;
    patterns.insert(
        BuildEndpointPattern(url.GetPart(CURLUPART_PATH), url.GetPart(CURLUPART_QUERY)));
  }
  patterns.erase("");
  return patterns.empty() ? "" : fmt::format("^(?!{})", fmt::join(patterns, "|"));
}

}  // namespace lockstep
