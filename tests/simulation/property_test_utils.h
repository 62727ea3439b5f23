// Helpers for the seeded property tests. LOCKSTEP_SEEDS=N runs N seeds of each test.
#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <cstdlib>
#include <string>

#include "coordinator/status/render.h"
#include "tests/simulation/invariant_checker.h"

namespace lockstep::test {

inline void ForEachSeed(unsigned default_count, void (*check)(unsigned seed)) {
  const char* const seed_count_text = std::getenv("LOCKSTEP_SEEDS");
  const unsigned count = seed_count_text ? std::stoul(seed_count_text) : default_count;
  for (unsigned seed = 1; seed <= count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    check(seed);
  }
}

inline double GetMaxCapacityFloor(const SimulatedFleet& fleet) {
  return 1 - 1.0 / fleet.GetMinServiceSize();
}

// About half of the seeds get the highest feasible floor.
inline void SetRandomCapacityFloor(SimulatedFleet& fleet) {
  fleet.stored.spec->min_capacity =
      GetMaxCapacityFloor(fleet) * std::min(1.0, fleet.RandomInt(0, 20) / 10.0);
}

inline std::string DescribeSimulatedFleet(const SimulatedFleet& fleet) {
  return FormatStatusText(
      {{"simulated"}, {SummarizeDataset({{"index", fleet.stored}}, "index", {})}});
}

inline void ExpectSteadyOn(const SimulatedFleet& fleet, const std::string& version) {
  const bool all_serve = std::ranges::all_of(fleet.nodes, [&](const SimulatedNode& node) {
    return !node.alive ||
           (node.local.gate_phase == GatePhase::kServing && node.local.version == version);
  });
  const Rollouts& rollouts = fleet.stored.rollouts;
  EXPECT_TRUE(all_serve && rollouts.updated_version == version && !rollouts.active)
      << DescribeSimulatedFleet(fleet);
}

}  // namespace lockstep::test
