// Detects that ZooKeeper was wiped or restored from a backup. Each change of target increases the
// epoch, and each node stores on its own disk the last epoch that it acted on. Pure.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/model/dataset.h"

namespace lockstep {

// Returns the nodes, except lost ones, whose epoch exceeds ZooKeeper's. While there are any, the
// target may be older than the versions that they serve, so no swap starts until an operator
// requests a version.
std::vector<std::string> FindNodesWithNewerEpoch(const Dataset& dataset);

// True if the active rollout was requested after a restore, so that a rollback to the stable
// version would go back too far.
bool IsStableVersionStale(const Dataset& dataset);

int64_t GetMaxNodeEpoch(const Dataset& dataset);

// Returns the epoch for a request that names its data. It is at least `now` in Unix milliseconds,
// so that it also exceeds the epochs of absent nodes.
int64_t ComputeNextEpoch(const Dataset& dataset, WallTime now);

}  // namespace lockstep
