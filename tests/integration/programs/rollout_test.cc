// Rollouts in which no data is bad and no hook fails.
#include <csignal>

#include "common/base/text.h"
#include "tests/integration/programs/cluster.h"
#include "tests/support/relay.h"

namespace lockstep::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

using RollingUpdate = Cluster;

// Returns the nodes of `service` that are serving the versions of the caller's gate.
StringList ListSameVersionCallees(const RoutingConfig& routing_config, const std::string& service) {
  StringList nodes;
  for (const Route& route : routing_config.routes.at(service)) {
    if (route.state == RouteState::kServing && route.versions == routing_config.gate.versions) {
      nodes.push_back(route.node);
    }
  }
  return nodes;
}

TEST_F(RollingUpdate, TwoByTwoGoesThroughItsFiveSteps) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const StringList node_ids{"a/a1", "a/a2", "b/b1", "b/b2"};
  for (const std::string& id : node_ids) BlockHook(id, "verify");
  BlockHook("a/a1", "reload");
  BlockHook("b/b1", "reload");
  BlockHook("a/a2", "drain");
  const ChildProcess& rollout = StartRollout("T2");

  // 1. The targets change in one transaction, and agents fetch while they still serve T1.
  ASSERT_TRUE(WaitForZnodeData("/data/index", "T2"));
  for (const char* path : {"/data/index/a", "/data/index/b"}) {
    EXPECT_EQ(ReadZnodeData(path), "T2");
    EXPECT_EQ(ReadZnode(path).modify_zxid, ReadZnode("/data/index").modify_zxid);
  }
  for (const std::string& id : node_ids) {
    ASSERT_TRUE(WaitForHook(id, "verify", "T2"));
    EXPECT_TRUE(fs::exists(GetDataDir(id) / "index/versions/T2/content"));
  }
  ExpectAllServe("T1");

  // 2. No slot opens until every service has the data. Then one of each, in one transaction.
  ResetHook("a/a1", "verify");
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a1").staged == "T2"; }));
  EXPECT_TRUE(StartLockstep({"status"}).WaitForExit(0, "no node swaps until one of b has T2"));
  EXPECT_THAT(ListChildren("/updating/index/a"), IsEmpty());
  ResetHook("b/b1", "verify");
  ASSERT_TRUE(WaitForZnodeData("/updating/index/a/a1", "T2"));
  EXPECT_EQ(ReadZnodeData("/updating/index/b/b1"), "T2");
  EXPECT_EQ(ReadZnode("/updating/index/a/a1").create_zxid,
            ReadZnode("/updating/index/b/b1").create_zxid);
  EXPECT_EQ(ReadZnode("/updating/index/a/a1").ephemeral_owner, 0);

  // 3. Each takes the lock, closes, switches the symlink and reloads. Then it commits and unlocks.
  for (const auto& [service, id] : {std::pair{"b", "b/b1"}, {"a", "a/a1"}}) {
    const std::string name = service;
    ASSERT_TRUE(WaitForHook(id, "reload", "T2"));
    ASSERT_THAT(ListChildren("/locks/" + name), ElementsAre(testing::StartsWith(name + "1,")));
    EXPECT_FALSE(ReadRoutingConfig(id).gate.open);
    EXPECT_EQ(ReadCurrentContent(id), name + " T2");
    EXPECT_EQ(ReadZnodeData(std::string("/data/index/") + id), "T1");
    ResetHook(id, "reload");
    ASSERT_TRUE(WaitForZnodeData(std::string("/data/index/") + id, "T2"));
    EXPECT_THAT(ListChildren("/updating/index/" + name), IsEmpty());
    EXPECT_TRUE(WaitUntil([&] { return ListChildren("/locks/" + name).empty(); }));
  }

  // 4. a1 is paired with b1 on T2, and a2 with b2 on T1.
  EXPECT_TRUE(WaitUntil(
      [&] { return ListSameVersionCallees(ReadRoutingConfig("a/a1"), "b") == StringList{"b1"}; }));
  EXPECT_EQ(ReadRoutingConfig("a/a1").gate.versions["index"], "T2");
  EXPECT_THAT(ListSameVersionCallees(ReadRoutingConfig("a/a2"), "b"), ElementsAre("b2"));
  EXPECT_EQ(ReadRoutingConfig("a/a2").gate.versions["index"], "T1");
  EXPECT_TRUE(WaitForZnodeData("/lockstep/splits/index",
                               Encode(TrafficSplit{{{"T1", 0.5}, {"T2", 0.5}}, 0.5})));

  // 5. a2 gets its slot, and b2 as soon as a2 has drained.
  ResetHook("b/b2", "verify");
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("b/b2").staged == "T2"; }));
  ResetHook("a/a2", "verify");
  ASSERT_TRUE(WaitForHook("a/a2", "drain", "T2"));
  EXPECT_EQ(ReadZnodeData("/updating/index/a/a2"), "T2");
  EXPECT_TRUE(
      StartLockstep({"status"}).WaitForExit(0, "the last of b on T1 stays until a has drained"));
  EXPECT_THAT(ListChildren("/updating/index/b"), IsEmpty());
  BlockHook("a/a2", "reload");
  ResetHook("a/a2", "drain");
  ASSERT_TRUE(WaitForZnodeData("/data/index/b/b2", "T2"));
  EXPECT_EQ(ReadZnodeData("/updated/index"), "T1");
  ResetHook("a/a2", "reload");

  ASSERT_TRUE(rollout.WaitForExit(0, "T2 is live"));
  EXPECT_THAT(rollout.output(), testing::Not(HasSubstr("\x1b")));
  ExpectAllServe("T2");
  for (const char* id : {"a/a1", "a/a2"}) {
    EXPECT_TRUE(WaitUntil([&] {
      return ListSameVersionCallees(ReadRoutingConfig(id), "b") == StringList{"b1", "b2"};
    }));
  }
}

