// String helpers for log lines, error messages and terminal output. Pure.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Removes carriage returns, and replaces invalid UTF-8 and control characters other than newline
// and tab with '?', so that `text` cannot inject terminal escape sequences.
std::string MakePrintable(std::string_view text);

// Returns `text` escaped and in double quotes, truncated to 120 bytes.
std::string Quote(std::string_view text);

std::string Join(const std::vector<std::string>& parts, std::string_view separator);
std::vector<std::string> Split(std::string_view text, char separator);
std::string Indent(std::string_view text, std::string_view prefix);

// Returns a list such as "a, b, c, d and 7 more".
std::string FormatTruncatedList(const std::vector<std::string>& names);

// Returns "1 node", "2 nodes" and so on.
std::string FormatCount(size_t count, std::string_view noun);

// Returns a message such as: unknown key "cals"; did you mean "calls"?
std::string DescribeUnknownName(std::string_view kind, std::string_view unknown_name,
                                const std::vector<std::string>& known_names);

template <typename Map>
std::vector<std::string> GetKeys(const Map& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& entry : map) keys.push_back(entry.first);
  return keys;
}

}  // namespace lockstep
