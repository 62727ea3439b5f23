// The guarantees of zk::Lock, for each kind.
#include <algorithm>
#include <deque>
#include <random>

#include "common/zookeeper/lock.h"
#include "tests/integration/zookeeper/fixture.h"

namespace lockstep::zk {

// GoogleTest uses this in the names of the parameterized tests.
void PrintTo(LockKind kind, std::ostream* out) {
  *out << (kind == LockKind::kExclusive ? "Exclusive" : "Sequential");
}

namespace {

constexpr const char* kLockPath = "/locks/one";

class LockKindTest : public ZooKeeperTest, public testing::WithParamInterface<LockKind> {
 protected:
  struct LockUser {
    RelayedClient& relayed_client;
    std::unique_ptr<Lock> lock;
    int change_count = 0;
  };

  // Every test checks on every change that there is one holder at most.
  LockUser& AddUser(const std::string& owner, Duration session_timeout = kLongSessionTimeout,
                    LockKind kind = GetParam()) {
    LockUser& user = users_.emplace_back(LockUser{Connect(session_timeout)});
    user.lock = MakeLock(kind, loop_, user.relayed_client, kLockPath, owner, [this, &user] {
      ++user.change_count;
      EXPECT_LE(CountHolders(), max_holder_count_);
    });
    return user;
  }

  LockUser& AddAndAcquire(const std::string& owner,
                          Duration session_timeout = kLongSessionTimeout) {
    LockUser& user = AddUser(owner, session_timeout);
    user.lock->Acquire(1, "description of " + owner);
    WaitUntilIdle();
    return user;
  }

  [[nodiscard]] int64_t CountHolders() const {
    return std::ranges::count_if(users_, [](const LockUser& user) { return user.lock->held(); });
  }

  void ExpectReleaseLeavesNoZnode() {
    for (LockUser& user : users_) user.lock->Release();
    WaitUntilIdle();
    EXPECT_EQ(ListChildren(kLockPath), Names{});
  }

