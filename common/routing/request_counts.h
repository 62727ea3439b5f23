// The counts that a gate keeps of the requests that it has admitted. Plain value types.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <numeric>
#include <string>

namespace lockstep {

// A service sets this response header to kErrorResult to have a response counted as an error.
inline constexpr const char* kResultHeader = "Lockstep-Result";
inline constexpr const char* kErrorResult = "error";

// The inclusive upper bounds of the latency buckets: 1 ms to 65.5 s, doubling every second bucket.
// One more bucket has the longer latencies. Stored data and running HAProxies depend on the bounds.
inline constexpr auto kLatencyBounds = [] {
  std::array<std::chrono::microseconds, 33> bounds{};
  for (size_t index = 0; index < bounds.size(); ++index)
    bounds[index] = std::chrono::microseconds(int64_t{index % 2 == 0 ? 1000 : 1414} << (index / 2));
  return bounds;
}();
inline constexpr size_t kLatencyBucketCount = kLatencyBounds.size() + 1;

inline size_t GetLatencyBucket(std::chrono::microseconds latency) {
  return static_cast<size_t>(std::ranges::lower_bound(kLatencyBounds, latency) -
                             kLatencyBounds.begin());
}

// Requests that a gate refuses are not counted.
struct RequestCounts {
  // By latency bucket. Includes the errors.
  std::array<uint64_t, kLatencyBucketCount> latency_buckets{};
  // Status 5xx, kResultHeader, or no valid response from the service.
  uint64_t error_count = 0;

  [[nodiscard]] uint64_t request_count() const {
    return std::accumulate(latency_buckets.begin(), latency_buckets.end(), uint64_t{0});
  }

  RequestCounts& operator+=(const RequestCounts& other) {
    for (size_t index = 0; index < latency_buckets.size(); ++index)
      latency_buckets[index] += other.latency_buckets[index];
    error_count += other.error_count;
    return *this;
  }

  // A counter that is lower than in `earlier` gives 0.
  [[nodiscard]] RequestCounts GetIncreaseSince(const RequestCounts& earlier) const {
    RequestCounts increase = *this;
    for (size_t index = 0; index < latency_buckets.size(); ++index)
      increase.latency_buckets[index] -=
          std::min(latency_buckets[index], earlier.latency_buckets[index]);
    increase.error_count -= std::min(error_count, earlier.error_count);
    return increase;
  }

  bool operator==(const RequestCounts&) const = default;
};

// Keyed by the gate's versions when it admitted the requests, as FormatVersionHeader() gives them.
using RequestCountsByVersions = std::map<std::string, RequestCounts>;

}  // namespace lockstep
