// A time series of the requests that the sampled nodes report during a dataset's latest rollout,
// with a bounded sample count, and that rollout's verdict. No I/O. TraceRecorder owns it, on the
// MonitorServer thread. It ignores a report of another rollout, service or version.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/model/dataset.h"
#include "common/model/node_statistics.h"

namespace lockstep {

struct ServiceTraffic {
  RequestCounts stable;
  RequestCounts target;

  ServiceTraffic& operator+=(const ServiceTraffic& other) {
    stable += other.stable;
    target += other.target;
    return *this;
  }
};

// The requests from `at` until `end`. An interval without requests has no sample.
struct TrafficSample {
  WallTime at;
  WallTime end;
  std::map<std::string, ServiceTraffic> services;
};

struct TracedRollout {
  std::string id;
  std::string stable;
  std::string target;
  std::vector<std::string> services;  // Callers first.
  std::optional<Analysis> analysis;   // nullopt if it was deleted before the trace could read it.
  std::optional<Outcome> outcome;     // nullopt while the rollout is active.
};

class TrafficTrace {
 public:
  static constexpr size_t kMaxSamples = 60;

  // Copies the verdict and the outcome. Clears the trace when a rollout other than a rollback
  // starts. `dataset` must have a spec.
  void UpdateRollout(const Dataset& dataset);

  // Adds the increase of `report` over the previous report in the znode `name`. Requests from
  // before `connected_at`, when the caller last connected to ZooKeeper, have no known time and are
  // omitted. Beyond kMaxSamples, sums two adjacent samples.
  void AddReport(const std::string& name, const NodeStatistics& report, WallTime now,
                 WallTime connected_at);

  // nullopt if the latest rollout was not analysed.
  [[nodiscard]] const std::optional<TracedRollout>& rollout() const { return rollout_; }
  [[nodiscard]] const std::vector<TrafficSample>& samples() const { return samples_; }

 private:
  struct PreviousReport {
    NodeStatistics report;
    WallTime received_at;
  };

  TrafficSample& GetOrAddSample(WallTime now);

  std::optional<TracedRollout> rollout_;
  std::vector<TrafficSample> samples_;
  std::map<std::string, PreviousReport> previous_reports_;  // By the name of the znode.
};

}  // namespace lockstep
