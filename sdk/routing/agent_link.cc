#include "sdk/routing/agent_link.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <thread>

#include "common/base/error.h"
#include "common/base/files.h"
#include "common/routing/request_report.h"

namespace lockstep {
namespace {

constexpr int kIdlePollMs = 1000;
constexpr int kUnwatchedPollMs = 20;
constexpr std::chrono::milliseconds kReportInterval(50);
// After this time without requests, the sender waits for a notification instead of polling.
constexpr std::chrono::seconds kSenderIdleTimeout(1);

}  // namespace

// One copy of routes.json, held under a shared lock.
class LockedRoutesFile {
 public:
  explicit LockedRoutesFile(const fs::path& path) : file_(OpenFile(path, O_RDONLY)) {
    if (TEMP_FAILURE_RETRY(::flock(file_.get(), LOCK_SH)) != 0) ThrowFileError("lock", path);
    if (::fstat(file_.get(), &file_status_) != 0) ThrowFileError("inspect", path);
  }
  // Closing is not enough if a forked child shares the descriptor.
  ~LockedRoutesFile() { ::flock(file_.get(), LOCK_UN); }

  [[nodiscard]] bool IsSameFile(const struct stat& other) const {
    return other.st_dev == file_status_.st_dev && other.st_ino == file_status_.st_ino;
  }
  [[nodiscard]] const Fd& file() const { return file_; }

 private:
  Fd file_;
  struct stat file_status_{};
};

// Sends a gate's counts to the agent. It never blocks: a report that the agent cannot receive
// immediately is discarded, because it would be stale later.
class GateReportSender {
 public:
  GateReportSender(Gate& gate, const fs::path& data_dir)
      : gate_(gate),
        socket_path_(data_dir / kRequestSocketName),
        count_event_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!count_event_) ThrowFileError("watch", data_dir);
  }

  ~GateReportSender() {
    gate_.NotifyOnNextCount(-1);
    SendCounts();
  }

  // Tells the agent that this process reports, even if it gets no requests.
  void SendEmptyReport() const { SendReport({}); }

  // Call it again after the returned number of milliseconds, or when count_event() is readable.
  int SendCountsIfDue() {
    eventfd_t ignored = 0;
    ::eventfd_read(count_event_.get(), &ignored);
    const Clock::time_point now = Clock::now();
    if (now >= next_report_time_) {
      const bool is_idle = now >= idle_deadline_;
      if (is_idle) gate_.NotifyOnNextCount(count_event_.get());
      if (SendCounts()) {
        idle_deadline_ = now + kSenderIdleTimeout;
      } else if (is_idle) {
        return kIdlePollMs;
      }
      next_report_time_ = now + kReportInterval;
    }
    return static_cast<int>(
        std::chrono::ceil<std::chrono::milliseconds>(next_report_time_ - now).count());
  }

  [[nodiscard]] const Fd& count_event() const { return count_event_; }

 private:
  using Clock = std::chrono::steady_clock;

  // Returns false if there were no counts.
  bool SendCounts() {
    const RequestCountsByVersions counts_by_versions = gate_.TakeRequestCounts();
    for (const auto& [versions, counts] : counts_by_versions) SendReport({versions, counts});
    return !counts_by_versions.empty();
  }

  // Connects each time, because a restarted agent has a new socket.
  void SendReport(const RequestReport& report) const {
    const Fd socket = ConnectDatagramSocket(socket_path_);
    if (!socket) return;
    const std::string text = EncodeRequestReport(report);
    ::send(socket.get(), text.data(), text.size(), MSG_NOSIGNAL);
  }

  Gate& gate_;
  const fs::path socket_path_;
  const Fd count_event_;
  Clock::time_point next_report_time_;
  Clock::time_point idle_deadline_;
};

class AgentLink::RoutesWatcher {
 public:
  RoutesWatcher(AgentLink& link, const fs::path& data_dir, ErrorHandler on_error)
      : link_(link),
        path_(fs::absolute(data_dir) / kRoutingConfigFileName),
        on_error_(std::move(on_error)),
        inotify_(::inotify_init1(IN_CLOEXEC | IN_NONBLOCK)),
        stop_event_(::eventfd(0, EFD_CLOEXEC)),
        report_sender_(link.gate_, path_.parent_path()) {
    // inotify instances are limited per user. If none is available, Run() polls instead.
    if (!stop_event_) ThrowFileError("watch", data_dir);
    ReloadRoutes();
    thread_ = std::thread([this] { Run(); });
  }

