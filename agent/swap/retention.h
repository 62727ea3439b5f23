// Selects the versions that a node may remove from its disk. Pure.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "agent/store/store.h"
#include "common/model/rollouts.h"

namespace lockstep {

struct RetentionPolicy {
  std::set<std::string> required;  // Kept regardless of `keep_count`.
  std::set<std::string>
      exempt_versions;  // Also kept, but not counted until their rollout finishes.
  // Zero if ZooKeeper has no finished version, as after a wipe. Then nothing is removed.
  size_t keep_count = 0;
  std::set<std::string> failed;  // Removed even if `keep_count` would allow them.
  bool operator==(const RetentionPolicy&) const = default;
};

// `target` is this node's.
RetentionPolicy GetRetentionPolicy(const Rollouts& rollouts, int keep_count,
                                   const std::string& target);

// `on_disk` is newest first. The result has no version that the service may have loaded.
std::vector<std::string> SelectVersionsToRemove(std::vector<std::string> on_disk,
                                                RetentionPolicy policy, const LocalState& local);

}  // namespace lockstep
