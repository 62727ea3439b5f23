// `status`, `history` and `tree`, which print the state in ZooKeeper once or, with --watch, on each
// change.
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/asio/signal_set.hpp>
#include <csignal>
#include <cstdlib>

#include "common/base/text.h"
#include "common/routing/names.h"
#include "common/storage/schema.h"
#include "coordinator/cli/commands.h"
#include "coordinator/client/blocking_client.h"
#include "coordinator/client/console.h"
#include "coordinator/status/render.h"
#include "coordinator/status/standby_note.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;

constexpr Duration kRedrawInterval = 1s;
constexpr Duration kMinRefreshInterval = 200ms;
constexpr Duration kMaxRefreshInterval = 10s;  // A time window opens without a znode change.
constexpr size_t kMaxOutputBytesPerMs = 1000;
constexpr int kMaxTreeDepth = 32;
constexpr size_t kMaxValuePreviewBytes = 100;

// Limits rendering to a tenth of the elapsed time, and output to one megabyte per second.
Duration ComputeRefreshDelay(Instant::duration render_time, size_t printed_bytes) {
  return std::clamp(std::max(std::chrono::ceil<Duration>(render_time * 9),
                             Duration(printed_bytes / kMaxOutputBytesPerMs)),
                    kMinRefreshInterval, kMaxRefreshInterval);
}

// A write would also detect this, but only at the next change.
bool IsStdoutClosed() {
  pollfd output{.fd = STDOUT_FILENO};
  return ::poll(&output, 1, 0) > 0;
}

// Alternate screen, hidden cursor, no line wrapping. Without wrapping, a character that is wider
// than computed corrupts at most one row.
constexpr std::string_view kEnterAlternateScreen = "\x1b[?1049h\x1b[?25l\x1b[?7l";
constexpr std::string_view kLeaveAlternateScreen = "\x1b[?7h\x1b[?25h\x1b[?1049l";

// Ignores write errors, since the terminal may have closed.
void WriteToTerminal(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(STDOUT_FILENO, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return;
    if (written > 0) bytes.remove_prefix(written);
  }
}

// Full-screen output on the terminal's alternate screen. Restores the terminal's content on
// destruction, and before Ctrl-Z or Ctrl-\ takes effect.
class TerminalScreen {
 public:
  explicit TerminalScreen(AsioLoop& loop) : signals_(loop.context(), SIGWINCH, SIGTSTP, SIGQUIT) {
    AwaitSignal();
    WriteToTerminal(kEnterAlternateScreen);
  }
  ~TerminalScreen() { WriteToTerminal(kLeaveAlternateScreen); }

  // Draws `banner` in the first row, and as much of `page` as fits below it.
  void Draw(const std::string& banner, bool highlight_banner, const TextPage& page) {
    needs_redraw_ = false;
    winsize size{};
    ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    const size_t row_count = size.ws_row == 0 ? 24 : size.ws_row;
    const size_t column_count = Console().width();
    std::vector<std::string> rows = page.FitToScreen({row_count - 1, column_count});
    rows.insert(rows.begin(),
                (highlight_banner ? "\x1b[1;7m" : "") + TruncateLine(banner, column_count));
    std::string bytes;
    for (size_t i = 0; i < rows.size(); ++i)
      bytes += fmt::format("\x1b[{};1H{}\x1b[m\x1b[K", i + 1, rows[i]);
    // With the cursor at the top, an echoed Enter does not scroll the screen.
    WriteToTerminal(bytes + "\x1b[J\x1b[H");
  }

  // True from a resize or a return from Ctrl-Z until the next Draw.
  [[nodiscard]] bool needs_redraw() const { return needs_redraw_; }

 private:
  void AwaitSignal() {
    signals_.async_wait(lifetime_.Guard([this](const boost::system::error_code& error, int signal) {
      if (error) return;
      if (signal != SIGWINCH) {
        WriteToTerminal(kLeaveAlternateScreen);
        signals_.remove(signal);
        std::raise(signal);
        signals_.add(signal);
        WriteToTerminal(kEnterAlternateScreen);
      }
      needs_redraw_ = true;
      AwaitSignal();
    }));
  }

  boost::asio::signal_set signals_;
  bool needs_redraw_ = false;
  Lifetime lifetime_;
};

// Called only while the mirror is synchronized. Must not block.
using PageBuilder = std::function<TextPage()>;

// Renders a page again whenever the mirror changes.
// Runs until the user interrupts or standard output is closed. Survives any ZooKeeper outage after
// the first connection. With `json`, the page must be one line with a non-empty JSON object.
class WatchLoop {
 public:
  WatchLoop(BlockingClient& client, PageBuilder build_page, bool json = false)
      : client_(client),
        loop_(client.loop()),
        mirror_(client.Synchronize().znodes()),
        build_page_(std::move(build_page)),
        json_(json) {
    const char* const no_color = std::getenv("NO_COLOR");
    // With no screen to restore, keep the default signal action, which also ends a blocked write.
    if (json || Console().width() == 0 || (no_color && *no_color)) return;
    loop_.CatchInterrupts();
    screen_.emplace(loop_);
  }

