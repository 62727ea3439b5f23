#include "tests/simulation/invariants.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

namespace lockstep::test {

std::string CheckPairing(const Spec& spec, const std::vector<ObservedNode>& callers,
                         const ServiceVersions& served) {
  for (const auto& [service, name, version] : callers) {
    for (const std::string& callee : spec.services.at(std::string(service)).calls) {
      if (served.contains({callee, version})) continue;
      return fmt::format("pairing: {}/{} has requests on {}, which {} does not serve", service,
                         name, version, callee);
    }
  }
  return "";
}

std::string CheckWithdrawal(const ObservedNode& closed_node,
                            const std::vector<ObservedCaller>& callers) {
  for (const ObservedCaller& caller : callers) {
    if (caller.version && *caller.version != closed_node.version) continue;
    return fmt::format("withdrawal: {}/{} closed while {} sent to it", closed_node.service,
                       closed_node.name, caller.id);
  }
  return "";
}

std::string CheckUpdatedVersion(const std::string& updated_version,
                                const std::vector<ObservedNode>& nodes) {
  for (const auto& [service, name, version] : nodes) {
    if (!version.empty() && version == updated_version) continue;
    return fmt::format("accurate completion: {} is marked as updated, but {}/{} does not serve it",
                       updated_version, service, name);
  }
  return "";
}

std::string CheckMaxParallel(const Dataset& dataset, const std::string& service, int slot_count) {
  if (slot_count <= dataset.GetMaxParallel(service)) return "";
  return fmt::format("budget: {} has {} slots, but max_parallel is {}", service, slot_count,
                     dataset.GetMaxParallel(service));
}

double ComputeServingCapacity(const Dataset& dataset,
                              const std::vector<ObservedNode>& serving_nodes) {
  std::map<std::string_view, std::map<std::string_view, double>> counts_by_version;
  std::map<std::string_view, std::set<std::string_view>> nodes_by_service;
  for (const ObservedNode& node : serving_nodes) {
    ++counts_by_version[node.version][node.service];
    nodes_by_service[node.service].insert(node.name);
  }
  double capacity = 0;
  for (auto& [version, counts] : counts_by_version) {
    double min_fraction = 1;
    for (const auto& [name, service] : dataset.services) {
      min_fraction =
          std::min(min_fraction, counts[name] / static_cast<double>(service.nodes.size()));
    }
    capacity += min_fraction;
  }
  for (const auto& [name, nodes] : nodes_by_service) {
    capacity = std::min(
        capacity, static_cast<double>(nodes.size()) / dataset.service(std::string(name)).size());
  }
  return capacity;
}

}  // namespace lockstep::test