// Replays the hooks' journal: a node is down from the start of `drain` to the start of `undrain`.
void ExpectInvariantsHold(const StringList& journal, const std::map<std::string, int>& node_counts,
                          const std::map<std::string, int>& max_parallel_by_service,
                          double min_capacity) {
  std::map<std::string, int> old_version_counts = node_counts;
  std::map<std::string, int> new_version_counts;
  for (const std::string& line : journal) {
    const std::string service = line.substr(0, 1);
    const std::string hook = Split(line, ' ').at(1);
    old_version_counts[service] -= hook == "drain" ? 1 : 0;
    new_version_counts[service] += hook == "undrain" ? 1 : 0;
    double old_share = 1;
    double new_share = 1;
    for (const auto& [name, node_count] : node_counts) {
      old_share = std::min(old_share, 1.0 * old_version_counts[name] / node_count);
      new_share = std::min(new_share, 1.0 * new_version_counts[name] / node_count);
    }
    EXPECT_GE(old_share + new_share, min_capacity - 1e-9) << line;
    for (const auto& [caller, callee] : {std::pair{"a", "b"}, {"a", "c"}, {"b", "d"}, {"c", "d"}}) {
      EXPECT_TRUE(old_version_counts[caller] == 0 || old_version_counts[callee] > 0) << line;
      EXPECT_TRUE(new_version_counts[caller] == 0 || new_version_counts[callee] > 0) << line;
    }
  }
  EXPECT_EQ(new_version_counts, node_counts);

  std::map<std::string, std::set<std::string>> swapping_nodes;
  for (const std::string& line : journal) {
    const StringList fields = Split(line, ' ');
    std::set<std::string>& nodes = swapping_nodes[line.substr(0, 1)];
    if (fields[1] == "drain") nodes.insert(fields[0]);
    if (fields[1] == "health") nodes.erase(fields[0]);
    EXPECT_LE(std::ssize(nodes), max_parallel_by_service.at(line.substr(0, 1))) << line;
  }
}

const std::map<std::string, int> kDiamondNodeCounts{{"a", 3}, {"b", 4}, {"c", 6}, {"d", 5}};
const std::map<std::string, int> kDiamondMaxParallel{{"a", 1}, {"b", 1}, {"c", 3}, {"d", 2}};
constexpr const char* kDiamondServices = R"("a": {"calls": ["b", "c"]}, "b": {"calls": ["d"]},
    "c": {"calls": ["d"], "max_parallel": "50%"}, "d": {"max_parallel": 2})";

