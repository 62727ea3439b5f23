// Runs the scenario of one seed: a fault-free deployment, a period of faults and commands, and a
// recovery period in which the fleet must converge.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/model/spec.h"

namespace lockstep::sim {

struct ScenarioResult {
  std::string violation;  // Empty if every invariant held.
  std::vector<std::string> log;
  std::map<std::string, int> fault_counts;  // By kind.
  int64_t event_count = 0;
};

// Deterministic for given arguments. With kHot, the spec has one service. With kBlueGreen, some
// services and nodes may still swap by draining.
ScenarioResult RunScenario(uint64_t seed, SwapMode mode);

}  // namespace lockstep::sim
