// The leader's decisions about steps, checks and failures.
#include "coordinator/cli/operator_actions.h"
#include "tests/support/input_error.h"
#include "tests/unit/reconcile_fixture.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class Canary : public test::ReconcileTest {
 protected:
  Canary() {
    dataset = {test::MakeTwoServiceDataset(4, 4)};
    dataset.spec->steps = {{{.fraction = 0.25}, 1min}};
  }
  void AdvanceToHold() {
    RequestRollout("T2");
    RunUntilUnchanged();
    ASSERT_THAT(ListNodesServing("T2"), ElementsAre("a/1", "b/1"));
  }
  [[nodiscard]] CheckSubject check_subject() const {
    return GetCheckSubject(dataset.rollouts).value();
  }
};

TEST_F(Canary, AHoldKeepsItsDeadlineAcrossALeaderChange) {
  AdvanceToHold();
  RunPass(40s);
  ChangeLeader();
  RunPass();
  RunPass(20s - 1ms);
  EXPECT_TRUE(dataset.current_step());
  RunPass(1ms);
  RunUntilUnchanged();
  EXPECT_EQ(dataset.rollouts.updated_version, "T2");
}

TEST_F(Canary, AWallClockJumpDoesNotEndAHold) {
  AdvanceToHold();
  wall_time += 24h;
  RunPass();
  ChangeLeader();
  RunPass();
  RunPass(1min - 1ms);
  EXPECT_TRUE(dataset.current_step());
  RunPass(1ms);
  EXPECT_FALSE(dataset.current_step());
}

TEST_F(Canary, AStaleFallbackVersionIsReplacedByTheStableVersion) {
  RequestRollout("T2");
  RunUntilUnchanged();
  GetNode("a", "2") = {{.staged = "T0"}, {.fallback_version = "T0"}};
  RunPass();
  RunPass();
  EXPECT_EQ(GetNode("a", "2").fallback_version, "T1");
  EXPECT_FALSE(GetNode("a", "2").slot);
}

TEST_F(Canary, AHoldEndsEvenIfTheNewLeadersClockIsFarBehind) {
  AdvanceToHold();
  ChangeLeader();
  wall_time -= 24h;
  RunPass();
  RunPass(1min);
  EXPECT_FALSE(dataset.current_step());
}

TEST_F(Canary, OnlyACheckThatBeganAfterTheHoldPassesTheStep) {
  checks.leader_has_check = true;
  AdvanceToHold();
  checks.last_report = CheckReport{check_subject()};
  RunPass(1min);
  RunPass(1min);
  EXPECT_TRUE(dataset.current_step());
  checks.last_report = CheckReport{check_subject()};
  RunPass();
  EXPECT_FALSE(dataset.current_step());
}

TEST_F(Canary, ACheckThatFailsLateStillFailsTheRollout) {
  checks.leader_has_check = true;
  AdvanceToHold();
  const CheckSubject early_subject = check_subject();
  RunPass(1min);
  checks.last_report = CheckReport{early_subject, Failure{"T2", "too many errors"}};
  RunUntilUnchanged();
  EXPECT_THAT(ListNodesServing("T2"), IsEmpty());
  EXPECT_THAT(dataset.rollouts.bad_versions, ElementsAre("T2"));
  EXPECT_THAT(test::CaptureInputError([&] { RequestRollout("T2", true); }), HasSubstr("T2 failed"));
}

TEST_F(Canary, AnAbsentOrUnavailableCanaryFailsTheRollout) {
  for (const bool loses_session : {true, false}) {
    dataset.services["b"].present["1"];
    dataset.rollouts.results.clear();
    AdvanceToHold();
    RunPass(59s);
    loses_session ? void(dataset.services["b"].present.erase("1"))
                  : void(GetNode("b", "1").unavailable = true);
    RunPass();
    RunPass(29s);
    EXPECT_TRUE(dataset.current_step());
    RunPass(1s);
    EXPECT_EQ(dataset.rollouts.FindResult("T2")->outcome, Outcome::kRolledBack);
    RunUntilUnchanged();
  }
}

TEST_F(Canary, AStepIsTakenAgainIfItsOnlyCanaryIsDrained) {
  AdvanceToHold();
  RunPass(59s);
  DrainNode(dataset, {"a", "1"}, false);
  RunUntilUnchanged();
  RunPass(59s);
  EXPECT_THAT(ListNodesServing("T2"), ElementsAre("a/2", "b/1"));
  EXPECT_TRUE(dataset.current_step());
}

TEST_F(Canary, EndingAPauseDoesNotAlsoEndAManualHold) {
  dataset.spec->steps[0].hold.reset();
  AdvanceToHold();
  PauseRollouts(dataset);
  ResumeRollouts(dataset);
  RunUntilUnchanged();
  EXPECT_TRUE(dataset.current_step());
  ResumeRollouts(dataset);
  RunUntilUnchanged();
  EXPECT_EQ(dataset.rollouts.updated_version, "T2");
}

TEST_F(Canary, AStepNodeCountKeepsOneNodeOfASmallServiceOnTheOldVersion) {
  dataset = {test::MakeTwoServiceDataset(2, 8)};
  dataset.spec->steps = {{{.nodes = 3}, 1min}};
  RequestRollout("T2");
  RunUntilUnchanged();
  EXPECT_THAT(ListNodesServing("T2"), ElementsAre("a/1", "b/1", "b/2", "b/3"));
}

