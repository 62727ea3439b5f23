#include "agent/swap/standby_decisions.h"

#include <utility>

namespace lockstep {
namespace {

// For a node that admits both versions.
bool ShouldPromote(const LocalState& local, const SwapProgress& progress,
                   const Assignment& assignment) {
  if (local.gate_phase != GatePhase::kServing || assignment.record.allowed_version != local.version)
    return false;
  // The node counts as down while its version is, so the target would never get traffic.
  if (progress.service_down) return local.standby.version == assignment.target;
  return assignment.gate_weights.contains(local.standby.version) &&
         !assignment.gate_weights.contains(local.version);
}

LocalState PromoteStandby(LocalState local) {
  std::swap(local.version, local.standby.version);
  std::swap(local.digest, local.standby_digest);
  local.previous_version = local.standby.version;
  if (std::exchange(local.dirty, false)) local.standby.phase = StandbyPhase::kUnloading;
  local.adopted_artifact.reset();
  local.is_foreign = local.reopenable = false;
  return local;
}

}  // namespace

SwapStep GetNextStandbyStep(const LocalState& local, const SwapProgress& progress,
                            const Assignment& assignment) {
  const NodeRecord& record = assignment.record;
  const Standby& standby = local.standby;
  const std::optional<Failure>& failure = progress.failure ? progress.failure : record.failure;
  const bool is_leaving = progress.leave_state != LeaveState::kNotLeaving;
  const bool must_load = record.has_started_slot() && !record.has_in_place_slot() && !failure &&
                         !is_leaving && record.slot->version != local.version &&
                         !standby.HasLoaded(record.slot->version);
  const bool is_staged = must_load && progress.staged_version == record.slot->version &&
                         !progress.integrity_check_pending;
  // A standby that was down before it became the target, as in a rollback, gets a new load.
  const bool needs_reload = progress.standby_down && !progress.service_down &&
                            standby.version == assignment.target &&
                            progress.staged_version != standby.version;
  // Another dataset cannot swap while this one has a standby.
  const bool must_discard = needs_reload || (failure && failure->version == standby.version) ||
                            progress.is_closed_for_other_dataset;
  const bool may_admit = record.allowed_standby == standby.version && local.is_open() &&
                         !progress.standby_down && !must_discard;
  switch (standby.phase) {
    case StandbyPhase::kNone:
      return is_staged ? SwapStep::kBeginLoad : SwapStep::kNone;
    case StandbyPhase::kLoading:
      if (!must_load || record.slot->version != standby.version) return SwapStep::kBeginUnload;
      if (progress.swapping_to != standby.version)
        return is_staged ? SwapStep::kLoad : SwapStep::kNone;
      return progress.last_completed_step == SwapStep::kHealth ? SwapStep::kCommitLoad
                                                               : SwapStep::kHealth;
    case StandbyPhase::kClosed:
      if (record.unload_version == standby.version || must_load || must_discard || is_leaving)
        return SwapStep::kBeginUnload;
      if (local.gate_phase == GatePhase::kClosed && !record.slot &&
          record.allowed_version == standby.version)
        return SwapStep::kPromote;
      return may_admit ? SwapStep::kOpenStandby : SwapStep::kNone;
    case StandbyPhase::kOpening:
      return may_admit ? SwapStep::kConfirmStandby : SwapStep::kCloseStandby;
    case StandbyPhase::kOpen:
      if (!may_admit) return SwapStep::kCloseStandby;
      return ShouldPromote(local, progress, assignment) ? SwapStep::kPromote : SwapStep::kNone;
    case StandbyPhase::kDraining:
      return SwapStep::kDrainStandby;
    case StandbyPhase::kUnloading:
      return SwapStep::kUnload;
  }
  std::unreachable();
}

LocalState ApplyStandbyStep(SwapStep step, LocalState local, const Assignment& assignment) {
  StandbyPhase& phase = local.standby.phase;
  switch (step) {
    case SwapStep::kBeginLoad:
      local.standby = {assignment.record.slot.value().version, StandbyPhase::kLoading};
      local.epoch = assignment.epoch;
      local.fleet_id = assignment.fleet_id;
      break;
    case SwapStep::kCommitLoad:
      local.standby_digest = assignment.artifact ? assignment.artifact->digest : "";
      [[fallthrough]];
    case SwapStep::kDrainStandby:
      phase = StandbyPhase::kClosed;
      break;
    case SwapStep::kOpenStandby:
      phase = StandbyPhase::kOpening;
      break;
    case SwapStep::kConfirmStandby:
      phase = StandbyPhase::kOpen;
      break;
    case SwapStep::kPromote:
      local.epoch = assignment.epoch;
      return PromoteStandby(std::move(local));
    case SwapStep::kCloseStandby:
      phase = StandbyPhase::kDraining;
      break;
    case SwapStep::kBeginUnload:
      phase = StandbyPhase::kUnloading;
      break;
    case SwapStep::kUnload:
      local.standby = {};
      local.standby_digest.clear();
      break;
    default:
      break;
  }
  return local;
}

LocalState RecoverStandby(LocalState local, const RoutingConfig& config,
                          const std::string& dataset) {
  const auto standby = config.standby_outbound_versions.find(dataset);
  if (standby == config.standby_outbound_versions.end() || !local.standby.version.empty())
    return local;
  // The two entries are equal if the standby is another dataset's.
  const auto own = config.outbound_versions.find(dataset);
  if (standby->second != local.version &&
      (own == config.outbound_versions.end() || own->second != standby->second))
    local.standby = {standby->second, StandbyPhase::kUnloading};
  return local;
}

NodeRecord ApplyPromotion(NodeRecord record, const LocalState& local) {
  if (record.version == local.version || record.standby.version.empty() ||
      record.standby.version != local.version)
    return record;
  std::swap(record.version, record.standby.version);
  // A closed node is promoted because its standby is the allowed version.
  if (record.allowed_version != local.version)
    std::swap(record.allowed_version, record.allowed_standby);
  record.unload_version.clear();
  return record;
}

}  // namespace lockstep