  ~RoutesWatcher() {
    ::eventfd_write(stop_event_.get(), 1);
    thread_.join();
  }

 private:
  void Run() {
    int drain_poll_ms = 0;
    bool has_directory_changed = true;
    for (;;) {
      // Added on every iteration, because the directory may be created or replaced.
      const bool is_watched = ::inotify_add_watch(inotify_.get(), path_.parent_path().c_str(),
                                                  IN_MOVED_TO | IN_MOVE_SELF | IN_DELETE_SELF) >= 0;
      const bool has_new_routes = ReloadRoutes();
      if (has_new_routes) drain_poll_ms = 0;
      // A new agent renames its socket into the directory.
      if (has_directory_changed || has_new_routes) report_sender_.SendEmptyReport();
      const bool is_gate_drained = link_.gate_.ReleaseUnusedRoutesFileLocks();
      const bool is_router_drained = link_.router_.ReleaseUnusedRoutesFileLocks();
      drain_poll_ms = std::min(drain_poll_ms + 1, kUnwatchedPollMs);
      const int idle_poll_ms = is_watched ? kIdlePollMs : kUnwatchedPollMs;
      const int routes_poll_ms =
          is_gate_drained && is_router_drained ? idle_poll_ms : drain_poll_ms;
      const int report_poll_ms = report_sender_.SendCountsIfDue();

      std::array<pollfd, 3> poll_fds{{{stop_event_.get(), POLLIN, 0},
                                      {inotify_.get(), POLLIN, 0},
                                      {report_sender_.count_event().get(), POLLIN, 0}}};
      ::poll(poll_fds.data(), poll_fds.size(), std::min(routes_poll_ms, report_poll_ms));
      if (poll_fds[0].revents != 0) return;
      has_directory_changed = poll_fds[1].revents != 0;
      std::array<char, 4096> discarded_events;
      while (::read(inotify_.get(), discarded_events.data(), discarded_events.size()) > 0) {
      }
    }
  }

  // Returns true if a new routing configuration was applied.
  bool ReloadRoutes() {
    try {
      // If the path still has the same inode after locking, the agent will wait for this lock.
      std::shared_ptr<const LockedRoutesFile> locked_file = applied_file_;
      for (struct stat file_status{};;
           locked_file = std::make_shared<const LockedRoutesFile>(path_)) {
        if (::stat(path_.c_str(), &file_status) != 0) {
          if (errno == ENOENT) return false;
          ThrowFileError("inspect", path_);
        }
        if (locked_file && locked_file->IsSameFile(file_status)) break;
      }
      if (locked_file == applied_file_) return false;

      const std::string text = ReadAll(locked_file->file(), path_, kMaxRoutingConfigBytes);
      const RoutingConfig config =
          WithErrorContext(path_.string(), [&] { return DecodeRoutingConfig(text); });
      // Routes first, so that requests admitted by the new gate state can reach their callees.
      link_.router_.Apply(config, locked_file);
      link_.gate_.Apply(config.gate, locked_file);
      applied_file_ = std::move(locked_file);
      last_error_.clear();
      return true;
    } catch (const std::exception& error) {
      if (last_error_ != error.what()) on_error_(last_error_ = error.what());
      return false;
    }
  }

  AgentLink& link_;
  const fs::path path_;
  const ErrorHandler on_error_;
  const Fd inotify_;
  const Fd stop_event_;
  GateReportSender report_sender_;
  std::shared_ptr<const LockedRoutesFile> applied_file_;
  std::string last_error_;
  std::thread thread_;
};

AgentLink::AgentLink(const fs::path& data_dir, ErrorHandler on_error) {
  if (!on_error) {
    on_error = [](const std::string& message) { fmt::print(stderr, "lockstep: {}\n", message); };
  }
  watcher_ = std::make_unique<RoutesWatcher>(*this, data_dir, std::move(on_error));
}

AgentLink::~AgentLink() = default;

}  // namespace lockstep
