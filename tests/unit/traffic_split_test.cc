// The split that the leader publishes for a step with `traffic`, and how `status` shows it.
#include "common/scheduler/traffic_split.h"

#include <nlohmann/json.hpp>

#include "coordinator/status/render.h"
#include "tests/unit/reconcile_fixture.h"

namespace lockstep {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;
using testing::Pair;

class TrafficStep : public test::ReconcileTest {
 protected:
  // Holds T2 on `canary_count` of the `node_count` nodes of each service.
  void AdvanceToHold(int canary_count, int node_count, double traffic) {
    dataset = {test::MakeTwoServiceDataset(node_count, node_count)};
    dataset.spec->steps = {{.to = {.nodes = canary_count}, .traffic = traffic}};
    RequestRollout("T2");
    RunUntilUnchanged();
    ASSERT_TRUE(dataset.rollouts.active.value().hold);
  }

  [[nodiscard]] double GetTargetTraffic() const {
    return NormalizeShares(dataset.split.shares)["T2"];
  }

  [[nodiscard]] FleetStatus GetStatus() const {
    return {.datasets = {SummarizeDataset({{"index", dataset}}, "index", {})}};
  }
};

TEST_F(TrafficStep, LimitsTheTargetAndPreservesTheCapacity) {
  AdvanceToHold(1, 4, 0.01);
  EXPECT_THAT(dataset.split.shares,
              ElementsAre(Pair("T1", DoubleNear(0.99, 1e-9)), Pair("T2", DoubleNear(0.01, 1e-9))));
  EXPECT_EQ(dataset.split.GetCapacityShares(), (VersionShares{{"T1", 0.75}, {"T2", 0.25}}));
  EXPECT_EQ(Decode<TrafficSplit>(Encode(dataset.split)), dataset.split);
}

TEST_F(TrafficStep, NeverExceedsTheTargetsShareOfCapacity) {
  AdvanceToHold(1, 4, 0.9);
  EXPECT_DOUBLE_EQ(GetTargetTraffic(), 0.25);
}

TEST_F(TrafficStep, AppliesBeforeTheHold) {
  dataset = {test::MakeTwoServiceDataset(4, 4)};
  dataset.spec->steps = {{.to = {.nodes = 2}, .traffic = 0}};
  RequestRollout("T2");
  RunPass();
  for (const char* service : {"a", "b"}) {
    NodeRecord& record = GetNode(service, "1");
    record.version = record.allowed_version = record.staged = "T2";
  }
  RunPass();
  ASSERT_THAT(ListNodesServing("T2"), ElementsAre("a/1", "b/1"));
  ASSERT_FALSE(dataset.rollouts.active.value().hold);
  EXPECT_THAT(dataset.split.shares, ElementsAre(Key("T1")));
}

TEST_F(TrafficStep, IsSuspendedWhileTheStableVersionIsBelowTheFloor) {
  AdvanceToHold(2, 4, 0);
  dataset.gateways["front"] = {};
  EXPECT_EQ(dataset.split.shares, (VersionShares{{"T1", 1}}));
  dataset.services.at("b").present.erase("4");
  RunPass();
  EXPECT_EQ(dataset.split.shares, (VersionShares{{"T1", 0.25}, {"T2", 0.5}}));
  EXPECT_THAT(FormatStatusText(GetStatus()),
              HasSubstr("T2 66.67% (T2 exceeds its limit of 0%: the other versions have too"));
  dataset.services.at("b").present["4"] = {};
  RunPass();
  EXPECT_EQ(dataset.split.shares, (VersionShares{{"T1", 1}}));
}

TEST_F(TrafficStep, IsSuspendedWithoutAStableNodeEvenIfTheFloorIsZero) {
  AdvanceToHold(1, 2, 0);
  dataset.spec->min_capacity = 0;
  dataset.services.at("b").present.erase("2");
  RunPass();
  EXPECT_EQ(dataset.split.shares, (VersionShares{{"T2", 0.5}}));
}

TEST_F(TrafficStep, AChangeWithinTheToleranceIsPublished) {
  AdvanceToHold(1, 4, 0.1);
  dataset.spec->steps[0].traffic = 0.101;
  RunPass();
  EXPECT_NEAR(GetTargetTraffic(), 0.101, 1e-9);
}

TEST_F(TrafficStep, EndsWithItsStep) {
  AdvanceToHold(1, 4, 0);
  dataset.rollouts.active.value().hold.value().expired = true;
  RunPass();
  EXPECT_EQ(dataset.split.limit, std::nullopt);
  EXPECT_GE(GetTargetTraffic(), 0.25);
}

TEST_F(TrafficStep, AppliesDuringARollbackAcrossALeaderChange) {
  AdvanceToHold(2, 4, 0);
  dataset.rollouts.active.value().check_failure = Failure{.version = "T2", .message = "failed"};
  RunPass();
  ChangeLeader();
  RunPass();
  ASSERT_TRUE(dataset.rollouts.is_rolling_back());
  ASSERT_THAT(dataset.split.GetCapacityShares(), ElementsAre(Key("T1"), Key("T2")));
  EXPECT_THAT(dataset.split.shares, ElementsAre(Key("T1")));
  RunUntilUnchanged();
  EXPECT_EQ(dataset.split.limit, std::nullopt);
  EXPECT_EQ(dataset.split.shares, (VersionShares{{"T1", 1}}));
}

TEST_F(TrafficStep, StatusShowsThePublishedShares) {
  AdvanceToHold(1, 4, 0.05);
  EXPECT_THAT(FormatStatusText(GetStatus()),
              HasSubstr("traffic: the limit of 5% for T2 has no effect without a gateway"));
  dataset.gateways["front"] = {};
  EXPECT_THAT(FormatStatusText(GetStatus()),
              HasSubstr("traffic at gateways: T1 95%, T2 5% (T2 is limited to 5%)\n"));
  const nlohmann::json fields = DatasetSummaryToJson(GetStatus().datasets.front());
  EXPECT_NEAR(fields.at("traffic").at("T2").get<double>(), 0.05, 1e-9);
  EXPECT_EQ(fields.at("traffic_limit"), (nlohmann::json{{"version", "T2"}, {"share", 0.05}}));
  EXPECT_EQ(fields.at("capacity").get<double>(), 1);
}

}  // namespace
}  // namespace lockstep
