// `lockstep lock`: runs a command while holding a lock, as flock does on one machine.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/error.h"
#include "common/zookeeper/session.h"

namespace CLI {
class App;
}

namespace lockstep {

struct LockArgs {
  std::string name;
  std::optional<std::string> permits;
  std::optional<std::string> kind;
  std::optional<std::string> timeout;
  std::vector<std::string> command;
};

inline constexpr const char* kLockExamples =
    "  lockstep lock backup -- ./backup.sh               one machine at a time\n"
    "  lockstep lock crawl --permits 3 --timeout 5m -- ./crawl.sh\n"
    "  lockstep lock b -- ./patch-and-restart.sh         within the budget of the service b\n\n"
    "Exits with the command's code, or 1 timed out, 2 refused, 3 ZooKeeper or the lock was lost.";

void AddLockFlags(CLI::App& command, LockArgs& args);

// Returns the command's exit code. Call it before any thread has started.
ExitCode RunLock(const zk::SessionOptions& zookeeper, const LockArgs& args);

}  // namespace lockstep
