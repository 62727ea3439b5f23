#include "coordinator/client/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "common/base/files.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace lockstep {

void Print(std::string_view text) {
  const bool written =
      std::fputs(MakePrintable(text).c_str(), stdout) >= 0 && std::fflush(stdout) == 0;
  if (!written && errno != EPIPE && errno != EIO) ThrowFileError("write to", "standard output");
}

Console::Console() {
  const char* const terminal = std::getenv("TERM");
  can_redraw_ = ::isatty(STDOUT_FILENO) == 1 && terminal && std::string_view(terminal) != "dumb";
}

void Console::Log(const std::string& line) {
  std::vector<std::string> footer = footer_;
  SetFooter({});
  const std::string time = FormatTime(GetWallTime(), "%H:%M:%SZ ");
  Print(time + Indent(line, std::string(time.size(), ' ')).substr(time.size()) + "\n");
  SetFooter(std::move(footer));
}

void Console::SetFooter(std::vector<std::string> lines) {
  if (!can_redraw_ || lines == footer_) return;
  // Move the cursor to the start of the old footer, then erase to the end of the screen.
  if (!footer_.empty()) std::printf("\r\x1b[%zuA\x1b[J", footer_.size());
  footer_ = std::move(lines);
  for (const std::string& line : footer_) std::puts(MakePrintable(line).c_str());
  std::fflush(stdout);
}

size_t Console::width() const {
  winsize size{};
  if (!can_redraw_ || ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0) return 0;
  return size.ws_col == 0 ? 79 : size.ws_col - 1;
}

}  // namespace lockstep
