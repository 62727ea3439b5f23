// Queue order under stale writes, crashes and failures.
#include <algorithm>
#include <csignal>
#include <set>

#include "tests/integration/programs/queue_fixture.h"
#include "tests/integration/programs/transaction_delayer.h"

namespace lockstep::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Not;
using testing::SizeIs;
using WriteResult = TransactionDelayer::Result;

// The transactions in which a1 and a2 take their slots can be delayed. a4 is the embedded leader.
class StaleSlotWrites : public QueueRollout {
 protected:
  void StartRolloutWithDelayedWrites(const LockSettings& lock_settings,
                                     const std::string& spec_fields = kZeroMinCapacity) {
    agent_flags["a/a1"] = {"--zk", a1_delayer.address(), "--session-timeout", "10m"};
    agent_flags["a/a2"] = {"--zk", a2_delayer.address(), "--session-timeout", "10m"};
    agent_flags["a/a4"] = kLongSessionFlags;
    ASSERT_NO_FATAL_FAILURE(DeployQueue(4, lock_settings, spec_fields));
    a1_delayer.DelayNextWriteTo("/updating/index/a/a1");
    a2_delayer.DelayNextWriteTo("/updating/index/a/a2");
    BlockVerifyHook({"a/a2", "a/a3", "a/a4"});
    rollout = &StartRollout("T2");
    ASSERT_TRUE(a1_delayer.WaitUntilIntercepted());
    UnblockVerifyHook({"a/a2"});
    ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a2").lock_permits > 0; }));
  }

  // Otherwise the leader's own write would be a second reason to refuse the delayed one.
  void SuspendEmbeddedLeader() {
    WaitForReconcile();
    agent("a/a4").SendSignal(SIGSTOP);
  }

  void FinishRollout() {
    agent("a/a4").SendSignal(SIGCONT);
    UnblockVerifyHook({"a/a3", "a/a4"});
    ASSERT_TRUE(rollout->WaitForExit(0));
    ExpectAllServe("T2");
  }

  TransactionDelayer a1_delayer{zookeeper.port()};
  TransactionDelayer a2_delayer{zookeeper.port()};
  ChildProcess* rollout = nullptr;
};

TEST_F(StaleSlotWrites, OnlyOneOfTwoHoldersGetsTheLastSlotOfTheQuota) {
  ASSERT_NO_FATAL_FAILURE(
      StartRolloutWithDelayedWrites({.max_parallel = 2}, R"("min_capacity": "75%")"));
  ASSERT_TRUE(a2_delayer.WaitUntilIntercepted());
  SuspendEmbeddedLeader();
  BlockHook("a/a2", "reload");
  ASSERT_EQ(Decode<SlotQuota>(ReadZnodeData("/lockstep/turns/index")).remaining_count, 1);
  ASSERT_EQ(a2_delayer.Release(), WriteResult::kCommitted);
  ASSERT_THAT(ListContenders(), ElementsAre("a/a1", "a/a2"));
  ASSERT_EQ(a1_delayer.Release(), WriteResult::kRefused);
  EXPECT_THAT(ListSlotHolders(), ElementsAre("a/a2"));

  ResetHook("a/a2", "reload");
  FinishRollout();
  EXPECT_EQ(GetPeakConcurrency(), 1);
}

TEST_F(StaleSlotWrites, AreRefusedAfterAPauseThatTheEmbeddedLeaderHasNotSeen) {
  ASSERT_NO_FATAL_FAILURE(StartRolloutWithDelayedWrites({.max_parallel = 2}));
  ASSERT_TRUE(a2_delayer.WaitUntilIntercepted());
  SuspendEmbeddedLeader();
  ASSERT_TRUE(StartLockstep({"pause", "index"}).WaitForExit(0));
  ASSERT_EQ(a2_delayer.Release(), WriteResult::kRefused);
  ASSERT_EQ(a1_delayer.Release(), WriteResult::kRefused);
  agent("a/a4").SendSignal(SIGCONT);
  WaitForReconcile();
  EXPECT_THAT(ListSlotHolders(), IsEmpty());
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"), IsEmpty());

  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  FinishRollout();
}

TEST_F(StaleSlotWrites, AreRefusedAfterANodeFailure) {
  ASSERT_NO_FATAL_FAILURE(StartRolloutWithDelayedWrites({.max_parallel = 2}));
  ASSERT_TRUE(a2_delayer.WaitUntilIntercepted());
  UnblockAndFailVerify("a/a3");
  ASSERT_TRUE(rollout->WaitForExit(1, "a/a3"));
  WaitForReconcile();
  ASSERT_EQ(a2_delayer.Release(), WriteResult::kRefused);
  ASSERT_EQ(a1_delayer.Release(), WriteResult::kRefused);
  ASSERT_TRUE(WaitUntil([&] { return ListContenders().empty(); }));
  EXPECT_THAT(ListSlotHolders(), IsEmpty());
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"), IsEmpty());
}

