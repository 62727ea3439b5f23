// The ephemeral record in which a sampled node reports its requests during a rollout.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "common/base/units.h"
#include "common/routing/request_counts.h"

namespace lockstep {

inline constexpr Duration kReportInterval{500};
inline constexpr Duration kRecentRequestWindow = std::chrono::seconds(5);

// Returns the time until the wall clock is next `offset` past a multiple of kReportInterval. With
// synchronized clocks, all nodes then report on the same periods.
inline Duration GetTimeToNextReport(WallTime now, Duration offset = {}) {
  return kReportInterval - (now.time_since_epoch() - offset) % kReportInterval;
}

struct NodeStatistics {
  std::string rollout;
  std::string service;
  std::string version;
  WallTime since;                     // The counts are cumulative from this time.
  RequestCounts counts;               // Of the requests on `version`.
  RequestCounts warm_counts;          // Of those that came after the node's warm_up.
  uint64_t recent_request_count = 0;  // The requests in the last kRecentRequestWindow.

  // True if the counts include those of `earlier`, a report of the same node.
  [[nodiscard]] bool Continues(const NodeStatistics& earlier) const {
    return since == earlier.since && version == earlier.version;
  }
  bool operator==(const NodeStatistics&) const = default;
};

// Returns the index of the latency bucket that contains the 90th percentile of `counts`.
inline size_t FindP90Bucket(const RequestCounts& counts) {
  const uint64_t request_count = counts.request_count();
  uint64_t slower_count = request_count;
  for (size_t bucket = 0; bucket < kLatencyBounds.size(); ++bucket) {
    slower_count -= counts.latency_buckets[bucket];
    if (slower_count <= request_count / 10) return bucket;
  }
  return kLatencyBounds.size();
}

// The name of the node's znode under /lockstep/statistics/<dataset>.
inline std::string GetStatisticsZnodeName(const std::string& service, const std::string& node) {
  return service + "," + node;
}

}  // namespace lockstep
