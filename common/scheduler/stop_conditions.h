// Decides whether a rollout has failed, and what else prevents it from granting slots. Pure.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/model/dataset.h"

namespace lockstep {

// Returns the ids of the nodes that have failed on the active rollout's version.
std::vector<std::string> FindFailedNodes(const Dataset& dataset);

// Returns a service whose hosts the active rollout appears to crash, or "". Its count in
// `nodes_lost_after_swap` is at least 2, and exceeds both max_failures and its number of present
// nodes on the version.
std::string FindServiceLosingNodes(const Dataset& dataset);

// True if there is a crashing service, the check has failed, or more than max_failures nodes have
// failed. A rollback does not count nodes that were broken before it, are drained, or failed to
// fetch: the other nodes have the data, and still serve the version that is being rolled back.
bool IsHalted(const Dataset& dataset);

// Returns why the active rollout cannot continue without intervention: it is halted, or needs its
// failed nodes. Returns nullopt if it can continue.
std::optional<Failure> FindStopCause(const Dataset& dataset);

// True if a rollout is active and there is another version to roll back to.
bool CanRollBack(const Rollouts& rollouts);

// True if the active rollout has stopped and an automatic rollback is due.
bool ShouldRollBack(const Dataset& dataset);

enum class PauseReason { kNone, kHalted, kPaused, kOutsideWindows, kHolding };

// Returns why the active rollout may not grant slots.
PauseReason GetPauseReason(const Dataset& dataset, WallTime now);

// Returns why the waiting rollout may not start, even if no other rollout blocks it.
PauseReason GetWaitingRolloutPauseReason(const Dataset& dataset, WallTime now);

// True if the node's service went down on the version being rolled out. Unless it recovers within
// absent_grace, the node fails. The rollout does not finish in the meantime.
bool IsDownOnTarget(const Dataset& dataset, const NodeRecord& node);

// Returns the ids of the present nodes for which IsDownOnTarget is true.
std::vector<std::string> FindNodesDownOnTarget(const Dataset& dataset);

// True if the active rollback stopped before any node served its version: none could fetch it.
bool IsRollbackUnfetchable(const Dataset& dataset);

}  // namespace lockstep
