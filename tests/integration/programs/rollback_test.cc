// Rollbacks: automatic, manual, and before a rollout with --now.
#include <csignal>
#include <nlohmann/json.hpp>

#include "tests/integration/programs/operator_fixture.h"

namespace lockstep::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;

class Rollbacks : public OperatorTest {
 protected:
  ChildProcess& StartRollback() { return StartLockstep({"rollback", "index"}); }
};

TEST_F(Rollbacks, BadDataStopsAtOneNodeAndIsRolledBackWithoutPinning) {
  ASSERT_NO_FATAL_FAILURE(Deploy(kPairServices, {{"a", 3}, {"b", 3}}));
  fs::remove_all(directory / "sources/T1");
  WriteTestFile(CreateSource("T2") / "b/bad-reload", "");
  ASSERT_TRUE(StartRollout("T2").WaitForExit(1, "| reload failed on T2"));
  ExpectAllServe("T1");
  EXPECT_EQ(ReadZnodeData("/data/index"), "T1");
  EXPECT_THAT(ListNodesThatRanHook("reload", "T2"),
              testing::Contains(testing::StartsWith("b")).Times(1));
  EXPECT_THAT(ListNodesThatRanHook("undrain", "T2"), IsEmpty());
  EXPECT_TRUE(StartLockstep({"status"}).WaitForExit(0, "| reload failed on T2"));

  ASSERT_TRUE(StartRollout("T3").WaitForExit(0));
  ExpectAllServe("T3");
}

TEST_F(Rollbacks, AnAutomaticRollbackIsFollowedByTheWaitingRollout) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  WriteTestFile(CreateSource("T2") / "a/bad-verify", "");
  BlockVerifyHook({"a/a1", "a/a2"});
  const ChildProcess& failing_rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForZnodeData("/data/index", "T2"));
  const ChildProcess& next_rollout = StartRollout("T3");
  WaitForBlocker("one_at_a_time");
  UnblockVerifyHook({"a/a1", "a/a2"});
  EXPECT_TRUE(failing_rollout.WaitForExit(1));
  ASSERT_TRUE(next_rollout.WaitForExit(0));
  ExpectAllServe("T3");
}

TEST_F(Rollbacks, AnAutomaticRollbackRewritesOpenSlotsAndSurvivesALeaderChange) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  BlockVerifyHook({"a/a2", "b/b2"});
  BlockHook("a/a1", "reload");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("a/a1", "reload", "T2"));
  ASSERT_TRUE(WaitForHook("b/b1", "undrain", "T2"));
  UnblockAndFailVerify("b/b2");
  ASSERT_TRUE(WaitForZnodeData("/updating/index/a/a1", "T1"));
  ReplaceCoordinator(SIGTERM);
  EXPECT_TRUE(rollout.is_running());

  ResetHook("a/a1", "reload");
  ASSERT_TRUE(rollout.WaitForExit(1, "verify failed on T2"));
  EXPECT_THAT(ListNodesThatRanHook("undrain", "T2"), ElementsAre("b1"));
  ExpectAllServe("T1");
}

TEST_F(Rollbacks, AnAutomaticRollbackReopensANodeWhoseHotSwapFailed) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2, R"("swap": "hot")"));
  WriteTestFile(CreateSource("T2") / "a/bad-reload", "");
  ASSERT_TRUE(StartRollout("T2").WaitForExit(1));
  EXPECT_THAT(ListNodesThatRanHook("reload", "T2"), SizeIs(1));
  ExpectAllServe("T1");
}

TEST_F(Rollbacks, RepairTheFailedNodeFirstWithinTheBudgetAndSkipTheSteps) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(
      4, R"("steps": [{"to": 1, "hold": "manual"}], "min_capacity": "0%", "on_failure": "pause")"));
  BlockVerifyHook({"a/a3", "a/a4"});
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  ASSERT_TRUE(WaitUntil([&] { return ListNodesServing("T2").size() == 2; }));
  MakeHookFail("a/a3", "reload");
  UnblockVerifyHook({"a/a3"});
  ASSERT_TRUE(rollout.WaitForExit(1));

  // Neither max_parallel nor min_capacity would keep a1 and a2 waiting for a3.
  ResetHook("a/a3", "reload");
  BlockVerifyHook({"a/a3"});
  const ChildProcess& rollback = StartRollback();
  for (const char* id : {"a/a1", "a/a2"}) {
    ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord(id).staged == "T1"; }));
  }
  WaitForReconcile();
  ASSERT_THAT(ListNodesThatRanHook("drain", "T1"), IsEmpty());
  ASSERT_THAT(ListSlotHolders(), IsEmpty());
  EXPECT_THAT(WaitForBlocker("broken_first").nodes, ElementsAre("a/a3"));

  BlockHook("a/a1", "reload");
  UnblockVerifyHook({"a/a3"});
  ASSERT_TRUE(WaitForHook("a/a1", "reload", "T1"));
  WaitForReconcile();
  EXPECT_THAT(ListSlotHolders(), ElementsAre("a/a1"));
  ResetHook("a/a1", "reload");
  ASSERT_TRUE(rollback.WaitForExit(0));
  EXPECT_THAT(ListNodesThatRanHook("reload", "T1"), ElementsAre("a3", "a1", "a2"));
  ExpectAllServe("T1");
}

