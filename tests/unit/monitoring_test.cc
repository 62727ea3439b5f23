// The decisions behind the dashboard and the alerts.
#include <nlohmann/json.hpp>

#include "common/runtime/asio_loop.h"
#include "coordinator/dashboard/capacity_trace.h"
#include "coordinator/dashboard/panels.h"
#include "coordinator/dashboard/redact.h"
#include "coordinator/server/monitor_server.h"
#include "coordinator/status/render.h"
#include "tests/unit/reconcile_fixture.h"

namespace lockstep::test {
namespace {

using namespace std::chrono_literals;

class Alerting : public ReconcileTest {
 protected:
  DatasetStatus GetStatus() {
    return SummarizeDataset({{"index", dataset}}, "index", {overlapping_datasets, wall_time});
  }
  RolloutCondition GetCondition() { return GetRolloutCondition(GetStatus()); }
  int CountOutdatedInFirstService() {
    const DatasetStatus status = GetStatus();
    return CountOutdatedNodes(status, status.services.front());
  }
};

TEST_F(Alerting, AManualHoldOrAPauseIsNotReportedAsBlocked) {
  dataset.spec->steps = {{.to = {.nodes = 1}}};
  EXPECT_EQ(GetCondition(), RolloutCondition::kIdle);
  RequestRollout("T2");
  RunPass();
  EXPECT_EQ(GetCondition(), RolloutCondition::kProgressing);
  dataset.rollouts.paused.emplace();
  EXPECT_EQ(GetCondition(), RolloutCondition::kSuspended);
  dataset.rollouts.paused.reset();
  RunUntilUnchanged();
  EXPECT_EQ(GetCondition(), RolloutCondition::kSuspended);
  dataset.spec->steps[0].hold = 1h;
  EXPECT_EQ(GetCondition(), RolloutCondition::kWaiting);
  // The hold has elapsed, but the rollout has not left the step.
  dataset.rollouts.active->hold->expired = true;
  EXPECT_EQ(GetCondition(), RolloutCondition::kProgressing);
}

TEST_F(Alerting, AClosedWindowIsReportedAsWaiting) {
  dataset.spec->windows = {"Mon 02:00-03:00 UTC"};
  RequestRollout("T2");
  RunUntilUnchanged();
  EXPECT_EQ(GetCondition(), RolloutCondition::kWaiting);
}

TEST_F(Alerting, TheFloorBlocksAndAFailureBlocksEvenWhenPaused) {
  StartStagedRollout(dataset, "T2");
  dataset.spec->min_capacity = 0.9;
  EXPECT_EQ(GetCondition(), RolloutCondition::kBlocked);
  dataset.spec->min_capacity = 0;
  dataset.spec->pause_on_failure = true;
  dataset.rollouts.paused.emplace();
  GetNode("a", "1").failure = Failure{.version = "T2"};
  EXPECT_EQ(GetCondition(), RolloutCondition::kBlocked);
}

TEST_F(Alerting, ANodeCountsAsOutdatedUnlessItIsDrainedOrARolloutCanUpdateIt) {
  EXPECT_EQ(CountOutdatedInFirstService(), 0);
  GetNode("a", "1") = MakeServingNode("T0");
  EXPECT_EQ(CountOutdatedInFirstService(), 1);
  StartStagedRollout(dataset, "T2");
  EXPECT_EQ(CountOutdatedInFirstService(), 0);
  // Rollouts that follow one another must not keep the alert from firing.
  GetNode("a", "1").failure.emplace();
  EXPECT_EQ(CountOutdatedInFirstService(), 1);
  GetNode("a", "1").drained.emplace();
  EXPECT_EQ(CountOutdatedInFirstService(), 0);
}

TEST_F(Alerting, EachWithdrawnNodeNamesItsOwnCallers) {
  GetNode("a", "2") = GetNode("b", "2") = MakeServingNode("T0");
  AssignAddresses();
  StartStagedRollout(dataset, "T2");
  for (const char* node : {"1", "2"}) {
    GetNode("b", node).slot = Slot{"T2"};
    GetNode("b", node).withdrawal = Withdrawal{1};
  }
  for (const char* reason : {"b/1 waits for a/1 to", "b/2 waits for a/2 to"}) {
    EXPECT_THAT(GetStatus().blockers,
                testing::Contains(testing::Field(&Blocker::message, testing::StartsWith(reason))));
  }
}

TEST_F(Alerting, AnUnreachableFloorIsCriticalAndAPauseIsAWarning) {
  const auto has_blocker = [](BlockerReason reason, Severity severity) {
    return testing::Contains(testing::AllOf(testing::Field(&Blocker::reason, reason),
                                            testing::Field(&Blocker::severity, severity)));
  };
  StartStagedRollout(dataset, "T2");
  dataset.spec->min_capacity = 0.9;
  EXPECT_THAT(GetStatus().blockers,
              has_blocker(BlockerReason::kFloorDeadlocked, Severity::kCritical));
  dataset.rollouts.paused.emplace();
  EXPECT_THAT(GetStatus().blockers, has_blocker(BlockerReason::kPaused, Severity::kWarning));
}

TEST(Blocker, SeverityDoesNotFollowFromTheMessage) {
  struct TestCase {
    Severity severity;
    RolloutCondition expected_condition;
    std::string expected_prefix;
  };
  for (const TestCase& test_case :
       std::vector<TestCase>{{Severity::kInfo, RolloutCondition::kProgressing, "waiting (lock)"},
                             {Severity::kWarning, RolloutCondition::kProgressing, "held (lock)"},
                             {Severity::kCritical, RolloutCondition::kBlocked, "held (lock)"}}) {
    for (const char* text : {"", "run `lockstep resume index`"}) {
      SCOPED_TRACE(text);
      const Blocker blocker{BlockerReason::kQueuedForLock, test_case.severity, {}, text, text};
      const DatasetStatus status{.state = DatasetState::kRollingOut,
                                 .active = Rollout{.version = "T2"},
                                 .blockers = {blocker}};
      EXPECT_EQ(GetRolloutCondition(status), test_case.expected_condition);
      EXPECT_THAT(FormatBlocker(blocker), testing::StartsWith(test_case.expected_prefix));
    }
  }
}

// MakeBlocker's messages and suggested actions are runtime format strings, which the compiler does
// not check.
TEST(Blocker, EveryReasonHasAMessageAndActionableOnesSuggestAnAction) {
  for (int index = 0; index < std::to_underlying(BlockerReason::kCount); ++index) {
    const Blocker blocker = MakeBlocker(BlockerReason(index), {}, {"a/1"}, {"x", "y", "z"});
    EXPECT_NE(blocker.message, "") << index;
    EXPECT_EQ(blocker.suggested_action.empty(), !blocker.is_actionable()) << index;
  }
}

TEST(Heartbeat, DetectsAStalledLoop) {
  AsioLoop loop;
  const Instant before = loop.Now();
  const Heartbeat heartbeat(loop, [] { return HealthStatus{.leading = true}; });
  EXPECT_TRUE(heartbeat.GetHealth(before + Heartbeat::kStallTimeout).value().leading);
  EXPECT_FALSE(heartbeat.GetHealth(loop.Now() + Heartbeat::kStallTimeout + 1s));
}

TEST(CapacityTrace, StaysBoundedAndKeepsTheMinimum) {
  CapacityTrace trace;
  const WallTime min_capacity_time = WallTime(100s);
  for (int second = 0; second < 10'000; ++second) {
    const WallTime sample_time{1s * second};
    trace.Add(
        {sample_time,
         VersionShares{{"T1", sample_time == min_capacity_time ? 0.1 : 0.8 + 0.1 * (second % 2)}}});
  }
  const std::vector<CapacitySample>& samples = trace.samples();
  EXPECT_EQ(samples.size(), CapacityTrace::kMaxSamples);
  EXPECT_EQ(samples.back().at, WallTime(9999s));
  const auto after = std::ranges::upper_bound(samples, min_capacity_time, {}, &CapacitySample::at);
  EXPECT_EQ(std::prev(after)->shares, (VersionShares{{"T1", 0.1}}));
  EXPECT_LT(after->at - std::prev(after)->at, 10min);

  trace.Add({WallTime(48h)});
  EXPECT_THAT(samples, testing::SizeIs(2));
}

class TrafficTraceTest : public testing::Test {
 protected:
  TrafficTraceTest() {
    dataset.spec.emplace().services["a"] = {};
    dataset.rollouts.good_versions = {"T1"};
    StartRollout({.id = "first", .version = "T2", .analysis = Analysis()});
  }

