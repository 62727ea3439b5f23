// Draining, joining, leaving and removing nodes, and zones.
#include "tests/integration/programs/operator_fixture.h"

namespace lockstep::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Not;

using FleetChanges = OperatorTest;

TEST_F(FleetChanges, DrainWaitsUntilTheNodeIsIdleAndKeepsTheFloorUnlessForced) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  BlockHook("b/b1", "drain");
  const ChildProcess& drain_command = StartLockstep({"node", "drain", "b/b1"});
  ASSERT_TRUE(WaitForHook("b/b1", "drain", "T1"));
  WaitForReconcile();
  EXPECT_TRUE(drain_command.is_running());
  ResetHook("b/b1", "drain");
  ASSERT_TRUE(drain_command.WaitForExit(0));
  EXPECT_THAT(ListNodesServing("T1"), ElementsAre("a/a1", "a/a2", "b/b2"));
  EXPECT_EQ(ReadRoutingConfig("a/a1").routes.at("b").at(0).state, RouteState::kWithdrawn);

  EXPECT_TRUE(StartLockstep({"node", "drain", "b/b2"}).WaitForExit(2, "--force"));
  EXPECT_TRUE(StartRollout("T2").WaitForExit(2, "lockstep node resume b/b1"));
  ASSERT_TRUE(StartLockstep({"node", "drain", "a/a1"}).WaitForExit(0));
  ASSERT_TRUE(StartLockstep({"node", "drain", "a/a2", "--force"}).WaitForExit(0));
  EXPECT_THAT(ListNodesServing("T1"), ElementsAre("b/b2"));

  for (const char* id : {"a/a1", "a/a2", "b/b1"}) {
    ASSERT_TRUE(StartLockstep({"node", "resume", id}).WaitForExit(0));
    ASSERT_TRUE(WaitForHook(id, "undrain", "T1"));
  }
  ExpectAllServe("T1");
  EXPECT_THAT(ListNodesThatRanHook("reload", "T1"), IsEmpty());
}

TEST_F(FleetChanges, ADrainedNodeStaysClosedAcrossARolloutAndARestartThenCatchesUp) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(4));
  ASSERT_TRUE(StartLockstep({"node", "drain", "a/a1"}).WaitForExit(0));
  StopAgent("a/a1");
  StartAgent("a/a1");
  ASSERT_TRUE(WaitUntilJoined("a/a1"));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0, "left out as failed or drained: a/a1"));
  WaitForReconcile();
  EXPECT_FALSE(ReadRoutingConfig("a/a1").gate.open);
  EXPECT_EQ(ReadCurrentContent("a/a1"), "a T1");
  EXPECT_EQ(ReadZnodeData("/updated/index"), "T1");

  ASSERT_TRUE(RunSuggestedAction(WaitForBlocker("drained")).WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/updated/index", "T2"));
  ExpectAllServe("T2");
  EXPECT_THAT(ListNodesThatRanHook("undrain", "T1"), IsEmpty());
}

TEST_F(FleetChanges, NodesThatJoinOrLeaveInMidRolloutDoNotBlockIt) {
  StartAgent("a/a3", {"--leave-on-exit"});
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(4, R"("absent_grace": "1h")"));
  BlockVerifyHook({"a/a2", "a/a3", "a/a4"});
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("a/a1", "undrain", "T2"));

  StartAgent("a/a5");
  ASSERT_TRUE(WaitForHook("a/a5", "undrain", "T2"));
  StopAgent("a/a3");
  EXPECT_FALSE(ReadRoutingConfig("a/a3").gate.open);
  EXPECT_TRUE(WaitForZnodeData("/data/index/a/a3", "(none)"));
  EXPECT_THAT(ListNodes(), ElementsAre("a/a1", "a/a2", "a/a4", "a/a5"));
  UnblockVerifyHook({"a/a2", "a/a4"});
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
  EXPECT_THAT(ListNodesThatRanHook("reload", "T1"), IsEmpty());
}

TEST_F(FleetChanges, RemovingAnAbsentNodeEndsTheWaitForIt) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(4, R"("absent_grace": "1h")"));
  StopAgent("a/a4");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitUntil([&] { return ListNodesServing("T2").size() == 3; }));
  EXPECT_THAT(WaitForBlocker("absent_grace").nodes, ElementsAre("a/a4"));
  WaitForReconcile();
  EXPECT_EQ(ReadZnodeData("/updated/index"), "T1");

  ASSERT_TRUE(StartLockstep({"node", "remove", "a/a4"}).WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(0));
  EXPECT_THAT(ListNodes(), Not(Contains("a/a4")));
  ExpectAllServe("T2");
}

TEST_F(FleetChanges, AnAbsentNodeIsForgottenAndMayJoinAgain) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("absent_grace": "0s", "forget_after": "100ms")"));
  StopAgent("b/b2");
  ASSERT_TRUE(WaitForZnodeData("/data/index/b/b2", "(none)"));
  EXPECT_THAT(ListChildren("/lockstep/nodes/index/b"), ElementsAre("b1"));
  EXPECT_TRUE(WaitUntil([&] { return ReadRoutingConfig("a/a1").routes["b"].size() == 1; }));
  ASSERT_TRUE(StartRollout("T2", {"--min-capacity", "0%"}).WaitForExit(0));

  StartAgent("b/b2");
  ASSERT_TRUE(WaitForHook("b/b2", "undrain", "T2"));
  ExpectAllServe("T2");
}

