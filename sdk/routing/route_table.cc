#include "sdk/routing/route_table.h"

#include <algorithm>

#include "sdk/routing/random.h"

namespace lockstep::internal {
namespace {

const Endpoint* PickRandom(const std::vector<const Endpoint*>& endpoints) {
  return endpoints.empty() ? nullptr : endpoints[GenerateRandomBelow(endpoints.size())];
}

bool IsOpen(const Route& route) { return route.state != RouteState::kWithdrawn; }

}  // namespace

bool InFlightCalls::IsIdle() const {
  return std::ranges::all_of(
      stripes, [](const Counter& counter) { return counter.ended_count == counter.started_count; });
}

RouteTable::RouteTable(const RoutingConfig& config, const RouteTable& previous)
    : shares_(config.shares) {
  for (const auto& [service_name, routes] : config.routes) {
    Service& service = services_[service_name];
    for (const Route& route : routes) {
      const Endpoint* previous_endpoint = previous.FindEndpoint(service_name, route.node);
      const bool reuses_counter =
          previous_endpoint && (IsOpen(route) || !IsOpen(previous_endpoint->route));
      service.endpoints[route.node] = {route, reuses_counter ? previous_endpoint->in_flight_calls
                                                             : std::make_shared<InFlightCalls>()};
    }
    BuildIndex(service);
  }
}

void RouteTable::BuildIndex(Service& service) {
  for (const auto& [node, endpoint] : service.endpoints) {
    const Route& route = endpoint.route;
    auto group = std::ranges::find_if(service.groups, [&](const EndpointGroup& other) {
      return other.route->state == route.state && other.route->versions == route.versions &&
             other.route->standby_versions == route.standby_versions;
    });
    if (group == service.groups.end()) group = service.groups.insert(group, {.route = &route});
    group->endpoints.push_back(&endpoint);
  }
  for (const EndpointGroup& group : service.groups) {
    const Route& route = *group.route;
    if (route.state != RouteState::kServing) continue;
    PrecomputeChoice(service, route.versions);
    if (!route.standby_versions.empty()) PrecomputeChoice(service, route.standby_versions);
  }
}

void RouteTable::PrecomputeChoice(Service& service, const Versions& versions) {
  const std::string stamp = FormatVersionHeader(versions);
  if (!std::ranges::contains(service.precomputed_choices, stamp, &PrecomputedChoice::stamp))
    service.precomputed_choices.push_back({stamp, SelectBestUntried(service, stamp, {})});
}

const Endpoint* RouteTable::PickEndpoint(std::string_view service, std::string_view stamp,
                                         const std::unordered_set<std::string>* tried_nodes) const {
  const auto found = services_.find(service);
  if (found == services_.end()) return nullptr;
  return tried_nodes ? PickRandom(SelectBestUntried(found->second, stamp, *tried_nodes))
                     : PickForFirstAttempt(found->second, stamp);
}

// Takes time proportional to the number of groups, not nodes, even when all nodes are absent.
const Endpoint* RouteTable::PickForFirstAttempt(const Service& service, std::string_view stamp) {
  for (const PrecomputedChoice& choice : service.precomputed_choices) {
    if (choice.stamp == stamp) return PickRandom(choice.endpoints);
  }
  const EndpointGroup* chosen = nullptr;
  int best_rank = kRouteRankCount;
  size_t tied_count = 0;
  for (const EndpointGroup& group : service.groups) {
    const int rank = RankRoute(*group.route, stamp);
    if (rank > best_rank) continue;
    tied_count = (rank == best_rank ? tied_count : 0) + group.endpoints.size();
    best_rank = rank;
    // Each group of the best rank ends up chosen in proportion to its size.
    if (GenerateRandomBelow(tied_count) < group.endpoints.size()) chosen = &group;
  }
  return chosen ? PickRandom(chosen->endpoints) : nullptr;
}

RouteTable::Endpoints RouteTable::SelectBestUntried(
    const Service& service, std::string_view stamp,
    const std::unordered_set<std::string>& tried_nodes) {
  Endpoints best;
  for (int rank = 0; rank < kRouteRankCount && best.empty(); ++rank) {
    for (const EndpointGroup& group : service.groups) {
      if (RankRoute(*group.route, stamp) != rank) continue;
      for (const Endpoint* endpoint : group.endpoints) {
        if (!tried_nodes.contains(endpoint->route.node)) best.push_back(endpoint);
      }
    }
  }
  return best;
}

void RouteTable::AppendRandomVersions(std::string& stamp) const {
  for (const auto& [dataset, shares] : shares_) {
    double total_share = 0;
    for (const auto& [version, share] : shares) total_share += share;
    double remaining_share = total_share * GenerateRandomFraction();
    for (const auto& [version, share] : shares) {
      remaining_share -= share;
      if (remaining_share >= 0) continue;
      AddVersionIfMissing(stamp, dataset, version);
      break;
    }
  }
}

std::vector<std::shared_ptr<InFlightCalls>> RouteTable::ListWithdrawnSince(
    const RouteTable& previous) const {
  std::vector<std::shared_ptr<InFlightCalls>> withdrawn_counters;
  for (const auto& [service_name, service] : previous.services_) {
    for (const auto& [node, previous_endpoint] : service.endpoints) {
      if (IsOpen(previous_endpoint.route) && !FindOpenEndpoint(service_name, node))
        withdrawn_counters.push_back(previous_endpoint.in_flight_calls);
    }
  }
  return withdrawn_counters;
}

const Endpoint* RouteTable::FindOpenEndpoint(const std::string& service,
                                             const std::string& node) const {
  const Endpoint* endpoint = FindEndpoint(service, node);
  return endpoint && IsOpen(endpoint->route) ? endpoint : nullptr;
}

const Endpoint* RouteTable::FindEndpoint(const std::string& service,
                                         const std::string& node) const {
  const auto service_entry = services_.find(service);
  if (service_entry == services_.end()) return nullptr;
  const auto found = service_entry->second.endpoints.find(node);
  return found == service_entry->second.endpoints.end() ? nullptr : &found->second;
}

}  // namespace lockstep::internal