TEST_F(RollingUpdate, ADiamondCallGraphKeepsMaxParallelMinCapacityAndPairing) {
  ASSERT_NO_FATAL_FAILURE(Deploy(kDiamondServices, kDiamondNodeCounts, R"("min_capacity": "66%")"));
  EXPECT_TRUE(StartLockstep({"plan", "index"}).WaitForExit(0, "18 swaps"));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  ExpectAllServe("T2");
  ExpectInvariantsHold(ReadJournal(), kDiamondNodeCounts, kDiamondMaxParallel, 0.66);
}

TEST_F(RollingUpdate, AStandbyFinishesTheRolloutOfAKilledLeader) {
  ASSERT_NO_FATAL_FAILURE(Deploy(kDiamondServices, kDiamondNodeCounts, R"("min_capacity": "66%")"));
  const ChildProcess& standby = StartCoordinator();
  ASSERT_TRUE(WaitUntil([&] { return ListChildren("/lockstep/election").size() == 2; }));
  BlockHook("b/b2", "reload");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("b/b2", "reload", "T2"));
  EXPECT_THAT(standby.output(), testing::Not(HasSubstr("leading")));

  coordinator->SendSignal(SIGKILL);
  ResetHook("b/b2", "reload");
  ASSERT_TRUE(rollout.WaitForExit(0));
  EXPECT_TRUE(standby.WaitForOutput("T2 finished"));
  ExpectAllServe("T2");
  ExpectInvariantsHold(ReadJournal(), kDiamondNodeCounts, kDiamondMaxParallel, 0.66);
}

TEST_F(RollingUpdate, ContinuesAfterZooKeeperRestartsAndAfterTheCommandDetaches) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  BlockHook("b/b1", "reload");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(rollout.WaitForOutput("b/b1 is running the reload hook"));
  rollout.SendSignal(SIGINT);
  EXPECT_TRUE(rollout.WaitForExit(130, "detached"));

  zookeeper.Kill();
  ResetHook("b/b1", "reload");
  ASSERT_TRUE(WaitForHook("b/b1", "health", "T2"));
  EXPECT_TRUE(ReadRoutingConfig("b/b2").gate.open);
  zookeeper.Start();
  ASSERT_TRUE(StartLockstep({"rollout", "index", "--version", "T2"}).WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(RollingUpdate, ACommitWhoseReplyIsLostIsNotRepeated) {
  Relay relay(zookeeper.port());
  StartAgent("b/b1", {"--zk", relay.address()});
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  BlockHook("b/b1", "health");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitUntil([&] { return !ReadNodeRecord("b/b1").activity.empty(); }));
  ASSERT_TRUE(StartLockstep({"status"}).WaitForExit(0, "waiting for the health hook"));
  relay.DropReplies();
  ResetHook("b/b1", "health");
  ASSERT_TRUE(WaitForZnodeData("/data/index/b/b1", "T2"));
  relay.Heal();
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
  EXPECT_EQ(std::ranges::count(ReadJournal(), std::string_view("b1 reload T2")), 1);
}

TEST_F(RollingUpdate, WaitsForTheActiveRolloutAndOnlyTheNewestWaitingOneIsKept) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  BlockHook("a/a1", "reload");
  const ChildProcess& t2_rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("a/a1", "reload", "T2"));
  const ChildProcess& t3_rollout = StartRollout("T3");
  ASSERT_TRUE(t3_rollout.WaitForOutput("rolling out T3"));
  const ChildProcess& t4_rollout = StartRollout("T4");
  EXPECT_TRUE(t3_rollout.WaitForExit(4, "T4 was asked for later"));
  ResetHook("a/a1", "reload");
  EXPECT_TRUE(t2_rollout.WaitForExit(0));
  ASSERT_TRUE(t4_rollout.WaitForExit(0));
  ExpectAllServe("T4");
}

