// Fixture with a real ZooKeeper and clients whose connections can fail independently. All callbacks
// run on the test's thread, inside the helpers.
#pragma once

#include <gtest/gtest.h>

#include <list>
#include <source_location>
#include <string>
#include <vector>

#include "common/runtime/asio_loop.h"
#include "common/zookeeper/session.h"
#include "tests/support/relay.h"
#include "tests/support/zookeeper.h"

namespace lockstep::zk {

inline constexpr Duration kLongSessionTimeout = std::chrono::seconds(10);
// For tests that wait for a session to expire.
inline constexpr Duration kShortSessionTimeout = std::chrono::seconds(1);

using Names = std::vector<std::string>;

// A Session behind its own relay. Counts requests, replies and watch notifications.
class RelayedClient final : public Client {
 public:
  RelayedClient(AsioLoop& loop, int server_port, Duration session_timeout,
                const std::string& chroot);

  [[nodiscard]] bool connected() const override { return session_.connected(); }
  [[nodiscard]] int64_t session_id() const override { return session_.session_id(); }
  [[nodiscard]] Subscription Subscribe(std::function<void(Event)> listener) override;
  void Get(const std::string& path, Task watch, ReplyCallback done) override;
  void Exists(const std::string& path, Task watch, ReplyCallback done) override;
  void GetChildren(const std::string& path, Task watch, ReplyCallback done) override;
  void Commit(std::vector<Op> ops, ReplyCallback done) override;
  void CreatePath(const std::string& path, ReplyCallback done) override;
  void Sync(ReplyCallback done) override { session_.Sync(std::move(done)); }

  test::Relay relay;
  std::vector<Event> events;
  int request_count = 0;  // Other than Sync.
  int reply_count = 0;
  int notification_count = 0;

 private:
  Task WrapWatchWithCounter(Task watch);
  ReplyCallback WrapReplyWithCounters(ReplyCallback done);

  Session session_;
  Subscription event_subscription_;
};

// Each helper runs the loop until its reply has arrived.
class ZooKeeperTest : public testing::Test {
 protected:
  ZooKeeperTest();

  // Throws if `condition` is still false after `kWaitTimeout`.
  void RunLoopUntil(const std::function<bool()>& condition,
                    std::source_location caller = std::source_location::current());

  RelayedClient& Connect(Duration session_timeout = kLongSessionTimeout,
                         const std::string& chroot = "");

  // Returns once no connected client has a pending request, reply or notification, so that a test
  // can assert that something did not happen.
  void WaitUntilIdle();

  void Disconnect(RelayedClient& relayed_client);
  void RestoreConnection(RelayedClient& relayed_client);
  // Disconnects the client until it abandons its session. The server may expire it later.
  void ExpireSession(RelayedClient& relayed_client);

  Reply SendRequest(const std::function<void(ReplyCallback)>& send_request);
  Reply Get(Client& client, const std::string& path, Task watch = nullptr);
  Reply Commit(Client& client, std::vector<Op> ops);

  // These three go through admin_.
  void CommitAsAdmin(std::vector<Op> ops);
  bool Exists(const std::string& path);
  Names ListChildren(const std::string& path);  // Sorted.

  // Creates a znode with null data, as only other programs do. Denies reads unless `readable`.
  void CreateNullDataZnode(const std::string& path, bool readable);

  test::ZooKeeper server_;
  AsioLoop loop_;
  std::list<RelayedClient> relayed_clients_;
  RelayedClient& admin_;
};

}  // namespace lockstep::zk
