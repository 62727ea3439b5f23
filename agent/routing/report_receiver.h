// Receives the service's request reports on a Unix socket in the data directory, and sums them.
// Owned by RoutesFile; call it on the loop. It reads on a thread of its own, because the kernel may
// queue only ten datagrams while the loop waits for the disk. Failures are logged, never thrown.
#pragma once

#include <sys/stat.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "common/base/files.h"
#include "common/routing/request_counts.h"
#include "common/runtime/loop.h"

namespace lockstep {

class ReportReceiver {
 public:
  // Between two calls of TakeCounts(), reports of further versions are discarded.
  static constexpr size_t kMaxVersionCount = 64;

  // Calls `on_first_report` from the loop.
  ReportReceiver(Loop& loop, const fs::path& data_dir, Task on_first_report);
  ~ReportReceiver();

  // Creates the socket, unless its path still leads to the one that this object created.
  void EnsureListening();

  [[nodiscard]] bool has_received_report() const { return has_received_report_; }

  // Returns the sums since the previous call.
  RequestCountsByVersions TakeCounts();

 private:
  [[nodiscard]] bool OwnsSocketFile() const;
  void CreateSocket();
  void ReceiveReports(const std::stop_token& stop_token, const Fd& socket);
  void AddReport(std::string_view text);

  Loop& loop_;
  const fs::path path_;
  const Lifetime lifetime_;
  const Task on_first_report_;
  std::optional<ino_t> socket_inode_;
  std::string last_error_;

  std::atomic<bool> has_received_report_ = false;
  bool has_logged_invalid_report_ = false;  // Only `thread_` uses it.
  std::mutex mutex_;                        // Guards `counts_`.
  RequestCountsByVersions counts_;
  std::jthread thread_;
};

}  // namespace lockstep