TEST_F(RollingUpdate, ARollbackNeedsNoSourceAndRewritesAStartedSlot) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  fs::remove_all(directory / "sources");
  ASSERT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(0, "T1 is live"));
  ExpectAllServe("T1");

  ASSERT_TRUE(StartLockstep({"resume", "index"}).WaitForExit(0));
  BlockHook("b/b1", "reload");
  const ChildProcess& rollout = StartRollout("T3");
  ASSERT_TRUE(WaitForHook("b/b1", "reload", "T3"));
  const ChildProcess& rollback = StartLockstep({"rollback", "index"});
  ASSERT_TRUE(WaitForZnodeData("/updating/index/b/b1", "T1"));
  EXPECT_TRUE(rollout.WaitForExit(1, "T3 was rolled back"));
  ResetHook("b/b1", "reload");
  ASSERT_TRUE(rollback.WaitForExit(0));
  ExpectAllServe("T1");
  EXPECT_EQ(std::ranges::count(ReadJournal(), std::string_view("b1 undrain T3")), 0);
}

TEST_F(RollingUpdate, WithoutASourceChangesTheVersionAndRunsHooksButKeepsTheData) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  fs::remove_all(directory / "sources");
  ASSERT_TRUE(StartLockstep({"rollout", "index"}).WaitForExit(0));
  const std::string version = ReadZnodeData("/updated/index");
  EXPECT_THAT(version, testing::MatchesRegex("[0-9]{8}T[0-9]{6}Z"));
  EXPECT_EQ(ReadCurrentContent("b/b2"), "b T1");
  EXPECT_TRUE(WaitForHook("b/b2", "reload", version));
}

TEST_F(RollingUpdate, AServiceAddedToALiveMeshOpensWithTheNextVersion) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const fs::path spec = WriteSpec(R"("a": {"calls": ["b", "c"]}, "b": {}, "c": {})");
  ASSERT_TRUE(StartLockstep({"apply", spec}).WaitForExit(0, "changed"));
  StartAgent("c/c1");
  StartAgent("c/c2");
  ASSERT_TRUE(WaitUntilJoined("c/c1") && WaitUntilJoined("c/c2"));
  EXPECT_TRUE(StartLockstep({"status"}).WaitForExit(0, "capacity 100%"));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  ExpectAllServe("T2");
  EXPECT_THAT(ReadJournal(), testing::Not(testing::Contains("a1 drain T1")));

  EXPECT_TRUE(
      StartLockstep({"apply", WriteSpec(kPairServices)}).WaitForExit(2, "whose agents still run"));
  ASSERT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(0));
  EXPECT_EQ(ReadCurrentContent("a/a2"), "a T1");
  EXPECT_THAT(ListChildren("/data/index"), SizeIs(3));
}

TEST_F(RollingUpdate, ANewEntryServiceLeavesTheGatewaysOldRoutesWorking) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  ASSERT_TRUE(StartProgram("lockstep-agent", {"--gateway", "--dataset", "index", "--node", "front",
                                              "--data-dir", GetDataDir("/front")})
                  .WaitForOutput("joined"));
  const std::string extended_services = std::string(kPairServices) + R"(, "c": {"calls": ["a"]})";
  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(extended_services)}).WaitForExit(0));
  ASSERT_TRUE(WaitUntil([&] { return ReadRoutingConfig("/front").routes.contains("c"); }));
  EXPECT_THAT(ReadRoutingConfig("/front").routes["a"], SizeIs(2));
  ASSERT_TRUE(StartRollout("T1").WaitForExit(2, "other content for the service c"));
  ASSERT_TRUE(StartLockstep({"rollout", "index", "--version", "T1"}).WaitForExit(0));
  EXPECT_THAT(ReadRoutingConfig("a/a1").gate.required, IsEmpty());
}

TEST_F(RollingUpdate, WorksUnderAChrootThatDoesNotExistYet) {
  zookeeper_address += "/teams/search";
  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(R"("a": {})")}).WaitForExit(0));
  StartCoordinator();
  StartAgent("a/a1");
  ASSERT_TRUE(StartRollout("T1").WaitForExit(0));
  EXPECT_EQ(ReadZnodeData("/teams/search/updated/index"), "T1");
  EXPECT_THAT(ListChildren("/"), ElementsAre("teams", "zookeeper"));
}

}  // namespace
}  // namespace lockstep::test
