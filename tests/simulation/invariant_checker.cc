#include "tests/simulation/invariant_checker.h"

#include <algorithm>

#include "common/model/routes.h"
#include "tests/simulation/grants.h"
#include "tests/simulation/invariants.h"

namespace lockstep::test {
namespace {

// A live node that is not serving has an empty version.
std::vector<ObservedNode> ListLiveNodes(const SimulatedFleet& fleet) {
  std::vector<ObservedNode> nodes;
  for (const SimulatedNode& node : fleet.nodes) {
    if (!node.alive) continue;
    nodes.push_back({node.service, node.name});
    if (node.local.gate_phase == GatePhase::kServing) nodes.back().version = node.local.version;
  }
  return nodes;
}

const NodeRecord& GetNodeRecord(const Dataset& dataset, const SimulatedNode& node) {
  return dataset.service(node.service).nodes.at(node.name);
}

}  // namespace

std::string InvariantChecker::Run(int max_event_count) {
  Dataset before = fleet_.stored;
  for (int event = 0; event < max_event_count; ++event) {
    const bool any_dead = !std::ranges::all_of(fleet_.nodes, &SimulatedNode::alive);
    std::set<std::string> serving;
    for (const SimulatedNode& node : fleet_.nodes) {
      if (node.local.gate_phase == GatePhase::kServing) serving.insert(node.id());
      // A dead caller never acknowledges, so a departing node closes after withdraw_timeout.
      const bool is_departing = any_dead && IsDeparting(GetNodeRecord(fleet_.stored, node));
      if ((!node.alive || is_departing) && node.local.is_open())
        versions_of_dead_nodes_.emplace(node.service, node.local.version);
      if (GetNodeRecord(fleet_.stored, node).is_in_service()) routed_nodes_.insert(node.id());
      if (node.local.gate_phase == GatePhase::kClosed) routed_nodes_.erase(node.id());
    }
    if (!fleet_.RunNextEvent()) return "";

    std::string violation = FindPairingViolation() + FindWithdrawalViolation(serving);
    if (before != fleet_.stored) {
      violation += CheckGrants(before, fleet_.stored) + FindUpdatedVersionViolation(before);
      before = fleet_.stored;
    }
    if (!violation.empty()) return violation;
    std::vector<ObservedNode> serving_nodes = ListLiveNodes(fleet_);
    std::erase_if(serving_nodes, [](const ObservedNode& node) { return node.version.empty(); });
    lowest_capacity_ =
        std::min(lowest_capacity_, ComputeServingCapacity(fleet_.stored, serving_nodes));
  }
  return max_event_count == 1'000'000 ? "progress: the fleet never becomes idle" : "";
}

std::string InvariantChecker::FindPairingViolation() const {
  // A dead node counts as open on its last version: the coordinator cannot prevent its loss.
  ServiceVersions served(versions_of_dead_nodes_.begin(), versions_of_dead_nodes_.end());
  std::vector<ObservedNode> callers;
  for (const SimulatedNode& node : fleet_.nodes) {
    if (node.local.is_open()) served.emplace(node.service, node.local.version);
    if (!node.alive || node.local.gate_phase == GatePhase::kClosed) continue;
    // Exempt: its callee left the fleet while it was opening, before any route led to it.
    const NodeRecord& record = GetNodeRecord(fleet_.stored, node);
    if (record.allowed_version.empty() && !record.slot && !routed_nodes_.contains(node.id()))
      continue;
    callers.push_back({node.service, node.name, node.local.version});
  }
  return CheckPairing(*fleet_.stored.spec, callers, served);
}

std::string InvariantChecker::FindWithdrawalViolation(
    const std::set<std::string>& were_serving) const {
  for (const SimulatedNode& node : fleet_.nodes) {
    if (!node.local.dirty || !were_serving.contains(node.id())) continue;
    std::vector<ObservedCaller> callers;
    for (const SimulatedNode& caller : fleet_.nodes) {
      if (caller.alive && caller.local.gate_phase != GatePhase::kClosed &&
          caller.routed_callees.contains(node.id())) {
        callers.push_back({caller.id(), caller.local.version});
      }
    }
    std::string violation = CheckWithdrawal({node.service, node.name, node.local.version}, callers);
    if (!violation.empty()) return violation;
  }
  return "";
}

std::string InvariantChecker::FindUpdatedVersionViolation(const Dataset& before) const {
  const std::string updated = fleet_.stored.rollouts.updated_version;
  if (updated == before.rollouts.updated_version) return "";
  return CheckUpdatedVersion(updated, ListLiveNodes(fleet_));
}

}  // namespace lockstep::test
