#include "common/zookeeper/sequential_lock.h"

#include <algorithm>
#include <deque>
#include <random>

#include "tests/integration/zookeeper/fixture.h"

namespace lockstep::zk {
namespace {

constexpr const char* kQueuePath = "/locks/one";

TEST(QueueOrderTest, SortsBySequenceAndSkipsForeignNames) {
  EXPECT_EQ(SortContenders({"a@1-lock-0000000010", "readme", "x-lock-", "x-lock-7z",
                            "x-lock-9999999999", "z-lock-1@2-lock-0000000009"}),
            (Names{"z-lock-1@2-lock-0000000009", "a@1-lock-0000000010"}));
}

TEST(QueueOrderTest, SurvivesOverflowWhateverTheListingOrder) {
  for (const Names& queue :
       {Names{"c@1-lock-2147483646", "b@1-lock-2147483647", "a@1-lock--2147483648"},
        Names{"c@1-lock--000000001", "b@1-lock-0000000000", "a@1-lock-0000000001"}}) {
    Names listing(queue.rbegin(), queue.rend());
    do {
      EXPECT_EQ(SortContenders(listing), queue);
    } while (std::ranges::next_permutation(listing).found);
  }
}

struct Contender {
  Contender(Loop& loop, RelayedClient& client, const std::string& name, Duration self_watch_delay,
            const Task& check_holder_count)
      : relayed_client(client),
        owner(name),
        lock(
            loop, client, kQueuePath, name,
            [this, check_holder_count] {
              check_holder_count();
              on_change();
            },
            LockKind::kSequential, self_watch_delay) {}

  RelayedClient& relayed_client;
  std::string owner;
  Task on_change = [] {};
  SequentialLock lock;
};

class LockTest : public ZooKeeperTest {
 protected:
  // Every test checks the number of holders on every change.
  Contender& AddContender(const std::string& owner,
                          Duration session_timeout = kLongSessionTimeout) {
    return contenders_.emplace_back(
        loop_, Connect(session_timeout), owner, self_watch_delay_,
        [this] { EXPECT_LE(GetHolderInitials().size(), permit_count_); });
  }

  Contender& AddAndAcquire(const std::string& owner,
                           Duration session_timeout = kLongSessionTimeout) {
    Contender& contender = AddContender(owner, session_timeout);
    contender.lock.Acquire(permit_count_);
    WaitUntilIdle();
    return contender;
  }

  // Zero means that no request waits for a timer, so WaitUntilIdle() covers all of them.
  Duration self_watch_delay_{};

  // Adds `count` contenders named "a", "b" and so on, which call Acquire() in that order.
  void AddAndAcquireMany(int permit_count, int count) {
    permit_count_ = permit_count;
    for (int i = 0; i < count; ++i) AddAndAcquire(std::string(1, static_cast<char>('a' + i)));
  }

  SequentialLock& GetLock(char owner) { return contenders_.at(owner - 'a').lock; }

  // This and ReadQueue() return the first letter of each owner.
  [[nodiscard]] std::string GetHolderInitials() const {
    std::string owners;
    for (const Contender& contender : contenders_) {
      if (contender.lock.held()) owners += contender.owner.front();
    }
    return owners;
  }

  std::string GetHoldersWhenIdle() {
    WaitUntilIdle();
    return GetHolderInitials();
  }

  std::string ReadQueue() {
    std::string owners;
    for (const std::string& name : SortContenders(ListChildren(kQueuePath))) owners += name.front();
    return owners;
  }

  [[nodiscard]] int SumCounter(int RelayedClient::* counter) const {
    int sum = 0;
    for (const RelayedClient& relayed_client : relayed_clients_) sum += relayed_client.*counter;
    return sum;
  }

