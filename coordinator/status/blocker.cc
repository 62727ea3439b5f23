#include "coordinator/status/blocker.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/base/text.h"
#include "common/model/canary_steps.h"
#include "common/model/time_windows.h"
#include "common/scheduler/forecast.h"
#include "common/scheduler/planner.h"
#include "common/scheduler/stop_conditions.h"
#include "coordinator/status/status.h"

namespace lockstep {
namespace {

// In the texts, {dataset}, {target} and {step} come from the DatasetStatus. {nodes} lists the
// blocker's nodes, {node} is the first of them, and {is} is "is" or "are".
struct BlockerDefinition {
  BlockerReason reason;
  std::string_view rule;  // docs/reference.md describes each.
  Severity severity;
  std::string_view message;
  std::string_view suggested_action;
  std::optional<RolloutCondition> forced_condition;
};

constexpr auto kBlockerDefinitions = [] {
  using enum BlockerReason;
  using enum Severity;
  using enum RolloutCondition;
  return std::to_array<BlockerDefinition>({
      {kNoCoordinator, "no_coordinator", kCritical, "no coordinator is running",
       "start `lockstep serve`"},
      {kNoAgents, "no_agents", kCritical, "no agent is running", "start the service's agents"},
      {kCorruptZnode, "damaged", kCritical, "{0}: {1}",
       "restore that znode; until then the dataset is left as it is", kBlocked},
      {kInconsistentRecords, "damaged", kCritical, "{0}",
       "repair its znodes; until then it is left as it is", kBlocked},
      {kZooKeeperBehind, "restored", kCritical,
       "ZooKeeper has no record of the last swaps of {nodes}, as after a wipe or a restore; nodes "
       "stay as they are",
       "name the version that they should have, as with `lockstep rollout {dataset} --version {0} "
       "--from SOURCE`; or stop any agent whose data directory is from another fleet",
       kBlocked},
      {kUnsupportedSetting, "capability", kCritical, "{0}, and is ignored by {nodes}",
       "upgrade lockstep-agent there"},

      {kRollbackDue, "failure", kInfo, "{target} has failed, and is about to be rolled back"},
      {kCheckFailed, "check", kCritical, "{0}",
       "hold and check again with `lockstep resume {dataset}`; or {1}", kBlocked},
      {kAnalysisFailed, kAnalysisRule, kCritical, "{0}",
       "{1}; or, if the data is not the cause, go on without analysis with `lockstep resume "
       "{dataset}`",
       kBlocked},
      {kNodesLostAfterSwap, "casualties", kCritical,
       "nodes of {0} leave or are lost after loading {target}",
       "{1}; or, if the data is not the cause, run `lockstep resume {dataset}`", kBlocked},
      {kHalted, "failure", kCritical, "{nodes} failed, so no more slots are granted",
       "fix the cause, then run `lockstep node retry {node}`; or {0}", kBlocked},
      {kRollbackHalted, "failure", kCritical, "{nodes} failed, so no more slots are granted",
       "fix the cause, then run `lockstep node retry {node}`; or go on without it, with `lockstep "
       "node drain {node}`; or {0}",
       kBlocked},
      {kFailuresPreventCompletion, "failure", kCritical,
       "{nodes} failed, and the rest cannot finish alone",
       "fix the cause, then run `lockstep node retry {node}`; or {0}", kBlocked},
      {kRollbackUnavailable, "failure", kCritical,
       "{nodes} failed, and the rest cannot finish alone",
       "fix the cause, then run `lockstep node retry {node}`; or {0}"},
      {kFailedWhileDraining, "failure", kCritical,
       "{nodes} failed; {0} may still have requests, so its callees wait for it",
       "fix the cause, then run `lockstep node retry {0}`"},
      {kFailureTolerated, "failure", kInfo,
       "{nodes} failed; {0} goes on, and `lockstep node retry {node}` tries again"},
      {kFailedOutsideRollout, "failure", kCritical, "{nodes} failed",
       "fix the cause, then run `lockstep node retry {node}`"},
      {kServiceDownBeforeSwap, "failure", kCritical,
       "the service was already down on {nodes}, so the data is not the cause",
       "start the service; the node then catches up by itself"},
      {kServiceDownAfterSwap, "absent_grace", kInfo,
       "the service went down on {nodes} after its swap, and has up to {0} to return"},

      {kPaused, "paused", kWarning, "paused by {0}", "run `lockstep resume {dataset}`", kSuspended},
      {kPausedBeforeRollback, "paused", kWarning, "paused by {0}",
       "run `lockstep resume {dataset}`, and the failed rollout is rolled back", kSuspended},
      {kCheckHookMissing, "no_check", kCritical,
       "a coordinator has had --check, and the leading one has none",
       "restart it with --check, or with --no-check if no coordinator needs one any more; or pass "
       "the step unchecked with `lockstep resume {dataset} --skip-step`"},
      // Once a hold is over, only an unhealthy canary or an unfinished check can delay the step.
      {kExpiredHold, kCanaryStepRule, kInfo,
       "{target} is on {nodes} at {step}, and goes on once they all serve and any check has "
       "passed"},
      {kTimedHold, kCanaryStepRule, kInfo,
       "{target} is on {nodes} at {step}, until {0}; `lockstep resume {dataset} --skip-step` ends "
       "the hold early",
       "", kWaiting},
      {kManualHold, kCanaryStepRule, kWarning,
       "{target} is on {nodes} at {step}, a manual hold since {0}",
       "run `lockstep resume {dataset}`; or {1}", kSuspended},
      {kAnalysisPending, kAnalysisRule, kInfo,
       "the requests on {nodes} are being compared with the stable version's, until there are {0} "
       "or {1} have passed"},
      {kAnalysisInconclusive, kAnalysisRule, kWarning, "{0}",
       "wait for more requests; or go on with `lockstep resume {dataset}`; or {1}", kSuspended},
      {kOutsideWindows, "windows", kWarning, "no swap starts outside {0}",
       R"(wait, or change "windows" in the spec and run `lockstep apply SPEC.json`)"},
      {kActiveRollout, "one_at_a_time", kInfo, "{0} starts once {1} has ended"},
      {kActiveRolloutPreemptible, "one_at_a_time", kInfo,
       "{0} starts once {1} has ended; `lockstep rollout {dataset} --version {0} --now` does not "
       "wait"},
      {kSharedService, "shared_service", kInfo,
       "{0} starts once the rollout of {1}, which shares a service, has ended; see `lockstep "
       "status {1}`"},
      {kSharedServiceBlocked, "shared_service", kWarning,
       "{0} starts once the rollout of {1}, which shares a service, has ended; see `lockstep "
       "status {1}`",
       "that rollout is blocked; unblock it, or end it with `lockstep rollback {1}`"},

      {kWithdrawing, "withdraw_timeout", kInfo,
       "{node} waits for {0} to stop sending, for {1} at most, or {2} for a connected caller that "
       "lags"},
      {kQueuedForLock, "lock", kInfo, "{node} waits for the lock of {0}"},
      {kSwapping, "swap", kInfo, "{node} is {0}"},
      {kAbsentWithSlot, "swap_timeout", kCritical,
       "{node} went absent in mid-swap; its slot counts for up to {0}",
       "restart its agent, or if it is gone for good, `lockstep node remove {node}`"},
      {kAbsent, "absent_grace", kInfo, "{nodes} may yet return, for up to {0}"},
      {kDrained, "drained", kCritical, "{nodes} {is} drained", "run `lockstep node resume {node}`"},
      {kNoDiskSpace, "disk", kCritical, "{nodes}: {0}",
       "free space there; the fetch then goes on by itself, within fetch_timeout ({1})"},
      {kSourceFailing, "source", kCritical, "{nodes}: {0}",
       "repair the source within fetch_timeout ({1}), or name another with `lockstep rollout "
       "{dataset} --version {target} --from SOURCE`"},
      {kMaxFetching, "max_fetching", kInfo, "{nodes}: only {2} may fetch at once"},
      {kFetchQueued, "max_fetching", kInfo, "{nodes}: {0}"},
      {kFetching, "fetch", kInfo, "{nodes} {is} still fetching, for up to fetch_timeout ({0})"},
      {kOpening, "undrain", kInfo, "{nodes} must finish opening"},

      {kQueuedForStandby, "lock", kInfo,
       "{node} waits for the lock of {0}, and for the unload of any other dataset's standby"},
      {kStandbyLoading, "swap", kInfo, "{node} adds {0} as its standby, and is {1}"},
      {kStandbyAwaitingCallees, "standby", kInfo,
       "{0} is loaded on {nodes}, and opens there once the callees serve it"},
      {kStandbyOpening, "standby", kInfo, "{nodes} {is} opening the standby {0}"},
      {kStandbyAwaitingPromotion, "standby", kInfo,
       "{0} gets all traffic, and {nodes} {is} about to promote it"},
      {kStandbyAwaitingClose, "standby", kInfo,
       "{nodes} must unload {0} before loading {target}; {0} is closed callers first, once the "
       "other versions have enough capacity"},
      {kStandbyDraining, "standby", kInfo,
       "{nodes} {is} draining the standby {0}, for up to drain_timeout ({1})"},
      {kStandbyDrainingWithoutTimeout, "standby", kInfo,
       R"({nodes} {is} draining the standby {0}, with no timeout because "cut_streams" is false; )"
       R"(if a stream does not end, close its client, or set "cut_streams" to true and run )"
       "`lockstep apply SPEC.json`"},
      {kStandbyUnloading, "standby", kInfo, "{nodes} {is} unloading {0} before loading {target}"},

      {kNoArtifact, "no_data", kCritical, "{0} has no part in {target}",
       "roll out a version that has one"},
      {kNoLiveNode, "no_nodes", kCritical, "service {0} has no live node",
       "start `lockstep-agent --dataset {dataset} {1} ...`"},
      {kServiceDrained, "drained", kCritical, "service {0} has no node in service",
       "run `lockstep node resume {node}`"},
      {kLockUnclaimed, "lock", kInfo, "the next turn goes to whoever gets the lock of {0}"},
      {kLockHeldExternally, "lock", kCritical, "work outside the rollout has the lock of {0}",
       "let that work end; `lockstep status {dataset}` shows whose it is"},
      {kNoData, "no_data", kInfo, "no node swaps until one of {0} has {target}"},
      {kStepQuotaReached, kCanaryStepRule, kInfo,
       "{0} has its share of {step}, and waits for the other services"},
      {kStepDeadlocked, kCanaryStepRule, kCritical,
       "{0} has its share of {step}, and waits for the other services",
       "add nodes, or pass the step unchecked with `lockstep resume {dataset} --skip-step`"},
      {kRepairPending, "broken_first", kInfo,
       "{nodes} is repaired first; `lockstep node drain {node}` excludes a node"},
      {kZone, "zone", kInfo, "{0} goes on to another zone once its slots in {1} have ended"},
      {kMaxParallel, "max_parallel", kInfo, "{0} is using all of its {1}"},
      {kPairing, "pairing", kInfo, "the last of {0} on {1} stays until {2} has drained from it"},
      {kTooFarAhead, "in_step", kInfo, "{0} waits for {1} to catch up"},
      {kAwaitingBlueGreenLoads, "in_step", kInfo,
       "draining swaps in {0} wait until the blue-green nodes of {1} have loaded {target}"},
      {kCapacityFloorReached, "min_capacity", kInfo, "{0}"},
      {kFloorDeadlocked, "min_capacity", kCritical, "{0}", "{1}"},
      {kFloorPreventsDrain, "min_capacity", kCritical,
       "{nodes} must swap by draining, because {2}; {0}",
       "remove that cause, for example by freeing memory, and the swap starts by itself; or {1}"},
  });
}();
static_assert(std::ranges::equal(kBlockerDefinitions,
                                 std::views::iota(0, std::to_underlying(BlockerReason::kCount)), {},
                                 [](const auto& row) { return std::to_underlying(row.reason); }),
              "kBlockerDefinitions must have one row per BlockerReason, in enum order");

}  // namespace

std::string_view Blocker::rule() const {
  return kBlockerDefinitions.at(std::to_underlying(reason)).rule;
}

Blocker MakeBlocker(BlockerReason reason, const DatasetStatus& status,
                    std::vector<std::string> nodes, const BlockerArguments& arguments) {
  const BlockerDefinition& definition = kBlockerDefinitions.at(std::to_underlying(reason));
  const auto format_text = [&, node_list = FormatTruncatedList(nodes),
                            first_node = nodes.empty() ? "SERVICE/NODE" : nodes.front(),
                            verb = nodes.size() == 1 ? "is" : "are"](std::string_view text) {
    return fmt::format(fmt::runtime(text), arguments[0], arguments[1], arguments[2],
                       fmt::arg("dataset", status.name), fmt::arg("target", status.target),
                       fmt::arg("step", status.step), fmt::arg("nodes", node_list),
                       fmt::arg("node", first_node), fmt::arg("is", verb));
  };
  return {reason,
          definition.severity,
          std::move(nodes),
          format_text(definition.message),
          format_text(definition.suggested_action),
          definition.forced_condition};
}

std::string FormatAgentFlags(std::string service) {
  const size_t at = service.find('@');
  return "--service " + (at == std::string::npos ? service : service.replace(at, 1, " --shard "));
}

std::string DescribeWindows(const std::vector<std::string>& windows, WallTime wall_time) {
  const WindowState state = GetWindowState(windows, wall_time);
  std::string text = FormatTruncatedList(windows);
  if (state.next_change) text += "; the next opens at " + FormatTime(*state.next_change);
  return state.parse_error.empty() ? text : text + "; " + state.parse_error;
}

std::string DescribeFloorConflict(const std::string& service, const GrantResult& result,
                                  double floor) {
  return result.block_reason == BlockReason::kCapacity
             ? fmt::format("another slot in {} would leave {} of capacity; the floor is {}",
                           service, FormatPercent(result.capacity_after), FormatPercent(floor))
             : fmt::format("after another slot in {}, the rest could not keep the floor of {}",
                           service, FormatPercent(floor));
}

std::string SuggestRollback(const Dataset& dataset) {
  if (dataset.rollouts.pinned) {
    return fmt::format("roll out another version, after `lockstep resume {} --unpin`",
                       dataset.spec->dataset);
  }
  if (!CanRollBack(dataset.rollouts)) return "roll out another version";
  return fmt::format("go back to {} with `lockstep rollback {}`",
                     dataset.rollouts.GetFallbackVersion(), dataset.spec->dataset);
}

std::string SuggestFloorAction(const Dataset& dataset, const DatasetStatus& status,
                               double reachable_floor) {
  const bool is_rollback = dataset.rollouts.is_rolling_back();
  const std::string lower_floor = fmt::format(
      ", or lower the floor with `lockstep {} {} {} {} --min-capacity {}`",
      is_rollback ? "rollback" : "rollout", status.name, is_rollback ? "--to" : "--version",
      status.target, FormatPercent(reachable_floor));
  if (const auto drained = status.FindNodes(MakeStatePredicate(NodeState::kDrained));
      !drained.empty())
    return fmt::format("run `lockstep node resume {}`{}", drained.front(), lower_floor);
  const auto absent = status.FindNodes(MakeStatePredicate(NodeState::kAbsent, NodeState::kLost));
  if (absent.empty()) {
    const auto closed = status.FindNodes([](const NodeStatus& node) {
      return node.state == NodeState::kClosed && !node.activity.empty();
    });
    return (closed.empty() ? "" : "repair " + FormatTruncatedList(closed) + ", ") + "add nodes" +
           lower_floor;
  }
  std::string action = SuggestActionForAbsentNodes(dataset, absent) + lower_floor;
  if (!CanRollBack(dataset.rollouts)) return action;
  return fmt::format("{}; if {} is what took them down, run `lockstep rollback {}`", action,
                     status.target, status.name);
}

}  // namespace lockstep
