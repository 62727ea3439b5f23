// Applies the analysis of live traffic to a rollout: selects the nodes that report their requests,
// and stores the verdict, on which the rollout waits, continues or fails. Pure.
#pragma once

#include "common/controller/condition_timers.h"
#include "common/controller/traffic_comparison.h"
#include "common/scheduler/fleet_counts.h"

namespace lockstep {

// With fewer requests in kRecentRequestWindow, a rollout does not wait for a verdict.
inline constexpr uint64_t kMinRecentRequests = 10;

// True if the active rollout, which has just started, can be analysed.
bool CanAnalyze(const Dataset& dataset);

// `assessment` is for the active rollout.
void ReconcileVerdict(DatasetUpdate& dataset, const Assessment& assessment,
                      ConditionTimers& timers);

// Sets `sampled` on a few nodes of each service and version, however large the fleet is.
void UpdateSampledNodes(Dataset& dataset);

}  // namespace lockstep
