// Exhaustively searches the orders of swaps, as an oracle that shares no code with the planner.
#pragma once

#include <string>

#include "tests/simulation/simulated_fleet.h"

namespace lockstep::test {

// Returns whether the live nodes can reach `version` one at a time without violating pairing or the
// floor. `fleet` must be small and idle.
bool ScheduleExists(const SimulatedFleet& fleet, const std::string& version);

}  // namespace lockstep::test
