#include "agent/swap/swapper.h"

#include <algorithm>
#include <map>

#include "agent/swap/standby_decisions.h"
#include "common/base/error.h"
#include "common/base/text.h"
#include "common/runtime/log.h"

namespace lockstep {
namespace {

// A step is reported as the activity only after this time, so quick swaps cost no extra writes.
constexpr Duration kSlowStepThreshold = std::chrono::seconds(1);

// How long a hot swap waits for the requests that were admitted on the old version.
constexpr Duration kHotSwapDrainTimeout = std::chrono::seconds(1);

// Cleanup and epoch writes wait this long after a rollout starts or ends, when all agents are busy.
constexpr Duration kBackgroundWorkDelay(500);

// How long aborted requests may take to end.
constexpr Duration kAbortCompletionTimeout = std::chrono::seconds(5);

// Between two health checks that pass during settle_time.
constexpr Duration kSettleCheckInterval{20};

struct StepDescription {
  std::string_view phase;     // One of kPhaseNames.
  std::string_view activity;  // Reported if the step is slow.
};

const std::map<SwapStep, StepDescription> kStepDescriptions{
    {SwapStep::kNone, {}},
    {SwapStep::kFailReadiness, {"drain", "failing /ready for drain_delay"}},
    {SwapStep::kClose, {"drain"}},
    {SwapStep::kMarkDirty, {"drain"}},
    {SwapStep::kDrain, {"drain", "draining"}},
    {SwapStep::kSwitchSymlink, {"reload"}},
    {SwapStep::kReload, {"reload", "running the reload hook"}},
    {SwapStep::kHealth, {"health", "waiting for the health hook to pass"}},
    {SwapStep::kCommit, {"health"}},
    {SwapStep::kOpen, {"undrain"}},
    {SwapStep::kUndrain, {"undrain", "undraining"}},
    {SwapStep::kAwaitLoadBalancer, {"undrain", "passing /ready for drain_delay"}},
    {SwapStep::kBeginLoad, {"reload"}},
    {SwapStep::kLoad, {"reload", "loading it beside the version in service"}},
    {SwapStep::kCommitLoad, {"health"}},
    {SwapStep::kOpenStandby, {"undrain"}},
    {SwapStep::kConfirmStandby, {"undrain", "waiting for the service to admit its standby"}},
    {SwapStep::kPromote, {}},
    {SwapStep::kCloseStandby, {}},
    {SwapStep::kDrainStandby, {"", "waiting for the requests on its standby to end"}},
    {SwapStep::kBeginUnload, {}},
    {SwapStep::kUnload, {"", "unloading its standby"}}};

std::string DescribeCloseReason(const SwapProgress& progress, const Assignment& assignment,
                                const std::string& version) {
  if (progress.leave_state != LeaveState::kNotLeaving) return "it is leaving";
  if (assignment.record.drained) return "it was drained by " + assignment.record.drained->actor;
  return "the fleet no longer serves " + version;
}

}  // namespace

Swapper::Swapper(Loop& loop, Store& store, HookRunner& runner, RoutingPublisher& publisher,
                 NodeName node_name, HookSettings hooks, Task wake)
    : loop_(loop),
      store_(store),
      publisher_(publisher),
      wake_(std::move(wake)),
      hooks_(runner, std::move(node_name), std::move(hooks), wake_),
      stager_(loop, store, hooks_, wake_, std::bind_front(&Swapper::OnStaged, this)),
      health_(std::make_unique<HealthMonitor>(loop, hooks_)),
      standby_health_(std::make_unique<HealthMonitor>(loop, hooks_)) {
  LocalState state = local_ = store_.Load();
  if (state.down_before_swap) health_->MarkFailing("has not passed since the agent started");
  // A promotion was interrupted before it was saved.
  if (!state.dirty && state.standby.is_loaded() &&
      store_.GetCurrentVersion() == state.standby.version)
    store_.SwitchSymlink(state.version);
  if (!state.dirty && !state.version.empty() && store_.GetCurrentVersion() != state.version) {
    log::Warn(log_subject(),
              "`current` no longer points to {}; closing until it has been swapped in again",
              state.version);
    state = MakeDirtyState(std::move(state));
  }
  const RoutingConfig& config = publisher_.data_plane().routing_config();
  if (state.version.empty())
    state = RecoverDeletedState(config, name().dataset).value_or(std::move(state));
  state = RecoverStandby(std::move(state), config, name().dataset);
  // Until ZooKeeper has been read, assume that requests depend on the loaded version.
  if (!state.version.empty())
    publisher_.SetField(name().dataset, &DatasetRoutes::has_stable_version, true);
  SaveAndApplyState(std::move(state));
}

void Swapper::SetAssignment(Assignment assignment, bool is_failure_reported) {
  const std::string old_target = assignment_ ? assignment_->target : "";
  progress_.retrying = stager_.UpdateRetry(assignment);
  if (old_target != assignment.target || (assignment.record.failure && !progress_.retrying))
    stager_.Cancel();
  if (old_target != assignment.target && IsStepCancellable()) running_step_ = {};
  assignment.record = ApplyPromotion(std::move(assignment.record), local_);
  if (assignment_ && assignment_->epoch != assignment.epoch) {
    background_work_delay_timer_ = loop_.RunAfter(kBackgroundWorkDelay, [this] {
      background_work_delay_timer_ = nullptr;
      wake_();
    });
  }
  progress_ = ReconcileProgress(std::move(progress_), old_target, assignment, is_failure_reported);
  assignment_ = std::move(assignment);
}

void Swapper::Leave(Duration timeout) {
  if (!assignment_) assignment_ = {.drain_timeout = Spec().drain_timeout};
  progress_.leave_state = LeaveState::kAnnounced;
  leave_timeout_.Start(RunLeaveTimeout(timeout));
}

Coroutine<> Swapper::RunLeaveTimeout(Duration timeout) {
  co_await Sleep(loop_, timeout);
  // A leader that has seen the departure waits up to drain_timeout twice: for the callers of a last
  // callee to drain, and then for a lagging caller to receive the withdrawal.
  for (int extension = 0; extension < 2 && timeout > Duration::zero(); ++extension) {
    const NodeRecord& record = assignment_->record;
    const bool is_leader_waiting = record.withdrawal
                                       ? !record.withdrawal->complete
                                       : record.leaving && record.allowed_version.empty();
    if (!is_leader_waiting) break;
    co_await Sleep(loop_, assignment_->drain_timeout);
  }
  progress_.leave_state = LeaveState::kTimedOut;
  wake_();
}

void Swapper::Advance() {
  if (!assignment_) return;
  AdvanceStaging();
  ClearDownBeforeSwap();
  UpdateStandbyHealth();
  AdvanceSwap();
  UpdateHealthMonitor();
  UpdateStandbyHealth();
  UpdateStandbyResources();
  progress_.recent_abort = GetRemainingAbortGrace() > Duration::zero() &&
                           !assignment_->rollout_id.empty() && !local_.Holds(assignment_->target);
  UpdatePhaseTimers();
  if (!background_work_delay_timer_) RecordFinishedEpoch();
}

// Saves the epoch, so that restoring a backup taken during a rollout cannot undo that rollout.
void Swapper::RecordFinishedEpoch() {
  if (!assignment_->rollout_id.empty() || assignment_->epoch <= local_.epoch ||
      local_.version.empty())
    return;
  local_.epoch = assignment_->epoch;
  local_.fleet_id = assignment_->fleet_id;
  SaveIfPossible();
}

void Swapper::UpdatePhaseTimers() {
  staging_timer_.EnterPhase(stager_.phase(), loop_.Now(), progress_.times.phases);
  const NodeRecord& record = assignment_->record;
  std::string_view phase = kStepDescriptions.at(step_).phase;
  if (step_ == SwapStep::kNone && record.has_unstarted_slot())
    phase = record.slot_state() == SlotState::kReady ? "lock" : "withdraw";
  swap_timer_.EnterPhase(phase, loop_.Now(), progress_.times.phases);
}

// A user's reload or load hook is not cancelled: the service might finish it after the next one.
bool Swapper::IsStepCancellable() const {
  const bool starts_process =
      hooks_.settings().runs_processes && (step_ == SwapStep::kLoad || step_ == SwapStep::kReload);
  return starts_process || step_ == SwapStep::kHealth;
}

void Swapper::SetUnavailable(bool is_unavailable) {
  progress_.unavailable = is_unavailable;
  progress_.service_down =
      is_unavailable && (health_->is_failing() || publisher_.data_plane().IsServiceDown());
  progress_.data_missing = is_data_missing_ && publisher_.is_gate_open();
}

void Swapper::AdvanceSwap() {
  // The node serves while a hook of its standby runs, which can take minutes.
  if (is_busy() && IsStandbyStep()) {
    SetUnavailable(!DescribeUnavailability().empty());
    if (IsStepCancellable() && GetNextStep(local_, progress_, *assignment_) != step_)
      running_step_ = {};
  }
  while (!is_busy()) {
    std::string unavailable_reason = DescribeUnavailability();
    UpdateIntegrityCheck();
    progress_.unavailable = !unavailable_reason.empty();
    progress_.is_closed_for_other_dataset = local_.is_open() && !publisher_.is_gate_open();
    const SwapStep step = GetNextStep(local_, progress_, *assignment_);
    if (step != step_) BeginStep(step);
    // A node that cannot open counts as down, so that it does not block other nodes' slots.
    if (step == SwapStep::kOpen && health_->is_failing()) unavailable_reason = DescribeOutage();
    SetUnavailable(!unavailable_reason.empty());
    if (step == SwapStep::kNone || step == SwapStep::kOpen) progress_.activity = unavailable_reason;
    if (step == SwapStep::kNone && unavailable_reason.empty() && progress_.repairing &&
        !assignment_->record.failure)
      progress_.activity = "verifying its data";
    try {
      if (!RunStep(step)) return;
    } catch (const std::exception& error) {
      FailSwap(assignment_->target, error.what());
      return;
    }
  }
}

std::string Swapper::DescribeUnavailability() const {
  if (!local_.is_open()) return "";
  if (!publisher_.is_gate_open()) return "for another of its datasets";
  if (local_.gate_phase != GatePhase::kServing || local_.dirty) return "";
  return is_data_missing_ ? "as its data was deleted" : DescribeOutage();
}

// Empty unless the service is known to be down.
std::string Swapper::DescribeOutage() const {
  if (std::string failure = publisher_.data_plane().DescribeFailure(); !failure.empty())
    return failure;
  return health_->is_failing() ? "as its health hook " + health_->last_error() : "";
}

// A swap must know whether the service was already down, to attribute a failure to the new data.
bool Swapper::IsHealthUnknown() const {
  return hooks_.settings().health_interval && !local_.version.empty() && !local_.dirty &&
         !health_->HasRecentPass() && DescribeOutage().empty();
}

void Swapper::UpdateHealthMonitor() {
  const std::optional<Slot>& slot = assignment_->record.slot;
  const bool swap_pending = slot ? !slot->started : assignment_->record.lock_permits > 0;
  progress_.health_unknown = swap_pending && IsHealthUnknown();
  const bool step_needs_health_result = step_ == SwapStep::kOpen || progress_.health_unknown;
  // While the gate is closed for another dataset, that one's reload may be restarting the service.
  const bool serving =
      local_.gate_phase == GatePhase::kServing && !local_.dirty && publisher_.is_gate_open();
  const bool awaits_service_recovery = local_.down_before_swap && !slot && !is_busy();
  if (assignment_->record.drained && !step_needs_health_result) health_->ExpireLastPass();
  if (!step_needs_health_result && !serving && !awaits_service_recovery)
    return health_->SetCheckContext(std::nullopt, false);
  // After a failed swap the service may come back on either version, and it does not know the label
  // of data that was adopted.
  const std::string& version = local_.dirty ? assignment_->target : local_.version;
  health_->SetCheckContext(
      NodeHooks::HookContext{
          .version = version,
          .previous_version = local_.previous_version,
          .data_path = hooks_.HasHook(Hook::kHealth) ? store_.GetVersionPath(version) : "",
          .expects_version = !local_.dirty && !local_.adopted_artifact},
      /*needs_result=*/step_needs_health_result || awaits_service_recovery);
}

void Swapper::ClearDownBeforeSwap() {
  if (!local_.down_before_swap || assignment_->record.slot || !DescribeOutage().empty()) return;
  local_.down_before_swap = false;
  SaveIfPossible();
}

bool Swapper::RunStep(SwapStep step) {
  const std::optional<Slot>& slot = assignment_->record.slot;
  const std::string version = slot && local_.dirty ? slot->version : local_.version;
  switch (step) {
    case SwapStep::kNone:
      return false;
    case SwapStep::kDrain:
      if (!PollDataPlane("requests were still in the service") || !PollAbortGrace()) return false;
      running_step_.Start(RunHookStep(Hook::kDrain, version, assignment_->drain_timeout));
      return true;
    case SwapStep::kReload:
      running_step_.Start(RunHookStep(Hook::kReload, version, hooks_.settings().timeout));
      return true;
    case SwapStep::kHealth:
      running_step_.Start(CheckHealth());
      return true;
    case SwapStep::kUndrain:
      if (!PollDataPlane("the service had not applied its open gate")) return false;
      running_step_.Start(RunHookStep(Hook::kUndrain, version, hooks_.settings().timeout));
      return true;
    case SwapStep::kFailReadiness:
    case SwapStep::kAwaitLoadBalancer:
      if (!HasStepLasted(assignment_->drain_delay)) return false;
      break;
    case SwapStep::kClose:
      log::Info(log_subject(), "closing, as {}",
                DescribeCloseReason(progress_, *assignment_, version));
      break;
    case SwapStep::kMarkDirty:
      log::Info(name().MakeLogSubject(slot->version), "swapping to {}", slot->version);
      // After a failed swap, the data may be why the service is down.
      if (local_.dirty) break;
      local_.down_before_swap = !DescribeOutage().empty();
      break;
    case SwapStep::kSwitchSymlink:
      // In a hot swap, the gate must first stop advertising the old version.
      if (local_.is_open() && !HasDataPlaneConverged() && !HasStepLasted(kHotSwapDrainTimeout))
        return false;
      // A reload whose hook returned early must finish before the next one starts.
      if (reload_end_time_ && !HasStepLasted(std::chrono::ceil<Duration>(
                                  *reload_end_time_ + GetSettleTime() - step_start_time_)))
        return false;
      SwitchSymlink();
      break;
    case SwapStep::kOpen:
      if (!health_->HasRecentPass()) return false;
      break;
    case SwapStep::kCommit:
      if (!local_.is_open() && !PollAbortGrace()) return false;
      break;
    default:
      return RunStandbyStep(step);
  }
  CompleteStep();
  return true;
}

void Swapper::CompleteStep() {
  if (step_ == SwapStep::kOpen || step_ == SwapStep::kDrain) health_->ExpireLastPass();
  if (step_ == SwapStep::kDrain && !local_.down_before_swap) health_->ClearFailures();
  SaveAndApplyState(ApplyStep(step_, local_, *assignment_));
  progress_ = ApplyStep(step_, std::move(progress_), *assignment_);
  if (step_ == SwapStep::kAwaitLoadBalancer || (step_ == SwapStep::kCommit && local_.is_open()))
    log::Info(log_subject(), "serving {}", local_.version);
}

// Waits for the service to apply the current gate. With `may_abort`, requests that outlast
// drain_timeout are closed first.
Swapper::Convergence Swapper::CheckConvergence(bool may_abort) {
  const Duration timeout = assignment_->drain_timeout;
  if (aborted_request_count_) {
    const int count = publisher_.data_plane().GetAbortedRequestCount();
    progress_.times.cut_request_count += count - *std::exchange(aborted_request_count_, count);
  }
  if (HasDataPlaneConverged()) return Convergence::kConverged;
  if (!HasStepLasted(timeout)) return Convergence::kWaiting;
  if (may_abort && !aborted_request_count_) {
    log::Warn(log_subject(),
              "requests have outlasted drain_timeout; closing those that pass through a sidecar");
    aborted_request_count_ = publisher_.data_plane().GetAbortedRequestCount();
    publisher_.data_plane().AbortRequests();
  }
  return may_abort && !HasStepLasted(timeout + kAbortCompletionTimeout) ? Convergence::kWaiting
                                                                        : Convergence::kTimedOut;
}

// True once the service has applied the current gate. Throws after drain_timeout.
bool Swapper::PollDataPlane(const char* timeout_message) {
  const Convergence state =
      CheckConvergence(step_ == SwapStep::kDrain && assignment_->abort_streams);
  if (state != Convergence::kTimedOut) return state == Convergence::kConverged;
  ThrowFailure("{} after drain_timeout ({})", timeout_message,
               FormatDuration(assignment_->drain_timeout));
}

Duration Swapper::GetRemainingAbortGrace() {
  const DataPlane& data_plane = publisher_.data_plane();
  abort_grace_.Observe(data_plane.GetLastAbortTime(),
                       health_->is_failing() && !data_plane.IsServiceDown(),
                       assignment_->abort_grace, loop_.Now());
  return abort_grace_.GetRemaining(assignment_->abort_grace, loop_.Now());
}

// The service may still be working on a request whose connection has closed. Until the node has
// drained, its call ports tag that work's calls with the old version, which its callees keep.
bool Swapper::PollAbortGrace() {
  if (progress_.leave_state != LeaveState::kNotLeaving ||
      !publisher_.data_plane().GetLastAbortTime())
    return true;
  const Duration remaining = GetRemainingAbortGrace();
  if (remaining <= Duration::zero()) {
    if (remaining + assignment_->abort_grace_reduction > Duration::zero())
      progress_.times.abort_grace_capped = true;
    return true;
  }
  slow_step_timer_ = nullptr;
  progress_.activity =
      step_ == SwapStep::kCommit
          ? "waiting for abort_grace again, as its service was hung"
          : fmt::format(
                "keeping {} until {} after an aborted request (abort_grace), whose "
                "work may still make calls",
                local_.version, FormatDuration(assignment_->abort_grace));
  deadline_timer_ = loop_.RunAfter(remaining, wake_);
  return false;
}

bool Swapper::HasDataPlaneConverged() {
  if (!awaited_sequence_) awaited_sequence_ = publisher_.Publish();
  return publisher_.HasConverged(*awaited_sequence_);
}

// Whether the current step has lasted `timeout`. If not, schedules a wakeup for that time.
bool Swapper::HasStepLasted(Duration timeout) {
  const auto remaining = std::chrono::ceil<Duration>(step_start_time_ + timeout - loop_.Now());
  if (remaining > Duration::zero()) deadline_timer_ = loop_.RunAfter(remaining, wake_);
  return remaining <= Duration::zero();
}

void Swapper::SwitchSymlink() {
  const std::string& version = assignment_->record.slot->version;
  if (const std::string current = store_.GetCurrentVersion();
      current != version && !current.empty()) {
    LocalState next = local_;
    next.previous_version = current;
    SaveAndApplyState(std::move(next));
  }
  store_.SwitchSymlink(version);
  is_data_missing_ = false;
}

// Runs one check and the pause after it. GetNextStep() then decides whether to check again.
Coroutine<> Swapper::CheckHealth() {
  const std::string version = progress_.swapping_to;
  const Duration health_timeout = hooks_.settings().health_timeout;
  const Instant start_time = loop_.Now();
  const Instant deadline = step_start_time_ + health_timeout;
  // The last attempt gets at least a second, to report its error. Checks during settle_time get the
  // full health_timeout.
  const Duration timeout =
      healthy_since_ ? health_timeout
                     : std::max(std::chrono::ceil<Duration>(deadline - start_time), Duration(1000));
  const HookResult result = co_await CallHook(Hook::kHealth, version, timeout);
  const Instant now = loop_.Now();
  Duration pause;
  if (result.error_message.empty()) {
    (IsStandbyStep() ? standby_health_ : health_)->RecordPass(start_time);
    if (!healthy_since_) healthy_since_ = now;
    // A pass proves health only at the check's start, so one must start after `settled_at`.
    const Instant settled_at = *healthy_since_ + GetSettleTime();
    if (GetSettleTime() == Duration::zero() || start_time >= settled_at) co_return CompleteStep();
    pause = std::max(std::chrono::ceil<Duration>(settled_at - now), Duration::zero());
    if (hooks_.HasHook(Hook::kHealth)) pause = std::min(pause, kSettleCheckInterval);
  } else {
    healthy_since_.reset();
    if (now >= deadline) {
      co_return FailSwap(version,
                         fmt::format("the health hook did not pass within {}; the last attempt {}",
                                     FormatDuration(health_timeout), result.error_message),
                         result.output);
    }
    // A pause of 5% of the elapsed time delays the swap by at most 5%.
    pause = std::clamp(std::chrono::floor<Duration>(now - step_start_time_) / 20, Duration(5),
                       Duration(1000));
  }
  co_await Sleep(loop_, pause);
  wake_();
}

void Swapper::BeginStep(SwapStep step) {
  step_ = step;
  step_start_time_ = loop_.Now();
  UpdatePhaseTimers();
  awaited_sequence_.reset();
  aborted_request_count_.reset();
  healthy_since_.reset();
  progress_.activity.clear();
  slow_step_timer_ = deadline_timer_ = nullptr;
  if (kStepDescriptions.at(step).activity.empty()) return;
  slow_step_timer_ = loop_.RunAfter(kSlowStepThreshold, [this] {
    progress_.activity = kStepDescriptions.at(step_).activity;
    wake_();
  });
}

void Swapper::SaveAndApplyState(LocalState state) {
  if (state != local_) store_.Save(state);
  local_ = std::move(state);
  UpdateGate();
}

void Swapper::UpdateGate() {
  // The node's other datasets may be waiting for this gate, or may have become unavailable.
  wake_();
  if (!local_.is_open()) progress_.unavailable = false;
  const bool is_version_known = !local_.dirty || local_.gate_phase == GatePhase::kDraining;
  publisher_.SetGate(name().dataset, {is_version_known ? local_.version : "", local_.is_open(),
                                      local_.standby.version, local_.standby.is_admitting()});
}

Coroutine<HookResult> Swapper::CallHook(Hook hook, const std::string& version, Duration timeout) {
  const std::string data_path = hooks_.HasHook(hook) ? store_.GetVersionPath(version) : "";
  return hooks_.CallHook(hook, {version, local_.previous_version, data_path}, timeout);
}

Coroutine<> Swapper::RunHookStep(Hook hook, std::string version, Duration timeout) {
  const std::string target = assignment_->target;
  const bool uses_load_hooks =
      hook == Hook::kReload && !hooks_.HasHook(Hook::kReload) && hooks_.HasHook(Hook::kLoad);
  Coroutine<HookResult> call =
      uses_load_hooks ? ReplaceByLoadHooks(version, timeout) : CallHook(hook, version, timeout);
  const HookResult result = co_await std::move(call);
  if (uses_load_hooks) hook = Hook::kLoad;
  if (hook == Hook::kReload) reload_end_time_ = loop_.Now();
  try {
    if (result.error_message.empty()) co_return CompleteStep();
    FailSwap(target, fmt::format("the {} hook {}", GetHookName(hook), result.error_message),
             result.output);
  } catch (const std::exception& error) {
    FailSwap(target, error.what());
  }
}

// A failure for a version that is no longer the target is only logged.
void Swapper::RecordFailure(Failure failure) {
  has_repair_failed_ = has_repair_failed_ || progress_.repairing;
  if (progress_.failure) return;
  log::Warn(name().MakeLogSubject(failure.version), "{}{}{}", failure.message,
            failure.output.empty() ? "" : "\n", failure.output);
  if (failure.version == assignment_->target) progress_.failure = std::move(failure);
}

// If the data may have changed, the service is in an unknown state, and the node closes until it
// has swapped again.
void Swapper::FailSwap(const std::string& version, std::string message, std::string output) {
  running_step_ = {};  // Kills a running hook, whose result would be applied to another step.
  RecordFailure({version, std::move(message), std::move(output)});
  // The node's own version is unaffected. The standby is unloaded next.
  if (IsStandbyStep()) {
    progress_.swapping_to.clear();
    if (local_.standby.phase == StandbyPhase::kLoading)
      local_.standby.phase = StandbyPhase::kUnloading;
    BeginStep(SwapStep::kNone);
    return running_step_.Start(DelayNextStep());
  }
  if (local_.down_before_swap) {
    if (progress_.failure) progress_.failure->ignored = true;
    health_->MarkFailing("has not passed since the swap");
  }
  progress_.swapping_to.clear();
  const bool will_reopen =
      step_ == SwapStep::kDrain && local_.reopenable && local_.dirty && !local_.down_before_swap;
  BeginStep(SwapStep::kNone);
  if (!will_reopen) return MarkDirty();
  local_.dirty = false;
  UpdateGate();
  SaveIfPossible();
}

// Takes effect even if the state cannot be saved.
void Swapper::MarkDirty() {
  local_ = MakeDirtyState(local_);
  UpdateGate();
  SaveIfPossible();
}

void Swapper::SaveIfPossible() {
  try {
    store_.Save(local_);
  } catch (const std::exception& error) {
    log::Warn(log_subject(), "{}", error.what());
  }
}

}  // namespace lockstep
