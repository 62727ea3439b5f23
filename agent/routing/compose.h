// Merges the gates and routes of a node's datasets into one RoutingConfig for its service. Pure.
#pragma once

#include <map>
#include <string>

#include "common/model/records.h"

namespace lockstep {

struct DatasetGate {
  std::string version;  // Empty while it is unknown which version the service has loaded.
  bool open = false;
  bool operator==(const DatasetGate&) const = default;
};

// The routing state of one dataset, as last read from ZooKeeper.
struct DatasetRoutes {
  bool has_callers = false;                  // Some service calls this one.
  bool has_stable_version = false;           // A rollout of the dataset has finished.
  std::map<std::string, RoutePage> callees;  // By service, with all pages merged.
  VersionShares shares;
  bool observe_only = false;
  Protocol protocol = Protocol::kHttp;
  std::map<std::string, CalleeInfo> callee_info;  // By service.
};

struct RoutingInputs {
  std::map<std::string, DatasetGate> gates;  // By dataset. A gateway has none.
  std::map<std::string, DatasetRoutes> routes_by_dataset;
};

// The gate is open while every dataset's gate is open. A dataset without a stable version is
// ignored, so adding a dataset to a running fleet closes nothing.
RoutingConfig ComposeRoutingConfig(const RoutingInputs& inputs);

// Parts of that config, for incremental updates when only the gate or one route changes.
GateState ComposeGate(const RoutingInputs& inputs);

// Sets the fields of `config` that depend on `inputs.gates`.
void ComposeGateFields(const RoutingInputs& inputs, RoutingConfig& config);
Route ComposeRoute(const RoutingInputs& inputs, const std::string& service,
                   const std::string& node);

// The inverse of ComposeRoutingConfig(), to resume from routes.json until ZooKeeper responds.
DatasetRoutes ExtractDatasetRoutes(const RoutingConfig& config, const std::string& dataset);

}  // namespace lockstep
