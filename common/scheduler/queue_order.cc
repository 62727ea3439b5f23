#include "common/scheduler/queue_order.h"

#include <algorithm>
#include <utility>

#include "common/model/slot_transitions.h"

namespace lockstep {

void PublishSlotQuota(Dataset& dataset, const FleetCounts& fleet_counts,
                      const std::vector<SlotGrant>& grants) {
  const ServiceCounts& counts = fleet_counts.services.front();
  // While the floor blocks the rollout, no node may hold the lock: maintenance may need it to
  // unblock the rollout.
  if (counts.budget.slot_count + counts.opening_count == 0) return ClearSlotQuota(dataset);

  const auto has_other_kind = [&](const SlotGrant& grant) {
    return grant.kind != grants.front().kind;
  };
  const std::string& target = dataset.slot_quota.version = dataset.rollouts.target();
  dataset.slot_quota.remaining_count =
      static_cast<int>(std::ranges::find_if(grants, has_other_kind) - grants.begin());
  const auto is_eligible = [&](const NodeRecord& record) {
    if (grants.empty())
      return record.lock_permits > 0 &&
             !(fleet_counts.only_closed_nodes_may_swap && record.is_in_service());
    return counts.IsZoneAllowed(record.zone) &&
           fleet_counts.GetCandidateKind(record) == grants.front().kind;
  };
  ServiceState& service = dataset.services.at(counts.service);
  for (auto& [node, record] : service.nodes) {
    const bool may_queue =
        service.present.contains(node) && record.CanSwapTo(target) && is_eligible(record);
    record.lock_permits = may_queue ? counts.budget.max_parallel : 0;
  }
}

void ClearSlotQuota(Dataset& dataset) {
  dataset.slot_quota.remaining_count = 0;
  for (auto& [name, service] : dataset.services) {
    for (auto& [node, record] : service.nodes) record.lock_permits = 0;
  }
}

bool CanClaimSlot(const Dataset& dataset, const NodeRecord& record) {
  // A pause or rollback is stored before the leader has updated the quota for it.
  const Rollouts& rollouts = dataset.rollouts;
  const bool has_pause_or_rollback =
      rollouts.paused || (rollouts.active && rollouts.waiting && rollouts.waiting->rollback);
  return dataset.slot_quota.remaining_count > 0 && record.lock_permits > 0 &&
         record.CanSwapTo(dataset.slot_quota.version) &&
         !(has_pause_or_rollback && record.is_in_service());
}

SlotQuota ClaimSlot(const Dataset& dataset, NodeRecord& record) {
  SlotQuota quota = dataset.slot_quota;
  --quota.remaining_count;
  GrantSlot(record, quota.version, std::exchange(record.lock_permits, 0), dataset.spec->swap_mode)
      .self_granted = true;
  record.allowed_version = quota.version;
  return quota;
}

}  // namespace lockstep
