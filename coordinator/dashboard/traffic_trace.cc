#include "coordinator/dashboard/traffic_trace.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "coordinator/dashboard/trace_merge.h"

namespace lockstep {
namespace {

// True if a rollout other than a rollback has started since rollout `id` did.
bool HasLaterRollout(const Rollouts& rollouts, const std::string& id) {
  if (rollouts.active && !rollouts.active->rollback) return rollouts.active->id != id;
  for (const RolloutResult& result : std::views::reverse(rollouts.results)) {
    if (result.id == id) return false;
    // A request can be replaced or refused without having started.
    if (!result.rollback && result.outcome != Outcome::kReplaced &&
        result.outcome != Outcome::kRefused)
      return true;
  }
  return true;
}

}  // namespace

void TrafficTrace::UpdateRollout(const Dataset& dataset) {
  const Rollouts& rollouts = dataset.rollouts;
  if (rollout_ && HasLaterRollout(rollouts, rollout_->id)) *this = {};
  if (const auto& active = rollouts.active; active && active->analysis && !active->rollback) {
    rollout_ = {active->id, rollouts.GetFallbackVersion(), active->version,
                SortCallersFirst(*dataset.spec), active->analysis};
  } else if (rollout_ && !rollout_->outcome) {
    if (const RolloutResult* result = rollouts.FindResult(rollout_->id)) {
      rollout_->analysis = result->analysis;
      rollout_->outcome = result->outcome;
    }
  }
}

void TrafficTrace::AddReport(const std::string& name, const NodeStatistics& report, WallTime now,
                             WallTime connected_at) {
  if (!rollout_ || report.rollout != rollout_->id ||
      !std::ranges::contains(rollout_->services, report.service) ||
      (report.version != rollout_->stable && report.version != rollout_->target))
    return;
  PreviousReport previous = std::exchange(previous_reports_[name], {report, now});
  if (!report.Continues(previous.report)) previous = {.received_at = report.since};
  const RequestCounts increase = report.counts.GetIncreaseSince(previous.report.counts);
  if (previous.received_at < connected_at || increase.request_count() == 0) return;
  ServiceTraffic& traffic = GetOrAddSample(now).services[report.service];
  (report.version == rollout_->target ? traffic.target : traffic.stable) += increase;
}

TrafficSample& TrafficTrace::GetOrAddSample(WallTime now) {
  // A report describes the preceding kReportInterval, so its time is the middle of that.
  const WallTime start = std::chrono::floor<std::chrono::seconds>(now - kReportInterval / 2);
  // The clock may have been set back.
  if (!samples_.empty() && start < samples_.back().end) return samples_.back();
  samples_.push_back({start, start + std::chrono::seconds(1)});
  if (samples_.size() > kMaxSamples) {
    const auto pair = FindSamplesToMerge(samples_);
    for (const auto& [service, traffic] : pair[1].services) pair[0].services[service] += traffic;
    pair[0].end = pair[1].end;
    samples_.erase(pair + 1);
  }
  return samples_.back();
}

}  // namespace lockstep
