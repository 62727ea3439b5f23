#include "common/controller/lifecycle.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "common/base/text.h"
#include "common/controller/analysis.h"
#include "common/model/canary_steps.h"
#include "common/model/restore_detection.h"
#include "common/scheduler/forecast.h"
#include "common/scheduler/stop_conditions.h"

namespace lockstep {
namespace {

constexpr size_t kMaxRememberedVersions = 50;

void AppendRecentVersion(std::vector<std::string>& versions, const std::string& version) {
  std::erase(versions, version);
  versions.push_back(version);
  if (versions.size() > kMaxRememberedVersions) versions.erase(versions.begin());
}

// If `version` is in `rollouts.good_versions`, removes the versions that follow it.
void DropVersionsAfter(Rollouts& rollouts, const std::string& version) {
  const auto found = std::ranges::find(rollouts.good_versions, version);
  if (found != rollouts.good_versions.end())
    rollouts.good_versions.erase(found + 1, rollouts.good_versions.end());
}

void RecordGoodVersion(Rollouts& rollouts, const Rollout& finished) {
  std::vector<std::string>& good = rollouts.good_versions;
  DropVersionsAfter(rollouts, finished.rollback ? finished.version : finished.fallback_version);
  AppendRecentVersion(good, finished.version);
  std::erase(rollouts.bad_versions, finished.version);
  const auto is_obsolete = [&](const auto& entry) {
    return !std::ranges::contains(good, entry.first) &&
           (!rollouts.waiting || rollouts.waiting->version != entry.first);
  };
  std::erase_if(rollouts.missing_artifacts, is_obsolete);
  std::erase_if(rollouts.duplicates, is_obsolete);
}

void RecordBadVersion(Rollouts& rollouts, const std::string& version) {
  // The fleet has run on the stable version before, and has no other version to return to.
  if (version == rollouts.stable()) return;
  std::erase(rollouts.good_versions, version);
  AppendRecentVersion(rollouts.bad_versions, version);
}

Timings CollectTimings(const Dataset& dataset, const Rollout& rollout) {
  Timings timings;
  std::vector<std::pair<std::string, const PhaseTimes*>> timed_nodes;
  for (const auto& [name, service] : dataset.services) {
    MeanDurations sum;
    int swapped_count = 0;
    for (const auto& [node, record] : service.nodes) {
      const PhaseTimes& phases = record.times.phases;
      if (record.times.rollout != rollout.id || phases.empty()) continue;
      timed_nodes.emplace_back(MakeNodeId(name, node), &phases);
      if (!record.HasLoaded(rollout.version)) continue;
      sum = {sum.staging + GetStagingTime(phases), sum.swap + GetSwapTime(phases)};
      ++swapped_count;
    }
    if (swapped_count > 0)
      timings.services[name] = {sum.staging / swapped_count, sum.swap / swapped_count};
  }
  if (timed_nodes.size() > kMaxTimedNodes) {
    std::ranges::nth_element(timed_nodes, timed_nodes.begin() + kMaxTimedNodes, std::greater(),
                             [](const auto& node) { return GetTotalTime(*node.second); });
    timed_nodes.resize(kMaxTimedNodes);
  }
  for (const auto& [id, phases] : timed_nodes) timings.nodes[id] = *phases;
  return timings;
}

// One event for all nodes, so that a large fleet does not flood the history.
void RecordAbortEvents(DatasetUpdate& dataset, const Rollout& rollout) {
  int cut_request_count = 0;
  std::vector<std::string> cut_nodes;
  std::vector<std::string> capped_nodes;
  for (const auto& [name, service] : dataset.services) {
    for (const auto& [node, record] : service.nodes) {
      if (record.times.rollout != rollout.id) continue;
      cut_request_count += record.times.cut_request_count;
      if (record.times.cut_request_count > 0) cut_nodes.push_back(MakeNodeId(name, node));
      if (record.times.abort_grace_capped) capped_nodes.push_back(MakeNodeId(name, node));
    }
  }
  const auto add_event = [&](const std::string& text, const std::vector<std::string>& nodes) {
    if (!nodes.empty())
      dataset.AddEvent(rollout, EventKind::kNode, text + " on " + FormatTruncatedList(nodes),
                       nodes);
  };
  add_event(fmt::format("closed {} at drain_timeout", FormatCount(cut_request_count, "stream")),
            cut_nodes);
  add_event("the rollback capped abort_grace at " + FormatDuration(kMaxRollbackAbortGrace),
            capped_nodes);
}

// Records the active rollout's version as good or bad, and adds its result and node timings to the
// history. If the rollout had stopped, the cause of that failure replaces `reason`.
void EndActiveRollout(DatasetUpdate& dataset, Outcome outcome, std::string reason) {
  Rollouts& rollouts = dataset.rollouts;
  const Rollout rollout = rollouts.active.value();
  const std::vector<std::string> failed = FindFailedNodes(dataset);
  Failure cause{.message = std::move(reason)};
  if (outcome == Outcome::kFinished) {
    RecordGoodVersion(rollouts, rollout);
    ++rollouts.epoch;
  } else if (const auto failure = FindStopCause(dataset)) {
    cause = *failure;
    // A rollback that fails does not show that a version which once finished is bad.
    if (!rollout.rollback || !std::ranges::contains(rollouts.good_versions, rollout.version))
      RecordBadVersion(rollouts, rollout.version);
  }

  RecordAbortEvents(dataset, rollout);
  dataset.timings[rollout.id] = CollectTimings(dataset, rollout);
  const RolloutResult& rollout_result =
      rollouts.EndRollout(rollouts.active, outcome, cause.message, cause.output);
  Event& event = dataset.AddEvent(rollout, EventKind::kFinish, rollout_result.text(), failed);
  if (rollout.analysis && outcome == Outcome::kFinished)
    event.text += "; " + rollout.analysis->Describe(rollout.version);
  event.output = cause.output;
  event.result = {outcome, std::max(dataset.author.time - rollout.started, Duration()),
                  dataset.split.lowest_capacity};
}

enum class ExcludedNodes { kIgnore, kAwait };

bool HasServiceConverged(const ServiceState& service, const std::string& version,
                         ExcludedNodes excluded_nodes) {
  bool any_serving = false;
  for (const auto& [node, record] : service.nodes) {
    if (record.slot) return false;
    if (record.lost) continue;
    if (!service.present.contains(node)) return false;
    if (record.is_serving() && record.version == version) {
      any_serving = true;
    } else if (excluded_nodes == ExcludedNodes::kAwait || !record.IsExcluded() ||
               record.is_closing()) {
      return false;
    }
  }
  return any_serving;
}

bool HasDatasetConverged(const Dataset& dataset, ExcludedNodes excluded_nodes) {
  return std::ranges::all_of(dataset.services, [&](const auto& service) {
    const std::string target = dataset.GetTarget(service.first);
    return target.empty() || HasServiceConverged(service.second, target, excluded_nodes);
  });
}

void ActivateRollout(DatasetUpdate& dataset, Rollout rollout) {
  rollout.started = dataset.author.time;
  dataset.split.lowest_capacity = 1;
  rollout.previous_epoch = dataset.rollouts.epoch;
  rollout.epoch = dataset.rollouts.epoch = std::max(dataset.rollouts.epoch + 1, rollout.epoch);
  rollout.step = GetFirstStep(dataset, rollout);
  if (dataset.rollouts.fleet_id.empty()) dataset.rollouts.fleet_id = rollout.id;
  for (auto& [name, service] : dataset.services) {
    for (auto& [node, record] : service.nodes) {
      if (rollout.rollback && record.dirty)
        rollout.already_dirty_nodes.insert(MakeNodeId(name, node));
      record.failure.reset();
    }
  }
  const char* const verb = rollout.rollback ? "rolling back to " : "rolling out ";
  dataset.AddEvent(rollout, EventKind::kStart, verb + rollout.version).attribution.actor =
      rollout.requested.actor;
  dataset.rollouts.active = std::move(rollout);
  if (CanAnalyze(dataset)) dataset.rollouts.active->analysis.emplace();
}

// Never rejected: even if the floor blocks the rollback, it still repairs broken nodes.
void StartAutomaticRollback(DatasetUpdate& dataset, Outcome outcome, std::string reason) {
  const Rollout& active = dataset.rollouts.active.value();
  Rollout rollback{.id = MakeRollbackId(active.id),
                   .version = active.rollback ? dataset.rollouts.stable()
                                              : dataset.rollouts.GetFallbackVersion(),
                   .rollback = true,
                   .requested = dataset.author};
  rollback.CopyLimitsFrom(active);
  EndActiveRollout(dataset, outcome, std::move(reason));
  ActivateRollout(dataset, std::move(rollback));
}

// Makes the stable version the target again. Removes the pin if the rollback has changed nothing.
void CancelRollback(DatasetUpdate& dataset) {
  Rollouts& rollouts = dataset.rollouts;
  const auto has_left_stable = [&](const NodeRecord& record, bool present) {
    return present && !record.drained && !record.version.empty() &&
           !record.HasLoaded(rollouts.stable());
  };
  if (!dataset.FindNodes(has_left_stable).empty())
    return StartAutomaticRollback(dataset, Outcome::kFailed, {});
  const Rollout& active = rollouts.active.value();
  if (!active.preempted_active && rollouts.pinned == active.requested) rollouts.pinned.reset();
  EndActiveRollout(dataset, Outcome::kFailed, {});
}

// True if one node has loaded `version`, and every other node that is to serve it has it on disk.
bool IsVersionOnAllNodes(const ServiceState& service, const std::string& version) {
  bool is_loaded = false;
  for (const auto& [node, record] : service.nodes) {
    if (!service.present.contains(node) || record.drained || record.leaving) continue;
    if (!record.HasLoaded(version) && record.staged != version) return false;
    is_loaded = is_loaded || record.HasLoaded(version);
  }
  return is_loaded;
}

// A rollout that preempts a rollback must not fall back to the version being rolled back, unless
// the rollback stopped before any node could serve its own version.
std::string GetInheritedFallback(const Dataset& dataset) {
  const std::string version = dataset.rollouts.GetFallbackVersion();
  if (version == dataset.rollouts.stable()) return "";
  const auto serves_version = [&](const NodeRecord& record, bool /*present*/) {
    return record.is_serving() && record.version == version;
  };
  const bool has_failed = dataset.rollouts.active.value().rollback && FindStopCause(dataset) &&
                          dataset.FindNodes(serves_version).empty();
  return has_failed ? "" : version;
}

void RejectWaitingRollout(DatasetUpdate& dataset, const std::string& reason) {
  Rollouts& rollouts = dataset.rollouts;
  const Rollout rejected = rollouts.waiting.value();
  const RolloutResult& result = rollouts.EndRollout(rollouts.waiting, Outcome::kRefused, reason);
  dataset.AddEvent(rejected, EventKind::kFailure, result.text());
}

}  // namespace

void AdoptVersion(Dataset& dataset) {
  if (!dataset.rollouts.target().empty()) return;
  std::set<std::string> versions;
  for (const auto& [name, service] : dataset.services) {
    bool any_adopted = false;
    for (const auto& [node, record] : service.nodes) {
      // A node without data will load the adopted version, like any node that joins later.
      if (record.version.empty()) continue;
      if (!record.adopted) return;
      versions.insert(record.version);
      any_adopted = true;
    }
    if (!any_adopted) return;
  }
  if (versions.size() != 1) return;
  dataset.rollouts.good_versions = {dataset.rollouts.updated_version = *versions.begin()};
}

bool FinishRollout(DatasetUpdate& dataset) {
  const Rollouts& rollouts = dataset.rollouts;
  // A rollback requested before the finish must still return to the version before this one.
  if (rollouts.waiting && rollouts.waiting->rollback) return false;
  if (!rollouts.active || dataset.current_step() ||
      !HasDatasetConverged(dataset, ExcludedNodes::kIgnore) || IsHalted(dataset)) {
    return false;
  }
  if (!FindNodesDownOnTarget(dataset).empty()) return false;
  const std::vector<std::string> excluded_nodes = dataset.FindNodes(
      [](const NodeRecord& record, bool present) { return present && record.IsExcluded(); });
  EndActiveRollout(dataset, Outcome::kFinished,
                   excluded_nodes.empty()
                       ? ""
                       : "left out as failed or drained: " + FormatTruncatedList(excluded_nodes));
  return true;
}

void AdvanceUpdatedVersion(Dataset& dataset) {
  Rollouts& rollouts = dataset.rollouts;
  if (rollouts.active || rollouts.updated_version == rollouts.stable()) return;
  if (HasDatasetConverged(dataset, ExcludedNodes::kAwait))
    rollouts.updated_version = rollouts.stable();
}

void RollBackFailedRollout(DatasetUpdate& dataset) {
  const std::optional<Rollout>& waiting = dataset.rollouts.waiting;
  if (waiting && waiting->rollback) return;
  if (ShouldRollBack(dataset)) return StartAutomaticRollback(dataset, Outcome::kRolledBack, {});
  if (IsRollbackUnfetchable(dataset)) CancelRollback(dataset);
}

void MarkRollbackVersionStable(Dataset& dataset) {
  const std::optional<Rollout>& active = dataset.rollouts.active;
  if (!active || !active->rollback || active->version == dataset.rollouts.stable()) return;
  const bool is_delivered = std::ranges::all_of(dataset.services, [&](const auto& service) {
    return dataset.GetTarget(service.first).empty() ||
           IsVersionOnAllNodes(service.second, active->version);
  });
  if (is_delivered) DropVersionsAfter(dataset.rollouts, active->version);
}

bool StartRolloutAfterRestore(DatasetUpdate& dataset) {
  Rollouts& rollouts = dataset.rollouts;
  if (!rollouts.waiting) return false;
  const std::string reason = "ZooKeeper was restored to a time before the nodes' last swaps";
  if (rollouts.waiting->epoch < GetMaxNodeEpoch(dataset)) {
    RejectWaitingRollout(dataset, reason);
    return false;
  }
  if (rollouts.active) EndActiveRollout(dataset, Outcome::kReplaced, reason);
  ActivateRollout(dataset, *std::exchange(rollouts.waiting, std::nullopt));
  return true;
}

void StartRollout(DatasetUpdate& dataset, const OverlappingDatasets& overlapping) {
  Rollouts& rollouts = dataset.rollouts;
  if (!rollouts.waiting ||
      GetWaitingRolloutPauseReason(dataset, dataset.author.time) != PauseReason::kNone)
    return;
  Rollout next = *rollouts.waiting;
  const bool stopped = FindStopCause(dataset).has_value();
  if (std::ranges::contains(rollouts.bad_versions, next.inherited_version) ||
      (stopped && next.inherited_version == rollouts.target() &&
       next.inherited_version != rollouts.stable())) {
    return RejectWaitingRollout(dataset,
                                "it has the data of " + next.inherited_version + ", which failed");
  }
  if (rollouts.active ? !stopped && !next.rollback && !next.preempt
                      : !overlapping.active_dataset.empty()) {
    return;
  }

  const std::string reason = next.title() + " took over";
  Outcome outcome = stopped ? Outcome::kFailed : Outcome::kReplaced;
  if (next.rollback && rollouts.active && !rollouts.active->rollback)
    outcome = Outcome::kRolledBack;
  const auto infeasibility = ExplainInfeasibility(dataset, next);
  // A canary must be compared with the stable version, not with another rollout's version.
  const bool would_add_third_version =
      rollouts.active && rollouts.active->version != next.version && GetFirstStep(dataset, next);
  if ((infeasibility || would_add_third_version) && IsFeasibleAfterRollback(dataset, next)) {
    if (CanRollBack(rollouts)) StartAutomaticRollback(dataset, outcome, reason);
    return;
  }
  if (infeasibility) return RejectWaitingRollout(dataset, *infeasibility);
  next.preempted_active = rollouts.active.has_value();
  if (!next.rollback) next.fallback_version = GetInheritedFallback(dataset);
  if (rollouts.active) EndActiveRollout(dataset, outcome, reason);
  rollouts.waiting.reset();
  ActivateRollout(dataset, next);
}

}  // namespace lockstep
