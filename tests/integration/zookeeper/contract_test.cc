// The ZooKeeper behaviour that the simulator assumes. Each case runs against the simulated server
// and the real one.
#include <gmock/gmock.h>

#include <random>

#include "common/base/text.h"
#include "tests/integration/zookeeper/fixture.h"
#include "tests/simulation/loops/client.h"

namespace lockstep::zk {
namespace {

using testing::ElementsAre;

class TestEnvironment {
 public:
  virtual ~TestEnvironment() = default;
  virtual Client& Connect(Duration session_timeout = kLongSessionTimeout) = 0;
  virtual void Disconnect(Client& client) = 0;
  virtual void RestoreConnection(Client& client) = 0;
  virtual void RunLoopUntil(const std::function<bool()>& condition) = 0;

  Reply SendRequest(const std::function<void(ReplyCallback)>& send_request) {
    std::optional<Reply> result;
    send_request([&](Reply reply) { result = std::move(reply); });
    EXPECT_FALSE(result) << "the callback ran synchronously";
    RunLoopUntil([&] { return result.has_value(); });
    return result.value();
  }
  Reply Commit(Client& client, std::vector<Op> ops) {
    return SendRequest([&](ReplyCallback done) { client.Commit(std::move(ops), std::move(done)); });
  }
  Reply Exists(Client& client, const std::string& path, Task watch = nullptr) {
    return SendRequest(
        [&](ReplyCallback done) { client.Exists(path, std::move(watch), std::move(done)); });
  }
  void Sync(Client& client) { SendRequest(std::bind_front(&Client::Sync, &client)); }
};

class RealEnvironment final : public TestEnvironment {
 public:
  Client& Connect(Duration session_timeout) override {
    RelayedClient& relayed_client =
        relayed_clients_.emplace_back(loop_, server_.port(), session_timeout, "");
    RunLoopUntil([&] { return relayed_client.connected(); });
    return relayed_client;
  }
  void Disconnect(Client& client) override {
    static_cast<RelayedClient&>(client).relay.ResetConnections();
  }
  void RestoreConnection(Client& client) override {
    static_cast<RelayedClient&>(client).relay.Heal();
  }
  void RunLoopUntil(const std::function<bool()>& condition) override {
    if (!loop_.RunUntil(condition, test::kWaitTimeout))
      ThrowFailure("timed out waiting for the condition");
  }

 private:
  test::ZooKeeper server_;
  AsioLoop loop_;
  std::list<RelayedClient> relayed_clients_;
};

class SimulatedEnvironment final : public TestEnvironment {
 public:
  SimulatedEnvironment() { ensemble_.max_follower_lag_ms = 100; }

  Client& Connect(Duration /*session_timeout*/) override {
    Client& client = clients_.emplace_back(scheduler_, loop_, ensemble_);
    RunLoopUntil([&] { return client.connected(); });
    return client;
  }
  void Disconnect(Client& client) override {
    static_cast<sim::SimClient&>(client).Disconnect(/*silent=*/false);
  }
  void RestoreConnection(Client& client) override { static_cast<sim::SimClient&>(client).Heal(); }
  void RunLoopUntil(const std::function<bool()>& condition) override {
    for (const Duration deadline = scheduler_.now() + test::kWaitTimeout; !condition();) {
      if (!scheduler_.RunNext(deadline)) ThrowFailure("timed out waiting for the condition");
    }
  }

