#include "common/zookeeper/election.h"

#include <deque>
#include <memory>

#include "tests/integration/zookeeper/fixture.h"

namespace lockstep::zk {
namespace {

using LeadershipChanges = std::vector<bool>;

struct Candidate {
  Candidate(Loop& loop, RelayedClient& client, const std::string& name)
      : relayed_client(client), election(loop, client, "/leader", name, name, [this](bool leading) {
          leadership_changes.push_back(leading);
        }) {}

  RelayedClient& relayed_client;
  LeadershipChanges leadership_changes;
  Election election;
};

class ElectionTest : public ZooKeeperTest {
 protected:
  Candidate& AddCandidate(const std::string& name, Duration session_timeout = kLongSessionTimeout) {
    Candidate& candidate = candidates_.emplace_back(loop_, Connect(session_timeout), name);
    WaitUntilIdle();
    return candidate;
  }

  Code CreateAsLeader(Candidate& candidate, const std::string& path) {
    return SendRequest([&](ReplyCallback done) {
             candidate.election.Commit({Op::Create(path)}, std::move(done));
           })
        .code;
  }

  std::string GetFirstZnodePath() {
    return "/leader/" + SortContenders(ListChildren("/leader")).at(0);
  }

  std::deque<Candidate> candidates_;
};

TEST_F(ElectionTest, OneLeadsAndTheNextTakesOver) {
  Candidate& first = AddCandidate("first", kShortSessionTimeout * 2);
  Candidate& second = AddCandidate("second");
  Candidate& third = AddCandidate("third");
  EXPECT_EQ(Get(admin_, GetFirstZnodePath()).znode.data, "first");
  EXPECT_EQ(CreateAsLeader(first, "/by-first"), Code::kOk);
  EXPECT_EQ(CreateAsLeader(second, "/too-early"), Code::kNoNode);

  first.relayed_client.relay.Partition();
  RunLoopUntil([&] { return second.election.is_leader(); });
  EXPECT_FALSE(first.election.is_leader());
  EXPECT_EQ(CreateAsLeader(second, "/by-second"), Code::kOk);

  first.relayed_client.relay.Heal();
  RunLoopUntil([&] { return ListChildren("/leader").size() == 3; });
  WaitUntilIdle();
  EXPECT_EQ(CreateAsLeader(first, "/too-late"), Code::kNoNode);
  EXPECT_EQ(first.leadership_changes, (LeadershipChanges{true, false}));
  EXPECT_EQ(second.leadership_changes, LeadershipChanges{true});
  EXPECT_EQ(third.leadership_changes, LeadershipChanges{});
  EXPECT_EQ(third.relayed_client.notification_count, 0);
}

TEST_F(ElectionTest, StopsLeadingWhileDisconnected) {
  Candidate& first = AddCandidate("first");
  Candidate& second = AddCandidate("second");
  Disconnect(first.relayed_client);
  EXPECT_FALSE(first.election.is_leader());
  RestoreConnection(first.relayed_client);
  EXPECT_EQ(CreateAsLeader(first, "/resumed"), Code::kOk);
  EXPECT_EQ(first.leadership_changes, (LeadershipChanges{true, false, true}));
  EXPECT_EQ(second.leadership_changes, LeadershipChanges{});

  Disconnect(first.relayed_client);
  CommitAsAdmin({Op::Delete(GetFirstZnodePath())});
  RestoreConnection(first.relayed_client);
  WaitUntilIdle();
  EXPECT_FALSE(first.election.is_leader());
  EXPECT_TRUE(second.election.is_leader());
}

TEST_F(ElectionTest, DeletedLeaderCannotCommitAndRejoinsTheElection) {
  Candidate& first = AddCandidate("first");
  Candidate& second = AddCandidate("second");
  // On the leader's own connection, so that the deletion is applied before the leader is notified.
  first.relayed_client.Commit({Op::Delete(GetFirstZnodePath())}, [](const Reply& /*reply*/) {});
  ASSERT_TRUE(first.election.is_leader());
  EXPECT_EQ(CreateAsLeader(first, "/stale"), Code::kNoNode);
  EXPECT_FALSE(Exists("/stale"));
  WaitUntilIdle();
  EXPECT_EQ(first.leadership_changes, (LeadershipChanges{true, false}));
  EXPECT_TRUE(second.election.is_leader());

  CommitAsAdmin({Op::Delete(GetFirstZnodePath())});
  WaitUntilIdle();
  EXPECT_EQ(first.leadership_changes, (LeadershipChanges{true, false, true}));
  EXPECT_EQ(second.leadership_changes, (LeadershipChanges{true, false}));
}

TEST_F(ElectionTest, ListenerMayDestroyTheElection) {
  for (const bool destroy_when_leading : {false, true}) {
    std::unique_ptr<Election> election;
    election = std::make_unique<Election>(loop_, admin_, "/leader", "only", "", [&](bool leading) {
      if (leading == destroy_when_leading) election.reset();
    });
    WaitUntilIdle();
    CommitAsAdmin({Op::Delete(GetFirstZnodePath())});
    WaitUntilIdle();
    EXPECT_EQ(election, nullptr);
    // Destruction leaves the contender znode that the election had just requested.
    for (const std::string& name : ListChildren("/leader"))
      CommitAsAdmin({Op::Delete("/leader/" + name)});
  }
}

}  // namespace
}  // namespace lockstep::zk
