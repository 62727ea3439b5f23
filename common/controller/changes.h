// Converts the difference between a stored and a desired dataset into ZooKeeper operations and log
// lines. Performs no I/O: the caller commits the operations.
#pragma once

#include <string>
#include <vector>

#include "common/runtime/log.h"
#include "common/storage/fleet_mirror.h"

namespace lockstep {

struct LogLine {
  log::Subject subject;
  std::string text;
};

struct Changes {
  std::vector<zk::Op> ops;
  std::vector<LogLine> lines;
};

// Whether the mirror's copy of /updating is up to date.
enum class SlotMirrorState { kCurrent, kStale };

// Returns one transaction, which also repairs plain-text znodes that were edited manually. If it
// would be too large, it stops at a safe point and the next pass writes the rest.
Changes ComputeChanges(const FleetMirror& mirror, SlotMirrorState slot_mirror,
                       const std::string& name, const DatasetUpdate& desired);

}  // namespace lockstep
