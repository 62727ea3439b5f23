// The request counters of one stripe of a Gate, for one gate state. The Gate and that state share
// them. Tickets write them from any thread, and nothing here can fail.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <utility>

#include "common/routing/request_counts.h"
#include "sdk/routing/stripes.h"

namespace lockstep::internal {

// The eventfd that the next counted request signals, or -1. It is written only when traffic starts
// or stops.
struct alignas(kCacheLineBytes) CountNotification {
  std::atomic<int> event_fd{-1};
  std::mutex mutex;  // Held to change or signal it, so that its owner can then close it safely.
};

class alignas(kCacheLineBytes) RequestCounters {
 public:
  // This many requests are timed after each TakeCounts(), before sampling starts.
  static constexpr uint32_t kRequestsBeforeSampling = 1024;
  static constexpr uint32_t kMaxSampleWeight = 63;

  RequestCounters(std::string versions, std::shared_ptr<CountNotification> notification)
      : versions_(std::move(versions)), notification_(std::move(notification)) {}

  // Returns how many requests the next one represents, or 0 if it is not to be timed. A weight of N
  // is followed by N - 1 zeros, so the weights add up to the request count. N is random, so that
  // periodic traffic cannot bias the sample. The caller holds the stripe's mutex.
  uint32_t DrawSampleWeight() {
    if (skip_count_ > 0) {
      --skip_count_;
      return 0;
    }
    if (const uint32_t count = timed_count_.load(std::memory_order_relaxed);
        count < kRequestsBeforeSampling) {
      timed_count_.store(count + 1, std::memory_order_relaxed);
      return 1;
    }
    skip_count_ = static_cast<uint32_t>(random_engine_() % kMaxSampleWeight);
    return skip_count_ + 1;
  }

  // Ignores `start_time` if `sample_weight` is 0.
  void RecordRequest(std::chrono::steady_clock::time_point start_time, uint32_t sample_weight,
                     bool is_error);

  // Returns the counts since the previous call. One thread at a time may call it.
  RequestCounts TakeCounts();

  // Called when no ticket remains and no more can be issued.
  void MarkFinished() { is_finished_ = true; }
  [[nodiscard]] bool is_finished() const { return is_finished_; }

  [[nodiscard]] const std::string& versions() const { return versions_; }

 private:
  uint32_t skip_count_ = 0;
  std::atomic<uint32_t> timed_count_{0};
  std::minstd_rand random_engine_;
  std::atomic<uint64_t> error_count_{0};
  std::array<std::atomic<uint64_t>, kLatencyBucketCount> latency_buckets_{};
  std::atomic<bool> is_finished_{false};
  const std::string versions_;
  const std::shared_ptr<CountNotification> notification_;
};

}  // namespace lockstep::internal
