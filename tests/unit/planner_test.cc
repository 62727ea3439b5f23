#include "common/scheduler/planner.h"
#include "common/scheduler/fleet_counts.h"

#include <gmock/gmock.h>

#include "common/base/text.h"
#include "common/model/route_codec.h"
#include "tests/unit/dataset_builders.h"

namespace lockstep {
namespace {

using test::GetNode;
using test::MakeTwoServiceDataset;
using test::StartStagedRollout;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

std::vector<std::string> ListGrantedNodes(const Dataset& dataset,
                                          const OverlappingDatasets& overlapping_datasets = {}) {
  Candidates candidates;
  FleetCounts counts = CountNodes(dataset, overlapping_datasets, &candidates);
  std::vector<std::string> ids;
  for (const SlotGrant& grant : PlanGrants(counts, candidates)) {
    ids.push_back(MakeNodeId(counts.services[grant.service_index].service, grant.node));
  }
  return ids;
}

TEST(Planner, StartsWithOneNodeOfEachService) {
  Dataset dataset = MakeTwoServiceDataset(2, 2);
  StartStagedRollout(dataset, "T2");
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/1", "b/1"));
}

TEST(Planner, WaitsUntilEveryServiceHasTheData) {
  Dataset dataset = MakeTwoServiceDataset(2, 2);
  StartStagedRollout(dataset, "T2");
  GetNode(dataset, "b", "1").staged = GetNode(dataset, "b", "2").staged = "";
  EXPECT_THAT(ListGrantedNodes(dataset), IsEmpty());
  GetNode(dataset, "b", "2").staged = "T2";
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/1", "b/2"));
}

TEST(Planner, KeepsTheLastCalleeUntilItsCallersHaveDrained) {
  Dataset dataset = MakeTwoServiceDataset(2, 2);
  GetNode(dataset, "a", "1") = GetNode(dataset, "b", "1") = MakeServingNode("T2");
  StartStagedRollout(dataset, "T2");
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/2"));

  GetNode(dataset, "a", "2") = {
      {.version = "T1", .phase = Phase::kDraining}, {}, {.slot = Slot{"T2"}}};
  EXPECT_THAT(ListGrantedNodes(dataset), IsEmpty());
  GetNode(dataset, "a", "2").phase = Phase::kClosed;
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("b/2"));
}

TEST(Planner, CountsAnAbsentCallerAsBothServingAndDownUntilItIsLost) {
  Dataset dataset = MakeTwoServiceDataset(2, 2);
  GetNode(dataset, "a", "1") = GetNode(dataset, "b", "1") = MakeServingNode("T2");
  StartStagedRollout(dataset, "T2");
  dataset.services["a"].present.erase("2");
  EXPECT_THAT(ListGrantedNodes(dataset), IsEmpty());
  GetNode(dataset, "a", "2").lost = true;
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("b/2"));
}

TEST(Planner, KeepsTheLastCalleeForIndirectCallersBehindALostNode) {
  const Spec spec{.dataset = "index",
                  .services = {{"a", {.calls = {"b"}}}, {"b", {.calls = {"c"}}}, {"c", {}}}};
  Dataset dataset = MakeSyntheticDataset(spec, {{"a", 2}, {"b", 2}, {"c", 2}}, "T1");
  for (const char* service : {"a", "b", "c"})
    GetNode(dataset, service, "1") = MakeServingNode("T2");
  StartStagedRollout(dataset, "T2");
  dataset.services["b"].present.erase("2");
  GetNode(dataset, "b", "2").lost = true;
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/2"));
  GetNode(dataset, "a", "2") = {{.version = "T1"}, {}, {.slot = Slot{"T2"}}};
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("c/2"));
}

void MarkUnhealthy(NodeRecord& record) { record.unavailable = record.service_down = true; }

TEST(Planner, SwapsAnUnhealthyNodeFirst) {
  Dataset dataset = MakeTwoServiceDataset(2, 2);
  StartStagedRollout(dataset, "T2");
  MarkUnhealthy(GetNode(dataset, "b", "2"));
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/1", "b/2"));
}

TEST(Planner, KeepsAnUnhealthyLastCalleeUntilItsCallersHaveDrained) {
  Dataset dataset = MakeTwoServiceDataset(2, 2);
  GetNode(dataset, "a", "1") = GetNode(dataset, "b", "1") = MakeServingNode("T2");
  StartStagedRollout(dataset, "T2");
  MarkUnhealthy(GetNode(dataset, "b", "2"));
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/2"));
  GetNode(dataset, "a", "2") = {{.version = "T1"}, {}, {.slot = Slot{"T2"}}};
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("b/2"));
}

