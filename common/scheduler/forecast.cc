#include "common/scheduler/forecast.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "common/base/text.h"
#include "common/model/canary_steps.h"
#include "common/scheduler/planner.h"
#include "common/scheduler/stop_conditions.h"

namespace lockstep {
namespace {

// Returns `record` as if the node had fetched `target`, and had no slot.
NodeRecord AssumeStaged(const NodeRecord& record, const std::string& target) {
  const bool open =
      record.phase == Phase::kServing && (record.has_unstarted_slot() || record.is_serving());
  const bool dirty = record.dirty || (record.has_started_slot() && record.has_in_place_slot());
  const bool serves =
      !dirty && !record.drained && (open || record.is_opening() || record.version == target);
  NodeRecord staged{{.version = record.version,
                     .staged = target,
                     .phase = serves ? Phase::kServing : Phase::kClosed,
                     .dirty = dirty,
                     .zone = record.zone,
                     .needs_drain = record.needs_drain},
                    {.allowed_version = serves ? record.version : "", .lost = record.lost},
                    {.drained = record.drained},
                    {.drain_reason = record.drain_reason}};
  // Any other standby is unloaded first.
  if (serves && (record.standby.HasLoaded(target) ||
                 (record.version == target && !record.GetServedStandby().empty()))) {
    staged.standby = {record.standby.version, StandbyPhase::kOpen};
    staged.allowed_standby = record.standby.version;
  }
  return staged;
}

// Returns `dataset` as if `rollout` had started and every node that is not lost had fetched it.
Dataset AssumeStarted(Dataset dataset, const Rollout& rollout) {
  const bool is_active = dataset.rollouts.active && dataset.rollouts.active->id == rollout.id;
  const std::optional<size_t> step = is_active ? rollout.step : GetFirstStep(dataset, rollout);
  dataset.rollouts.active.emplace(rollout).step = step;
  dataset.rollouts.active->analysis.reset();
  for (auto& [name, service] : dataset.services) {
    for (auto& [node, record] : service.nodes) {
      if (!record.lost) service.present[node];
      record = AssumeStaged(record, rollout.version);
    }
  }
  return dataset;
}

// A service with one node serves one version at a time, which forces that version on all services.
std::optional<std::string> ExplainCanaryInfeasibility(const Dataset& started,
                                                      const FleetCounts& fleet_counts) {
  if (!started.current_step() || started.current_step()->is_full_rollout()) return std::nullopt;
  const ServiceCounts* single_node_service = nullptr;
  bool has_larger_service = false;
  for (const ServiceCounts& counts : fleet_counts.services) {
    if (!counts.has_target() || counts.done_count + counts.closed_candidate_count > 0) continue;
    if (counts.remaining_count == 1 && counts.blue_green_remaining_count == 0)
      single_node_service = &counts;
    has_larger_service = has_larger_service || counts.remaining_count > 1;
  }
  if (!single_node_service || !has_larger_service) return std::nullopt;
  return fmt::format(
      "its steps need two versions side by side, but service {0} has only one node in service. "
      "Add a node to {0}, or take \"steps\" out of the spec. With \"swap\": \"blue-green\", one "
      "node serves both",
      single_node_service->service);
}

// Returns a sentence to append to the refusal that `counts` causes, or "".
std::string SuggestBlueGreen(const Dataset& dataset, const ServiceCounts& counts) {
  for (const auto& [node, record] : dataset.service(counts.service).nodes) {
    if (record.needs_drain && counts.is_blue_green) {
      return fmt::format(". {} must drain, because {}", MakeNodeId(counts.service, node),
                         record.drain_reason);
    }
  }
  if (counts.is_blue_green || counts.node_count != 1) return "";
  return R"(. With "swap": "blue-green", a service of one node keeps full capacity)";
}

// Grants and completes every slot that the planner grants before any of them ends.
Forecast::Wave SimulateNextWave(FleetCounts& fleet_counts, Candidates& candidates) {
  Forecast::Wave wave;
  std::map<int, int> standby_counts;  // By service index.
  // Once the granted nodes have drained, the last callees of their version can join the same wave.
  for (std::vector<SlotGrant> grants; !(grants = PlanGrants(fleet_counts, candidates)).empty();) {
    for (const SlotGrant& grant : grants) {
      ServiceCounts& counts = fleet_counts.services[grant.service_index];
      wave.nodes.push_back(MakeNodeId(counts.service, grant.node));
      wave.services.insert(counts.service);
      if (grant.kind.is_blue_green) ++standby_counts[grant.service_index];
      if (grant.kind.version != kNoVersion) --counts.by_version[grant.kind.version].undrained_count;
    }
  }
  wave.capacity = fleet_counts.ComputeCapacity();
  for (int index = 0; index < std::ssize(fleet_counts.services); ++index) {
    ServiceCounts& counts = fleet_counts.services[index];
    const int swapped_count = std::exchange(counts.budget.slot_count, 0);
    counts.by_version[kTargetIndex].serving_count += swapped_count;
    counts.done_count += swapped_count;
    counts.remaining_count -= swapped_count;
    counts.blue_green_remaining_count -= standby_counts[index];
    counts.standbys.serving_count += standby_counts[index];
    candidates.ReleaseZone(fleet_counts, index);
  }
  return wave;
}

}  // namespace

Dataset AssumeAllServing(Dataset dataset, const std::string& version) {
  dataset.rollouts.active.reset();
  for (auto& [name, service] : dataset.services) {
    for (auto& [node, record] : service.nodes) {
      record = {{.version = version, .phase = Phase::kServing, .needs_drain = record.needs_drain},
                {.allowed_version = version, .lost = record.lost},
                {.drained = record.drained}};
    }
  }
  return dataset;
}

std::string SuggestActionForAbsentNodes(const Dataset& dataset,
                                        const std::vector<std::string>& absent) {
  Dataset after_removal = dataset;
  for (const std::string& id : absent) {
    const std::vector<std::string> names = Split(id, '/');
    after_removal.services.at(names[0]).nodes.erase(names[1]);
  }
  const std::string suggested_action = "bring back " + FormatTruncatedList(absent);
  if (!DryRunRollout(CountNodes(after_removal), AbsentAs::kDown).finishes)
    return suggested_action + ", add nodes";
  return fmt::format("{}, remove nodes that will not return with `lockstep node remove {}`",
                     suggested_action, absent.front());
}

std::optional<std::string> ExplainInfeasibility(const Dataset& dataset, const Rollout& rollout) {
  const Dataset started = AssumeStarted(dataset, rollout);
  FleetCounts fleet_counts = CountNodes(started);
  if (DryRunRollout(fleet_counts).finishes)
    return ExplainCanaryInfeasibility(started, fleet_counts);

  const double floor = std::exchange(fleet_counts.floor, 0);
  const DryRunResult dry_run_without_floor = DryRunRollout(fleet_counts);
  const ServiceCounts& counts =
      *std::ranges::min_element(fleet_counts.services, {}, [](const ServiceCounts& each) {
        const bool never_drains =
            each.is_blue_green && each.blue_green_remaining_count == each.remaining_count;
        return std::pair(!each.has_target() || never_drains, each.node_count);
      });
  const auto lost = started.FindNodes([](const auto&, bool present) { return !present; });
  const auto drained =
      started.FindNodes([](const auto& node, bool) { return node.drained.has_value(); });
  std::string cause =
      fmt::format("service {} has {}", counts.service, FormatCount(counts.node_count, "node"));
  std::string suggested_action = fmt::format("Add a node to {}", counts.service);
  if (!lost.empty()) {
    cause = fmt::format("{} {} absent", FormatTruncatedList(lost), lost.size() == 1 ? "is" : "are");
    suggested_action = "Either " + SuggestActionForAbsentNodes(started, lost);
  } else if (!drained.empty()) {
    cause = fmt::format("{} {} drained", FormatTruncatedList(drained),
                        drained.size() == 1 ? "is" : "are");
    suggested_action = fmt::format("Run `lockstep node resume {}`", drained.front());
  } else if (fleet_counts.versions.size() > 2 && !rollout.rollback) {
    cause =
        fmt::format("the fleet is split between {} old versions", fleet_counts.versions.size() - 1);
    suggested_action = fmt::format("Run `lockstep rollback {}` first", dataset.spec->dataset);
  }
  return fmt::format(
      "capacity would fall to {0}, below the floor of {1}, because {2}. {3}, or accept the dip "
      "with --min-capacity {0} (or \"min_capacity\": \"{0}\" in the spec){4}",
      FormatPercent(dry_run_without_floor.lowest_capacity), FormatPercent(floor), cause,
      suggested_action, SuggestBlueGreen(started, counts));
}

bool IsFeasibleAfterRollback(const Dataset& dataset, const Rollout& rollout) {
  const Rollouts& rollouts = dataset.rollouts;
  if (rollout.rollback || !rollouts.active) return false;
  const bool is_rolling_back = rollouts.active->rollback && !FindStopCause(dataset);
  Rollout auto_rollback{.version = rollouts.GetFallbackVersion(), .rollback = true};
  auto_rollback.CopyLimitsFrom(*rollouts.active);
  return (is_rolling_back ||
          (CanRollBack(rollouts) && !ExplainInfeasibility(dataset, auto_rollback))) &&
         !ExplainInfeasibility(AssumeAllServing(dataset, rollouts.GetFallbackVersion()), rollout);
}

Forecast SimulateRollout(const Dataset& dataset, const Rollout& rollout) {
  Candidates candidates;
  Dataset started = AssumeStarted(dataset, rollout);
  FleetCounts fleet_counts = AssumeCallersCanClose(CountNodes(started, {}, &candidates));
  Forecast forecast{.lowest_capacity = fleet_counts.ComputeCapacity()};
  for (;;) {
    Forecast::Wave wave = SimulateNextWave(fleet_counts, candidates);
    if (!wave.nodes.empty()) {
      if (dataset.spec->swap_mode == SwapMode::kHot) wave.capacity = forecast.lowest_capacity;
      forecast.lowest_capacity = std::min(forecast.lowest_capacity, wave.capacity);
      forecast.waves.push_back(std::move(wave));
      continue;
    }
    if (!started.current_step()) return forecast;
    if (!forecast.waves.empty()) forecast.waves.back().holds.push_back(*started.current_step());
    ++started.rollouts.active.value().step.value();
    for (ServiceCounts& counts : fleet_counts.services) counts.SetStepQuota(started.current_step());
  }
}

std::optional<Duration> EstimateDuration(
    const Forecast& forecast, const std::map<std::string, MeanDurations>& mean_durations) {
  Duration staging{};
  Duration total{};
  for (const Forecast::Wave& wave : forecast.waves) {
    Duration slowest{};
    for (const std::string& service : wave.services) {
      const auto means = mean_durations.find(service);
      if (means == mean_durations.end()) return std::nullopt;
      staging = std::max(staging, means->second.staging);
      slowest = std::max(slowest, means->second.swap);
    }
    total += slowest;
    for (const CanaryStep& canary : wave.holds) total += canary.hold.value_or(Duration());
  }
  return staging + total;
}

Dataset MakeSyntheticDataset(const Spec& spec, const std::map<std::string, int>& sizes,
                             const std::string& version) {
  Dataset dataset{.spec = spec,
                  .rollouts = {.good_versions = {version}, .updated_version = version}};
  for (const auto& [name, size] : sizes) {
    ServiceState& service = dataset.services[name];
    const size_t digits = std::to_string(size).size();
    for (int number = 1; number <= size; ++number) {
      const std::string node = fmt::format("{:0{}}", number, digits);
      service.nodes[node] = MakeServingNode(version);
      service.present[node];
    }
  }
  return dataset;
}

}  // namespace lockstep
