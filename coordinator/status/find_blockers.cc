// The conditions under which each BlockerReason applies. The texts are in blocker.cc.
#include <algorithm>
#include <tuple>

#include "common/base/text.h"
#include "common/controller/standbys.h"
#include "common/model/canary_steps.h"
#include "common/model/restore_detection.h"
#include "common/model/routes.h"
#include "common/scheduler/forecast.h"
#include "common/scheduler/planner.h"
#include "common/scheduler/stop_conditions.h"
#include "coordinator/status/status.h"

namespace lockstep {
namespace {

bool WouldRollBackOnResume(Dataset dataset) {
  dataset.rollouts.paused.reset();
  return ShouldRollBack(dataset);
}

// Returns the placeholder "LABEL" if no present node serves.
std::string GetMostServedVersion(const Dataset& dataset) {
  std::map<std::string, int> node_counts{{"LABEL", 0}};
  for (const auto& [name, service] : dataset.services) {
    for (const auto& [node, record] : service.nodes) {
      if (record.is_serving() && service.present.contains(node)) ++node_counts[record.version];
    }
  }
  return std::ranges::max_element(node_counts, {}, &decltype(node_counts)::value_type::second)
      ->first;
}

// Returns what the standby of a present node waits for, if that can delay a rollout. Requires that
// the node has no slot.
std::optional<BlockerReason> FindStandbyWait(const Dataset& dataset, const std::string& service,
                                             const NodeRecord& record) {
  using enum BlockerReason;
  const Standby& standby = record.standby;
  if (standby.phase == StandbyPhase::kDraining)
    return dataset.spec->cut_streams ? kStandbyDraining : kStandbyDrainingWithoutTimeout;
  const std::string target = dataset.GetTarget(service, record);
  if (standby.version.empty() || target.empty() || record.failure || record.drained)
    return std::nullopt;
  if (!record.HasLoaded(target)) {
    const bool is_unloading =
        standby.phase == StandbyPhase::kUnloading || !record.unload_version.empty();
    return is_unloading ? kStandbyUnloading : kStandbyAwaitingClose;
  }
  if (standby.version != target) return std::nullopt;
  if (record.allowed_standby != target) return kStandbyAwaitingCallees;
  if (standby.phase != StandbyPhase::kOpen) return kStandbyOpening;
  const auto weights = dataset.rollouts.gate_weights.find(service);
  const bool has_all_traffic = weights != dataset.rollouts.gate_weights.end() &&
                               weights->second.size() == 1 && weights->second.contains(target);
  return has_all_traffic ? std::optional(kStandbyAwaitingPromotion) : std::nullopt;
}

class BlockerFinder {
 public:
  BlockerFinder(const Fleet& fleet, const DatasetStatus& status, const StatusContext& context)
      : fleet_(fleet), dataset_(fleet.at(status.name)), status_(status), context_(context) {}

