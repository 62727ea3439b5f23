// Decides how unpinned requests are divided among a dataset's versions. Pure; the leader stores the
// result. Gateways read `split.shares`, and blue-green gates read `rollouts.gate_weights`.
#pragma once

#include <set>
#include <string>

#include "common/scheduler/fleet_counts.h"

namespace lockstep {

// The target's share while the analysis of a blue-green rollout without steps has no verdict.
inline constexpr double kAnalysisTrafficShare = 0.1;

// Updates the gate weights, and all of `dataset.split` except `lowest_capacity`. Keeps the shares
// if the limit is unchanged and no share differs by `tolerance`, relative to its size.
//
// The shares follow capacity, with the target first where nodes serve two versions. The current
// step's `traffic` limits the target's share. That limit also applies during a rollback of the
// step, and yields what the other versions cannot take while they are below the floor. While
// blue-green nodes are loading, the target's share does not rise.
//
// `closing_versions` get no traffic unless no other version can take it.
void UpdateTrafficSplit(Dataset& dataset, const FleetCounts& fleet_counts, double tolerance,
                        const std::set<std::string>& closing_versions = {});

// Returns `shares` scaled to a sum of 1: each version's fraction of unpinned requests.
VersionShares NormalizeShares(VersionShares shares);

}  // namespace lockstep
