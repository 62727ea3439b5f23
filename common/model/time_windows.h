// Weekly time windows in which swaps may start, such as "Mon-Fri 09:00-17:00 Europe/Berlin".
// Reads this machine's time zone database.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/units.h"

namespace lockstep {

// Returns `text`. Throws if it is malformed or names a time zone that this machine lacks.
std::string CheckWindow(const std::string& text);

struct WindowState {
  bool open = true;
  std::optional<WallTime> next_change;  // When `open` changes; nullopt if never.
  std::string parse_error;  // Set if a window cannot be parsed here. That window counts as closed.
};

// Always open if `windows` is empty. Times are local to each window's time zone, so a window
// follows daylight saving time.
WindowState GetWindowState(const std::vector<std::string>& windows, WallTime now);

}  // namespace lockstep
