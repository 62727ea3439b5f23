#include "agent/routing/compose.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace lockstep {
namespace {

Versions ComposeOutboundVersions(const RoutingInputs& inputs) {
  Versions outbound_versions;
  for (const auto& [dataset, dataset_gate] : inputs.gates) {
    if (!dataset_gate.version.empty()) {
      outbound_versions[dataset] = dataset_gate.version;
    } else if (!dataset_gate.open && inputs.routes_by_dataset.at(dataset).has_stable_version) {
      return {};
    }
  }
  return outbound_versions;
}

}  // namespace

GateState ComposeGate(const RoutingInputs& inputs) {
  GateState gate;
  bool is_blocked = false;
  for (const auto& [dataset, dataset_gate] : inputs.gates) {
    const DatasetRoutes& dataset_routes = inputs.routes_by_dataset.at(dataset);
    const bool affects_gate = dataset_routes.has_stable_version || inputs.gates.size() == 1;
    gate.open = gate.open || dataset_gate.open;
    is_blocked = is_blocked || (affects_gate && !dataset_gate.open);
    // An empty version refuses the requests that name the dataset, and no others.
    gate.versions[dataset] = dataset_gate.open ? dataset_gate.version : "";
    if (affects_gate && dataset_routes.has_callers)
      (dataset_routes.observe_only ? gate.observed : gate.required).push_back(dataset);
  }
  gate.open = gate.open && !is_blocked;
  return gate;
}

void ComposeGateFields(const RoutingInputs& inputs, RoutingConfig& config) {
  config.gate = ComposeGate(inputs);
  config.outbound_versions = ComposeOutboundVersions(inputs);
}

Route ComposeRoute(const RoutingInputs& inputs, const std::string& service,
                   const std::string& node) {
  Route route{.node = node};
  RouteState best = RouteState::kWithdrawn;
  RouteState worst = RouteState::kServing;
  for (const auto& [dataset, dataset_routes] : inputs.routes_by_dataset) {
    const auto callee = dataset_routes.callees.find(service);
    if (callee == dataset_routes.callees.end()) continue;
    const auto found = callee->second.nodes.find(node);
    const RouteEntry entry = found == callee->second.nodes.end() ? RouteEntry() : found->second;
    if (!entry.address.empty()) route.address = entry.address;
    const bool is_usable =
        dataset_routes.has_stable_version || entry.state != RouteState::kWithdrawn;
    route.versions[dataset] = is_usable ? entry.version : "";
    best = std::min(best, entry.state);
    if (dataset_routes.has_stable_version) worst = std::max(worst, entry.state);
  }
  route.state = std::max(best, worst);
  return route;
}

RoutingConfig ComposeRoutingConfig(const RoutingInputs& inputs) {
  RoutingConfig config;
  ComposeGateFields(inputs, config);
  std::map<std::string, std::set<std::string>> nodes_by_service;
  for (const auto& [dataset, dataset_routes] : inputs.routes_by_dataset) {
    config.protocol = std::max(config.protocol, dataset_routes.protocol);
    config.callees.insert(dataset_routes.callee_info.begin(), dataset_routes.callee_info.end());
    if (!dataset_routes.shares.empty()) config.shares[dataset] = dataset_routes.shares;
    for (const auto& [service, page] : dataset_routes.callees)
      nodes_by_service[service].insert_range(page.nodes | std::views::keys);
  }
  for (const auto& [service, nodes] : nodes_by_service) {
    std::vector<Route>& routes = config.routes[service];
    for (const std::string& node : nodes) routes.push_back(ComposeRoute(inputs, service, node));
  }
  return config;
}

DatasetRoutes ExtractDatasetRoutes(const RoutingConfig& config, const std::string& dataset) {
  const auto version_entry = config.gate.versions.find(dataset);
  DatasetRoutes dataset_routes{.observe_only = std::ranges::contains(config.gate.observed, dataset),
                               .protocol = config.protocol,
                               .callee_info = config.callees};
  dataset_routes.has_callers =
      dataset_routes.observe_only || std::ranges::contains(config.gate.required, dataset);
  dataset_routes.has_stable_version =
      version_entry != config.gate.versions.end() && !version_entry->second.empty();
  if (config.shares.contains(dataset)) dataset_routes.shares = config.shares.at(dataset);
  for (const auto& [service, routes] : config.routes) {
    for (const Route& route : routes) {
      if (!route.versions.contains(dataset)) continue;
      dataset_routes.callees[service].nodes[route.node] = {route.address,
                                                           route.versions.at(dataset), route.state};
    }
  }
  return dataset_routes;
}

}  // namespace lockstep
