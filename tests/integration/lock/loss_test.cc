// The command and its children end before the lock can pass to another contender.
#include <csignal>

#include "tests/integration/lock/fixture.h"
#include "tests/support/relay.h"

namespace lockstep::test {
namespace {

using testing::ElementsAre;

class LockLoss : public LockCommand {
 protected:
  void SetUp() override {
    holder = &StartJob("holder", {"x", "--zk", relay.address(), "--session-timeout", "3s"});
    ASSERT_TRUE(WaitForJobStart("holder"));
    ASSERT_TRUE(StartJob("next", {"x"}).WaitForOutput("waiting"));
  }

  void ExpectNextJobStartsWithoutOverlap() {
    ASSERT_TRUE(WaitForJobStart("next"));
    EXPECT_THAT(ReadJournal(), ElementsAre("start holder", "start next"));
  }

  Relay relay{zookeeper.port()};
  ChildProcess* holder = nullptr;
};

TEST_F(LockLoss, HolderIsPartitioned) {
  relay.Partition();
  ExpectNextJobStartsWithoutOverlap();
  EXPECT_TRUE(holder->WaitForExit(3, "lost the lock x"));
}

TEST_F(LockLoss, HolderConnectionIsReset) {
  relay.ResetConnections();
  ExpectNextJobStartsWithoutOverlap();
  EXPECT_TRUE(holder->WaitForExit(3, "lost the lock x"));
}

TEST_F(LockLoss, HolderIsKilled) {
  ::kill(holder->pid(), SIGKILL);
  ExpectNextJobStartsWithoutOverlap();
}

TEST_F(LockLoss, HolderProcessGroupIsKilled) {
  holder->SendSignal(SIGKILL);
  ExpectNextJobStartsWithoutOverlap();
}

TEST_F(LockLoss, HolderIsSuspended) {
  ::kill(holder->pid(), SIGSTOP);
  ExpectNextJobStartsWithoutOverlap();
  ::kill(holder->pid(), SIGCONT);
  EXPECT_TRUE(holder->WaitForExit(3, "lost the lock x"));
}

TEST_F(LockLoss, GuardProcessIsKilled) {
  const std::string pid = std::to_string(holder->pid());
  ::kill(std::stoi(ReadFileOrEmpty(fs::path("/proc") / pid / "task" / pid / "children")), SIGKILL);
  ExpectNextJobStartsWithoutOverlap();
  EXPECT_TRUE(holder->WaitForExit(1, "guards the command"));
}

// The next contender already has the lock, so the command can only be killed as soon as possible.
TEST_F(LockLoss, HolderZnodeIsDeleted) {
  for (const std::string& name : ListChildren("/locks/x")) {
    if (name.ends_with("0000000000")) CommitOp(zk::Op::Delete("/locks/x/" + name));
  }
  EXPECT_TRUE(holder->WaitForExit(3, "lost the lock x, so the command was killed"));
  EXPECT_FALSE(IsJobRunning("holder"));
}

TEST_F(LockCommand, SurvivesABriefDisconnectionAndRenewsItsLease) {
  Relay relay(zookeeper.port());
  ChildProcess& holder =
      StartJob("holder", {"x", "--zk", relay.address(), "--session-timeout", "4s"});
  ASSERT_TRUE(WaitForJobStart("holder"));
  relay.ResetConnections();
  relay.Heal();
  EXPECT_TRUE(StartJob("late", {"x", "--timeout", "4s"}).WaitForExit(1, "did not get"));
  FinishJob("holder");
  EXPECT_TRUE(holder.WaitForExit(0));
}

TEST_F(LockCommand, RunsNothingWithoutZooKeeper) {
  zookeeper.Kill();
  EXPECT_TRUE(StartJob("j", {"x", "--timeout", "0s"}).WaitForExit(3, "cannot reach ZooKeeper"));
  EXPECT_TRUE(ReadJournal().empty());
}

}  // namespace
}  // namespace lockstep::test