TEST_F(FleetChanges, ANodeLostDuringItsSwapStillCountsAsFailedAfterForgetAfter) {
  const std::string spec_fields =
      R"("max_failures": 1, "min_capacity": "0%", "absent_grace": "0s", "forget_after": "1ms")";
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(5, spec_fields));
  BlockVerifyHook({"a/a2", "a/a3", "a/a4", "a/a5"});
  BlockHook("a/a1", "reload");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("a/a1", "reload", "T2"));
  StopAgent("a/a1");
  ASSERT_TRUE(ApplySpec(kSingleService, spec_fields + R"(, "swap_timeout": "1ms")").WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/updating/index/a/a1", "(none)"));
  ASSERT_TRUE(ApplySpec(kSingleService, spec_fields).WaitForExit(0));

  // A node that did not swap is forgotten, although it left later.
  StopAgent("a/a5");
  ASSERT_TRUE(WaitForZnodeData("/data/index/a/a5", "(none)"));
  ASSERT_THAT(ListNodes(), Contains("a/a1"));

  UnblockAndFailVerify("a/a2");
  ASSERT_TRUE(rollout.WaitForExit(1, "max_failures is 1"));
  ExpectAllServe("T1");
  EXPECT_TRUE(WaitForZnodeData("/data/index/a/a1", "(none)"));
}

// An autoscaler stops a failed node in order to replace it.
TEST_F(FleetChanges, AFailedNodeThatLeavesStillCountsAsAFailure) {
  StartAgent("a/a1", {"--leave-on-exit"});
  ASSERT_NO_FATAL_FAILURE(
      DeploySingleService(4, R"("max_failures": 1, "min_capacity": "0%", "absent_grace": "0s")"));
  WriteTestFile(CreateSource("T2") / "a/bad-reload", "");
  BlockVerifyHook({"a/a2", "a/a3", "a/a4"});
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a1").failure.has_value(); }));
  StopAgent("a/a1");
  UnblockVerifyHook({"a/a2", "a/a3", "a/a4"});
  ASSERT_TRUE(rollout.WaitForExit(1));
  EXPECT_THAT(ListNodesThatRanHook("reload", "T2"), testing::SizeIs(2));
  ExpectAllServe("T1");
}

TEST_F(FleetChanges, ACanaryThatLeavesIsReplacedAndTheHoldBeginsAgain) {
  StartAgent("a/a1", {"--leave-on-exit"});
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(3, kManualCanary));
  BlockVerifyHook({"a/a2", "a/a3"});
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  StopAgent("a/a1");
  WaitForReconcile();
  EXPECT_TRUE(StartLockstep({"resume", "index"}).WaitForExit(2, "has not been reached"));

  UnblockVerifyHook({"a/a2", "a/a3"});
  ASSERT_TRUE(WaitForStepHold(1));
  EXPECT_THAT(ListNodesServing("T2"), testing::SizeIs(1));
  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

// Kubernetes stops a pod when the new data makes its probes fail.
TEST_F(FleetChanges, DataThatMakesItsHostsLeaveIsRolledBack) {
  for (int number = 1; number <= 6; ++number) {
    StartAgent("a/a" + std::to_string(number),
               {"--leave-on-exit", "--health", R"([ "$LOCKSTEP_VERSION" = T1 ] || kill $PPID)"});
  }
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(6));
  EXPECT_TRUE(StartRollout("T2").WaitForExit(1, "2 nodes of a left or vanished after taking it"));
  EXPECT_THAT(ListNodesServing("T1"), testing::SizeIs(testing::Ge(3)));
  EXPECT_EQ(ReadZnodeData("/updated/index"), "T1");
}

TEST_F(FleetChanges, OpenSlotsStayInOneZoneAtATime) {
  for (const char* id : {"a/a1", "a/a3"}) StartAgent(id, {"--zone", "east"});
  for (const char* id : {"a/a2", "a/a4"}) StartAgent(id, {"--zone", "west"});
  ASSERT_NO_FATAL_FAILURE(
      Deploy(R"("a": {"max_parallel": 3})", {{"a", 4}}, R"("min_capacity": "0%")"));
  for (const std::string& id : ListNodes()) BlockHook(id, "reload");
  BlockVerifyHook({"a/a2", "a/a3", "a/a4"});
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("a/a1", "reload", "T2"));
  UnblockVerifyHook({"a/a2", "a/a3", "a/a4"});
  WaitForStagedAndReconcile("T2");
  ASSERT_THAT(ListSlotHolders(), ElementsAre("a/a1", "a/a3"));

  ResetHook("a/a1", "reload");
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a1").is_serving(); }));
  WaitForReconcile();
  EXPECT_THAT(ListSlotHolders(), ElementsAre("a/a3"));
  WaitForBlocker("zone");

  ResetHook("a/a3", "reload");
  ASSERT_TRUE(WaitUntil([&] { return ListSlotHolders() == StringList{"a/a2", "a/a4"}; }));
  for (const char* id : {"a/a2", "a/a4"}) ResetHook(id, "reload");
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

}  // namespace
}  // namespace lockstep::test
