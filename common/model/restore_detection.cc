#include "common/model/restore_detection.h"

#include <algorithm>

namespace lockstep {

std::vector<std::string> FindNodesWithNewerEpoch(const Dataset& dataset) {
  return dataset.FindNodes([&](const NodeRecord& record, bool /*present*/) {
    return !record.lost && record.epoch > dataset.rollouts.epoch;
  });
}

bool IsStableVersionStale(const Dataset& dataset) {
  const std::optional<Rollout>& active = dataset.rollouts.active;
  const auto has_unknown_epoch = [&](const NodeRecord& record, bool present) {
    return present && record.epoch > active->previous_epoch && record.epoch < active->epoch;
  };
  return active && !active->rollback && !dataset.FindNodes(has_unknown_epoch).empty();
}

int64_t GetMaxNodeEpoch(const Dataset& dataset) {
  int64_t epoch = 0;
  for (const auto& [name, unused] : dataset.spec->services) {
    for (const auto& [node, record] : dataset.service(name).nodes) {
      epoch = std::max(epoch, record.epoch);
    }
  }
  return epoch;
}

int64_t ComputeNextEpoch(const Dataset& dataset, WallTime now) {
  return std::max(std::max(dataset.rollouts.epoch, GetMaxNodeEpoch(dataset)) + 1,
                  int64_t{now.time_since_epoch().count()});
}

}  // namespace lockstep
