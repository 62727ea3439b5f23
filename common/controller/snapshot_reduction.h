// Makes the cost of a decision proportional to the number of busy nodes, not to the fleet. Pure.
//
// Most nodes are idle, and differ only in name and address. From each equivalence class, a reduced
// snapshot keeps as many nodes as could be granted slots, plus one that represents the rest. Any-of
// and all-of predicates give the same result on both, and counts use
// ServiceState::GetRepresentedNodeCount.
#pragma once

#include "common/controller/reconcile.h"

namespace lockstep {

// Gives the same result as Reconcile, apart from which of several equivalent nodes it samples for
// the analysis, but may omit nodes that do not change. Processes the full
// dataset only if the result affects omitted nodes or includes an event.
[[nodiscard]] Decision ReconcileReduced(const Snapshot& snapshot);

}  // namespace lockstep
