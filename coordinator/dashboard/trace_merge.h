// Selects the samples that a full trace merges. Pure.
#pragma once

#include <chrono>
#include <cstddef>
#include <limits>
#include <vector>

namespace lockstep {

// Returns the first of the two adjacent samples with the lowest ratio of duration to age, so that
// recent samples keep the most detail. `samples` has at least 3 elements, sorted by their `at`.
// The pair never includes the last sample.
template <typename Sample>
auto FindSamplesToMerge(std::vector<Sample>& samples) {
  size_t first = 0;
  double min_ratio = std::numeric_limits<double>::infinity();
  for (size_t i = 0; i + 2 < samples.size(); ++i) {
    const std::chrono::duration<double> length = samples[i + 2].at - samples[i].at;
    const double ratio = length / (samples.back().at - samples[i].at + std::chrono::minutes(1));
    if (ratio < min_ratio) {
      min_ratio = ratio;
      first = i;
    }
  }
  return samples.begin() + static_cast<std::ptrdiff_t>(first);
}

}  // namespace lockstep
