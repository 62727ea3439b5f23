#include <algorithm>
#include <map>
#include <set>

#include "common/http/metrics.h"
#include "common/routing/names.h"
#include "coordinator/status/render.h"

namespace lockstep {
namespace {

Metrics::Labels AppendLabel(Metrics::Labels labels, const char* name, std::string_view value) {
  labels.push_back({name, std::string(value)});
  return labels;
}

// Summed over all shards of one service.
struct ServiceTotals {
  std::map<NodeState, int> counts_by_state;
  int done_count = 0;
  int outdated_count = 0;
  uint64_t bytes_remaining = 0;
  std::map<std::string, int> serving_counts;  // By version.
  std::map<StandbyPhase, int> standby_counts;
  int drain_fallback_count = 0;
};

void AddBlueGreenMetrics(ServiceTotals& totals, const Metrics::Labels& labels, Metrics& metrics) {
  for (const auto& [version, node_count] : totals.serving_counts) {
    metrics.AddGauge("lockstep_nodes_serving", "Nodes that serve a version, also as their standby.",
                     AppendLabel(labels, "version", version), node_count);
  }
  for (int i = static_cast<int>(StandbyPhase::kLoading);
       i <= static_cast<int>(StandbyPhase::kUnloading); ++i) {
    const auto phase = static_cast<StandbyPhase>(i);
    metrics.AddGauge("lockstep_standbys", "Standbys in each phase.",
                     AppendLabel(labels, "phase", ToString(phase)), totals.standby_counts[phase]);
  }
  metrics.AddGauge("lockstep_nodes_drain_fallback",
                   "Blue-green nodes that swap, or have swapped, to the target by draining.",
                   labels, totals.drain_fallback_count);
}

void AddServiceMetrics(const DatasetStatus& status, Metrics& metrics) {
  std::map<std::string, ServiceTotals> services;
  for (const ServiceStatus& service : status.services) {
    ServiceTotals& totals = services[StripShardSuffix(service.name)];
    totals.done_count += service.done_count;
    totals.outdated_count += CountOutdatedNodes(status, service);
    for (const auto& [version, node_count] : service.serving_counts)
      totals.serving_counts[version] += node_count;
    for (const NodeStatus& node : service.nodes) {
      ++totals.standby_counts[node.standby.phase];
      totals.drain_fallback_count += node.drain_reason.empty() ? 0 : 1;
      ++totals.counts_by_state[node.state];
      if (node.fetch) totals.bytes_remaining += node.fetch->remaining_bytes();
    }
  }
  for (auto& [name, totals] : services) {
    const Metrics::Labels labels{{"dataset", status.name}, {"service", name}};
    for (int i = 0; i <= static_cast<int>(NodeState::kLost); ++i) {
      const auto state = static_cast<NodeState>(i);
      metrics.AddGauge("lockstep_nodes", "Nodes in each state.",
                       AppendLabel(labels, "state", ToString(state)),
                       totals.counts_by_state[state]);
    }
    metrics.AddGauge("lockstep_nodes_done", "Nodes that serve the target.", labels,
                     totals.done_count);
    metrics.AddGauge("lockstep_nodes_left_behind", "Nodes that a finished rollout did not update.",
                     labels, totals.outdated_count);
    metrics.AddGauge("lockstep_fetch_remaining_bytes", "What is left of the fetches under way.",
                     labels, totals.bytes_remaining);
    if (status.is_blue_green) AddBlueGreenMetrics(totals, labels, metrics);
  }
}

void AddDatasetMetrics(const DatasetStatus& status, Metrics& metrics) {
  const Metrics::Labels labels{{"dataset", status.name}};
  metrics.AddGauge(
      "lockstep_dataset_info", "The target, and the last version that finished.",
      AppendLabel(AppendLabel(labels, "target", status.target), "stable", status.stable), 1);
  const RolloutCondition current = GetRolloutCondition(status);
  for (int i = 0; i <= static_cast<int>(RolloutCondition::kBlocked); ++i) {
    const auto condition = static_cast<RolloutCondition>(i);
    metrics.AddGauge("lockstep_rollout_motion", "Whether the rollout is in that condition.",
                     AppendLabel(labels, "motion", ToString(condition)), condition == current);
  }
  std::set<std::string_view> rules;
  for (const Blocker& blocker : status.blockers) rules.insert(blocker.rule());
  for (const std::string_view rule : rules) {
    metrics.AddGauge("lockstep_hold", "A rule that something is waiting on.",
                     AppendLabel(labels, "rule", rule), 1);
  }
  // The remaining readable records would understate the capacity.
  if (status.state == DatasetState::kCorrupt) return;
  metrics.AddGauge("lockstep_capacity_ratio", "The share of full capacity that is in service.",
                   labels, status.capacity);
  metrics.AddGauge("lockstep_min_capacity_ratio", "The floor in force.", labels, status.floor);
  metrics.AddGauge("lockstep_below_floor", "Whether capacity is below the floor, or gone.", labels,
                   IsBelowFloor(status));
  for (const auto& [from, bytes] : {std::pair("origin", status.fetched.from_origin),
                                    std::pair("peers", status.fetched.from_peers)}) {
    metrics.AddGauge("lockstep_rollout_fetched_bytes",
                     "What all nodes fetched in the latest rollout.",
                     AppendLabel(labels, "from", from), bytes);
  }
  AddServiceMetrics(status, metrics);
  if (!status.is_blue_green) return;
  for (const auto& [version, fraction] : status.traffic) {
    metrics.AddGauge("lockstep_traffic_ratio", "A version's share of the unpinned requests.",
                     AppendLabel(labels, "version", version), fraction);
  }
}

}  // namespace

void AddFleetMetrics(const FleetStatus& status, Metrics& metrics) {
  metrics.AddGauge("lockstep_coordinators", "Coordinators that lead or stand by.", {},
                   status.coordinators.size());
  for (const DatasetStatus& dataset : status.datasets) AddDatasetMetrics(dataset, metrics);
}

}  // namespace lockstep
