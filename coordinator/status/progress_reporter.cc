#include "coordinator/status/progress_reporter.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "coordinator/status/render.h"

namespace lockstep {
namespace {

constexpr int kMaxNodesLoggedIndividually = 60;
constexpr size_t kMaxBlockersLogged = 6;
constexpr size_t kMaxProgressBars = 12;
constexpr auto kSummaryInterval = std::chrono::seconds(1);
constexpr auto kFetchReportInterval = std::chrono::seconds(5);
constexpr auto kBlockerReportDelay = std::chrono::seconds(2);

std::string FormatProgressSummary(const DatasetStatus& status) {
  return fmt::format("{}/{} done, capacity {}", status.done_count, status.node_count,
                     FormatPercent(status.capacity));
}

// Omits the phases of a slot and of a standby, which are usually short.
std::string FormatNodeProgress(NodeStatus node, const std::string& target) {
  if (MakeStatePredicate(NodeState::kWithdrawing, NodeState::kQueued, NodeState::kSwapping)(node)) {
    if (!node.has_blue_green_slot)
      return "swapping to " + node.slot_version + (node.drain_reason.empty() ? "" : " by draining");
    if (node.slot_version == node.version) return "cancelling its load";
    return fmt::format("loading {} beside {}", node.slot_version, node.version);
  }
  if (node.state == NodeState::kServing && node.standby.HasLoaded(target))
    return fmt::format("loaded {} beside {}", target, node.version);
  node.standby = {};
  return FormatNodeStatus(node);
}

}  // namespace

std::vector<std::string> ProgressReporter::CollectNewLines(const DatasetStatus& status,
                                                           Instant now) {
  const bool is_first_call = last_change_time_ == Instant();
  if (lowest_capacity_ || (is_first_call && status.capacity > 0 && !status.stable.empty())) {
    lowest_capacity_ = std::min(lowest_capacity_.value_or(1), status.capacity);
  }
  std::vector<std::string> lines = CollectNodeChanges(status);
  if (is_first_call || !lines.empty()) last_change_time_ = now;

  if (status.node_count > kMaxNodesLoggedIndividually) {
    lines.clear();
    if (now >= last_summary_time_ + kSummaryInterval && summary_ != FormatProgressSummary(status)) {
      lines.push_back(summary_ = FormatProgressSummary(status));
      last_summary_time_ = now;
    }
  }
  AddTrafficChange(status, now, lines);
  if (now >= last_fetch_report_time_ + kFetchReportInterval) {
    std::vector<std::string> fetch_lines;
    for (const ServiceStatus& service : status.services) {
      const std::string summary = FormatFetchSummary(service.nodes);
      if (!summary.empty() && fetch_lines.size() < kMaxProgressBars)
        fetch_lines.push_back(service.name + ": " + summary);
    }
    if (!fetch_lines.empty()) last_fetch_report_time_ = now;
    if (fetch_lines != fetch_lines_) lines.append_range(fetch_lines);
    fetch_lines_ = std::move(fetch_lines);
  }
  if (now >= last_change_time_ + kBlockerReportDelay) {
    std::vector<std::string> blocker_lines;
    for (const Blocker& blocker : status.blockers | std::views::take(kMaxBlockersLogged)) {
      const std::string& line = blocker_lines.emplace_back(FormatBlocker(blocker));
      if (!std::ranges::contains(blocker_lines_, line)) lines.push_back(line);
    }
    blocker_lines_ = std::move(blocker_lines);
  }
  return lines;
}

void ProgressReporter::AddTrafficChange(const DatasetStatus& status, Instant now,
                                        std::vector<std::string>& lines) {
  const auto target_share = status.traffic.find(status.target);
  if (!status.is_blue_green || status.services.empty() || target_share == status.traffic.end() ||
      target_share->second == 0)
    return;
  const bool is_last_change = status.traffic.size() == 1;
  if (!is_last_change && now < last_traffic_report_time_ + kSummaryInterval) return;
  std::string line = "traffic: " + FormatTraffic(status.traffic);
  if (line == traffic_line_) return;
  lines.push_back(traffic_line_ = std::move(line));
  last_traffic_report_time_ = now;
}

std::vector<std::string> ProgressReporter::CollectNodeChanges(const DatasetStatus& status) {
  std::vector<std::string> lines;
  for (const ServiceStatus& service : status.services) {
    for (const NodeStatus& node : service.nodes) {
      // These states usually last milliseconds. If one persists, a blocker reports it.
      if (node.state == NodeState::kFetching || node.state == NodeState::kOpening) continue;
      const std::string text = FormatNodeProgress(node, status.target);
      const std::string id = MakeNodeId(service.name, node.name);
      const std::string previous_text = std::exchange(last_node_texts_[id], text);
      const bool is_idle = node.state == NodeState::kServing || node.state == NodeState::kClosed;
      if (previous_text == text ||
          (previous_text.empty() && is_idle && (is_rollback_ || !node.is_on_target)))
        continue;
      lines.push_back(fmt::format("{} {} ({})", id, text, FormatProgressSummary(status)));
    }
  }
  return lines;
}

std::vector<std::string> FormatProgressBars(const DatasetStatus& status, size_t width) {
  constexpr size_t kBarWidth = 24;
  size_t name_width = 0;
  for (const ServiceStatus& service : status.services)
    name_width = std::max(name_width, service.name.size());
  std::vector<std::string> lines;
  for (const ServiceStatus& service : status.services | std::views::take(kMaxProgressBars)) {
    const size_t size = std::max<size_t>(service.nodes.size(), 1);
    const size_t slot_count = std::ranges::count_if(
        service.nodes, [](const NodeStatus& node) { return !node.slot_version.empty(); });
    std::string bar(kBarWidth * service.done_count / size, '#');
    bar.append((kBarWidth * slot_count + size - 1) / size, '>').resize(kBarWidth, '.');
    lines.push_back(fmt::format("  {:{}} [{}] {}/{}  {}", service.name, name_width, bar,
                                service.done_count, service.nodes.size(),
                                FormatFetchSummary(service.nodes)));
  }
  lines.push_back(
      fmt::format("  {}, floor {}", FormatProgressSummary(status), FormatPercent(status.floor)));
  for (std::string& line : lines) line.resize(std::min(line.size(), width));
  return lines;
}

}  // namespace lockstep
