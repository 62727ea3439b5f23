// Snapshot reduction and route subsets, which bound the work of the leader and of each caller. The
// simulation also checks that a reduced snapshot gives the same decision as the full one.
#include <gmock/gmock.h>

#include "agent/routing/subset.h"
#include "common/controller/snapshot_reduction.h"
#include "common/model/route_codec.h"
#include "tests/unit/reconcile_fixture.h"

namespace lockstep::test {
namespace {

using testing::Ge;
using testing::Le;
using testing::SizeIs;

class LargeFleet : public ReconcileTest {
 protected:
  void CreateFleet(int caller_count, int callee_count) {
    dataset = {MakeTwoServiceDataset(caller_count, callee_count)};
    AssignAddresses();
    RunPass();
    StoreRoutes();
  }

  // Writes the routes of service b to `routes`, as if they had been stored and read.
  void StoreRoutes() {
    const auto ignore_change = [](const std::string& /*node*/) {};
    const ServiceState& service = dataset.service("b");
    const RouteWrites writes =
        routes.PlanWrites(BuildRouteTable(service), service.round.paging, /*rollout_active=*/false);
    for (const auto& [name, page] : writes.pages) routes.ApplyPage(name, page, ignore_change);
    routes.ApplyHeader({service.round, writes.overlay}, ignore_change);
  }

  // Repeats `SelectRoutePages` until its result stops changing, as an agent does.
  [[nodiscard]] std::set<int> ListSubscribedPages(const RouteCaller& caller) const {
    std::set<int> pages;
    for (std::set<int> subscribed{-1};
         std::exchange(subscribed, pages) != pages || pages.empty();) {
      pages = SelectRoutePages(caller, routes, GetNodesPerPage(*dataset.spec), subscribed);
    }
    return pages;
  }

  [[nodiscard]] std::vector<std::string> ListCalleesInSubset(const RouteCaller& caller,
                                                             const std::string& version) const {
    std::vector<std::string> nodes;
    for (const int page : ListSubscribedPages(caller)) {
      for (const auto& [node, route] : routes.pages().at(std::to_string(page)).nodes) {
        if (route.version == version) nodes.push_back(node);
      }
    }
    return nodes;
  }

  RouteCodec routes;
};

TEST_F(LargeFleet, AReducedSnapshotOmitsMostNodesButKeepsCountsAndRoutes) {
  CreateFleet(2000, 2000);
  StartStagedRollout(dataset, "T2");
  const Decision decision = ReconcileReduced({dataset});
  EXPECT_THAT(decision.desired.service("a").nodes, SizeIs(2));
  EXPECT_EQ(decision.desired.service("a").size(), 2000);
  EXPECT_TRUE(decision.desired.service("b").nodes.at("0001").slot);
  EXPECT_EQ(decision.desired.service("b").round.expected_ack_count, 1999);  // One has a slot.

  const RouteWrites writes =
      routes.PlanWrites(BuildRouteTable(dataset.service("b"), decision.desired.service("b")),
                        routes.paging(), /*rollout_active=*/true);
  ASSERT_THAT(writes.pages, SizeIs(1));
  const auto& [number, page] = *writes.pages.begin();
  EXPECT_THAT(page.value().nodes, SizeIs(routes.pages().at(number).nodes.size()));
}

TEST_F(LargeFleet, CallersRouteToASubsetAndLoadTheCalleesEvenly) {
  CreateFleet(2000, 2000);
  std::map<std::string, double> load;
  for (const auto& [node, record] : dataset.service("a").nodes) {
    const std::vector<std::string> subset_callees =
        ListCalleesInSubset({MakeNodeId("a", node), {"T1"}}, "T1");
    ASSERT_THAT(subset_callees, SizeIs(testing::AllOf(Ge(200), Le(350))));
    for (const std::string& callee : subset_callees)
      load[callee] += 1.0 / static_cast<double>(subset_callees.size());
  }
  ASSERT_THAT(load, SizeIs(2000));
  for (const auto& [callee, share] : load) ASSERT_NEAR(share, 1, 0.2) << callee;
}

TEST_F(LargeFleet, EveryCallerOnAVersionFindsItsOnlyCallee) {
  CreateFleet(2000, 2000);
  GetNode("b", "1234") = MakeServingNode("T2");
  StartStagedRollout(dataset, "T2");
  AssignAddresses();
  RunPass();
  StoreRoutes();
  for (int caller = 0; caller < 100; ++caller) {
    ASSERT_THAT(ListCalleesInSubset({std::to_string(caller), {"T2"}}, "T2"),
                testing::ElementsAre("1234"));
  }
}

TEST_F(LargeFleet, KeepsCalleesInAnAbsentCallersSubsetUntilItIsLost) {
  dataset = {MakeTwoServiceDataset(1000, 1000)};
  dataset.spec->min_capacity = 0;
  for (auto& [name, service] : dataset.spec->services) service.max_parallel = {.fraction = 0.25};
  AssignAddresses();
  RunPass();
  StoreRoutes();
  const std::vector<std::string> subset_callees = ListCalleesInSubset({"a/0001", {"T1"}}, "T1");
  dataset.services["a"].present.erase("0001");
  RequestRollout("T2");
  RunUntilUnchanged();
  const auto has_old_version = [&](const std::string& node) {
    return GetNode("b", node).HasLoaded("T1");
  };
  EXPECT_THAT(ListNodesServing("T2"), SizeIs(Ge(1500)));
  EXPECT_GE(std::ranges::count_if(subset_callees, has_old_version), 10);
  RunPass(dataset.spec->absent_grace);
  RunUntilUnchanged();
  EXPECT_EQ(dataset.rollouts.stable(), "T2");
}

TEST_F(LargeFleet, SmallCallerServicesAndGatewaysHaveRoutesToEveryCallee) {
  CreateFleet(200, 2000);
  EXPECT_THAT(ListCalleesInSubset({"a/1", {"T1"}}, "T1"), SizeIs(2000));
  CreateFleet(2000, 2000);
  EXPECT_THAT(ListCalleesInSubset({.id = "gateway front", .needs_all_pages = true}, "T1"),
              SizeIs(2000));
}

}  // namespace
}  // namespace lockstep::test