  int permit_count_ = 1;
  std::deque<Contender> contenders_;
};

class PermitsTest : public LockTest, public testing::WithParamInterface<int> {};
INSTANTIATE_TEST_SUITE_P(Lock, PermitsTest, testing::Values(1, 3),
                         testing::PrintToStringParamName());

TEST_P(PermitsTest, AnyReleaseAdmitsTheNextWaiterWithBoundedNotifications) {
  constexpr int kContenderCount = 20;
  AddAndAcquireMany(GetParam(), kContenderCount);
  std::string holders = std::string("abc").substr(0, permit_count_);
  for (int next_index = permit_count_; next_index < kContenderCount; ++next_index) {
    ASSERT_EQ(GetHolderInitials(), holders);
    const int notification_count_before = SumCounter(&RelayedClient::notification_count);
    const int request_count_before = SumCounter(&RelayedClient::request_count);
    const int releaser_index = next_index % permit_count_;
    GetLock(holders[releaser_index]).Release();
    holders.erase(releaser_index, 1).push_back(static_cast<char>('a' + next_index));
    WaitUntilIdle();
    // One notification and one request are for a holder's watch on its own znode.
    EXPECT_LE(SumCounter(&RelayedClient::notification_count) - notification_count_before,
              permit_count_ == 1 ? 2 : 3);
    EXPECT_LE(SumCounter(&RelayedClient::request_count) - request_count_before,
              permit_count_ == 1 ? 3 : 7);
  }
  EXPECT_EQ(GetHolderInitials(), holders);
}

TEST_P(PermitsTest, NeverTooManyHoldersUnderRandomChurn) {
  permit_count_ = GetParam();
  self_watch_delay_ = std::chrono::hours(1);  // No waiter may depend on a holder's delayed write.
  for (const char* owner : {"a", "b", "c", "d", "e", "f"})
    AddContender(owner, kShortSessionTimeout * 2);
  for (unsigned seed = 1; seed <= 10; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    for (int step = 0; step < 100; ++step) {
      Contender& contender = contenders_[random() % contenders_.size()];
      const auto action = random() % 40;
      if (action < 14) contender.lock.Release();
      if (action >= 10 && action < 30) contender.lock.Acquire(permit_count_);
      if (action == 30) contender.relayed_client.relay.ResetConnections();
      if (action == 31) contender.relayed_client.relay.DropReplies();
      if (action > 31) contender.relayed_client.relay.Heal();
      if (random() % 2 == 0) Exists("/");  // Runs the loop, so that the locks make progress.
    }
    for (Contender& contender : contenders_) contender.relayed_client.relay.Heal();
    for (Contender& contender : contenders_)
      RunLoopUntil([&] {
        return contender.relayed_client.connected() && Get(contender.relayed_client, "/").ok();
      });
    WaitUntilIdle();
    std::string expected_holders = ReadQueue().substr(0, permit_count_);
    std::ranges::sort(expected_holders);
    ASSERT_EQ(GetHolderInitials(), expected_holders);
  }
  for (Contender& contender : contenders_) contender.lock.Release();
  WaitUntilIdle();
  EXPECT_EQ(ReadQueue(), "");
}

TEST_P(PermitsTest, AcquireRightAfterReleaseGoesToTheBack) {
  AddAndAcquireMany(GetParam(), GetParam() + 2);
  Contender& reacquirer = contenders_[permit_count_];
  // Even at the moment of getting a permit, when a request is still in flight.
  bool is_first_change = true;
  reacquirer.on_change = [&] {
    if (!std::exchange(is_first_change, false)) return;
    reacquirer.lock.Release();
    reacquirer.lock.Acquire(permit_count_);
  };
  GetLock('a').Release();
  GetLock('a').Acquire(permit_count_);
  EXPECT_FALSE(GetLock('a').held());
  EXPECT_EQ(GetHoldersWhenIdle(), permit_count_ == 1 ? "c" : "bce");
  EXPECT_EQ(ReadQueue().size(), contenders_.size());
}

TEST_F(LockTest, ContendedLockIsFifoWithOneNotificationPerAcquisition) {
  constexpr int kAcquisitionCount = 100;
  AddAndAcquireMany(1, 5);
  std::string acquisitions;
  std::pair<int, int> halfway_counts;
  for (Contender& contender : contenders_) {
    contender.on_change = [&] {
      if (!contender.lock.held() || acquisitions.size() == kAcquisitionCount) return;
      acquisitions += contender.owner;
      if (acquisitions.size() == kAcquisitionCount / 2)
        halfway_counts = {SumCounter(&RelayedClient::notification_count),
                          SumCounter(&RelayedClient::request_count)};
      contender.lock.Release();
      contender.lock.Acquire(1);
    };
  }
  contenders_.front().on_change();
  RunLoopUntil([&] { return acquisitions.size() == kAcquisitionCount; });
  for (int iteration = 0; iteration < kAcquisitionCount; ++iteration)
    ASSERT_EQ(acquisitions[iteration], 'a' + iteration % 5) << acquisitions;
  // The margin is for a contender that got the lock before its watch was set.
  EXPECT_LE(SumCounter(&RelayedClient::notification_count) - halfway_counts.first,
            kAcquisitionCount / 2 + 5);
  EXPECT_LE(SumCounter(&RelayedClient::request_count) - halfway_counts.second,
            3 * kAcquisitionCount / 2 + 10);
}

TEST_F(LockTest, DeletedWaiterNeverHoldsAndGoesToTheBack) {
  AddAndAcquireMany(1, 3);
  CommitAsAdmin({Op::Delete(GetLock('b').znode_path())});
  WaitUntilIdle();
  GetLock('a').Release();
  EXPECT_EQ(GetHoldersWhenIdle(), "c");
  EXPECT_EQ(ReadQueue(), "cb");
}

TEST_F(LockTest, RejoinThatNeverArrivedStillGoesToTheBack) {
  AddAndAcquireMany(1, 2);
  RelayedClient& relayed_client = contenders_.front().relayed_client;
  relayed_client.relay.Partition();
  GetLock('a').Release();
  GetLock('a').Acquire(1);
  Disconnect(relayed_client);
  RestoreConnection(relayed_client);
  EXPECT_EQ(GetHoldersWhenIdle(), "b");
  EXPECT_EQ(ReadQueue(), "ba");
}

TEST_F(LockTest, CancelledWaitersNeitherAdmitNorBlockOthers) {
  AddAndAcquireMany(2, 8);
  GetLock('c').Release();
  GetLock('e').Release();
  EXPECT_EQ(GetHoldersWhenIdle(), "ab");
  GetLock('b').Release();
  EXPECT_EQ(GetHoldersWhenIdle(), "ad");
  GetLock('a').Release();
  GetLock('d').Release();
  GetLock('f').Release();
  EXPECT_EQ(GetHoldersWhenIdle(), "gh");
}

TEST_F(LockTest, ABriefHoldCostsThreeRequests) {
  self_watch_delay_ = std::chrono::hours(1);
  AddAndAcquireMany(2, 1);
  const int request_count_before = SumCounter(&RelayedClient::request_count);
  AddAndAcquire("b").lock.Release();
  WaitUntilIdle();
  EXPECT_EQ(SumCounter(&RelayedClient::request_count) - request_count_before, 3);
}

TEST_F(LockTest, NumberOfPermitsCanChange) {
  self_watch_delay_ = SequentialLock::kSelfWatchDelay;
  const auto set_permits = [&](int permit_count) {
    for (Contender& contender : contenders_) contender.lock.Acquire(permit_count);
  };
  AddAndAcquireMany(0, 1);
  EXPECT_EQ(GetHolderInitials(), "");
  set_permits(permit_count_ = 3);
  for (const char* owner : {"b", "c", "d"}) AddAndAcquire(owner);
  EXPECT_EQ(GetHolderInitials(), "abc");

  set_permits(2);
  GetLock('a').Release();
  EXPECT_EQ(GetHoldersWhenIdle(), "bc");
  GetLock('b').Release();
  RunLoopUntil([&] { return GetHolderInitials() == "cd"; });
}

TEST_F(LockTest, LostCreateReplyLeavesNoDuplicateOrOrphan) {
  AddAndAcquireMany(1, 1);
  Contender& staying = AddContender("b");
  Contender& leaving = AddContender("c");
  for (Contender* contender : {&staying, &leaving}) {
    contender->relayed_client.relay.DropReplies();
    contender->lock.Acquire(1);
    RunLoopUntil([&] { return ReadQueue().ends_with(contender->owner); });
    Disconnect(contender->relayed_client);
  }
  AddAndAcquire("d");
  leaving.lock.Release();
  RestoreConnection(staying.relayed_client);
  RestoreConnection(leaving.relayed_client);
  EXPECT_EQ(GetHoldersWhenIdle(), "a");
  EXPECT_EQ(ReadQueue(), "abd");
  GetLock('a').Release();
  EXPECT_EQ(GetHoldersWhenIdle(), "b");
}

TEST_F(LockTest, DisconnectionSuspendsHoldingAndDefersRelease) {
  AddAndAcquireMany(1, 2);
  RelayedClient& relayed_client = contenders_.front().relayed_client;
  Disconnect(relayed_client);
  EXPECT_EQ(GetHoldersWhenIdle(), "");
  RestoreConnection(relayed_client);
  EXPECT_EQ(GetHoldersWhenIdle(), "a");

  Disconnect(relayed_client);
  GetLock('a').Release();
  EXPECT_EQ(GetHoldersWhenIdle(), "");
  RestoreConnection(relayed_client);
  EXPECT_EQ(GetHoldersWhenIdle(), "b");
  EXPECT_EQ(ReadQueue(), "b");
}

TEST_F(LockTest, PartitionedHolderStopsBeforeTheNextStartsAndRejoinsLast) {
  Contender& partitioned_holder = AddAndAcquire("a", kShortSessionTimeout * 2);
  AddAndAcquire("b");
  ASSERT_EQ(GetHolderInitials(), "a");
  const std::string holder_znode_path = partitioned_holder.lock.znode_path();
  partitioned_holder.relayed_client.relay.Partition();
  RunLoopUntil([&] { return GetLock('b').held(); });
  EXPECT_EQ(Commit(admin_, {Op::Check(holder_znode_path)}).code, Code::kNoNode);

  partitioned_holder.relayed_client.relay.Heal();
  RunLoopUntil([&] { return ReadQueue() == "ba"; });
  EXPECT_EQ(GetHoldersWhenIdle(), "b");
  GetLock('b').Release();
  RunLoopUntil([&] { return partitioned_holder.lock.held(); });
}

TEST_F(LockTest, AbandonedSessionLeavesNoZnode) {
  Contender& holder = AddAndAcquire("a", kLongSessionTimeout * 3);
  AddAndAcquire("b");
  // With too many watches to resend, the client abandons a session that the server still keeps.
  for (const char letter : {'x', 'y'}) {
    holder.relayed_client.Exists(
        "/" + std::string(600'000, letter), [] {}, [](const Reply& /*reply*/) {});
  }
  WaitUntilIdle();
  ExpireSession(holder.relayed_client);
  holder.lock.Release();
  RestoreConnection(holder.relayed_client);
  EXPECT_EQ(GetHoldersWhenIdle(), "b");
  EXPECT_EQ(ReadQueue(), "b");
}

TEST_F(LockTest, RestartedOwnerRemovesItsOldZnodeAndNoOther) {
  Contender& crashed = AddAndAcquire("a", std::chrono::minutes(5));
  Contender& same_prefix_owner = AddAndAcquire("a@elsewhere");
  Disconnect(crashed.relayed_client);
  AddAndAcquire("a");
  EXPECT_TRUE(same_prefix_owner.lock.held());
  EXPECT_EQ(ListChildren(kQueuePath).size(), 2);
}

}  // namespace
}  // namespace lockstep::zk
