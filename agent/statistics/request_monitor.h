// Accumulates the gate's request counts by dataset and version, for /metrics and for the analysis.
// Owned by the Agent; use it on its loop only.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "agent/routing/data_plane.h"
#include "common/runtime/coroutine.h"

namespace lockstep {

class RequestMonitor {
 public:
  struct VersionTraffic {
    std::string version;
    RequestCounts counts;  // Since the agent started.
  };

  RequestMonitor(Loop& loop, DataPlane& data_plane) : loop_(loop), data_plane_(data_plane) {}

  // Adds the counts that the data plane has. Call it every few seconds.
  void Collect();

  // The same, after the data plane has brought them up to date.
  Coroutine<> Refresh();

  // Only the last few versions that had requests, oldest first.
  [[nodiscard]] const std::vector<VersionTraffic>& GetTraffic(const std::string& dataset) const;

  // The requests that were collected within kRecentRequestWindow.
  [[nodiscard]] uint64_t GetRecentCount() const;

 private:
  Loop& loop_;
  DataPlane& data_plane_;
  std::map<std::string, std::vector<VersionTraffic>> traffic_by_dataset_;
  std::deque<std::pair<Instant, uint64_t>> recent_counts_;
};

}  // namespace lockstep
