#include "coordinator/status/status.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "common/base/text.h"
#include "common/model/canary_steps.h"
#include "common/model/restore_detection.h"
#include "common/model/routes.h"
#include "common/scheduler/fleet_counts.h"
#include "common/scheduler/stop_conditions.h"
#include "common/scheduler/traffic_split.h"

namespace lockstep {
namespace {

bool IsBlueGreenInUse(const Dataset& dataset) {
  const auto has_standby = [](const NodeRecord& record, bool /*present*/) {
    return !record.standby.version.empty();
  };
  return HasBlueGreenService(*dataset.spec) || !dataset.FindNodes(has_standby).empty();
}

std::optional<RetainedVersion> FindRetainedVersion(const Dataset& dataset, int done_count) {
  const std::vector<std::string>& good_versions = dataset.rollouts.good_versions;
  if (dataset.rollouts.active || good_versions.size() < 2) return std::nullopt;
  const std::string& version = good_versions[good_versions.size() - 2];
  const auto retains_version = [&](const NodeRecord& record, bool present) {
    return GetAvailability(record, present) == Availability::kServing &&
           record.standby.HasLoaded(version) && !record.is_standby_changing();
  };
  const auto node_count = static_cast<int>(dataset.FindNodes(retains_version).size());
  if (node_count == 0) return std::nullopt;
  return RetainedVersion{version, node_count, node_count >= done_count};
}

ServiceStatus SummarizeService(const Dataset& dataset, const std::string& name,
                               bool in_blue_green_dataset) {
  const ServiceState& service = dataset.service(name);
  const std::string target = dataset.GetTarget(name);
  ServiceStatus status{name, dataset.spec->services.at(name).calls, dataset.GetMaxParallel(name)};
  status.has_artifact = !dataset.rollouts.LacksArtifact(dataset.rollouts.target(), name);
  status.nodes.reserve(service.nodes.size());
  for (const auto& [node, record] : service.nodes) {
    const bool present = service.present.contains(node);
    const bool serving = GetAvailability(record, present) == Availability::kServing;
    const bool serves_standby = serving && !record.GetServedStandby().empty();
    const bool is_on_target =
        serving && record.HasLoaded(target) && (record.version == target || serves_standby);
    status.done_count += is_on_target ? 1 : 0;
    if (serving) ++status.serving_counts[record.version];
    if (serves_standby) ++status.serving_counts[record.standby.version];
    status.nodes.push_back(
        {.name = node,
         .address = record.address,
         .zone = record.zone,
         .version = record.version,
         .slot_version = record.slot ? record.slot->version : "",
         .state = GetNodeState(record, present, dataset.GetTarget(name, record)),
         .serving = serving,
         .is_on_target = is_on_target,
         .activity = present ? record.activity : "",
         .failure = record.failure,
         .drained = record.drained,
         .unversioned_request_count =
             present ? service.present.at(node).unversioned_request_count : std::nullopt,
         .fetch = present && !record.failure ? service.present.at(node).fetch : std::nullopt,
         .in_blue_green_dataset = in_blue_green_dataset,
         .standby = record.standby,
         .serves_standby = serves_standby,
         .has_blue_green_slot = record.slot && !record.has_in_place_slot(),
         .drain_reason = record.drain_reason});
  }
  return status;
}

std::optional<RolloutResult> FindLastFailure(const Rollouts& rollouts) {
  if (rollouts.active && !rollouts.active->rollback) return std::nullopt;
  for (const RolloutResult& result : std::views::reverse(rollouts.results)) {
    const bool is_latest = &result == &rollouts.results.back() && !rollouts.active;
    if (result.rollback && is_latest && result.outcome == Outcome::kFailed) return result;
    if (result.rollback || result.outcome == Outcome::kReplaced) continue;
    return result.outcome == Outcome::kFinished ? std::nullopt : std::optional(result);
  }
  return std::nullopt;
}

// The outcome is kRolledBack from the start of the rollback, which may never finish. So it is
// corrected here while nodes still serve the version.
std::optional<RolloutResult> GetLastFailedRollout(const Dataset& dataset) {
  const Rollouts& rollouts = dataset.rollouts;
  std::optional<RolloutResult> result = FindLastFailure(rollouts);
  if (!result || result->outcome != Outcome::kRolledBack || !dataset.spec ||
      result->version == rollouts.target()) {
    return result;
  }
  const bool has_traffic = dataset.split.shares.contains(result->version);
  const auto nodes = dataset.FindNodes([&](const NodeRecord& record, bool /*present*/) {
    return !record.lost && record.phase != Phase::kClosed &&
           (record.version == result->version ||
            (has_traffic && record.GetServedStandby() == result->version));
  });
  if (nodes.empty()) return result;
  const bool has_failed = std::ranges::contains(rollouts.bad_versions, result->version);
  result->outcome = has_failed ? Outcome::kFailed : Outcome::kReplaced;
  result->reason += "; it is still served by " + FormatTruncatedList(nodes);
  return result;
}

void SetAnalysis(const Rollouts& rollouts, DatasetStatus& status) {
  const auto copy_from = [&](const auto& rollout) {
    status.analysis = rollout.analysis;
    status.analyzed_version = rollout.version;
  };
  if (rollouts.active && !rollouts.active->rollback) return copy_from(*rollouts.active);
  for (const RolloutResult& result : std::views::reverse(rollouts.results)) {
    if (!result.rollback) return copy_from(result);
  }
}

DatasetState GetDatasetState(const Dataset& dataset, const DatasetStatus& status) {
  if (!dataset.corrupt_znodes.empty()) return DatasetState::kCorrupt;
  if (!FindNodesWithNewerEpoch(dataset).empty()) return DatasetState::kZooKeeperBehind;
  if (status.active) {
    if (FindStopCause(dataset) && !ShouldRollBack(dataset) && !IsRollbackUnfetchable(dataset))
      return DatasetState::kStopped;
    if (status.paused) return DatasetState::kPaused;
    if (status.active->hold) return DatasetState::kHolding;
    return status.active->rollback ? DatasetState::kRollingBack : DatasetState::kRollingOut;
  }
  if (status.target.empty()) return DatasetState::kEmpty;
  return status.done_count == status.node_count ? DatasetState::kSteady : DatasetState::kCatchingUp;
}

}  // namespace

std::string_view ToString(DatasetState state) {
  return std::array{"empty",   "steady", "catching up", "rolling out", "rolling back",
                    "holding", "paused", "stopped",     "restored",    "damaged"}
      .at(static_cast<size_t>(state));
}

std::string_view ToString(RolloutCondition condition) {
  return std::array{"idle", "waiting", "moving", "parked", "blocked"}.at(
      static_cast<size_t>(condition));
}

std::vector<std::string> DatasetStatus::FindNodes(const NodePredicate& predicate,
                                                  int service_index) const {
  std::vector<std::string> ids;
  for (const auto& [index, service] : std::views::enumerate(services)) {
    if (service_index >= 0 && index != service_index) continue;
    for (const NodeStatus& node : service.nodes) {
      if (predicate(node)) ids.push_back(MakeNodeId(service.name, node.name));
    }
  }
  return ids;
}

DatasetStatus SummarizeDataset(const Fleet& fleet, const std::string& name,
                               const StatusContext& context) {
  const Dataset& dataset = fleet.at(name);
  DatasetStatus status{.name = name,
                       .state = DatasetState::kCorrupt,
                       .target = dataset.rollouts.target(),
                       .stable = dataset.rollouts.stable(),
                       .updated = dataset.rollouts.updated_version,
                       .active = dataset.rollouts.active,
                       .waiting = dataset.rollouts.waiting,
                       .paused = dataset.rollouts.paused,
                       .pinned = dataset.rollouts.pinned,
                       .last_failed_rollout = GetLastFailedRollout(dataset),
                       .gateways = GetKeys(dataset.gateways)};
  SetAnalysis(dataset.rollouts, status);
  if (const Rollouts& rollouts = dataset.rollouts; rollouts.active || !rollouts.results.empty())
    status.fetched =
        dataset.SumFetchedBytes(status.active ? status.active->id : rollouts.results.back().id);
  if (dataset.spec) {
    const FleetCounts counts = CountNodes(dataset);
    status.capacity = counts.ComputeCapacity();
    if (status.capacity > 0) status.shares = ComputeTrafficShares(counts);
    status.traffic = NormalizeShares(dataset.split.shares);
    // Lists a version that serves only pinned requests, with a fraction of 0.
    for (const std::string& version : dataset.split.capacity_shares | std::views::keys)
      status.traffic.try_emplace(version);
    status.traffic_limit = dataset.split.limit;
    status.is_observe_only = dataset.spec->observe_only;
    if (dataset.current_step()) status.step = DescribeStep(dataset);
    if (dataset.spec->queue_order) status.embedded_leader = context.leader;
    status.floor = dataset.GetCapacityFloor();
    status.is_blue_green = IsBlueGreenInUse(dataset);
    for (const std::string& service : SortCallersFirst(*dataset.spec)) {
      status.gates_split_traffic |= GetSwapMode(*dataset.spec, service) == SwapMode::kBlueGreen &&
                                    !dataset.HasCallers(service);
      const ServiceStatus& service_status =
          status.services.emplace_back(SummarizeService(dataset, service, status.is_blue_green));
      if (!service_status.has_artifact) continue;
      status.done_count += service_status.done_count;
      status.node_count += static_cast<int>(service_status.nodes.size());
    }
    status.retained = FindRetainedVersion(dataset, status.done_count);
    status.state = GetDatasetState(dataset, status);
  }
  status.blockers = FindBlockers(fleet, status, context);
  return status;
}

RolloutCondition GetRolloutCondition(const DatasetStatus& status) {
  std::optional<RolloutCondition> forced_condition;
  bool has_scheduled_wait = false;
  for (const Blocker& blocker : status.blockers) {
    forced_condition = std::max(forced_condition, blocker.forced_condition);
    has_scheduled_wait |= blocker.reason == BlockerReason::kOutsideWindows ||
                          blocker.reason == BlockerReason::kSharedService ||
                          blocker.reason == BlockerReason::kSharedServiceBlocked;
  }
  if (forced_condition) return *forced_condition;
  if (!status.active && !status.waiting) return RolloutCondition::kIdle;
  // Node problems do not block a rollout that has not started.
  if (has_scheduled_wait && !status.active) return RolloutCondition::kWaiting;
  if (std::ranges::contains(status.blockers, Severity::kCritical, &Blocker::severity))
    return RolloutCondition::kBlocked;
  // A window may block only the waiting rollout, while an active rollback continues.
  return has_scheduled_wait && !status.active->rollback ? RolloutCondition::kWaiting
                                                        : RolloutCondition::kProgressing;
}

bool IsBelowFloor(const DatasetStatus& status) {
  return !status.stable.empty() && status.state != DatasetState::kCorrupt &&
         (status.capacity == 0 || status.capacity < status.floor - kCapacityEpsilon);
}

int CountOutdatedNodes(const DatasetStatus& status, const ServiceStatus& service) {
  if (status.stable.empty() || !service.has_artifact) return 0;
  return static_cast<int>(std::ranges::count_if(service.nodes, [&](const NodeStatus& node) {
    if (node.drained) return false;
    const bool is_failed_or_lost =
        node.state == NodeState::kFailed || node.state == NodeState::kLost;
    if (status.active && !is_failed_or_lost) return false;
    const bool is_up_to_date =
        node.is_on_target || node.version == status.stable || node.version == status.target;
    return !is_up_to_date || (node.failure && !node.serving && !status.active);
  }));
}

}  // namespace lockstep