  std::vector<Blocker> CollectBlockers() && {
    for (const auto& [path, error] : dataset_.corrupt_znodes)
      AddBlocker(kCorruptZnode, {}, {path, error});
    if (!blockers_.empty()) return std::move(blockers_);

    const bool is_restored = status_.state == DatasetState::kZooKeeperBehind;
    const bool has_pending_work = status_.waiting || status_.active || is_restored ||
                                  status_.state == DatasetState::kCatchingUp;
    if (context_.leader.empty() && has_pending_work)
      AddBlocker(status_.embedded_leader ? kNoAgents : kNoCoordinator);
    if (is_restored) {
      AddBlocker(kZooKeeperBehind, FindNodesWithNewerEpoch(dataset_),
                 {GetMostServedVersion(dataset_)});
      return std::move(blockers_);
    }

    AddRolloutBlockers();
    for (const ServiceStatus& service : status_.services) AddSlotBlockers(service);
    if (has_pending_work) AddStandbyBlockers();
    if (!status_.active)
      AddBlockerIfAnyNodes(kDrained, status_.FindNodes(MakeStatePredicate(NodeState::kDrained)));
    // The check in `apply` misses an agent that was waiting for the spec or started later.
    if (const auto setting = FindUnsupportedSetting(dataset_, spec()))
      AddBlocker(kUnsupportedSetting, setting->agents, {setting->reason});
    AddFetchBlockers();
    if (!status_.target.empty() &&
        GetPauseReason(dataset_, context_.wall_time) == PauseReason::kNone) {
      counts_ = CountNodes(dataset_, context_.overlapping_datasets);
      for (int index = 0; index < std::ssize(counts_.services); ++index) AddServiceBlockers(index);
      if (status_.active) {
        AddBlockerIfAnyNodes(kAbsent, status_.FindNodes(MakeStatePredicate(NodeState::kAbsent)),
                             {FormatDuration(spec().absent_grace)});
      }
    }
    std::ranges::stable_partition(blockers_, &Blocker::is_actionable);
    return std::move(blockers_);
  }

 private:
  using enum BlockerReason;
  using NodeIdList = std::vector<std::string>;

  [[nodiscard]] const Spec& spec() const { return *dataset_.spec; }

  void AddBlocker(BlockerReason reason, NodeIdList nodes = {},
                  const BlockerArguments& arguments = {}) {
    Blocker blocker = MakeBlocker(reason, status_, std::move(nodes), arguments);
    // Only a blocker without nodes can be the same for several services.
    if (blocker.nodes.empty() && std::ranges::contains(blockers_, blocker)) return;
    blockers_.push_back(std::move(blocker));
  }

  // Adds nothing if `nodes` is empty.
  void AddBlockerIfAnyNodes(BlockerReason reason, NodeIdList nodes,
                            const BlockerArguments& arguments = {}) {
    if (!nodes.empty()) AddBlocker(reason, std::move(nodes), arguments);
  }

  void AddRolloutBlockers() {
    const std::optional<Rollout>& active = status_.active;
    const bool has_hold = active && active->hold && dataset_.current_step();
    if (ShouldRollBack(dataset_)) {
      AddBlocker(kRollbackDue, FindFailedNodes(dataset_));
      // The hold lasts until the leader starts the rollback.
      if (has_hold) blockers_.back().forced_condition = MakeHoldBlocker().forced_condition;
      return;
    }
    const bool is_stopped = FindStopCause(dataset_).has_value();
    if (status_.paused && (active || status_.waiting)) {
      AddBlocker(is_stopped && WouldRollBackOnResume(dataset_) ? kPausedBeforeRollback : kPaused,
                 {}, {status_.paused->text()});
    }
    if (active && active->check_failure) {
      AddBlocker(active->HasFailedAnalysis() ? kAnalysisFailed : kCheckFailed,
                 FindCanaries(dataset_),
                 {active->check_failure->message, SuggestRollback(dataset_)});
    }
    if (const std::string service = FindServiceLosingNodes(dataset_); !service.empty())
      AddBlocker(kNodesLostAfterSwap, {}, {service, SuggestRollback(dataset_)});
    AddFailureBlockers(is_stopped);
    if (has_hold && !IsHalted(dataset_)) {
      if (active->awaiting_check) AddBlocker(kCheckHookMissing, FindCanaries(dataset_));
      blockers_.push_back(MakeHoldBlocker());
    }
    if (!is_stopped) AddAnalysisBlocker();
    if (GetPauseReason(dataset_, context_.wall_time) == PauseReason::kOutsideWindows ||
        GetWaitingRolloutPauseReason(dataset_, context_.wall_time) ==
            PauseReason::kOutsideWindows) {
      AddBlocker(kOutsideWindows, {}, {DescribeWindows(spec().windows, context_.wall_time)});
    }
    if (status_.waiting) AddWaitingRolloutBlocker(*status_.waiting);
  }

