// Runs the comparison of live traffic on seeded synthetic requests, to measure its false alarms and
// how soon it detects a bad version.
#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "common/controller/traffic_comparison.h"

namespace lockstep::test {
namespace {

constexpr double kReportIntervalSeconds = std::chrono::duration<double>(kReportInterval).count();
constexpr double kWarmUpSeconds = std::chrono::duration<double>(AnalysisSettings().warm_up).count();

struct ErrorPeriod {
  double start = 0;
  double end = 0;
  double error_rate = 0;

  // The error rate that it adds to the look that ends at `time`.
  [[nodiscard]] double GetErrorRate(double time) const {
    const double overlap = std::min(end, time) - std::max(start, time - kReportIntervalSeconds);
    return error_rate * std::max(0.0, overlap) / kReportIntervalSeconds;
  }
};

struct SyntheticNode {
  NodeStatistics report;
  double requests_per_second = 0;
  double error_rate = 0;
  double median_latency_ms = 0;
  double clock_offset = 0;  // In seconds.
  double slow_start_seconds = 0;
  double slow_start_factor = 1;
  std::vector<ErrorPeriod> error_periods;
};

// A service with one node on the target and two on the stable version.
class SyntheticService {
 public:
  SyntheticService(unsigned seed, double node_requests_per_second, double error_rate,
                   double median_latency_ms)
      : random_(seed) {
    for (const char* version : {"T2", "T1", "T1"})
      nodes.push_back({{.service = "a", .version = version},
                       node_requests_per_second,
                       error_rate,
                       median_latency_ms});
  }

  double DrawUniform(double min, double max) {
    return std::uniform_real_distribution(min, max)(random_);
  }
  double DrawLogNormal(double sigma) { return std::lognormal_distribution(0.0, sigma)(random_); }

  // Returns the time of the verdict "worse", or nullopt if there is none within `duration` seconds.
  std::optional<double> FindWorseVerdictTime(double duration) {
    TrafficComparison comparison({.services = {{"a", {}}}}, "T2", "T1");
    for (int look = 1; look * kReportIntervalSeconds <= duration; ++look) {
      TrafficComparison::Reports reports;
      for (SyntheticNode& node : nodes) {
        AddRequests(node, look * kReportIntervalSeconds);
        reports.emplace(std::to_string(reports.size()), node.report);
      }
      comparison.EvaluateInterval(reports);
      if (comparison.Assess().verdict == Verdict::kWorse) return look * kReportIntervalSeconds;
    }
    return std::nullopt;
  }

  std::vector<SyntheticNode> nodes;

 private:
  // Latencies are log-normal, with a p90 of about twice the median.
  void AddRequests(SyntheticNode& node, double time) {
    double error_rate = node.error_rate;
    for (const ErrorPeriod& period : node.error_periods)
      error_rate += period.GetErrorRate(time + node.clock_offset);
    const double median_ms =
        node.median_latency_ms * (time <= node.slow_start_seconds ? node.slow_start_factor : 1);
    const int request_count =
        std::poisson_distribution(node.requests_per_second * kReportIntervalSeconds)(random_);
    RequestCounts counts{.error_count = static_cast<uint64_t>(std::binomial_distribution(
                             request_count, std::min(error_rate, 1.0))(random_))};
    std::lognormal_distribution latency_us(std::log(median_ms * 1000), 0.55);
    for (int request = 0; request < request_count; ++request)
      ++counts.latency_buckets[GetLatencyBucket(
          std::chrono::microseconds(std::lround(latency_us(random_))))];
    node.report.counts += counts;
    if (time > kWarmUpSeconds) node.report.warm_counts += counts;
  }

  std::mt19937 random_;
};

TEST(AnalysisSimulation, RollsBackAtMostOnePercentOfGoodVersions) {
  constexpr unsigned kRolloutCount = 1000;
  int rollback_count = 0;
  for (unsigned seed = 0; seed < kRolloutCount; ++seed) {
    // The periods are coprime, so every combination occurs.
    const double node_requests_per_second = std::array{0.5, 2.0, 20.0, 70.0, 300.0}[seed % 5];
    const double error_rate = std::array{0.0, 0.005, 0.03}[seed % 3];
    const double duration = std::array{20, 20, 30, 30, 60, 60, 300}[seed % 7];
    SyntheticService service(seed, node_requests_per_second, error_rate, seed % 2 == 0 ? 2 : 40);
    const double outage_start = service.DrawUniform(0, duration);
    const ErrorPeriod outage{outage_start, outage_start + service.DrawUniform(0.2, 20),
                             seed % 11 < 4 ? service.DrawUniform(0.2, 1) : 0};
    for (SyntheticNode& node : service.nodes) {
      node.requests_per_second *= service.DrawLogNormal(0.3);
      node.error_rate *= service.DrawLogNormal(0.25);
      node.median_latency_ms *= service.DrawLogNormal(0.2);
      node.clock_offset = service.DrawUniform(-0.1, 0.1);
      node.error_periods = {outage};
      // Each host has a burst of errors of its own, on average every two minutes.
      for (double start = 0; (start -= 120 * std::log(service.DrawUniform(1e-9, 1))) < duration;)
        node.error_periods.push_back(
            {start, start + service.DrawUniform(0.05, 1), service.DrawUniform(0.1, 1)});
    }
    service.nodes[0].slow_start_seconds = service.DrawUniform(0, kWarmUpSeconds);
    service.nodes[0].slow_start_factor = service.DrawUniform(1, 20);
    rollback_count += service.FindWorseVerdictTime(duration) ? 1 : 0;
  }
  RecordProperty("rollback_count", rollback_count);
  EXPECT_LE(rollback_count, kRolloutCount / 100);
}

struct Regression {
  const char* name;
  double node_requests_per_second;
  double error_rate;
  double latency_factor;
  double max_seconds;
};

TEST(AnalysisSimulation, DetectsBadVersionsInTime) {
  for (const Regression& regression :
       {Regression{"30% errors", 67, 0.3, 1, 2.5}, Regression{"5% errors", 100, 0.05, 1, 15},
        Regression{"10 times the latency", 67, 0.005, 10, kWarmUpSeconds + 2.5}}) {
    int timely_count = 0;
    for (unsigned seed = 0; seed < 100; ++seed) {
      SyntheticService service(seed, regression.node_requests_per_second, 0.005, 5);
      service.nodes[0].error_rate = regression.error_rate;
      service.nodes[0].median_latency_ms *= regression.latency_factor;
      timely_count += service.FindWorseVerdictTime(regression.max_seconds) ? 1 : 0;
    }
    RecordProperty(regression.name, timely_count);
    EXPECT_GE(timely_count, 95) << regression.name;
  }
}

}  // namespace
}  // namespace lockstep::test
