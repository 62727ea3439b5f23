// The router's immutable index of one routing configuration. Not part of the SDK's interface.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "common/routing/routing_config.h"
#include "sdk/routing/stripes.h"

namespace lockstep::internal {

// Counts the calls in flight to one node. Successive tables share it until the node is withdrawn,
// when a new counter starts: later calls, as a fallback or after the node's return, must not delay
// the acknowledgement of the withdrawal.
struct InFlightCalls {
  struct alignas(kCacheLineBytes) Counter {
    std::atomic<uint32_t> started_count{0};  // Written only under its stripe's lock.
    std::atomic<uint32_t> ended_count{0};
  };
  // Requires that no current table lists these counters.
  [[nodiscard]] bool IsIdle() const;
  std::array<Counter, kStripeCount> stripes;
};

struct Endpoint {
  Route route;
  std::shared_ptr<InFlightCalls> in_flight_calls;
};

class RouteTable {
 public:
  RouteTable() = default;
  RouteTable(const RoutingConfig& config, const RouteTable& previous);
  RouteTable(const RouteTable&) = delete;
  RouteTable& operator=(const RouteTable&) = delete;

  // Returns a random node of the best rank that is not in `tried_nodes`: serving on `stamp`, then
  // absent on `stamp`, then any other, since routes may be stale. Returns null if none is left.
  [[nodiscard]] const Endpoint* PickEndpoint(
      std::string_view service, std::string_view stamp,
      const std::unordered_set<std::string>* tried_nodes) const;

  // Null if the node is withdrawn or not listed.
  [[nodiscard]] const Endpoint* FindOpenEndpoint(const std::string& service,
                                                 const std::string& node) const;

  [[nodiscard]] bool HasService(std::string_view service) const {
    return services_.contains(service);
  }

  // For each dataset missing from `stamp`, appends a random version, weighted by capacity share.
  void AppendRandomVersions(std::string& stamp) const;

  // Returns the counters of the nodes that are open in `previous` and not open in this table.
  [[nodiscard]] std::vector<std::shared_ptr<InFlightCalls>> ListWithdrawnSince(
      const RouteTable& previous) const;

 private:
  using Endpoints = std::vector<const Endpoint*>;

  // The nodes of a service that have the same state, versions and standby versions.
  struct EndpointGroup {
    const Route* route;  // Of the first endpoint.
    Endpoints endpoints;
  };

  // The best-ranked nodes for a stamp that equals some serving node's versions or standby versions,
  // as most stamps do.
  struct PrecomputedChoice {
    std::string stamp;
    Endpoints endpoints;
  };

  struct Service {
    std::map<std::string, Endpoint> endpoints;  // By node.
    std::vector<EndpointGroup> groups;
    std::vector<PrecomputedChoice> precomputed_choices;
  };

  static void BuildIndex(Service& service);
  static void PrecomputeChoice(Service& service, const Versions& versions);
  static const Endpoint* PickForFirstAttempt(const Service& service, std::string_view stamp);
  static Endpoints SelectBestUntried(const Service& service, std::string_view stamp,
                                     const std::unordered_set<std::string>& tried_nodes);
  [[nodiscard]] const Endpoint* FindEndpoint(const std::string& service,
                                             const std::string& node) const;

  std::map<std::string, Service, std::less<>> services_;
  std::map<std::string, VersionShares> shares_;
};

}  // namespace lockstep::internal