  void AddAnalysisBlocker() {
    if (!IsHeldByAnalysis(dataset_)) return;
    const Analysis& analysis = status_.active.value().analysis.value();
    const AnalysisSettings& settings = spec().analysis.value();
    if (analysis.verdict == Verdict::kPending) {
      return AddBlockerIfAnyNodes(
          kAnalysisPending, FindCanaries(dataset_),
          {std::to_string(settings.min_requests), FormatDuration(settings.max_wait)});
    }
    AddBlocker(kAnalysisInconclusive, FindCanaries(dataset_),
               {analysis.Describe(status_.target), SuggestRollback(dataset_)});
  }

  void AddFailureBlockers(bool is_stopped) {
    const auto was_down_before_swap = [&](const NodeRecord& record, bool /*present*/) {
      return !is_stopped && record.failure && record.failure->ignored && record.down_before_swap;
    };
    const NodeIdList failed = dataset_.FindNodes([&](const NodeRecord& record, bool present) {
      return record.failure && !was_down_before_swap(record, present);
    });
    if (!failed.empty()) AddFailedNodesBlocker(failed, is_stopped);
    AddBlockerIfAnyNodes(kServiceDownBeforeSwap, dataset_.FindNodes(was_down_before_swap));
    AddBlockerIfAnyNodes(kServiceDownAfterSwap, FindNodesDownOnTarget(dataset_),
                         {FormatDuration(spec().absent_grace)});
  }

  void AddFailedNodesBlocker(const NodeIdList& failed, bool is_stopped) {
    if (is_stopped) {
      BlockerReason reason =
          IsRollbackUnfetchable(dataset_) ? kRollbackUnavailable : kFailuresPreventCompletion;
      if (IsHalted(dataset_)) reason = status_.active->rollback ? kRollbackHalted : kHalted;
      return AddBlocker(reason, failed, {SuggestRollback(dataset_)});
    }
    const NodeIdList draining = dataset_.FindNodes([](const NodeRecord& record, bool /*present*/) {
      return record.failure && record.dirty && record.phase == Phase::kDraining;
    });
    if (!draining.empty()) return AddBlocker(kFailedWhileDraining, failed, {draining.front()});
    if (status_.active) return AddBlocker(kFailureTolerated, failed, {status_.active->title()});
    AddBlocker(kFailedOutsideRollout, failed);
  }

  [[nodiscard]] Blocker MakeHoldBlocker() const {
    const CanaryHold& hold = *status_.active->hold;
    const std::optional<Duration> duration = dataset_.current_step()->hold;
    const BlockerReason unexpired_reason = duration ? kTimedHold : kManualHold;
    return MakeBlocker(
        hold.expired ? kExpiredHold : unexpired_reason, status_, FindCanaries(dataset_),
        {FormatTime(hold.since + duration.value_or(Duration())), SuggestRollback(dataset_)});
  }

  void AddWaitingRolloutBlocker(const Rollout& waiting) {
    if (status_.active) {
      return AddBlocker(
          waiting.preempt || waiting.rollback ? kActiveRollout : kActiveRolloutPreemptible, {},
          {waiting.version, status_.active->title()});
    }
    const std::string& name = context_.overlapping_datasets.active_dataset;
    if (name.empty()) return;
    const Dataset& other = fleet_.at(name);
    const bool is_progressing =
        GetPauseReason(other, context_.wall_time) == PauseReason::kNone && !FindStopCause(other);
    AddBlocker(is_progressing ? kSharedService : kSharedServiceBlocked, {},
               {waiting.version, name});
  }