  std::deque<LockUser> users_;
  int max_holder_count_ = 1;
};

INSTANTIATE_TEST_SUITE_P(Lock, LockKindTest,
                         testing::Values(LockKind::kSequential, LockKind::kExclusive));

TEST_P(LockKindTest, EachContenderAcquiresWithAGreaterTokenAndItsOwnZnode) {
  for (const char* owner : {"a", "b", "c", "d"}) AddAndAcquire(owner);
  int64_t token = 0;
  for (size_t iteration = 0; iteration < users_.size(); ++iteration) {
    ASSERT_EQ(CountHolders(), 1);
    Lock& lock = *std::ranges::find_if(users_, [](auto& user) { return user.lock->held(); })->lock;
    EXPECT_GT(lock.fencing_token(), std::exchange(token, lock.fencing_token()));
    const std::string znode_path = lock.znode_path();
    EXPECT_TRUE(Get(admin_, znode_path).znode.data.starts_with("description of "));
    lock.Release();
    EXPECT_EQ(lock.fencing_token(), 0);
    WaitUntilIdle();
    EXPECT_EQ(Commit(admin_, {Op::Check(znode_path)}).code, Code::kNoNode);
  }
  // The sequence starts again under a new parent, but not the token.
  CommitAsAdmin({Op::Delete(kLockPath)});
  EXPECT_GT(AddAndAcquire("e").lock->fencing_token(), token);
}

TEST_P(LockKindTest, TimeoutCancelsAWaiterButNeverAHolder) {
  LockUser& holder = AddUser("a");
  holder.lock->Acquire(1, "", Duration::zero());
  RunLoopUntil([&] { return holder.lock->held(); });
  const Names holder_znodes = ListChildren(kLockPath);

  LockUser& waiter = AddUser("b");
  for (const Duration timeout : {Duration(0), Duration(50)}) {
    const Instant start_time = loop_.Now();
    waiter.lock->Acquire(1, "", timeout);
    EXPECT_FALSE(waiter.lock->timed_out());
    RunLoopUntil([&] { return waiter.lock->timed_out(); });
    EXPECT_GE(loop_.Now() - start_time, timeout);
    WaitUntilIdle();
    EXPECT_EQ(ListChildren(kLockPath), holder_znodes);
  }
  Disconnect(waiter.relayed_client);
  waiter.lock->Acquire(1, "", Duration(10));
  RunLoopUntil([&] { return waiter.lock->timed_out(); });
  EXPECT_TRUE(holder.lock->held());
}

TEST_P(LockKindTest, CancelledWaiterNeverHoldsAndAdmitsNoOtherWaiter) {
  LockUser& holder = AddAndAcquire("a");
  LockUser& cancelled = AddAndAcquire("b");
  LockUser& last = AddAndAcquire("c");
  EXPECT_TRUE(cancelled.lock->waiting());
  cancelled.lock->Release();
  WaitUntilIdle();
  holder.lock->Release();
  WaitUntilIdle();
  EXPECT_TRUE(last.lock->held());
  ExpectReleaseLeavesNoZnode();
}

TEST_P(LockKindTest, HolderIsNotifiedThatItsZnodeWasDeleted) {
  LockUser& holder = AddAndAcquire("a");
  LockUser& next = AddAndAcquire("b");
  max_holder_count_ = 2;  // The next contender may be notified first.
  // Changing the znode's data fires the holder's watch, which is set only after a delay.
  for (const int initial_count = holder.relayed_client.notification_count;
       holder.relayed_client.notification_count == initial_count;) {
    CommitAsAdmin({Op::Set(holder.lock->znode_path(), "edited")});
    WaitUntilIdle();
  }
  const int change_count = holder.change_count;
  const int64_t token = holder.lock->fencing_token();
  CommitAsAdmin({Op::Delete(holder.lock->znode_path())});
  WaitUntilIdle();
  EXPECT_GT(holder.change_count, change_count);
  EXPECT_NE(holder.lock->fencing_token(), token);
  EXPECT_EQ(CountHolders(), 1);
  EXPECT_GT(std::max(holder.lock->fencing_token(), next.lock->fencing_token()), token);
  ExpectReleaseLeavesNoZnode();
}

TEST_P(LockKindTest, HolderIsNotifiedOfADeletionRightAfterAcquiring) {
  LockUser& holder = AddAndAcquire("a");
  const int64_t token = holder.lock->fencing_token();
  CommitAsAdmin({Op::Delete(holder.lock->znode_path())});
  RunLoopUntil([&] { return holder.lock->fencing_token() > token; });
  ExpectReleaseLeavesNoZnode();
}

TEST_P(LockKindTest, PartitionedHolderStopsBeforeTheNextStartsAndContendsAgain) {
  LockUser& partitioned_holder = AddAndAcquire("a", kShortSessionTimeout * 2);
  LockUser& next = AddAndAcquire("b");
  const int64_t token = partitioned_holder.lock->fencing_token();
  partitioned_holder.relayed_client.relay.Partition();
  RunLoopUntil([&] { return next.lock->held(); });
  EXPECT_GT(next.lock->fencing_token(), token);
  partitioned_holder.relayed_client.relay.Heal();
  RunLoopUntil([&] { return partitioned_holder.lock->waiting(); });
  next.lock->Release();
  RunLoopUntil([&] { return partitioned_holder.lock->held(); });
}

TEST_P(LockKindTest, LostReplyLeavesNoOrphan) {
  SendRequest([&](ReplyCallback done) { admin_.CreatePath(kLockPath, std::move(done)); });
  LockUser& user = AddUser("a");
  for (const bool keeps_request : {false, true}) {
    user.relayed_client.relay.DropReplies();
    user.lock->Acquire(1);
    RunLoopUntil([&] { return !ListChildren(kLockPath).empty(); });
    Disconnect(user.relayed_client);
    if (!keeps_request) user.lock->Release();
    RestoreConnection(user.relayed_client);
    WaitUntilIdle();
    EXPECT_EQ(user.lock->held(), keeps_request);
    ExpectReleaseLeavesNoZnode();
  }
}

TEST_P(LockKindTest, LostReleaseIsRepeated) {
  LockUser& holder = AddAndAcquire("a");
  LockUser& next = AddAndAcquire("b");
  holder.relayed_client.relay.Partition();
  holder.lock->Release();
  Exists("/");  // Runs the loop, so that the release is sent.
  Disconnect(holder.relayed_client);
  RestoreConnection(holder.relayed_client);
  WaitUntilIdle();
  EXPECT_TRUE(next.lock->held());
  ExpectReleaseLeavesNoZnode();
}

TEST_P(LockKindTest, RestartedOwnerReplacesItsEarlierSessionAtOnce) {
  LockUser& crashed = AddAndAcquire("a");
  LockUser& other = AddAndAcquire("b");
  Disconnect(crashed.relayed_client);
  LockUser& restarted = AddAndAcquire("a");
  EXPECT_EQ(CountHolders(), 1);
  other.lock->Release();
  WaitUntilIdle();
  EXPECT_TRUE(restarted.lock->held());
  ExpectReleaseLeavesNoZnode();
}

TEST_P(LockKindTest, ExcludesTheOtherKindWhateverItsPermits) {
  const bool is_exclusive = GetParam() == LockKind::kExclusive;
  LockUser& first = AddAndAcquire("a");
  LockUser& other = AddUser("b", kLongSessionTimeout,
                            is_exclusive ? LockKind::kSequential : LockKind::kExclusive);
  other.lock->Acquire(3);
  WaitUntilIdle();
  EXPECT_TRUE(other.lock->waiting());
  first.lock->Release();
  WaitUntilIdle();
  EXPECT_TRUE(other.lock->held());
}

TEST_P(LockKindTest, OneHolderUnderRandomChurn) {
  for (const char* owner : {"a", "b", "c", "d"}) AddUser(owner, kShortSessionTimeout * 2);
  for (unsigned seed = 1; seed <= 5; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    for (int step = 0; step < 150; ++step) {
      LockUser& user = users_[random() % users_.size()];
      const auto action = random() % 40;
      if (action < 14) user.lock->Release();
      if (action >= 10 && action < 30) user.lock->Acquire(1);
      if (action == 30) user.relayed_client.relay.ResetConnections();
      if (action == 31) user.relayed_client.relay.DropReplies();
      if (action > 31) user.relayed_client.relay.Heal();
      if (random() % 2 == 0) Exists("/");  // Runs the loop, so that the locks make progress.
    }
    for (LockUser& user : users_) user.relayed_client.relay.Heal();
    for (LockUser& user : users_)
      RunLoopUntil(
          [&] { return user.relayed_client.connected() && Get(user.relayed_client, "/").ok(); });
    users_.front().lock->Acquire(1);
    RunLoopUntil([&] { return CountHolders() == 1; });
  }
  ExpectReleaseLeavesNoZnode();
}

}  // namespace
}  // namespace lockstep::zk
