#include "common/routing/routing_config.h"

#include <algorithm>

#include "common/routing/routing_format.h"

namespace lockstep {

constexpr StoredFormat kRoutingConfigFormat{.number = 1};

std::string_view ToString(RouteState state) {
  return GetStoredNames(state).at(static_cast<size_t>(state));
}

std::string_view ToString(Protocol protocol) {
  return GetStoredNames(protocol).at(static_cast<size_t>(protocol));
}

int RankRoute(RouteState state, const Versions& versions, std::string_view version_header) {
  const bool matches = MatchesVersions(version_header, versions);
  if (state == RouteState::kWithdrawn) return matches ? 4 : 5;
  return (matches ? 0 : 2) + (state == RouteState::kAbsent ? 1 : 0);
}

int RankRoute(const Route& route, std::string_view version_header) {
  const int rank = RankRoute(route.state, route.versions, version_header);
  if (route.standby_versions.empty()) return rank;
  return std::min(rank, RankRoute(route.state, route.standby_versions, version_header));
}

void MapFields(auto& fields, Route& route) {
  fields.Required("node", route.node);
  fields.Required("address", route.address);
  fields.Required("versions", route.versions);
  fields.Required("state", route.state);
  fields.Optional("standby_versions", route.standby_versions, {});
}

void MapFields(auto& fields, GateState& gate) {
  fields.Required("open", gate.open);
  fields.Required("versions", gate.versions);
  fields.Required("required", gate.required);
  fields.Required("observed", gate.observed);
  fields.Optional("standby_versions", gate.standby_versions, {});
  fields.Optional("standby_share", gate.standby_share, 0.0);
}

void MapFields(auto& fields, CalleeInfo& callee) {
  fields.Required("protocol", callee.protocol);
  fields.Required("called", callee.has_callers);
}

void MapFields(auto& fields, RoutingConfig& config) {
  fields.Required("gate", config.gate);
  fields.Required("routes", config.routes);
  fields.Required("shares", config.shares);
  fields.Required("calling", config.outbound_versions);
  fields.Required("protocol", config.protocol);
  fields.Required("callees", config.callees);
  fields.Optional("standby_calling", config.standby_outbound_versions, {});
}

std::string EncodeRoutingConfig(const RoutingConfig& config) {
  return EncodeDocument(config, kRoutingConfigFormat) + "\n";
}

RoutingConfig DecodeRoutingConfig(std::string_view text) {
  return DecodeDocument<RoutingConfig>(text, kRoutingConfigFormat);
}

}  // namespace lockstep