  ExitCode Run() {
    while (!loop_.interrupted()) {
      if (IsStdoutClosed()) return ExitCode::kSuccess;
      UpdateConnectionState();
      if (loop_.Now() >= last_refresh_time_ + kMaxRefreshInterval) is_stale_ = true;
      if (IsRefreshDue()) Refresh();
      if (screen_) Draw();
      const Duration delay = std::chrono::ceil<Duration>(next_refresh_time_ - loop_.Now());
      loop_.RunUntil([&] { return ShouldWake(); },
                     delay > 0ms ? std::min(delay, kRedrawInterval) : kRedrawInterval);
    }
    return ExitCode::kInterrupted;
  }

 private:
  bool IsRefreshDue() {
    if (client_.ConsumeChange()) is_stale_ = true;
    if (mirror_.is_synchronized()) last_sync_time_ = loop_.Now();
    return is_stale_ && mirror_.is_synchronized() && loop_.Now() >= next_refresh_time_;
  }

  bool ShouldWake() {
    return IsRefreshDue() || loop_.interrupted() ||
           client_.session().connected() == disconnect_time_.has_value() ||
           (screen_ && screen_->needs_redraw());
  }

  void UpdateConnectionState() {
    if (client_.session().connected()) return disconnect_time_.reset();
    if (disconnect_time_) return;
    disconnect_time_ = loop_.Now();
    if (std::exchange(was_disconnected_, true) || screen_) return;
    const std::string now = FormatTime(loop_.WallTimeNow());
    Print(json_ ? fmt::format("{{\"at\": \"{}\",\"connected\": false}}\n", now)
                : fmt::format("--- {} lost contact with ZooKeeper at {}; still trying\n", now,
                              client_.session().options().address));
  }

  void Refresh() {
    const Instant start_time = loop_.Now();
    page_ = build_page_();
    std::string text = page_.ToString();
    const bool reconnected = std::exchange(was_disconnected_, false);
    const bool changed = text != text_;
    text_ = std::move(text);
    if (changed) last_change_time_ = start_time;
    const Instant::duration render_time = loop_.Now() - start_time;
    const size_t printed_bytes = !screen_ && (changed || reconnected) ? PrintPage(reconnected) : 0;
    is_stale_ = false;
    last_refresh_time_ = loop_.Now();
    next_refresh_time_ = last_refresh_time_ + ComputeRefreshDelay(render_time, printed_bytes);
  }

  [[nodiscard]] size_t PrintPage(bool reconnected) const {
    const std::string now = FormatTime(loop_.WallTimeNow());
    const std::string text =
        json_ ? fmt::format("{{\"at\": \"{}\",\"connected\": true,{}", now, text_.substr(1))
              : fmt::format("--- {}{}\n{}", now,
                            reconnected ? " contact with ZooKeeper is back" : "", text_);
    Print(text);
    return text.size();
  }

  void Draw() {
    const auto format_age = [&](Instant start) {
      const Duration time = std::chrono::floor<std::chrono::seconds>(loop_.Now() - start);
      return time < 1min ? FormatDuration(time) : FormatElapsed(time);
    };
    const bool is_catching_up =
        was_disconnected_ || text_.empty() || loop_.Now() > last_sync_time_ + 2 * kRedrawInterval;
    std::string banner = fmt::format("live, last change {} ago", format_age(last_change_time_));
    if (disconnect_time_) {
      banner = fmt::format("NO CONTACT with ZooKeeper for {}: this is out of date; still trying",
                           format_age(*disconnect_time_));
    } else if (is_catching_up) {
      banner = "CATCHING UP with ZooKeeper";
    }
    screen_->Draw(FormatTime(loop_.WallTimeNow(), "%H:%M:%SZ ") + banner,
                  /*highlight_banner=*/disconnect_time_ || is_catching_up, page_);
  }

  BlockingClient& client_;
  AsioLoop& loop_;
  const zk::Mirror& mirror_;
  const PageBuilder build_page_;
  const bool json_;
  std::optional<TerminalScreen> screen_;

  TextPage page_;
  std::string text_;
  bool is_stale_ = true;           // The page may no longer match the mirror.
  bool was_disconnected_ = false;  // At any time since `page_` was built.
  std::optional<Instant> disconnect_time_;
  Instant last_sync_time_ = loop_.Now();
  Instant last_change_time_ = last_sync_time_;
  Instant last_refresh_time_ = last_sync_time_;
  Instant next_refresh_time_ = last_sync_time_;
};

// JSON strings contain no raw newlines, so this removes only formatting.
std::string JoinJsonLines(std::string_view json) {
  std::string joined;
  for (const std::string& line : Split(json, '\n')) {
    joined.append(line, std::min(line.find_first_not_of(' '), line.size()));
  }
  return joined;
}

