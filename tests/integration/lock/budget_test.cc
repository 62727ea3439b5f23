// `lockstep lock SERVICE` and rollouts share the service's budget, which is its max_parallel.
#include <algorithm>

#include "common/zookeeper/lock_queue.h"
#include "tests/integration/lock/fixture.h"

namespace lockstep::test {
namespace {

class LockBudget : public LockCommand {
 protected:
  void ApplySpec(const std::string& services, const std::string& dataset = "index") {
    ASSERT_TRUE(StartLockstep({"apply", WriteSpec(services, "", dataset)}).WaitForExit(0));
  }

  ChildProcess& TryLock(const std::string& lock_name,
                        const std::string& option = "--kind=sequential") {
    return StartLockstep({"lock", lock_name, option, "--timeout", "0s", "--", "true"});
  }
};

TEST_F(LockBudget, IsTheSmallestOfTheDatasetsAndCannotBeOverridden) {
  ApplySpec(R"("b": {"max_parallel": 3})");
  ApplySpec(R"("b": {"max_parallel": "50%"})", "rules");
  for (const char* node : {"b1", "b2", "b3", "b4"}) {
    CommitOp(zk::Op::Create(std::string("/lockstep/nodes/rules/b/") + node, Encode(NodeRecord())));
  }
  EXPECT_TRUE(TryLock("b", "--permits=3").WaitForExit(2, "max_parallel is 2"));
  EXPECT_TRUE(TryLock("b", "--kind=exclusive").WaitForExit(2, "lock is sequential"));
  EXPECT_TRUE(TryLock("b", "--permits=2").WaitForExit(0));
  for (const char* job : {"1", "2"}) {
    StartJob(job, {"b"});
    ASSERT_TRUE(WaitForJobStart(job));
  }
  EXPECT_TRUE(TryLock("b").WaitForExit(1, "did not get"));
}

TEST_F(LockBudget, AWaiterAcquiresOnceTheBudgetIsRaised) {
  ApplySpec(R"("b": {})");
  StartJob("1", {"b"});
  ASSERT_TRUE(WaitForJobStart("1"));
  ASSERT_TRUE(StartJob("2", {"b"}).WaitForOutput("waiting"));
  ApplySpec(R"("b": {"max_parallel": 2})");
  EXPECT_TRUE(WaitForJobStart("2"));
}

TEST_F(LockBudget, IsSeparateForEachShard) {
  ApplySpec(R"("b": {"shards": 2})");
  EXPECT_TRUE(TryLock("b").WaitForExit(2, "b@0"));
  EXPECT_TRUE(TryLock("b@0", "--permits=2").WaitForExit(2, "max_parallel is 1"));
  StartJob("j", {"b@0"});
  ASSERT_TRUE(WaitForJobStart("j"));
  EXPECT_TRUE(TryLock("b@1").WaitForExit(0));
}

TEST_F(LockBudget, RolloutWaitsForMaintenance) {
  Deploy(R"("b": {})", {{"b", 2}});
  StartJob("j", {"b"});
  ASSERT_TRUE(WaitForJobStart("j"));
  ChildProcess& rollout = StartRollout("T2");
  for (const char* id : {"b/b1", "b/b2"}) {
    ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord(id).staged == "T2"; }));
  }
  EXPECT_TRUE(StartLockstep({"lock", "b", "--timeout", "300ms", "--", "true"}).WaitForExit(1));
  FinishJob("j");
  ASSERT_TRUE(rollout.WaitForExit(0));
  const StringList journal = ReadJournal();
  const auto is_drain = [](const std::string& line) { return line.find("drain") != line.npos; };
  EXPECT_LT(std::ranges::find(journal, std::string_view("end j")),
            std::ranges::find_if(journal, is_drain));
}

TEST_F(LockBudget, CrashedAgentsSlotCountsUntilItHasFinished) {
  Deploy(R"("b": {})", {{"b", 2}});
  for (const char* id : {"b/b1", "b/b2"}) BlockHook(id, "reload");
  ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitUntil([&] { return !ListChildren("/locks/b").empty(); }));
  const std::string node = ListChildren("/updating/index/b").at(0);
  ASSERT_TRUE(WaitForHook("b/" + node, "reload", "T2"));
  EXPECT_TRUE(TryLock("b").WaitForExit(1, "behind index b/" + node));

  KillAgent("b/" + node);
  ASSERT_TRUE(WaitUntil([&] { return ListChildren("/locks/b").empty(); }));
  ASSERT_TRUE(StartJob("j", {"b"}).WaitForOutput("behind the slot of index b/" + node));
  for (const char* id : {"b/b1", "b/b2"}) ResetHook(id, "reload");
  StartAgent("b/" + node);
  ASSERT_TRUE(WaitForJobStart("j"));
  EXPECT_EQ(ReadZnodeData("/data/index/b/" + node), "T2");
  FinishJob("j");
  EXPECT_TRUE(rollout.WaitForExit(0));
}

TEST_F(LockBudget, RequeuesBehindTheAgentWhoseSlotItWaitsFor) {
  ApplySpec(R"("b": {})");
  CommitOp(zk::Op::Create("/updating/index/b/b1", "T2"));
  ASSERT_TRUE(StartJob("j", {"b"}).WaitForOutput("behind the slot of index b/b1"));
  const std::string agent_znode_name = "b1,index@1-lock-0000000001";
  CommitOp(zk::Op::Create("/locks/b/b1,index@1-lock-", "", zk::Op::Mode::kEphemeralSequential));
  ASSERT_TRUE(WaitUntil(
      [&] { return zk::SortContenders(ListChildren("/locks/b")).at(0) == agent_znode_name; }));
  EXPECT_TRUE(ReadJournal().empty());
  CommitOp(zk::Op::Delete("/updating/index/b/b1"));
  CommitOp(zk::Op::Delete("/locks/b/" + agent_znode_name));
  EXPECT_TRUE(WaitForJobStart("j"));
}

}  // namespace
}  // namespace lockstep::test