TEST(Planner, KeepsTheOnlyRecoverableVersionUntilTheTargetServes) {
  for (const char* service : {"a", "b"}) {
    Dataset dataset = MakeTwoServiceDataset(2, 2);
    for (auto& [name, state] : dataset.services) dataset.spec->services[name].max_parallel = {2};
    StartStagedRollout(dataset, "T2");
    GetNode(dataset, "a", "1") =
        GetNode(dataset, "b", "1") = {{.version = "T1"}, {}, {.slot = Slot{"T2"}}};
    MarkUnhealthy(GetNode(dataset, service, "2"));
    EXPECT_THAT(ListGrantedNodes(dataset), IsEmpty()) << service;
  }
}

TEST(Planner, KeepsTheCallersOfALostLastCalleeUntilTheTargetServes) {
  Dataset dataset = MakeTwoServiceDataset(2, 2);
  dataset.spec->services["a"].max_parallel = {2};
  StartStagedRollout(dataset, "T2");
  GetNode(dataset, "a", "1") =
      GetNode(dataset, "b", "1") = {{.version = "T1"}, {}, {.slot = Slot{"T2"}}};
  dataset.services["b"].present.erase("2");
  GetNode(dataset, "b", "2").lost = true;
  EXPECT_THAT(ListGrantedNodes(dataset), IsEmpty());
}

TEST(Planner, KeepsTheCallersOfAnUnhealthyServiceWhileItsLockIsHeld) {
  Dataset dataset = MakeTwoServiceDataset(2, 2);
  StartStagedRollout(dataset, "T2");
  GetNode(dataset, "a", "1") = {{.version = "T2"}};
  MarkUnhealthy(GetNode(dataset, "b", "1"));
  MarkUnhealthy(GetNode(dataset, "b", "2"));
  EXPECT_THAT(ListGrantedNodes(dataset, {.slot_usage = {{"b", {.external_contender_count = 1}}}}),
              IsEmpty());
}

TEST(Planner, DoesNotWaitForAnUnhealthyNodeWhenNothingElseCanProgress) {
  Dataset dataset = MakeTwoServiceDataset(2, 2);
  StartStagedRollout(dataset, "T2");
  GetNode(dataset, "b", "1") = {{.version = "T1"}, {}, {.drained = Attribution{}}};
  GetNode(dataset, "a", "1") = {{.version = "T2"}};
  MarkUnhealthy(GetNode(dataset, "b", "2"));
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/2"));

  dataset.spec->services["a"].max_parallel = {2};
  EXPECT_THAT(ListGrantedNodes(dataset, {.slot_usage = {{"a", {.external_contender_count = 1}}}}),
              ElementsAre("a/2"))
      << "a lock that leaves a slot free delays nothing";
}

TEST(Planner, GrantsTheNextSlotAsSoonAsOneIsFree) {
  Dataset dataset = MakeTwoServiceDataset(8, 8);
  dataset.spec->services["a"].max_parallel = dataset.spec->services["b"].max_parallel = {2};
  StartStagedRollout(dataset, "T2");
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/1", "b/1", "a/2", "b/2"));

  GetNode(dataset, "b", "1") = MakeServingNode("T2");
  GetNode(dataset, "a", "1") = MakeServingNode("T2");
  GetNode(dataset, "a", "2").slot = GetNode(dataset, "b", "2").slot = Slot{"T2"};
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/3", "b/3"));
}

TEST(Planner, KeepsAFastServiceFromGettingAheadOfASlowOne) {
  Dataset dataset = MakeTwoServiceDataset(8, 8);
  GetNode(dataset, "b", "1") = MakeServingNode("T2");
  StartStagedRollout(dataset, "T2");
  GetNode(dataset, "a", "1").slot = Slot{"T2"};
  EXPECT_THAT(ListGrantedNodes(dataset), IsEmpty());
  EXPECT_EQ(EvaluateGrant(CountNodes(dataset), 1).block_reason, BlockReason::kTooFarAhead);
}

TEST(Planner, SharesTheBudgetWithOtherDatasets) {
  Dataset dataset = MakeTwoServiceDataset(2, 2);
  StartStagedRollout(dataset, "T2");
  EXPECT_THAT(ListGrantedNodes(dataset, {.slot_usage = {{"a", {.slot_count = 1}}}}),
              ElementsAre("b/1"));
}

TEST(Planner, CountsANodeThatAnotherDatasetHasClosedAsDown) {
  Dataset dataset = MakeTwoServiceDataset(2, 2);
  GetNode(dataset, "b", "2") = MakeServingNode("T2");
  GetNode(dataset, "b", "2").unavailable = true;
  StartStagedRollout(dataset, "T2");
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/1"));
  EXPECT_EQ(CountNodes(dataset).ComputeCapacity(), 0.5);
}

TEST(Planner, SwapsClosedNodesFirstEvenBelowTheFloor) {
  Dataset dataset = MakeTwoServiceDataset(3, 3);
  GetNode(dataset, "b", "2") = GetNode(dataset, "b", "3") = {{.version = "T1", .dirty = true}};
  StartStagedRollout(dataset, "T2");
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/1", "b/2"));
}

