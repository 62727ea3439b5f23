#include "coordinator/dashboard/capacity_trace.h"

#include <algorithm>
#include <limits>
#include <ranges>

#include "coordinator/dashboard/trace_merge.h"

namespace lockstep {
namespace {

// Infinite for a sample without data, so that a merge keeps the other sample.
double GetTotalCapacity(const CapacitySample& sample) {
  if (!sample.shares) return std::numeric_limits<double>::infinity();
  return std::ranges::fold_left(std::views::values(*sample.shares), 0.0, std::plus());
}

}  // namespace

void CapacityTrace::Add(CapacitySample sample) {
  if (!samples_.empty()) {
    const CapacitySample& last = samples_.back();
    if (last.shares == sample.shares && last.floor == sample.floor) return;
    // The clock may have been set back.
    sample.at = std::max(sample.at, last.at);
  }
  samples_.push_back(std::move(sample));
  while (samples_.size() > 1 && samples_[1].at < samples_.back().at - kRetention) {
    samples_.erase(samples_.begin());
  }
  if (samples_.size() > kMaxSamples) MergeAdjacentSamples();
}

void CapacityTrace::MergeAdjacentSamples() {
  const auto pair = FindSamplesToMerge(samples_);
  pair[1].at = pair[0].at;
  samples_.erase(GetTotalCapacity(pair[0]) <= GetTotalCapacity(pair[1]) ? pair + 1 : pair);
}

}  // namespace lockstep
