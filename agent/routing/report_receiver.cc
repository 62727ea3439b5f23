#include "agent/routing/report_receiver.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "agent/store/data_directory.h"
#include "common/routing/request_report.h"
#include "common/runtime/log.h"

namespace lockstep {

ReportReceiver::ReportReceiver(Loop& loop, const fs::path& data_dir, Task on_first_report)
    : loop_(loop),
      path_(data_dir / kRequestSocketName),
      on_first_report_(lifetime_.Guard(std::move(on_first_report))) {
  EnsureListening();
}

// Some tools cannot copy a directory that contains a socket.
ReportReceiver::~ReportReceiver() {
  if (OwnsSocketFile()) ::unlink(path_.c_str());
}

bool ReportReceiver::OwnsSocketFile() const {
  struct stat status{};
  return ::lstat(path_.c_str(), &status) == 0 && status.st_ino == socket_inode_;
}

void ReportReceiver::EnsureListening() {
  if (OwnsSocketFile()) return;
  try {
    CreateSocket();
    last_error_.clear();
  } catch (const std::exception& error) {
    if (last_error_ != error.what())
      log::Warn("the service cannot report its requests: {}", last_error_ = error.what());
  }
}

void ReportReceiver::CreateSocket() {
  const fs::path temporary_path = path_.parent_path() / kPrivateDirectory / "requests.new";
  fs::remove(temporary_path);
  Fd socket = BindDatagramSocket(temporary_path);
  struct stat status{};
  if (!socket || ::stat(temporary_path.c_str(), &status) != 0) ThrowFileError("create", path_);
  // A report can fail a rollout, so only the owner and, if the umask allows reading, the group
  // send.
  const mode_t read_bits = status.st_mode & 0440;
  fs::permissions(temporary_path, fs::perms(read_bits | (read_bits >> 1)));
  // The rename notifies the processes that watch the directory for routes.json.
  fs::rename(temporary_path, path_);
  thread_ = {};  // Joins the previous thread first.
  thread_ = std::jthread([this, socket = std::move(socket)](const std::stop_token& stop_token) {
    ReceiveReports(stop_token, socket);
  });
  socket_inode_ = status.st_ino;
}

void ReportReceiver::ReceiveReports(const std::stop_token& stop_token, const Fd& socket) {
  const std::stop_callback interrupt(stop_token, [&] { ::shutdown(socket.get(), SHUT_RDWR); });
  // The extra byte shows that a datagram was too long.
  std::array<char, kMaxRequestReportBytes + 1> buffer;
  for (;;) {
    const ssize_t size = ::recv(socket.get(), buffer.data(), buffer.size(), 0);
    if (stop_token.stop_requested()) return;
    if (size < 0) continue;
    try {
      AddReport({buffer.data(), static_cast<size_t>(size)});
    } catch (const std::exception& error) {
      if (std::exchange(has_logged_invalid_report_, true)) continue;
      log::Warn("ignoring an invalid report on {}, and logging no further ones: {}", path_.string(),
                error.what());
    }
  }
}

void ReportReceiver::AddReport(std::string_view text) {
  const RequestReport report = DecodeRequestReport(text);
  if (!has_received_report_.exchange(true)) loop_.Post(on_first_report_);
  if (report.counts.request_count() == 0) return;
  const std::lock_guard lock(mutex_);
  if (counts_.size() < kMaxVersionCount || counts_.contains(report.versions))
    counts_[report.versions] += report.counts;
}

RequestCountsByVersions ReportReceiver::TakeCounts() {
  const std::lock_guard lock(mutex_);
  return std::exchange(counts_, {});
}

}  // namespace lockstep
