// Decides which nodes may swap to which version, and grants, retargets and revokes slots. Pure.
#pragma once

#include "common/model/dataset.h"
#include "common/scheduler/stop_conditions.h"

namespace lockstep {

// The limits of a pause or a canary step. A joining node must neither wait for a hold, pause or
// window, nor add to the nodes on the target.
struct SwapPolicy {
  bool swap_serving_nodes = true;  // Nodes in service may swap to the target.
  bool swap_closed_nodes = true;   // Nodes out of service may swap to the target.
  bool use_fallback = false;       // They load the fallback version instead, which is still served.
};

SwapPolicy ComputeSwapPolicy(const Dataset& dataset, PauseReason pause_reason);

// Sets each node's `fallback_version` where `policy` calls for it, and clears it when obsolete.
void ReconcileFallbackVersions(Dataset& dataset, const SwapPolicy& policy);

// Revokes unstarted slots that are no longer valid, and sets started ones to the current target.
void ReconcileSlots(Dataset& dataset, const OverlappingDatasets& overlapping,
                    const SwapPolicy& policy);

// Grants slots for fallback versions, then the slots that the planner allows. In queue order it
// publishes the latter as a SlotQuota instead. Returns true if it granted a slot.
bool AssignSlots(Dataset& dataset, const OverlappingDatasets& overlapping,
                 const SwapPolicy& policy);

}  // namespace lockstep
