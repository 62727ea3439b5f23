#include "common/base/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

namespace lockstep {
namespace {

constexpr size_t kMaxQuotedBytes = 120;

size_t ComputeEditDistance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char character : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t substitution_cost = diagonal + (character == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({substitution_cost, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

struct DecodedCharacter {
  char32_t code_point = 0;
  size_t byte_count = 1;
};

// Decodes a byte that does not start a valid UTF-8 sequence as NUL.
DecodedCharacter DecodeFirstCharacter(std::string_view text) {
  const auto lead_byte = static_cast<unsigned char>(text.front());
  const size_t byte_count = std::countl_one(lead_byte);
  if (byte_count == 0) return {lead_byte};
  if (byte_count == 1 || byte_count > std::min<size_t>(4, text.size())) return {};
  char32_t code_point = lead_byte & (0x7f >> byte_count);
  for (const char next : text.substr(1, byte_count - 1)) {
    if ((next & 0xc0) != 0x80) return {};
    code_point = (code_point << 6) | (next & 0x3f);
  }
  constexpr std::array<char32_t, 5> kMinCodePoints{0, 0, 0x80, 0x800, 0x10000};
  const bool valid = code_point >= kMinCodePoints[byte_count] && code_point <= 0x10ffff &&
                     (code_point < 0xd800 || code_point > 0xdfff);
  return valid ? DecodedCharacter{code_point, byte_count} : DecodedCharacter{};
}

// Includes Unicode's line separators and bidirectional control characters.
bool IsControl(char32_t code_point) {
  return (code_point < ' ' && code_point != '\n' && code_point != '\t') ||
         (code_point >= 0x7f && code_point <= 0x9f) ||
         (code_point >= 0x2028 && code_point <= 0x202e) ||
         (code_point >= 0x2066 && code_point <= 0x2069);
}

}  // namespace

std::string MakePrintable(std::string_view text) {
  std::string result(text);
  std::erase(result, '\r');
  for (size_t offset = 0; offset < result.size();) {
    const DecodedCharacter next = DecodeFirstCharacter(std::string_view(result).substr(offset));
    if (IsControl(next.code_point)) result.replace(offset, next.byte_count, next.byte_count, '?');
    offset += next.byte_count;
  }
  return result;
}

std::string Quote(std::string_view text) {
  return fmt::format("{:?}{}", text.substr(0, kMaxQuotedBytes),
                     text.size() > kMaxQuotedBytes ? "..." : "");
}

std::string Join(const std::vector<std::string>& parts, std::string_view separator) {
  return fmt::to_string(fmt::join(parts, separator));
}

std::vector<std::string> Split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (size_t end = 0; end != std::string_view::npos; text.remove_prefix(end + 1)) {
    end = text.find(separator);
    parts.emplace_back(text.substr(0, end));
  }
  return parts;
}

std::string Indent(std::string_view text, std::string_view prefix) {
  return std::string(prefix) + Join(Split(text, '\n'), "\n" + std::string(prefix));
}

std::string FormatTruncatedList(const std::vector<std::string>& names) {
  constexpr size_t kMaxShownNames = 4;
  if (names.size() <= kMaxShownNames) return Join(names, ", ");
  return fmt::format("{} and {} more",
                     fmt::join(names.begin(), names.begin() + kMaxShownNames, ", "),
                     names.size() - kMaxShownNames);
}

std::string FormatCount(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string DescribeUnknownName(std::string_view kind, std::string_view unknown_name,
                                const std::vector<std::string>& known_names) {
  std::string message = fmt::format("unknown {} {}", kind, Quote(unknown_name));
  if (known_names.empty()) return message;
  const auto get_distance = [&](const std::string& name) {
    return ComputeEditDistance(unknown_name.substr(0, kMaxQuotedBytes), name);
  };
  const std::string& nearest = *std::ranges::min_element(known_names, {}, get_distance);
  if (get_distance(nearest) * 2 <= std::max(unknown_name.size(), nearest.size())) {
    return fmt::format("{}; did you mean {}?", message, Quote(nearest));
  }
  return fmt::format("{}; the closest match is {}", message, Quote(nearest));
}

}  // namespace lockstep
