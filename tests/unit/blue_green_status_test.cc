// What `status`, `plan`, the progress lines, the dashboard and the metrics show for blue-green
// swaps.
#include <nlohmann/json.hpp>

#include "common/http/metrics.h"
#include "common/model/canary_steps.h"
#include "coordinator/cli/operator_actions.h"
#include "coordinator/dashboard/panels.h"
#include "coordinator/status/progress_reporter.h"
#include "coordinator/status/render.h"
#include "coordinator/status/standby_note.h"
#include "tests/unit/reconcile_fixture.h"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

// The leader is real, and each test writes the agents' fields.
class BlueGreenStatus : public ReconcileTest {
 protected:
  BlueGreenStatus() { ResetDataset(2, 2); }

  void ResetDataset(int a_node_count, int b_node_count) {
    dataset = {MakeTwoServiceDataset(a_node_count, b_node_count)};
    dataset.spec->swap_mode = SwapMode::kBlueGreen;
    RunPass();
  }
  void UpdateAllNodes(const auto& update) {
    for (auto& [name, service] : dataset.services) {
      for (auto& [node, record] : service.nodes) update(record);
    }
  }
  static void OpenStandby(NodeRecord& record, const std::string& version) {
    record.slot.reset();
    record.standby = {version, StandbyPhase::kOpen};
    record.allowed_standby = version;
  }
  void StartAnalyzedRollout() {
    StartStagedRollout(dataset, "T2");
    dataset.spec->analysis.emplace();
    dataset.rollouts.active->analysis.emplace();
    RunPass();
  }
  void OpenTargetOnAllNodes() {
    UpdateAllNodes([](NodeRecord& record) { OpenStandby(record, "T2"); });
    RunPass();
  }
  void PromoteAllNodes() {
    UpdateAllNodes([](NodeRecord& record) {
      std::swap(record.version, record.standby.version);
      std::swap(record.allowed_version, record.allowed_standby);
    });
    RunPass();
  }
  void CompleteRollout() {
    StartStagedRollout(dataset, "T2");
    OpenTargetOnAllNodes();
    PromoteAllNodes();
  }
  void RequireDrain(const std::string& service, const std::string& node) {
    GetNode(service, node).needs_drain = true;
    GetNode(service, node).drain_reason = "a second copy needs 2.0 GiB";
  }

  DatasetStatus GetStatus() {
    return SummarizeDataset({{"index", dataset}}, "index", {overlapping_datasets, wall_time});
  }
  std::string GetText() { return FormatStatusText({.datasets = {GetStatus()}}); }
  nlohmann::json GetJson() {
    return nlohmann::json::parse(FormatStatusJson({.datasets = {GetStatus()}}))["datasets"][0];
  }
  std::vector<BlockerReason> ListReasons() {
    std::vector<BlockerReason> reasons;
    for (const Blocker& blocker : GetStatus().blockers) reasons.push_back(blocker.reason);
    return reasons;
  }
};

TEST_F(BlueGreenStatus, LoadingIsNotHeldByTheAnalysis) {
  StartAnalyzedRollout();
  GetNode("a", "1").slot.value().started = true;
  GetNode("a", "1").standby = {"T2", StandbyPhase::kLoading};
  OpenStandby(GetNode("b", "1"), "T2");
  RunPass();
  EXPECT_FALSE(IsHeldByAnalysis(dataset));
  EXPECT_THAT(GetText(), AllOf(HasSubstr("1  serving T1; standby T2 loading\n"),
                               HasSubstr("a/1 adds T2 as its standby, and is loading it"),
                               Not(HasSubstr("(analysis)")), Not(HasSubstr("held"))));
}

TEST_F(BlueGreenStatus, TheAnalysisShowsBothVersionsAndTheirTraffic) {
  StartAnalyzedRollout();
  OpenTargetOnAllNodes();
  EXPECT_THAT(ListReasons(), ElementsAre(BlockerReason::kAnalysisPending));
  EXPECT_THAT(GetText(), AllOf(HasSubstr("capacity 100%"), HasSubstr("traffic: T1 90%, T2 10%"),
                               HasSubstr("a -> b: 2 nodes, 2 serving T2, 2 serving T1\n")));
  const nlohmann::json fields = GetJson();
  EXPECT_EQ(fields["capacity"], 1.0);
  EXPECT_EQ(fields["services"][0]["versions"].dump(), R"({"T1":2,"T2":2})");
  EXPECT_EQ(fields["services"][0]["nodes"][0]["version"], "T1");
  EXPECT_EQ(fields["services"][0]["nodes"][0]["standby"].dump(),
            R"({"phase":"open","serving":true,"version":"T2"})");
  EXPECT_THAT(BuildDatasetPanels(GetStatus()).at("mesh").json, HasSubstr(R"("phase":"open")"));
}

