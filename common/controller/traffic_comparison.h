// Compares the errors and latency of a rollout's target with those of the stable version, service
// by service, from the reports of the sampled nodes. Pure. docs/internals.md explains the test.
#pragma once

#include <array>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "common/model/node_statistics.h"
#include "common/model/rollouts.h"

namespace lockstep {

struct Assessment {
  Verdict verdict = Verdict::kPending;  // Never kInconclusive: that depends on the time.
  std::string evidence;                 // The counts that support the verdict, for display.
  bool was_slow_in_warm_up = false;
  // NodeStatistics::recent_request_count of the nodes on the stable version, by the name of the
  // report.
  std::map<std::string, uint64_t> recent_request_counts;
  bool is_suspicious = false;  // See SequentialTest::IsSuspicious.
};

// Tests whether bad responses are more than `max_ratio` times as frequent on the target as on the
// stable version. It stays valid under repeated looks.
class SequentialTest {
 public:
  struct Sample {
    double request_count = 0;
    double bad_count = 0;
  };

  void EvaluateInterval(Sample target, Sample stable, double max_ratio);

  // The likelihood ratio in favour of a worse target.
  [[nodiscard]] double GetLikelihoodRatio() const;
  [[nodiscard]] bool HasFailed() const;

  // True if the target may well be worse, although it has not failed.
  [[nodiscard]] bool IsSuspicious() const;

  // Of the looks in which both versions had requests.
  [[nodiscard]] int evaluation_count() const { return evaluation_count_; }

 private:
  static constexpr std::array kAlternativeFactors{1.5, 2.0, 4.0, 10.0, 100.0};

  std::array<double, kAlternativeFactors.size()> likelihood_ratios_{1, 1, 1, 1, 1};
  int evaluation_count_ = 0;
  double bad_count_ = 0;  // On the target.
};

class TrafficComparison {
 public:
  using Reports = std::map<std::string, NodeStatistics>;  // By the name of the znode.

  // Requires `spec.analysis`.
  TrafficComparison(Spec spec, std::string target, std::string stable)
      : spec_(std::move(spec)), target_(std::move(target)), stable_(std::move(stable)) {}

  // Tests the requests that `reports` has gained since the previous look. `cold_services` have a
  // node that opened on the target within warm_up, whether or not it reports.
  void EvaluateInterval(const Reports& reports, std::set<std::string> cold_services = {});

  // Discards the evidence of the previous looks.
  void Reset() { comparisons_.clear(); }

  // Sets everything but `recent_request_counts`.
  [[nodiscard]] Assessment Assess() const;

 private:
  struct Traffic {
    RequestCounts target;
    RequestCounts warm_target;
    RequestCounts stable;
  };
  struct ServiceComparison {
    Traffic total;
    SequentialTest errors;
    SequentialTest latency;
  };

  [[nodiscard]] size_t GetFirstSlowBucket(const RequestCounts& stable) const;
  [[nodiscard]] bool WasSlowInWarmUp(const Traffic& total) const;
  [[nodiscard]] std::string DescribeErrors(const std::string& service) const;
  [[nodiscard]] std::string DescribeLatency(const std::string& service) const;
  [[nodiscard]] std::string DescribeWorstService() const;

  Spec spec_;
  AnalysisSettings settings_ = spec_.analysis.value();
  std::vector<std::string> callers_first_ = SortCallersFirst(spec_);
  std::string target_;
  std::string stable_;
  Reports previous_reports_;
  std::map<std::string, ServiceComparison> comparisons_;  // By service.
};

}  // namespace lockstep
