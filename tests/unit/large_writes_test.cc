// The real leader on a simulated ZooKeeper, with changes too large for one transaction.
#include <gmock/gmock.h>

#include "common/base/error.h"
#include "common/controller/leader.h"
#include "common/model/route_codec.h"
#include "common/model/routes.h"
#include "common/runtime/log.h"
#include "common/storage/paths.h"
#include "tests/simulation/loops/client.h"
#include "tests/unit/dataset_builders.h"

namespace lockstep::test {
namespace {

using testing::SizeIs;

class LargeWrites : public testing::Test {
 protected:
  void TearDown() override { log::SetSink(nullptr); }

  // Creates one service of `node_count` nodes and starts the leader. The test simulates the agents.
  void Deploy(int node_count, int max_parallel) {
    log::SetSink([this](log::Level /*level*/, std::string_view line) {
      logged_grant_count += line.find("has a slot") != std::string_view::npos ? 1 : 0;
    });
    const Spec spec{.dataset = "index",
                    .services = {{"b", {.max_parallel = {.nodes = max_parallel}}}},
                    .min_capacity = 0};
    Dataset dataset = MakeSyntheticDataset(spec, {{"b", node_count}}, "T1");
    StartStagedRollout(dataset, "T2");
    dataset.rollouts.active.value().id = "1";
    for (const auto root :
         {paths::kVersionLabels, paths::kUpdating, paths::kNodes, paths::kPresence}) {
      CreateZnode(MakeServicePath(root));
    }
    for (const auto root : {paths::kUpdated, paths::kSplits, paths::kHistory})
      CreateZnode(std::string(root));
    CreateZnode(MakeServicePath(paths::kRoutes), Encode(RoutesHeader{}));
    CreateZnode(paths::BuildPath(paths::kSpecs, "index"), Encode(spec));
    CreateZnode(paths::BuildPath(paths::kRollouts, "index"), Encode(dataset.rollouts));
    for (auto& [node, record] : dataset.services["b"].nodes) {
      record.address = "a-host-with-a-long-name.example:1";
      CreateZnode(MakeServicePath(paths::kNodes, node), Encode(record));
      CreateZnode(MakeServicePath(paths::kPresence, node), Encode(Presence{}));
    }
    for (const auto root : {paths::kNodes, paths::kRoutes})
      mirror.znodes().Subscribe(MakeServicePath(root), 1);
    leader.emplace(loop, client, ElectionOptions{"id", "name"});
    RunFor();
  }

  void RunFor(Duration duration = std::chrono::seconds(5)) {
    bool is_elapsed = false;
    const Subscription timer = loop.RunAfter(duration, [&] { is_elapsed = true; });
    while (!is_elapsed) scheduler.RunNext(Duration::max());
  }

  // Every holder of a slot swaps and opens.
  void CompleteSwaps() {
    for (auto [node, record] : service().nodes) {
      if (!record.slot) continue;
      record.version = record.slot->version;
      record.slot.reset();
      record.withdrawal.reset();
      ensemble.CommitWithoutSession(
          {zk::Op::Set(MakeServicePath(paths::kNodes, node), Encode(record))});
      ensemble.CommitWithoutSession({zk::Op::Delete(MakeServicePath(paths::kUpdating, node))});
    }
  }

  void ExpectRoutesMatchRecords() {
    for (const auto& [node, record] : service().nodes) {
      const RouteEntry* route = routes().FindRoute(node);
      ASSERT_TRUE(route && *route == MakeRouteEntry(record, true)) << node;
    }
  }

  template <typename... Node>
  static std::string MakeServicePath(std::string_view root, const Node&... node) {
    return paths::BuildPath(root, "index", "b", node...);
  }
  const ServiceState& service() { return mirror.dataset("index").service("b"); }
  const RouteCodec& routes() { return mirror.GetRoutes("index", "b"); }
  const std::set<std::string>& slots() {
    return ensemble.tree().Find(MakeServicePath(paths::kUpdating))->children;
  }

  void CreateZnode(const std::string& path, const std::string& data = "") {
    if (!ensemble.tree().Find(sim::GetParentPath(path))) CreateZnode(sim::GetParentPath(path));
    ensemble.CommitWithoutSession({zk::Op::Create(path, data)});
  }

