// The invariants that SimulatedFleet (decision functions only) and loops/SimulatedCluster (whole
// programs) both check, as pure functions of what they observe. A simulator's InvariantChecker
// selects the nodes to which a rule applies, given the faults that it injects. Each Check function
// returns the violation, or an empty string. None calls the product's planner or reconciler.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/model/dataset.h"

namespace lockstep::test {

// Does not own its strings.
struct ObservedNode {
  std::string_view service;
  std::string_view name;
  std::string_view version;  // The version on which it handles requests, or empty for none.
};

// A node or gateway that has a route to a given node, and does not treat it as withdrawn.
struct ObservedCaller {
  std::string id;
  std::optional<std::string> version;  // Nullopt for a gateway, which calls every version.
};

// Pairs of a service and a version.
using ServiceVersions = std::set<std::pair<std::string_view, std::string_view>>;

// Every service that one of `callers` calls must be in `served` with that caller's version.
std::string CheckPairing(const Spec& spec, const std::vector<ObservedNode>& callers,
                         const ServiceVersions& served);

// When `closed_node` closes for a swap, none of `callers` may be sending its version to it.
std::string CheckWithdrawal(const ObservedNode& closed_node,
                            const std::vector<ObservedCaller>& callers);

// When /updated changes to `updated_version`, all of `nodes` must serve that version.
std::string CheckUpdatedVersion(const std::string& updated_version,
                                const std::vector<ObservedNode>& nodes);

// After a grant in `service`, `slot_count` must be at most the service's max_parallel.
std::string CheckMaxParallel(const Dataset& dataset, const std::string& service, int slot_count);

// Returns the sum, over versions, of the lowest fraction of a service's nodes that serve it. A
// node may be listed for two versions, so the result is at most each service's fraction of nodes.
double ComputeServingCapacity(const Dataset& dataset,
                              const std::vector<ObservedNode>& serving_nodes);

}  // namespace lockstep::test