class StaleHolders : public StaleSlotWrites, public testing::WithParamInterface<LockSettings> {};

TEST_P(StaleHolders, GetNoSlotOnceTheLockHasANewHolder) {
  ASSERT_NO_FATAL_FAILURE(StartRolloutWithDelayedWrites(GetParam()));
  SuspendEmbeddedLeader();
  for (const std::string& name : ListChildren("/locks/a")) {
    if (!name.starts_with("a2,")) CommitOp(zk::Op::Delete("/locks/a/" + name));
  }
  // a2 has the lock now, but has not yet written the slot quota.
  ASSERT_TRUE(a2_delayer.WaitUntilIntercepted());
  ASSERT_EQ(a1_delayer.Release(), WriteResult::kRefused);
  EXPECT_THAT(ListSlotHolders(), IsEmpty());
  ASSERT_EQ(a2_delayer.Release(), WriteResult::kCommitted);
  FinishRollout();
  EXPECT_EQ(ListNodesThatRanHook("drain", "T2").at(0), "a2");
  EXPECT_EQ(GetPeakConcurrency(), 1);
}

TEST_P(StaleHolders, AHolderKilledBeforeItsSwapStartsItWithoutTheLock) {
  ASSERT_NO_FATAL_FAILURE(StartRolloutWithDelayedWrites(GetParam()));
  agent("a/a1").SendSignal(SIGSTOP);
  ASSERT_EQ(a1_delayer.Release(), WriteResult::kCommitted);
  KillAgent("a/a1");
  ASSERT_FALSE(ReadNodeRecord("a/a1").slot.value().started);
  for (const std::string& name : ListChildren("/locks/a")) {
    if (!name.starts_with("a2,")) CommitOp(zk::Op::Delete("/locks/a/" + name));
  }
  ASSERT_TRUE(WaitUntil([&] { return ListContenders() == StringList{"a/a2"}; }));

  StartAgent("a/a1");
  ASSERT_TRUE(WaitForHook("a/a1", "undrain", "T2"));
  ASSERT_TRUE(a2_delayer.WaitUntilIntercepted());
  ASSERT_NE(a2_delayer.Release(), WriteResult::kNoReply);
  FinishRollout();
  EXPECT_EQ(GetPeakConcurrency(), 1);
}

using QueueRaces = QueueLockKindTest;

TEST_P(QueueRaces, ACrashedHoldersSlotStillCountsAndItResumesWithoutTheLock) {
  agent_flags["a/a1"] = kShortSessionFlags;
  ASSERT_NO_FATAL_FAILURE(
      DeployQueue(4, GetParam(), R"("min_capacity": "0%", "absent_grace": "0s")"));
  const ChildProcess& rollout = StartRolloutAndBlockFirstReload();
  KillAgent("a/a1");
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a1").lost && !ListContenders().empty(); }));
  ASSERT_THAT(WaitForBlocker("swap_timeout").nodes, ElementsAre("a/a1"));
  WaitForReconcile();
  ASSERT_THAT(ListSlotHolders(), ElementsAre("a/a1"));
  ASSERT_THAT(ListNodesThatRanHook("drain", "T2"), ElementsAre("a1"));
  const ChildProcess& job = StartLockstep({"lock", "a", "--", "true"});
  ASSERT_TRUE(job.WaitForOutput("waiting for the lock a"));

  BlockHook("a/a1", "health");
  ResetHook("a/a1", "reload");
  StartAgent("a/a1");
  ASSERT_TRUE(WaitForHook("a/a1", "health", "T2"));
  EXPECT_THAT(ListContenders(), Not(Contains("a/a1")));
  ResetHook("a/a1", "health");
  ASSERT_TRUE(job.WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(0));
  EXPECT_EQ(GetPeakConcurrency(), 1);
  ExpectAllServe("T2");
}