  void StartRollout(Rollout rollout) {
    dataset.rollouts.active = std::move(rollout);
    trace.UpdateRollout(dataset);
  }

  void EndRollout(Outcome outcome) {
    dataset.rollouts.EndRollout(dataset.rollouts.active, outcome);
    trace.UpdateRollout(dataset);
  }

  // The counts are cumulative. Every request takes 2 ms.
  static NodeStatistics MakeReport(std::string version, uint64_t request_count,
                                   uint64_t error_count = 0) {
    NodeStatistics report{"first", "a", std::move(version), WallTime(1s)};
    report.counts.latency_buckets[GetLatencyBucket(2ms)] = request_count;
    report.counts.error_count = error_count;
    return report;
  }

  void AddReport(const std::string& name, const NodeStatistics& report, Duration time) {
    trace.AddReport(name, report, WallTime(time), connected_at);
  }

  [[nodiscard]] nlohmann::json GetPanel() const {
    return nlohmann::json::parse(BuildTrafficPanel(trace).json);
  }

  // `role` is "stable" or "target".
  [[nodiscard]] std::string GetSeries(const char* role, const char* key = "samples") const {
    return GetPanel().at("services").at(0).at(role).at(key).dump();
  }

  Dataset dataset;
  TrafficTrace trace;
  WallTime connected_at;
};

TEST_F(TrafficTraceTest, SumsTheIncreasesOfEachVersionPerSecond) {
  AddReport("a,1", MakeReport("T1", 10), 1500ms);
  AddReport("a,2", MakeReport("T1", 5, 1), 1500ms);
  AddReport("a,1", MakeReport("T1", 30), 2000ms);
  AddReport("a,1", MakeReport("T1", 30), 3000ms);
  AddReport("a,2", MakeReport("T2", 8, 4), 4500ms);
  EXPECT_EQ(GetPanel().at("intervals").dump(), "[[1000,2000],[4000,5000]]");
  EXPECT_EQ(GetSeries("stable"), "[[35,1,2.0],null]");
  EXPECT_EQ(GetSeries("target"), "[null,[8,4,2.0]]");
}

TEST_F(TrafficTraceTest, OmitsRequestsFromBeforeTheConnection) {
  connected_at = WallTime(10s);
  AddReport("a,1", MakeReport("T1", 100), 10s);
  AddReport("a,1", MakeReport("T1", 103), 11s);
  connected_at = WallTime(20s);
  AddReport("a,1", MakeReport("T1", 200), 20s);
  AddReport("a,1", MakeReport("T1", 204), 21s);
  EXPECT_EQ(GetSeries("stable"), "[[3,0,2.0],[4,0,2.0]]");
}

TEST_F(TrafficTraceTest, IgnoresOtherRolloutsServicesAndVersions) {
  for (const auto field :
       {&NodeStatistics::rollout, &NodeStatistics::service, &NodeStatistics::version}) {
    NodeStatistics report = MakeReport("T2", 10);
    report.*field = "other";
    AddReport("a,1", report, 2s);
  }
  EXPECT_THAT(trace.samples(), testing::IsEmpty());
}

TEST_F(TrafficTraceTest, StaysBoundedAndKeepsTheTotals) {
  for (uint64_t count = 1; count <= 10'000; ++count)
    AddReport("a,1", MakeReport("T2", 10 * count, count), 1s + Duration(1000 * count));
  EXPECT_EQ(trace.samples().size(), TrafficTrace::kMaxSamples);
  EXPECT_EQ(trace.samples().front().at, WallTime(1s));
  EXPECT_EQ(trace.samples().back().at, WallTime(10'000s));
  EXPECT_EQ(GetSeries("target", "total"), "[100000,10000,2.0]");
}

TEST_F(TrafficTraceTest, KeepsTheVerdictAndTheSamplesUntilTheNextRollout) {
  AddReport("a,1", MakeReport("T2", 30, 20), 2s);
  dataset.rollouts.active->analysis = {Verdict::kWorse, "20 of 30 requests failed"};
  EndRollout(Outcome::kRolledBack);
  StartRollout({.id = "first-undo", .version = "T1", .rollback = true});
  EndRollout(Outcome::kFinished);
  EXPECT_EQ(GetPanel().at("verdict"), "worse");
  EXPECT_EQ(GetPanel().at("evidence"), "20 of 30 requests failed");
  EXPECT_EQ(GetPanel().at("outcome"), "rolled back");
  EXPECT_EQ(GetSeries("target"), "[[30,20,2.0]]");

  StartRollout({.id = "second", .version = "T3"});
  EXPECT_EQ(BuildTrafficPanel(trace).json, "{}");
  EXPECT_THAT(trace.samples(), testing::IsEmpty());
}

TEST_F(TrafficTraceTest, ReadsAVerdictThatChangedDuringADisconnection) {
  dataset.rollouts.active.value().analysis = {Verdict::kWorse};
  dataset.rollouts.EndRollout(dataset.rollouts.active, Outcome::kRolledBack);
  dataset.rollouts.active = Rollout{.id = "first-undo", .version = "T1", .rollback = true};
  EndRollout(Outcome::kFinished);
  EXPECT_EQ(GetPanel().at("verdict"), "worse");
}

TEST(FindP90Bucket, AllowsATenthOfTheRequestsToBeSlower) {
  RequestCounts counts;
  counts.latency_buckets[3] = 90;
  counts.latency_buckets.back() = 10;
  EXPECT_EQ(FindP90Bucket(counts), 3U);
  ++counts.latency_buckets.back();
  EXPECT_EQ(FindP90Bucket(counts), kLatencyBounds.size());
}

TEST(RedactSecrets, HidesSecrets) {
  for (const auto& [text, expected] : std::vector<std::pair<std::string, std::string>>{
           {"GET https://me:pw@host/a failed", "GET https://(hidden)@host/a failed"},
           {"s3://KEY:se/cr@t@bucket/a", "s3://(hidden)@bucket/a"},
           {"https://t0ken@host/terms@1", "https://(hidden)@host/terms@1"},
           {"http://a/x,http://me:pw@b/y", "http://a/x,http://(hidden)@b/y"},
           {"http://host/a?sig=1&token=2 403", "http://host/a?(hidden) 403"},
           {R"({"address":"h:1","token":"abc"})",
            R"json({"address":"h:1","token":"(hidden)"})json"},
           {R"("{\"password\": \"a b\"}")", R"json("{\"password\": \"(hidden)\"}")json"},
           {"+ AWS_SECRET_ACCESS_KEY=a/b run", "+ AWS_SECRET_ACCESS_KEY=(hidden) run"},
           {"Authorization: Bearer abc\nok", "Authorization: Bearer (hidden)\nok"}}) {
    EXPECT_EQ(RedactSecrets(text), expected);
  }
}

TEST(RedactSecrets, LeavesOtherTextUnchanged) {
  for (const std::string text : {"", "://", "token=", "http://host:80/v1/terms@3", "ops@host",
                                 "unexpected token: x", R"("token":"")", "why? s3://bucket/a"}) {
    EXPECT_EQ(RedactSecrets(text), text);
  }
}

}  // namespace
}  // namespace lockstep::test
