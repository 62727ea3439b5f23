// Advances a rollout through its canary steps: each is reached, held, checked and passed. Pure.
#pragma once

#include <optional>
#include <string>

#include "common/controller/condition_timers.h"
#include "common/scheduler/fleet_counts.h"

namespace lockstep {

// Identifies the hold that one run of `serve --check` evaluates.
struct CheckSubject {
  std::string rollout;
  size_t step = 0;
  CanaryHold hold;

  // Ignores whether the hold has expired.
  [[nodiscard]] bool IsSameHold(const CheckSubject& other) const {
    return rollout == other.rollout && step == other.step && hold.since == other.hold.since;
  }
  bool operator==(const CheckSubject&) const = default;
};

// Returns nullopt unless a check is due.
std::optional<CheckSubject> GetCheckSubject(const Rollouts& rollouts);

struct CheckReport {
  CheckSubject subject;  // As it was when the check started.
  std::optional<Failure> failure;
};

struct CheckState {
  bool leader_has_check = false;
  std::optional<CheckReport> last_report;
  bool standby_has_check = false;         // Another coordinator has --check.
  bool leader_has_no_check_flag = false;  // This coordinator has --no-check.
};

// Records that canaries need a check once any coordinator has one, so that no later leader passes
// them without it.
void UpdateCheckRequirement(Dataset& dataset, const CheckState& checks);

// Begins the hold if the step can swap no more nodes and every service has a serving canary.
void BeginHold(DatasetUpdate& dataset, const FleetCounts& fleet_counts);

// Passes the step once its hold has expired, all canaries serve, and a check that started after the
// expiry has passed. Repeats the step if a service has no canary left.
void ReconcileHold(DatasetUpdate& dataset, const CheckState& checks, ConditionTimers& timers);

}  // namespace lockstep
