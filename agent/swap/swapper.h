// Executes the steps that swap_decisions.h selects for one dataset: disk, gate and hooks. It does
// not use ZooKeeper, so a started swap continues up to the commit during an outage. A failed step
// is reported in progress().failure. Owned by a NodeAgent; use it on its loop only.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "agent/routing/routing_publisher.h"
#include "agent/store/fleet_membership.h"
#include "agent/store/store.h"
#include "agent/swap/abort_grace.h"
#include "agent/swap/health_monitor.h"
#include "agent/swap/node_hooks.h"
#include "agent/swap/stager.h"
#include "agent/swap/swap_decisions.h"

namespace lockstep {

// Accumulates the time that a node spends in each phase of a rollout, for the history.
class PhaseTimer {
 public:
  // If `phase` differs from the previous phase, adds that one's duration to `times`. An empty phase
  // is not timed.
  void EnterPhase(std::string_view phase, Instant now, PhaseTimes& times) {
    if (phase == phase_) return;
    if (!phase_.empty())
      times[std::string(phase_)] += std::chrono::round<Duration>(now - start_time_);
    phase_ = phase;
    start_time_ = now;
  }

 private:
  std::string_view phase_;
  Instant start_time_;
};

class Swapper {
 public:
  // Loads the saved state and sets the gate from it. `wake` requests another Advance().
  Swapper(Loop& loop, Store& store, HookRunner& runner, RoutingPublisher& publisher,
          NodeName node_name, HookSettings hooks, Task wake);

  // `is_failure_reported` means that a write containing progress().failure has succeeded.
  void SetAssignment(Assignment assignment, bool is_failure_reported);

  // Runs every step that is possible now. Does nothing before the first assignment.
  void Advance();

  // Call it before the node's first report. Unless `membership` is kMember, resets the epoch; for
  // kForeignData, also closes the node until it has swapped.
  void ApplyMembership(Membership membership);

  // Takes the node out of the routes and fetches its version again, if `current` has been deleted.
  void DetectDeletion();

  // Whether the loaded version must be staged again before any other. If so, the assignment should
  // name it as the target.
  [[nodiscard]] bool IsRepairDue(const NodeRecord& record) const;

  // Closes the node permanently once its callers have stopped sending, or after `timeout`.
  void Leave(Duration timeout);
  [[nodiscard]] bool has_left() const {
    return progress_.leave_state != LeaveState::kNotLeaving && !local_.is_open() && !is_busy() &&
           GetNextStep(local_, progress_, *assignment_) == SwapStep::kNone;
  }

  // The /ready status for an external load balancer.
  [[nodiscard]] bool is_ready() const {
    if (progress_.unavailable) return false;
    return local_.gate_phase == GatePhase::kServing ? step_ != SwapStep::kFailReadiness
                                                    : step_ == SwapStep::kAwaitLoadBalancer;
  }

  [[nodiscard]] const NodeName& name() const { return hooks_.name(); }
  [[nodiscard]] const std::optional<Assignment>& assignment() const { return assignment_; }
  [[nodiscard]] const Store& store() const { return store_; }
  [[nodiscard]] const LocalState& local() const { return local_; }
  [[nodiscard]] const SwapProgress& progress() const { return progress_; }
  [[nodiscard]] const std::optional<FetchProgress>& fetch_status() const {
    return stager_.fetch_status();
  }

 private:
  // Waiting for a hook, or between two health checks.
  [[nodiscard]] bool is_busy() const { return running_step_.is_running(); }
  [[nodiscard]] log::Subject log_subject() const { return name().MakeLogSubject(local_.version); }
  [[nodiscard]] std::string DescribeUnavailability() const;
  [[nodiscard]] std::string DescribeOutage() const;
  Duration GetRemainingAbortGrace();
  [[nodiscard]] Duration GetSettleTime() const {
    return hooks_.settings().settle_time.value_or(Duration::zero());
  }
  [[nodiscard]] bool IsHealthUnknown() const;
  void UpdateHealthMonitor();
  void ClearDownBeforeSwap();
  [[nodiscard]] bool IsStepCancellable() const;
  void SetUnavailable(bool is_unavailable);
  void AdvanceSwap();
  void AdvanceStaging();
  void UpdateRepair();
  void FinishRepair();
  void UpdateIntegrityCheck();
  Coroutine<> RunLeaveTimeout(Duration timeout);
  void RejectLocalCopy();
  void OnStaged(const std::string& version, std::optional<Failure> failure);

  // False if the step has to wait.
  bool RunStep(SwapStep step);
  bool PollDataPlane(const char* timeout_message);
  enum class Convergence { kWaiting, kConverged, kTimedOut };
  Convergence CheckConvergence(bool may_abort);
  bool PollAbortGrace();
  bool HasDataPlaneConverged();
  bool HasStepLasted(Duration timeout);
  void SwitchSymlink();
  Coroutine<> CheckHealth();
  void BeginStep(SwapStep step);
  void UpdatePhaseTimers();
  void RecordFinishedEpoch();
  void CompleteStep();
  void SaveAndApplyState(LocalState state);
  void UpdateGate();

  // Defined in swapper_standby.cc.
  bool RunStandbyStep(SwapStep step);
  bool IsStandbyDrained();
  bool IsDataPlaneCurrent();
  void Promote();
  Coroutine<> Unload();
  Coroutine<> DelayNextStep();
  Coroutine<HookResult> ReplaceByLoadHooks(std::string version, Duration timeout);
  void UpdateStandbyHealth();
  void UpdateStandbyResources();
  Coroutine<> CheckMemory();
  [[nodiscard]] bool IsStandbyStep() const {
    return step_ >= SwapStep::kBeginLoad ||
           (step_ == SwapStep::kHealth && local_.standby.phase == StandbyPhase::kLoading);
  }

  Coroutine<HookResult> CallHook(Hook hook, const std::string& version, Duration timeout);
  Coroutine<> RunHookStep(Hook hook, std::string version, Duration timeout);
  void RecordFailure(Failure failure);
  void MarkDirty();
  void SaveIfPossible();
  void FailSwap(const std::string& version, std::string message, std::string output = {});

  Loop& loop_;
  Store& store_;
  RoutingPublisher& publisher_;
  const Task wake_;
  NodeHooks hooks_;
  Stager stager_;
  // A promotion exchanges the two.
  std::unique_ptr<HealthMonitor> health_;
  std::unique_ptr<HealthMonitor> standby_health_;
  AbortGraceTimer abort_grace_;

  LocalState local_;
  SwapProgress progress_;
  std::optional<Assignment> assignment_;
  bool is_data_missing_ = false;    // `current` has been deleted, and is not back yet.
  bool has_repair_failed_ = false;  // Since the last deletion or `node retry`.

  PhaseTimer staging_timer_;
  PhaseTimer swap_timer_;

  SwapStep step_ = SwapStep::kNone;
  Instant step_start_time_;
  std::optional<uint64_t> awaited_sequence_;
  // The data plane's count when last read. Set once this step has aborted requests.
  std::optional<int> aborted_request_count_;
  std::optional<Instant> reload_end_time_;  // When the last reload hook ended.
  std::optional<Instant> healthy_since_;    // In kHealth, the first pass since the last failure.
  Coroutine<> running_step_;
  Coroutine<> leave_timeout_;
  bool has_memory_for_standby_ = false;
  Coroutine<> memory_checks_;
  Subscription slow_step_timer_;
  Subscription deadline_timer_;
  Subscription background_work_delay_timer_;
};

}  // namespace lockstep
