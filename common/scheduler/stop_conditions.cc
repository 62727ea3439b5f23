#include "common/scheduler/stop_conditions.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/base/text.h"
#include "common/model/time_windows.h"

namespace lockstep {
namespace {

struct FailureCounts {
  std::vector<std::string> failed_nodes;
  const Failure* first_failure = nullptr;
  int counted_failure_count = 0;
  int max_failures = 0;
};

// If the service is down on every node, the data may be the cause of a failure, and continuing
// would close the nodes that callers still try as a fallback.
bool IsWholeServiceDown(const ServiceState& service) {
  return std::ranges::all_of(service.nodes, [](const auto& entry) {
    const NodeRecord& node = entry.second;
    return node.service_down || node.down_before_swap || node.lost || node.drained;
  });
}

FailureCounts CountFailures(const Dataset& dataset) {
  FailureCounts failures;
  const std::optional<Rollout>& active = dataset.rollouts.active;
  if (!active) return failures;
  int node_count = 0;
  for (const auto& [name, unused] : dataset.spec->services) {
    node_count += dataset.service(name).size();
    std::optional<bool> is_service_down;
    for (const auto& [node, record] : dataset.service(name).nodes) {
      const std::optional<Failure>& failure = record.failure;
      if (!failure || failure->version != active->version) continue;
      if (record.down_before_swap && !is_service_down)
        is_service_down = IsWholeServiceDown(dataset.service(name));
      const bool counts_even_if_ignored =
          record.down_before_swap && !record.drained && is_service_down.value_or(false);
      if (failure->ignored && !counts_even_if_ignored) continue;
      if (active->rollback && record.drained) continue;
      const std::string& id = failures.failed_nodes.emplace_back(MakeNodeId(name, node));
      if (!failures.first_failure) failures.first_failure = &*failure;
      if (!active->rollback || (record.dirty && !active->already_dirty_nodes.contains(id)))
        ++failures.counted_failure_count;
    }
  }
  failures.max_failures = dataset.spec->max_failures.Resolve(node_count);
  return failures;
}

PauseReason GetPauseReason(const Dataset& dataset, const Rollout& rollout, WallTime now) {
  if (dataset.rollouts.paused) return PauseReason::kPaused;
  if (rollout.hold) return PauseReason::kHolding;
  const bool open = rollout.rollback || GetWindowState(dataset.spec->windows, now).open;
  return open ? PauseReason::kNone : PauseReason::kOutsideWindows;
}

}  // namespace

std::vector<std::string> FindFailedNodes(const Dataset& dataset) {
  return CountFailures(dataset).failed_nodes;
}

std::string FindServiceLosingNodes(const Dataset& dataset) {
  const std::optional<Rollout>& active = dataset.rollouts.active;
  if (!active) return "";
  for (const auto& [name, lost_count] : active->nodes_lost_after_swap) {
    if (lost_count < 2 || lost_count <= CountFailures(dataset).max_failures) continue;
    const ServiceState& service = dataset.service(name);
    int loaded_count = 0;
    for (const auto& [node, record] : service.nodes) {
      if (record.HasLoaded(active->version) && !record.leaving && service.present.contains(node)) {
        loaded_count += service.GetRepresentedNodeCount(node);
      }
    }
    if (lost_count > loaded_count) return name;
  }
  return "";
}

bool IsHalted(const Dataset& dataset) {
  const FailureCounts failures = CountFailures(dataset);
  const std::optional<Rollout>& active = dataset.rollouts.active;
  return failures.counted_failure_count > failures.max_failures ||
         (active && active->check_failure) || !FindServiceLosingNodes(dataset).empty();
}

std::optional<Failure> FindStopCause(const Dataset& dataset) {
  const std::optional<Rollout>& active = dataset.rollouts.active;
  if (!active) return std::nullopt;
  if (active->check_failure) return active->check_failure;
  if (const std::string service = FindServiceLosingNodes(dataset); !service.empty()) {
    return Failure{active->version,
                   fmt::format("{} nodes of {} left or vanished after taking it",
                               active->nodes_lost_after_swap.at(service), service)};
  }
  const FailureCounts failures = CountFailures(dataset);
  const bool too_many = failures.counted_failure_count > failures.max_failures;
  if (!failures.first_failure || !(too_many || active->stalled)) return std::nullopt;

  std::string summary = FormatTruncatedList(failures.failed_nodes) + " failed";
  if (!too_many) {
    summary += ", and the rest cannot finish alone";
  } else if (failures.max_failures > 0) {
    summary += fmt::format(", and max_failures is {}", failures.max_failures);
  }
  return Failure{active->version, summary + ": " + failures.first_failure->message,
                 failures.first_failure->output};
}

bool IsDownOnTarget(const Dataset& dataset, const NodeRecord& node) {
  // CanRollBack() excludes the first rollout, in which a service may be down only because it is not
  // started until it has data.
  return node.service_down && !node.down_before_swap && !node.failure && !node.drained &&
         !node.leaving && CanRollBack(dataset.rollouts) &&
         node.HasLoaded(dataset.rollouts.target());
}

std::vector<std::string> FindNodesDownOnTarget(const Dataset& dataset) {
  return dataset.FindNodes([&](const NodeRecord& record, bool present) {
    return present && IsDownOnTarget(dataset, record);
  });
}

bool IsRollbackUnfetchable(const Dataset& dataset) {
  const std::optional<Rollout>& active = dataset.rollouts.active;
  const std::string stable = dataset.rollouts.stable();
  if (!active || !active->rollback || stable.empty() || stable == active->version) return false;
  const auto serves_target = [&](const NodeRecord& record, bool present) {
    return present && record.MayHaveRequestsOn(active->version);
  };
  return FindStopCause(dataset) && !IsHalted(dataset) && dataset.FindNodes(serves_target).empty();
}

bool CanRollBack(const Rollouts& rollouts) {
  return rollouts.active && !rollouts.active->rollback && !rollouts.stable().empty() &&
         rollouts.GetFallbackVersion() != rollouts.active->version;
}

bool ShouldRollBack(const Dataset& dataset) {
  return !dataset.spec->pause_on_failure && !dataset.rollouts.paused &&
         CanRollBack(dataset.rollouts) && FindStopCause(dataset);
}

PauseReason GetPauseReason(const Dataset& dataset, WallTime now) {
  if (!dataset.rollouts.active) return PauseReason::kNone;
  return IsHalted(dataset) ? PauseReason::kHalted
                           : GetPauseReason(dataset, *dataset.rollouts.active, now);
}

PauseReason GetWaitingRolloutPauseReason(const Dataset& dataset, WallTime now) {
  const std::optional<Rollout>& waiting = dataset.rollouts.waiting;
  return waiting ? GetPauseReason(dataset, *waiting, now) : PauseReason::kNone;
}

}  // namespace lockstep
