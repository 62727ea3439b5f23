// Canary steps, their holds, and the check that runs during them.
#include <fmt/core.h>

#include <csignal>

#include "tests/integration/programs/operator_fixture.h"

namespace lockstep::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;
using testing::StartsWith;

using Canaries = OperatorTest;

// Every Deploy() here also shows that the first rollout skips the steps: nobody resumes it.
TEST_F(Canaries, EachManualHoldStopsAllServicesAtTheirShareAcrossLeaders) {
  ASSERT_NO_FATAL_FAILURE(
      Deploy(R"("a": {"calls": ["b"]}, "b": {"max_parallel": 4})", {{"a", 4}, {"b", 8}},
             R"("steps": [{"to": "25%", "hold": "manual"}, {"to": "50%", "hold": "manual"}])"));
  const auto expect_canaries = [&](int a_count, int b_count) {
    WaitForStagedAndReconcile("T2");
    EXPECT_THAT(ListSlotHolders(), IsEmpty());
    EXPECT_THAT(ListNodesServing("T2"), Contains(StartsWith("a/")).Times(a_count));
    EXPECT_THAT(ListNodesServing("T2"), Contains(StartsWith("b/")).Times(b_count));
    EXPECT_THAT(ListNodesServing("T1"), SizeIs(12 - a_count - b_count));
    EXPECT_EQ(ReadZnodeData("/updated/index"), "T1");
  };
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  expect_canaries(1, 2);
  ReplaceCoordinator(SIGTERM);
  expect_canaries(1, 2);

  const ReportedBlocker blocker = WaitForBlocker("steps");
  EXPECT_EQ(blocker.nodes, ListNodesServing("T2"));
  ASSERT_TRUE(RunSuggestedAction(blocker).WaitForExit(0));
  ASSERT_TRUE(WaitForStepHold(2));
  expect_canaries(2, 4);

  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(Canaries, ATimedHoldCountsFromItsStartUnderTheNextLeader) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("steps": [{"to": 1, "hold": "1h"}])"));
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  Rollouts rollouts = ReadRollouts();
  ReplaceCoordinator(SIGKILL);
  WaitForStagedAndReconcile("T2");
  EXPECT_EQ(ReadRollouts(), rollouts);
  EXPECT_TRUE(ResumeRollout().WaitForExit(2, "--skip-step"));
  EXPECT_THAT(ListNodesThatRanHook("reload", "T2"), SizeIs(2));

  // Stores an elapsed time one second short of the hour, as if that leader had measured it.
  coordinator->SendSignal(SIGTERM);
  ASSERT_TRUE(coordinator->WaitForExit(0));
  rollouts.active.value().hold.value().elapsed = std::chrono::seconds(3599);
  CommitOp(zk::Op::Set("/lockstep/rollouts/index", Encode(rollouts)));
  StartCoordinator();
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(Canaries, AHealthyRolloutPassesItsStepsAndChecksAutomatically) {
  ASSERT_NO_FATAL_FAILURE(
      DeployPair(R"("steps": [{"to": 1, "hold": "200ms"}, {"to": "100%", "hold": "200ms"}])"));
  const std::string variables =
      "$LOCKSTEP_DATASET $LOCKSTEP_PREVIOUS_VERSION $LOCKSTEP_VERSION $LOCKSTEP_STEP "
      "$LOCKSTEP_CANARIES";
  ReplaceCoordinator(SIGTERM, {"--check", fmt::format("echo {} >> '{}'", variables,
                                                      (directory / "checks").string())});
  BlockVerifyHook({"a/a2", "b/b2"});
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("a/a1", "undrain", "T2"));
  UnblockVerifyHook({"a/a2", "b/b2"});
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
  EXPECT_THAT(ReadFileOrEmpty(directory / "checks"),
              testing::MatchesRegex("(index T1 T2 1 a/a1 b/b1\n)+"
                                    "(index T1 T2 2 a/a1 a/a2 b/b1 b/b2\n)+"));
}

TEST_F(Canaries, ACheckThatFailsDuringAHoldRollsBackHealthyNodes) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("steps": [{"to": 1, "hold": "1h"}])"));
  ReplaceCoordinator(SIGTERM,
                     {"--check", MakeCoordinatorHook("check"), "--check-interval", "20ms"});
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitUntil([&] { return ListNodesThatRanHook("check", "T2").size() >= 3; }));
  EXPECT_THAT(ListNodesServing("T2"), SizeIs(2));

  MakeHookFail(kCoordinatorId, "check");
  ASSERT_TRUE(rollout.WaitForExit(1, "| check failed on T2"));
  ExpectAllServe("T1");
  EXPECT_THAT(ListNodesThatRanHook("reload", "T2"), SizeIs(2));
  EXPECT_THAT(ListNodesThatRanHook("check", "T1"), IsEmpty());
}

