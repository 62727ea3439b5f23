// Copies HAProxy's log ring to the file of --access-log. Owned by the Sidecar; use it on its loop.
// It reads and writes on its own thread. HAProxy never waits for it: if the file is slow or
// unwritable, lines are dropped with a warning.
//
// The ring is read through the admin socket. With a `server` in the ring, HAProxy 2.6 would retry
// the connection in a busy loop while the agent is down.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>

#include "agent/haproxy/access_log_format.h"
#include "agent/haproxy/haproxy.h"

namespace lockstep {

class AccessLog {
 public:
  // Throws if `path` cannot be opened, unless the disk is full. `cursor_path` stores the time of
  // the last record, so that the next agent continues after it.
  AccessLog(fs::path path, fs::path cursor_path, std::shared_ptr<const Haproxy> haproxy);

  // Call it once HAProxy has the current configuration. Later calls do nothing.
  void Start();
  // Call it after HAProxy is replaced. The old process cannot exit while its ring is being read.
  void Reconnect() { is_reconnect_due_ = true; }
  void SetNodes(NodesByAddress nodes);

 private:
  void Run(const std::stop_token& stop);
  void CopyRecords(const Fd& socket, const std::stop_token& stop);
  std::string FormatRecords(std::string_view records);
  void WriteLines(const std::string& lines);

  const fs::path path_;
  const fs::path cursor_path_;
  const std::shared_ptr<const Haproxy> haproxy_;

  std::atomic<bool> is_reconnect_due_ = false;
  std::mutex nodes_mutex_;
  std::shared_ptr<const NodesByAddress> nodes_ = std::make_shared<NodesByAddress>();

  // Used by `thread_` only.
  int64_t cursor_us_ = 0;
  bool is_replaying_ = false;  // Each connection starts at the ring's oldest record.
  bool has_write_failed_ = false;
  Instant next_drop_warning_;

  std::jthread thread_;
};

}  // namespace lockstep