  // Adds what each node that has a slot is waiting for.
  void AddSlotBlockers(const ServiceStatus& service) {
    // Finding the pending callers scans all callers. The key has the fields that determine the
    // result: the round, version and phase, and whether the node has no address and so no route.
    std::map<std::tuple<int64_t, std::string, Phase, bool>, std::string> callers_cache;
    for (const NodeStatus& node : service.nodes) {
      if (node.slot_version.empty() || node.state == NodeState::kLeaving) continue;
      const NodeRecord& record = dataset_.service(service.name).nodes.at(node.name);
      const std::string id = MakeNodeId(service.name, node.name);
      if (node.state == NodeState::kWithdrawing) {
        std::string& callers =
            callers_cache[{record.withdrawal ? record.withdrawal->round : -1, record.version,
                           record.phase, record.address.empty()}];
        if (callers.empty()) {
          const NodeIdList pending = FindPendingCallers(dataset_, service.name, record);
          callers = pending.empty() ? "its callers" : FormatTruncatedList(pending);
        }
        AddBlocker(kWithdrawing, {id},
                   {callers, FormatDuration(spec().withdraw_timeout),
                    FormatDuration(GetCallerWaitTimeout(spec()))});
      } else if (node.state == NodeState::kQueued) {
        const bool may_have_other_standby =
            node.has_blue_green_slot && !context_.overlapping_datasets.names.empty();
        AddBlocker(may_have_other_standby ? kQueuedForStandby : kQueuedForLock, {id},
                   {service.name});
      } else if (node.state == NodeState::kSwapping) {
        // The activity of an unavailable node is the reason for that, not a step.
        AddSwapBlocker(id, node, record.unavailable ? "" : node.activity);
      } else {
        AddBlocker(kAbsentWithSlot, {id}, {FormatDuration(spec().swap_timeout)});
      }
    }
  }

  void AddSwapBlocker(const std::string& id, const NodeStatus& node, const std::string& activity) {
    if (!node.has_blue_green_slot)
      return AddBlocker(kSwapping, {id}, {activity.empty() ? "swapping" : activity});
    // A rollback has retargeted the slot.
    if (node.slot_version == node.version)
      return AddBlocker(kSwapping, {id}, {"cancelling the load of its standby"});
    AddBlocker(kStandbyLoading, {id},
               {node.slot_version, activity.empty() ? "loading it" : activity});
  }

  // Adds one blocker per reason and standby version.
  void AddStandbyBlockers() {
    std::map<std::pair<BlockerReason, std::string>, NodeIdList> groups;
    for (const ServiceStatus& service : status_.services) {
      dataset_.service(service.name)
          .ForEachNode([&](const std::string& node, const NodeRecord& record,
                           const Presence* presence) {
            if (!presence || record.slot) return;
            if (const auto reason = FindStandbyWait(dataset_, service.name, record))
              groups[{*reason, record.standby.version}].push_back(MakeNodeId(service.name, node));
          });
    }
    for (const auto& [key, ids] : groups) {
      const auto& [reason, version] = key;
      AddBlocker(reason, ids, {version, FormatDuration(spec().drain_timeout)});
      if (reason != kStandbyAwaitingClose) continue;
      if (const std::optional<double> floor = FindFloorForUnload(dataset_, version)) {
        AddBlocker(kFloorDeadlocked, ids,
                   {fmt::format("closing {} would leave a capacity of {}, and the floor is {}",
                                version, FormatPercent(*floor), FormatPercent(status_.floor)),
                    SuggestFloorAction(dataset_, status_, *floor)});
      }
    }
  }

  // Adds one blocker per reason, in enum order, with the error of its first node.
  void AddFetchBlockers() {
    const std::optional<NodeCount>& limit = spec().max_fetching;
    std::map<BlockerReason, std::pair<NodeIdList, std::string>> groups;
    for (const ServiceStatus& service : status_.services) {
      for (const NodeStatus& node : service.nodes) {
        if (node.fetch && node.fetch->is_awaiting_peer_plan()) continue;
        const bool is_queued = node.fetch && node.fetch->is_awaiting_permit();
        if (!is_queued && (!node.fetch || node.fetch->last_error.empty())) continue;
        BlockerReason reason =
            node.fetch->stage == FetchStage::kNoSpace ? kNoDiskSpace : kSourceFailing;
        if (is_queued) reason = limit ? kMaxFetching : kFetchQueued;
        auto& [ids, error] = groups[reason];
        if (ids.empty()) error = node.fetch->last_error;
        ids.push_back(MakeNodeId(service.name, node.name));
      }
    }
    for (const auto& [reason, group] : groups) {
      AddBlocker(reason, group.first,
                 {group.second, FormatDuration(spec().fetch_timeout), limit ? limit->text() : ""});
    }
  }