TEST(Planner, FillsTheBudgetFromOneZoneOnly) {
  Dataset dataset = MakeTwoServiceDataset(8, 8);
  dataset.spec->services["a"].max_parallel = {3};
  for (auto& [node, record] : dataset.services["a"].nodes) record.zone = "west";
  GetNode(dataset, "a", "4").zone = GetNode(dataset, "a", "7").zone = "east";
  StartStagedRollout(dataset, "T2");
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/4", "b/1", "a/7"));
  EXPECT_THAT(ListGrantedNodes(dataset, {.slot_usage = {{"a", {1, "west"}}}}),
              ElementsAre("a/1", "b/1", "a/2"));
}

TEST(Planner, InARollbackReservesASlotForADirtyNodeThatHasNotStaged) {
  Dataset dataset = MakeTwoServiceDataset(8, 8);
  StartStagedRollout(dataset, "T0");
  GetNode(dataset, "b", "5") = {{.version = "T1", .dirty = true}};
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/1", "b/1"));
  dataset.rollouts.active.value().rollback = true;
  EXPECT_THAT(ListGrantedNodes(dataset), ElementsAre("a/1"));
}

TEST(RolloutSimulation, RefusesAnInfeasibleFloorAndSuggestsAnAction) {
  const Dataset dataset = MakeTwoServiceDataset(4, 1);
  EXPECT_THAT(ExplainInfeasibility(dataset, {.version = "T2"}).value_or(""),
              AllOf(HasSubstr("service b has 1 node"), HasSubstr("Add a node to b"),
                    HasSubstr("--min-capacity 0%")));
  EXPECT_EQ(ExplainInfeasibility(dataset, {.version = "T2", .min_capacity = 0}), std::nullopt);
}

TEST(RolloutSimulation, NamesTheLostNodeThatBlocksTheRollout) {
  Dataset dataset = MakeTwoServiceDataset(2, 2);
  dataset.services["b"].present.erase("2");
  EXPECT_EQ(ExplainInfeasibility(dataset, {.version = "T2"}), std::nullopt);
  GetNode(dataset, "b", "2").lost = true;
  EXPECT_THAT(ExplainInfeasibility(dataset, {.version = "T2"}).value_or(""),
              HasSubstr("bring back b/2, add nodes, or accept"));

  // Removing the node is suggested only if the remaining nodes could keep the floor.
  dataset = MakeTwoServiceDataset(3, 3);
  dataset.services["b"].present.erase("2");
  GetNode(dataset, "b", "2").lost = true;
  EXPECT_THAT(ExplainInfeasibility(dataset, {.version = "T2"}).value_or(""),
              HasSubstr("lockstep node remove b/2"));
}

TEST(RolloutSimulation, ListsEachSwapOnce) {
  const Forecast plan = SimulateRollout(MakeTwoServiceDataset(2, 4), {.version = "T2"});
  std::string waves;
  for (const Forecast::Wave& wave : plan.waves) waves += Join(wave.nodes, " ") + "; ";
  EXPECT_EQ(waves, "a/1 b/1; b/2; a/2 b/3; b/4; ");
  EXPECT_EQ(plan.lowest_capacity, 0.5);
}

TEST(Routes, NoPageOfALargeServiceComesNearTheZnodeLimit) {
  Dataset dataset = MakeTwoServiceDataset(1, 10'000);
  for (auto& [node, record] : dataset.services["b"].nodes) record.address = "10.200.200.200:8080";
  const RouteWrites writes = RouteCodec().PlanWrites(
      BuildRouteTable(dataset.service("b")), ComputePaging(dataset, "b"), /*rollout_active=*/false);
  size_t route_count = 0;
  for (const auto& [number, page] : writes.pages) {
    EXPECT_LT(Encode(page.value()).size(), 20'000);
    route_count += page.value().nodes.size();
  }
  EXPECT_EQ(route_count, 10'000);
}

TEST(Routes, SplitTrafficByEachVersionsSmallestServiceShare) {
  Dataset dataset = MakeTwoServiceDataset(4, 2);
  GetNode(dataset, "a", "1") = GetNode(dataset, "b", "1") = MakeServingNode("T2");
  EXPECT_EQ(ComputeTrafficShares(CountNodes(dataset)), (VersionShares{{"T1", 0.5}, {"T2", 0.25}}));

  dataset.services["b"].present.erase("1");
  EXPECT_EQ(ComputeTrafficShares(CountNodes(dataset)), (VersionShares{{"T1", 0.5}}));
  dataset.services["a"].present.clear();
  EXPECT_EQ(ComputeTrafficShares(CountNodes(dataset)), (VersionShares{{"T1", 0.5}, {"T2", 0.25}}));
}

}  // namespace
}  // namespace lockstep
