#include "common/controller/analysis_monitor.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/base/error.h"
#include "common/controller/analysis.h"
#include "common/storage/paths.h"

namespace lockstep {
namespace {

// The time that the reports of one period get to arrive.
constexpr Duration kEvaluationDelay{150};

}  // namespace

AnalysisMonitor::AnalysisMonitor(Loop& loop, zk::Client& client, const Dataset& dataset,
                                 Task request_pass)
    : loop_(loop),
      client_(client),
      spec_(*dataset.spec),
      rollout_id_(dataset.rollouts.active.value().id),
      stable_(dataset.rollouts.GetFallbackVersion()),
      path_(paths::BuildPath(paths::kStatistics, spec_.dataset)),
      request_pass_(std::move(request_pass)),
      comparison_(spec_, dataset.rollouts.target(), stable_),
      assessment_(comparison_.Assess()),
      step_(dataset.rollouts.active.value().step),
      mirror_(client,
              {[this](const std::string& path, const zk::Znode* znode) { ReadReport(path, znode); },
               [this] { UpdateRecentCounts(/*is_evaluation=*/false); }}) {
  mirror_.Subscribe(path_, 1);
  evaluation_loop_.Start(RunEvaluationLoop());
}

bool AnalysisMonitor::AppliesTo(const Dataset& dataset) const {
  return dataset.IsBeingAnalyzed() && dataset.rollouts.active.value().id == rollout_id_ &&
         dataset.spec->analysis == spec_.analysis && dataset.spec->services == spec_.services;
}

void AnalysisMonitor::ReadReport(const std::string& path, const zk::Znode* znode) {
  if (path == path_) return;
  const std::string name = path.substr(path_.size() + 1);
  reports_.erase(name);
  if (!znode) return;
  try {
    auto report = Decode<NodeStatistics>(znode->data);
    if (report.rollout == rollout_id_ && spec_.services.contains(report.service))
      reports_.emplace(name, std::move(report));
  } catch (const Error&) {
    return;
  }
}

const Assessment& AnalysisMonitor::Update(const Dataset& dataset) {
  const Rollout& active = dataset.rollouts.active.value();
  is_verdict_pending_ = active.analysis.value().verdict == Verdict::kPending;
  if (std::exchange(step_, active.step) != active.step &&
      assessment_.verdict == Verdict::kNoWorse) {
    comparison_.Reset();
    Reassess();
  }
  for (const auto& [name, service] : dataset.services) {
    const auto count = static_cast<int>(
        std::ranges::count_if(std::views::values(service.nodes), [&](const NodeRecord& record) {
          return record.version == active.version && record.is_serving();
        }));
    if (std::exchange(target_node_counts_[name], count) < count)
      last_open_times_[name] = loop_.Now();
  }
  return assessment_;
}

// Keeps the recent counts, which are not part of the comparison.
void AnalysisMonitor::Reassess() {
  assessment_.recent_request_counts =
      std::exchange(assessment_, comparison_.Assess()).recent_request_counts;
}

// A first report takes effect at once, so that a rollout without traffic is not delayed.
void AnalysisMonitor::UpdateRecentCounts(bool is_evaluation) {
  std::map<std::string, uint64_t> counts;
  bool may_lack_traffic = true;
  for (const auto& [name, report] : reports_) {
    if (report.version != stable_) continue;
    counts[name] = report.recent_request_count;
    may_lack_traffic &= report.recent_request_count < kMinRecentRequests;
  }
  if (!is_evaluation && std::ranges::equal(std::views::keys(counts),
                                           std::views::keys(assessment_.recent_request_counts)))
    return;
  if (std::exchange(assessment_.recent_request_counts, counts) != counts && may_lack_traffic &&
      is_verdict_pending_)
    request_pass_();
}

Coroutine<> AnalysisMonitor::RunEvaluationLoop() {
  // `apply` creates the parent of the reports, but release 0.1 did not.
  const auto create_parent = [this] {
    client_.CreatePath(path_, [](const zk::Reply& /*reply*/) {});
  };
  create_parent();
  // A new leader finds counts that include the earlier steps.
  bool has_stale_counts = step_.value_or(0) > 0;
  // The evidence for a worse target must not change before the leader has stored it.
  while (assessment_.verdict != Verdict::kWorse) {
    co_await Sleep(loop_, GetTimeToNextReport(loop_.WallTimeNow(), kEvaluationDelay));
    if (mirror_.is_synchronized() && !mirror_.Find(path_)) create_parent();
    std::set<std::string> cold_services;
    for (const auto& [service, open_time] : last_open_times_) {
      if (loop_.Now() < open_time + spec_.analysis.value().warm_up) cold_services.insert(service);
    }
    comparison_.EvaluateInterval(reports_, std::move(cold_services));
    if (!reports_.empty() && std::exchange(has_stale_counts, false)) comparison_.Reset();
    const Verdict previous_verdict = assessment_.verdict;
    Reassess();
    UpdateRecentCounts(/*is_evaluation=*/true);
    if (assessment_.verdict != previous_verdict) request_pass_();
  }
}

}  // namespace lockstep