 private:
  sim::Scheduler scheduler_{1};
  sim::Ensemble ensemble_{scheduler_, kLongSessionTimeout};
  sim::SimLoop loop_{scheduler_, "test"};
  std::list<sim::SimClient> clients_;
};

class Contract : public testing::TestWithParam<std::string> {
 protected:
  const std::unique_ptr<TestEnvironment> environment_ =
      GetParam() == "Real" ? std::unique_ptr<TestEnvironment>(std::make_unique<RealEnvironment>())
                           : std::make_unique<SimulatedEnvironment>();
  Client& other_client_ = environment_->Connect();
};

TEST_P(Contract, RepliesKeepTheirOrderAndAWatchComesBeforeItsData) {
  Client& client = environment_->Connect();
  Names callback_log;
  const auto record_reply = [&](const Reply& reply) { callback_log.push_back(reply.znode.data); };
  client.Commit({Op::Create("/a", "1")}, [](const Reply&) {});
  client.Get("/a", [&] { callback_log.emplace_back("watch"); }, record_reply);
  for (const char* data : {"2", "3"}) {
    client.Commit({Op::Set("/a", data)}, [](const Reply&) {});
    client.Get("/a", nullptr, record_reply);
  }
  environment_->Sync(client);
  EXPECT_THAT(callback_log, ElementsAre("1", "watch", "2", "3"));
}

TEST_P(Contract, ASessionSurvivesADisconnectionAndMissedWatchesFireOnce) {
  Client& client = environment_->Connect();
  const int64_t session_id = client.session_id();
  environment_->Commit(client, {Op::Create("/changed"), Op::Create("/deleted"), Op::Create("/same"),
                                Op::Create("/ephemeral", "", Op::Mode::kEphemeral)});
  std::multiset<std::string> fired_watches;
  for (const std::string path : {"/changed", "/deleted", "/same", "/created", "/transient"}) {
    environment_->Exists(client, path, [&fired_watches, path] { fired_watches.insert(path); });
  }
  environment_->Disconnect(client);
  environment_->RunLoopUntil([&] { return !client.connected(); });
  EXPECT_EQ(environment_->Commit(client, {Op::Create("/never")}).code, Code::kDisconnected);
  for (const Op& op :
       {Op::Set("/changed", "1"), Op::Set("/changed", "2"), Op::Delete("/deleted"),
        Op::Create("/created"), Op::Create("/transient"), Op::Delete("/transient")}) {
    ASSERT_TRUE(environment_->Commit(other_client_, {op}).ok());
  }
  environment_->RestoreConnection(client);
  environment_->RunLoopUntil([&] { return client.connected(); });
  environment_->Sync(client);
  EXPECT_EQ(client.session_id(), session_id);
  EXPECT_EQ(environment_->Exists(client, "/ephemeral").znode.ephemeral_owner, session_id);
  EXPECT_EQ(environment_->Exists(client, "/never").code, Code::kNoNode);
  EXPECT_EQ(fired_watches.count("/changed") + fired_watches.count("/deleted") +
                fired_watches.count("/created"),
            3);
  EXPECT_EQ(fired_watches.count("/same"), 0);
  environment_->Commit(client, {Op::Set("/same", "1")});
  EXPECT_EQ(fired_watches.count("/same"), 1);
}

TEST_P(Contract, ExpiryRemovesEphemeralsAndWatchesAndStartsANewSession) {
  Client& client = environment_->Connect(std::chrono::seconds(3));
  const int64_t session_id = client.session_id();
  std::vector<Event> events;
  const Subscription subscription = client.Subscribe([&](Event event) { events.push_back(event); });
  environment_->Commit(client, {Op::Create("/ephemeral", "", Op::Mode::kEphemeral)});
  bool has_old_watch_fired = false;
  bool is_ephemeral_deleted = false;
  environment_->Exists(client, "/later", [&] { has_old_watch_fired = true; });
  environment_->Sync(other_client_);
  ASSERT_TRUE(
      environment_->Exists(other_client_, "/ephemeral", [&] { is_ephemeral_deleted = true; }).ok());
  environment_->Disconnect(client);
  environment_->RunLoopUntil([&] { return is_ephemeral_deleted && client.session_id() == 0; });
  environment_->RestoreConnection(client);
  environment_->RunLoopUntil([&] { return client.connected(); });
  EXPECT_NE(client.session_id(), session_id);
  EXPECT_THAT(events, ElementsAre(Event::kDisconnected, Event::kExpired, Event::kConnected));
  ASSERT_TRUE(environment_->Commit(client, {Op::Create("/later")}).ok());
  EXPECT_FALSE(has_old_watch_fired);
}

INSTANTIATE_TEST_SUITE_P(Environments, Contract, testing::Values("Real", "Simulated"),
                         [](const auto& environment) { return environment.param; });

Op MakeRandomOp(std::mt19937& random, const std::string& path) {
  const int version = random() % 3 == 0 ? static_cast<int>(random() % 3) : kAnyVersion;
  const std::array modes{Op::Mode::kPersistent, Op::Mode::kPersistent, Op::Mode::kPersistent,
                         Op::Mode::kEphemeral};
  const std::array ops{Op::Create(path, "new", modes.at(random() % modes.size())),
                       Op::Create(path, "new"),
                       Op::Set(path, std::to_string(random() % 100), version),
                       Op::Delete(path, version),
                       Op::Check(path, version),
                       Op::Create("/b/n", "", Op::Mode::kEphemeralSequential)};
  return ops.at(random() % (random() % 8 == 0 ? ops.size() : ops.size() - 1));
}

// Records the replies and watch notifications of 1,500 random requests. Transaction ids differ
// between environments, so only their order is recorded.
Names RecordTranscript(TestEnvironment& environment) {
  const std::array paths{"/a", "/a/x", "/a/y", "/a/x/z", "/b", "/c", "/c/x"};
  std::mt19937 random(1);
  Client& writer = environment.Connect();
  Client& watcher = environment.Connect();
  Names transcript;
  std::set<std::string> fired_watches;
  const auto record_reply = [&](const std::string& label, Reply reply) {
    std::ranges::sort(reply.children);
    const Znode& znode = reply.znode;
    transcript.push_back(
        fmt::format("{}: {} {} '{}' v{} {} {} {} [{}]", label, DescribeCode(reply.code), reply.path,
                    znode.data, znode.version, znode.ephemeral_owner == writer.session_id(),
                    znode.modify_zxid > znode.create_zxid, znode.children_zxid > znode.modify_zxid,
                    Join(reply.children, " ")));
  };
  for (int step = 0; step < 1500; ++step) {
    const std::string path = paths.at(random() % paths.size());
    if (random() % 2 == 0) {
      std::vector<Op> ops{MakeRandomOp(random, path)};
      while (random() % 3 == 0)
        ops.push_back(MakeRandomOp(random, paths.at(random() % paths.size())));
      record_reply("commit", environment.Commit(writer, ops));
      environment.Sync(watcher);
      for (const std::string& watch : std::exchange(fired_watches, {})) transcript.push_back(watch);
      continue;
    }
    const std::array read_methods{&Client::Get, &Client::Exists, &Client::GetChildren};
    const size_t method_index = random() % read_methods.size();
    const std::string label = fmt::format("read {} of {} at {}", method_index, path, step);
    record_reply(label, environment.SendRequest([&](ReplyCallback done) {
      (watcher.*read_methods.at(method_index))(
          path, [&fired_watches, label] { fired_watches.insert("fired: " + label); },
          std::move(done));
    }));
  }
  return transcript;
}

TEST(ContractComparison, RandomRequestsGetTheSameRepliesAndFireTheSameWatches) {
  RealEnvironment real;
  SimulatedEnvironment simulated;
  const Names expected = RecordTranscript(real);
  const Names actual = RecordTranscript(simulated);
  EXPECT_THAT(expected, testing::Contains(testing::StartsWith("fired")).Times(testing::Gt(150)));
  ASSERT_EQ(std::ranges::mismatch(expected, actual).in1 - expected.begin(), expected.size())
      << *std::ranges::mismatch(expected, actual).in1 << "\n"
      << *std::ranges::mismatch(expected, actual).in2;
}

}  // namespace
}  // namespace lockstep::zk
