// Races over slots: with lost sessions, suspended processes and other users of the lock.
#include <csignal>

#include "common/model/route_codec.h"
#include "tests/integration/programs/operator_fixture.h"
#include "tests/support/relay.h"

namespace lockstep::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;

constexpr const char* kSlotPath = "/updating/index/a/a1";

// For an agent that keeps its session while it is suspended.
const StringList kLongSessionFlags{"--session-timeout", "10m"};

class SlotRaces : public OperatorTest {
 protected:
  // Queues for the service's lock as a maintenance job would.
  void EnqueueLockContender(const std::string& service) {
    CommitOp(zk::Op::Create("/locks/" + service + "/backup@0-lock-", "",
                            zk::Op::Mode::kEphemeralSequential));
  }

  void ReleaseLock(const std::string& service) {
    const std::string lock_path_prefix = "/locks/" + service + "/";
    for (const std::string& name : ListChildren("/locks/" + service)) {
      if (name.starts_with("backup")) CommitOp(zk::Op::Delete(lock_path_prefix + name));
    }
  }

  // Rolls out T2 until a1 is blocked in `hook`, and the others have staged T2.
  ChildProcess& StartRolloutAndBlockFirstNodeIn(const std::string& hook) {
    StringList others = ListNodes();
    std::erase(others, "a/a1");
    BlockVerifyHook(others);
    BlockHook("a/a1", hook);
    ChildProcess& rollout = StartRollout("T2");
    EXPECT_TRUE(WaitForHook("a/a1", hook, "T2"));
    UnblockVerifyHook(others);
    WaitForStagedAndReconcile("T2");
    return rollout;
  }

  // Rolls out T2 until a1, whose agent is suspended, has a slot that it has not started.
  ChildProcess& StartRolloutWithUnstartedSlot() {
    EnqueueLockContender("a");
    ChildProcess& rollout = StartRollout("T2");
    WaitForStagedAndReconcile("T2");
    agent("a/a1").SendSignal(SIGSTOP);
    ReleaseLock("a");
    EXPECT_TRUE(WaitForZnodeData(kSlotPath, "T2"));
    return rollout;
  }
};

TEST_F(SlotRaces, DataThatKillsItsHostReachesOnlyOneNodeAndIsRolledBack) {
  const std::string spec_fields = R"("absent_grace": "0s", "min_capacity": "0%")";
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(3, spec_fields));
  const ChildProcess& rollout = StartRolloutAndBlockFirstNodeIn("reload");
  StopAgent("a/a1");
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a1").lost; }));
  WaitForReconcile();
  EXPECT_THAT(ListSlotHolders(), ElementsAre("a/a1"));
  EXPECT_THAT(WaitForBlocker("swap_timeout").nodes, ElementsAre("a/a1"));

  ASSERT_TRUE(ApplySpec(kSingleService, spec_fields + R"(, "swap_timeout": "1ms")").WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(1, "T2 was rolled back"));
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"), ElementsAre("a1"));
  ExpectAllServe("T1");

  ASSERT_TRUE(ApplySpec(kSingleService, spec_fields).WaitForExit(0));
  ResetHook("a/a1", "reload");
  StartAgent("a/a1");
  ASSERT_TRUE(WaitForHook("a/a1", "undrain", "T1"));
  EXPECT_THAT(ListNodesThatRanHook("reload", "T2"), ElementsAre("a1"));
  ExpectAllServe("T1");
}

// The agent of a1 can still write to ZooKeeper, but receives no replies or notifications.
class StaleCommits : public SlotRaces {
 protected:
  void RevokeSlotWithoutNotifying() {
    StartAgent("a/a1", {"--zk", relay.address(), "--session-timeout", "10m"});
    ASSERT_NO_FATAL_FAILURE(DeploySingleService(2, kPauseOnFailure));
    StartRolloutAndBlockFirstNodeIn("health");
    // Its last write before the commit.
    ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a1").activity.starts_with("waiting"); }));
    WaitForReconcile();
    relay.DropReplies();
    ASSERT_TRUE(ApplySpec(kSingleService, R"("on_failure": "pause", "swap_timeout": "1ms")")
                    .WaitForExit(0));
    ASSERT_TRUE(WaitForZnodeData(kSlotPath, "(none)"));
    ASSERT_TRUE(ApplySpec(kSingleService, kPauseOnFailure).WaitForExit(0));
  }

