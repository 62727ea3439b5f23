#include "common/zookeeper/mirror.h"

#include <map>
#include <random>

#include "tests/integration/zookeeper/fixture.h"

namespace lockstep::zk {
namespace {

using Tree = std::map<std::string, std::string>;  // Data by path.

// A mirror, and the tree that its change callbacks have reported.
struct MirrorObserver {
  explicit MirrorObserver(Client& client)
      : mirror(client,
               {[this](const std::string& path, const Znode* znode) { RecordChange(path, znode); },
                [this] { on_synchronized(); }}) {}

  void RecordChange(const std::string& path, const Znode* znode) {
    ++change_count;
    if (znode != nullptr) {
      reported_tree[path] = znode->data;
    } else {
      EXPECT_EQ(reported_tree.erase(path), 1) << path << " was reported deleted but never created";
    }
    on_change();
  }

  void CollectSubtree(const std::string& path, Tree& tree) const {
    if (const Znode* znode = mirror.Find(path)) tree[path] = znode->data;
    for (const std::string& name : mirror.GetChildren(path))
      CollectSubtree(MakeChildPath(path, name), tree);
  }

  Tree reported_tree;
  int change_count = 0;
  Task on_change = [] {};
  Task on_synchronized = [] {};
  Mirror mirror;
};

class MirrorTest : public ZooKeeperTest {
 protected:
  // Returns the subtree at /r once all notifications have arrived.
  Tree WaitAndCopyTree(MirrorObserver& observer) {
    WaitUntilIdle();
    RunLoopUntil([&] { return observer.mirror.is_synchronized(); });
    Tree tree;
    observer.CollectSubtree("/r", tree);
    EXPECT_EQ(observer.reported_tree, tree);
    return tree;
  }

