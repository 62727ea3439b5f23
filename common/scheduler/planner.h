// Chooses which nodes get a slot next. Pure: no I/O, clock or randomness.
//
// The service with the least progress goes first. Its candidate is a closed node, else one whose
// removal costs no capacity, else one on its old version with the smallest share. The candidate is
// granted a slot if, with absent nodes counted both as down and as serving:
//
//  1. the service has a free slot, and the node is not the last on a version that a caller is on
//     (or among the last `min_count_for_absent_caller`, for an absent caller that knows only a
//     subset);
//  2. capacity stays at or above the floor, or does not decrease;
//  3. with three or more versions, a dry run from the resulting state finishes;
//  4. the service does not get ahead of another:
//       (done + slots + 1 - max_parallel) / size < (other's done + 1) / other's size;
//  5. unless the floor is 0, some capacity would remain if the unhealthy and lost nodes worked.
//     They may work, and callers still try them.
//
// When no candidate passes and no service has work in progress, rule 4 is waived. Rule 5 is
// waived next, unless a service has an absent node or other work uses all of its budget.
// An open node whose service is unhealthy goes before the healthy ones, under rules 1 and 5 only.
//
// A blue-green node keeps serving, so only the budget and the step limit its slot. Rule 4 holds
// back draining swaps until the blue-green services have loaded.
//
// A canary step limits a service's slots, and its concurrent slots must be in one zone. In a
// rollback, broken nodes go before serving nodes.
//
// Example: a calls b, each has two nodes, and the floor is 50%. a1 goes first and reduces the old
// version's share to 1/2. b1 then costs no capacity, and goes too. a2 would reduce capacity to 0,
// so it waits until both serve again.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/scheduler/fleet_counts.h"

namespace lockstep {

struct SlotGrant {
  int service_index = 0;
  CandidateKind kind;
  std::string node;
};

// Returns every slot that can be granted now, in order, and adds them to `fleet_counts`.
std::vector<SlotGrant> PlanGrants(FleetCounts& fleet_counts, Candidates& candidates);

enum class BlockReason {
  kNone,
  kNoData,
  kCanaryStep,
  kBudget,
  kRepairPending,
  kZone,
  kNoCandidate,
  kPairing,
  kCapacity,
  kDeadEnd,
  kTooFarAhead
};

struct GrantResult {
  BlockReason block_reason = BlockReason::kNone;
  CandidateKind kind;            // Of the candidate node.
  int other_service_index = -1;  // The service without data, the caller, or the slowest service.
  double capacity_after = 0;
};

// Returns whether the service at index `service` could be granted a slot now, and if not, why.
GrantResult EvaluateGrant(const FleetCounts& fleet_counts, int service);

// True if rules 1 and 2 allow a node that serves `version` in that service to close permanently.
bool CanCloseNode(const FleetCounts& fleet_counts, int service_index, int version);

// Removes the retainable nodes from the undrained counts, as if they closed a version when needed.
FleetCounts AssumeCallersCanClose(FleetCounts fleet_counts);

// Returns the versions whose last node in a service can be granted a draining slot once its
// blue-green callers have closed that version.
std::set<std::string> FindVersionsAwaitingCallers(const FleetCounts& fleet_counts);

struct DryRunResult {
  bool finishes = false;
  double lowest_capacity = 0;
};

// Assumes that slot holders and closed nodes reach the target, then swaps the rest one at a time.
DryRunResult DryRunRollout(FleetCounts fleet_counts, AbsentAs absent_as = AbsentAs::kServing);

}  // namespace lockstep
