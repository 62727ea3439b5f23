#include "common/routing/names.h"

#include <algorithm>
#include <charconv>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/routing/routing_config.h"

namespace lockstep {
namespace {

constexpr size_t kMaxNameLength = 100;
constexpr size_t kMaxHostLength = 253;

bool IsAlphanumeric(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
}

bool IsAlphanumericOr(std::string_view text, std::string_view punctuation, size_t max_length) {
  return !text.empty() && text.size() <= max_length && std::ranges::all_of(text, [&](char c) {
    return IsAlphanumeric(c) || punctuation.contains(c);
  });
}

}  // namespace

bool IsValidName(std::string_view text) {
  return IsAlphanumericOr(text, "._-", kMaxNameLength) && IsAlphanumeric(text.front());
}

bool IsValidVersion(std::string_view text) {
  return IsAlphanumericOr(text, "._-:+", kMaxNameLength) && IsAlphanumeric(text.front());
}

std::string CheckName(std::string_view kind, std::string_view text) {
  if (!IsValidName(text)) {
    ThrowInvalidInput(
        "{} is not a safe {} name; use up to {} ASCII letters, digits, '.', '_' and '-', starting "
        "with a letter or digit",
        Quote(text), kind, kMaxNameLength);
  }
  return std::string(text);
}

std::string CheckDatasetName(std::string_view text) {
  if (text == kRoutingConfigFileName) {
    ThrowInvalidInput("{} is not a safe dataset name; each data directory has a file of that name",
                      Quote(text));
  }
  return CheckName("dataset", text);
}

std::string CheckVersion(std::string_view text) {
  if (!IsValidVersion(text)) {
    ThrowInvalidInput(
        "{} is not a safe version label; use up to {} ASCII letters, digits, '.', '_', '-', ':' "
        "and '+', starting with a letter or digit",
        Quote(text), kMaxNameLength);
  }
  return std::string(text);
}

int ParseInteger(std::string_view text, int min_value, int max_value) {
  int number = 0;
  const char* const end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end || number < min_value || number > max_value) {
    ThrowInvalidInput("{} is not a whole number from {} to {}", Quote(text), min_value, max_value);
  }
  return number;
}

std::string ShardName(std::string_view service, int shard) {
  return fmt::format("{}@{}", service, shard);
}

std::string StripShardSuffix(std::string_view service) {
  return std::string(service.substr(0, service.find('@')));
}

std::string CheckServiceName(std::string_view text) {
  const std::string base = CheckName("service", StripShardSuffix(text));
  if (base == text) return std::string(text);
  return ShardName(base, ParseInteger(text.substr(base.size() + 1), 0, kMaxShards - 1));
}

std::string FormatAddress(const Address& address) {
  const bool ipv6 = address.host.contains(':');
  return fmt::format("{}{}{}:{}", ipv6 ? "[" : "", address.host, ipv6 ? "]" : "", address.port);
}

Address ParseLocalAddress(std::string_view text) {
  if (text.find_first_not_of("0123456789") != std::string_view::npos) return ParseAddress(text);
  return {"127.0.0.1", ParseInteger(text, 1, 65535)};
}

Address ParseAddress(std::string_view text) {
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const std::string_view digits = colon == std::string_view::npos ? "" : text.substr(colon + 1);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);

  int port = 0;
  const char* const end = digits.data() + digits.size();
  if (std::from_chars(digits.data(), end, port).ptr != end || port < 1 || port > 65535 ||
      !IsAlphanumericOr(host, bracketed ? ":." : "._-", kMaxHostLength)) {
    ThrowInvalidInput("{} is not an address; write HOST:PORT, such as 127.0.0.1:8080", Quote(text));
  }
  return {std::string(host), port};
}

}  // namespace lockstep