  int logged_grant_count = 0;
  sim::Scheduler scheduler{1};
  sim::Ensemble ensemble{scheduler, std::chrono::seconds(10)};
  sim::SimLoop loop{scheduler, "all"};
  sim::SimClient client{scheduler, loop, ensemble};
  FleetMirror mirror{client, [] {}};
  std::optional<Leader> leader;
};

TEST_F(LargeWrites, AreLoggedOnceAndLeaveNoOverlay) {
  constexpr int kNodeCount = 7000;  // The route pages of this many nodes need two transactions.
  Deploy(kNodeCount, kNodeCount / 2);
  ASSERT_THAT(routes().pages(), SizeIs(256));
  for (const int wave : {1, 2}) {
    EXPECT_THAT(slots(), SizeIs(kNodeCount / 2));
    EXPECT_EQ(logged_grant_count, wave * kNodeCount / 2);
    ExpectRoutesMatchRecords();
    CompleteSwaps();
    RunFor();
  }
  EXPECT_EQ(ensemble.tree().Find("/updated/index")->znode.data, "T2");
  EXPECT_EQ(routes().overlay(), RouteOverlay());
  ExpectRoutesMatchRecords();
}

TEST_F(LargeWrites, ASwapRewritesNoPage) {
  Deploy(100, 10);
  const auto get_page_versions = [&] {
    std::vector<int> versions;
    for (const auto& [number, page] : routes().pages()) {
      versions.push_back(
          ensemble.tree().Find(MakeServicePath(paths::kRoutes, number))->znode.version);
    }
    return versions;
  };
  const std::vector<int> before = get_page_versions();
  ASSERT_THAT(before, SizeIs(4));
  for (int wave = 0; wave < 9; ++wave) {
    CompleteSwaps();
    RunFor();
    ExpectRoutesMatchRecords();
  }
  EXPECT_EQ(get_page_versions(), before);
}

TEST_F(LargeWrites, RepairTheRoutesOfIdleNodes) {
  Deploy(50, 50);
  CompleteSwaps();
  RunFor();
  ASSERT_EQ(ensemble.tree().Find("/updated/index")->znode.data, "T2");
  const std::string path = MakeServicePath(paths::kRoutes, "0");
  const RoutePage expected = routes().pages().at("0");
  RoutePage withdrawn = expected;
  withdrawn.nodes.rbegin()->second.state = RouteState::kWithdrawn;
  RoutePage extended = expected;
  extended.nodes["gone"] = {"host:1", "T1"};
  for (const RoutePage& edited : {withdrawn, extended}) {
    ensemble.CommitWithoutSession({zk::Op::Set(path, Encode(edited))});
    RunFor();
    EXPECT_EQ(Decode<RoutePage>(ensemble.tree().Find(path)->znode.data), expected);
  }
}

TEST_F(LargeWrites, AManuallyCreatedSlotZnodeDoesNotBlockARollout) {
  Deploy(10, 1);
  for (int wave = 1; wave < 8; ++wave) {
    const std::string next = std::next(service().nodes.begin(), wave)->first;
    CreateZnode(MakeServicePath(paths::kUpdating, next), "by hand");
    CompleteSwaps();
    RunFor(Duration(200));
    EXPECT_EQ(slots(), std::set{next});
    EXPECT_EQ(ensemble.tree().Find(MakeServicePath(paths::kUpdating, next))->znode.data, "T2");
  }
}

TEST(RouteOverlay, RefusesMalformedPageStates) {
  for (const char* page_states : {"a", "3", "3b", "3A", "-1a", "2a ", "999999999999a"}) {
    EXPECT_THROW(Decode<RoutesHeader>(Encode(RoutesHeader{{}, {{{"T1"}}, {page_states}}})), Error)
        << page_states;
  }
}

TEST(RouteOverlay, IsNotAppliedToAPageOfAnotherSize) {
  const RoutePage stored{{{"1", {"h:1", "T1"}}, {"2", {"h:2", "T1"}}}};
  for (const char* page_states : {"1a", "3a", "2a"}) {
    RouteCodec codec;
    const auto ignore_change = [](const std::string& /*node*/) {};
    codec.ApplyPage("0", stored, ignore_change);
    codec.ApplyHeader({{}, {{{"T2"}}, {page_states}}}, ignore_change);
    EXPECT_EQ(codec.pages().at("0") != stored, page_states[0] == '2') << page_states;
  }
}

}  // namespace
}  // namespace lockstep::test
