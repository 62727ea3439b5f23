// Formats status, plan and history as text, JSON and metrics. Pure. Implemented in render_*.cc.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>

#include "common/scheduler/forecast.h"
#include "coordinator/status/history_report.h"
#include "coordinator/status/status.h"
#include "coordinator/status/text_page.h"

namespace lockstep {

class Metrics;

TextPage BuildStatusPage(const FleetStatus& status);
std::string FormatStatusText(const FleetStatus& status);
std::string FormatStatusJson(const FleetStatus& status);
// No label names a node, so the number of series does not grow with the fleet.
void AddFleetMetrics(const FleetStatus& status, Metrics& metrics);

// The output of `lockstep plan`.
struct PlanReport {
  std::string dataset;
  Forecast forecast;
  double floor = 0;
  std::optional<Duration> duration;
  Duration abort_grace{};  // Zero if no service calls another, or if no swap drains.
  bool is_blue_green = false;
  std::set<std::string> loading_nodes;  // The ids of the nodes whose swap would load a standby.
  Rollout rollout;

  [[nodiscard]] bool only_shifts_traffic() const { return is_blue_green && forecast.waves.empty(); }
  // Returns the nodes of `wave` that load a standby if `loads` is true, and otherwise the rest.
  [[nodiscard]] std::vector<std::string> SelectNodes(const Forecast::Wave& wave, bool loads) const {
    std::vector<std::string> ids = wave.nodes;
    std::erase_if(ids, [&](const std::string& id) { return loading_nodes.contains(id) != loads; });
    return ids;
  }
};
// Simulates `rollout`, which must be feasible. `mean_durations` is by service. In plan_report.cc.
PlanReport MakePlanReport(const Dataset& dataset, const Rollout& rollout,
                          const std::map<std::string, MeanDurations>& mean_durations = {});
std::string FormatPlanText(const PlanReport& report);
std::string FormatPlanJson(const PlanReport& report);

std::string FormatHistoryText(const std::string& dataset, const HistoryReport& report);
std::string FormatHistoryJson(const std::string& dataset, const HistoryReport& report);

// On one line, for `serve --notify`.
std::string FormatEventJson(const std::string& dataset, const Event& event);

// Shared with the progress display. None of the results ends in a newline.
std::string FormatNodeStatus(const NodeStatus& node);
std::string FormatBlocker(const Blocker& blocker);
std::string FormatPinNotice(const DatasetStatus& status);
std::string FormatFailures(const DatasetStatus& status);
std::string FormatStandby(const Standby& standby);        // "standby T2 open"
std::string FormatTraffic(const VersionShares& traffic);  // "T1 90%, T2 10%"

// Returns a line for the retained version, and lines for the blue-green nodes that drain instead.
std::vector<std::string> FormatBlueGreenNotices(const DatasetStatus& status);

// For example "3 nodes fetched 1.2 GiB of 30.0 GiB at 285.0 MiB/s, 1m43s left". Empty if none of
// `nodes` reports a fetch.
std::string FormatFetchSummary(const std::vector<NodeStatus>& nodes);

// Returns the check's failure, with an empty id, and the first few nodes' failures, with their ids.
std::vector<std::pair<std::string, Failure>> ListFailures(const DatasetStatus& status);

// Shared with the dashboard.
nlohmann::json NodeToJson(const NodeStatus& node);
nlohmann::json StandbyToJson(const NodeStatus& node);  // Null if it has no standby.
nlohmann::json BlockerToJson(const Blocker& blocker);
nlohmann::json LockToJson(const LockStatus& lock);
nlohmann::json EventToJson(const Event& event);
// Omits the fields that grow with the fleet: "services", "gateways" and "holds".
nlohmann::json DatasetSummaryToJson(const DatasetStatus& dataset);

}  // namespace lockstep
