// Standard output for CLI commands. Not thread-safe.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Sanitizes control characters. Throws on a write error, except for a closed pipe or terminal.
void Print(std::string_view text);

// Timestamped lines and, on a terminal, a footer that is redrawn below them.
class Console {
 public:
  Console();
  ~Console() { SetFooter({}); }

  void Log(const std::string& line);

  // Does nothing unless standard output is a terminal that supports cursor movement.
  void SetFooter(std::vector<std::string> lines);

  // The usable column count, or zero unless the terminal supports cursor movement.
  [[nodiscard]] size_t width() const;

 private:
  bool can_redraw_;
  std::vector<std::string> footer_;
};

}  // namespace lockstep
