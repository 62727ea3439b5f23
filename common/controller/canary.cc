#include "common/controller/canary.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/model/canary_steps.h"
#include "common/scheduler/planner.h"
#include "common/scheduler/stop_conditions.h"

namespace lockstep {
namespace {

bool HasReachedStep(const FleetCounts& fleet_counts, int index, const CanaryStep& step) {
  const ServiceCounts& counts = fleet_counts.services[index];
  if (!counts.has_target()) return true;
  if (counts.by_version[kTargetIndex].serving_count < std::max(1, counts.canary_count))
    return false;
  if (counts.step_quota <= 0 || counts.remaining_count == 0) return true;
  if (step.is_full_rollout() || counts.is_in_progress() || counts.absent_count > 0) return false;
  // The remaining nodes may have to wait for a later step of another service.
  const BlockReason block_reason = EvaluateGrant(fleet_counts, index).block_reason;
  return block_reason == BlockReason::kNoCandidate || block_reason == BlockReason::kPairing ||
         block_reason == BlockReason::kCapacity || block_reason == BlockReason::kDeadEnd;
}

// Uses the monotonic clock, since the wall clock may jump and differs between leaders. The elapsed
// time is stored in increments, and a leader change loses at most one.
void AdvanceHold(CanaryHold& hold, Duration hold_duration, const std::string& rollout_id,
                 ConditionTimers& timers) {
  constexpr Duration kMinIncrement = std::chrono::seconds(2);
  // After an increment, the second iteration starts the timer for the next one.
  while (!hold.expired) {
    const TimerKey key{TimerKind::kCanaryHold,
                       fmt::format("{} {} {}", rollout_id, hold.since.time_since_epoch().count(),
                                   hold.elapsed.count())};
    const Duration increment = std::max(hold_duration / 20, kMinIncrement);
    if (!timers.HasElapsed(key, std::min(increment, hold_duration - hold.elapsed))) return;
    hold.elapsed += timers.GetElapsed(key);
    hold.expired = hold.elapsed >= hold_duration;
  }
}

}  // namespace

void UpdateCheckRequirement(Dataset& dataset, const CheckState& checks) {
  Rollouts& rollouts = dataset.rollouts;
  if (checks.leader_has_check || checks.standby_has_check) {
    rollouts.check_required = rollouts.check_required || !dataset.spec->steps.empty();
  } else if (checks.leader_has_no_check_flag) {
    rollouts.check_required = false;
  }
  if (std::optional<Rollout>& active = rollouts.active)
    active->awaiting_check = active->hold && rollouts.check_required && !checks.leader_has_check;
}

std::optional<CheckSubject> GetCheckSubject(const Rollouts& rollouts) {
  const std::optional<Rollout>& active = rollouts.active;
  if (!active || !active->step || !active->hold || active->check_failure) return std::nullopt;
  return CheckSubject{active->id, *active->step, {active->hold->since, active->hold->expired}};
}

void BeginHold(DatasetUpdate& dataset, const FleetCounts& fleet_counts) {
  Rollout& active = dataset.rollouts.active.value();
  const CanaryStep* step = dataset.current_step();
  if (!step || active.hold) return;
  for (int index = 0; index < std::ssize(fleet_counts.services); ++index) {
    if (!HasReachedStep(fleet_counts, index, *step)) return;
  }
  active.hold = {.since = dataset.author.time};
  const std::string until = step->hold ? "for " + FormatDuration(*step->hold)
                                       : "until `lockstep resume " + dataset.spec->dataset + "`";
  const std::string text =
      fmt::format("{} holds at {} {}", active.version, DescribeStep(dataset), until);
  dataset.AddEvent(active, EventKind::kHold, text, FindCanaries(dataset)).rule = kCanaryStepRule;
}

void ReconcileHold(DatasetUpdate& dataset, const CheckState& checks, ConditionTimers& timers) {
  const std::optional<CheckSubject> subject = GetCheckSubject(dataset.rollouts);
  if (!subject || !dataset.current_step()) return;
  Rollout& active = dataset.rollouts.active.value();
  if (checks.last_report && checks.last_report->failure &&
      checks.last_report->subject.IsSameHold(*subject)) {
    const Failure& failure = active.check_failure.emplace(*checks.last_report->failure);
    const std::string text =
        fmt::format("{} failed at {}: {}", active.version, DescribeStep(dataset), failure.message);
    dataset.AddEvent(active, EventKind::kFailure, text, FindCanaries(dataset)).output =
        failure.output;
    return;
  }

  const FleetCounts fleet_counts = CountNodes(dataset);
  const auto any_service = [&](auto predicate) {
    return std::ranges::any_of(fleet_counts.services, [&](const ServiceCounts& counts) {
      return counts.has_target() && predicate(counts);
    });
  };
  if (any_service([](const ServiceCounts& counts) { return counts.canary_count == 0; }))
    return active.hold.reset();

  CanaryHold& hold = active.hold.value();
  const std::optional<Duration> hold_duration = dataset.current_step()->hold;
  if (hold_duration) AdvanceHold(hold, *hold_duration, active.id, timers);
  const bool checked =
      checks.leader_has_check
          ? checks.last_report && checks.last_report->subject == subject && subject->hold.expired
          : !dataset.rollouts.check_required;
  if (!hold.expired || !checked || dataset.AwaitsVerdict() || dataset.rollouts.paused ||
      IsHalted(dataset) || any_service([](const ServiceCounts& counts) {
        return counts.by_version[kTargetIndex].serving_count < counts.canary_count;
      })) {
    return;
  }
  AdvanceStep(dataset, "passed");
}

}  // namespace lockstep