TEST_F(BlueGreenStatus, AClosedStandbyWaitsForItsCalleesAndIsNotDone) {
  StartStagedRollout(dataset, "T2");
  GetNode("a", "1").standby = GetNode("b", "1").standby = {"T2", StandbyPhase::kClosed};
  RunPass();
  EXPECT_EQ(GetStatus().done_count, 0);
  EXPECT_THAT(GetText(), AllOf(HasSubstr("T2 is loaded on a/1, and opens there once"),
                               HasSubstr("b/1 is opening the standby T2")));
}

TEST_F(BlueGreenStatus, PromotionIsTheLastWait) {
  StartStagedRollout(dataset, "T2");
  OpenTargetOnAllNodes();
  EXPECT_THAT(ListReasons(), ElementsAre(BlockerReason::kStandbyAwaitingPromotion));
}

TEST_F(BlueGreenStatus, ARetainedVersionMakesARollbackImmediate) {
  CompleteRollout();
  EXPECT_THAT(ListReasons(), IsEmpty());
  EXPECT_THAT(GetText(),
              AllOf(HasSubstr("steady on T2"),
                    HasSubstr("T1 is retained on 4 nodes, so a rollback to it is immediate")));
  EXPECT_THAT(FormatPlanText(MakePlanReport(dataset, {.version = "T1", .rollback = true})),
              HasSubstr("the rollback only shifts traffic; lowest capacity 100%"));
  GetNode("a", "1") = MakeServingNode("T2");
  EXPECT_EQ(GetJson()["retained"].dump(),
            R"({"immediate_rollback":false,"nodes":3,"version":"T1"})");
}

TEST_F(BlueGreenStatus, TheMetricsCountStandbys) {
  CompleteRollout();
  Metrics metrics("lockstep", /*zookeeper_connected=*/true);
  AddFleetMetrics({.datasets = {GetStatus()}}, metrics);
  EXPECT_THAT(
      metrics.ToResponse().body,
      AllOf(HasSubstr(R"(lockstep_standbys{dataset="index",service="a",phase="open"} 2)"),
            HasSubstr(R"(lockstep_nodes_serving{dataset="index",service="a",version="T1"} 2)"),
            HasSubstr(R"(lockstep_traffic_ratio{dataset="index",version="T2"} 1)"),
            HasSubstr(R"(lockstep_capacity_ratio{dataset="index"} 1)")));
}

TEST_F(BlueGreenStatus, TheNextRolloutWaitsForThePreviousStandby) {
  CompleteRollout();
  StartStagedRollout(dataset, "T3");
  RunPass();
  GetNode("a", "1").standby.phase = StandbyPhase::kDraining;
  GetNode("a", "2").standby.phase = StandbyPhase::kUnloading;
  EXPECT_THAT(ListReasons(),
              ElementsAre(BlockerReason::kStandbyAwaitingClose, BlockerReason::kStandbyDraining,
                          BlockerReason::kStandbyUnloading));
  dataset.spec->cut_streams = false;
  EXPECT_THAT(GetText(), HasSubstr("a/1 is draining the standby T1, with no timeout"));
  EXPECT_EQ(GetRolloutCondition(GetStatus()), RolloutCondition::kProgressing);
}

TEST_F(BlueGreenStatus, ADrainingServiceWaitsForTheLoads) {
  dataset.spec->services.at("b").blue_green = false;
  StartStagedRollout(dataset, "T2");
  RunPass();
  EXPECT_THAT(ListReasons(), Contains(BlockerReason::kAwaitingBlueGreenLoads));
}

TEST_F(BlueGreenStatus, TheFloorBlocksANodeThatMustDrain) {
  ResetDataset(1, 1);
  StartStagedRollout(dataset, "T2");
  RequireDrain("b", "1");
  GetNode("a", "1").standby = {"T2", StandbyPhase::kClosed};
  RunPass();
  const Blocker blocker = GetStatus().blockers.at(0);
  EXPECT_EQ(blocker.reason, BlockerReason::kFloorPreventsDrain);
  EXPECT_THAT(blocker.message,
              HasSubstr("b/1 must swap by draining, because a second copy needs 2.0 GiB"));
  EXPECT_THAT(blocker.suggested_action,
              AllOf(HasSubstr("freeing memory"), HasSubstr("--min-capacity 0%")));
  EXPECT_EQ(GetRolloutCondition(GetStatus()), RolloutCondition::kBlocked);
}

