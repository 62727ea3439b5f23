#include "common/controller/reconcile.h"

#include <algorithm>

#include "common/controller/absences.h"
#include "common/controller/allowed_versions.h"
#include "common/controller/analysis.h"
#include "common/controller/failures.h"
#include "common/controller/fetch_limiter.h"
#include "common/controller/lifecycle.h"
#include "common/controller/peer_plans.h"
#include "common/controller/slots.h"
#include "common/controller/standbys.h"
#include "common/controller/withdrawal.h"
#include "common/model/restore_detection.h"
#include "common/model/slot_transitions.h"
#include "common/model/time_windows.h"
#include "common/scheduler/fleet_counts.h"
#include "common/scheduler/queue_order.h"
#include "common/scheduler/traffic_split.h"

namespace lockstep {
namespace {

// In a large fleet, most swaps change the traffic split too little to justify a write.
constexpr double kSplitTolerance = 0.02;

// Removes nodes that are gone, and fails those that have missed a deadline.
void ReconcileMembership(DatasetUpdate& dataset, const OverlappingDatasets& overlapping,
                         ConditionTimers& timers, LeaderMemory& memory) {
  RemoveDepartedNodes(dataset);
  RemoveRenamedNodes(dataset);
  UpdateLostNodes(dataset, timers);
  RemoveExpiredNodes(dataset, timers);
  RetainAbsentGateways(dataset, timers, memory.gateways);
  EnforceDeadlines(dataset, overlapping, timers);
  RecordFailures(dataset);
}

// Decides which rollout is active, and at which canary step.
void ReconcileRollouts(DatasetUpdate& dataset, const Snapshot& snapshot, ConditionTimers& timers) {
  AdoptVersion(dataset);
  UpdateCheckRequirement(dataset, snapshot.checks);
  MarkRollbackVersionStable(dataset);
  ReconcileVerdict(dataset, snapshot.assessment, timers);
  ReconcileHold(dataset, snapshot.checks, timers);
  const bool finished = FinishRollout(dataset);
  AdvanceUpdatedVersion(dataset);
  RollBackFailedRollout(dataset);
  // After a finish, the waiting rollout of an overlapping dataset goes first.
  if (!finished || !snapshot.overlapping.has_waiting_rollout)
    StartRollout(dataset, snapshot.overlapping);
  if (!dataset.rollouts.active && !dataset.rollouts.waiting) return;
  if (const auto next_change =
          GetWindowState(dataset.spec->windows, snapshot.clock.wall_time).next_change)
    timers.AddDeadline(*next_change);
}

// Records the lowest capacity, begins a step's hold, and deals with failed nodes that block the
// rest.
void TrackRolloutProgress(DatasetUpdate& dataset, const FleetCounts& fleet_counts,
                          PauseReason pause_reason) {
  Rollout& active = dataset.rollouts.active.value();
  dataset.split.lowest_capacity =
      std::min(dataset.split.lowest_capacity, fleet_counts.ComputeCapacity());
  // A pause also keeps a blue-green step from getting its traffic.
  const bool is_shift_paused =
      pause_reason == PauseReason::kPaused && HasBlueGreenService(*dataset.spec);
  if (pause_reason != PauseReason::kHalted && !is_shift_paused) BeginHold(dataset, fleet_counts);
  active.stalled = false;
  const bool awaits_analysis =
      dataset.LimitsSlotsForAnalysis() &&
      std::ranges::any_of(fleet_counts.services, &ServiceCounts::canary_count);
  if (pause_reason == PauseReason::kNone && !active.hold && !awaits_analysis &&
      dataset.slot_quota.remaining_count == 0)
    CloseFailedNodesOrStall(dataset, fleet_counts);
}

// Decides what each node fetches, swaps to and serves, and how traffic is divided.
void ScheduleNodes(DatasetUpdate& dataset, const OverlappingDatasets& overlapping,
                   ConditionTimers& timers) {
  const PauseReason pause_reason = GetPauseReason(dataset, dataset.author.time);
  const SwapPolicy policy = ComputeSwapPolicy(dataset, pause_reason);
  ReconcileFallbackVersions(dataset, policy);
  GrantFetchPermits(dataset);
  AssignPeerPlans(dataset);
  ReconcileSlots(dataset, overlapping, policy);
  const RetiredVersions retired = FindRetiredVersions(dataset, overlapping, policy, timers);
  // The planner counts the nodes that may serve, and its grants change what callers may open on.
  UpdateAllowedVersions(dataset, retired.to_close);
  ScheduleUnloads(dataset, retired);
  if (AssignSlots(dataset, overlapping, policy)) UpdateAllowedVersions(dataset, retired.to_close);
  UpdateSampledNodes(dataset);

  const FleetCounts fleet_counts = CountNodes(dataset, overlapping);
  const bool is_active = dataset.rollouts.active.has_value();
  if (is_active) TrackRolloutProgress(dataset, fleet_counts, pause_reason);
  UpdateTrafficSplit(dataset, fleet_counts, is_active ? kSplitTolerance : 0, retired.to_close);
}

// Used while node epochs exceed ZooKeeper's. Starts no swap: the routes follow the versions that
// the nodes report, and only drained nodes close.
void ReconcileAfterRestore(DatasetUpdate& dataset, ConditionTimers& timers) {
  RemoveDepartedNodes(dataset);
  UpdateLostNodes(dataset, timers);
  ClearSlotQuota(dataset);
  for (auto& [name, service] : dataset.services) {
    for (auto& [node, record] : service.nodes) {
      if (record.has_unstarted_slot()) RevokeSlot(record);
      if (record.drained) record.allowed_version.clear();
    }
  }
}

}  // namespace

Decision Reconcile(const Snapshot& snapshot) {
  Decision decision{.desired = {snapshot.dataset, {kSystemActor, snapshot.clock.wall_time}},
                    .memory = {.gateways = snapshot.memory.gateways}};
  DatasetUpdate& dataset = decision.desired;
  // From here on, `dataset.services` has exactly the spec's services.
  std::erase_if(dataset.services,
                [&](const auto& entry) { return !dataset.spec->services.contains(entry.first); });
  for (const auto& [name, unused] : dataset.spec->services) dataset.services[name];

  // In queue order an external contender is in the lock queue, where later contenders count it.
  OverlappingDatasets overlapping = snapshot.overlapping;
  for (auto& service : overlapping.slot_usage) {
    if (dataset.spec->queue_order) service.second.external_contender_count = 0;
  }

  ConditionTimers timers(snapshot.memory.timer_start_times, snapshot.clock);
  if (!FindNodesWithNewerEpoch(dataset).empty() && !StartRolloutAfterRestore(dataset)) {
    ReconcileAfterRestore(dataset, timers);
    UpdateTrafficSplit(dataset, CountNodes(dataset, overlapping), /*tolerance=*/0);
  } else {
    if (IsStableVersionStale(dataset)) {
      dataset.rollouts.good_versions.clear();
      dataset.rollouts.active.value().fallback_version.clear();
    }
    ReconcileMembership(dataset, overlapping, timers, decision.memory);
    ReconcileRollouts(dataset, snapshot, timers);
    ScheduleNodes(dataset, overlapping, timers);
  }
  ReconcileWithdrawals(dataset, timers);
  decision.memory.timer_start_times = timers.TakeStartTimes();
  decision.next_deadline = timers.next_deadline();
  return decision;
}

}  // namespace lockstep
