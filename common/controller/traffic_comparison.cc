#include "common/controller/traffic_comparison.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

namespace lockstep {
namespace {

constexpr double kFailureLikelihoodRatio = 100;
constexpr double kMinBadCount = 20;

// However many requests the target has had, it is not called no worse with this much evidence for
// any alternative, or with fewer looks.
constexpr double kSuspiciousLikelihoodRatio = 3;
constexpr int kMinEvaluationCount = 2;

// Real errors come in bursts, so one look has a limited effect: a failure takes four looks, and a
// burst on the stable version does not hide a bad target for long. Neither limit raises the
// expectation of a look's likelihood ratio above 1, on which the test's validity depends.
constexpr double kMaxLikelihoodFactor = 4;
constexpr double kMinLikelihoodFactor = 0.05;

// Added at each look, so that a long good period does not hide a later fault.
constexpr double kLikelihoodRatioIncrement = 1e-4;

// Shorter responses are never slow, so that microseconds do not decide.
constexpr std::chrono::microseconds kMinSlowLatency = std::chrono::milliseconds(5);

// Fewer slow responses in a look are no evidence. At a high rate, the SDK times only a sample.
constexpr double kMinSlowFraction = 0.01;

// The stable version's p90 defines a slow response, so at most this fraction of its own are slow.
constexpr double kTailFraction = 0.1;

SequentialTest::Sample CountErrors(const RequestCounts& counts) {
  const uint64_t request_count = counts.request_count();
  return {static_cast<double>(request_count),
          static_cast<double>(std::min(counts.error_count, request_count))};
}

SequentialTest::Sample CountSlowResponses(const RequestCounts& counts, size_t first_slow_bucket) {
  return {static_cast<double>(counts.request_count()),
          std::ranges::fold_left(
              counts.latency_buckets | std::views::drop(first_slow_bucket), 0.0,
              [](double sum, uint64_t count) { return sum + static_cast<double>(count); })};
}

double GetBadFraction(SequentialTest::Sample sample) {
  return sample.bad_count / std::max(1.0, sample.request_count);
}

// "31 of 102 requests (30.3%)"
std::string FormatSample(SequentialTest::Sample sample) {
  return fmt::format("{:.0f} of {:.0f} requests ({})", sample.bad_count, sample.request_count,
                     FormatPercent(GetBadFraction(sample)));
}

}  // namespace

// Given the number of bad responses in a look, each falls on the target with a probability that
// depends only on the request counts and on the ratio of the two rates. So an outage that both
// versions share is no evidence.
void SequentialTest::EvaluateInterval(Sample target, Sample stable, double max_ratio) {
  if (target.request_count == 0 || stable.request_count == 0) return;
  ++evaluation_count_;
  bad_count_ += target.bad_count;
  const auto get_log_likelihood = [&](double ratio) {
    const double total = ratio * target.request_count + stable.request_count;
    return target.bad_count * std::log(ratio * target.request_count / total) +
           stable.bad_count * std::log(stable.request_count / total);
  };
  for (auto [factor, product] : std::views::zip(kAlternativeFactors, likelihood_ratios_)) {
    const double log_ratio = get_log_likelihood(factor * max_ratio) - get_log_likelihood(max_ratio);
    const double limited = std::exp(std::min(log_ratio, std::log(kMaxLikelihoodFactor)));
    product = product * (kMinLikelihoodFactor + (1 - kMinLikelihoodFactor) * limited) +
              kLikelihoodRatioIncrement;
  }
}

double SequentialTest::GetLikelihoodRatio() const {
  return std::ranges::fold_left(likelihood_ratios_, 0.0, std::plus{}) /
         static_cast<double>(likelihood_ratios_.size());
}

bool SequentialTest::IsSuspicious() const {
  return std::ranges::max(likelihood_ratios_) >= kSuspiciousLikelihoodRatio;
}

bool SequentialTest::HasFailed() const {
  return bad_count_ >= kMinBadCount && GetLikelihoodRatio() >= kFailureLikelihoodRatio;
}

void TrafficComparison::EvaluateInterval(const Reports& reports,
                                         std::set<std::string> cold_services) {
  std::map<std::string, Traffic> increases;
  for (const auto& [name, report] : reports) {
    NodeStatistics previous = std::exchange(previous_reports_[name], report);
    if (!report.Continues(previous)) previous = {};
    Traffic& increase = increases[report.service];
    const RequestCounts new_counts = report.counts.GetIncreaseSince(previous.counts);
    if (report.version == stable_) increase.stable += new_counts;
    if (report.version != target_) continue;
    increase.target += new_counts;
    increase.warm_target += report.warm_counts.GetIncreaseSince(previous.warm_counts);
  }
  for (const auto& [service, increase] : increases) {
    if (increase.warm_target != increase.target) cold_services.insert(service);
  }
  // A callee's warm-up slows its direct and indirect callers, even if they are warm themselves.
  for (const std::string& service : std::views::reverse(callers_first_)) {
    const auto is_cold = [&](const std::string& callee) { return cold_services.contains(callee); };
    if (std::ranges::none_of(spec_.services.at(service).calls, is_cold)) continue;
    cold_services.insert(service);
    if (increases.contains(service)) increases.at(service).warm_target = {};
  }
  for (const auto& [service, increase] : increases) {
    auto& [total, errors, latency] = comparisons_[service];
    total.target += increase.target;
    total.warm_target += increase.warm_target;
    total.stable += increase.stable;
    const double max_ratio = settings_.max_error_ratio.value();
    errors.EvaluateInterval(CountErrors(increase.target), CountErrors(increase.stable), max_ratio);
    const size_t bucket = GetFirstSlowBucket(total.stable);
    SequentialTest::Sample slow = CountSlowResponses(increase.warm_target, bucket);
    if (GetBadFraction(slow) < kMinSlowFraction) slow.bad_count = 0;
    latency.EvaluateInterval(slow, CountSlowResponses(increase.stable, bucket), max_ratio);
  }
}

Assessment TrafficComparison::Assess() const {
  if (std::string evidence = DescribeWorstService(); !evidence.empty())
    return {Verdict::kWorse, std::move(evidence)};

  Assessment assessment{.evidence = target_ + " has had no requests"};
  bool awaits_warm_up = false;
  int evaluation_count = 0;  // Of the busiest service.
  uint64_t max_request_count = 0;
  const auto min_request_count = static_cast<uint64_t>(settings_.min_requests);
  std::string suspicious_evidence;
  for (const auto& [service, comparison] : comparisons_) {
    const Traffic& total = comparison.total;
    if (total.stable.request_count() == 0) continue;
    const bool was_slow = WasSlowInWarmUp(total);
    assessment.was_slow_in_warm_up |= was_slow;
    if (comparison.errors.IsSuspicious()) {
      suspicious_evidence = DescribeErrors(service);
    } else if (comparison.latency.IsSuspicious()) {
      suspicious_evidence = DescribeLatency(service);
    }
    awaits_warm_up |= was_slow && total.warm_target.request_count() < min_request_count;
    if (total.target.request_count() <= max_request_count) continue;
    evaluation_count = comparison.errors.evaluation_count();
    max_request_count = total.target.request_count();
    assessment.evidence = DescribeErrors(service);
  }
  if (!suspicious_evidence.empty()) {
    assessment.evidence = suspicious_evidence;
    assessment.is_suspicious = true;
  } else if (!awaits_warm_up && evaluation_count >= kMinEvaluationCount &&
             max_request_count >= min_request_count) {
    assessment.verdict = Verdict::kNoWorse;
  }
  return assessment;
}

// Returns "" unless a test has failed. A callee's faults show in its callers too, so this names the
// deepest service for which that test has at least half as much evidence, on a logarithmic scale.
std::string TrafficComparison::DescribeWorstService() const {
  for (const auto test : {&ServiceComparison::errors, &ServiceComparison::latency}) {
    const auto has_failed = [&](const auto& entry) { return (entry.second.*test).HasFailed(); };
    if (std::ranges::none_of(comparisons_, has_failed)) continue;
    for (const std::string& service : std::views::reverse(callers_first_)) {
      const auto found = comparisons_.find(service);
      if (found == comparisons_.end() ||
          (found->second.*test).GetLikelihoodRatio() < std::sqrt(kFailureLikelihoodRatio))
        continue;
      return test == &ServiceComparison::errors ? DescribeErrors(service)
                                                : DescribeLatency(service);
    }
  }
  return "";
}

// Returns the first bucket that is entirely above max_latency_ratio times the p90 of `stable`.
size_t TrafficComparison::GetFirstSlowBucket(const RequestCounts& stable) const {
  const size_t p90_bucket = FindP90Bucket(stable);
  if (p90_bucket >= kLatencyBounds.size()) return kLatencyBucketCount;
  const auto limit = std::chrono::duration_cast<std::chrono::microseconds>(
      kLatencyBounds[p90_bucket] * settings_.max_latency_ratio.value());
  return std::min(GetLatencyBucket(std::max(limit, kMinSlowLatency)) + 1, kLatencyBucketCount);
}

bool TrafficComparison::WasSlowInWarmUp(const Traffic& total) const {
  const size_t bucket = GetFirstSlowBucket(total.stable);
  const auto warm_up = CountSlowResponses(total.target.GetIncreaseSince(total.warm_target), bucket);
  const double stable_fraction = GetBadFraction(CountSlowResponses(total.stable, bucket));
  return GetBadFraction(warm_up) >
         std::max(kTailFraction, settings_.max_error_ratio.value() * stable_fraction);
}

std::string TrafficComparison::DescribeErrors(const std::string& service) const {
  const Traffic& total = comparisons_.at(service).total;
  return fmt::format("at {}, {} failed on {}, and {} on {}", service,
                     FormatSample(CountErrors(total.target)), target_,
                     FormatSample(CountErrors(total.stable)), stable_);
}

std::string TrafficComparison::DescribeLatency(const std::string& service) const {
  const Traffic& total = comparisons_.at(service).total;
  const size_t bucket = GetFirstSlowBucket(total.stable);
  const auto limit = kLatencyBounds[std::min(bucket, kLatencyBounds.size()) - 1];
  return fmt::format("at {}, {} took over {} on {}, and {} on {}", service,
                     FormatSample(CountSlowResponses(total.warm_target, bucket)),
                     FormatDuration(std::chrono::floor<Duration>(limit)), target_,
                     FormatSample(CountSlowResponses(total.stable, bucket)), stable_);
}

}  // namespace lockstep
