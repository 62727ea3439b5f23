// Fails nodes that exceed a timeout, records failures, and bypasses tolerated ones. Pure.
#pragma once

#include "common/controller/condition_timers.h"
#include "common/scheduler/fleet_counts.h"

namespace lockstep {

// An agent enforces timeouts on its own hooks. These deadlines apply even if it has died, or hangs
// while its session stays alive.
void EnforceDeadlines(Dataset& dataset, const OverlappingDatasets& overlapping,
                      ConditionTimers& timers);

// Adds new failures to the history. Clears failures on a version that is no longer a node's target.
void RecordFailures(DatasetUpdate& dataset);

// Requires an active rollout that is not paused. If only failed nodes block it, closes one that
// still serves an old version, or else marks the rollout as stalled.
void CloseFailedNodesOrStall(Dataset& dataset, const FleetCounts& fleet_counts);

}  // namespace lockstep
