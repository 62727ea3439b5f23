#include "sdk/routing/request_counters.h"

#include <sys/eventfd.h>

#include <algorithm>

namespace lockstep::internal {

void RequestCounters::RecordRequest(std::chrono::steady_clock::time_point start_time,
                                    uint32_t sample_weight, bool is_error) {
  if (sample_weight > 0) {
    const auto latency = std::chrono::steady_clock::now() - start_time;
    latency_buckets_[GetLatencyBucket(std::chrono::ceil<std::chrono::microseconds>(latency))] +=
        sample_weight;
  }
  if (is_error) ++error_count_;
  // Sequential consistency ensures that a reader which sets `event_fd` and then takes the counts
  // either gets this request or is notified.
  if (notification_->event_fd < 0) return;
  const std::lock_guard lock(notification_->mutex);
  if (const int event_fd = notification_->event_fd.exchange(-1); event_fd >= 0)
    ::eventfd_write(event_fd, 1);
}

RequestCounts RequestCounters::TakeCounts() {
  timed_count_.store(0, std::memory_order_relaxed);
  RequestCounts counts;
  const uint64_t error_count = error_count_;
  for (size_t index = 0; index < latency_buckets_.size(); ++index) {
    if (latency_buckets_[index] != 0)
      counts.latency_buckets[index] = latency_buckets_[index].exchange(0);
  }
  // An error may be recorded apart from its request's weight. Any excess stays for the next call.
  counts.error_count = std::min(error_count, counts.request_count());
  error_count_ -= counts.error_count;
  return counts;
}

}  // namespace lockstep::internal
