// Runs the command of `lockstep lock` under a separate guard process. The guard terminates the
// command and all its descendants when the lease expires or the parent dies, without any action by
// the parent. CommandGuard is the parent's handle, and owns the guard process.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <cstdint>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "coordinator/lock/lease_calculator.h"

namespace lockstep {

struct CommandResult {
  int exit_code = 0;           // Or 128 plus the signal.
  bool lease_expired = false;  // The lease expired before the command exited.
};

class CommandGuard {
 public:
  // Forks, so call it before any thread has started. The command inherits the caller's current
  // file descriptors and process group, and gets `signal_mask`.
  CommandGuard(const std::vector<std::string>& command, const sigset_t& signal_mask);
  ~CommandGuard() { Kill(); }

  // Does nothing once a lease has expired.
  void RenewLease(const Lease& lease) const;
  void StartCommand(int64_t token) const;
  void ForwardSignal(int signal) const;

  // Becomes readable when WaitForResult() will not block.
  [[nodiscard]] const Fd& channel() const { return channel_; }

  // The command's descendants survive only if it exited normally, within its lease.
  CommandResult WaitForResult();

  // Blocks until the command and its descendants have exited. No effect after WaitForResult().
  void Kill();

 private:
  Fd channel_;
  pid_t guard_pid_ = 0;
};

}  // namespace lockstep
