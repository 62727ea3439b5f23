#include "coordinator/cli/operator_actions.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/model/canary_steps.h"
#include "common/scheduler/fleet_counts.h"
#include "common/scheduler/stop_conditions.h"

namespace lockstep {
namespace {

// This many node records always fit in one transaction.
constexpr size_t kMaxNodesRetried = 500;

NodeRecord* FindNodeRecord(Dataset& dataset, const NodeRef& ref) {
  auto& nodes = dataset.services[ref.service].nodes;
  const auto found = nodes.find(ref.node);
  return found == nodes.end() ? nullptr : &found->second;
}

void RecordNodeEvent(DatasetUpdate& dataset, const NodeRef& ref, const char* verb) {
  dataset.AddEvent(EventKind::kNode, fmt::format("{} {}", verb, ref.id()), {ref.id()});
}

void RetryStoppedRollout(DatasetUpdate& dataset) {
  Rollout& active = dataset.rollouts.active.value();
  if (active.HasFailedAnalysis()) {
    active.check_failure.reset();
    dataset.AddEvent(active, EventKind::kResume, "went on despite the analysis");
    return;
  }
  if (std::exchange(active.check_failure, std::nullopt)) {
    active.hold.reset();
    dataset.AddEvent(active, EventKind::kResume, "started the hold and its checks again");
    return;
  }
  if (!FindServiceLosingNodes(dataset).empty()) {
    active.nodes_lost_after_swap.clear();
    dataset.AddEvent(active, EventKind::kResume, "went on despite the nodes that were lost");
    return;
  }
  std::vector<std::string> failed = FindFailedNodes(dataset);
  failed.resize(std::min(failed.size(), kMaxNodesRetried));
  for (const std::string& id : failed) {
    const std::vector<std::string> names = Split(id, '/');
    FindNodeRecord(dataset, {names[0], names[1]})->failure.reset();
  }
  dataset.AddEvent(active, EventKind::kResume, "retried " + FormatTruncatedList(failed), failed);
}

void EndManualHold(DatasetUpdate& dataset) {
  Rollout& active = dataset.rollouts.active.value();
  std::optional<CanaryHold>& hold = active.hold;
  const std::optional<Duration> hold_duration = dataset.current_step()->hold;
  if (!hold || hold_duration) {
    ThrowInvalidInput(
        "{0} is not paused: {1} {2}. `lockstep resume {0} --skip-step` goes on regardless",
        dataset.spec->dataset, DescribeStep(dataset),
        hold ? "holds until " + FormatTime(hold->since + *hold_duration)
             : "has not been reached yet");
  }
  hold->expired = true;
  dataset.AddEvent(active, EventKind::kResume, "ended the hold at " + DescribeStep(dataset));
}

// Counts absent nodes as down, and drained nodes too, even if they have not closed yet.
double ComputeCapacityAfterDrains(Dataset dataset) {
  for (auto& service : dataset.services) {
    for (auto& node : service.second.nodes) {
      if (node.second.drained) node.second.allowed_version.clear();
    }
  }
  return CountNodes(dataset).ComputeCapacity();
}

}  // namespace

void PauseRollouts(DatasetUpdate& dataset) {
  if (dataset.rollouts.paused) return;
  dataset.rollouts.paused = dataset.author;
  dataset.AddEvent(EventKind::kPause, "paused");
}

void ResumeRollouts(DatasetUpdate& dataset) {
  Rollouts& rollouts = dataset.rollouts;
  if (std::exchange(rollouts.paused, std::nullopt)) {
    const char* const suffix = ShouldRollBack(dataset) ? "; the failed rollout is rolled back" : "";
    dataset.AddEvent(EventKind::kResume, fmt::format("ended the pause{}", suffix));
  } else if (ShouldRollBack(dataset)) {
    ThrowInvalidInput("{} has failed, and is about to be rolled back", rollouts.target());
  } else if (FindStopCause(dataset)) {
    RetryStoppedRollout(dataset);
  } else if (IsHeldByAnalysis(dataset)) {
    Rollout& active = rollouts.active.value();
    active.analysis = {Verdict::kInconclusive, "`resume` ended the wait for requests",
                       /*is_accepted=*/true};
    dataset.AddEvent(active, EventKind::kResume, "went on without a verdict of the analysis");
  } else if (dataset.current_step()) {
    const Rollout& active = rollouts.active.value();
    if (active.hold && active.hold->expired) return;
    EndManualHold(dataset);
  } else {
    UnpinDataset(dataset);
  }
}

void UnpinDataset(DatasetUpdate& dataset) {
  if (!std::exchange(dataset.rollouts.pinned, std::nullopt)) return;
  dataset.AddEvent(EventKind::kResume, "unpinned " + dataset.rollouts.target());
}

void SkipStep(DatasetUpdate& dataset) {
  if (!dataset.current_step())
    ThrowInvalidInput("{} is not at a canary step", dataset.spec->dataset);
  AdvanceStep(dataset, "skipped");
}

void DrainNode(DatasetUpdate& dataset, const NodeRef& ref, bool force) {
  NodeRecord* const record = FindNodeRecord(dataset, ref);
  if (!record || record->drained) return;
  const double before = ComputeCapacityAfterDrains(dataset);
  record->drained = dataset.author;
  const double after = ComputeCapacityAfterDrains(dataset);
  const double floor = dataset.spec->min_capacity;
  if (!force && after < before - kCapacityEpsilon &&
      (after < floor - kCapacityEpsilon || after == 0)) {
    ThrowInvalidInput(
        "draining {} would leave {} with {} of capacity, and its floor is {}. Wait for other nodes "
        "to return (see `lockstep status {}`), add a node, or accept that with --force",
        ref.id(), dataset.spec->dataset, FormatPercent(after), FormatPercent(floor),
        dataset.spec->dataset);
  }
  RecordNodeEvent(dataset, ref, "drained");
}

void ResumeNode(DatasetUpdate& dataset, const NodeRef& ref) {
  NodeRecord* const record = FindNodeRecord(dataset, ref);
  if (!record || !record->drained) return;
  record->drained.reset();
  if (record->failure && record->failure->ignored) record->failure.reset();
  RecordNodeEvent(dataset, ref, "resumed");
}

void RetryNode(DatasetUpdate& dataset, const NodeRef& ref) {
  NodeRecord* const record = FindNodeRecord(dataset, ref);
  if (!record) return;
  const auto& present = dataset.service(ref.service).present;
  const bool can_verify = !present.contains(ref.node) || present.at(ref.node).capabilities.Contains(
                                                             Capability::kVerifyDataOnRetry);
  if (!can_verify && !record->failure) return;
  // A failed node whose version is not the target needs no verify_request: staging the target again
  // verifies the data.
  const std::string version =
      record->failure ? dataset.GetTarget(ref.service, *record) : record->version;
  if (can_verify && !version.empty() && record->version == version && record->HasLoaded(version))
    record->verify_request = dataset.author.time.time_since_epoch().count();
  if (record->verify_request == 0 && !record->failure) return;
  record->failure.reset();
  RecordNodeEvent(dataset, ref, "retried");
}

}  // namespace lockstep
