// The entry point for all of a leader's decisions about one dataset. No I/O and no clock reads.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "common/controller/canary.h"
#include "common/controller/condition_timers.h"
#include "common/controller/traffic_comparison.h"
#include "common/model/dataset.h"

namespace lockstep {

// The state that a leader keeps between passes. Losing it is safe.
struct LeaderMemory {
  TimerStartTimes timer_start_times;
  std::map<std::string, Presence> gateways;  // Present, or absent for less than absent_grace.
};

inline const LeaderMemory kEmptyLeaderMemory;

// Every input of a decision.
struct Snapshot {
  const Dataset& dataset;
  OverlappingDatasets overlapping;
  ClockReading clock;
  const LeaderMemory& memory = kEmptyLeaderMemory;  // From the previous decision.
  CheckState checks;
  Assessment assessment;  // Of the live traffic of the rollout that is active in `dataset`.
};

struct Decision {
  // The caller stores the difference from the snapshot only if the affected records are unchanged,
  // and otherwise decides again. Nodes that `omitted_counts` stands for do not change.
  DatasetUpdate desired;
  LeaderMemory memory;
  std::optional<Instant> next_deadline;  // When the same records would lead to another decision.
};

[[nodiscard]] Decision Reconcile(const Snapshot& snapshot);

}  // namespace lockstep
