#include "common/controller/slots.h"

#include <algorithm>

#include "common/model/slot_transitions.h"
#include "common/scheduler/fleet_counts.h"
#include "common/scheduler/queue_order.h"

namespace lockstep {
namespace {

// Revokes unstarted slots if capacity has fallen below the floor and revoking them would raise it.
void RevokeSlotsBelowFloor(Dataset& dataset) {
  const FleetCounts current_counts = CountNodes(dataset);
  if (current_counts.ComputeCapacity() >= current_counts.floor - kCapacityEpsilon) return;
  Dataset after_revocation = dataset;
  for (auto& [name, service] : after_revocation.services) {
    for (auto& [node, record] : service.nodes) {
      if (record.has_unstarted_slot() && record.has_in_place_slot() &&
          record.phase == Phase::kServing)
        RevokeSlot(record);
    }
  }
  if (CountNodes(after_revocation).ComputeCapacity() >
      current_counts.ComputeCapacity() + kCapacityEpsilon)
    dataset = std::move(after_revocation);
}

bool IsSlotAllowed(const NodeRecord& record, const SwapPolicy& policy) {
  if (record.leaving || record.drained) return false;
  if (!record.has_in_place_slot() && (record.needs_drain || !record.is_in_service())) return false;
  if (!record.fallback_version.empty()) return true;
  const bool is_open = record.phase == Phase::kServing &&
                       (!record.unavailable || record.service_down || record.data_missing);
  return is_open ? policy.swap_serving_nodes : policy.swap_closed_nodes;
}

// A node with a fallback version is out of service, so only the budget and the zone can block it.
bool AssignFallbackSlots(Dataset& dataset, ServiceCounts& counts) {
  ServiceState& service = dataset.services.at(counts.service);
  bool any_granted = false;
  for (auto& [node, record] : service.nodes) {
    if (counts.budget.free_count() <= 0) break;
    if (record.fallback_version.empty() || record.staged != record.fallback_version ||
        record.slot || record.HasLoaded(record.fallback_version) || record.IsExcluded() ||
        record.is_closing() || record.leaving || !record.standby.version.empty() ||
        !service.present.contains(node) || !counts.IsZoneAllowed(record.zone)) {
      continue;
    }
    GrantSlot(record, record.fallback_version, counts.budget.max_parallel,
              GetSwapMode(*dataset.spec, counts.service));
    counts.zone = record.zone;
    ++counts.budget.slot_count;
    any_granted = true;
  }
  return any_granted;
}

}  // namespace

SwapPolicy ComputeSwapPolicy(const Dataset& dataset, PauseReason pause_reason) {
  // The wait for a verdict is short, but the hold after an inconclusive one is not.
  const bool is_held =
      dataset.LimitsSlotsForAnalysis() &&
      dataset.rollouts.active.value().analysis.value().verdict != Verdict::kPending;
  const bool is_unrestricted =
      pause_reason == PauseReason::kNone && !dataset.current_step() && !is_held;
  if (is_unrestricted && !(CanRollBack(dataset.rollouts) && HasBlueGreenService(*dataset.spec)))
    return {};
  const FleetCounts fleet_counts = CountNodes(dataset);
  // Until a blue-green rollout shifts traffic, a joining node is useful only on the stable version.
  if (is_unrestricted && !dataset.LimitsSlotsForAnalysis() && !fleet_counts.FindLoadingService())
    return {};
  const std::vector<double> shares = fleet_counts.ComputeShares(AbsentAs::kServing);
  const auto fallback_index = static_cast<size_t>(
      std::ranges::find(fleet_counts.versions, dataset.rollouts.GetFallbackVersion()) -
      fleet_counts.versions.begin());
  const bool use_fallback = fallback_index != kTargetIndex && fallback_index < shares.size() &&
                            shares[fallback_index] > 0;
  if (pause_reason == PauseReason::kNone) return {.use_fallback = use_fallback};
  const bool is_target_only_option =
      fallback_index == kTargetIndex || (!use_fallback && shares[kTargetIndex] > 0);
  return {.swap_serving_nodes = false,
          .swap_closed_nodes = is_target_only_option && pause_reason != PauseReason::kHalted,
          .use_fallback = use_fallback};
}

void ReconcileFallbackVersions(Dataset& dataset, const SwapPolicy& policy) {
  const std::string fallback = dataset.rollouts.GetFallbackVersion();
  const std::string target = dataset.rollouts.target();
  for (auto& [name, service] : dataset.services) {
    const bool fallback_available =
        policy.use_fallback && !dataset.rollouts.LacksArtifact(fallback, name);
    for (auto& [node, record] : service.nodes) {
      if (!record.fallback_version.empty()) {
        if (record.fallback_version != fallback ||
            (!record.has_started_slot() && (!fallback_available || record.is_serving()))) {
          record.fallback_version.clear();
        }
        continue;
      }
      const bool idle =
          !record.slot && !record.is_allowed_to_serve() && !record.IsExcluded() && !record.leaving;
      // While the step is in progress, a retried canary swaps to the target again.
      if (fallback_available && idle && service.present.contains(node) &&
          !record.HasLoaded(target) && !(record.dirty && policy.swap_serving_nodes)) {
        record.fallback_version = fallback;
      }
    }
  }
}

void ReconcileSlots(Dataset& dataset, const OverlappingDatasets& overlapping,
                    const SwapPolicy& policy) {
  bool any_unstarted = false;
  for (auto& [name, service] : dataset.services) {
    // A node must not stay withdrawn while a maintenance lock or a lowered max_parallel blocks it.
    ConcurrencyBudget budget{.max_parallel = dataset.GetMaxParallel(name),
                             .other_holder_count = overlapping.GetSlotUsage(name).total_count()};
    for (const auto& [node, record] : service.nodes) budget.slot_count += record.slot ? 1 : 0;
    for (auto& [node, record] : service.nodes) {
      if (!record.slot) continue;
      const std::string target = dataset.GetTarget(name, record);
      // The staged copy was corrupt or the agent has restarted, and staging again may be slow.
      const bool is_fetching =
          record.staged != target && service.FindFetchProgress(node) != nullptr;
      if (record.slot->started) {
        RetargetSlot(record, target);
      } else if (budget.free_count() < 0 || !IsSlotAllowed(record, policy) ||
                 !service.present.contains(node) || record.slot->version != target || is_fetching) {
        RevokeSlot(record);
        --budget.slot_count;
      } else {
        any_unstarted = true;
      }
    }
  }
  if (any_unstarted) RevokeSlotsBelowFloor(dataset);
}

bool AssignSlots(Dataset& dataset, const OverlappingDatasets& overlapping,
                 const SwapPolicy& policy) {
  bool any_granted = false;
  if (policy.use_fallback) {
    for (ServiceCounts& counts : CountNodes(dataset, overlapping).services) {
      any_granted = AssignFallbackSlots(dataset, counts) || any_granted;
    }
  }
  const std::string target = dataset.rollouts.target();
  const bool may_grant = policy.swap_closed_nodes && !target.empty();
  if (!may_grant || !dataset.spec->queue_order) ClearSlotQuota(dataset);
  if (!may_grant) return any_granted;

  Candidates candidates;
  FleetCounts fleet_counts = CountNodes(dataset, overlapping, &candidates);
  fleet_counts.only_closed_nodes_may_swap = !policy.swap_serving_nodes;
  const std::vector<SlotGrant> grants = PlanGrants(fleet_counts, candidates);
  if (dataset.spec->queue_order) {
    PublishSlotQuota(dataset, fleet_counts, grants);
    return any_granted;
  }
  for (const SlotGrant& grant : grants) {
    const ServiceCounts& counts = fleet_counts.services[grant.service_index];
    GrantSlot(dataset.services.at(counts.service).nodes.at(grant.node), target,
              counts.budget.max_parallel, GetSwapMode(*dataset.spec, counts.service));
  }
  return any_granted || !grants.empty();
}

}  // namespace lockstep