TEST_F(Rollbacks, KeepTheFloorUntilItIsLowered) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(4, R"("min_capacity": "75%", "absent_grace": "1h")"));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  StopAgent("a/a4");
  const ChildProcess& rollback = StartRollback();
  for (const char* id : {"a/a1", "a/a2", "a/a3"}) {
    ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord(id).staged == "T1"; }));
  }
  WaitForReconcile();
  EXPECT_THAT(ListSlotHolders(), IsEmpty());
  EXPECT_THAT(ListNodesThatRanHook("drain", "T1"), IsEmpty());
  const ReportedBlocker blocker = WaitForBlocker("min_capacity");
  EXPECT_THAT(blocker.nodes, ElementsAre("a/a4"));
  EXPECT_THAT(blocker.suggested_action,
              testing::HasSubstr("`lockstep rollback index --to T1 --min-capacity 50%`"));

  StartLockstep({"rollback", "index", "--to", "T1", "--min-capacity", "50%"});
  ASSERT_TRUE(WaitUntil([&] { return ListNodesServing("T1").size() == 3; }));
  WaitForReconcile();
  EXPECT_EQ(ReadZnodeData("/updated/index"), "T2");
  StartAgent("a/a4");
  ASSERT_TRUE(rollback.WaitForExit(0));
  ExpectAllServe("T1");
}

TEST_F(Rollbacks, AManualRollbackDropsTheWaitingRolloutAndPinsUntilResume) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(kManualCanary));
  const ChildProcess& active_rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  const ChildProcess& waiting_rollout = StartRollout("T3");
  WaitForBlocker("one_at_a_time");
  ASSERT_TRUE(StartRollback().WaitForExit(0));
  EXPECT_TRUE(active_rollout.WaitForExit(1));
  EXPECT_TRUE(waiting_rollout.WaitForExit(4));

  ASSERT_TRUE(StartRollout("T4", {"--detach"}).WaitForExit(2, "pinned"));
  ASSERT_TRUE(StartRollout("T4", {"--detach", "--now"}).WaitForExit(2, "pinned"));
  WaitForReconcile();
  EXPECT_EQ(ReadZnodeData("/data/index"), "T1");
  EXPECT_THAT(ListNodesThatRanHook("verify", "T3"), IsEmpty());
  ExpectAllServe("T1");

  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  ASSERT_TRUE(StartRollout("T4", {"--detach"}).WaitForExit(0));
  EXPECT_TRUE(WaitForZnodeData("/data/index", "T4"));
}

TEST_F(Rollbacks, NeverTargetAVersionThatFailed) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  WriteTestFile(CreateSource("T3") / "a/bad-reload", "");
  ASSERT_TRUE(StartRollout("T3").WaitForExit(1));

  // A manual rollback right after the automatic one has the same target, so it only pins.
  const StringList journal_before = ReadJournal();
  ASSERT_TRUE(StartRollback().WaitForExit(0));
  EXPECT_EQ(ReadJournal(), journal_before);
  ExpectAllServe("T2");
  ASSERT_TRUE(StartRollout("T4").WaitForExit(2, "pinned"));

  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  ASSERT_TRUE(StartRollout("T4").WaitForExit(0));
  EXPECT_TRUE(StartLockstep({"rollback", "index", "--to", "T3"}).WaitForExit(2, "T3 failed"));
  for (const char* version : {"T2", "T1"}) {
    ASSERT_TRUE(StartRollback().WaitForExit(0));
    ExpectAllServe(version);
  }
  EXPECT_THAT(ListNodesThatRanHook("reload", "T3"), SizeIs(1));
}

TEST_F(Rollbacks, StopAtTheFirstNodeThatFails) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(3, R"("min_capacity": "0%")"));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  for (const std::string& id : ListNodes()) MakeHookFail(id, "reload");
  ASSERT_TRUE(StartRollback().WaitForExit(1, "reload failed on T1"));
  WaitForReconcile();
  EXPECT_THAT(ListSlotHolders(), IsEmpty());
  EXPECT_THAT(ListNodesServing("T2"), SizeIs(2));

  for (const std::string& id : ListNodes()) ResetHook(id, "reload");
  ASSERT_TRUE(RunSuggestedAction(WaitForBlocker("failure")).WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/updated/index", "T1"));
  ExpectAllServe("T1");
}