  void AddServiceBlockers(int index) {
    const ServiceCounts& counts = counts_.services[index];
    const auto find_nodes = [&](NodeState state) {
      return status_.FindNodes(MakeStatePredicate(state), index);
    };
    if (!counts.has_target()) return AddBlocker(kNoArtifact, {}, {counts.service});
    if (const auto lost = find_nodes(NodeState::kLost); counts.node_count == std::ssize(lost))
      return AddBlocker(kNoLiveNode, lost, {counts.service, FormatAgentFlags(counts.service)});
    const NodeIdList drained = find_nodes(NodeState::kDrained);
    if (!drained.empty() && counts.node_count == counts.excluded_count)
      return AddBlocker(kServiceDrained, drained, {counts.service});
    AddBlockerIfAnyNodes(kFetching, find_nodes(NodeState::kFetching),
                         {FormatDuration(spec().fetch_timeout)});
    AddBlockerIfAnyNodes(kOpening, find_nodes(NodeState::kOpening));
    if (counts.remaining_count > counts.budget.slot_count) AddGrantBlocker(index);
  }

  // Blue-green callers close a version only once no other rule blocks the swap of its last callee.
  // Returns the result as if they had closed it.
  GrantResult EvaluateGrantAfterCallersClose(int index) {
    if (!counts_after_close_) counts_after_close_ = AssumeCallersCanClose(counts_);
    return EvaluateGrant(*counts_after_close_, index);
  }

  void AddGrantBlocker(int index) {
    GrantResult result = EvaluateGrant(counts_, index);
    if (result.block_reason == BlockReason::kPairing) {
      const GrantResult after_close = EvaluateGrantAfterCallersClose(index);
      if (after_close.block_reason != BlockReason::kNone) result = after_close;
    }
    const ServiceCounts& counts = counts_.services[index];
    const std::string& service = counts.service;
    const std::string other_service =
        result.other_service_index < 0 ? "" : counts_.services[result.other_service_index].service;
    switch (result.block_reason) {
      case BlockReason::kNone:
        if (status_.embedded_leader) AddBlocker(kLockUnclaimed, {}, {service});
        return;
      case BlockReason::kNoCandidate:
        return;
      case BlockReason::kNoData:
        return AddBlocker(kNoData, {}, {other_service});
      case BlockReason::kCanaryStep:
        return AddStepBlocker(service);
      case BlockReason::kRepairPending: {
        const auto needs_repair = [](const NodeStatus& node) {
          return !node.serving &&
                 MakeStatePredicate(NodeState::kFetching, NodeState::kClosed)(node);
        };
        return AddBlocker(kRepairPending, status_.FindNodes(needs_repair, index));
      }
      case BlockReason::kZone:
        return AddBlocker(kZone, {}, {service, Quote(counts.zone.value_or(""))});
      case BlockReason::kBudget: {
        if (context_.overlapping_datasets.GetSlotUsage(service).external_contender_count > 0 &&
            counts.budget.slot_count + counts.opening_count == 0) {
          return AddBlocker(kLockHeldExternally, {}, {service});
        }
        const auto has_slot = [](const NodeStatus& node) { return !node.slot_version.empty(); };
        return AddBlocker(kMaxParallel, status_.FindNodes(has_slot, index),
                          {service, FormatCount(counts.budget.max_parallel, "slot")});
      }
      case BlockReason::kPairing: {
        const std::string& version = counts_.versions[result.kind.version];
        const auto is_on_version = [&](const NodeStatus& node) {
          return node.version == version || node.standby.version == version;
        };
        return AddBlocker(kPairing, status_.FindNodes(is_on_version, result.other_service_index),
                          {service, version, other_service});
      }
      case BlockReason::kTooFarAhead:
        return AddBlocker(counts_.FindLoadingService() ? kAwaitingBlueGreenLoads : kTooFarAhead, {},
                          {service, other_service});
      case BlockReason::kCapacity:
      case BlockReason::kDeadEnd:
        return AddFloorBlocker(index, DescribeFloorConflict(service, result, counts_.floor));
    }
  }