std::string FormatZnodeValue(const zk::Znode& znode, size_t max_bytes) {
  std::string text;
  if (!znode.data.empty()) {
    size_t end = std::min(max_bytes, znode.data.size());
    // Never cuts a UTF-8 character in two.
    while (end > 0 && end < znode.data.size() && (znode.data[end] & 0xc0) == 0x80) --end;
    text = " = " + znode.data.substr(0, end) + (end < znode.data.size() ? "..." : "");
    std::ranges::replace(text, '\n', ' ');
  }
  return znode.ephemeral_owner == 0 ? text : " (ephemeral)" + text;
}

// Priority falls with depth, so a small screen omits the deepest znodes first.
void AddSubtreeLines(const zk::Mirror& mirror, const std::string& path, const std::string& indent,
                     LinePriority priority, TextPage& page) {
  std::vector<std::string> children =
      path == "/" ? GetKeys(GetTopLevelZnodeDepths()) : std::vector<std::string>();
  for (const std::string& name : mirror.GetChildren(path))
    children.push_back(zk::MakeChildPath(path, name));
  std::erase_if(children, [&](const std::string& child) { return !mirror.Find(child); });
  for (const std::string& child : children) {
    const bool is_last = &child == &children.back();
    page.AddLines(priority,
                  fmt::format("{}{}{}{}{}", indent, is_last ? "└── " : "├── ",
                              child.substr(child.rfind('/') + 1),
                              FormatZnodeValue(*mirror.Find(child), kMaxValuePreviewBytes),
                              FormatStandbyNote(mirror, child)));
    AddSubtreeLines(mirror, child, indent + (is_last ? "    " : "│   "),
                    static_cast<LinePriority>(priority + 1), page);
  }
}

TextPage BuildTreePage(const zk::Mirror& mirror, const std::string& path) {
  TextPage page;
  if (const zk::Znode* const znode = mirror.Find(path); znode || path == "/") {
    page.AddLines(kPriorityAlert, znode ? path + FormatZnodeValue(*znode, std::string::npos) +
                                              FormatStandbyNote(mirror, path)
                                        : path);
    AddSubtreeLines(mirror, path, "", kPriorityDetail, page);
  } else {
    page.AddLines(kPriorityAlert, fmt::format("there is no znode {}; waiting for it", Quote(path)));
  }
  return page;
}

}  // namespace

ExitCode RunStatus(const zk::SessionOptions& zookeeper, const std::optional<std::string>& dataset,
                   bool json, bool watch) {
  if (dataset) CheckDatasetName(*dataset);
  BlockingClient client(zookeeper);
  SubscribeToStatus(client.mirror(), dataset, ReadPurpose::kDisplay);
  if (dataset) client.RequireDatasetExists(*dataset);
  const auto read_status = [&] {
    const FleetMirror& mirror = client.Synchronize();
    return ReadFleetStatus(mirror, dataset, client.loop().WallTimeNow());
  };
  if (!watch) {
    Print(json ? FormatStatusJson(read_status()) : FormatStatusText(read_status()));
    return ExitCode::kSuccess;
  }

  const PageBuilder build_page = [&] {
    if (!json) return BuildStatusPage(read_status());
    TextPage page;
    page.AddLines(kPriorityDetail, JoinJsonLines(FormatStatusJson(read_status())));
    return page;
  };
  return WatchLoop(client, build_page, json).Run();
}

ExitCode RunHistory(const zk::SessionOptions& zookeeper, const std::string& dataset, bool json) {
  CheckDatasetName(dataset);
  BlockingClient client(zookeeper);
  client.RequireDatasetExists(dataset);
  const HistoryReport report = client.ReadHistoryReport(dataset);
  Print(json ? FormatHistoryJson(dataset, report) : FormatHistoryText(dataset, report));
  return ExitCode::kSuccess;
}

ExitCode RunTree(const zk::SessionOptions& zookeeper, std::string path, bool watch) {
  if (!path.starts_with('/')) path.insert(0, "/");
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();

  BlockingClient client(zookeeper);
  for (const std::string& root :
       path == "/" ? GetKeys(GetTopLevelZnodeDepths()) : std::vector{path})
    client.Subscribe(root, kMaxTreeDepth);
  if (const std::string records = GetNodeRecordPath(path); !records.empty())
    client.Subscribe(records, kMaxTreeDepth);
  const auto build_page = [&] { return BuildTreePage(client.Synchronize().znodes(), path); };
  if (watch) return WatchLoop(client, build_page).Run();
  if (path != "/" && !client.Synchronize().znodes().Find(path))
    ThrowInvalidInput("there is no znode {}", Quote(path));
  Print(build_page().ToString());
  return ExitCode::kSuccess;
}

}  // namespace lockstep