  void ReadFromServer(const std::string& path, Tree& tree) {
    const Reply reply = Get(admin_, path);
    if (!reply.ok()) return;
    tree[path] = reply.znode.data;
    for (const std::string& name : ListChildren(path))
      ReadFromServer(MakeChildPath(path, name), tree);
  }
};

TEST_F(MirrorTest, FollowsARootThroughCreationChangeAndRecreation) {
  MirrorObserver observer(Connect());
  observer.mirror.Subscribe("/r", 2);
  EXPECT_FALSE(observer.mirror.is_synchronized());
  EXPECT_EQ(WaitAndCopyTree(observer), Tree{});

  CommitAsAdmin({Op::Create("/r", "1"), Op::Create("/r/a"), Op::Create("/r/a/b", "2"),
                 Op::Create("/r/a/b/too-deep")});
  EXPECT_EQ(WaitAndCopyTree(observer), (Tree{{"/r", "1"}, {"/r/a", ""}, {"/r/a/b", "2"}}));
  CommitAsAdmin({Op::Set("/r/a/b", "3"), Op::Create("/r/a/c"), Op::Delete("/r/a/b/too-deep")});
  EXPECT_EQ(WaitAndCopyTree(observer),
            (Tree{{"/r", "1"}, {"/r/a", ""}, {"/r/a/b", "3"}, {"/r/a/c", ""}}));

  CommitAsAdmin({Op::Delete("/r/a/b"), Op::Delete("/r/a/c"), Op::Delete("/r/a"), Op::Delete("/r"),
                 Op::Create("/r", "4"), Op::Create("/r/a"), Op::Create("/r/a/d")});
  EXPECT_EQ(WaitAndCopyTree(observer), (Tree{{"/r", "4"}, {"/r/a", ""}, {"/r/a/d", ""}}));
  CommitAsAdmin({Op::Delete("/r/a/d"), Op::Delete("/r/a"), Op::Delete("/r")});
  EXPECT_EQ(WaitAndCopyTree(observer), Tree{});

  CommitAsAdmin({Op::Create("/r", "5")});
  CreateNullDataZnode("/r/unreadable", /*readable=*/false);
  EXPECT_EQ(WaitAndCopyTree(observer), (Tree{{"/r", "5"}}));
  EXPECT_EQ(observer.mirror.unreadable(), std::set<std::string>{"/r/unreadable"});
  CommitAsAdmin({Op::Delete("/r/unreadable")});
  WaitUntilIdle();
  EXPECT_TRUE(observer.mirror.unreadable().empty());
}

TEST_F(MirrorTest, RootCreatedBetweenTwoReadsIsWatchedOnce) {
  RelayedClient& relayed_client = Connect();
  MirrorObserver observer(relayed_client);
  observer.mirror.Subscribe("/r", 0);
  // Applied after the read that finds no znode, and before the one that watches for its creation.
  ASSERT_TRUE(Commit(relayed_client, {Op::Create("/r")}).ok());
  WaitUntilIdle();
  const int request_count_before = relayed_client.request_count;
  CommitAsAdmin({Op::Set("/r", "1")});
  EXPECT_EQ(WaitAndCopyTree(observer), (Tree{{"/r", "1"}}));
  EXPECT_EQ(relayed_client.request_count - request_count_before, 1);
}

TEST_F(MirrorTest, CatchesUpAfterADisconnectionAndAfterExpiry) {
  for (const bool should_expire : {false, true}) {
    SCOPED_TRACE(should_expire ? "expired" : "disconnected");
    CommitAsAdmin({Op::Create("/r"), Op::Create("/r/gone"), Op::Create("/r/set")});
    RelayedClient& relayed_client =
        Connect(should_expire ? kShortSessionTimeout : kLongSessionTimeout);
    MirrorObserver observer(relayed_client);
    observer.mirror.Subscribe("/r", 1);
    const Tree tree_before = WaitAndCopyTree(observer);

    should_expire ? ExpireSession(relayed_client) : Disconnect(relayed_client);
    CommitAsAdmin({Op::Delete("/r/gone"), Op::Set("/r/set", "1"), Op::Create("/r/new")});
    EXPECT_FALSE(observer.mirror.is_synchronized());
    EXPECT_EQ(observer.reported_tree, tree_before);

    observer.change_count = 0;
    relayed_client.relay.Heal();
    RunLoopUntil([&] { return observer.mirror.is_synchronized(); });
    EXPECT_EQ(observer.reported_tree, (Tree{{"/r", ""}, {"/r/new", ""}, {"/r/set", "1"}}));
    EXPECT_EQ(observer.change_count, 3);

    CommitAsAdmin({Op::Delete("/r/new"), Op::Delete("/r/set"), Op::Delete("/r")});
    EXPECT_EQ(WaitAndCopyTree(observer), Tree{});
  }
}

TEST_F(MirrorTest, UnsubscribeWorksAtAnyMoment) {
  CommitAsAdmin({Op::Create("/r"), Op::Create("/r/a"), Op::Create("/r/b")});
  MirrorObserver observer(Connect());
  observer.mirror.Subscribe("/r", 1);
  observer.mirror.Unsubscribe("/r");
  EXPECT_EQ(WaitAndCopyTree(observer), Tree{});
  EXPECT_EQ(observer.change_count, 0);

  observer.mirror.Subscribe("/r", 1);
  EXPECT_EQ(WaitAndCopyTree(observer).size(), 3);
  observer.mirror.Unsubscribe("/r/a");  // Not a root.
  ASSERT_EQ(WaitAndCopyTree(observer).size(), 3);

  observer.on_change = [&] { observer.mirror.Unsubscribe("/r"); };
  CommitAsAdmin({Op::Delete("/r/a"), Op::Create("/r/c")});
  EXPECT_EQ(WaitAndCopyTree(observer), Tree{});
  CommitAsAdmin({Op::Set("/r/b", "unseen")});
  EXPECT_EQ(WaitAndCopyTree(observer), Tree{});
}

TEST_F(MirrorTest, SynchronizedCopyShowsTransactionsAtomically) {
  // Each transaction gives /r/a, /r/b and the only child of a writer's znode a new value.
  CommitAsAdmin({Op::Create("/r"), Op::Create("/r/a", "0"), Op::Create("/r/b", "0"),
                 Op::Create("/r/0"), Op::Create("/r/0/0"), Op::Create("/r/1"),
                 Op::Create("/r/1/0")});
  MirrorObserver observer(Connect());
  observer.mirror.Subscribe("/r", 2);
  WaitAndCopyTree(observer);
  const auto expect_consistent = [&] {
    const Mirror& mirror = observer.mirror;
    ASSERT_EQ(mirror.Find("/r/a")->data, mirror.Find("/r/b")->data);
    for (const std::string parent_path : {"/r/0", "/r/1"}) {
      const std::string& iteration = mirror.Find(parent_path)->data;
      ASSERT_EQ(mirror.GetChildren(parent_path).size(), 1);
      ASSERT_NE(mirror.Find(MakeChildPath(parent_path, iteration.empty() ? "0" : iteration)),
                nullptr);
    }
  };
  observer.on_synchronized = expect_consistent;

  const std::vector<RelayedClient*> writers{&Connect(), &Connect()};
  for (int iteration = 1; iteration <= 60 && !HasFailure(); ++iteration) {
    const std::string iteration_name = std::to_string(iteration);
    size_t reply_total = 0;
    for (size_t i = 0; i < writers.size(); ++i) {
      const std::string parent_path = "/r/" + std::to_string(i);
      writers[i]->Commit(
          {Op::Set("/r/a", parent_path + iteration_name),
           Op::Delete(MakeChildPath(parent_path, std::to_string(iteration - 1))),
           Op::Create(MakeChildPath(parent_path, iteration_name)),
           Op::Set(parent_path, iteration_name), Op::Set("/r/b", parent_path + iteration_name)},
          [&](const Reply& /*reply*/) { ++reply_total; });
    }
    RunLoopUntil([&] {
      if (observer.mirror.is_synchronized()) expect_consistent();
      return reply_total == writers.size();
    });
  }
  EXPECT_TRUE(WaitAndCopyTree(observer).contains("/r/1/60"));
}

TEST_F(MirrorTest, SynchronizedCopyIncludesOwnAcknowledgedWrites) {
  MirrorObserver observer(admin_);
  observer.mirror.Subscribe("/r", 30);
  std::string path = "/r";
  for (int level = 0; level < 20; ++level, path += "/n") {
    for (const Op& op : {Op::Create(path, "made"), Op::Set(path, "set")}) {
      CommitAsAdmin({op});
      RunLoopUntil([&] { return observer.mirror.is_synchronized(); });
      ASSERT_EQ(observer.reported_tree[path], op.data) << path;
    }
  }
}

// Few names, so that the same znodes are created and deleted. Many of these fail, harmlessly.
std::vector<Op> MakeRandomTransaction(std::mt19937& random) {
  std::string path = "/r";
  for (auto depth = random() % 3; depth > 0; --depth) path += random() % 2 == 0 ? "/a" : "/b";
  const std::string data = std::to_string(random());
  const std::vector<std::vector<Op>> choices{{Op::Create(path, data)},
                                             {Op::Set(path, data)},
                                             {Op::Delete(path)},
                                             {Op::Delete(path)},
                                             {Op::Delete(path), Op::Create(path, data)}};
  return choices[random() % choices.size()];
}

TEST_F(MirrorTest, ConvergesAfterRandomChurn) {
  RelayedClient& relayed_client = Connect(kShortSessionTimeout * 2);
  MirrorObserver observer(relayed_client);
  observer.mirror.Subscribe("/r", 2);
  for (unsigned seed = 1; seed <= 20; ++seed) {
    std::mt19937 random(seed);
    for (int step = 0; step < 80; ++step) {
      // The mirror's own writes fall between its reads.
      (random() % 2 == 0 ? admin_ : relayed_client)
          .Commit(MakeRandomTransaction(random), [](const Reply&) {});
      if (random() % 4 == 0) Commit(admin_, MakeRandomTransaction(random));
      if (random() % 100 == 0) relayed_client.relay.ResetConnections();
      if (random() % 100 == 0) relayed_client.relay.DropReplies();
      if (random() % 10 == 0) relayed_client.relay.Heal();
    }
    relayed_client.relay.Heal();
    RunLoopUntil([&] { return relayed_client.connected() && Get(relayed_client, "/").ok(); });
    const Tree mirrored_tree = WaitAndCopyTree(observer);
    Tree expected;
    ReadFromServer("/r", expected);
    ASSERT_EQ(mirrored_tree, expected) << "seed " << seed;
  }
}

}  // namespace
}  // namespace lockstep::zk
