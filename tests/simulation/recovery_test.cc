// Seeded property tests of recovery from failures, node departures and superseded rollouts.
#include "common/scheduler/forecast.h"
#include "common/scheduler/stop_conditions.h"
#include "coordinator/cli/operator_actions.h"
#include "coordinator/status/status.h"
#include "tests/simulation/property_test_utils.h"
#include "tests/simulation/schedules.h"
#include "tests/support/input_error.h"

namespace lockstep::test {
namespace {

using namespace std::chrono_literals;

void SetRandomSteps(SimulatedFleet& fleet) {
  for (int percent = fleet.RandomInt(1, 120); percent <= 100; percent += fleet.RandomInt(20, 100)) {
    fleet.stored.spec->steps.push_back({{.fraction = percent / 100.0}, 1min});
  }
}

// Runs until no step hold or deadline remains. Returns the first violation, or an empty string.
std::string RunThroughDeadlines(SimulatedFleet& fleet, InvariantChecker& checker) {
  for (int deadline_count = 0; deadline_count < 1000; ++deadline_count) {
    if (std::string violation = checker.Run(); !violation.empty() || !fleet.AdvanceToNextDeadline())
      return violation;
  }
  return "progress: deadlines remain after 1,000 have expired";
}

TEST(Recovery, RollbackFromEveryIntermediateStateFinishesAboveFloor) {
  ForEachSeed(25, [](unsigned seed) {
    SimulatedFleet fleet(seed, 1, 3);
    SetRandomCapacityFloor(fleet);
    fleet.RequestRollout("T2");
    InvariantChecker checker(fleet);
    for (Dataset previous; fleet.stored.rollouts.stable() != "T2";) {
      if (std::exchange(previous, fleet.stored) != fleet.stored) {
        SimulatedFleet rollback_fleet = fleet;
        rollback_fleet.RequestRollout("T1", /*rollback=*/true);
        InvariantChecker rollback_checker(rollback_fleet);
        ASSERT_EQ(rollback_checker.Run(), "");
        ExpectSteadyOn(rollback_fleet, "T1");
        ASSERT_GE(rollback_checker.lowest_capacity(), fleet.stored.GetCapacityFloor() - 1e-9);
      }
      ASSERT_EQ(checker.Run(1), "");
    }
  });
}

TEST(Recovery, BadDataFailsABoundedNodeCountAndRollsBackAutomatically) {
  ForEachSeed(200, [](unsigned seed) {
    SimulatedFleet fleet(seed, 2, 7);
    SetRandomCapacityFloor(fleet);
    SetRandomSteps(fleet);
    const std::string fault_target = fleet.PickRandomNode().service;
    const int max_failures = fleet.stored.spec->max_failures.nodes = fleet.RandomInt(0, 2);
    for (SimulatedNode& node : fleet.nodes)
      node.reload_failure_version = node.service == fault_target ? "T2" : "";
    fleet.RequestRollout("T2");
    InvariantChecker checker(fleet);
    ASSERT_EQ(RunThroughDeadlines(fleet, checker), "");
    ExpectSteadyOn(fleet, "T1");
    EXPECT_THAT(fleet.stored.rollouts.bad_versions, testing::ElementsAre("T2"));
    EXPECT_LE(std::ranges::count(fleet.nodes, true, &SimulatedNode::has_failed_reload),
              max_failures + fleet.stored.GetMaxParallel(fault_target));
    EXPECT_GE(checker.lowest_capacity(), fleet.stored.GetCapacityFloor() - 1e-9);
  });
}

TEST(Recovery, ToleratedFailureExcludesNodeOrRollsBack) {
  ForEachSeed(200, [](unsigned seed) {
    SimulatedFleet fleet(seed, 2, 6);
    SetRandomCapacityFloor(fleet);
    SetRandomSteps(fleet);
    fleet.stored.spec->max_failures.nodes = 1;
    SimulatedNode& fault_target = fleet.PickRandomNode();
    (seed % 2 == 0 ? fault_target.reload_failure_version : fault_target.verify_failure_version) =
        "T2";
    fleet.RequestRollout("T2");
    InvariantChecker checker(fleet);
    ASSERT_EQ(RunThroughDeadlines(fleet, checker), "");
    EXPECT_GE(checker.lowest_capacity(), fleet.stored.GetCapacityFloor() - 1e-9);
    if (fleet.stored.rollouts.stable() == "T1") {
      EXPECT_FALSE(fleet.stored.GetCapacityFloor() < 1 - 2.0 / fleet.GetMinServiceSize());
      return ExpectSteadyOn(fleet, "T1");
    }
    EXPECT_FALSE(fault_target.local.is_open());
    EXPECT_EQ(fleet.stored.rollouts.updated_version, "T1");
    fault_target.reload_failure_version = fault_target.verify_failure_version = "";
    fleet.RunCommand([&](DatasetUpdate& dataset) {
      RetryNode(dataset, {fault_target.service, fault_target.name});
    });
    ASSERT_EQ(checker.Run(), "");
    ExpectSteadyOn(fleet, "T2");
  });
}

TEST(Recovery, RolloutAmongThreeVersionsFinishesIffScheduleExists) {
  ForEachSeed(400, [](unsigned seed) {
    SimulatedFleet fleet(seed, 2, 5, /*max_service_count=*/3);
    SetRandomCapacityFloor(fleet);
    fleet.AssignVersions(seed % 2 == 0 ? std::vector<std::string>{"T1", "T2"}
                                       : std::vector<std::string>{"T1", "T2", "T3"});
    const bool schedule_exists = ScheduleExists(fleet, "T3");
    InvariantChecker checker(fleet);
    fleet.RunCommand([](DatasetUpdate& dataset) { dataset.rollouts.active = Rollout{"T3", "T3"}; });
    EXPECT_EQ(!ExplainInfeasibility(fleet.stored, {.version = "T3"}), schedule_exists)
        << DescribeSimulatedFleet(fleet);
    ASSERT_EQ(checker.Run(), "");
    if (schedule_exists) ExpectSteadyOn(fleet, "T3");
  });
}

TEST(Recovery, NowFlagSupersedesRolloutInAnyStateWithRollbackIfNeeded) {
  ForEachSeed(200, [](unsigned seed) {
    SimulatedFleet fleet(seed, 2, 6);
    SetRandomCapacityFloor(fleet);
    SetRandomSteps(fleet);
    fleet.RequestRollout("T2");
    InvariantChecker checker(fleet);
    ASSERT_EQ(checker.Run(fleet.RandomInt(0, 30 * static_cast<int>(fleet.nodes.size()))), "");
    fleet.RequestRollout({.id = "T3", .version = "T3", .preempt = true});
    ASSERT_EQ(RunThroughDeadlines(fleet, checker), "");
    ExpectSteadyOn(fleet, "T3");
    EXPECT_GE(checker.lowest_capacity(), fleet.stored.GetCapacityFloor() - 1e-9);
  });
}

// Applies one random membership change, crash, command or delay. Rejected commands are ignored.
void InjectRandomEvent(SimulatedFleet& fleet, int iteration) {
  SimulatedNode& node = fleet.PickRandomNode();
  const NodeRef ref{node.service, node.name};
  const std::string version = "V" + std::to_string(iteration);
  const auto peer_count = std::ranges::count_if(fleet.nodes, [&](const SimulatedNode& other) {
    return other.service == node.service && other.alive &&
           other.progress.leave_state == LeaveState::kNotLeaving;
  });
  const std::vector<std::function<void()>> choices{
      [&] { fleet.JoinNode(ref.service); },
      [&] { peer_count > 2 && node.alive ? fleet.StartDeparture(node) : void(); },
      [&] { peer_count > 2 && node.alive ? fleet.KillNode(node) : void(); },
      [&] {
        fleet.RequestRollout({.id = version, .version = version, .preempt = iteration % 2 == 0});
      },
      [&] { fleet.RequestRollout(node.reload_failure_version = version); },
      [&] {
        fleet.RequestRollout(
            {.id = version, .version = fleet.stored.rollouts.stable(), .rollback = true});
      },
      [&] { fleet.RunCommand([](DatasetUpdate& dataset) { PauseRollouts(dataset); }); },
      [&] { fleet.RunCommand([](DatasetUpdate& dataset) { ResumeRollouts(dataset); }); },
      [&] { fleet.RunCommand([&](DatasetUpdate& dataset) { DrainNode(dataset, ref, false); }); },
      [&] { fleet.AdvanceTime(5s); }};
  CaptureInputError(choices.at(fleet.RandomInt(0, static_cast<int>(choices.size()) - 1)));
}

TEST(Recovery, ConvergesAfterRandomEventsUnlessNoScheduleExists) {
  ForEachSeed(300, [](unsigned seed) {
    SimulatedFleet fleet(seed, 3, 5, /*max_service_count=*/3);
    SetRandomCapacityFloor(fleet);
    SetRandomSteps(fleet);
    fleet.stored.spec->max_failures.nodes = fleet.RandomInt(0, 1);
    fleet.RequestRollout("T2");
    InvariantChecker checker(fleet);
    for (int iteration = 0; iteration < 8; ++iteration) {
      ASSERT_EQ(checker.Run(fleet.RandomInt(0, 150)), "") << DescribeSimulatedFleet(fleet);
      InjectRandomEvent(fleet, iteration);
    }
    for (int round = 0; round < 2; ++round) {
      fleet.RunCommand([&](DatasetUpdate& dataset) {
        dataset.rollouts.paused.reset();
        for (SimulatedNode& node : fleet.nodes) {
          node.reload_failure_version.clear();
          ResumeNode(dataset, {node.service, node.name});
          if (node.alive) RetryNode(dataset, {node.service, node.name});
        }
      });
      ASSERT_EQ(RunThroughDeadlines(fleet, checker), "") << DescribeSimulatedFleet(fleet);
    }
    const Rollouts& rollouts = fleet.stored.rollouts;
    if (!rollouts.active) return ExpectSteadyOn(fleet, rollouts.stable());
    const std::vector<Blocker> blockers =
        SummarizeDataset({{"index", fleet.stored}}, "index", {}).blockers;
    ASSERT_FALSE(blockers.empty()) << DescribeSimulatedFleet(fleet);
    EXPECT_NE(blockers[0].suggested_action, "") << DescribeSimulatedFleet(fleet);
    EXPECT_TRUE(IsHalted(fleet.stored) || !ScheduleExists(fleet, rollouts.target()))
        << DescribeSimulatedFleet(fleet);
  });
}

}  // namespace
}  // namespace lockstep::test
