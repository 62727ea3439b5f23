// Exponential backoff with jitter. A Backoff is for one thread.
#pragma once

#include "sdk/cache/row.h"

namespace lockstep::cache::internal {

// Uniform in [0, 1).
double GenerateRandomFraction();

// Returns 50 to 100% of a delay that starts at 1 ms and grows by 12.5% per attempt, up to 50 ms.
// Slow growth keeps a waiter's added latency near 12.5% of its wait: under 4 ms after 20 ms.
std::chrono::microseconds ComputeBackoffDelay(size_t attempt_count, double random_fraction);

class Backoff {
 public:
  explicit Backoff(Instant deadline) : deadline_(deadline) {}

  // Sleeps for the next delay, but not past the deadline. Returns false at once if that has passed.
  bool Sleep();

 private:
  const Instant deadline_;
  size_t attempt_count_ = 0;
};

}  // namespace lockstep::cache::internal