TEST_F(Rollbacks, AFailedFirstRolloutStopsBecauseThereIsNoRollbackTarget) {
  ASSERT_TRUE(ApplySpec(kSingleService).WaitForExit(0));
  StartCoordinator();
  for (const char* id : {"a/a1", "a/a2"}) StartAgent(id);
  ASSERT_TRUE(WaitUntilJoined("a/a1") && WaitUntilJoined("a/a2"));
  WriteTestFile(CreateSource("T1") / "a/bad-reload", "");
  ASSERT_TRUE(StartRollout("T1").WaitForExit(1, "roll out another version"));
  WaitForReconcile();
  EXPECT_THAT(ListSlotHolders(), IsEmpty());
  EXPECT_THAT(ListNodesThatRanHook("reload", "T1"), SizeIs(1));
  EXPECT_EQ(ReadZnodeData("/data/index"), "T1");
  EXPECT_EQ(ReadZnodeData("/updated/index"), "");
  EXPECT_TRUE(StartRollback().WaitForExit(2, "no earlier version"));

  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(Rollbacks, TheNowFlagNeedsNoRollbackIfThreeVersionsHaveASchedule) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  BlockVerifyHook({"a/a2", "b/b2"});
  const ChildProcess& t2_rollout = StartRollout("T2");
  ASSERT_TRUE(WaitUntil([&] {
    return ReadNodeRecord("a/a1").HasLoaded("T2") && ListNodesServing("T2").size() == 2;
  }));
  const ChildProcess& t3_rollout = StartRollout("T3", {"--now"});
  ASSERT_TRUE(t2_rollout.WaitForExit(4));
  UnblockVerifyHook({"a/a2", "b/b2"});
  ASSERT_TRUE(t3_rollout.WaitForExit(0));
  ExpectAllServe("T3");
  EXPECT_THAT(ListNodesThatRanHook("reload", "T1"), IsEmpty());
  EXPECT_THAT(ListNodesThatRanHook("reload", "T2"), SizeIs(2));
}

TEST_F(Rollbacks, TheNowFlagRollsBackFirstSoCanariesRunBesideTheStableVersion) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(kManualCanary));
  const ChildProcess& t2_rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  const ChildProcess& t3_rollout = StartRollout("T3", {"--now"});
  ASSERT_TRUE(t2_rollout.WaitForExit(4));
  ASSERT_TRUE(WaitForStepHold(1));
  EXPECT_THAT(ListNodesServing("T3"), SizeIs(2));
  EXPECT_THAT(ListNodesServing("T1"), SizeIs(2));
  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  ASSERT_TRUE(t3_rollout.WaitForExit(0));
  ExpectAllServe("T3");
}

// With two nodes of each service on T2, every direct schedule to T3 drops capacity to 7/12.
TEST_F(Rollbacks, TheNowFlagRollsBackFirstIfThreeVersionsHaveNoSchedule) {
  ASSERT_NO_FATAL_FAILURE(
      Deploy(kPairServices, {{"a", 3}, {"b", 4}},
             R"("steps": [{"to": 2, "hold": "manual"}], "min_capacity": "66%")"));
  const ChildProcess& t2_rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  ASSERT_THAT(ListNodesServing("T2"), SizeIs(4));
  const ChildProcess& t3_rollout = StartRollout("T3", {"--now"});
  ASSERT_TRUE(t2_rollout.WaitForExit(4));
  ASSERT_TRUE(WaitForZnodeData("/data/index", "T3"));
  ASSERT_TRUE(WaitForStepHold(1));
  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  ASSERT_TRUE(t3_rollout.WaitForExit(0));
  ExpectAllServe("T3");

  // It rolls back only until a schedule to T3 exists.
  EXPECT_THAT(ListNodesThatRanHook("reload", "T1"), testing::Not(IsEmpty()));
  const nlohmann::json finish_events = ListEvents("finish");
  ASSERT_THAT(finish_events, SizeIs(4));
  for (const size_t index : {1, 2, 3}) {
    EXPECT_GE(finish_events[index].at("lowest_capacity").get<double>(), 0.66)
        << finish_events[index];
  }
}

TEST_F(Rollbacks, ARollbackDropsAPausedWaitingRolloutAndTargetsThePreviousVersion) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  ASSERT_TRUE(StartLockstep({"pause", "index"}).WaitForExit(0));
  ASSERT_TRUE(StartRollout("T3", {"--detach"}).WaitForExit(0, "paused"));
  ASSERT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(0, "T1 is live"));
  EXPECT_FALSE(ReadRollouts().waiting);
  EXPECT_THAT(ListNodesThatRanHook("verify", "T3"), testing::IsEmpty());
  ExpectAllServe("T1");
}

}  // namespace
}  // namespace lockstep::test
