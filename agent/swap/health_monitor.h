// Runs one dataset's health hook between swaps, and keeps the result. Use it on its loop only.
// With no health hook, the service always counts as healthy.
#pragma once

#include <optional>
#include <string>

#include "agent/swap/node_hooks.h"

namespace lockstep {

class HealthMonitor {
 public:
  // `hooks` wakes its owner after each check.
  HealthMonitor(Loop& loop, NodeHooks& hooks) : loop_(loop), hooks_(hooks) {}

  // Checks every `health_interval` with `context`; nullopt stops the checks. With `needs_result`,
  // checks immediately unless there is a recent pass, and repeats until a check passes.
  void SetCheckContext(const std::optional<NodeHooks::HookContext>& context, bool needs_result);

  // Records the success of a check that a swap ran. `start_time` is when the check began.
  void RecordPass(Instant start_time);

  // Makes is_failing() true until a check passes.
  void MarkFailing(std::string error_message);

  // The last pass no longer allows the node to open.
  void ExpireLastPass() { last_success_time_.reset(); }

  // For a node that has closed, whose service is no longer checked.
  void ClearFailures() { failure_count_ = 0; }

  [[nodiscard]] bool HasRecentPass() const;

  // One failure may be transient, so two consecutive failures are required.
  [[nodiscard]] bool is_failing() const { return failure_count_ >= kFailureThreshold; }
  [[nodiscard]] const std::string& last_error() const { return last_error_; }

 private:
  static constexpr int kFailureThreshold = 2;

  Coroutine<> RunChecks();

  Loop& loop_;
  NodeHooks& hooks_;
  std::optional<NodeHooks::HookContext> context_;
  bool needs_result_ = false;
  std::optional<Instant> last_success_time_;
  std::optional<Duration> last_success_duration_;  // Unknown until the first pass.
  int failure_count_ = 0;                          // Consecutive.
  std::string last_error_;                         // Of the last failed check.
  Coroutine<> checks_;
};

}  // namespace lockstep
