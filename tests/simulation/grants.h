// Checks the slots granted by one leader write against max_parallel, the floor, even progress,
// zones, pauses and steps. Shares no arithmetic with the planner.
#pragma once

#include <string>

#include "common/model/dataset.h"

namespace lockstep::test {

// `before` is the state that the leader read. Returns the violated invariants, or an empty string.
std::string CheckGrants(const Dataset& before, const Dataset& after);

}  // namespace lockstep::test
