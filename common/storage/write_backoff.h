// Limits the retries of a loop that writes to ZooKeeper and never gives up. Use it on its loop
// only.
#pragma once

#include "common/runtime/loop.h"

namespace lockstep {

class WriteBackoff {
 public:
  // Returns true if a delay begins. At its end, `on_expiry` must schedule the next attempt.
  bool RecordResult(Loop& loop, bool has_failed, Task on_expiry) {
    failure_count_ = has_failed ? failure_count_ + 1 : 0;
    if (failure_count_ < kFailuresBeforeDelay) return false;
    timer_ = loop.RunAfter(std::chrono::seconds(1), [this, resume = std::move(on_expiry)] {
      resume();
      timer_ = nullptr;
    });
    return true;
  }

  [[nodiscard]] bool is_delaying() const { return timer_ != nullptr; }
  [[nodiscard]] int failure_count() const { return failure_count_; }  // Consecutive.

 private:
  // Losing a race with another writer is routine. This many consecutive failures are not.
  static constexpr int kFailuresBeforeDelay = 20;

  int failure_count_ = 0;
  Subscription timer_;
};

}  // namespace lockstep
