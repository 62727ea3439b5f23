#include "common/controller/failures.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "common/base/text.h"
#include "common/model/slot_transitions.h"
#include "common/scheduler/planner.h"
#include "common/scheduler/stop_conditions.h"

namespace lockstep {
namespace {

// Data that every node rejects must not flood the history or the notifications.
constexpr int kMaxRecordedFailures = 10;

struct Deadline {
  TimerKind timer_kind;
  const char* message_prefix;  // Followed by `setting` in the failure message.
  const char* setting;
  Duration limit;
  bool marks_dirty = false;  // The service's state is unknown after the timeout.
  bool ignored = false;
  bool retryable = false;
};

struct DeadlineContext {
  std::string target;
  bool present = false;
  bool lock_contended = false;
  const FetchProgress* fetch = nullptr;
};

std::optional<Deadline> FindDeadline(const Dataset& dataset, const NodeRecord& record,
                                     const DeadlineContext& context) {
  const Spec& spec = *dataset.spec;
  const auto make_swap_deadline = [&](TimerKind timer_kind, const char* message_prefix,
                                      bool marks_dirty) {
    const Duration grace = record.recent_abort ? GetAbortGrace(spec) : Duration::zero();
    return Deadline{timer_kind,  message_prefix,         "swap_timeout", spec.swap_timeout + grace,
                    marks_dirty, record.down_before_swap};
  };
  if (record.has_started_slot()) {
    // A swap keeps its timer when its agent connects or disconnects.
    return make_swap_deadline(TimerKind::kSwap,
                              context.present
                                  ? "the swap did not finish within"
                                  : "its agent left in mid-swap and did not return within",
                              true);
  }
  if (!context.present || record.failure) return std::nullopt;
  if (record.slot) {
    if (context.lock_contended || record.slot_state() != SlotState::kReady) return std::nullopt;
    return make_swap_deadline(TimerKind::kSwapStart, "its agent did not begin the swap within",
                              false);
  }
  if (dataset.rollouts.active && record.is_opening())
    return make_swap_deadline(TimerKind::kOpening, "it did not open within", true);
  if (dataset.rollouts.active && record.is_closing())
    return make_swap_deadline(TimerKind::kClosing, "it did not close within", true);
  if (record.drained || record.leaving) return std::nullopt;
  if (!record.HasLoaded(context.target) && record.staged != context.target) {
    // A node with a full disk queues again for each retry, which must not restart its timer.
    if (context.fetch && context.fetch->stage == FetchStage::kQueued &&
        context.fetch->last_error.empty())
      return std::nullopt;
    return Deadline{.timer_kind = TimerKind::kFetch,
                    .message_prefix = "it did not fetch and verify the data within",
                    .setting = "fetch_timeout",
                    .limit = spec.fetch_timeout,
                    .retryable = true};
  }
  if (dataset.current_step() && record.unavailable && record.HasLoaded(dataset.rollouts.target())) {
    return Deadline{TimerKind::kCanaryUnavailable,
                    "as a canary, it was out of service for longer than",
                    "absent_grace",
                    spec.absent_grace,
                    false,
                    record.down_before_swap};
  }
  if (IsDownOnTarget(dataset, record)) {
    return Deadline{TimerKind::kDownAfterSwap,
                    "its service went down after the swap, for longer than", "absent_grace",
                    spec.absent_grace};
  }
  return std::nullopt;
}

bool IsServiceIdle(const ServiceCounts& counts) {
  // An unhealthy node that still has no slot may be waiting for a failed caller to be closed.
  return !counts.is_in_progress() && counts.budget.other_holder_count == 0 &&
         counts.absent_count == counts.CountUnhealthyCandidates();
}

// Closes one failed node that serves an old version, if the planner's rules allow it.
bool CloseOneFailedNode(Dataset& dataset, const FleetCounts& fleet_counts) {
  for (int index = 0; index < std::ssize(fleet_counts.services); ++index) {
    const ServiceCounts& counts = fleet_counts.services[index];
    if (counts.by_version[kTargetIndex].serving_count == 0) continue;
    ServiceState& service = dataset.services.at(counts.service);
    for (auto& [node, record] : service.nodes) {
      if (!record.failure || !record.is_in_service() || !service.present.contains(node)) continue;
      const int version = fleet_counts.GetCandidateKind(record).version;
      if (version == kTargetIndex || !CanCloseNode(fleet_counts, index, version)) continue;
      record.allowed_version.clear();
      return true;
    }
  }
  return false;
}

// Closes the failed nodes that keep a callee from its swap, if they or that callee are unhealthy.
// They can answer no request, so this costs no capacity. Returns true if it closed any.
bool CloseUnusableFailedCallers(Dataset& dataset, const FleetCounts& fleet_counts) {
  bool closed_any = false;
  for (int index = 0; index < std::ssize(fleet_counts.services); ++index) {
    const GrantResult result = EvaluateGrant(fleet_counts, index);
    if (result.block_reason != BlockReason::kPairing) continue;
    const bool is_callee_down =
        result.kind.is_unhealthy &&
        fleet_counts.services[index].by_version[result.kind.version].serving_count == 0;
    ServiceState& callers =
        dataset.services.at(fleet_counts.services[result.other_service_index].service);
    for (auto& [node, record] : callers.nodes) {
      if (record.failure && record.is_serving() && callers.present.contains(node) &&
          record.version == fleet_counts.versions[result.kind.version] &&
          (is_callee_down || record.is_unhealthy())) {
        record.allowed_version.clear();
        closed_any = true;
      }
    }
  }
  return closed_any;
}

}  // namespace

void EnforceDeadlines(Dataset& dataset, const OverlappingDatasets& overlapping,
                      ConditionTimers& timers) {
  for (auto& [name, service] : dataset.services) {
    const bool contended =
        overlapping.GetSlotUsage(name).contender_count > dataset.GetMaxParallel(name);
    for (auto& [node, record] : service.nodes) {
      const DeadlineContext context{dataset.GetTarget(name, record), service.present.contains(node),
                                    contended, service.FindFetchProgress(node)};
      const auto deadline =
          context.target.empty() ? std::nullopt : FindDeadline(dataset, record, context);
      if (!deadline) continue;
      const TimerKey key{deadline->timer_kind, MakeNodeId(name, node) + " " + context.target};
      if (!timers.HasElapsed(key, deadline->limit)) continue;
      record.failure = {
          .version = context.target,
          .message = fmt::format("{} {} ({})", deadline->message_prefix, deadline->setting,
                                 FormatDuration(deadline->limit)),
          .ignored = deadline->ignored || (!record.slot && (record.drained || record.leaving)),
          .retryable = deadline->retryable};
      if (context.fetch) record.failure->message += "; " + context.fetch->text();
      record.dirty = record.dirty || deadline->marks_dirty;
      if (record.slot) RevokeSlot(record);
    }
  }
}

void RecordFailures(DatasetUpdate& dataset) {
  std::vector<std::pair<std::string, const Failure*>> new_failures;
  int remaining_event_count = kMaxRecordedFailures;
  for (auto& [name, service] : dataset.services) {
    for (auto& [node, record] : service.nodes) {
      if (!record.failure) continue;
      if (record.failure->version != dataset.GetTarget(name, record)) {
        record.failure.reset();
      } else if (std::exchange(record.failure->recorded, true)) {
        --remaining_event_count;
      } else {
        new_failures.emplace_back(MakeNodeId(name, node), &*record.failure);
      }
    }
  }
  for (const auto& [id, failure] : new_failures) {
    if (remaining_event_count-- <= 0) return;
    Event& event = dataset.AddEvent(
        EventKind::kFailure,
        fmt::format("{} failed on {}: {}", id, failure->version, failure->message), {id});
    event.output = failure->output;
    event.version = failure->version;
    if (dataset.rollouts.active) event.rollout = dataset.rollouts.active->id;
  }
}

void CloseFailedNodesOrStall(Dataset& dataset, const FleetCounts& fleet_counts) {
  dataset.rollouts.active.value().stalled =
      std::ranges::all_of(fleet_counts.services, IsServiceIdle) &&
      !FindFailedNodes(dataset).empty() && !CloseUnusableFailedCallers(dataset, fleet_counts) &&
      !CloseOneFailedNode(dataset, fleet_counts);
}

}  // namespace lockstep
