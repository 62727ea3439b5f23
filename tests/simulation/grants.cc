#include "tests/simulation/grants.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/scheduler/stop_conditions.h"
#include "tests/simulation/invariants.h"

namespace lockstep::test {
namespace {

constexpr double kEpsilon = 1e-9;

struct NodeChange {
  const std::string& service;
  const std::string& name;
  const NodeRecord& old_record;
  const NodeRecord& record;
  bool present;

  [[nodiscard]] bool granted() const { return record.slot && !old_record.slot; }
};

struct ServiceProgress {
  int node_count = 0;
  int done_count = 0;
  int slot_count = 0;
  int unfinished_count = 0;
  int in_service_grant_count = 0;
};

// With `undo_grants`, reverts only the grants: the same write may also close leaving or drained
// nodes, and that loss of capacity is not caused by a grant.
std::vector<ObservedNode> ListServingNodes(const std::vector<NodeChange>& changes,
                                           bool undo_grants) {
  std::vector<ObservedNode> nodes;
  for (const NodeChange& change : changes) {
    const NodeRecord& record = undo_grants && change.granted() ? change.old_record : change.record;
    if (change.present && record.phase == Phase::kServing && !record.has_in_place_slot() &&
        !record.dirty && !record.leaving && !record.unavailable &&
        record.allowed_version == record.version) {
      nodes.push_back({change.service, change.name, record.version});
      if (!record.GetServedStandby().empty())
        nodes.push_back({change.service, change.name, record.standby.version});
    }
  }
  return nodes;
}

std::string CheckConcurrencyAndCapacity(const std::vector<NodeChange>& changes,
                                        const Dataset& after) {
  std::map<std::string, int> slots;
  for (const NodeChange& change : changes) slots[change.service] += change.record.slot.has_value();
  for (const NodeChange& change : changes) {
    if (!change.granted()) continue;
    if (!change.present) return "budget: an absent node of " + change.service + " got a slot";
    std::string violation = CheckMaxParallel(after, change.service, slots[change.service]);
    if (!violation.empty()) return violation;
  }
  const double capacity_with_grants =
      ComputeServingCapacity(after, ListServingNodes(changes, /*undo_grants=*/false));
  const double capacity_without_grants =
      ComputeServingCapacity(after, ListServingNodes(changes, /*undo_grants=*/true));
  if (capacity_with_grants >=
      std::min(after.GetCapacityFloor(), capacity_without_grants) - kEpsilon)
    return "";
  return fmt::format("budget: a grant took capacity from {} to {}", capacity_without_grants,
                     capacity_with_grants);
}

std::string CheckEvenProgress(const std::vector<NodeChange>& changes, const Dataset& after) {
  std::map<std::string, ServiceProgress> services;
  // Rule 4 is waived for one grant, unless a slot from before this write is still held.
  int remaining_exemption_count = 1;
  for (const auto& [service, node, old_record, record, present] : changes) {
    const bool done = record.HasLoaded(after.rollouts.target());
    ServiceProgress& progress = services[service];
    ++progress.node_count;
    progress.done_count += done;
    progress.slot_count += record.slot.has_value();
    progress.unfinished_count +=
        !done && !record.lost && !record.failure && !record.drained && !record.leaving;
    progress.in_service_grant_count +=
        record.has_in_place_slot() && !old_record.slot && old_record.is_in_service();
    if (old_record.slot && record.slot && old_record.slot->version == record.slot->version)
      remaining_exemption_count = 0;
  }
  for (const auto& [name, progress] : services) {
    if (progress.in_service_grant_count == 0) continue;
    const int progress_minus_max_parallel =
        progress.done_count + progress.slot_count - after.GetMaxParallel(name);
    const bool is_even =
        std::ranges::all_of(services, [&, size = progress.node_count](const auto& entry) {
          const ServiceProgress& other = entry.second;
          return other.unfinished_count == 0 ||
                 progress_minus_max_parallel * other.node_count < (other.done_count + 1) * size;
        });
    if (!is_even) remaining_exemption_count -= progress.in_service_grant_count;
    if (remaining_exemption_count < 0) return "even progress: " + name + " ran ahead";
  }
  return "";
}

std::string CheckRolloutConstraints(const std::vector<NodeChange>& changes, const Dataset& after) {
  const std::optional<Rollout>& active = after.rollouts.active;
  std::map<std::string, std::string> zones;
  std::map<std::string, int> canary_counts;
  std::set<std::string> services_with_grants;
  for (const auto& [service, node, old_record, record, present] : changes) {
    if (record.slot && zones.emplace(service, record.zone).first->second != record.zone) {
      return "zones: " + service + " has slots in two zones";
    }
    if (!active || active->version == after.rollouts.stable()) continue;
    const bool has_target_slot = record.slot && record.slot->version == active->version;
    canary_counts[service] += has_target_slot || (record.Serves(active->version) && !record.lost);
    if (!has_target_slot || old_record.slot) continue;
    services_with_grants.insert(service);
    if (IsHalted(after)) return "a slot was granted after a failure";
    if (record.drained) return "a slot was granted to a drained node";
    if (record.phase == Phase::kServing && (after.rollouts.paused || active->hold)) {
      return "a slot was granted in a pause or a hold";
    }
  }
  for (const std::string& service : services_with_grants) {
    const int size = static_cast<int>(after.service(service).nodes.size());
    if (after.current_step() && canary_counts[service] > after.current_step()->to.Resolve(size)) {
      return "steps: " + service + " exceeded the step's node count";
    }
  }
  return "";
}

}  // namespace

std::string CheckGrants(const Dataset& before, const Dataset& after) {
  std::vector<NodeChange> changes;
  for (const auto& [name, service] : after.services) {
    for (const auto& [node, record] : service.nodes) {
      changes.push_back({name, node, before.service(name).nodes.at(node), record,
                         service.present.contains(node)});
    }
  }
  return CheckConcurrencyAndCapacity(changes, after) + CheckEvenProgress(changes, after) +
         CheckRolloutConstraints(changes, after);
}

}  // namespace lockstep::test
