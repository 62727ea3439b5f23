#include "agent/haproxy/access_log.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "agent/haproxy/layout.h"
#include "common/base/text.h"
#include "common/runtime/log.h"

namespace lockstep {
namespace {

constexpr Duration kStopCheckInterval{100};

// Lets records accumulate, so that a busy gate does not cost a write for each request.
constexpr Duration kBatchInterval{5};
constexpr size_t kMinBatchBytes = 16 << 10;
constexpr size_t kReadBufferBytes = 256 << 10;

constexpr std::chrono::minutes kDropWarningInterval{1};

Fd OpenForAppend(const fs::path& path) {
  return OpenFile(path, O_WRONLY | O_APPEND | O_CREAT | O_NONBLOCK, 0640);
}

// Opens `path` each time, so that rotation needs no signal. A failure leaves no partial line.
void AppendLines(const fs::path& path, const std::string& lines) {
  const Fd file = OpenForAppend(path);
  const off_t size = ::lseek(file.get(), 0, SEEK_END);
  try {
    WriteAll(file, path, lines);
  } catch (const Error&) {
    if (::lseek(file.get(), 0, SEEK_END) > size) std::ignore = ::ftruncate(file.get(), size);
    throw;
  }
}

}  // namespace

AccessLog::AccessLog(fs::path path, fs::path cursor_path, std::shared_ptr<const Haproxy> haproxy)
    : path_(std::move(path)), cursor_path_(std::move(cursor_path)), haproxy_(std::move(haproxy)) {
  try {
    OpenForAppend(path_);
  } catch (const DiskFullError& error) {
    log::Warn("--access-log: {}", error.what());
  } catch (const Error& error) {
    ThrowInvalidInput("--access-log: {}", error.what());
  }
}

void AccessLog::Start() {
  if (!thread_.joinable())
    thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
}

void AccessLog::SetNodes(NodesByAddress nodes) {
  const std::scoped_lock lock(nodes_mutex_);
  nodes_ = std::make_shared<NodesByAddress>(std::move(nodes));
}

void AccessLog::Run(const std::stop_token& stop) {
  cursor_us_ = std::atoll(ReadFileOrEmpty(cursor_path_).c_str());
  // Without the first command, HAProxy closes the connection after 10 seconds with no record.
  const std::string command =
      fmt::format("set timeout cli 86400;show events {} -w", layout::kAccessLogRing);
  while (!stop.stop_requested()) {
    try {
      CopyRecords(haproxy_->StartCommand(command), stop);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // HAProxy is unreachable. The sync loop reports that, and restarts it.
    }
    if (!stop.stop_requested()) std::this_thread::sleep_for(kStopCheckInterval);
  }
}

// Returns when the connection ends, or after one more read once `stop` or Reconnect() is requested.
void AccessLog::CopyRecords(const Fd& socket, const std::stop_token& stop) {
  is_replaying_ = true;
  // The clock may have been set back.
  cursor_us_ = std::min<int64_t>(cursor_us_, std::chrono::system_clock::now().time_since_epoch() /
                                                 std::chrono::microseconds(1));
  std::string buffer(kReadBufferBytes, '\0');
  std::string records;
  for (bool is_last = false; !is_last;) {
    is_last = stop.stop_requested() || is_reconnect_due_.exchange(false);
    pollfd readable{socket.get(), POLLIN, 0};
    if (::poll(&readable, 1, is_last ? 0 : static_cast<int>(kStopCheckInterval.count())) <= 0)
      continue;
    const ssize_t size = TEMP_FAILURE_RETRY(::read(socket.get(), buffer.data(), buffer.size()));
    if (size <= 0) return;
    records.append(buffer, 0, static_cast<size_t>(size));
    const size_t complete_size = records.rfind('\n') + 1;  // 0 if there is no newline.
    WriteLines(FormatRecords(std::string_view(records).substr(0, complete_size)));
    records.erase(0, complete_size);
    if (complete_size < kMinBatchBytes) std::this_thread::sleep_for(kBatchInterval);
  }
}

std::string AccessLog::FormatRecords(std::string_view records) {
  std::unique_lock lock(nodes_mutex_);
  const std::shared_ptr<const NodesByAddress> nodes = nodes_;
  lock.unlock();
  std::string lines;
  for (const std::string& record : Split(records, '\n')) {
    const std::optional<AccessLogEntry> entry = FormatAccessLogEntry(record, *nodes);
    if (entry && entry->time_us > cursor_us_) is_replaying_ = false;
    if (is_replaying_) continue;
    if (entry) {
      lines += entry->line;
      cursor_us_ = std::max(cursor_us_, entry->time_us);
    } else if (record.ends_with(" dropped") &&
               std::chrono::steady_clock::now() >= next_drop_warning_) {
      next_drop_warning_ = std::chrono::steady_clock::now() + kDropWarningInterval;
      log::Warn(
          "dropping lines of the access log, because requests arrive faster than {} is written",
          path_.string());
    }
  }
  return lines;
}

void AccessLog::WriteLines(const std::string& lines) {
  if (lines.empty()) return;
  try {
    AppendLines(path_, lines);
    if (std::exchange(has_write_failed_, false)) log::Info("the access log is writable again");
  } catch (const Error& error) {
    if (!std::exchange(has_write_failed_, true))
      log::Warn("{}; dropping lines of the access log", error.what());
  }
  // Overwritten in place, which needs no free space. A failure only lets the next agent repeat
  // lines.
  const Fd cursor(::open(cursor_path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  const std::string text = fmt::format("{:020}", cursor_us_);
  std::ignore = ::write(cursor.get(), text.data(), text.size());
}

}  // namespace lockstep
