#include "common/controller/condition_timers.h"

#include <algorithm>

namespace lockstep {

bool ConditionTimers::HasElapsed(const TimerKey& key, Duration limit) {
  const auto previous = previous_start_times_.find(key);
  const Instant earlier_start =
      previous == previous_start_times_.end() ? clock_.now : previous->second;
  const Instant start = start_times_.try_emplace(key, earlier_start).first->second;
  if (clock_.now >= start + limit) return true;
  AddDeadline(start + limit);
  return false;
}

void ConditionTimers::AddDeadline(WallTime due) {
  // Checks again at least every minute, since the wall clock may be adjusted.
  if (due > clock_.wall_time)
    AddDeadline(clock_.now + std::min<Duration>(due - clock_.wall_time, std::chrono::minutes(1)));
}

void ConditionTimers::AddDeadline(Instant deadline) {
  next_deadline_ = std::min(next_deadline_.value_or(Instant::max()), deadline);
}

}  // namespace lockstep
