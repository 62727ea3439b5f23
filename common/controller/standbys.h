// Decides how long blue-green nodes keep a version that they hold beside another. Pure.
//
// A version is retired in the whole dataset at once, so no node has to be withdrawn. It first loses
// its traffic, which makes each agent demote it to the standby. Each service then closes it once
// none of its callers has a request on it, and unloads it.
#pragma once

#include <set>
#include <string>

#include "common/controller/condition_timers.h"
#include "common/controller/slots.h"

namespace lockstep {

struct RetiredVersions {
  // Includes a version that stays loaded for a rollback, but whose last callee has to drain.
  std::set<std::string> to_close;
  std::set<std::string> to_unload;
};

RetiredVersions FindRetiredVersions(const Dataset& dataset, const OverlappingDatasets& overlapping,
                                    const SwapPolicy& policy, ConditionTimers& timers);

// If the rollout cannot continue because the floor keeps `version` from being unloaded, returns the
// floor that would allow that. It happens when a node returns that missed the last rollout.
std::optional<double> FindFloorForUnload(const Dataset& dataset, const std::string& version);

// Sets each node's `unload_version`.
void ScheduleUnloads(Dataset& dataset, const RetiredVersions& retired);

}  // namespace lockstep
