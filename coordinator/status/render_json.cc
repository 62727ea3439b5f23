#include <ranges>

#include "common/base/stored_json.h"
#include "coordinator/status/render.h"

namespace lockstep {
namespace {

using nlohmann::json;

json StringOrNull(const std::string& text) { return text.empty() ? json() : json(text); }

std::string FormatJsonDocument(const json& fields) { return DumpJson(fields, 2) + "\n"; }

double ToFractionalSeconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

json ToJson(const std::optional<Attribution>& attribution) {
  if (!attribution) return {};
  return {{"by", attribution->actor}, {"at", FormatTime(attribution->time)}};
}

json ToJson(const std::optional<RolloutResult>& result) {
  if (!result) return {};
  return {{"version", result->version},
          {"outcome", ToString(result->outcome)},
          {"reason", result->reason},
          {"output", StringOrNull(result->output)}};
}

json ToJson(const FetchedBytes& bytes) {
  return {{"origin", bytes.from_origin}, {"peers", bytes.from_peers}};
}

json ToJson(const std::optional<FetchProgress>& fetch) {
  if (!fetch) return {};
  const std::optional<Duration> remaining_time = fetch->remaining_time();
  return {{"version", fetch->version},
          {"stage", ToString(fetch->stage)},
          {"bytes_done", fetch->done_bytes},
          {"bytes_total", fetch->total_bytes},
          {"bytes_fetched", ToJson(fetch->fetched)},
          {"bytes_per_second", fetch->bytes_per_second},
          {"seconds_left", remaining_time ? json(ToFractionalSeconds(*remaining_time)) : json()},
          {"trouble", StringOrNull(fetch->last_error)}};
}

json ToJson(const std::optional<TrafficLimit>& limit) {
  if (!limit) return {};
  return {{"version", limit->version}, {"share", limit->fraction}};
}

json ToJson(const std::optional<RetainedVersion>& retained) {
  if (!retained) return {};
  return {{"version", retained->version},
          {"nodes", retained->node_count},
          {"immediate_rollback", retained->is_on_all_nodes}};
}

json AnalysisToJson(const DatasetStatus& dataset) {
  if (!dataset.analysis) return {};
  return {{"version", dataset.analyzed_version},
          {"verdict", ToString(dataset.analysis->verdict)},
          {"evidence", StringOrNull(dataset.analysis->evidence)}};
}

json ToJson(const Timings& timings) {
  json nodes = json::object();
  for (const auto& [id, phases] : timings.nodes) {
    for (const auto& [phase, time] : phases) nodes[id][phase] = ToFractionalSeconds(time);
  }
  return nodes;
}

json ToJson(const std::optional<Rollout>& rollout) {
  if (!rollout) return {};
  return {{"version", rollout->version},
          {"rollback", rollout->rollback},
          {"requested_by", rollout->requested.actor},
          {"requested_at", FormatTime(rollout->requested.time)},
          {"step", rollout->step ? json(*rollout->step + 1) : json()}};
}

json ToJsonArray(const auto& items, auto item_to_json) {
  return std::ranges::to<json::array_t>(std::views::transform(items, item_to_json));
}

json StepToJson(const CanaryStep& step) {
  json fields{{"to", step.to.text()}, {"hold", step.hold ? FormatDuration(*step.hold) : "manual"}};
  if (step.traffic) fields["traffic"] = *step.traffic;
  return fields;
}

json WaveToJson(const PlanReport& report, const Forecast::Wave& wave) {
  json fields{{"nodes", wave.nodes},
              {"capacity", wave.capacity},
              {"holds", ToJsonArray(wave.holds, StepToJson)}};
  if (report.is_blue_green) fields["loads"] = report.SelectNodes(wave, /*loads=*/true);
  return fields;
}

json ServiceToJson(const DatasetStatus& dataset, const ServiceStatus& service) {
  json fields{{"name", service.name},
              {"calls", service.calls},
              {"max_parallel", service.max_parallel},
              {"done", service.done_count},
              {"nodes", ToJsonArray(service.nodes, NodeToJson)}};
  if (dataset.is_blue_green) fields["versions"] = service.serving_counts;
  return fields;
}

json DatasetToJson(const DatasetStatus& dataset) {
  json fields = DatasetSummaryToJson(dataset);
  fields["services"] = ToJsonArray(dataset.services, [&](const ServiceStatus& service) {
    return ServiceToJson(dataset, service);
  });
  fields["gateways"] = dataset.gateways;
  fields["holds"] = ToJsonArray(dataset.blockers, BlockerToJson);
  return fields;
}

}  // namespace

json StandbyToJson(const NodeStatus& node) {
  if (node.standby.version.empty()) return {};
  return {{"version", node.standby.version},
          {"phase", ToString(node.standby.phase)},
          {"serving", node.serves_standby}};
}

json NodeToJson(const NodeStatus& node) {
  json failure;
  if (node.failure)
    failure = {{"message", node.failure->message}, {"output", node.failure->output}};
  json fields{{"name", node.name},
              {"address", StringOrNull(node.address)},
              {"zone", StringOrNull(node.zone)},
              {"version", StringOrNull(node.version)},
              {"slot", StringOrNull(node.slot_version)},
              {"state", ToString(node.state)},
              {"serving", node.serving},
              {"fetch", ToJson(node.fetch)},
              {"activity", StringOrNull(node.activity)},
              {"unstamped", node.unversioned_request_count},
              {"drained", ToJson(node.drained)},
              {"failure", failure}};
  if (node.in_blue_green_dataset) {
    fields["standby"] = StandbyToJson(node);
    fields["drain_reason"] = StringOrNull(node.drain_reason);
  }
  return fields;
}

json LockToJson(const LockStatus& lock) {
  return {{"name", lock.name}, {"holders", lock.holders}, {"waiters", lock.waiters}};
}

json BlockerToJson(const Blocker& blocker) {
  return {{"rule", blocker.rule()},
          {"nodes", blocker.nodes},
          {"reason", blocker.message},
          {"remedy", StringOrNull(blocker.suggested_action)}};
}

json EventToJson(const Event& event) {
  json fields{{"number", event.number},
              {"event", ToString(event.kind)},
              {"at", FormatTime(event.attribution.time)},
              {"by", event.attribution.actor},
              {"text", event.text},
              {"rollout", StringOrNull(event.rollout)},
              {"version", StringOrNull(event.version)},
              {"nodes", event.nodes},
              {"rule", StringOrNull(event.rule)},
              {"output", StringOrNull(event.output)}};
  if (const auto& result = event.result) {
    fields.update({{"outcome", ToString(result->outcome)},
                   {"seconds", ToFractionalSeconds(result->duration)},
                   {"lowest_capacity", result->lowest_capacity}});
  }
  return fields;
}

json DatasetSummaryToJson(const DatasetStatus& dataset) {
  json fields{{"name", dataset.name},
              {"state", ToString(dataset.state)},
              {"target", StringOrNull(dataset.target)},
              {"stable", StringOrNull(dataset.stable)},
              {"updated", StringOrNull(dataset.updated)},
              {"active", ToJson(dataset.active)},
              {"waiting", ToJson(dataset.waiting)},
              {"paused", ToJson(dataset.paused)},
              {"pinned", ToJson(dataset.pinned)},
              {"setback", ToJson(dataset.last_failed_rollout)},
              {"order", dataset.embedded_leader ? "queue" : "coordinated"},
              {"steward", StringOrNull(dataset.embedded_leader.value_or(""))},
              {"gate", dataset.is_observe_only ? "observe" : "enforce"},
              {"capacity", dataset.capacity},
              {"min_capacity", dataset.floor},
              {"analysis", AnalysisToJson(dataset)},
              {"bytes_fetched", ToJson(dataset.fetched)},
              {"traffic", dataset.traffic},
              {"traffic_limit", ToJson(dataset.traffic_limit)}};
  if (dataset.is_blue_green) fields["retained"] = ToJson(dataset.retained);
  return fields;
}

std::string FormatStatusJson(const FleetStatus& status) {
  return FormatJsonDocument({{"coordinators", status.coordinators},
                             {"datasets", ToJsonArray(status.datasets, DatasetToJson)},
                             {"locks", ToJsonArray(status.locks, LockToJson)}});
}

std::string FormatPlanJson(const PlanReport& report) {
  const auto wave_to_json = [&](const Forecast::Wave& wave) { return WaveToJson(report, wave); };
  json fields{
      {"dataset", report.dataset},
      {"lowest_capacity", report.forecast.lowest_capacity},
      {"min_capacity", report.floor},
      {"duration_seconds", report.duration ? json(ToFractionalSeconds(*report.duration)) : json()},
      {"abort_grace_seconds", ToFractionalSeconds(report.abort_grace)},
      {"waves", ToJsonArray(report.forecast.waves, wave_to_json)}};
  if (report.is_blue_green) fields["only_shifts_traffic"] = report.only_shifts_traffic();
  return FormatJsonDocument(fields);
}

std::string FormatHistoryJson(const std::string& dataset, const HistoryReport& report) {
  json events = json::array();
  for (const Event& event : report.history.events) {
    json& fields = events.emplace_back(EventToJson(event));
    if (const Timings* timings = report.FindTimings(event))
      fields["node_seconds"] = ToJson(*timings);
  }
  return FormatJsonDocument({{"dataset", dataset}, {"events", std::move(events)}});
}

std::string FormatEventJson(const std::string& dataset, const Event& event) {
  json fields = EventToJson(event);
  // Chat webhooks display only "text", so it must include the dataset name.
  fields.update({{"dataset", dataset}, {"text", dataset + ": " + event.text}});
  return DumpJson(fields) + "\n";
}

}  // namespace lockstep
