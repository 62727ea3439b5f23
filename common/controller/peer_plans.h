// Answers each agent's PeerRequest with a PeerPlan, and replaces the plans that have become
// unusable. A plan is written about once for each fetch, whatever the part's size. Pure.
#pragma once

#include "common/model/dataset.h"

namespace lockstep {

// Whether a fetching node lacks a usable plan. `dataset` must not be reduced.
[[nodiscard]] bool NeedsPeerPlans(const Dataset& dataset);

// Does nothing to a reduced snapshot, which may omit the nodes that have a part.
void AssignPeerPlans(Dataset& dataset);

}  // namespace lockstep
