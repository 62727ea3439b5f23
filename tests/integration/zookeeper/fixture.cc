#include "tests/integration/zookeeper/fixture.h"

#include <zookeeper/zookeeper.h>
#include <algorithm>
#include <optional>

#include "common/base/error.h"

namespace lockstep::zk {

RelayedClient::RelayedClient(AsioLoop& loop, int server_port, Duration session_timeout,
                             const std::string& chroot)
    : relay(server_port),
      session_(loop, {relay.address() + chroot, session_timeout}),
      event_subscription_(session_.Subscribe([this](Event event) { events.push_back(event); })) {}

Subscription RelayedClient::Subscribe(std::function<void(Event)> listener) {
  return session_.Subscribe(std::move(listener));
}

void RelayedClient::Get(const std::string& path, Task watch, ReplyCallback done) {
  session_.Get(path, WrapWatchWithCounter(std::move(watch)),
               WrapReplyWithCounters(std::move(done)));
}

void RelayedClient::Exists(const std::string& path, Task watch, ReplyCallback done) {
  session_.Exists(path, WrapWatchWithCounter(std::move(watch)),
                  WrapReplyWithCounters(std::move(done)));
}

void RelayedClient::GetChildren(const std::string& path, Task watch, ReplyCallback done) {
  session_.GetChildren(path, WrapWatchWithCounter(std::move(watch)),
                       WrapReplyWithCounters(std::move(done)));
}

void RelayedClient::Commit(std::vector<Op> ops, ReplyCallback done) {
  session_.Commit(std::move(ops), WrapReplyWithCounters(std::move(done)));
}

void RelayedClient::CreatePath(const std::string& path, ReplyCallback done) {
  session_.CreatePath(path, WrapReplyWithCounters(std::move(done)));
}

Task RelayedClient::WrapWatchWithCounter(Task watch) {
  if (!watch) return nullptr;
  return [this, callback = std::move(watch)] {
    ++notification_count;
    callback();
  };
}

ReplyCallback RelayedClient::WrapReplyWithCounters(ReplyCallback done) {
  ++request_count;
  return [this, callback = std::move(done)](Reply reply) {
    ++reply_count;
    callback(std::move(reply));
  };
}

ZooKeeperTest::ZooKeeperTest() : admin_(Connect()) {}

void ZooKeeperTest::RunLoopUntil(const std::function<bool()>& condition,
                                 std::source_location caller) {
  if (!loop_.RunUntil(condition, test::kWaitTimeout)) {
    ThrowFailure("{}:{}: timed out waiting for the condition", caller.file_name(), caller.line());
  }
}

RelayedClient& ZooKeeperTest::Connect(Duration session_timeout, const std::string& chroot) {
  RelayedClient& relayed_client =
      relayed_clients_.emplace_back(loop_, server_.port(), session_timeout, chroot);
  RunLoopUntil([&] { return relayed_client.connected(); });
  return relayed_client;
}

void ZooKeeperTest::WaitUntilIdle() {
  const auto count_activity = [this] {
    int sum = 0;
    for (const RelayedClient& relayed_client : relayed_clients_)
      sum += relayed_client.request_count + relayed_client.reply_count +
             relayed_client.notification_count;
    return sum;
  };
  const auto deadline = loop_.Now() + test::kWaitTimeout;
  for (int previous_activity_count = -1; previous_activity_count != count_activity();) {
    previous_activity_count = count_activity();
    if (loop_.Now() > deadline) ThrowFailure("timed out waiting for the clients to become idle");
    size_t reply_total = 0;
    for (RelayedClient& relayed_client : relayed_clients_)
      relayed_client.Sync([&](const Reply& /*reply*/) { ++reply_total; });
    RunLoopUntil([&] { return reply_total == relayed_clients_.size(); });
  }
}

void ZooKeeperTest::Disconnect(RelayedClient& relayed_client) {
  relayed_client.relay.ResetConnections();
  RunLoopUntil([&] { return !relayed_client.connected(); });
}

void ZooKeeperTest::RestoreConnection(RelayedClient& relayed_client) {
  relayed_client.relay.Heal();
  RunLoopUntil([&] { return relayed_client.connected(); });
}

void ZooKeeperTest::ExpireSession(RelayedClient& relayed_client) {
  relayed_client.relay.ResetConnections();
  RunLoopUntil([&] { return relayed_client.session_id() == 0; });
}

Reply ZooKeeperTest::SendRequest(const std::function<void(ReplyCallback)>& send_request) {
  std::optional<Reply> result;
  send_request([&](Reply reply) { result = std::move(reply); });
  EXPECT_FALSE(result) << "the callback ran synchronously";
  RunLoopUntil([&] { return result.has_value(); });
  return *result;
}

Reply ZooKeeperTest::Get(Client& client, const std::string& path, Task watch) {
  return SendRequest(
      [&](ReplyCallback done) { client.Get(path, std::move(watch), std::move(done)); });
}

Reply ZooKeeperTest::Commit(Client& client, std::vector<Op> ops) {
  return SendRequest([&](ReplyCallback done) { client.Commit(std::move(ops), std::move(done)); });
}

void ZooKeeperTest::CommitAsAdmin(std::vector<Op> ops) {
  const Reply reply = Commit(admin_, std::move(ops));
  if (!reply.ok()) ThrowFailure("cannot write {}: {}", reply.path, DescribeCode(reply.code));
}

bool ZooKeeperTest::Exists(const std::string& path) {
  const Reply reply =
      SendRequest([&](ReplyCallback done) { admin_.Exists(path, nullptr, std::move(done)); });
  EXPECT_TRUE(reply.ok() || reply.code == Code::kNoNode) << DescribeCode(reply.code);
  return reply.ok();
}

Names ZooKeeperTest::ListChildren(const std::string& path) {
  Reply reply =
      SendRequest([&](ReplyCallback done) { admin_.GetChildren(path, nullptr, std::move(done)); });
  EXPECT_TRUE(reply.ok() || reply.code == Code::kNoNode) << DescribeCode(reply.code);
  std::ranges::sort(reply.children);
  return reply.children;
}

void ZooKeeperTest::CreateNullDataZnode(const std::string& path, bool readable) {
  const std::unique_ptr<zhandle_t, decltype(&zookeeper_close)> handle(
      zookeeper_init(server_.address().c_str(), nullptr,
                     static_cast<int>(kLongSessionTimeout.count()), nullptr, nullptr, 0),
      &zookeeper_close);
  ACL entry{readable ? ZOO_PERM_ALL : ZOO_PERM_WRITE, ZOO_ANYONE_ID_UNSAFE};
  const ACL_vector acl{1, &entry};
  ASSERT_EQ(zoo_acreate(
                handle.get(), path.c_str(), nullptr, -1, &acl, 0,
                [](int, const char*, const void*) {}, nullptr),
            ZOK);
  ASSERT_TRUE(test::WaitUntil([&] { return Exists(path); }));
}

}  // namespace lockstep::zk
