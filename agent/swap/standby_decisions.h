// The agent's state machine for a blue-green node's second version, its standby. Pure.
//
//   kNone --slot--> kLoading --healthy--> kClosed --allowed--> kOpening --> kOpen
//   kNone <-- kUnloading <--unload_version-- kClosed <-- kDraining <--not allowed--'
//
// Promotion exchanges the node's version and its standby, and does not change what the gate admits.
// Each phase is saved before it takes effect, and each step can be repeated after a crash.
#pragma once

#include "agent/swap/swap_decisions.h"

namespace lockstep {

// GetNextStep() calls these when the node's own version needs no step.
[[nodiscard]] SwapStep GetNextStandbyStep(const LocalState& local, const SwapProgress& progress,
                                          const Assignment& assignment);
[[nodiscard]] LocalState ApplyStandbyStep(SwapStep step, LocalState local,
                                          const Assignment& assignment);

// For a starting agent. If `config` has a standby of `dataset` that `local` lacks, the service may
// still hold it, so the returned state unloads it.
[[nodiscard]] LocalState RecoverStandby(LocalState local, const RoutingConfig& config,
                                        const std::string& dataset);

// If `record` predates a promotion, returns it with the two versions and their permissions
// exchanged as in `local`.
[[nodiscard]] NodeRecord ApplyPromotion(NodeRecord record, const LocalState& local);

}  // namespace lockstep