  void ExpectCommitRefused() {
    const fs::path state_path = GetDataDir("a/a1") / "index/state.json";
    const std::string state_before = ReadFileOrEmpty(state_path);
    const StringList znodes_before = SnapshotZnodes("/lockstep/nodes");
    ResetHook("a/a1", "health");
    ASSERT_TRUE(WaitUntil([&] { return ReadFileOrEmpty(state_path) != state_before; }));
    WaitForReconcile();
    EXPECT_EQ(SnapshotZnodes("/lockstep/nodes"), znodes_before);
    EXPECT_EQ(ReadZnodeData("/data/index/a/a1"), "T1");
    EXPECT_FALSE(ReadRoutingConfig("a/a1").gate.open);
  }

  Relay relay{zookeeper.port()};
};

TEST_F(StaleCommits, DoNotEndASlotThatWasCreatedAgain) {
  ASSERT_NO_FATAL_FAILURE(RevokeSlotWithoutNotifying());
  ASSERT_TRUE(StartLockstep({"node", "retry", "a/a1"}).WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData(kSlotPath, "T2"));
  WaitForReconcile();
  const zk::Znode slot = ReadZnode(kSlotPath);
  ASSERT_EQ(slot.version, 0);
  ASSERT_NO_FATAL_FAILURE(ExpectCommitRefused());
  ASSERT_EQ(ReadZnode(kSlotPath).create_zxid, slot.create_zxid);

  relay.Heal();
  ASSERT_TRUE(WaitForZnodeData("/updated/index", "T2"));
  ExpectAllServe("T2");
}

TEST_F(StaleCommits, OpenNoGateOnWhatWasRolledBackMeanwhile) {
  ASSERT_NO_FATAL_FAILURE(RevokeSlotWithoutNotifying());
  const ChildProcess& rollback = StartLockstep({"rollback", "index"});
  ASSERT_TRUE(WaitForZnodeData("/data/index", "T1"));
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a2").staged.empty(); }));
  WaitForReconcile();
  ASSERT_NO_FATAL_FAILURE(ExpectCommitRefused());

  relay.Heal();
  ASSERT_TRUE(rollback.WaitForExit(0));
  EXPECT_THAT(ListNodesThatRanHook("undrain", "T2"), IsEmpty());
  ExpectAllServe("T1");
}

TEST_F(SlotRaces, ASlotSurvivesTheLossOfItsHoldersSessionAndLock) {
  Relay relay(zookeeper.port());
  StartAgent("a/a1", {"--zk", relay.address(), "--session-timeout", "2s"});
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(4));
  const ChildProcess& rollout = StartRolloutAndBlockFirstNodeIn("reload");
  relay.ResetConnections();
  ASSERT_TRUE(WaitUntil([&] { return ListChildren("/locks/a").empty(); }));
  ResetHook("a/a1", "reload");
  ASSERT_TRUE(WaitForHook("a/a1", "health", "T2"));
  WaitForReconcile();
  EXPECT_THAT(ListSlotHolders(), ElementsAre("a/a1"));
  EXPECT_FALSE(ReadRoutingConfig("a/a1").gate.open);

  // The commit succeeds although another client holds the lock.
  EnqueueLockContender("a");
  relay.Heal();
  ASSERT_TRUE(WaitForHook("a/a1", "undrain", "T2"));
  ReleaseLock("a");
  ASSERT_TRUE(rollout.WaitForExit(0));
  EXPECT_THAT(ListNodesThatRanHook("reload", "T2"), SizeIs(4));
  ExpectAllServe("T2");
}

