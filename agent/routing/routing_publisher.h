// Collects the gate and routes of each dataset, and applies them to the DataPlane as one
// RoutingConfig. Borrows the data plane. Use it on the agent's loop only.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <type_traits>

#include "agent/routing/compose.h"
#include "agent/routing/data_plane.h"

namespace lockstep {

class RoutingPublisher {
 public:
  explicit RoutingPublisher(DataPlane& data_plane) : data_plane_(data_plane) {}

  // The dataset's last known routes, from ZooKeeper or else from the previous agent process.
  const DatasetRoutes& GetDatasetRoutes(const std::string& dataset) {
    return GetOrRestoreRoutes(dataset);
  }

  template <typename Field>
  void SetField(const std::string& dataset, Field DatasetRoutes::* field,
                std::type_identity_t<Field> value) {
    Field& stored = GetOrRestoreRoutes(dataset).*field;
    if (stored == value) return;
    stored = std::move(value);
    InvalidateConfig();
  }

  // A null `route` removes the node.
  void SetRoute(const std::string& dataset, const std::string& service, const std::string& node,
                const RouteEntry* route) {
    auto& routes = GetOrRestoreRoutes(dataset).callees[service].nodes;
    if (!route) {
      if (routes.erase(node) > 0) InvalidateConfig();
      return;
    }
    const auto [stored, added] = routes.try_emplace(node, *route);
    if (added) return InvalidateConfig();
    if (stored->second == *route) return;
    stored->second = *route;
    is_stale_ = true;
    if (!config_) return;
    *std::ranges::lower_bound(config_->routes.at(service), node, {}, &Route::node) =
        ComposeRoute(inputs_, service, node);
  }

  void SetGate(const std::string& dataset, DatasetGate gate) {
    GetOrRestoreRoutes(dataset);
    const auto [stored, added] = inputs_.gates.try_emplace(dataset);
    if (!added && stored->second == gate) return;
    stored->second = std::move(gate);
    is_stale_ = true;
    if (config_) ComposeGateFields(inputs_, *config_);
  }

  // Makes the next Publish() apply the config even if it has not changed.
  void MarkStale() { is_stale_ = true; }

  // Applies the pending changes, or throws. Returns the sequence number for HasConverged().
  uint64_t Publish() {
    if (!config_) config_ = ComposeRoutingConfig(inputs_);
    if (is_stale_) data_plane_.Apply(*config_);
    is_stale_ = false;
    return data_plane_.sequence();
  }

  [[nodiscard]] bool is_gate_open() const { return ComposeGate(inputs_).open; }
  [[nodiscard]] bool is_stale() const { return is_stale_; }
  [[nodiscard]] DataPlane& data_plane() const { return data_plane_; }
  bool HasConverged(uint64_t sequence) { return data_plane_.HasConverged(sequence); }

 private:
  DatasetRoutes& GetOrRestoreRoutes(const std::string& dataset) {
    const auto [entry, added] = inputs_.routes_by_dataset.try_emplace(dataset);
    if (added) {
      entry->second = ExtractDatasetRoutes(data_plane_.routing_config(), dataset);
      InvalidateConfig();
    }
    return entry->second;
  }

  void InvalidateConfig() {
    config_.reset();
    is_stale_ = true;
  }

  DataPlane& data_plane_;
  RoutingInputs inputs_;
  std::optional<RoutingConfig> config_;  // Cached, since most changes affect one route or the gate.
  bool is_stale_ = true;
};

}  // namespace lockstep
