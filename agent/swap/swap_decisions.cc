#include "agent/swap/swap_decisions.h"

#include <utility>

#include "agent/swap/standby_decisions.h"
#include "common/model/slot_transitions.h"

namespace lockstep {
namespace {

bool HasSwapFailed(const SwapProgress& progress, const Assignment& assignment) {
  return progress.failure || assignment.record.failure;
}

SwapStep GetNextLoadStep(const SwapProgress& progress, const std::string& version) {
  if (progress.staged_version != version) return SwapStep::kNone;
  if (progress.swapping_to != version)
    return progress.integrity_check_pending ? SwapStep::kNone : SwapStep::kSwitchSymlink;
  if (progress.last_completed_step == SwapStep::kSwitchSymlink) return SwapStep::kReload;
  return progress.last_completed_step == SwapStep::kReload ? SwapStep::kHealth : SwapStep::kCommit;
}

// A hot slot drains like any other if the gate is not open.
bool KeepsServing(const Slot& slot, const LocalState& local) {
  return slot.mode == SwapMode::kHot && local.gate_phase == GatePhase::kServing;
}

Phase ToNodePhase(GatePhase gate_phase) {
  if (gate_phase == GatePhase::kServing) return Phase::kServing;
  return gate_phase == GatePhase::kDraining ? Phase::kDraining : Phase::kClosed;
}

// The next step for the version that `current` points to.
SwapStep GetNextInPlaceStep(const LocalState& local, const SwapProgress& progress,
                            const Assignment& assignment) {
  const Slot* const slot =
      assignment.record.has_in_place_slot() ? &*assignment.record.slot : nullptr;
  const bool has_failed = HasSwapFailed(progress, assignment);
  const bool is_leaving = progress.leave_state != LeaveState::kNotLeaving;
  const bool is_swapping =
      slot && slot->started && !has_failed && !is_leaving && !local.HasLoaded(slot->version);
  const bool is_version_allowed =
      !local.version.empty() && local.HasLoaded(assignment.record.allowed_version) && !is_leaving;
  const auto fail_readiness_before = [&](SwapStep closing_step) {
    const bool needs_drain_delay =
        local.gate_phase == GatePhase::kServing && assignment.drain_delay > Duration::zero();
    return needs_drain_delay && progress.last_completed_step != SwapStep::kFailReadiness
               ? SwapStep::kFailReadiness
               : closing_step;
  };

  if (is_swapping && KeepsServing(*slot, local))
    return local.dirty ? GetNextLoadStep(progress, slot->version) : SwapStep::kMarkDirty;
  if (is_swapping && (!local.dirty || local.is_open()))
    return fail_readiness_before(SwapStep::kMarkDirty);
  switch (local.gate_phase) {
    case GatePhase::kOpening:
    case GatePhase::kServing:
      if (is_leaving) {
        const bool may_close =
            progress.leave_state == LeaveState::kTimedOut ||
            (assignment.record.leaving && assignment.record.is_withdrawal_complete());
        return may_close ? fail_readiness_before(SwapStep::kClose) : SwapStep::kNone;
      }
      // While there is a slot, the allowed version applies only after the swap.
      if (!slot && !is_version_allowed) {
        const bool is_withdrawn = assignment.record.phase != Phase::kServing ||
                                  assignment.record.is_withdrawal_complete();
        return is_withdrawn || local.dirty ? fail_readiness_before(SwapStep::kClose)
                                           : SwapStep::kNone;
      }
      // `undrain` would put a node whose gate is closed back in a load balancer.
      if (local.gate_phase == GatePhase::kServing || progress.unavailable) return SwapStep::kNone;
      return progress.last_completed_step == SwapStep::kUndrain ? SwapStep::kAwaitLoadBalancer
                                                                : SwapStep::kUndrain;
    case GatePhase::kDraining:
      if (local.is_reopening() && !is_leaving && slot) return SwapStep::kNone;
      if (local.is_reopening() && is_version_allowed) return SwapStep::kOpen;
      return has_failed && local.dirty ? SwapStep::kNone : SwapStep::kDrain;
    case GatePhase::kClosed:
      break;
  }
  if (is_swapping) return GetNextLoadStep(progress, slot->version);
  // Open only after reading the commit back, so that a rejected commit leaves the gate closed.
  return is_version_allowed && !slot && !has_failed && !assignment.record.dirty ? SwapStep::kOpen
                                                                                : SwapStep::kNone;
}

}  // namespace

bool NeedsStaging(const LocalState& local, const SwapProgress& progress,
                  const Assignment& assignment) {
  const bool has_failed = progress.failure || (assignment.record.failure && !progress.retrying);
  const bool lacks_target =
      !local.Holds(assignment.target) && (!assignment.record.drained || assignment.record.slot);
  return !assignment.target.empty() && progress.leave_state == LeaveState::kNotLeaving &&
         !has_failed && progress.staged_version != assignment.target &&
         (lacks_target || progress.repairing);
}

SwapStep GetNextStep(const LocalState& local, const SwapProgress& progress,
                     const Assignment& assignment) {
  const SwapStep step = GetNextInPlaceStep(local, progress, assignment);
  return step == SwapStep::kNone ? GetNextStandbyStep(local, progress, assignment) : step;
}

LocalState ApplyStep(SwapStep step, LocalState local, const Assignment& assignment) {
  switch (step) {
    case SwapStep::kMarkDirty:
      local.reopenable =
          local.is_reopening() || (!local.dirty && local.gate_phase == GatePhase::kServing &&
                                   !KeepsServing(*assignment.record.slot, local));
      local.dirty = true;
      local.epoch = assignment.epoch;
      local.fleet_id = assignment.fleet_id;
      local.previous_version = local.version;
      if (KeepsServing(*assignment.record.slot, local)) break;
      [[fallthrough]];
    case SwapStep::kClose:
      if (local.is_open()) local.gate_phase = GatePhase::kDraining;
      break;
    case SwapStep::kDrain:
      local.gate_phase = GatePhase::kClosed;
      local.reopenable = false;
      break;
    case SwapStep::kCommit:
      local.version = assignment.record.slot->version;
      local.digest = assignment.artifact ? assignment.artifact->digest : "";
      local.dirty = false;
      local.epoch = assignment.epoch;
      local.adopted_artifact.reset();
      local.is_foreign = false;
      break;
    case SwapStep::kOpen:
      local.gate_phase = GatePhase::kOpening;
      local.reopenable = false;
      break;
    case SwapStep::kAwaitLoadBalancer:
      local.gate_phase = GatePhase::kServing;
      break;
    default:
      return ApplyStandbyStep(step, std::move(local), assignment);
  }
  return local;
}

SwapProgress ApplyStep(SwapStep step, SwapProgress progress, const Assignment& assignment) {
  if (step == SwapStep::kSwitchSymlink) progress.swapping_to = assignment.record.slot->version;
  // After kLoad, the slot may have been ended or given another version.
  if (step == SwapStep::kLoad && assignment.record.slot)
    progress.swapping_to = assignment.record.slot->version;
  if (step == SwapStep::kCommit || step == SwapStep::kCommitLoad || step == SwapStep::kBeginUnload)
    progress.swapping_to.clear();
  progress.last_completed_step = step;
  return progress;
}

LocalState MakeDirtyState(LocalState state) {
  state.dirty = true;
  state.reopenable = false;
  if (state.is_open()) state.gate_phase = GatePhase::kDraining;
  return state;
}

std::optional<LocalState> RecoverDeletedState(const RoutingConfig& config,
                                              const std::string& dataset) {
  const Versions& versions = config.gate.open ? config.gate.versions : config.outbound_versions;
  const auto served = versions.find(dataset);
  if (served == versions.end() || served->second.empty()) return std::nullopt;
  return MakeDirtyState({.version = served->second, .gate_phase = GatePhase::kServing});
}

SwapProgress ReconcileProgress(SwapProgress progress, const std::string& old_target,
                               const Assignment& assignment, bool is_failure_reported) {
  // After a failure the data is checked again: it may be the cause.
  if (old_target != assignment.target || (assignment.record.failure && !progress.retrying) ||
      is_failure_reported) {
    progress.staged_version.clear();
    progress.failure.reset();
  }
  if (old_target != assignment.target) {
    progress.needs_drain = false;
    progress.drain_reason.clear();
  }
  if (!assignment.record.slot) progress.swapping_to.clear();
  if (!assignment.rollout_id.empty() && assignment.rollout_id != progress.times.rollout) {
    progress.times = {assignment.rollout_id};
  }
  return progress;
}

NodeRecord ClearStaleAssignment(NodeRecord record, const LocalState& local) {
  DropSlot(record);
  // A drain that is older than the node's first report is from the backup, and has since ended.
  if (record.epoch != local.epoch && local.is_open()) record.drained.reset();
  if (!record.leaving && !record.drained) record.withdrawal.reset();
  record.allowed_version = local.is_open() && !local.dirty && !record.drained ? local.version : "";
  const bool keeps_standby = local.standby.is_admitting() && !record.allowed_version.empty();
  record.allowed_standby = keeps_standby ? local.standby.version : "";
  record.unload_version.clear();
  record.fallback_version.clear();
  record.lock_permits = 0;
  return record;
}

NodeRecord AdvanceNodeRecord(NodeRecord record, const LocalState& local,
                             const SwapProgress& progress, bool holds_lock) {
  record = ApplyPromotion(std::move(record), local);
  record.version = local.version;
  record.standby = local.standby;
  record.needs_drain = progress.needs_drain;
  record.drain_reason = progress.drain_reason;
  record.staged = progress.staged_version;
  record.digest = local.digest;
  record.unavailable = progress.unavailable;
  // A node that waits for another dataset must not keep a slot of this one.
  record.phase = progress.unavailable ? Phase::kServing : ToNodePhase(local.gate_phase);
  record.dirty = local.dirty;
  record.activity = progress.activity;
  if (record.fetch_permit != progress.fetching_version) record.fetch_permit.clear();
  if (!progress.has_peer_transfer) record.peer_plan.reset();
  record.adopted = local.adopted_artifact.has_value();
  record.leaving = progress.leave_state != LeaveState::kNotLeaving;
  record.service_down = progress.service_down;
  record.data_missing = progress.unavailable && progress.data_missing;
  // The flag extends swap_timeout, so it stays set until the slot ends.
  record.recent_abort = progress.recent_abort || (record.slot && record.recent_abort);
  // The service has recovered, so the swap that failed while it was down is retried.
  const bool service_recovered =
      std::exchange(record.down_before_swap, local.down_before_swap) && !local.down_before_swap;
  if (service_recovered && record.failure && record.failure->ignored && !record.drained)
    record.failure.reset();
  if (record.verify_request == progress.accepted_verify_request) record.verify_request = 0;
  // The retry has fetched the version, or has ended in a failure of another kind.
  if (progress.retrying && record.failure && record.failure->retryable &&
      (progress.staged_version == record.failure->version || progress.failure)) {
    record.failure.reset();
  }
  // A service that stops with its agent fails its hooks, which is no reason to stop a rollout.
  if (progress.failure && !record.failure && !record.leaving) {
    record.failure.emplace(*progress.failure).ignored |= record.drained && !record.slot;
  }
  if (!record.slot || record.leaving) return record;

  Slot& slot = *record.slot;
  // A version cannot be its own standby. The dirty node is closed, so draining costs no capacity.
  if (slot.started && slot.mode == SwapMode::kBlueGreen && local.dirty &&
      slot.version == local.version && local.standby.version.empty())
    slot.mode = SwapMode::kDrain;
  if (record.failure ||
      (record.has_in_place_slot() ? local.HasLoaded(slot.version) : local.Holds(slot.version))) {
    // A node that failed before its data changed keeps serving its previous version.
    if (record.failure && record.has_in_place_slot())
      record.allowed_version = local.is_open() || local.is_reopening() ? local.version : "";
    record.recent_abort = false;
    EndSlot(record);
    return record;
  }
  const bool keeps_serving = KeepsServing(slot, local) || !record.has_in_place_slot();
  const bool can_start = (keeps_serving || record.is_withdrawal_complete()) &&
                         (holds_lock || slot.self_granted) &&
                         progress.staged_version == slot.version && !progress.health_unknown &&
                         !progress.integrity_check_pending && !progress.awaits_resources;
  if (slot.started || can_start)
    StartSlot(record, /*will_close=*/local.is_open() && !keeps_serving);
  return record;
}

NodeRecord BuildReport(const ReportInput& input) {
  const NodeRecord& stored = input.stored;
  const LocalState& local = input.local;
  NodeRecord record =
      AdvanceNodeRecord(input.is_ahead_of_zookeeper ? ClearStaleAssignment(stored, local) : stored,
                        local, input.progress, input.holds_lock);
  record.address = input.address;
  record.zone = input.zone;
  record.counts_requests = input.counts_requests;
  record.data_directory_id = input.data_directory_id;
  record.lost = false;
  // If ZooKeeper has lost the node's version, keep serving it until the coordinator disallows it.
  if (!stored.slot && stored.version != local.version && stored.standby.version != local.version &&
      local.is_open()) {
    record.allowed_version = local.version;
    if (local.standby.is_admitting()) record.allowed_standby = local.standby.version;
  }
  return record;
}

NodeRecord AddEpochAndTimes(NodeRecord report, const ReportInput& input) {
  if (report != input.stored || !input.has_joined || input.is_ahead_of_zookeeper)
    report.epoch = input.local.epoch;
  if (report != input.stored && !input.progress.times.rollout.empty())
    report.times = input.progress.times;
  return report;
}

}  // namespace lockstep
