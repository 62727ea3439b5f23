#include "agent/swap/health_monitor.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr Duration kMinCheckTimeout = std::chrono::seconds(3);
constexpr Duration kRecheckDelay{1000};
constexpr int kMaxTimeoutDoublings = 5;

// Short enough to find a hung service in seconds. It follows the duration of the last pass, and
// doubles after each failure, so that a hook which is merely slow still passes.
Duration GetCheckTimeout(std::optional<Duration> last_success_duration, int failure_count,
                         Duration health_timeout) {
  if (!last_success_duration) return health_timeout;
  const Duration base = std::max(kMinCheckTimeout, 3 * *last_success_duration);
  return std::min(base * (1 << std::min(failure_count, kMaxTimeoutDoublings)), health_timeout);
}

}  // namespace

void HealthMonitor::SetCheckContext(const std::optional<NodeHooks::HookContext>& context,
                                    bool needs_result) {
  if (!hooks_.HasHook(Hook::kHealth) || (context == context_ && needs_result == needs_result_))
    return;
  context_ = context;
  needs_result_ = needs_result;
  checks_ = {};
  if (context) checks_.Start(RunChecks());
}

void HealthMonitor::RecordPass(Instant start_time) {
  last_success_time_ = loop_.Now();
  last_success_duration_ = std::chrono::ceil<Duration>(*last_success_time_ - start_time);
  failure_count_ = 0;
}

void HealthMonitor::MarkFailing(std::string error_message) {
  if (!hooks_.HasHook(Hook::kHealth)) return;
  last_success_time_.reset();
  failure_count_ = std::max(failure_count_, kFailureThreshold);
  last_error_ = std::move(error_message);
}

bool HealthMonitor::HasRecentPass() const {
  if (!hooks_.HasHook(Hook::kHealth)) return true;
  const std::optional<Duration> interval = hooks_.settings().health_interval;
  // The lower bound lets a node open however short the interval is.
  return last_success_time_ &&
         (!interval || loop_.Now() - *last_success_time_ < std::max(*interval, kMinCheckTimeout));
}

Coroutine<> HealthMonitor::RunChecks() {
  const log::Subject subject = hooks_.name().MakeLogSubject(context_->version);
  const std::optional<Duration> interval = hooks_.settings().health_interval;
  std::optional<Duration> delay = interval;
  if (is_failing() || (needs_result_ && !HasRecentPass())) delay = Duration::zero();
  while (delay) {
    co_await Sleep(loop_, *std::exchange(delay, interval));
    const Instant start_time = loop_.Now();
    const Duration timeout =
        GetCheckTimeout(last_success_duration_, failure_count_, hooks_.settings().health_timeout);
    const HookResult result = co_await hooks_.CallHook(Hook::kHealth, *context_, timeout);
    if (result.error_message.empty()) {
      if (is_failing()) log::Info(subject, "the health hook passes again");
      RecordPass(start_time);
      continue;
    }
    last_success_time_.reset();
    // A hook that the agent cannot start, as on a read-only disk, says nothing about the service.
    if (result.is_conclusive || needs_result_) {
      last_error_ = result.error_message;
      failure_count_ = std::min(failure_count_ + 1, kMaxTimeoutDoublings);
      if (failure_count_ == kFailureThreshold) {
        log::Warn(subject, "the health hook {}{}{}", last_error_, result.output.empty() ? "" : "\n",
                  result.output);
      }
    }
    if (failure_count_ == 1 || needs_result_ || !interval)
      delay = std::min(kRecheckDelay, interval.value_or(kRecheckDelay));
  }
}

}  // namespace lockstep