TEST_F(BlueGreenStatus, TheDrainReasonIsShownAfterTheRollout) {
  CompleteRollout();
  GetNode("b", "1") = MakeServingNode("T2");
  GetNode("b", "1").drain_reason = "a second copy needs 2.0 GiB";
  EXPECT_THAT(GetText(), HasSubstr("b/1 swapped by draining, because a second copy needs 2.0 GiB"));
}

TEST_F(BlueGreenStatus, ThePlanSeparatesLoadsFromDrainingSwaps) {
  const PlanReport report = MakePlanReport(dataset, {.version = "T2"});
  EXPECT_THAT(FormatPlanText(report),
              AllOf(HasSubstr("100%  load: a/1, b/1\n"), HasSubstr("traffic shifts afterwards"),
                    Not(HasSubstr("abort_grace"))));
  EXPECT_EQ(nlohmann::json::parse(FormatPlanJson(report))["waves"][0]["loads"].size(), 2U);
  RequireDrain("a", "2");
  EXPECT_THAT(FormatPlanText(MakePlanReport(dataset, {.version = "T2"})), HasSubstr("drain: a/2"));
}

TEST_F(BlueGreenStatus, ProgressLinesReportTheLoadTheShiftAndThePromotion) {
  ResetDataset(1, 1);
  ProgressReporter reporter(/*is_rollback=*/false);
  const auto collect_lines = [&] {
    return reporter.CollectNewLines(GetStatus(), now += std::chrono::seconds(1));
  };
  StartStagedRollout(dataset, "T2");
  RunPass();
  EXPECT_THAT(collect_lines(), ElementsAre("a/1 loading T2 beside T1 (0/2 done, capacity 100%)",
                                           HasSubstr("b/1 loading")));
  OpenTargetOnAllNodes();
  EXPECT_THAT(collect_lines(), ElementsAre("a/1 loaded T2 beside T1 (2/2 done, capacity 100%)",
                                           HasSubstr("b/1 loaded"), "traffic: T2 100%"));
  PromoteAllNodes();
  EXPECT_THAT(collect_lines(),
              ElementsAre("a/1 serving T2 (2/2 done, capacity 100%)", HasSubstr("b/1 serving")));
}

TEST_F(BlueGreenStatus, ADrainedNodeCountsForNeitherOfItsVersions) {
  CompleteRollout();
  dataset.spec->min_capacity = 0.75;
  EXPECT_ANY_THROW(DrainNode(dataset, {"b", "1"}, /*force=*/false));
}

TEST_F(BlueGreenStatus, TheReleaseOfAStandbyIsNotDeleted) {
  GetNode("a", "1").standby = {"T0", StandbyPhase::kDraining};
  EXPECT_THAT(FindUnusedReleases(dataset, {"S", "T0", "T1"}), ElementsAre("S"));
}

TEST_F(BlueGreenStatus, ADrainingDatasetHasNoBlueGreenKeys) {
  dataset.spec->swap_mode = SwapMode::kDrain;
  const nlohmann::json fields = GetJson();
  EXPECT_FALSE(fields.contains("retained"));
  EXPECT_FALSE(fields["services"][0].contains("versions"));
  EXPECT_FALSE(fields["services"][0]["nodes"][0].contains("standby"));
}

TEST(StandbyNote, OnlyPathsUnderDataHaveANodeRecord) {
  EXPECT_EQ(GetNodeRecordPath("/data"), "/lockstep/nodes");
  EXPECT_EQ(GetNodeRecordPath("/data/index/a/1"), "/lockstep/nodes/index/a/1");
  EXPECT_EQ(GetNodeRecordPath("/database"), "");
}

TEST_F(BlueGreenStatus, NamesTheFloorThatKeepsAnOldVersionLoaded) {
  ResetDataset(1, 4);
  dataset.spec->min_capacity = 1;
  CompleteRollout();
  // b/1 missed T2, and has loaded T3 beside T1.
  StartStagedRollout(dataset, "T3");
  GetNode("b", "1").version = GetNode("b", "1").allowed_version = "T1";
  OpenStandby(GetNode("b", "1"), "T3");
  RunPass();
  ASSERT_EQ(GetNode("a", "1").allowed_standby, "T1");
  EXPECT_THAT(GetText(), AllOf(HasSubstr("closing T1 would leave a capacity of 75%"),
                               HasSubstr("--version T3 --min-capacity 75%")));
  dataset.rollouts.active.value().min_capacity = 0.75;
  EXPECT_THAT(GetText(), Not(HasSubstr("--min-capacity")));
  RunPass();
  EXPECT_EQ(GetNode("a", "1").allowed_standby, "");
}

}  // namespace
}  // namespace lockstep::test
