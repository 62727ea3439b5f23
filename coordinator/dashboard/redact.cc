#include "coordinator/dashboard/redact.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>
#include <vector>

namespace lockstep {
namespace {

using namespace std::string_view_literals;

constexpr auto kNotFound = std::string_view::npos;
// Quotes and backslashes too, since the text may be JSON.
constexpr auto kWordDelimiters = " \t\r\n\"\\<>"sv;
constexpr std::array kSecretNames{"token"sv,  "password"sv, "passwd"sv,     "secret"sv,
                                  "apikey"sv, "api_key"sv,  "access_key"sv, "private_key"sv};
constexpr std::array kSecretPrefixes{"bearer "sv, "authorization: basic "sv};
// Each also in its escaped form, as inside a JSON string.
constexpr std::array kQuotedValueOpenings{R"(=")"sv,  R"(":")"sv,   R"(": ")"sv,
                                          R"(=\")"sv, R"(\":\")"sv, R"(\": \")"sv};

// Finds the spans of secrets. The text must be in lower case.
class SecretFinder {
 public:
  using Span = std::pair<size_t, size_t>;

  explicit SecretFinder(std::string_view text) : text_(text) {}

  std::vector<Span> FindSpans() && {
    ScanAfterMarker("://", &SecretFinder::ScanUrls);
    for (const std::string_view name : kSecretNames)
      ScanAfterMarker(name, &SecretFinder::ScanValue);
    for (const std::string_view prefix : kSecretPrefixes)
      ScanAfterMarker(prefix, &SecretFinder::ScanWord);
    std::ranges::sort(spans_);
    return std::move(spans_);
  }

 private:
  // `scan` returns the offset at which to continue, which keeps the search linear.
  void ScanAfterMarker(std::string_view marker, size_t (SecretFinder::*scan)(size_t)) {
    for (size_t at = text_.find(marker); at != kNotFound; at = text_.find(marker, at)) {
      at = (this->*scan)(at + marker.size());
    }
  }

  [[nodiscard]] size_t FindDelimiter(size_t from, std::string_view delimiters) const {
    return std::min(text_.find_first_of(delimiters, from), text_.size());
  }

  size_t AddSpan(size_t from, size_t end) {
    if (from < end) spans_.emplace_back(from, end);
    return end;
  }

  size_t ScanWord(size_t from) { return AddSpan(from, FindDelimiter(from, kWordDelimiters)); }

  size_t ScanUrls(size_t from) {
    const size_t end = FindDelimiter(from, kWordDelimiters);
    std::string_view remaining_text = text_.substr(from, end - from);
    if (const size_t query = remaining_text.find('?'); query != kNotFound)
      AddSpan(from + query + 1, end);
    // One word may contain several URLs.
    for (size_t next = 0; next != kNotFound;
         remaining_text.remove_prefix(next == kNotFound ? 0 : next + 3)) {
      next = remaining_text.find("://");
      const size_t start = end - remaining_text.size();
      AddSpan(start, start + GetUserInfoLength(remaining_text.substr(0, next)));
    }
    return end;
  }

  // `url` excludes the scheme. A password may contain '/', and a shard's path contains '@'.
  static size_t GetUserInfoLength(std::string_view url) {
    const size_t slash = url.find('/');
    const bool has_password = url.find(':') < slash && !HasPort(url.substr(0, slash));
    const size_t at = url.rfind('@', has_password ? kNotFound : slash);
    return at == kNotFound ? 0 : at;
  }

  static bool HasPort(std::string_view authority) {
    const std::string_view last = authority.substr(authority.rfind(':') + 1);
    return !last.empty() && last.find_first_not_of("0123456789") == kNotFound;
  }

  size_t ScanValue(size_t from) {
    for (const std::string_view opening : kQuotedValueOpenings) {
      if (!text_.substr(from).starts_with(opening)) continue;
      from += opening.size();
      return AddSpan(from, FindDelimiter(from, opening.contains('\\') ? "\\\"" : "\""));
    }
    return text_.substr(from).starts_with('=') ? ScanWord(from + 1) : from;
  }

  const std::string_view text_;
  std::vector<Span> spans_;
};

}  // namespace

std::string RedactSecrets(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  std::string redacted;
  size_t position = 0;
  for (const auto& [from, end] : SecretFinder(lower).FindSpans()) {
    if (from >= position)
      redacted.append(text.substr(position, from - position)).append("(hidden)");
    position = std::max(position, end);
  }
  return redacted.append(text.substr(position));
}

}  // namespace lockstep
