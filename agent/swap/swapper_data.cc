// The methods of Swapper that manage the node's data: staging, the check before a swap, repair, and
// the rejection of another fleet's data.
#include "agent/swap/swapper.h"
#include "common/runtime/log.h"

namespace lockstep {

void Swapper::ApplyMembership(Membership membership) {
  if (membership == Membership::kMember) return;
  local_.epoch = 0;
  local_.fleet_id.clear();
  if (membership == Membership::kForeignWithMatchingData) return SaveIfPossible();
  log::Warn(
      log_subject(),
      "its {} is another fleet's, or has other content; closing until it has this fleet's data",
      local_.version);
  local_.is_foreign = true;
  if (!local_.standby.version.empty()) local_.standby.phase = StandbyPhase::kUnloading;
  MarkDirty();
}

void Swapper::DetectDeletion() {
  if (is_data_missing_ || local_.version.empty() || local_.dirty ||
      !store_.GetCurrentVersion().empty())
    return;
  log::Warn(log_subject(), "`current` is missing or dangling; fetching the data again");
  is_data_missing_ = true;
  has_repair_failed_ = false;
  SaveIfPossible();
  wake_();
}

void Swapper::AdvanceStaging() {
  const std::string& version = assignment_->target;
  const std::optional<Artifact>& artifact = assignment_->artifact;
  progress_.retrying = stager_.UpdateRetry(*assignment_);
  UpdateRepair();
  if (stager_.is_idle() && artifact && local_.HasLoaded(version) &&
      local_.digest != artifact->digest) {
    RejectLocalCopy();
  }
  if (stager_.is_idle() && !artifact && NeedsStaging(local_, progress_, *assignment_)) {
    RecordFailure({version, "ZooKeeper has no readable record of " + version});
  }
  stager_.Advance(*assignment_, local_, artifact && NeedsStaging(local_, progress_, *assignment_),
                  !background_work_delay_timer_);
  progress_.fetching_version = stager_.fetching_version();
  progress_.has_peer_transfer = stager_.has_peer_transfer();
}

bool Swapper::IsRepairDue(const NodeRecord& record) const {
  if (local_.version.empty() || local_.dirty || record.slot) return false;
  const bool is_requested =
      record.verify_request != 0 && record.verify_request != progress_.accepted_verify_request;
  return is_requested || (!has_repair_failed_ && (is_data_missing_ || progress_.repairing));
}

void Swapper::UpdateRepair() {
  const int64_t request = assignment_->record.verify_request;
  const bool is_requested =
      request != 0 && std::exchange(progress_.accepted_verify_request, request) != request;
  if (is_requested) has_repair_failed_ = false;
  if (!local_.HasLoaded(assignment_->target)) {
    progress_.repairing = false;
  } else if ((is_requested || is_data_missing_) && !std::exchange(progress_.repairing, true)) {
    progress_.staged_version.clear();
  }
}

void Swapper::FinishRepair() {
  progress_.repairing = false;
  // A service that is still up has kept what it loaded before a deletion, but it may have loaded
  // or mapped a corrupt file.
  const bool was_missing = std::exchange(is_data_missing_, false);
  const bool needs_reload = was_missing
                                ? health_->is_failing() || publisher_.data_plane().IsServiceDown()
                                : !stager_.was_unchanged();
  try {
    if (was_missing) store_.SwitchSymlink(local_.version);
  } catch (const std::exception& error) {
    return FailSwap(local_.version, error.what());
  }
  if (!needs_reload) return log::Info(log_subject(), "{} is intact", local_.version);
  log::Warn(log_subject(), "repaired {}; closing to reload it", local_.version);
  MarkDirty();
}

void Swapper::UpdateIntegrityCheck() {
  const std::optional<Slot>& slot = assignment_->record.slot;
  if (!slot || progress_.staged_version != slot->version ||
      progress_.swapping_to == slot->version || local_.HasLoaded(slot->version) ||
      local_.standby.version == slot->version) {
    progress_.integrity_check_pending = false;
    return stager_.InvalidateIntegrityCheck();
  }
  const bool is_imminent = slot->started ? local_.gate_phase == GatePhase::kClosed
                                         : assignment_->record.slot_state() == SlotState::kReady;
  progress_.integrity_check_pending = stager_.CheckIntegrityBeforeSwap(
      *assignment_, is_imminent, [this] { progress_.staged_version.clear(); });
}

void Swapper::RejectLocalCopy() {
  // Adopted copies may differ slightly between machines. Closing every node whose digest differs
  // would cause an outage.
  if (local_.adopted_artifact) {
    if (assignment_->record.failure) return;
    return RecordFailure({local_.version,
                          "the data that it adopted differs from the first node's; it goes on "
                          "serving it until the next rollout"});
  }
  log::Warn(log_subject(),
            "it holds other content under the label {}; closing until it has the right one",
            local_.version);
  MarkDirty();
}

void Swapper::OnStaged(const std::string& version, std::optional<Failure> failure) {
  progress_.times.fetched += stager_.TakeFetchedBytes();
  if (failure) return RecordFailure(*std::move(failure));
  progress_.staged_version = version;
  if (progress_.repairing && local_.HasLoaded(version)) FinishRepair();
}

}  // namespace lockstep