TEST_F(SlotRaces, WhenAllSessionsExpireNoSlotIsGrantedAndNoRouteIsRemoved) {
  Relay relay(zookeeper.port());
  for (const char* id : {"a/a1", "a/a2", "b/b1", "b/b2"}) {
    StartAgent(id, {"--zk", relay.address(), "--session-timeout", "2s"});
  }
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  for (const char* service : {"a", "b"}) EnqueueLockContender(service);
  const ChildProcess& rollout = StartRollout("T2");
  WaitForStagedAndReconcile("T2");
  relay.ResetConnections();
  for (const std::string& id : ListNodes()) {
    ASSERT_TRUE(WaitForZnodeData("/lockstep/presence/index/" + id, "(none)"));
  }
  for (const char* service : {"a", "b"}) ReleaseLock(service);

  const auto expect_no_progress = [&] {
    WaitForReconcile();
    EXPECT_THAT(ListSlotHolders(), IsEmpty());
    EXPECT_THAT(ListNodesServing("T1"), SizeIs(4));
    EXPECT_EQ(ReadZnodeData("/updated/index"), "T1");
    StringList absent_routed_nodes;
    const std::string path = "/lockstep/routes/index/b";
    const auto ignore_change = [](const std::string& /*node*/) {};
    RouteCodec codec;
    codec.ApplyHeader(Decode<RoutesHeader>(ReadZnodeData(path)), ignore_change);
    for (const std::string& name : ListChildren(path))
      codec.ApplyPage(name, Decode<RoutePage>(ReadZnodeData(fmt::format("{}/{}", path, name))),
                      ignore_change);
    for (const auto& [name, page] : codec.pages()) {
      for (const auto& [node, route] : page.nodes) {
        if (route.state == RouteState::kAbsent) absent_routed_nodes.push_back(node);
      }
    }
    EXPECT_THAT(absent_routed_nodes, testing::UnorderedElementsAre("b1", "b2"));
  };
  expect_no_progress();
  ASSERT_TRUE(
      ApplySpec(kPairServices, R"("absent_grace": "0s", "forget_after": "1ms")").WaitForExit(0));
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("b/b2").lost; }));
  expect_no_progress();

  ASSERT_TRUE(ApplySpec(kPairServices).WaitForExit(0));
  ASSERT_TRUE(StartLockstep({"pause", "index"}).WaitForExit(0));
  relay.Heal();
  for (const std::string& id : ListNodes()) ASSERT_TRUE(WaitUntilJoined(id));
  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(SlotRaces, AMaintenanceLockRevokesAnUnstartedSlotWithoutFailingTheNode) {
  StartAgent("a/a1", kLongSessionFlags);
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  const ChildProcess& rollout = StartRolloutWithUnstartedSlot();
  EnqueueLockContender("a");
  ASSERT_TRUE(WaitForZnodeData(kSlotPath, "(none)"));
  agent("a/a1").SendSignal(SIGCONT);

  ASSERT_TRUE(ApplySpec(kSingleService, R"("swap_timeout": "1ms")").WaitForExit(0));
  EXPECT_THAT(WaitForBlocker("lock").suggested_action,
              testing::HasSubstr("`lockstep status index`"));
  WaitForReconcile();
  EXPECT_THAT(ListSlotHolders(), IsEmpty());
  EXPECT_THAT(ListNodesServing("T1"), SizeIs(2));
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"), IsEmpty());

  ASSERT_TRUE(ApplySpec(kSingleService).WaitForExit(0));
  ReleaseLock("a");
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(SlotRaces, AnUnstartedSlotIsRevokedOnceTheFloorNeedsItsNode) {
  StartAgent("a/a1", kLongSessionFlags);
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(4, R"("min_capacity": "75%")"));
  const ChildProcess& rollout = StartRolloutWithUnstartedSlot();
  StopAgent("a/a4");
  ASSERT_TRUE(WaitForZnodeData(kSlotPath, "(none)"));
  agent("a/a1").SendSignal(SIGCONT);
  EXPECT_THAT(WaitForBlocker("min_capacity").nodes, ElementsAre("a/a4"));
  WaitForReconcile();
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"), IsEmpty());

  StartAgent("a/a4");
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(SlotRaces, AnAgentThatNeverBeginsItsSwapFailsWithoutClosing) {
  StartAgent("a/a1", kLongSessionFlags);
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  const ChildProcess& rollout = StartRolloutWithUnstartedSlot();
  ASSERT_TRUE(ApplySpec(kSingleService, R"("swap_timeout": "1ms")").WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(1, "did not begin the swap"));
  agent("a/a1").SendSignal(SIGCONT);
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"), IsEmpty());
  ExpectAllServe("T1");
}

TEST_F(SlotRaces, ALeaderThatDoesNotKnowItIsDeposedGrantsNothing) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2, kManualCanary));
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  WaitForStagedAndReconcile("T2");
  coordinator->SendSignal(SIGTERM);
  ASSERT_TRUE(coordinator->WaitForExit(0));
  ASSERT_TRUE(ResumeRollout().WaitForExit(0));

  // This leader grants the next slot as soon as its check passes.
  Relay relay(zookeeper.port());
  BlockHook(kCoordinatorId, "check");
  const ChildProcess& former_leader =
      StartCoordinator({"--zk", relay.address(), "--check", MakeCoordinatorHook("check")});
  ASSERT_TRUE(WaitForHook(kCoordinatorId, "check", "T2"));
  relay.DropReplies();
  CommitOp(zk::Op::Delete("/lockstep/election/" + ListChildren("/lockstep/election").at(0)));
  ResetHook(kCoordinatorId, "check");
  ASSERT_TRUE(former_leader.WaitForOutput("no longer leading"));
  EXPECT_THAT(ListSlotHolders(), IsEmpty());
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"), SizeIs(1));

  relay.Heal();
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

}  // namespace
}  // namespace lockstep::test
