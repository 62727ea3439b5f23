// The C client's threads keep a session alive while the loop is stalled, and never block the loop.
#include <dlfcn.h>
#include <netdb.h>

#include <atomic>
#include <mutex>
#include <optional>

#include "tests/integration/zookeeper/fixture.h"

namespace {

constexpr std::string_view kSlowHostName = "slow.invalid";
std::mutex resolver_mutex;  // While it is held, lookups of kSlowHostName block.
std::atomic<int> lookup_count = 0;

}  // namespace

// Replaces the C library's function for the whole program.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int getaddrinfo(const char* name, const char* service, const addrinfo* hints,
                           addrinfo** results) {
  if (name != nullptr && name == kSlowHostName) {
    ++lookup_count;
    const std::lock_guard lock(resolver_mutex);
    name = "127.0.0.1";
  }
  return reinterpret_cast<decltype(&getaddrinfo)>(dlsym(RTLD_NEXT, "getaddrinfo"))(name, service,
                                                                                   hints, results);
}

namespace lockstep::zk {
namespace {

class HandleTest : public ZooKeeperTest {
 protected:
  // Takes as long as a disconnected session with `timeout` needs to expire.
  void WaitForSessionTimeout(Duration timeout) { ExpireSession(Connect(timeout)); }

  static std::string ReplaceHostWithSlowName(const std::string& address) {
    return std::string(kSlowHostName) + address.substr(address.rfind(':'));
  }
};

TEST_F(HandleTest, ASessionOutlivesAStalledLoop) {
  AsioLoop stalled_loop;
  Session session(stalled_loop, {server_.address(), kShortSessionTimeout});
  const auto create_ephemeral = [&](const std::string& path) {
    std::optional<Code> code;
    session.Commit({Op::Create(path, "", Op::Mode::kEphemeral)},
                   [&](const Reply& reply) { code = reply.code; });
    return stalled_loop.RunUntil([&] { return code.has_value(); }, test::kWaitTimeout) &&
           code == Code::kOk;
  };
  ASSERT_TRUE(stalled_loop.RunUntil([&] { return session.connected(); }, test::kWaitTimeout));
  ASSERT_TRUE(create_ephemeral("/before"));
  WaitForSessionTimeout(2 * kShortSessionTimeout);
  EXPECT_TRUE(Exists("/before"));
  EXPECT_TRUE(create_ephemeral("/after"));
}

TEST_F(HandleTest, ConnectsEvenIfTheLookupExceedsTheSessionTimeout) {
  std::unique_lock resolver_lock(resolver_mutex);
  const int lookup_count_before = lookup_count;
  const Session session(loop_, {ReplaceHostWithSlowName(server_.address()), Duration(300)});
  WaitForSessionTimeout(kShortSessionTimeout);
  EXPECT_EQ(lookup_count, lookup_count_before + 1);
  resolver_lock.unlock();
  RunLoopUntil([&] { return session.connected(); });
}

TEST_F(HandleTest, ReconnectsToTheLastKnownAddressWhileTheResolverHangs) {
  test::Relay relay(server_.port());
  Session session(loop_, {ReplaceHostWithSlowName(relay.address()), kLongSessionTimeout});
  RunLoopUntil([&] { return session.connected(); });
  const int64_t session_id = session.session_id();

  std::unique_lock resolver_lock(resolver_mutex);
  const int lookup_count_before = lookup_count;
  relay.ResetConnections();
  RunLoopUntil([&] { return !session.connected() && lookup_count > lookup_count_before; });
  EXPECT_EQ(Get(session, "/").code, Code::kDisconnected);
  relay.Heal();
  RunLoopUntil([&] { return session.connected(); });
  EXPECT_EQ(session.session_id(), session_id);
}

TEST_F(HandleTest, ASendThatFailsIsADisconnectionLikeAnyOther) {
  CommitAsAdmin({Op::Create("/large")});
  RelayedClient& observer = Connect();
  AsioLoop session_loop;
  Session session(session_loop, {observer.relay.address(), kLongSessionTimeout});
  std::vector<Event> events;
  const Subscription subscription =
      session.Subscribe([&](Event event) { events.push_back(event); });
  const auto run_until = [&](const auto& condition) {
    return session_loop.RunUntil(condition, test::kWaitTimeout);
  };
  ASSERT_TRUE(run_until([&] { return session.connected(); }));

  // session_loop does not run between the disconnection and the writes, so no read detects it
  // first.
  Disconnect(observer);
  std::vector<Code> codes;
  const auto record_code = [&](const Reply& reply) { codes.push_back(reply.code); };
  for (int write_index = 0; write_index < 3; ++write_index)
    session.Commit({Op::Set("/large", std::string(900'000, 'x'))}, record_code);
  ASSERT_TRUE(run_until([&] { return codes.size() == 3; }));
  EXPECT_FALSE(session.connected());

  RestoreConnection(observer);
  ASSERT_TRUE(run_until([&] { return session.connected(); }));
  session.Commit({Op::Check("/large", 0)}, record_code);
  ASSERT_TRUE(run_until([&] { return codes.size() == 4; }));
  EXPECT_EQ(codes, (std::vector{Code::kDisconnected, Code::kDisconnected, Code::kDisconnected,
                                Code::kOk}));
  EXPECT_EQ(events, (std::vector{Event::kConnected, Event::kDisconnected, Event::kConnected}));
}

TEST_F(HandleTest, SendsMoreAtOnceThanTheSocketHolds) {
  constexpr int kWriteCount = 40;
  CommitAsAdmin({Op::Create("/large")});
  int success_count = 0;
  for (int write_index = 0; write_index < kWriteCount; ++write_index) {
    admin_.Commit({Op::Set("/large", std::string(900'000, 'x'), write_index)},
                  [&](const Reply& reply) { success_count += reply.ok() ? 1 : 0; });
  }
  RunLoopUntil([&] { return success_count == kWriteCount; });
  EXPECT_EQ(admin_.events, std::vector{Event::kConnected});
}

}  // namespace
}  // namespace lockstep::zk