TEST_P(QueueRaces, AFailureStopsTheQueueUntilTheNodeIsRetried) {
  ASSERT_NO_FATAL_FAILURE(DeployQueue(4, GetParam(), kZeroMinCapacity));
  const ChildProcess& rollout = StartRolloutAndBlockFirstReload();
  MakeHookFail("a/a1", "reload");
  fs::remove(GetHookMarkerPath("block", "a/a1", "reload"));
  ASSERT_TRUE(rollout.WaitForExit(1, "reload failed on T2"));
  WaitForReconcile();
  ASSERT_TRUE(WaitUntil([&] { return ListContenders().empty(); }));
  ASSERT_THAT(ListNodesThatRanHook("drain", "T2"), ElementsAre("a1"));
  EXPECT_THAT(ListNodesServing("T1"), SizeIs(3));
  EXPECT_THAT(WaitForBlocker("failure").nodes, ElementsAre("a/a1"));

  ResetHook("a/a1", "reload");
  ASSERT_TRUE(StartLockstep({"node", "retry", "a/a1"}).WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/updated/index", "T2"));
  ExpectAllServe("T2");
}

class FiftyAgents : public QueueLockKindTest {
 protected:
  static constexpr int kNodeCount = 50;
  const StringList session_flags{"--session-timeout", "2s"};

  // Returns the nodes that are blocked in their reload hooks.
  StringList ListNodesBlockedInReload() {
    std::set<std::string> ids;
    for (const std::string& node : ListNodesThatRanHook("reload", "T2")) {
      if (fs::exists(GetHookMarkerPath("block", "a/" + node, "reload"))) ids.insert("a/" + node);
    }
    return {ids.begin(), ids.end()};
  }

  void RestartAgent(const std::string& id) {
    KillAgent(id);
    ASSERT_TRUE(StartAgent(id, session_flags).WaitForOutput("joined"));
  }

  void RestartAfterSessionExpiry(const std::string& id) {
    KillAgent(id);
    ASSERT_TRUE(WaitForSessionExpiry(id));
    WaitForReconcile();
    ASSERT_TRUE(StartAgent(id, session_flags).WaitForOutput("joined"));
  }

  void SuspendUntilSessionExpiry(const std::string& id) {
    agent(id).SendSignal(SIGSTOP);
    ASSERT_TRUE(WaitForSessionExpiry(id));
    WaitForReconcile();
    agent(id).SendSignal(SIGCONT);
    ASSERT_TRUE(WaitUntilJoined(id));
  }
};

// Each fault is injected while max_parallel nodes are blocked in reload and others wait.
TEST_P(FiftyAgents, RollWithinMaxParallelWhileHoldersAndLeadersAreKilledAndSuspended) {
  const size_t max_parallel = GetParam().max_parallel;
  for (int number = 1; number <= kNodeCount; ++number)
    agent_flags["a/a" + std::to_string(number)] = session_flags;
  ASSERT_NO_FATAL_FAILURE(DeployQueue(kNodeCount, GetParam()));
  const std::string embedded_leader = GetEmbeddedLeader();
  for (const std::string& id : ListNodes()) BlockHook(id, "reload");
  const ChildProcess& rollout = StartRollout("T2");

  std::vector<std::function<void(const std::string&)>> fault_injectors{
      [&](const auto& id) { SuspendUntilSessionExpiry(id); },
      [&](const auto& id) { RestartAgent(id); },
      [&](const auto& id) { RestartAfterSessionExpiry(id); }};
  for (size_t remaining_count = kNodeCount; remaining_count > 0;) {
    ASSERT_TRUE(WaitUntil([&] {
      return ListNodesBlockedInReload().size() >= std::min(max_parallel, remaining_count);
    })) << remaining_count;
    const StringList blocked_nodes = ListNodesBlockedInReload();
    if (std::ranges::count(blocked_nodes, embedded_leader) > 0) {
      ASSERT_NO_FATAL_FAILURE(RestartAfterSessionExpiry(embedded_leader));
      ASSERT_NO_FATAL_FAILURE(SuspendUntilSessionExpiry(GetEmbeddedLeader()));
    } else if (!fault_injectors.empty()) {
      ASSERT_NO_FATAL_FAILURE(fault_injectors.back()(blocked_nodes.front()));
      fault_injectors.pop_back();
    }
    for (const std::string& id : blocked_nodes) ResetHook(id, "reload");
    remaining_count -= blocked_nodes.size();
  }
  ASSERT_TRUE(rollout.WaitForExit(0));
  EXPECT_THAT(fault_injectors, IsEmpty());
  EXPECT_EQ(GetPeakConcurrency(), max_parallel);
  ExpectAllServe("T2");
}

const auto kSinglePermitLocks =
    testing::Values(LockSettings{"sequential"}, LockSettings{"exclusive"});
INSTANTIATE_TEST_SUITE_P(Locks, StaleHolders, kSinglePermitLocks);
INSTANTIATE_TEST_SUITE_P(Locks, QueueRaces, kSinglePermitLocks);
INSTANTIATE_TEST_SUITE_P(Locks, FiftyAgents,
                         testing::Values(LockSettings{"sequential", 4}, LockSettings{"exclusive"}));

}  // namespace
}  // namespace lockstep::test
