// Builds in-memory Dataset values for tests of the pure decision functions.
#pragma once

#include <string>

#include "common/scheduler/forecast.h"

namespace lockstep::test {

// Service a calls service b. All nodes serve T1, and are named "1", "2" and so on.
inline Dataset MakeTwoServiceDataset(int a_node_count, int b_node_count) {
  const Spec spec{.dataset = "index", .services = {{"a", {.calls = {"b"}}}, {"b", {}}}};
  return MakeSyntheticDataset(spec, {{"a", a_node_count}, {"b", b_node_count}}, "T1");
}

inline NodeRecord& GetNode(Dataset& dataset, const std::string& service, const std::string& node) {
  return dataset.services.at(service).nodes.at(node);
}

// Starts a rollout of `version` and marks that version as staged on every node.
inline void StartStagedRollout(Dataset& dataset, const std::string& version) {
  dataset.rollouts.active = Rollout{.id = "to " + version, .version = version};
  for (auto& [name, service] : dataset.services) {
    for (auto& [node, record] : service.nodes) record.staged = version;
  }
}

}  // namespace lockstep::test
