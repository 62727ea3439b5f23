// A session finds any reachable server. Relays to one real server simulate an ensemble.
#include <deque>

#include "common/base/text.h"
#include "tests/integration/zookeeper/fixture.h"

namespace lockstep::zk {
namespace {

class FailoverTest : public ZooKeeperTest {
 protected:
  // Returns the relays' addresses as a ZooKeeper address.
  std::string StartRelays(int count) {
    std::vector<std::string> addresses;
    addresses.reserve(count);
    for (int index = 0; index < count; ++index)
      addresses.push_back(relays_.emplace_back(server_.port()).address());
    return Join(addresses, ",");
  }

  void WaitUntilConnected(const std::deque<Session>& sessions) {
    RunLoopUntil([&] { return std::ranges::all_of(sessions, &Session::connected); });
  }

  std::deque<test::Relay> relays_;
};

TEST_F(FailoverTest, ASessionMovesToTheOnlyHealthyServerWhicheverItIs) {
  const std::string address = StartRelays(6);
  std::deque<Session> sessions;
  std::vector<int64_t> session_ids;
  for (int index = 0; index < 10; ++index) sessions.emplace_back(loop_, SessionOptions{address});
  WaitUntilConnected(sessions);
  session_ids.reserve(sessions.size());
  for (const Session& session : sessions) session_ids.push_back(session.session_id());

  for (size_t healthy_index = 0; healthy_index < relays_.size(); ++healthy_index) {
    for (test::Relay& relay : relays_) relay.ResetConnections();
    RunLoopUntil([&] { return std::ranges::none_of(sessions, &Session::connected); });
    for (size_t index = 0; index < relays_.size(); ++index) {
      if (index == healthy_index) relays_[index].Heal();
      if (index != healthy_index && index % 3 != 0) relays_[index].Partition();
    }
    WaitUntilConnected(sessions);
    EXPECT_TRUE(std::ranges::equal(sessions, session_ids, {}, &Session::session_id))
        << healthy_index;
  }
}

TEST_F(FailoverTest, ANameThatDoesNotResolveHidesNoOtherServer) {
  // An empty label is rejected without a query to any name server.
  Session session(loop_, {"a..invalid:2181," + StartRelays(1)});
  RunLoopUntil([&] { return session.connected(); });
  EXPECT_TRUE(Get(session, "/").ok());
}

TEST_F(FailoverTest, AHandshakeThatGetsNoAnswerIsAbandoned) {
  // The C client alone would wait for two thirds of this timeout, longer than RunLoopUntil() does.
  constexpr Duration kSessionTimeout = std::chrono::seconds(90);
  const std::string address = StartRelays(1);
  relays_[0].ResetConnections();
  Session session(loop_, {address, kSessionTimeout});
  // Attempts that fail at once must not lengthen the timeout.
  RunLoopUntil([&] { return relays_[0].accepted_count() >= 7; });
  relays_[0].Partition();
  const int accepted_count = relays_[0].accepted_count();
  RunLoopUntil([&] { return relays_[0].accepted_count() >= accepted_count + 2; });
  EXPECT_FALSE(session.connected());
  relays_[0].Heal();
  RunLoopUntil([&] { return session.connected(); });
}

TEST_F(FailoverTest, ReconnectKeepsTheSessionAndItsWatches) {
  CommitAsAdmin({Op::Create("/watched")});
  Session session(loop_, {StartRelays(2)});
  RunLoopUntil([&] { return session.connected(); });
  const int64_t session_id = session.session_id();
  const Instant connect_time = session.connect_time();
  bool notified = false;
  ASSERT_TRUE(Get(session, "/watched", [&] { notified = true; }).ok());

  session.Reconnect();
  RunLoopUntil([&] { return session.connected() && session.connect_time() > connect_time; });
  EXPECT_EQ(session.session_id(), session_id);
  CommitAsAdmin({Op::Set("/watched", "changed")});
  RunLoopUntil([&] { return notified; });
}

}  // namespace
}  // namespace lockstep::zk
