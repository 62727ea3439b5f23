// Lock striping: each thread uses one of a few copies of some state, to reduce contention.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <thread>

namespace lockstep::internal {

inline constexpr size_t kStripeCount = 16;
inline constexpr size_t kCacheLineBytes = 64;

// The lock of one stripe, which is held for nanoseconds and is rarely contended. Unlike std::mutex,
// it unlocks without an atomic read-modify-write.
class SpinLock {
 public:
  void lock() {
    // A sleep, unlike a yield, also lets a preempted holder of lower priority run.
    for (int attempt = 0; is_locked_.exchange(true, std::memory_order_acquire); ++attempt) {
      if (attempt >= kAttemptsBeforeSleep)
        std::this_thread::sleep_for(std::chrono::microseconds(1));
    }
  }
  void unlock() { is_locked_.store(false, std::memory_order_release); }

 private:
  static constexpr int kAttemptsBeforeSleep = 100;

  std::atomic<bool> is_locked_{false};
};

inline size_t GetThreadStripeIndex() {
  static std::atomic<size_t> thread_count{0};
  thread_local const size_t stripe_index =
      thread_count.fetch_add(1, std::memory_order_relaxed) % kStripeCount;
  return stripe_index;
}

}  // namespace lockstep::internal
