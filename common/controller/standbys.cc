#include "common/controller/standbys.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <vector>

#include "common/scheduler/planner.h"
#include "common/scheduler/stop_conditions.h"

namespace lockstep {
namespace {

// Returns the versions, other than the target, that some node holds as its standby or beside the
// target. The stable version is last, so that it is the last to be retired.
std::vector<std::string> ListSecondVersions(const Dataset& dataset) {
  const std::string target = dataset.rollouts.target();
  std::vector<std::string> versions;
  for (const auto& [name, service] : dataset.services) {
    for (const auto& [node, record] : service.nodes) {
      if (record.standby.version.empty()) continue;
      const std::string& version =
          record.standby.version == target ? record.version : record.standby.version;
      if (version != target && !std::ranges::contains(versions, version))
        versions.push_back(version);
    }
  }
  std::ranges::stable_partition(
      versions, [&](const std::string& version) { return version != dataset.rollouts.stable(); });
  return versions;
}

bool IsRetainedForRollback(const Dataset& dataset, const OverlappingDatasets& overlapping,
                           const std::string& version, ConditionTimers& timers) {
  const Rollouts& rollouts = dataset.rollouts;
  if (rollouts.active) return CanRollBack(rollouts) && version == rollouts.GetFallbackVersion();
  const std::vector<std::string>& good_versions = rollouts.good_versions;
  // A node has one standby for all its datasets.
  return HasBlueGreenService(*dataset.spec) && overlapping.active_dataset.empty() &&
         good_versions.size() > 1 && version == good_versions[good_versions.size() - 2] &&
         !timers.HasElapsed({TimerKind::kRetention, version + " " + rollouts.stable()},
                            dataset.spec->retain_previous);
}

double ComputeCapacityWithout(const FleetCounts& fleet_counts,
                              const std::set<std::string>& versions, AbsentAs absent_as) {
  double capacity = 0;
  for (const auto& [version, share] :
       std::views::zip(fleet_counts.versions, fleet_counts.ComputeShares(absent_as)))
    capacity += versions.contains(version) ? 0 : share;
  return capacity;
}

// True if capacity without `versions` is at least `floor`, or is not lower than with them.
bool KeepsCapacityWithout(const FleetCounts& fleet_counts, const std::set<std::string>& versions,
                          double floor) {
  const auto keeps_capacity = [&](AbsentAs absent_as) {
    return ComputeCapacityWithout(fleet_counts, versions, absent_as) >=
           std::min(floor, fleet_counts.ComputeCapacity(absent_as)) - kCapacityEpsilon;
  };
  return std::ranges::all_of(std::array{AbsentAs::kDown, AbsentAs::kServing, AbsentAs::kRecovered},
                             keeps_capacity);
}

// True if a service can load the target nowhere until its nodes have unloaded `version`.
bool PreventsLoading(const Dataset& dataset, const FleetCounts& fleet_counts,
                     const std::string& version) {
  return std::ranges::any_of(fleet_counts.services, [&](const ServiceCounts& counts) {
    const auto waits_for_unload = [&](const NodeRecord& record) {
      return record.is_in_service() && record.standby.version == version &&
             !record.HasLoaded(dataset.rollouts.target());
    };
    return counts.blue_green_candidate_count + counts.budget.slot_count == 0 &&
           std::ranges::any_of(dataset.service(counts.service).nodes | std::views::values,
                               waits_for_unload);
  });
}

}  // namespace

RetiredVersions FindRetiredVersions(const Dataset& dataset, const OverlappingDatasets& overlapping,
                                    const SwapPolicy& policy, ConditionTimers& timers) {
  const std::vector<std::string> versions = ListSecondVersions(dataset);
  if (versions.empty()) return {};
  FleetCounts fleet_counts = CountNodes(dataset, overlapping);
  fleet_counts.only_closed_nodes_may_swap = !policy.swap_serving_nodes;
  RetiredVersions retired{.to_close = FindVersionsAwaitingCallers(fleet_counts)};
  for (const std::string& version : versions) {
    const bool prevents_loading = PreventsLoading(dataset, fleet_counts, version);
    if (IsRetainedForRollback(dataset, overlapping, version, timers) &&
        !(prevents_loading && dataset.rollouts.active))
      continue;
    std::set<std::string> to_close = retired.to_close;
    to_close.insert(version);
    const double floor = prevents_loading ? fleet_counts.floor : 1;
    if (!KeepsCapacityWithout(fleet_counts, to_close, floor)) continue;
    retired.to_close = std::move(to_close);
    retired.to_unload.insert(version);
  }
  return retired;
}

std::optional<double> FindFloorForUnload(const Dataset& dataset, const std::string& version) {
  const auto may_change = [&](const NodeRecord& record, bool present) {
    return !present || record.slot || record.is_opening() || record.is_standby_changing() ||
           (record.IsAwaitingSlot() && record.standby.version.empty() &&
            !record.HasLoaded(dataset.rollouts.target()));
  };
  if (!dataset.rollouts.active || !dataset.FindNodes(may_change).empty()) return std::nullopt;
  const FleetCounts fleet_counts = CountNodes(dataset);
  if (!PreventsLoading(dataset, fleet_counts, version) ||
      KeepsCapacityWithout(fleet_counts, {version}, fleet_counts.floor))
    return std::nullopt;
  return ComputeCapacityWithout(fleet_counts, {version}, AbsentAs::kDown);
}

void ScheduleUnloads(Dataset& dataset, const RetiredVersions& retired) {
  for (auto& [name, service] : dataset.services) {
    for (auto& [node, record] : service.nodes) {
      record.unload_version.clear();
      if (record.standby.phase != StandbyPhase::kClosed || !record.allowed_standby.empty())
        continue;
      const std::string target = dataset.GetTarget(name, record);
      const bool needs_draining_swap = !record.is_in_service() && !record.HasLoaded(target);
      if (record.standby.version != target &&
          (needs_draining_swap || retired.to_unload.contains(record.standby.version)))
        record.unload_version = record.standby.version;
    }
  }
}

}  // namespace lockstep
