#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "common/base/text.h"
#include "common/scheduler/fleet_counts.h"
#include "coordinator/status/render.h"

namespace lockstep {
namespace {

// In a larger service, nodes in the same state share one line.
constexpr size_t kMaxNodeLines = 20;
constexpr size_t kMaxFailuresPrinted = 3;
constexpr size_t kMaxContendersPrinted = 10;
constexpr size_t kMaxBlockersPrinted = 12;
constexpr size_t kOutputTailLines = 3;
constexpr size_t kMaxTimingTables = 3;
constexpr size_t kMaxTimingRows = 20;

LinePriority GetLinePriority(const NodeStatus& node) {
  if (node.state == NodeState::kFailed) return kPriorityWarning;
  return node.state == NodeState::kServing ? kPriorityDetail : kPriorityActivity;
}

void AddNodeLines(const ServiceStatus& service, TextPage& page) {
  if (service.nodes.size() > kMaxNodeLines) {
    std::map<std::pair<std::string, LinePriority>, std::vector<std::string>> names_by_state;
    for (const NodeStatus& node : service.nodes) {
      names_by_state[{FormatNodeStatus(node), GetLinePriority(node)}].push_back(node.name);
    }
    for (const auto& [state, names] : names_by_state) {
      page.AddLines(state.second, fmt::format("    {:>6} {}: {}", names.size(), state.first,
                                              FormatTruncatedList(names)));
    }
    const std::string fetches = FormatFetchSummary(service.nodes);
    if (!fetches.empty()) page.AddLines(kPriorityActivity, "    " + fetches);
    return;
  }
  size_t width = 0;
  for (const NodeStatus& node : service.nodes) width = std::max(width, node.name.size());
  for (const NodeStatus& node : service.nodes) {
    page.AddLines(GetLinePriority(node),
                  fmt::format("    {:{}}  {}{}{}", node.name, width, FormatNodeStatus(node),
                              node.fetch ? "; " + node.fetch->text() : "",
                              node.zone.empty() ? "" : " (zone " + node.zone + ")"));
  }
}

// The last lines get a higher priority, since they usually state why the hook failed.
void AddHookOutputLines(const std::string& output, const std::string& indent, TextPage& page) {
  if (output.empty()) return;
  const std::vector<std::string> lines = Split(output, '\n');
  for (size_t i = 0; i < lines.size(); ++i) {
    const bool near_end = i + kOutputTailLines >= lines.size();
    page.AddLines(near_end ? kPriorityHeading : kPriorityDetail, indent + "  | " + lines[i]);
  }
}

void AddFailureLines(const DatasetStatus& status, const std::string& indent, TextPage& page) {
  for (const auto& [id, failure] : ListFailures(status)) {
    page.AddLines(kPriorityActionNeeded,
                  Indent((id.empty() ? "" : id + ": ") + failure.message, indent));
    AddHookOutputLines(failure.output, indent, page);
  }
}

std::string FormatUnversionedRequestCount(const ServiceStatus& service) {
  std::optional<uint64_t> total;
  for (const NodeStatus& node : service.nodes) {
    if (node.unversioned_request_count) total = total.value_or(0) + *node.unversioned_request_count;
  }
  return total ? "; " + FormatCount(*total, "unstamped request") + " so far" : "";
}

std::string FormatHeadline(const DatasetStatus& status) {
  switch (status.state) {
    case DatasetState::kEmpty:
      return "no version yet";
    case DatasetState::kSteady:
      return "steady on " + status.target;
    case DatasetState::kCatchingUp:
      return fmt::format("on {}, which {} of {} nodes serve", status.target, status.done_count,
                         status.node_count);
    case DatasetState::kRollingOut:
      return "rolling out " + status.target + (status.step.empty() ? "" : ", " + status.step);
    case DatasetState::kRollingBack:
      return "rolling back to " + status.target;
    case DatasetState::kHolding:
      return fmt::format("holding {} at {}", status.target, status.step);
    case DatasetState::kPaused:
      return "PAUSED on the way to " + status.target;
    case DatasetState::kStopped:
      return "STOPPED on the way to " + status.target;
    case DatasetState::kZooKeeperBehind:
      return "HELD, as ZooKeeper is behind the nodes";
    case DatasetState::kCorrupt:
      break;
  }
  return "DAMAGED";
}

// FormatPercent() rounds down to 0.1%, so it would show a small share as none.
std::string FormatTrafficShare(double fraction) {
  return fmt::format("{:g}%", std::round(fraction * 10'000) / 100);
}

void AddTrafficLine(const DatasetStatus& status, TextPage& page) {
  const std::optional<TrafficLimit>& limit = status.traffic_limit;
  if (status.gateways.empty() && !status.gates_split_traffic) {
    if (!limit) return;
    return page.AddLines(
        kPriorityActionNeeded,
        fmt::format("  traffic: the limit of {} for {} has no effect without a gateway",
                    FormatTrafficShare(limit->fraction), limit->version));
  }
  if (status.traffic.size() < (limit ? 1U : 2U)) return;
  bool exceeds_limit = false;
  for (const auto& [version, fraction] : status.traffic) {
    exceeds_limit |=
        limit && version == limit->version && fraction > limit->fraction + kCapacityEpsilon;
  }
  std::string line = (status.gates_split_traffic ? "  traffic: " : "  traffic at gateways: ") +
                     FormatTraffic(status.traffic);
  if (limit) {
    const std::string share = FormatTrafficShare(limit->fraction);
    line += exceeds_limit
                ? fmt::format(
                      " ({} exceeds its limit of {}: the other versions have too little capacity)",
                      limit->version, share)
                : fmt::format(" ({} is limited to {})", limit->version, share);
  }
  page.AddLines(exceeds_limit ? kPriorityActionNeeded : kPrioritySummary, line);
}

void AddBlockerLines(const std::vector<Blocker>& blockers, TextPage& page) {
  for (const Blocker& blocker : blockers | std::views::take(kMaxBlockersPrinted)) {
    page.AddLines(blocker.is_actionable() ? kPriorityActionNeeded : kPriorityWarning,
                  Indent(FormatBlocker(blocker), "  "));
  }
  if (blockers.size() > kMaxBlockersPrinted) {
    page.AddLines(kPriorityWarning, fmt::format("  and {} more; --json lists all",
                                                blockers.size() - kMaxBlockersPrinted));
  }
}

std::string FormatServiceLine(const DatasetStatus& status, const ServiceStatus& service) {
  std::string line =
      fmt::format("{}{}{}: {}", service.name, service.calls.empty() ? "" : " -> ",
                  FormatTruncatedList(service.calls), FormatCount(service.nodes.size(), "node"));
  if (!status.target.empty())
    line += fmt::format(", {} serving {}", service.done_count, status.target);
  for (const auto& [version, node_count] : service.serving_counts) {
    if (status.is_blue_green && version != status.target)
      line += fmt::format(", {} serving {}", node_count, version);
  }
  return line + FormatUnversionedRequestCount(service);
}

void AddDatasetLines(const DatasetStatus& status, TextPage& page) {
  const bool is_healthy = status.state == DatasetState::kSteady && status.blockers.empty() &&
                          !status.paused && !status.pinned && !status.last_failed_rollout &&
                          ListFailures(status).empty();
  page.AddLines(is_healthy ? kPriorityHeading : kPriorityAlert,
                fmt::format("{}: {}", status.name, FormatHeadline(status)));
  if (status.active) {
    page.AddLines(kPriorityActivity, fmt::format("  asked for by {}; last finished version: {}",
                                                 status.active->requested.text(),
                                                 status.stable.empty() ? "none" : status.stable));
  } else if (status.paused) {
    page.AddLines(kPriorityActionNeeded,
                  fmt::format("  paused by {}: no rollout starts until `lockstep resume {}`",
                              status.paused->text(), status.name));
  }
  if (status.pinned) page.AddLines(kPriorityActionNeeded, "  " + FormatPinNotice(status));
  if (status.last_failed_rollout) {
    page.AddLines(kPriorityActionNeeded, "  last rollout: " + status.last_failed_rollout->text());
    AddHookOutputLines(status.last_failed_rollout->output, "  ", page);
  }
  const auto add_summary = [&](const std::string& line) {
    page.AddLines(kPrioritySummary, "  " + line);
  };
  if (!status.active && status.updated != status.stable) {
    add_summary(fmt::format("/updated/{} moves to {} once every present node serves it",
                            status.name, status.stable));
  }
  if (status.waiting) add_summary("next: " + status.waiting->version);
  if (!status.services.empty()) {
    add_summary(fmt::format("capacity {}, floor {}", FormatPercent(status.capacity),
                            FormatPercent(status.floor)));
  }
  AddTrafficLine(status, page);
  if (status.fetched.from_peers > 0) add_summary("fetched " + status.fetched.text());
  std::ranges::for_each(FormatBlueGreenNotices(status), add_summary);
  // A failure or a blocker gives the other verdicts.
  if (const std::optional<Analysis>& analysis = status.analysis;
      analysis && (analysis->verdict == Verdict::kNoWorse ||
                   (analysis->verdict == Verdict::kInconclusive &&
                    !std::ranges::contains(status.blockers, kAnalysisRule, &Blocker::rule))))
    add_summary(analysis->Describe(status.analyzed_version));
  if (const std::optional<std::string>& leader = status.embedded_leader)
    add_summary("queue order; steward: " + (leader->empty() ? "none" : *leader));
  if (status.is_observe_only)
    add_summary("gates only observe: a request with no stamp is admitted, and may mix versions");
  for (const ServiceStatus& service : status.services) {
    add_summary(FormatServiceLine(status, service));
    AddNodeLines(service, page);
  }
  if (!status.gateways.empty())
    page.AddLines(kPriorityDetail, "  gateways: " + FormatTruncatedList(status.gateways));
  AddFailureLines(status, "  ", page);
  AddBlockerLines(status.blockers, page);
}

void AddContenderLines(const char* verb, const std::vector<std::string>& descriptions,
                       TextPage& page) {
  for (const std::string& description : descriptions | std::views::take(kMaxContendersPrinted))
    page.AddLines(kPriorityDetail, fmt::format("  {}  {}", verb, description));
  if (const size_t count = descriptions.size(); count > kMaxContendersPrinted)
    page.AddLines(kPriorityDetail, fmt::format("  and {} more", count - kMaxContendersPrinted));
}

void AddCoordinatorLine(const FleetStatus& status, TextPage& page) {
  const auto uses_queue_order = [](const DatasetStatus& dataset) {
    return dataset.embedded_leader.has_value();
  };
  if (!status.coordinators.empty()) {
    page.AddLines(kPriorityHeading,
                  fmt::format("coordinator: {}, {} standing by", status.coordinators.front(),
                              status.coordinators.size() - 1));
  } else if (!status.datasets.empty() && std::ranges::all_of(status.datasets, uses_queue_order)) {
    page.AddLines(kPriorityHeading, "coordinator: none is needed");
  } else {
    page.AddLines(kPriorityActionNeeded, "coordinator: none is running; start `lockstep serve`");
  }
}

std::string FormatTimingTable(const Timings& timings) {
  std::vector<std::string> ids = GetKeys(timings.nodes);
  if (ids.size() > kMaxTimingRows) {
    std::ranges::stable_sort(ids, std::greater(), [&](const std::string& id) {
      return GetTotalTime(timings.nodes.at(id));
    });
    ids.resize(kMaxTimingRows);
  }
  size_t width = 4;
  for (const std::string& id : ids) width = std::max(width, id.size());
  std::string text = fmt::format("    {:{}}", "node", width);
  for (const std::string_view phase : kPhaseNames) text += fmt::format(" {:>8}", phase);
  for (const std::string& id : ids) {
    text += fmt::format("\n    {:{}}", id, width);
    const PhaseTimes& times = timings.nodes.at(id);
    for (const std::string_view phase : kPhaseNames) {
      const auto time = times.find(std::string(phase));
      text += fmt::format(" {:>8}", time == times.end() ? "-" : FormatElapsed(time->second));
    }
  }
  if (ids.size() < timings.nodes.size()) text += "\n    these were the slowest; --json has more";
  return text + "\n";
}

std::string FormatWaveNodes(const PlanReport& report, const Forecast::Wave& wave) {
  const auto format_ids = [](const std::vector<std::string>& ids) {
    return ids.size() > 12 ? FormatTruncatedList(ids) : Join(ids, ", ");
  };
  if (!report.is_blue_green) return format_ids(wave.nodes);
  std::vector<std::string> parts;
  for (const bool loads : {true, false}) {
    if (const std::vector<std::string> ids = report.SelectNodes(wave, loads); !ids.empty())
      parts.push_back((loads ? "load: " : "drain: ") + format_ids(ids));
  }
  return Join(parts, "; ");
}

std::string FormatNodeState(const NodeStatus& node) {
  const std::string loaded_version = node.version.empty() ? "no data" : node.version;
  std::string serving_text =
      node.serving ? "serving " + node.version : "closed with " + loaded_version;
  switch (node.state) {
    case NodeState::kServing:
    case NodeState::kClosed:
      return serving_text + (node.activity.empty() ? "" : ", " + node.activity);
    case NodeState::kFetching:
      return "fetching, " + serving_text;
    case NodeState::kDrained:
      return fmt::format("drained by {}, {}", node.drained.value().text(), serving_text);
    case NodeState::kFailed:
      return "FAILED, " + std::string(node.serving ? serving_text : "closed");
    case NodeState::kWithdrawing:
      return "leaving the routes, to swap to " + node.slot_version;
    case NodeState::kQueued:
      if (node.has_blue_green_slot) return serving_text + ", about to load " + node.slot_version;
      return "taking the lock, to swap to " + node.slot_version;
    case NodeState::kSwapping:
      if (node.has_blue_green_slot) return serving_text;
      return "swapping to " + node.slot_version +
             (node.activity.empty() ? "" : ", " + node.activity);
    case NodeState::kOpening:
      return "opening on " + node.version;
    case NodeState::kLeaving:
      return "leaving the fleet";
    case NodeState::kAbsent:
    case NodeState::kLost:
      break;
  }
  return fmt::format("{}, last seen with {}", ToString(node.state), loaded_version);
}

}  // namespace

std::string FormatNodeStatus(const NodeStatus& node) {
  return FormatNodeState(node) +
         (node.standby.version.empty() ? "" : "; " + FormatStandby(node.standby));
}

std::string FormatStandby(const Standby& standby) {
  return fmt::format("standby {} {}", standby.version, ToString(standby.phase));
}

std::string FormatTraffic(const VersionShares& traffic) {
  std::vector<std::string> parts;
  parts.reserve(traffic.size());
  for (const auto& [version, fraction] : traffic)
    parts.push_back(version + " " + FormatTrafficShare(fraction));
  return Join(parts, ", ");
}

std::vector<std::string> FormatBlueGreenNotices(const DatasetStatus& status) {
  std::vector<std::string> lines;
  if (!status.is_blue_green) return lines;
  if (const std::optional<RetainedVersion>& retained = status.retained) {
    lines.push_back(
        fmt::format("{} is retained on {}, so a rollback to it {}", retained->version,
                    FormatCount(retained->node_count, "node"),
                    retained->is_on_all_nodes ? "is immediate" : "swaps only the other nodes"));
  }
  // By whether the swap has ended: the node ids, and the reason of the first node.
  std::map<bool, std::pair<std::vector<std::string>, std::string>> groups;
  for (const ServiceStatus& service : status.services) {
    for (const NodeStatus& node : service.nodes) {
      if (node.drain_reason.empty()) continue;
      auto& [ids, reason] = groups[!node.version.empty() && node.version == status.target];
      if (ids.empty()) reason = node.drain_reason;
      ids.push_back(MakeNodeId(service.name, node.name));
    }
  }
  for (const auto& [has_swapped, group] : groups) {
    lines.push_back(fmt::format("{} {} by draining, because {}", FormatTruncatedList(group.first),
                                has_swapped ? "swapped" : "must swap", group.second));
  }
  return lines;
}

std::string FormatBlocker(const Blocker& blocker) {
  if (!blocker.is_actionable())
    return fmt::format("waiting ({}): {}", blocker.rule(), blocker.message);
  return fmt::format("held ({}): {}\n  to go on: {}", blocker.rule(), blocker.message,
                     blocker.suggested_action);
}

std::string FormatPinNotice(const DatasetStatus& status) {
  return fmt::format("pinned by {}: no rollout is accepted until `lockstep resume {}`",
                     status.pinned.value().text(), status.name);
}

std::string FormatFetchSummary(const std::vector<NodeStatus>& nodes) {
  std::map<FetchStage, std::pair<int, FetchProgress>> stages;
  for (const NodeStatus& node : nodes) {
    if (!node.fetch) continue;
    auto& [node_count, sum] = stages[node.fetch->stage];
    ++node_count;
    sum = {.stage = node.fetch->stage,
           .done_bytes = sum.done_bytes + node.fetch->done_bytes,
           .total_bytes = sum.total_bytes + node.fetch->total_bytes,
           .bytes_per_second = sum.bytes_per_second + node.fetch->bytes_per_second,
           .fetched = sum.fetched};
    sum.fetched += node.fetch->fetched;
    if (node.fetch->is_awaiting_peer_plan()) sum.peer_request = node.fetch->peer_request;
  }
  std::vector<std::string> parts;
  parts.reserve(stages.size());
  for (const auto& [stage, totals] : stages) {
    parts.push_back(FormatCount(totals.first, "node") + " " +
                    (stage == FetchStage::kNoSpace ? "out of disk space" : totals.second.text()));
  }
  return Join(parts, "; ");
}

std::vector<std::pair<std::string, Failure>> ListFailures(const DatasetStatus& status) {
  std::vector<std::pair<std::string, Failure>> failures;
  if (status.active && status.active->check_failure)
    failures.emplace_back("", *status.active->check_failure);
  const size_t max_size = failures.size() + kMaxFailuresPrinted;
  for (const ServiceStatus& service : status.services) {
    for (const NodeStatus& node : service.nodes) {
      if (node.failure && failures.size() < max_size)
        failures.emplace_back(MakeNodeId(service.name, node.name), *node.failure);
    }
  }
  return failures;
}

std::string FormatFailures(const DatasetStatus& status) {
  TextPage page;
  AddFailureLines(status, "", page);
  std::string text = page.ToString();
  if (!text.empty()) text.pop_back();
  return text;
}

TextPage BuildStatusPage(const FleetStatus& status) {
  TextPage page;
  AddCoordinatorLine(status, page);
  if (status.datasets.empty()) {
    page.AddLines(kPriorityHeading, "no datasets; create one with `lockstep apply SPEC.json`");
  }
  for (const DatasetStatus& dataset : status.datasets) {
    page.AddLines(kPriorityDetail, "");
    AddDatasetLines(dataset, page);
  }
  for (const LockStatus& lock : status.locks) {
    page.AddLines(kPriorityDetail, fmt::format("\nlock {}:", lock.name));
    AddContenderLines("holds", lock.holders, page);
    AddContenderLines("waits", lock.waiters, page);
  }
  return page;
}

std::string FormatStatusText(const FleetStatus& status) {
  return BuildStatusPage(status).ToString();
}

std::string FormatPlanText(const PlanReport& report) {
  const Forecast& forecast = report.forecast;
  const std::string capacity_text =
      fmt::format("lowest capacity {}, floor {}\n", FormatPercent(forecast.lowest_capacity),
                  FormatPercent(report.floor));
  if (report.only_shifts_traffic()) {
    return fmt::format("{}: no node has to load {}, so the {} only shifts traffic; {}",
                       report.dataset, report.rollout.version,
                       report.rollout.rollback ? "rollback" : "rollout", capacity_text);
  }
  bool has_manual_hold = false;
  bool has_loads = false;
  size_t swap_count = 0;
  std::string wave_table = "wave  capacity  nodes that swap\n";
  for (size_t i = 0; i < forecast.waves.size(); ++i) {
    const Forecast::Wave& wave = forecast.waves[i];
    swap_count += wave.nodes.size();
    has_loads = has_loads || !report.SelectNodes(wave, /*loads=*/true).empty();
    wave_table += fmt::format("{:>4}  {:>8}  {}\n", i + 1, FormatPercent(wave.capacity),
                              FormatWaveNodes(report, wave));
    for (const CanaryStep& canary_step : wave.holds) {
      has_manual_hold = has_manual_hold || !canary_step.hold;
      wave_table += fmt::format(
          "      hold at {} {}{}\n", canary_step.to.text(),
          canary_step.hold ? "for " + FormatDuration(*canary_step.hold) : "until `resume`",
          canary_step.traffic ? ", traffic limit " + FormatTrafficShare(*canary_step.traffic) : "");
    }
  }
  if (has_loads)
    wave_table += "A node keeps serving while it loads, and traffic shifts afterwards.\n";
  if (report.abort_grace > Duration::zero()) {
    wave_table += fmt::format(
        "A node with call ports also waits until {} after its last aborted request "
        "(abort_grace).\n",
        FormatDuration(report.abort_grace));
  }
  const std::string duration =
      report.duration
          ? fmt::format("about {}{}, by the last rollout's times", FormatElapsed(*report.duration),
                        has_manual_hold ? " and the manual holds" : "")
          : "each as long as one swap";
  return fmt::format("{}{}: {} in {}, {}; {}", swap_count == 0 ? "" : wave_table, report.dataset,
                     FormatCount(swap_count, "swap"), FormatCount(forecast.waves.size(), "wave"),
                     duration, capacity_text);
}

std::string FormatHistoryText(const std::string& dataset, const HistoryReport& report) {
  if (report.history.events.empty()) return dataset + ": nothing is on record\n";
  std::vector<std::string> rollouts_with_table = ListTimedRollouts(report.history);
  rollouts_with_table.resize(std::min(rollouts_with_table.size(), kMaxTimingTables));
  size_t width = 0;
  for (const Event& event : report.history.events)
    width = std::max(width, event.attribution.actor.size());

  std::string text;
  std::string last_output;
  for (const Event& event : report.history.events) {
    text += fmt::format("{}  {:{}}  {:7}  {}\n", FormatTime(event.attribution.time),
                        event.attribution.actor, width, ToString(event.kind), event.text);
    if (std::exchange(last_output, event.output) != event.output && !event.output.empty()) {
      text += Indent(event.output, "    | ") + "\n";
    }
    if (!event.result) continue;
    text += fmt::format("    took {}; lowest capacity {}\n", FormatElapsed(event.result->duration),
                        FormatPercent(event.result->lowest_capacity));
    const Timings* timings = report.FindTimings(event);
    if (timings && !timings->nodes.empty() &&
        std::ranges::contains(rollouts_with_table, event.rollout))
      text += FormatTimingTable(*timings);
  }
  return text;
}

}  // namespace lockstep
