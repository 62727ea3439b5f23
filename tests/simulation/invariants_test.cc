// Seeded property tests of the rollout invariants, over random DAGs, sizes and event orders.
#include "common/scheduler/forecast.h"
#include "common/scheduler/stop_conditions.h"
#include "coordinator/status/status.h"
#include "tests/simulation/property_test_utils.h"
#include "tests/support/input_error.h"

namespace lockstep::test {
namespace {

using namespace std::chrono_literals;

TEST(Invariants, MaxFeasibleFloorIsAcceptedAndMaintained) {
  ForEachSeed(300, [](unsigned seed) {
    SimulatedFleet fleet(seed, 1, seed % 10 == 0 ? 20 : 8);
    fleet.stored.spec->min_capacity = GetMaxCapacityFloor(fleet);
    EXPECT_GE(SimulateRollout(fleet.stored, {.version = "T2"}).lowest_capacity,
              GetMaxCapacityFloor(fleet) - 1e-9);
    fleet.RequestRollout("T2");
    InvariantChecker checker(fleet);
    ASSERT_EQ(checker.Run(), "");
    ExpectSteadyOn(fleet, "T2");
    EXPECT_GE(checker.lowest_capacity(), GetMaxCapacityFloor(fleet) - 1e-9);
  });
}

TEST(Invariants, InfeasibleFloorIsRejectedBeforeAnySwap) {
  ForEachSeed(1000, [](unsigned seed) {
    SimulatedFleet fleet(seed, 1, 30);
    fleet.stored.spec->min_capacity = GetMaxCapacityFloor(fleet) + 0.001;
    EXPECT_THAT(CaptureInputError([&] { fleet.RequestRollout("T2"); }),
                testing::HasSubstr("below the floor"));
  });
}

TEST(Invariants, HoldDuringRollbackFromAnyState) {
  ForEachSeed(300, [](unsigned seed) {
    SimulatedFleet fleet(seed, 1, 7);
    SetRandomCapacityFloor(fleet);
    fleet.RequestRollout("T2");
    InvariantChecker checker(fleet);
    ASSERT_EQ(checker.Run(fleet.RandomInt(0, 30 * static_cast<int>(fleet.nodes.size()))), "");
    fleet.RequestRollout("T1", /*rollback=*/true);
    ASSERT_EQ(checker.Run(), "");
    ExpectSteadyOn(fleet, "T1");
    EXPECT_GE(checker.lowest_capacity(), fleet.stored.GetCapacityFloor() - 1e-9);
  });
}

TEST(Invariants, HoldWhileNodesJoin) {
  ForEachSeed(200, [](unsigned seed) {
    SimulatedFleet fleet(seed, 1, 6);
    SetRandomCapacityFloor(fleet);
    fleet.RequestRollout("T2");
    InvariantChecker checker(fleet);
    for (int join_count = 0; join_count < 3; ++join_count) {
      ASSERT_EQ(checker.Run(fleet.RandomInt(0, 200)), "");
      if (fleet.stored.rollouts.waiting) continue;
      fleet.JoinNode(std::string(fleet.PickRandomNode().service));
    }
    ASSERT_EQ(checker.Run(), "");
    ExpectSteadyOn(fleet, "T2");
  });
}

TEST(Invariants, FailureHaltsRolloutAndThirdVersionFinishesOrIsRejected) {
  ForEachSeed(300, [](unsigned seed) {
    SimulatedFleet fleet(seed, 2, 7);
    SetRandomCapacityFloor(fleet);
    fleet.stored.spec->pause_on_failure = true;
    fleet.PickRandomNode().reload_failure_version = "T2";
    fleet.RequestRollout("T2");
    InvariantChecker checker(fleet);
    ASSERT_EQ(checker.Run(), "");
    ASSERT_TRUE(IsHalted(fleet.stored));

    const bool accepted = CaptureInputError([&] { fleet.RequestRollout("T3"); }) == "(accepted)";
    if (!accepted) fleet.RequestRollout("T1", /*rollback=*/true);
    ASSERT_EQ(checker.Run(), "");
    ExpectSteadyOn(fleet, accepted ? "T3" : "T1");
    EXPECT_GE(checker.lowest_capacity(), fleet.stored.GetCapacityFloor() - 1e-9);
  });
}

TEST(Invariants, BlockerNamesDeadNodeAndSuggestedAction) {
  ForEachSeed(300, [](unsigned seed) {
    SimulatedFleet fleet(seed, 2, 6);
    fleet.stored.spec->pause_on_failure = true;
    fleet.stored.spec->forget_after.reset();
    SetRandomCapacityFloor(fleet);
    fleet.RequestRollout("T2");
    InvariantChecker checker(fleet);
    ASSERT_EQ(checker.Run(fleet.RandomInt(0, 20 * static_cast<int>(fleet.nodes.size()))), "");
    SimulatedNode& killed_node = fleet.PickRandomNode();
    fleet.KillNode(killed_node);
    for (int hour = 0; hour < 3; ++hour) {
      ASSERT_EQ(checker.Run(), "");
      fleet.AdvanceTime(1h);
    }
    ASSERT_EQ(checker.Run(), "");
    if (!fleet.stored.rollouts.active) return ExpectSteadyOn(fleet, "T2");

    const std::vector<Blocker> blockers =
        SummarizeDataset({{"index", fleet.stored}}, "index", {}).blockers;
    ASSERT_FALSE(blockers.empty());
    EXPECT_THAT(blockers[0].nodes, testing::Contains(killed_node.id()));
    EXPECT_THAT(blockers[0].suggested_action, testing::HasSubstr(killed_node.id()));
    // A rollout is blocked only if it cannot finish.
    EXPECT_TRUE(IsHalted(fleet.stored) || ExplainInfeasibility(fleet.stored, {.version = "T2"}));
  });
}

}  // namespace
}  // namespace lockstep::test