TEST_F(Canaries, ACheckThatBeganBeforeTheEndOfAHoldDoesNotEndIt) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(kManualCanary));
  const fs::path failure_marker = directory / "fail-check";
  ReplaceCoordinator(SIGTERM, {"--check",
                               fmt::format("test ! -e '{}' && {}", failure_marker.string(),
                                           MakeCoordinatorHook("check")),
                               "--check-interval", "1h"});
  BlockHook(kCoordinatorId, "check");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook(kCoordinatorId, "check", "T2"));
  WriteTestFile(failure_marker, "");
  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  WaitForStagedAndReconcile("T2");
  EXPECT_THAT(ListSlotHolders(), IsEmpty());

  ResetHook(kCoordinatorId, "check");
  ASSERT_TRUE(rollout.WaitForExit(1, "the check hook exited with 1"));
  ExpectAllServe("T1");
  EXPECT_THAT(ListNodesThatRanHook("reload", "T2"), SizeIs(2));
}

TEST_F(Canaries, ACheckThatHangsFailsAndIsRunAgainOnResume) {
  ASSERT_NO_FATAL_FAILURE(
      DeployPair(R"("steps": [{"to": 1, "hold": "1ms"}], "on_failure": "pause")"));
  ReplaceCoordinator(SIGTERM, {"--check", "exec sleep 600", "--hook-timeout", "100ms"});
  ASSERT_TRUE(StartRollout("T2").WaitForExit(1, "the check hook timed out"));

  // The failure is stored: a leader whose check would pass does not get past it.
  ReplaceCoordinator(SIGTERM, {"--check", MakeCoordinatorHook("check")});
  WaitForStagedAndReconcile("T2");
  EXPECT_THAT(ListSlotHolders(), IsEmpty());
  const ReportedBlocker blocker = WaitForBlocker("check");
  EXPECT_THAT(blocker.nodes, SizeIs(2));
  EXPECT_EQ(blocker.nodes, ListNodesServing("T2"));

  ASSERT_TRUE(RunSuggestedAction(blocker).WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/updated/index", "T2"));
  EXPECT_THAT(ReadJournal(), Contains("serve check T2"));
}

TEST_F(Canaries, SkipStepPassesOneStepWithoutItsCheck) {
  ASSERT_NO_FATAL_FAILURE(
      DeploySingleService(3, R"("steps": [{"to": 1, "hold": "1h"}, {"to": 2, "hold": "1h"}])"));
  ReplaceCoordinator(SIGTERM, {"--check", MakeCoordinatorHook("check")});
  BlockHook(kCoordinatorId, "check");
  const StringList skip_step_arguments{"resume", "index", "--skip-step"};
  EXPECT_TRUE(StartLockstep(skip_step_arguments).WaitForExit(2, "not at a canary step"));
  const ChildProcess& rollout = StartRollout("T2");
  for (const size_t step : {1, 2}) {
    ASSERT_TRUE(WaitForStepHold(step));
    EXPECT_THAT(ListNodesServing("T2"), SizeIs(step));
    ASSERT_TRUE(StartLockstep(skip_step_arguments).WaitForExit(0));
  }
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(Canaries, ALostCanaryFailsTheRolloutAndIsRolledBackOnItsReturn) {
  ASSERT_NO_FATAL_FAILURE(
      DeploySingleService(3, R"("steps": [{"to": 1, "hold": "1h"}], "absent_grace": "100ms")"));
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  const std::string canary = ListNodesServing("T2").at(0);
  StopAgent(canary);
  ASSERT_TRUE(rollout.WaitForExit(1, "was absent as a canary"));
  EXPECT_THAT(ListNodesThatRanHook("reload", "T2"), SizeIs(1));
  ExpectAllServe("T1");

  StartAgent(canary);
  ASSERT_TRUE(WaitUntil([&] { return ListNodesServing("T1").size() == 3; }));
  ExpectAllServe("T1");
}

TEST_F(Canaries, ANodeThatJoinsDuringAHoldGetsTheStableVersion) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(kManualCanary));
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  StartAgent("a/a3");
  ASSERT_TRUE(WaitForHook("a/a3", "undrain", "T1"));
  WaitForStagedAndReconcile("T2");
  EXPECT_EQ(ReadCurrentContent("a/a3"), "a T1");
  EXPECT_THAT(ListNodesServing("T2"), ElementsAre(StartsWith("a/"), StartsWith("b/")));

  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

}  // namespace
}  // namespace lockstep::test