TEST_F(Canary, IsRefusedForASingleNodeService) {
  dataset.services["b"] = test::MakeTwoServiceDataset(1, 1).service("b");
  dataset.spec->min_capacity = 0;
  EXPECT_THAT(test::CaptureInputError([&] { RequestRollout("T2"); }),
              HasSubstr("service b has only one node"));
}

TEST_F(Canary, RequestingAVersionAgainRerunsItsFailedCheck) {
  dataset.spec->steps[0].to.fraction = 1;
  dataset.spec->pause_on_failure = true;
  RequestRollout("T2");
  RunUntilUnchanged();
  dataset.rollouts.active.value().check_failure.emplace();
  EXPECT_THAT(test::CaptureInputError([&] { RequestRollout("T2", true); }),
              HasSubstr("is what is being rolled out"));
  RequestRollout("T2");
  RunUntilUnchanged();
  EXPECT_TRUE(dataset.current_step());
}

TEST_F(Canary, AWaitingRolloutThatInheritsFailedDataIsRefused) {
  AdvanceToHold();
  SubmitRollout(dataset, {.id = "T3", .version = "T3", .inherited_version = "T2"},
                {{{"a", {}}, {"b", {}}}});
  dataset.rollouts.active.value().check_failure.emplace();
  RunUntilUnchanged();
  EXPECT_EQ(dataset.rollouts.FindResult("T3")->outcome, Outcome::kRefused);
  EXPECT_EQ(ListNodesServing("T1").size(), 8);
}

class NodesLostAfterSwap : public test::ReconcileTest {
 protected:
  NodesLostAfterSwap() {
    dataset = {test::MakeTwoServiceDataset(8, 8)};
    dataset.spec->absent_grace = {};
    test::StartStagedRollout(dataset, "T2");
    PauseRollouts(dataset);
    for (const char* node : {"1", "2", "3"}) GetNode("b", node) = MakeServingNode("T2");
  }
  void RemovePresence(const std::string& node) { dataset.services["b"].present.erase(node); }
};

TEST_F(NodesLostAfterSwap, FailARolloutOnceTheyOutnumberTheRemainingUpdatedNodes) {
  RemovePresence("1");
  RunPass();
  EXPECT_FALSE(IsHalted(dataset));
  GetNode("b", "2") = {{.version = "T2", .leaving = true}};
  RemovePresence("2");
  RunPass();
  EXPECT_EQ(FindStopCause(dataset).value_or(Failure()).message,
            "2 nodes of b left or vanished after taking it");
  EXPECT_FALSE(dataset.service("b").nodes.contains("2"));
}

TEST_F(NodesLostAfterSwap, DoNotFailARolloutIfNodesOnTheOldVersionAreLostToo) {
  for (const char* node : {"1", "2", "7"}) RemovePresence(node);
  RunPass();
  EXPECT_FALSE(IsHalted(dataset));
}

class RolloutTimeouts : public test::ReconcileTest {
 protected:
  // Checks that the rollout ends exactly at `timeout` with idle agents, and returns the reason.
  std::string RunUntilRolloutTimeout(Duration timeout) {
    RunPass();
    RunPass();
    RunPass(timeout - 1ms);
    EXPECT_THAT(dataset.rollouts.results, IsEmpty());
    RunPass(1ms);
    return dataset.rollouts.results.empty() ? "" : dataset.rollouts.results.back().reason;
  }
};

TEST_F(RolloutTimeouts, AFetchTimesOut) {
  RequestRollout("T2");
  EXPECT_THAT(RunUntilRolloutTimeout(1h), HasSubstr("fetch_timeout"));
}

TEST_F(RolloutTimeouts, AnUnstartedSlotTimesOut) {
  test::StartStagedRollout(dataset, "T2");
  EXPECT_THAT(RunUntilRolloutTimeout(10min), HasSubstr("did not begin the swap"));
}

TEST_F(RolloutTimeouts, OpeningTheGateTimesOut) {
  test::StartStagedRollout(dataset, "T2");
  GetNode("b", "1") = {{.version = "T2"}};
  overlapping_datasets.slot_usage["a"].external_contender_count = 1;
  EXPECT_THAT(RunUntilRolloutTimeout(10min), HasSubstr("b/1 failed: it did not open"));
}

using AbsentNodeRemoval = test::ReconcileTest;

TEST_F(AbsentNodeRemoval, KeepsUpdatedNodesDrainedNodesAndServicesWithNoAgent) {
  dataset = {test::MakeTwoServiceDataset(2, 4)};
  GetNode("b", "1") = MakeServingNode("T2");
  GetNode("b", "2").drained.emplace();
  test::StartStagedRollout(dataset, "T2");
  dataset.services["a"].present.clear();
  dataset.services["b"].present = {{"4", {}}};
  RunPass();
  RunPass(1h);
  EXPECT_THAT(dataset.FindNodes([](const auto&, bool) { return true; }),
              ElementsAre("a/1", "a/2", "b/1", "b/2", "b/4"));
}

}  // namespace
}  // namespace lockstep
