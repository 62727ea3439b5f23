// The leader's decisions about the analysis of live traffic, and the comparison behind them.
#include "common/controller/snapshot_reduction.h"
#include "coordinator/cli/operator_actions.h"
#include "tests/unit/reconcile_fixture.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

class AnalyzedRollout : public test::ReconcileTest {
 protected:
  // Every node on the stable version reports `recent_request_count` requests.
  void StartRollout(int a_node_count, int b_node_count, uint64_t recent_request_count = 100) {
    const Spec spec = *dataset.spec;
    dataset = {test::MakeTwoServiceDataset(a_node_count, b_node_count)};
    dataset.spec = spec;
    for (auto& [name, service] : dataset.services) {
      for (auto& [node, record] : service.nodes) {
        record.counts_requests = true;
        assessment.recent_request_counts[GetStatisticsZnodeName(name, node)] = recent_request_count;
      }
    }
    RequestRollout("T2");
    RunUntilUnchanged();
  }
  void RunUntilUnchangedAfter(Duration elapsed) {
    RunPass(elapsed);
    RunUntilUnchanged();
  }
  [[nodiscard]] std::vector<std::string> ListSampledNodes() const {
    return dataset.FindNodes(
        [](const NodeRecord& record, bool /*present*/) { return record.sampled; });
  }
  [[nodiscard]] Verdict GetFinalVerdict() const {
    return dataset.rollouts.results.back().analysis.value().verdict;
  }
};

TEST_F(AnalyzedRollout, WaitsOnOneNodeOfEachServiceUntilTheTargetIsNoWorse) {
  dataset.spec->services["b"].max_parallel = {2};
  StartRollout(4, 4);
  EXPECT_THAT(ListNodesServing("T2"), ElementsAre("a/1", "b/1"));
  assessment.verdict = Verdict::kNoWorse;
  RunUntilUnchanged();
  EXPECT_EQ(dataset.rollouts.stable(), "T2");
  EXPECT_EQ(GetFinalVerdict(), Verdict::kNoWorse);
  EXPECT_THAT(ListSampledNodes(), IsEmpty());
}

TEST_F(AnalyzedRollout, AWorseVerdictIsStoredAndTheRollbackIsNotAnalyzed) {
  dataset.spec->pause_on_failure = true;
  StartRollout(4, 4);
  assessment = {Verdict::kWorse, "too many errors"};
  RunPass();
  ChangeLeader();
  assessment = {Verdict::kNoWorse};
  RunUntilUnchangedAfter(1h);
  EXPECT_THAT(FindStopCause(dataset).value().message, HasSubstr("T2 worse: too many errors"));
  EXPECT_THAT(ListNodesServing("T2"), SizeIs(2));

  dataset.spec->pause_on_failure = false;
  RunPass();
  EXPECT_TRUE(dataset.rollouts.is_rolling_back());
  EXPECT_FALSE(dataset.IsBeingAnalyzed());
}

TEST_F(AnalyzedRollout, ResumeOverridesAWorseVerdict) {
  dataset.spec->pause_on_failure = true;
  StartRollout(4, 4);
  assessment = {Verdict::kWorse, "too many errors"};
  RunPass();
  ResumeRollouts(dataset);
  RunUntilUnchanged();
  EXPECT_EQ(dataset.rollouts.stable(), "T2");
}

TEST_F(AnalyzedRollout, IsInconclusiveAfterMaxWaitWhichASlowWarmUpExtends) {
  StartRollout(4, 4);
  assessment.was_slow_in_warm_up = true;
  RunUntilUnchangedAfter(24s);
  EXPECT_THAT(ListNodesServing("T2"), SizeIs(2));
  RunUntilUnchangedAfter(1s);
  EXPECT_EQ(GetFinalVerdict(), Verdict::kInconclusive);
}

TEST_F(AnalyzedRollout, DoesNotWaitWithoutTraffic) {
  StartRollout(4, 4, /*recent_request_count=*/2);
  EXPECT_EQ(dataset.rollouts.stable(), "T2");
  EXPECT_EQ(GetFinalVerdict(), Verdict::kInconclusive);
}

TEST_F(AnalyzedRollout, DoesNotWaitIfAServiceHasOneNode) {
  dataset.spec->min_capacity = 0;
  dataset.spec->analysis.value().hold_if_inconclusive = true;
  for (const uint64_t recent_request_count : {0, 100}) {
    StartRollout(3, 1, recent_request_count);
    EXPECT_EQ(dataset.rollouts.stable(), "T2") << recent_request_count;
  }
}

