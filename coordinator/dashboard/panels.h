// Builds the JSON that the dashboard polls. It is divided into panels, and an update contains only
// those whose tag the browser does not have. Pure.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/zookeeper/mirror.h"
#include "coordinator/dashboard/capacity_trace.h"
#include "coordinator/dashboard/traffic_trace.h"
#include "coordinator/status/status.h"

namespace lockstep {

struct Panel {
  std::string json;
  std::string tag;  // A hash of `json`.
};

Panel BuildFleetPanel(const FleetStatus& status);
// By name.
std::map<std::string, Panel> BuildDatasetPanels(const DatasetStatus& status);
Panel BuildCapacityPanel(const CapacityTrace& trace);
// The JSON is an empty object if `trace` has no rollout. page/traffic.js declares its type.
Panel BuildTrafficPanel(const TrafficTrace& trace);
Panel BuildHistoryPanel(const History& history, const std::string& error = {});

struct DashboardUpdate {
  WallTime now;
  std::string coordinator;
  bool is_event_loop_stalled = false;
  std::string_view connection_state;  // Of the ZooKeeper session.
  Duration age{};                     // Of the panels.
  std::vector<std::string> known_tags;
  std::map<std::string, const Panel*> panels;
  const DatasetStatus* dataset = nullptr;  // The dataset selected in the browser.
  std::string node_id;                     // The node selected in it, as "service/node".
};

std::string FormatUpdateJson(const DashboardUpdate& update);

struct TreeQuery {
  std::set<std::string> expanded_paths;
  std::string name_filter;  // A substring. Applies only if there are too many children.
};

// {"contact": ..., "rows": [...]}, of a bounded size and without secrets.
std::string FormatTreeJson(const zk::Mirror& znodes, std::string_view connection_state,
                           const TreeQuery& query);

}  // namespace lockstep
