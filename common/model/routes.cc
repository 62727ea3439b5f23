#include "common/model/routes.h"

#include <algorithm>
#include <bit>

namespace lockstep {
namespace {

bool MayHaveRequestsOnAny(const NodeRecord& node, const std::set<std::string>& versions) {
  return std::ranges::any_of(
      versions, [&](const std::string& version) { return node.MayHaveRequestsOn(version); });
}

}  // namespace

bool IsDeparting(const NodeRecord& node) {
  return node.leaving || (node.phase == Phase::kServing && !node.has_in_place_slot() &&
                          !node.is_allowed_to_serve());
}

bool IsReachable(const NodeRecord& node) {
  return !node.address.empty() && node.phase == Phase::kServing;
}

int GetNodesPerPage(const Spec& spec) { return std::clamp(spec.subset_size / 8, 1, 32); }

Paging ComputePaging(const Dataset& dataset, const std::string& service) {
  const Spec& spec = *dataset.spec;
  int min_service_size = dataset.service(service).size();
  const unsigned min_page_count =
      (min_service_size + GetNodesPerPage(spec) - 1) / GetNodesPerPage(spec);
  const int page_count = std::min(static_cast<int>(std::bit_ceil(min_page_count)), kMaxPages);
  for (const std::string& caller : ListCallers(spec, service)) {
    min_service_size = std::min(min_service_size, dataset.service(caller).size());
  }
  if (min_service_size <= spec.subset_size) return {page_count, page_count};
  return {page_count, (page_count * spec.subset_size + min_service_size - 1) / min_service_size};
}

RouteEntry MakeRouteEntry(const NodeRecord& node, bool present) {
  const Availability availability = GetAvailability(node, present);
  const bool awaits_withdrawal =
      IsDeparting(node) && node.phase == Phase::kServing && !node.withdrawal;
  if (availability == Availability::kOutOfService && !awaits_withdrawal)
    return {node.address, node.version, RouteState::kWithdrawn};
  // An unhealthy node's gate is open, so it is a better fallback than a node on another version.
  const bool is_last_resort = !present || availability == Availability::kUnhealthy;
  return {node.address, node.version, is_last_resort ? RouteState::kAbsent : RouteState::kServing,
          node.GetServedStandby()};
}

RouteTable BuildRouteTable(const ServiceState& service) {
  RouteTable routes;
  service.ForEachNode(
      [&](const std::string& node, const NodeRecord& record, const Presence* presence) {
        if (!record.address.empty())
          routes.emplace_back(node, MakeRouteEntry(record, presence != nullptr));
      });
  return routes;
}

RouteTable BuildRouteTable(const ServiceState& stored, const ServiceState& desired) {
  if (desired.omitted_counts.empty()) return BuildRouteTable(desired);
  RouteTable routes = BuildRouteTable(stored);
  for (auto& [node, route] : BuildRouteTable(desired))
    std::ranges::lower_bound(routes, node, {}, &RouteTable::value_type::first)->second =
        std::move(route);
  if (desired.removed_nodes.empty()) return routes;
  std::erase_if(routes, [&](const auto& entry) {
    return desired.removed_nodes.contains(std::string(entry.first));
  });
  return routes;
}

bool MustAcknowledge(const AckRound& round, const NodeRecord& caller) {
  return MayHaveRequestsOnAny(caller, round.versions);
}

std::set<std::string> ListAdmittedVersions(const NodeRecord& node) {
  if (node.standby.is_admitting()) return {node.version, node.standby.version};
  return {node.version};
}

Acknowledgements::Acknowledgements(const Dataset& dataset, const std::string& service)
    : service_(service), last_round_(dataset.service(service).round.number) {
  const ServiceState& callee = dataset.service(service);
  const auto collector = callee.present.find(callee.round.collector);
  if (collector != callee.present.end()) ack_batch_ = &collector->second.ack_batch;
}

int64_t Acknowledgements::GetLastAckedRound(const std::string& id, const Presence* presence) const {
  // A round above `last_round_` dates from before ZooKeeper was wiped or restored.
  const auto valid_or_zero = [&](int64_t round) { return round <= last_round_ ? round : 0; };
  const int64_t batched_round =
      ack_batch_ && ack_batch_->callers.contains(id) ? valid_or_zero(ack_batch_->round) : 0;
  if (!presence) return batched_round;
  const auto written = presence->acks.find(service_);
  return written == presence->acks.end() ? batched_round
                                         : std::max(batched_round, valid_or_zero(written->second));
}

UnackedCallers FindUnackedCallers(const Dataset& dataset, const std::string& service,
                                  const std::set<std::string>& versions, int64_t round) {
  UnackedCallers callers;
  const Acknowledgements acks(dataset, service);
  const auto add_if_unacked = [&](std::string id, const Presence* presence) {
    if (acks.GetLastAckedRound(id, presence) >= round) return;
    callers.ids.push_back(std::move(id));
    callers.any_connected = callers.any_connected || (presence && presence->connected);
  };
  for (const std::string& name : ListCallers(*dataset.spec, service)) {
    dataset.service(name).ForEachNode(
        [&](const std::string& node, const NodeRecord& record, const Presence* presence) {
          if (!record.lost && MayHaveRequestsOnAny(record, versions))
            add_if_unacked(MakeNodeId(name, node), presence);
        });
  }
  for (const auto& [name, gateway] : dataset.gateways) {
    if (std::ranges::contains(gateway.calls, service))
      add_if_unacked(MakeGatewayId(name), &gateway);
  }
  return callers;
}

bool HasCallerOn(const Dataset& dataset, const std::string& service, const std::string& version) {
  return std::ranges::any_of(ListCallers(*dataset.spec, service), [&](const std::string& name) {
    return std::ranges::any_of(dataset.service(name).nodes, [&](const auto& node) {
      return !node.second.lost && node.second.MayHaveRequestsOn(version);
    });
  });
}

std::vector<std::string> FindPendingCallers(const Dataset& dataset, const std::string& service,
                                            const NodeRecord& node) {
  if (!IsReachable(node) || !node.withdrawal) return {};
  return FindUnackedCallers(dataset, service, ListAdmittedVersions(node), node.withdrawal->round)
      .ids;
}

}  // namespace lockstep