TEST_F(AnalyzedRollout, RollsBackIfAToleratedFailureLeavesNoCanary) {
  dataset.spec->max_failures = {2};
  StartRollout(2, 2);
  GetNode("a", "1") = {{.version = "T1", .dirty = true}, {}, {.failure = Failure{"T2"}}};
  GetNode("b", "1") = GetNode("a", "1");
  RunUntilUnchanged();
  ASSERT_TRUE(dataset.rollouts.FindResult("T2"));
  EXPECT_EQ(dataset.rollouts.FindResult("T2")->outcome, Outcome::kRolledBack);
}

TEST_F(AnalyzedRollout, EachStepHasItsOwnVerdict) {
  dataset.spec->steps = {{{.nodes = 1}, 1min}, {{.nodes = 2}, 1min}};
  dataset.spec->analysis.value().hold_if_inconclusive = true;
  StartRollout(4, 4);
  for (const int canary_count : {2, 4}) {
    RunUntilUnchangedAfter(1h);
    EXPECT_THAT(ListNodesServing("T2"), SizeIs(canary_count));
    ResumeRollouts(dataset);
    RunUntilUnchanged();
  }
  EXPECT_EQ(dataset.rollouts.stable(), "T2");
}

TEST_F(AnalyzedRollout, SamplesAsManyNodesInALargeFleetAsInASmallOne) {
  for (const int node_count : {10, 5000}) {
    StartRollout(node_count, node_count);
    EXPECT_THAT(ListSampledNodes(), SizeIs(8));
  }
  const Decision decision =
      ReconcileReduced({dataset, {}, {now, wall_time}, memory, checks, assessment});
  EXPECT_LT(decision.desired.service("a").nodes.size(), 10) << "sampling defeats the reduction";
}

// Service a calls service b. Each has one node on each version.
class Comparison : public testing::Test {
 protected:
  void EvaluateInterval(uint64_t target_error_count, uint64_t stable_error_count) {
    for (const std::string service : {"a", "b"}) {
      for (const std::string version : {"T1", "T2"}) {
        NodeStatistics& report = reports[service + version];
        report.service = service;
        report.version = version;
        report.counts.latency_buckets[0] += 1000;
        report.counts.error_count += version == "T2" ? target_error_count : stable_error_count;
      }
    }
    comparison.EvaluateInterval(reports);
  }

  TrafficComparison::Reports reports;
  TrafficComparison comparison{*test::MakeTwoServiceDataset(1, 1).spec, "T2", "T1"};
};

TEST_F(Comparison, IsUndecidedUntilErrorsPersistAndThenNamesTheDeepestService) {
  for (int look = 0; look < 3; ++look) {
    EvaluateInterval(300, 0);
    EXPECT_EQ(comparison.Assess().verdict, Verdict::kPending) << "despite min_requests";
  }
  EvaluateInterval(300, 0);
  EXPECT_EQ(comparison.Assess().verdict, Verdict::kWorse);
  EXPECT_EQ(comparison.Assess().evidence,
            "at b, 1200 of 4000 requests (30%) failed on T2, and 0 of 4000 requests (0%) on T1");
}

TEST_F(Comparison, ACalleesWarmUpDoesNotCountAgainstItsCallers) {
  reports = {{"old", {.service = "a", .version = "T1"}},
             {"new", {.service = "a", .version = "T2"}}};
  const auto add_slow_looks = [&](const std::set<std::string>& cold_services) {
    for (int look = 0; look < 10; ++look) {
      reports["old"].counts.latency_buckets[0] += 100;
      reports["new"].counts.latency_buckets[20] += 100;
      reports["new"].warm_counts = reports["new"].counts;
      comparison.EvaluateInterval(reports, cold_services);
    }
    return comparison.Assess().verdict;
  };
  EXPECT_EQ(add_slow_looks({"b"}), Verdict::kPending);
  EXPECT_EQ(add_slow_looks({}), Verdict::kWorse);
}

TEST_F(Comparison, FiveTimesTheErrorsAreNeverNoWorse) {
  for (int look = 0; look < 3; ++look) {
    EvaluateInterval(100, 20);
    EXPECT_EQ(comparison.Assess().verdict, Verdict::kPending);
  }
}

TEST_F(Comparison, DetectsErrorsAfterALongGoodPeriod) {
  for (int look = 0; look < 1000; ++look) EvaluateInterval(5, 5);
  for (int look = 0; look < 12; ++look) EvaluateInterval(50, 5);
  EXPECT_EQ(comparison.Assess().verdict, Verdict::kWorse);
}

TEST_F(Comparison, AnOutageOfBothVersionsIsNoEvidence) {
  for (int look = 0; look < 100; ++look) EvaluateInterval(1000, 1000);
  EXPECT_EQ(comparison.Assess().verdict, Verdict::kNoWorse);
}

}  // namespace
}  // namespace lockstep