  void AddStepBlocker(const std::string& service) {
    if (!dataset_.current_step()) return;  // The limit is that of the analysis.
    const auto is_behind = [](const ServiceCounts& other) {
      return other.has_target() && other.step_quota > 0 && other.remaining_count > 0;
    };
    if (std::ranges::none_of(counts_.services, is_behind)) return;
    if (!step_reason_) step_reason_ = IsStepDeadlocked() ? kStepDeadlocked : kStepQuotaReached;
    AddBlocker(*step_reason_, {}, {service});
  }

  [[nodiscard]] bool IsStepDeadlocked() {
    if (std::ranges::any_of(counts_.services, &ServiceCounts::is_in_progress)) return false;
    for (int index = 0; index < std::ssize(counts_.services); ++index) {
      if (counts_.services[index].canary_count > 0) continue;
      if (EvaluateGrantAfterCallersClose(index).block_reason == BlockReason::kPairing) return true;
    }
    return false;
  }

  // The floor is a deadlock if the rollout cannot finish even once the swapping nodes serve again.
  void AddFloorBlocker(int index, const std::string& conflict) {
    if (!floor_reason_)
      floor_reason_ = DryRunRollout(counts_, AbsentAs::kDown).finishes ? kCapacityFloorReached
                                                                       : kFloorDeadlocked;
    if (floor_reason_ == kFloorDeadlocked && floor_action_.empty()) {
      FleetCounts without_floor = counts_;
      without_floor.floor = 0;
      floor_action_ = SuggestFloorAction(
          dataset_, status_, DryRunRollout(without_floor, AbsentAs::kDown).lowest_capacity);
    }
    const auto must_drain = [](const NodeStatus& node) {
      return !node.drain_reason.empty() && node.serving && !node.is_on_target;
    };
    const std::vector<NodeStatus>& nodes = status_.services[index].nodes;
    if (const auto first = std::ranges::find_if(nodes, must_drain);
        floor_reason_ == kFloorDeadlocked && first != nodes.end()) {
      return AddBlocker(kFloorPreventsDrain, status_.FindNodes(must_drain, index),
                        {conflict, floor_action_, first->drain_reason});
    }
    AddBlocker(*floor_reason_,
               status_.FindNodes([](const NodeStatus& node) { return !node.serving; }),
               {conflict, floor_action_});
  }

  const Fleet& fleet_;
  const Dataset& dataset_;
  const DatasetStatus& status_;
  const StatusContext& context_;
  FleetCounts counts_;  // Set before AddServiceBlockers.
  std::vector<Blocker> blockers_;
  // Cached: expensive to compute, and identical for each of hundreds of shards.
  std::optional<FleetCounts> counts_after_close_;
  std::optional<BlockerReason> step_reason_;
  std::optional<BlockerReason> floor_reason_;
  std::string floor_action_;
};

}  // namespace

std::vector<Blocker> FindBlockers(const Fleet& fleet, const DatasetStatus& status,
                                  const StatusContext& context) {
  return BlockerFinder(fleet, status, context).CollectBlockers();
}

}  // namespace lockstep
