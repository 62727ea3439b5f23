#include "coordinator/status/text_page.h"

#include <fmt/core.h>

#include <algorithm>
#include <clocale>
#include <cwchar>
#include <numeric>

#include "common/base/error.h"
#include "common/base/text.h"

namespace lockstep {
namespace {

constexpr size_t kMaxRowsPerLine = 6;

// Returns how many bytes of `text` fit in `columns`. Never splits a character or a combining mark.
size_t CountFittingBytes(std::string_view text, size_t columns) {
  // The output is UTF-8 regardless of the user's locale.
  static const auto utf8 = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  if (!utf8) ThrowFailure("the system lacks the C.UTF-8 locale");
  auto* const previous_locale = ::uselocale(utf8);
  size_t bytes = 0;
  for (size_t used_columns = 0; bytes < text.size();) {
    std::mbstate_t state{};
    wchar_t character = L'?';
    const size_t length = std::mbrtowc(&character, &text[bytes], text.size() - bytes, &state);
    const int width = ::wcwidth(character);
    used_columns += width < 0 ? 2 : width;  // A character unknown to the C library may be wide.
    if (used_columns > columns) break;
    bytes += length == 0 || length > text.size() ? 1 : length;
  }
  ::uselocale(previous_locale);
  return bytes;
}

std::string SanitizeLine(std::string_view line) {
  return Join(Split(MakePrintable(line), '\t'), "    ");
}

// Breaks at spaces where possible. Truncates row number `max_rows`.
std::vector<std::string> WrapLine(std::string_view line, size_t columns, size_t max_rows) {
  std::vector<std::string> rows;
  std::string remaining_text = SanitizeLine(line);
  const size_t indent = std::min(remaining_text.find_first_not_of(' '), columns) + 2;
  while (rows.size() + 1 < max_rows) {
    const size_t fitting_bytes = CountFittingBytes(remaining_text, columns);
    if (fitting_bytes == remaining_text.size() || fitting_bytes <= indent) break;
    const size_t space = remaining_text.rfind(' ', fitting_bytes);
    const bool at_space = space != std::string::npos && space > indent;
    rows.push_back(remaining_text.substr(0, at_space ? space : fitting_bytes));
    remaining_text.replace(0, at_space ? space + 1 : fitting_bytes, indent, ' ');
  }
  rows.push_back(TruncateLine(remaining_text, columns));
  return rows;
}

}  // namespace

std::string TruncateLine(std::string_view line, size_t columns) {
  std::string text = SanitizeLine(line);
  if (CountFittingBytes(text, columns) == text.size()) return text;
  return columns == 0 ? "" : text.substr(0, CountFittingBytes(text, columns - 1)) + "…";
}

void TextPage::AddLines(LinePriority priority, std::string_view text) {
  for (std::string& line : Split(text, '\n')) lines_.push_back({priority, std::move(line)});
}

std::string TextPage::ToString() const {
  std::string text;
  for (const Line& line : lines_) text.append(line.text).append("\n");
  return text;
}

std::vector<std::string> TextPage::FitToScreen(ScreenSize size) const {
  if (size.rows == 0) return {};
  std::vector<size_t> by_priority(lines_.size());
  std::iota(by_priority.begin(), by_priority.end(), 0);
  std::ranges::stable_sort(by_priority, {}, [&](size_t i) { return lines_[i].priority; });
  const auto is_urgent = [&](size_t i) { return lines_[i].priority <= kPriorityWarning; };

  // Every urgent line gets one row before any gets a second. Other lines get the remaining rows.
  std::vector<size_t> heights(lines_.size());
  const auto allocate_rows = [&](size_t free_rows) {
    std::ranges::fill(heights, 0);
    const auto grow = [&](size_t i, size_t height) {
      const size_t added_rows = std::min(free_rows, height - heights[i]);
      heights[i] += added_rows;
      free_rows -= added_rows;
    };
    for (const size_t i : by_priority) grow(i, is_urgent(i) ? 1 : 0);
    for (const size_t i : by_priority) {
      if (free_rows == 0) break;
      grow(i, is_urgent(i) ? WrapLine(lines_[i].text, size.columns, kMaxRowsPerLine).size() : 1);
    }
    return static_cast<size_t>(std::ranges::count(heights, 0));
  };
  size_t hidden_count = allocate_rows(size.rows);
  if (hidden_count > 0) hidden_count = allocate_rows(size.rows - 1);

  std::vector<std::string> rows;
  size_t hidden_urgent_count = 0;
  for (size_t i = 0; i < lines_.size(); ++i) {
    if (heights[i] == 0) {
      hidden_urgent_count += is_urgent(i) ? 1 : 0;
    } else {
      rows.append_range(WrapLine(lines_[i].text, size.columns, heights[i]));
    }
  }
  if (hidden_count > 0) {
    const std::string urgent_suffix =
        hidden_urgent_count ? fmt::format(" ({} urgent)", hidden_urgent_count) : "";
    rows.push_back(TruncateLine(fmt::format("… {}{} not shown; run without --watch for all",
                                            FormatCount(hidden_count, "line"), urgent_suffix),
                                size.columns));
  }
  return rows;
}

}  // namespace lockstep
