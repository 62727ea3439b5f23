// A time series of a dataset's capacity over the last day, with a bounded sample count. No I/O.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "common/base/units.h"
#include "common/routing/routing_config.h"

namespace lockstep {

// Valid until the next sample.
struct CapacitySample {
  WallTime at;
  std::optional<VersionShares> shares;  // nullopt while ZooKeeper was unreachable.
  double floor = 0;
};

class CapacityTrace {
 public:
  static constexpr size_t kMaxSamples = 300;
  static constexpr Duration kRetention = std::chrono::hours(24);

  // Beyond kMaxSamples, merges two adjacent samples and keeps the lower, so that no dip is lost.
  void Add(CapacitySample sample);

  [[nodiscard]] const std::vector<CapacitySample>& samples() const { return samples_; }

 private:
  void MergeAdjacentSamples();

  std::vector<CapacitySample> samples_;
};

}  // namespace lockstep
