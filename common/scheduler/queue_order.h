// Queue order: the planner's grants are published as a quota, and the service's lock decides which
// nodes take them. Everything else is as in coordinated order. Pure.
#pragma once

#include <vector>

#include "common/scheduler/planner.h"

namespace lockstep {

// For the leader. Sets `dataset.slot_quota` to the number of leading `grants` that have the first
// one's CandidateKind, and `lock_permits` on every node that is eligible for them. So any lock
// holder may take a slot, and the head of the queue never waits for a node behind it.
// `fleet_counts` includes `grants`.
void PublishSlotQuota(Dataset& dataset, const FleetCounts& fleet_counts,
                      const std::vector<SlotGrant>& grants);

// For the leader. Sets the quota and every node's `lock_permits` to 0, so that no node queues.
void ClearSlotQuota(Dataset& dataset);

// For the holder of the lock. ClaimSlot requires CanClaimSlot, and returns the quota to write in
// the same transaction as `record`.
bool CanClaimSlot(const Dataset& dataset, const NodeRecord& record);
SlotQuota ClaimSlot(const Dataset& dataset, NodeRecord& record);

}  // namespace lockstep
