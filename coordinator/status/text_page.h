// Lines of text with priorities, so that a small terminal can omit the least important ones.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Lines with higher values are omitted first. Values above kPriorityDetail are allowed.
enum LinePriority : int {
  kPriorityAlert,         // The heading above a blocker or a failure.
  kPriorityActionNeeded,  // Needs operator action.
  // A blocker that needs no action, or a failed node. Wide lines up to this value are wrapped; the
  // others are truncated.
  kPriorityWarning,
  kPriorityHeading,
  kPrioritySummary,
  kPriorityActivity,
  kPriorityDetail,
};

struct ScreenSize {
  size_t rows = 0;
  size_t columns = 0;
  bool operator==(const ScreenSize&) const = default;
};

class TextPage {
 public:
  // Adds each line of `text`, which has no final newline.
  void AddLines(LinePriority priority, std::string_view text);

  // Returns all lines, each terminated by a newline.
  [[nodiscard]] std::string ToString() const;

  // Returns printable rows in their original order. The last row counts omitted lines, if any.
  [[nodiscard]] std::vector<std::string> FitToScreen(ScreenSize size) const;

 private:
  struct Line {
    LinePriority priority;
    std::string text;
  };

  std::vector<Line> lines_;
};

// Makes `line` printable, and truncates it with an ellipsis if it is wider than `columns`.
std::string TruncateLine(std::string_view line, size_t columns);

}  // namespace lockstep
