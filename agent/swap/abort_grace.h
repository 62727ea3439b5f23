// Times abort_grace: a node's wait for work that may outlive its connection. No I/O and no clock.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "common/base/units.h"

namespace lockstep {

// The wait starts at the last abort. A hung service does no work, so if it hangs before the wait
// has ended, the wait starts again when it recovers.
class AbortGraceTimer {
 public:
  void Observe(std::optional<Instant> abort_time, bool is_service_hung, Duration grace,
               Instant now) {
    abort_time_ = abort_time;
    if (is_service_hung) {
      is_suspended_ = is_suspended_ || GetRemaining(grace, now) > Duration::zero();
    } else if (std::exchange(is_suspended_, false)) {
      recovery_time_ = now;
    }
  }

  // Negative once the wait has ended, and Duration::min() if there has been no abort.
  [[nodiscard]] Duration GetRemaining(Duration grace, Instant now) const {
    if (!abort_time_) return Duration::min();
    const Instant start = std::max(*abort_time_, recovery_time_.value_or(*abort_time_));
    return std::chrono::ceil<Duration>(start + grace - now);
  }

 private:
  std::optional<Instant> abort_time_;
  std::optional<Instant> recovery_time_;
  bool is_suspended_ = false;
};

}  // namespace lockstep
