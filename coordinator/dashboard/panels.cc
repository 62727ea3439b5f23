#include "coordinator/dashboard/panels.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <tuple>

#include "common/base/stored_json.h"
#include "common/base/text.h"
#include "common/routing/names.h"
#include "common/storage/schema.h"
#include "coordinator/dashboard/redact.h"
#include "coordinator/status/render.h"
#include "coordinator/status/standby_note.h"

namespace lockstep {
namespace {

using nlohmann::json;

constexpr int kMaxBlockersPerRule = 3;
constexpr size_t kMaxNamesListed = 8;
constexpr size_t kMaxPanelFailures = 3;
constexpr size_t kMaxChildrenListed = 50;
constexpr size_t kMaxTreeRows = 1000;
constexpr size_t kPreviewBytes = 160;
constexpr size_t kExpandedValueBytes = 32 << 10;
// Redaction reads past the truncation point, since a truncated secret might not be recognized.
constexpr size_t kRedactionLookaheadBytes = 2 << 10;

json RedactJson(json value) {
  if (value.is_string()) return RedactSecrets(value.get_ref<const std::string&>());
  if (value.is_structured()) {
    for (json& element : value) element = RedactJson(std::move(element));
  }
  return value;
}

Panel MakePanelWithHash(std::string text) {
  std::string tag = fmt::format("{:x}", std::hash<std::string>()(text));
  return {std::move(text), std::move(tag)};
}

Panel MakeRedactedPanel(json fields) {
  return MakePanelWithHash(DumpJson(RedactJson(std::move(fields))));
}

// Truncates the list at `key` to kMaxNamesListed, and stores its full size at `key` + "_count".
json TruncateJsonList(json fields, const std::string& key) {
  auto& list = fields.at(key).get_ref<json::array_t&>();
  const size_t count = list.size();
  list.resize(std::min(count, kMaxNamesListed));
  fields[key + "_count"] = count;
  return fields;
}

// A large fleet has a blocker per slot. Lists at most kMaxBlockersPerRule blockers per rule. The
// key "more" of the last one is the number omitted.
json BlockersToJson(const std::vector<Blocker>& blockers) {
  json shown = json::array();
  std::map<std::pair<std::string_view, bool>, std::pair<int, size_t>> seen;
  for (const Blocker& blocker : blockers) {
    auto& [count, last_index] = seen[{blocker.rule(), blocker.is_actionable()}];
    if (++count > kMaxBlockersPerRule) {
      shown[last_index]["more"] = count - kMaxBlockersPerRule;
      continue;
    }
    last_index = shown.size();
    shown.push_back(TruncateJsonList(BlockerToJson(blocker), "nodes"));
  }
  return shown;
}

json FailuresToJson(const DatasetStatus& status) {
  json shown = json::array();
  for (const auto& [id, failure] : ListFailures(status) | std::views::take(kMaxPanelFailures)) {
    shown.push_back({{"node", id.empty() ? json() : json(id)},
                     {"message", failure.message},
                     {"output", failure.output}});
  }
  return shown;
}

// One entry per service, summed over its shards.
json FetchesToJson(const DatasetStatus& status) {
  std::map<std::string, std::pair<size_t, std::vector<NodeStatus>>> services;
  for (const ServiceStatus& service : status.services) {
    auto& [node_count, fetching] = services[StripShardSuffix(service.name)];
    node_count += service.nodes.size();
    for (const NodeStatus& node : service.nodes) {
      if (node.state == NodeState::kFetching || node.fetch)
        fetching.push_back({.fetch = node.fetch});
    }
  }
  json list = json::array();
  for (const auto& [name, totals] : services) {
    const auto& [node_count, fetching] = totals;
    if (fetching.empty()) continue;
    auto progress = static_cast<double>(node_count - fetching.size());
    for (const NodeStatus& node : fetching) {
      if (!node.fetch || node.fetch->stage != FetchStage::kTransferring) continue;
      if (node.fetch->total_bytes == 0) continue;
      progress += std::min(1.0, static_cast<double>(node.fetch->done_bytes) /
                                    static_cast<double>(node.fetch->total_bytes));
    }
    list.push_back({{"service", name},
                    {"nodes", node_count},
                    {"fetching", fetching.size()},
                    {"progress", progress / static_cast<double>(node_count)},
                    {"text", FormatFetchSummary(fetching)}});
  }
  return list;
}

json SummaryToJson(const DatasetStatus& status) {
  json fields = DatasetSummaryToJson(status);
  fields.update({{"motion", ToString(GetRolloutCondition(status))},
                 {"below_floor", IsBelowFloor(status)},
                 {"step", status.step},
                 {"done", status.done_count},
                 {"size", status.node_count},
                 {"shares", status.shares},
                 {"gateways", status.gateways},
                 {"holds", BlockersToJson(status.blockers)},
                 {"failures", FailuresToJson(status)},
                 {"fetches", FetchesToJson(status)}});
  if (status.is_blue_green) fields["blue_green_notices"] = FormatBlueGreenNotices(status);
  if (status.pinned) fields["pin_text"] = FormatPinNotice(status);
  if (status.last_failed_rollout) fields["setback"]["text"] = status.last_failed_rollout->text();
  return TruncateJsonList(std::move(fields), "gateways");
}

// "looks" lists the distinct (version, state, serving, standby) tuples, and each node is an index
// into it, which takes about two bytes.
json MeshToJson(const DatasetStatus& status) {
  json appearances = json::array();
  json services = json::array();
  using Appearance =
      std::tuple<std::string_view, NodeState, bool, std::string_view, StandbyPhase, bool>;
  std::map<Appearance, size_t> appearance_indexes;
  for (const ServiceStatus& service : status.services) {
    json nodes = json::array();
    for (const NodeStatus& node : service.nodes) {
      const auto [entry, inserted] = appearance_indexes.try_emplace(
          {node.version, node.state, node.serving, node.standby.version, node.standby.phase,
           node.serves_standby},
          appearances.size());
      if (inserted) {
        appearances.push_back({{"version", node.version},
                               {"state", ToString(node.state)},
                               {"serving", node.serving}});
        if (!node.standby.version.empty()) appearances.back()["standby"] = StandbyToJson(node);
      }
      nodes.push_back(entry->second);
    }
    std::set<std::string> calls;
    for (const std::string& callee : service.calls) calls.insert(StripShardSuffix(callee));
    services.push_back({{"name", service.name},
                        {"calls", calls},
                        {"done", service.done_count},
                        {"nodes", std::move(nodes)}});
  }
  return {{"looks", std::move(appearances)}, {"services", std::move(services)}};
}

// In the same order as the mesh. A separate panel, because names seldom change.
json NodeNamesToJson(const DatasetStatus& status) {
  json services = json::array();
  for (const ServiceStatus& service : status.services) {
    json& names = services.emplace_back(json::array());
    for (const NodeStatus& node : service.nodes) names.push_back(node.name);
  }
  return services;
}

double GetLatencyBoundMs(size_t bucket) {
  return std::chrono::duration<double, std::milli>(kLatencyBounds.at(bucket)).count();
}

// [request count, error count, p90 in milliseconds], or null if there were no requests.
json RequestCountsToChartJson(const RequestCounts& counts) {
  const uint64_t request_count = counts.request_count();
  if (request_count == 0) return nullptr;
  const size_t bucket = FindP90Bucket(counts);
  return json::array({request_count, std::min(counts.error_count, request_count),
                      bucket < kLatencyBounds.size() ? json(GetLatencyBoundMs(bucket)) : json()});
}

// `version` selects the stable version or the target.
json TrafficSeriesToJson(const TrafficTrace& trace, const std::string& service,
                         RequestCounts ServiceTraffic::* version) {
  json samples = json::array();
  RequestCounts total;
  for (const TrafficSample& sample : trace.samples()) {
    const auto found = sample.services.find(service);
    const RequestCounts counts =
        found == sample.services.end() ? RequestCounts() : found->second.*version;
    samples.push_back(RequestCountsToChartJson(counts));
    total += counts;
  }
  return {{"total", RequestCountsToChartJson(total)}, {"samples", std::move(samples)}};
}

// Returns null if there is no node `id`.
const NodeStatus* FindNodeStatus(const DatasetStatus& status, std::string_view id) {
  const size_t slash = id.find('/');
  const auto service =
      std::ranges::find(status.services, id.substr(0, slash), &ServiceStatus::name);
  if (slash == std::string_view::npos || service == status.services.end()) return nullptr;
  const auto node = std::ranges::find(service->nodes, id.substr(slash + 1), &NodeStatus::name);
  return node == service->nodes.end() ? nullptr : &*node;
}

// Appends to `rows` the znode at `path` and, if it is expanded, its descendants.
void AddTreeRows(const zk::Mirror& znodes, const TreeQuery& query, const std::string& path,
                 int depth, json& rows) {
  const zk::Znode* znode = znodes.Find(path);
  if (!znode) return;
  const std::set<std::string>& children = znodes.GetChildren(path);
  const bool is_expanded = query.expanded_paths.contains(path);
  const size_t max_bytes = is_expanded && children.empty() ? kExpandedValueBytes : kPreviewBytes;
  const std::string value =
      RedactSecrets(std::string_view(znode->data).substr(0, max_bytes + kRedactionLookaheadBytes));
  rows.push_back({{"path", path},
                  {"depth", depth},
                  {"children", children.size()},
                  {"ephemeral", znode->ephemeral_owner != 0},
                  {"value", value.substr(0, max_bytes) + FormatStandbyNote(znodes, path)},
                  {"cut", value.size() > max_bytes ||
                              znode->data.size() > max_bytes + kRedactionLookaheadBytes}});
  if (!is_expanded) return;
  size_t listed_count = 0;
  for (const std::string& name : children) {
    if (listed_count == kMaxChildrenListed || rows.size() >= kMaxTreeRows) break;
    if (children.size() > kMaxChildrenListed && !name.contains(query.name_filter)) continue;
    AddTreeRows(znodes, query, zk::MakeChildPath(path, name), depth + 1, rows);
    ++listed_count;
  }
  if (listed_count < children.size())
    rows.push_back({{"depth", depth + 1}, {"unlisted", children.size() - listed_count}});
}

}  // namespace

Panel BuildFleetPanel(const FleetStatus& status) {
  json datasets = json::array();
  for (const DatasetStatus& dataset : status.datasets) {
    datasets.push_back({{"name", dataset.name},
                        {"state", ToString(dataset.state)},
                        {"motion", ToString(GetRolloutCondition(dataset))},
                        {"below_floor", IsBelowFloor(dataset)}});
  }
  json locks = json::array();
  for (const LockStatus& lock : status.locks) {
    locks.push_back(TruncateJsonList(TruncateJsonList(LockToJson(lock), "holders"), "waiters"));
  }
  return MakeRedactedPanel(
      {{"coordinators", status.coordinators}, {"datasets", datasets}, {"locks", locks}});
}

std::map<std::string, Panel> BuildDatasetPanels(const DatasetStatus& status) {
  // The last two contain only validated names, so they need no redaction.
  return {{"dataset", MakeRedactedPanel(SummaryToJson(status))},
          {"mesh", MakePanelWithHash(DumpJson(MeshToJson(status)))},
          {"roster", MakePanelWithHash(DumpJson(NodeNamesToJson(status)))}};
}

Panel BuildCapacityPanel(const CapacityTrace& trace) {
  json samples = json::array();
  for (CapacitySample sample : trace.samples()) {
    if (sample.shares) {
      for (auto& [version, share] : *sample.shares) share = std::round(share * 1e5) / 1e5;
    }
    samples.push_back(json::array({sample.at, sample.shares, sample.floor}));
  }
  return MakePanelWithHash(DumpJson({{"samples", std::move(samples)}}));
}

Panel BuildTrafficPanel(const TrafficTrace& trace) {
  if (!trace.rollout()) return MakePanelWithHash("{}");
  const TracedRollout& rollout = *trace.rollout();
  json intervals = json::array();
  std::set<std::string> services_with_requests;
  for (const TrafficSample& sample : trace.samples()) {
    intervals.push_back(json::array({sample.at, sample.end}));
    services_with_requests.insert_range(std::views::keys(sample.services));
  }
  json services = json::array();
  for (const std::string& name : rollout.services) {
    if (!services_with_requests.contains(name)) continue;
    services.push_back({{"name", name},
                        {"stable", TrafficSeriesToJson(trace, name, &ServiceTraffic::stable)},
                        {"target", TrafficSeriesToJson(trace, name, &ServiceTraffic::target)}});
  }
  const std::optional<Analysis>& analysis = rollout.analysis;
  return MakeRedactedPanel(
      {{"versions", {{"stable", rollout.stable}, {"target", rollout.target}}},
       {"verdict", analysis ? json(ToString(analysis->verdict)) : json()},
       {"evidence", analysis ? analysis->evidence : ""},
       {"outcome", rollout.outcome ? json(ToString(*rollout.outcome)) : json()},
       {"max_latency_ms", GetLatencyBoundMs(kLatencyBounds.size() - 1)},
       {"intervals", std::move(intervals)},
       {"services", std::move(services)}});
}

Panel BuildHistoryPanel(const History& history, const std::string& error) {
  json events = json::array();
  for (const Event& event : history.events) {
    json& fields = events.emplace_back(TruncateJsonList(EventToJson(event), "nodes"));
    if (event.result) fields["took"] = FormatElapsed(event.result->duration);
  }
  return MakeRedactedPanel({{"events", std::move(events)}, {"problem", error}});
}

std::string FormatUpdateJson(const DashboardUpdate& update) {
  json head{{"now", update.now},
            {"coordinator", update.coordinator},
            {"stalled", update.is_event_loop_stalled},
            {"contact", update.connection_state},
            {"age", update.age},
            {"tags", json::object()},
            {"node", nullptr}};
  if (const NodeStatus* node =
          update.dataset ? FindNodeStatus(*update.dataset, update.node_id) : nullptr) {
    head["node"] = NodeToJson(*node);
    head["node"].update({{"text", FormatNodeStatus(*node)},
                         {"fetch_text", node->fetch ? node->fetch->text() : ""}});
  }
  std::vector<std::string> changed_panels;
  for (const auto& [name, panel] : update.panels) {
    head["tags"][name] = panel->tag;
    if (!std::ranges::contains(update.known_tags, name + ":" + panel->tag)) {
      changed_panels.push_back(fmt::format("\"{}\":{}", name, panel->json));
    }
  }
  return fmt::format(R"({{"head":{},"panels":{{{}}}}})", DumpJson(RedactJson(std::move(head))),
                     Join(changed_panels, ","));
}

std::string FormatTreeJson(const zk::Mirror& znodes, std::string_view connection_state,
                           const TreeQuery& query) {
  json rows = json::array();
  for (const auto& [path, depth] : GetTopLevelZnodeDepths())
    AddTreeRows(znodes, query, path, 0, rows);
  return DumpJson({{"contact", connection_state}, {"rows", std::move(rows)}});
}

}  // namespace lockstep
