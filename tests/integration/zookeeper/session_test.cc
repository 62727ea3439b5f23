#include "common/zookeeper/session.h"

#include <algorithm>
#include <memory>
#include <optional>

#include "common/base/error.h"
#include "tests/integration/zookeeper/fixture.h"

namespace lockstep::zk {
namespace {

using Codes = std::vector<Code>;
using Events = std::vector<Event>;
using SessionTest = ZooKeeperTest;
using enum Event;

ReplyCallback AppendTo(Codes& codes) {
  return [&codes](const Reply& reply) { codes.push_back(reply.code); };
}

TEST(ParseEnsembleTest, ReadsServersAndChroot) {
  const Ensemble ensemble = ParseEnsemble("a, b:2182,[::1]/x/y/");
  EXPECT_EQ(ensemble.servers, (Names{"a:2181", "b:2182", "[::1]:2181"}));
  EXPECT_EQ(ensemble.chroot, "/x/y");
  EXPECT_EQ(ParseEnsemble("a/").chroot, "");
  for (const char* invalid_address : {"", "/x", "a,", "a:0", "a:port", "a//x", "a/..", "a/x y"}) {
    EXPECT_THROW(ParseEnsemble(invalid_address), Error) << invalid_address;
  }
}

TEST_F(SessionTest, ChrootIsCreatedOnDemandAndStrippedFromPaths) {
  RelayedClient& relayed_client = Connect(kLongSessionTimeout, "/outer/inner");
  EXPECT_EQ(Commit(relayed_client, {Op::Create("/a")}).code, Code::kNoNode);
  for (const char* path : {"/", "/a/b", "/a/b"}) {
    EXPECT_TRUE(SendRequest([&](ReplyCallback done) {
                  relayed_client.CreatePath(path, std::move(done));
                }).ok())
        << path;
  }
  EXPECT_TRUE(
      SendRequest([&](ReplyCallback done) { admin_.CreatePath("/", std::move(done)); }).ok());
  EXPECT_TRUE(Exists("/outer/inner/a/b"));
  EXPECT_EQ(
      Commit(relayed_client, {Op::Create("/a/b/n-", "", Op::Mode::kEphemeralSequential)}).path,
      "/a/b/n-0000000000");
  EXPECT_EQ(Commit(relayed_client, {Op::Delete("/a")}).path, "/a");
  EXPECT_EQ(Commit(relayed_client, {Op::Check("/", 7)}).path, "/");

  Names fired_watches;
  const auto ignore_reply = [](const Reply& /*reply*/) {};
  relayed_client.Get("/a", [&] { fired_watches.emplace_back("data"); }, ignore_reply);
  relayed_client.Exists("/new", [&] { fired_watches.emplace_back("creation"); }, ignore_reply);
  relayed_client.GetChildren("/", [&] { fired_watches.emplace_back("children"); }, ignore_reply);
  relayed_client.Get("/new", [&] { fired_watches.emplace_back("a failed read"); }, ignore_reply);
  WaitUntilIdle();
  CommitAsAdmin({Op::Set("/outer/inner/a", "1"), Op::Create("/outer/inner/new")});
  CommitAsAdmin({Op::Set("/outer/inner/a", "2"), Op::Delete("/outer/inner/new")});
  EXPECT_EQ(Get(relayed_client, "/a").znode.data, "2");
  EXPECT_EQ(fired_watches, (Names{"data", "creation", "children"}));
}

TEST_F(SessionTest, MalformedPathsReachNoOtherZnode) {
  CommitAsAdmin({Op::Create("/root"), Op::Create("/root/a")});
  RelayedClient& relayed_client = Connect(kLongSessionTimeout, "/root");
  for (const std::string& path : Names{"", "beside", std::string("/a\0b", 4), "/a/", "/a/../a"}) {
    SCOPED_TRACE(path);
    EXPECT_EQ(Get(relayed_client, path).code, Code::kRejected);
    EXPECT_EQ(Commit(relayed_client, {Op::Check(path)}).code, Code::kRejected);
    EXPECT_EQ(SendRequest([&](ReplyCallback done) {
                relayed_client.CreatePath(path, std::move(done));
              }).code,
              Code::kRejected);
  }
  EXPECT_EQ(ListChildren("/"), (Names{"root", "zookeeper"}));
  EXPECT_EQ(relayed_client.events, Events{kConnected});
}

TEST_F(SessionTest, ReadsEmptyBinaryAndNullData) {
  const std::string binary_data("a\0\xff", 3);
  CommitAsAdmin({Op::Create("/empty"), Op::Create("/binary", binary_data, Op::Mode::kEphemeral)});
  EXPECT_EQ(Get(admin_, "/empty").znode.data, "");
  EXPECT_EQ(Get(admin_, "/binary").znode.data, binary_data);
  EXPECT_EQ(Get(admin_, "/binary").znode.ephemeral_owner, admin_.session_id());

  CreateNullDataZnode("/null", /*readable=*/true);
  const Reply null_data_reply = Get(admin_, "/null");
  EXPECT_TRUE(null_data_reply.ok());
  EXPECT_EQ(null_data_reply.znode.data, "");
}

TEST_F(SessionTest, FailureNamesItsCauseAndAppliesNothing) {
  CommitAsAdmin({Op::Create("/a"), Op::Create("/a/b"), Op::Create("/e", "", Op::Mode::kEphemeral)});
  const std::vector<std::pair<Op, Code>> failing_ops{{Op::Create("/a"), Code::kNodeExists},
                                                     {Op::Set("/a/b", "", 3), Code::kBadVersion},
                                                     {Op::Delete("/a"), Code::kNotEmpty},
                                                     {Op::Check("/none"), Code::kNoNode}};
  for (const auto& [failing_op, code] : failing_ops) {
    const Reply reply = Commit(admin_, {Op::Create("/before"), failing_op, Op::Create("/after")});
    EXPECT_EQ(reply.code, code);
    EXPECT_EQ(reply.path, failing_op.path);
  }
  EXPECT_FALSE(Exists("/before"));
  EXPECT_TRUE(Commit(admin_, {}).ok());
  // kNoNode would tell the caller to create the path again, in an endless loop.
  EXPECT_EQ(
      SendRequest([&](ReplyCallback done) { admin_.CreatePath("/e/x/y", std::move(done)); }).code,
      Code::kRejected);
}

TEST_F(SessionTest, OversizeRequestIsRefusedInOrderAndKeepsTheConnection) {
  const std::string largest_data(kMaxRequestBytes - Op::Create("/big").max_encoded_bytes(), 'x');
  const std::string half_limit_data(600'000, 'x');
  Codes codes;
  admin_.Commit({Op::Create("/big", largest_data)}, AppendTo(codes));
  admin_.Commit({Op::Create("/a", half_limit_data), Op::Create("/b", half_limit_data)},
                AppendTo(codes));
  admin_.Get("/" + half_limit_data + half_limit_data, nullptr, AppendTo(codes));
  admin_.Get("/bad/", nullptr, AppendTo(codes));
  admin_.Get("/a", nullptr, AppendTo(codes));
  RunLoopUntil([&] { return codes.size() == 5; });
  EXPECT_EQ(codes,
            (Codes{Code::kOk, Code::kTooLarge, Code::kTooLarge, Code::kRejected, Code::kNoNode}));
  EXPECT_EQ(Get(admin_, "/big").znode.data.size(), largest_data.size());
  EXPECT_EQ(admin_.events, Events{kConnected});
}

TEST_F(SessionTest, ExpiresByItselfInASilentPartition) {
  RelayedClient& relayed_client = Connect(kShortSessionTimeout);
  const int64_t first_session_id = relayed_client.session_id();
  ASSERT_TRUE(Commit(relayed_client, {Op::Create("/ephemeral", "", Op::Mode::kEphemeral)}).ok());
  Get(relayed_client, "/", [] { ADD_FAILURE() << "a watch outlived its session"; });

  relayed_client.events.clear();
  relayed_client.relay.Partition();
  EXPECT_EQ(Commit(relayed_client, {Op::Create("/lost")}).code, Code::kDisconnected);
  RunLoopUntil([&] { return relayed_client.session_id() == 0; });
  EXPECT_EQ(relayed_client.events, (Events{kDisconnected, kExpired}));
  EXPECT_EQ(Get(relayed_client, "/").code, Code::kDisconnected);
  RunLoopUntil([&] { return !Exists("/ephemeral"); });

  RestoreConnection(relayed_client);
  EXPECT_NE(relayed_client.session_id(), first_session_id);
  Get(relayed_client, "/", [] {});
  CommitAsAdmin({Op::Set("/", "changed")});
  RunLoopUntil([&] { return relayed_client.notification_count > 0; });
}

TEST_F(SessionTest, ServerRestartKeepsSessionAndWatches) {
  RelayedClient& relayed_client = Connect(std::chrono::seconds(30));
  const int64_t session_id = relayed_client.session_id();
  ASSERT_TRUE(Commit(relayed_client, {Op::Create("/ephemeral", "", Op::Mode::kEphemeral)}).ok());
  Get(relayed_client, "/ephemeral", [] {});

  // A client that reaches a server still starting can hang until its timeout.
  Disconnect(relayed_client);
  server_.Kill();
  server_.Start();
  RestoreConnection(relayed_client);
  EXPECT_EQ(relayed_client.session_id(), session_id);
  EXPECT_EQ(Get(relayed_client, "/ephemeral").znode.ephemeral_owner, session_id);
  EXPECT_EQ(relayed_client.notification_count, 0);
  EXPECT_TRUE(Commit(relayed_client, {Op::Set("/ephemeral", "changed")}).ok());
  EXPECT_EQ(relayed_client.notification_count, 1);
  EXPECT_EQ(relayed_client.events, (Events{kConnected, kDisconnected, kConnected}));
}

TEST_F(SessionTest, WipedServerGetsANewSession) {
  RelayedClient& relayed_client = Connect(kShortSessionTimeout * 2);
  // The server rejects a client that has seen more transactions than it has.
  for (int i = 0; i < 20; ++i) Commit(relayed_client, {Op::Create("/n" + std::to_string(i))});
  relayed_client.events.clear();
  server_.Wipe();
  server_.Start();
  RunLoopUntil([&] { return relayed_client.events.size() >= 3; });
  EXPECT_EQ(relayed_client.events, (Events{kDisconnected, kExpired, kConnected}));
  EXPECT_EQ(Get(relayed_client, "/n0").code, Code::kNoNode);
}

TEST_F(SessionTest, PendingRequestsFailOnceAndInOrder) {
  for (const bool destroys_session : {false, true}) {
    SCOPED_TRACE(destroys_session ? "destroyed" : "disconnected");
    test::Relay relay(server_.port());
    std::optional<Session> session(std::in_place, loop_, SessionOptions{relay.address()});
    RunLoopUntil([&] { return session->connected(); });

    std::vector<int> callback_order;
    const auto make_callback = [&](int number) {
      return [&callback_order, number](const Reply& reply) {
        EXPECT_EQ(reply.code, Code::kDisconnected);
        callback_order.push_back(number);
      };
    };
    const std::string path = destroys_session ? "/first" : "/second";
    relay.DropReplies();
    session->Get("/", [] {}, make_callback(0));
    session->Exists("/", nullptr, make_callback(1));
    session->GetChildren("/", [] {}, make_callback(2));
    session->Sync(make_callback(3));
    session->CreatePath("/x/y", make_callback(4));
    session->Commit({Op::Create(path)}, make_callback(5));
    RunLoopUntil([&] { return Exists(path); });

    const Subscription event_subscription =
        session->Subscribe([&](Event) { session->Sync(make_callback(6)); });
    if (destroys_session) {
      session->Sync(make_callback(6));
      session.reset();
    }
    relay.ResetConnections();
    RunLoopUntil([&] { return std::ranges::count(callback_order, 6) > 0; });
    session.reset();
    WaitUntilIdle();
    EXPECT_EQ(callback_order, (std::vector{0, 1, 2, 3, 4, 5, 6}));
  }
}

TEST_F(SessionTest, CallbacksMayDestroyTheSession) {
  CommitAsAdmin({Op::Create("/a")});
  auto session = std::make_unique<Session>(loop_, SessionOptions{server_.address()});
  RunLoopUntil([&] { return session->connected(); });
  // One deletion fires both kinds of watch.
  Get(*session, "/a", [&] { session.reset(); });
  SendRequest([&](ReplyCallback done) { session->GetChildren("/a", [] {}, std::move(done)); });
  CommitAsAdmin({Op::Delete("/a")});
  RunLoopUntil([&] { return !session; });
}

TEST_F(SessionTest, RecoversWhenItsWatchesAreTooManyToResend) {
  const int64_t first_session_id = admin_.session_id();
  const std::string path_prefix = "/" + std::string(10'000, 'w');
  for (int i = 0; i < 120; ++i) {
    admin_.Exists(path_prefix + std::to_string(i), [] {}, [](const Reply& /*reply*/) {});
  }
  WaitUntilIdle();
  Disconnect(admin_);
  RestoreConnection(admin_);
  EXPECT_TRUE(Get(admin_, "/").ok());
  EXPECT_NE(admin_.session_id(), first_session_id);
  EXPECT_EQ(admin_.events, (Events{kConnected, kDisconnected, kExpired, kConnected}));
}

}  // namespace
}  // namespace lockstep::zk
