// Subscribes a FleetMirror to the znodes that a status needs, and builds the status from it.
// Call these on the mirror's loop thread.
#pragma once

#include <optional>
#include <string>

#include "common/storage/fleet_mirror.h"
#include "coordinator/status/status.h"

namespace lockstep {

enum class ReadPurpose {
  kDisplay,
  kCommand,   // Reads only the names of lock contenders and route pages, not their values.
  kForecast,  // As kCommand, and also skips the presence znodes, which are half of all reads.
};

// Subscribes to `dataset` or, if it is nullopt, to all current and future datasets. On one mirror,
// all calls must have the same `purpose`, and either all or none must name a dataset.
void SubscribeToStatus(FleetMirror& mirror, const std::optional<std::string>& dataset,
                       ReadPurpose purpose);

// The coordinator or, in queue order, the agent that leads the dataset. Empty if there is none.
std::string GetLeaderName(const FleetMirror& mirror, const std::string& dataset);

// The dataset must have a spec or be corrupt.
DatasetStatus ReadDatasetStatus(const FleetMirror& mirror, const std::string& name,
                                WallTime wall_time);

// With `dataset`, reads only that dataset and its services' locks. Requires ReadPurpose::kDisplay.
FleetStatus ReadFleetStatus(const FleetMirror& mirror, const std::optional<std::string>& dataset,
                            WallTime wall_time);

}  // namespace lockstep
