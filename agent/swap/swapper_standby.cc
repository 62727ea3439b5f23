// The methods of Swapper that run the steps of standby_decisions.h, and the checks that those steps
// depend on.
#include <set>
#include <utility>

#include "agent/swap/standby_decisions.h"
#include "agent/swap/swapper.h"
#include "common/runtime/log.h"

namespace lockstep {
namespace {

constexpr Duration kMemoryCheckInterval = std::chrono::seconds(2);
constexpr Duration kStandbyRetryDelay = std::chrono::seconds(1);

}  // namespace

bool Swapper::RunStandbyStep(SwapStep step) {
  switch (step) {
    case SwapStep::kBeginLoad:
      log::Info(name().MakeLogSubject(assignment_->target), "loading {} beside {}",
                assignment_->target, local_.version);
      standby_health_->ClearFailures();
      progress_.standby_down = false;
      break;
    case SwapStep::kLoad:
      running_step_.Start(
          RunHookStep(Hook::kLoad, local_.standby.version, hooks_.settings().timeout));
      return true;
    case SwapStep::kConfirmStandby:
      if (!IsDataPlaneCurrent()) return false;
      break;
    case SwapStep::kPromote:
      // The report of the promotion then shows that traffic has shifted.
      if (!IsDataPlaneCurrent()) return false;
      Promote();
      return true;
    case SwapStep::kDrainStandby:
      if (!IsStandbyDrained()) return false;
      break;
    case SwapStep::kUnload:
      // A standby that was recovered or rejected has skipped kDrainStandby.
      if (local_.dirty && !IsStandbyDrained()) return false;
      running_step_.Start(Unload());
      return true;
    default:
      break;
  }
  CompleteStep();
  return true;
}

// Unlike a draining swap, this never fails. Without cut_streams it waits for as long as it takes.
bool Swapper::IsStandbyDrained() {
  const Convergence state = CheckConvergence(assignment_->abort_streams);
  return state == Convergence::kConverged ||
         (state == Convergence::kTimedOut && assignment_->abort_streams);
}

// True once new requests use the current gate. Older requests may still run.
bool Swapper::IsDataPlaneCurrent() {
  return HasDataPlaneConverged() || publisher_.data_plane().IsApplied(awaited_sequence_.value());
}

void Swapper::Promote() {
  store_.SwitchSymlink(local_.standby.version);
  is_data_missing_ = false;
  // `current` has changed, so this takes effect even if the state cannot be saved.
  local_ = ApplyStep(step_, local_, *assignment_);
  UpdateGate();
  SaveIfPossible();
  assignment_->record = ApplyPromotion(std::move(assignment_->record), local_);
  if (progress_.service_down) health_->MarkFailing("has not passed since its service was down");
  std::swap(health_, standby_health_);
  progress_.standby_down = standby_health_->is_failing();
  BeginStep(SwapStep::kNone);
  log::Info(log_subject(), "switched from {} to {}", local_.standby.version, local_.version);
}

// A failed unload may leak memory, which the next memory check accounts for. Repeating it without
// limit would block every later rollout.
Coroutine<> Swapper::Unload() {
  const std::string version = local_.standby.version;
  const HookResult result = co_await CallHook(Hook::kUnload, version, hooks_.settings().timeout);
  if (result.error_message.empty()) {
    log::Info(name().MakeLogSubject(version), "unloaded {}", version);
  } else {
    log::Warn(name().MakeLogSubject(version), "the unload hook {}{}{}", result.error_message,
              result.output.empty() ? "" : "\n", result.output);
  }
  try {
    co_return CompleteStep();
  } catch (const std::exception& error) {
    log::Warn(log_subject(), "{}", error.what());
  }
  co_await DelayNextStep();
}

Coroutine<> Swapper::DelayNextStep() {
  co_await Sleep(loop_, kStandbyRetryDelay);
  wake_();
}

// A draining swap of a service that has no reload hook. After a failed swap, the service may have
// loaded either of two versions.
Coroutine<HookResult> Swapper::ReplaceByLoadHooks(std::string version, Duration timeout) {
  for (const std::string& loaded : std::set{local_.version, local_.previous_version}) {
    if (loaded.empty()) continue;
    const HookResult result = co_await CallHook(Hook::kUnload, loaded, timeout);
    if (!result.error_message.empty())
      log::Warn(name().MakeLogSubject(loaded), "the unload hook {}", result.error_message);
  }
  co_return co_await CallHook(Hook::kLoad, version, timeout);
}

void Swapper::UpdateStandbyHealth() {
  const Standby& standby = local_.standby;
  std::optional<NodeHooks::HookContext> context;
  if (standby.is_loaded() && hooks_.HasHook(Hook::kHealth)) {
    context = {.version = standby.version,
               .previous_version = local_.version,
               .data_path = store_.GetVersionPath(standby.version)};
  }
  standby_health_->SetCheckContext(context, /*needs_result=*/false);
  progress_.standby_down = context && standby_health_->is_failing();
  // If both versions are down, the cause is not the target.
  if (progress_.standby_down && standby.version == assignment_->target &&
      progress_.staged_version == standby.version && !assignment_->record.failure &&
      !health_->is_failing() && assignment_->record.standby == standby) {
    RecordFailure(
        {standby.version, "after its load, the health hook " + standby_health_->last_error()});
  }
}

void Swapper::UpdateStandbyResources() {
  const NodeRecord& record = assignment_->record;
  const std::string& target = assignment_->target;
  const bool can_load = hooks_.HasHook(Hook::kLoad);
  if (!assignment_->is_blue_green || (can_load && local_.Holds(target))) {
    progress_.needs_drain = false;
  } else if (!can_load) {
    progress_.needs_drain = true;
    progress_.drain_reason = "its agent has neither --exec nor --load";
  }
  if (record.has_unstarted_slot() && record.slot->mode == SwapMode::kHot && !record.failure &&
      hooks_.settings().runs_processes) {
    RecordFailure(
        {target, R"(--exec restarts the service, so it needs "swap": "drain" or "blue-green")"});
  }

  const bool has_blue_green_slot = record.has_unstarted_slot() && !record.has_in_place_slot();
  const bool needs_check = can_load && progress_.staged_version == target &&
                           !local_.Holds(target) &&
                           (has_blue_green_slot || (progress_.needs_drain && !record.slot));
  if (!needs_check) {
    memory_checks_ = {};
    has_memory_for_standby_ = false;
  } else if (!memory_checks_.is_running()) {
    memory_checks_.Start(CheckMemory());
  }
  progress_.awaits_resources =
      publisher_.HasStandby() || (has_blue_green_slot && !has_memory_for_standby_);
}

Coroutine<> Swapper::CheckMemory() {
  for (;;) {
    const HookResult result =
        co_await CallHook(Hook::kMemory, assignment_->target, hooks_.settings().timeout);
    has_memory_for_standby_ = result.error_message.empty();
    // The figures in the reason vary, and each change is a write to ZooKeeper.
    if (has_memory_for_standby_ || !progress_.needs_drain) {
      progress_.drain_reason = result.error_message;
      if (!has_memory_for_standby_) log::Warn(log_subject(), "{}", result.error_message);
    }
    progress_.needs_drain = !has_memory_for_standby_;
    co_await Sleep(loop_, kMemoryCheckInterval);
  }
}

}  // namespace lockstep
