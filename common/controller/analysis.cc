#include "common/controller/analysis.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "common/model/canary_steps.h"
#include "common/scheduler/planner.h"
#include "common/scheduler/stop_conditions.h"

namespace lockstep {
namespace {

// Both are for each of the two versions. Callers are sampled first: a callee's faults show in them.
constexpr size_t kMaxSampledNodes = 24;
constexpr size_t kMaxSampledNodesPerService = 3;

// Extends max_wait before a blue-green shift, while the target looks worse.
constexpr int kSuspiciousWaitFactor = 4;

bool CanReport(const NodeRecord& record, bool present) {
  return present && record.counts_requests && !record.drained && !record.leaving;
}

// Returns true once the sampled nodes on the stable version have reported, if no service seems to
// have had kMinRecentRequests.
bool LacksTraffic(const Dataset& dataset, const Assessment& assessment) {
  const std::string stable = dataset.rollouts.GetFallbackVersion();
  bool has_report = false;
  for (const auto& [name, service] : dataset.services) {
    uint64_t request_count = 0;
    uint64_t report_count = 0;
    for (const auto& [node, record] : service.nodes) {
      if (!record.sampled || !record.Serves(stable)) continue;
      const auto report = assessment.recent_request_counts.find(GetStatisticsZnodeName(name, node));
      if (report == assessment.recent_request_counts.end()) return false;
      request_count += std::min(report->second, kMinRecentRequests);
      ++report_count;
    }
    if (report_count > 0 && request_count * service.size() >= kMinRecentRequests * report_count)
      return false;
    has_report |= report_count > 0;
  }
  return has_report;
}

enum class CanaryState {
  kNotDue,      // The rollout is paused, fetching, or on its way to a step.
  kSwapping,    // Only in a rollout without steps.
  kReady,       // The canaries serve, or nothing is in progress that could make them.
  kImpossible,  // The two versions cannot serve together, as if a callee has one node.
};

CanaryState GetCanaryState(const DatasetUpdate& dataset) {
  const bool has_hold = dataset.rollouts.active.value().hold.has_value();
  if (!has_hold && !dataset.LimitsSlotsForAnalysis()) return CanaryState::kNotDue;
  // In both cases, a blue-green target may be getting no traffic.
  if (HasBlueGreenService(*dataset.spec) && (dataset.rollouts.paused || FindStopCause(dataset)))
    return CanaryState::kNotDue;
  const FleetCounts counts = CountNodes(dataset);
  const std::vector<double> shares = counts.ComputeShares(AbsentAs::kRecovered);
  const bool is_loading = counts.FindLoadingService().has_value();
  if ((counts.ComputeShares(AbsentAs::kDown)[kTargetIndex] > 0 && !is_loading) || has_hold) {
    const bool has_other_version =
        std::ranges::any_of(shares | std::views::drop(1), [](double share) { return share > 0; });
    return has_other_version ? CanaryState::kReady : CanaryState::kImpossible;
  }
  const auto lacks_data = [](const ServiceCounts& service) {
    return service.has_target() && !service.any_node_has_target;
  };
  if (std::ranges::any_of(counts.services, lacks_data) ||
      GetPauseReason(dataset, dataset.author.time) != PauseReason::kNone)
    return CanaryState::kNotDue;
  if (is_loading || std::ranges::any_of(counts.services, &ServiceCounts::is_in_progress) ||
      std::ranges::none_of(counts.services, &ServiceCounts::canary_count))
    return CanaryState::kSwapping;
  bool is_blocked_by_pairing = false;
  for (int index = 0; index < std::ssize(counts.services); ++index) {
    const BlockReason reason = EvaluateGrant(counts, index).block_reason;
    if (reason == BlockReason::kNone) return CanaryState::kSwapping;
    is_blocked_by_pairing |= reason == BlockReason::kPairing;
  }
  return is_blocked_by_pairing ? CanaryState::kImpossible : CanaryState::kReady;
}

void SetVerdict(DatasetUpdate& dataset, Verdict verdict, std::string evidence) {
  Rollout& active = dataset.rollouts.active.value();
  active.analysis = {verdict, std::move(evidence)};
  const std::string text = active.analysis->Describe(active.version);
  if (verdict == Verdict::kWorse) active.check_failure = {active.version, text};
  const EventKind kind = verdict == Verdict::kWorse ? EventKind::kFailure : EventKind::kStep;
  dataset.AddEvent(active, kind, text, FindCanaries(dataset)).rule = kAnalysisRule;
}

}  // namespace

bool CanAnalyze(const Dataset& dataset) {
  const std::string stable = dataset.rollouts.GetFallbackVersion();
  const auto is_baseline = [&](const NodeRecord& record, bool present) {
    return CanReport(record, present) && record.Serves(stable);
  };
  return dataset.spec->analysis && !dataset.spec->queue_order && CanRollBack(dataset.rollouts) &&
         !dataset.FindNodes(is_baseline).empty();
}

void ReconcileVerdict(DatasetUpdate& dataset, const Assessment& assessment,
                      ConditionTimers& timers) {
  if (!dataset.IsBeingAnalyzed() || dataset.rollouts.active.value().check_failure) return;
  Rollout& active = dataset.rollouts.active.value();
  const Verdict stored = active.analysis.value().verdict;
  if (assessment.verdict != Verdict::kPending && assessment.verdict != stored)
    return SetVerdict(dataset, assessment.verdict, assessment.evidence);
  if (!dataset.AwaitsVerdict()) return;

  const CanaryState canary_state = GetCanaryState(dataset);
  if (canary_state == CanaryState::kImpossible) {
    SetVerdict(dataset, Verdict::kInconclusive, "the two versions do not serve at the same time");
    // No requests could change this verdict, so it never holds the rollout.
    active.analysis.value().is_accepted = true;
    return;
  }
  // A blue-green target gets all traffic after the verdict, which ends the comparison.
  const bool is_final = HasBlueGreenService(*dataset.spec);
  if (stored != Verdict::kPending || canary_state == CanaryState::kNotDue ||
      (is_final && canary_state != CanaryState::kReady))
    return;
  if (LacksTraffic(dataset, assessment)) {
    return SetVerdict(dataset, Verdict::kInconclusive,
                      fmt::format("{} had fewer than {} requests in the last {}",
                                  dataset.rollouts.GetFallbackVersion(), kMinRecentRequests,
                                  FormatDuration(kRecentRequestWindow)));
  }
  const AnalysisSettings& settings = dataset.spec->analysis.value();
  const Duration limit =
      settings.max_wait * (is_final && assessment.is_suspicious ? kSuspiciousWaitFactor : 1) +
      (assessment.was_slow_in_warm_up ? settings.warm_up : Duration());
  const TimerKey key{TimerKind::kAnalysis,
                     fmt::format("{} {}", active.id, active.step.value_or(0))};
  if (canary_state == CanaryState::kReady && timers.HasElapsed(key, limit))
    SetVerdict(dataset, Verdict::kInconclusive, assessment.evidence);
}

void UpdateSampledNodes(Dataset& dataset) {
  const std::string target = dataset.rollouts.target();
  const std::string stable = dataset.rollouts.GetFallbackVersion();
  const size_t nodes_per_service = std::max<size_t>(1, kMaxSampledNodes / dataset.services.size());
  size_t remaining_service_count = dataset.IsBeingAnalyzed() ? kMaxSampledNodes : 0;
  for (const std::string& name : SortCallersFirst(*dataset.spec)) {
    ServiceState& service = dataset.services.at(name);
    // A blue-green node gives the target only part of its requests, so more of them report.
    const size_t max_count = GetSwapMode(*dataset.spec, name) == SwapMode::kBlueGreen
                                 ? nodes_per_service
                                 : std::min(nodes_per_service, kMaxSampledNodesPerService);
    std::vector<NodeRecord*> on_target;
    std::vector<NodeRecord*> on_stable;
    // Nodes swap in name order, so the last ones remain on the stable version for longest.
    for (auto& [node, record] : std::views::reverse(service.nodes)) {
      const bool is_eligible =
          remaining_service_count > 0 && CanReport(record, service.present.contains(node));
      const bool has_target =
          record.slot ? record.slot->version == target : record.HasLoaded(target);
      if (is_eligible && has_target && !record.IsExcluded()) {
        on_target.push_back(&record);
      } else if (is_eligible && record.Serves(stable)) {
        on_stable.push_back(&record);
      } else {
        record.sampled = false;
      }
    }
    if (on_target.size() + on_stable.size() > 0) --remaining_service_count;
    for (std::vector<NodeRecord*>* records : {&on_target, &on_stable}) {
      std::ranges::stable_partition(*records, &NodeRecord::sampled);
      for (size_t index = 0; index < records->size(); ++index)
        (*records)[index]->sampled = index < max_count;
    }
  }
}

}  // namespace lockstep
