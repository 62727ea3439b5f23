// Decides the kind and permit count of `lockstep lock`. Pure.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/model/spec.h"
#include "common/storage/lock_budget.h"
#include "common/zookeeper/lock_queue.h"

namespace lockstep {

// One dataset's use of the service that the lock is named after.
struct ServiceUsage {
  Spec spec;
  int node_count = 0;
  int spec_version = 0;  // The znode version of `spec`.
};

struct LockSnapshot {
  std::string name;
  std::vector<std::string> queue;    // Contender znode names, in queue order.
  std::vector<ServiceUsage> usages;  // Empty unless `name` is a service.
  std::vector<SlotHolder> slots;     // Of the service's nodes, in all datasets.
};

// The values of --permits and --kind, if given.
struct LockRequest {
  std::optional<int> permits;
  std::optional<zk::LockKind> kind;
};

struct LockOptions {
  int permits = 1;
  zk::LockKind kind = zk::LockKind::kSequential;
};

zk::LockKind ParseLockKind(const std::string& text);

// Throws kInvalidInput if `request` conflicts with the service's budget or with a contender
// ahead of `owner`. If `owner` is not in the queue, all contenders are ahead of it.
LockOptions ResolveLockOptions(const LockSnapshot& snapshot, const LockRequest& request,
                               const std::string& owner);

std::vector<std::string> GetContendersAhead(const LockSnapshot& snapshot, const std::string& owner);

}  // namespace lockstep
