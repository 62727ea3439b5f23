// Measures how long each condition has been true across this leader's passes. A new leader restarts
// all timers, which can only lengthen a wait. Only time windows use the wall clock.
#pragma once

#include <compare>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "common/base/units.h"

namespace lockstep {

struct ClockReading {
  Instant now;
  WallTime wall_time;
};

// The condition that a timer measures.
enum class TimerKind {
  kNodeAbsent,
  kNodeExpiry,
  kGatewayAbsent,
  kFetch,
  kSwapStart,
  kSwap,
  kOpening,
  kClosing,
  kCanaryUnavailable,
  kDownAfterSwap,
  kLastCallee,
  kWithdrawal,
  kCanaryHold,
  kAnalysis,
};

struct TimerKey {
  TimerKind kind;
  std::string subject;  // Identifies the node, gateway or hold. A new subject is a new timer.

  auto operator<=>(const TimerKey&) const = default;
};

using TimerStartTimes = std::map<TimerKey, Instant>;

// The timers of one pass. A timer that the pass does not query is reset.
class ConditionTimers {
 public:
  ConditionTimers(const TimerStartTimes& previous_start_times, ClockReading clock)
      : clock_(clock), previous_start_times_(previous_start_times) {}

  // Requests a pass when the wall clock reaches `due`, unless it already has.
  void AddDeadline(WallTime due);

  // True if every pass for at least `limit` has queried `key`.
  bool HasElapsed(const TimerKey& key, Duration limit);

  // Requires that this pass has called HasElapsed with `key`.
  [[nodiscard]] Duration GetElapsed(const TimerKey& key) const {
    return std::chrono::floor<Duration>(clock_.now - start_times_.at(key));
  }

  // Restarts a timer that the previous pass started for a decision that it failed to store.
  void Reset(const TimerKey& key) { start_times_[key] = clock_.now; }

  // The earliest time at which a result of this pass would change.
  [[nodiscard]] std::optional<Instant> next_deadline() const { return next_deadline_; }

  // The argument for the next pass.
  TimerStartTimes TakeStartTimes() { return std::move(start_times_); }

 private:
  void AddDeadline(Instant deadline);

  ClockReading clock_;
  const TimerStartTimes& previous_start_times_;
  TimerStartTimes start_times_;
  std::optional<Instant> next_deadline_;
};

}  // namespace lockstep
