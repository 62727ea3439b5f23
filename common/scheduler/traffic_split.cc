#include "common/scheduler/traffic_split.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <ranges>
#include <utility>

#include "common/scheduler/stop_conditions.h"

namespace lockstep {
namespace {

// Every agent reads the gate weights, so they are rewritten less often than the shares.
constexpr double kGateWeightTolerance = 0.1;

// A fraction is rounded to this many parts, so that computing it from its own result is stable.
constexpr double kFractionResolution = 10'000;

double SumShares(const VersionShares& shares) {
  return std::ranges::fold_left(shares | std::views::values, 0.0, std::plus());
}

// A service whose nodes all hold both versions has capacity for any share, so a step without
// `traffic` gives the share that it would give in the largest service if that drained.
double GetBlueGreenStepShare(const CanaryStep& step, const FleetCounts& fleet_counts) {
  if (step.traffic) return *step.traffic;
  if (step.to.fraction > 0) return step.to.fraction;
  const ServiceCounts& largest =
      *std::ranges::max_element(fleet_counts.services, {}, &ServiceCounts::node_count);
  return step.to.nodes < largest.node_count ? largest.ToFraction(step.to.nodes)
                                            : kAnalysisTrafficShare;
}

// Returns the largest share that the target of a blue-green rollout may have now.
double GetBlueGreenLimit(const Dataset& dataset, const FleetCounts& fleet_counts) {
  if (FindStopCause(dataset)) return 0;
  double limit = dataset.LimitsSlotsForAnalysis() ? kAnalysisTrafficShare : 1;
  if (const CanaryStep* step = dataset.current_step())
    limit = GetBlueGreenStepShare(*step, fleet_counts);
  const bool is_loading =
      !dataset.rollouts.active.value().hold && fleet_counts.FindLoadingService();
  if (!is_loading && !dataset.rollouts.paused) return limit;
  const double current_share = NormalizeShares(dataset.split.shares)[dataset.rollouts.target()];
  return std::min(limit, std::round(current_share * kFractionResolution) / kFractionResolution);
}

std::optional<TrafficLimit> FindTrafficLimit(const Dataset& dataset,
                                             const FleetCounts& fleet_counts) {
  const std::string target = dataset.rollouts.target();
  if (CanRollBack(dataset.rollouts) && HasBlueGreenService(*dataset.spec)) {
    const double limit = GetBlueGreenLimit(dataset, fleet_counts);
    return limit < 1 ? std::optional(TrafficLimit{target, limit}) : std::nullopt;
  }
  if (const CanaryStep* step = dataset.current_step())
    return step->traffic.transform([&](double fraction) { return TrafficLimit{target, fraction}; });
  // A rollback has no steps, and the canaries serve until it has swapped them.
  const std::optional<TrafficLimit>& previous = dataset.split.limit;
  const bool has_remaining_canaries =
      previous && previous->version != target &&
      std::ranges::contains(fleet_counts.versions, previous->version);
  return has_remaining_canaries ? previous : std::nullopt;
}

// Returns each version's capacity, without the versions that are to get no traffic.
VersionShares SelectUsableShares(const Dataset& dataset, const FleetCounts& fleet_counts,
                                 const std::set<std::string>& closing_versions) {
  const VersionShares shares = ComputeTrafficShares(fleet_counts);
  // After a rollout, a retained version serves only the requests that name it.
  const bool uses_only_target = !dataset.rollouts.active && HasBlueGreenService(*dataset.spec);
  VersionShares usable = shares;
  std::erase_if(usable, [&](const auto& share) {
    return uses_only_target ? share.first != dataset.rollouts.target()
                            : closing_versions.contains(share.first);
  });
  return usable.empty() ? shares : usable;
}

// Gives `version` exactly `share`, and divides the rest of `capacity` in proportion to `shares`.
VersionShares AssignShare(VersionShares shares, const std::string& version, double share,
                          double capacity) {
  shares.erase(version);
  shares = NormalizeShares(std::move(shares));
  for (double& other_share : shares | std::views::values) other_share *= capacity - share;
  shares[version] = share;
  std::erase_if(shares, [](const auto& entry) { return entry.second < kCapacityEpsilon; });
  return shares;
}

// Reduces the versions other than the target until `shares` add up to the nodes' capacity.
VersionShares FitSharesToNodes(const VersionShares& shares, const FleetCounts& fleet_counts) {
  const double capacity = fleet_counts.ComputeNodeCapacity(
      fleet_counts.ComputeCapacity() > 0 ? AbsentAs::kDown : AbsentAs::kServing);
  if (SumShares(shares) <= capacity + kCapacityEpsilon) return shares;
  const std::string& target = fleet_counts.versions[kTargetIndex];
  return AssignShare(shares, target, shares.contains(target) ? shares.at(target) : 0, capacity);
}

// Moves the traffic above `limit` to the other versions in `usable_shares`. The sum of `shares`
// does not change.
VersionShares ApplyTrafficLimit(const VersionShares& shares, const VersionShares& usable_shares,
                                const TrafficLimit& limit, double floor) {
  if (!shares.contains(limit.version)) return shares;
  const double capacity = std::min(SumShares(shares), 1.0);  // The sum has rounding errors.
  VersionShares others = usable_shares;
  others.erase(limit.version);
  const double other_capacity = SumShares(others);
  double share = limit.fraction * capacity;
  // Below the floor, the others take no more than their own capacity.
  if (other_capacity < std::min(floor, capacity) - kCapacityEpsilon)
    share = std::max(share, capacity - other_capacity);
  if (others.empty() || shares.at(limit.version) <= share + kCapacityEpsilon) return shares;
  return AssignShare(std::move(others), limit.version, share, capacity);
}

bool AreWithinTolerance(const VersionShares& old_shares, const VersionShares& new_shares,
                        double tolerance) {
  return std::ranges::equal(
      old_shares, new_shares, [&](const auto& old_share, const auto& new_share) {
        return old_share.first == new_share.first &&
               std::abs(old_share.second - new_share.second) < tolerance * new_share.second;
      });
}

// A version's share is spread over the nodes that serve it, as gateways also assume.
VersionShares ComputeGateWeights(const VersionShares& shares, const FleetCounts& fleet_counts,
                                 const ServiceCounts& counts) {
  VersionShares weights;
  for (const auto& [version, version_counts] :
       std::views::zip(fleet_counts.versions, counts.by_version)) {
    if (shares.contains(version))
      weights[version] = shares.at(version) / std::max(1, version_counts.serving_count);
  }
  return NormalizeShares(std::move(weights));
}

// While no version has a share, the gates keep their weights.
void UpdateGateWeights(Dataset& dataset, const FleetCounts& fleet_counts) {
  std::map<std::string, VersionShares> previous = std::exchange(dataset.rollouts.gate_weights, {});
  for (const ServiceCounts& counts : fleet_counts.services) {
    if (!counts.is_blue_green) continue;
    VersionShares weights = ComputeGateWeights(dataset.split.shares, fleet_counts, counts);
    if (weights.empty() ||
        AreWithinTolerance(previous[counts.service], weights, kGateWeightTolerance))
      weights = previous[counts.service];
    if (!weights.empty()) dataset.rollouts.gate_weights[counts.service] = std::move(weights);
  }
}

}  // namespace

void UpdateTrafficSplit(Dataset& dataset, const FleetCounts& fleet_counts, double tolerance,
                        const std::set<std::string>& closing_versions) {
  TrafficSplit& split = dataset.split;
  const VersionShares usable_shares = SelectUsableShares(dataset, fleet_counts, closing_versions);
  TrafficSplit updated{.shares = FitSharesToNodes(usable_shares, fleet_counts),
                       .lowest_capacity = split.lowest_capacity,
                       .limit = FindTrafficLimit(dataset, fleet_counts)};
  if (updated.limit) {
    updated.capacity_shares = updated.shares;
    updated.shares = ApplyTrafficLimit(updated.capacity_shares, usable_shares, *updated.limit,
                                       fleet_counts.floor);
  }
  if (updated.shares.empty()) updated.available_services = FindAvailableServices(fleet_counts);
  if (updated.limit != split.limit || updated.available_services != split.available_services ||
      !AreWithinTolerance(split.shares, updated.shares, tolerance) ||
      !AreWithinTolerance(split.capacity_shares, updated.capacity_shares, tolerance)) {
    split = std::move(updated);
  }
  UpdateGateWeights(dataset, fleet_counts);
}

VersionShares NormalizeShares(VersionShares shares) {
  if (const double sum = SumShares(shares); sum > 0) {
    for (double& share : shares | std::views::values) share /= sum;
  }
  return shares;
}

}  // namespace lockstep
