// Validates the values of decoded records. Values from ZooKeeper are used in paths, headers and
// commands, so they are checked like any other input. An invalid value throws an Error.
#pragma once

#include "common/model/node_statistics.h"
#include "common/model/records.h"

namespace lockstep {

void CheckRecord(const Spec& spec);
void CheckRecord(const Release& release);
void CheckRecord(const Rollouts& rollouts);
void CheckRecord(const History& history);
inline void CheckRecord(const Timings& /*timings*/) {}
void CheckRecord(const NodeRecord& node);
inline void CheckRecord(const NodeStatistics& /*statistics*/) {}
void CheckRecord(const SlotQuota& quota);
void CheckRecord(const Presence& presence);
void CheckRecord(const RoutePage& page);
void CheckRecord(const RoutesHeader& header);
void CheckRecord(const TrafficSplit& split);

}  // namespace lockstep
