#include "tests/simulation/loops/request_invariants.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <set>

namespace lockstep::sim {
namespace {

std::set<std::string> ListVersionsWithRequests(const Host& host) {
  std::set<std::string> versions;
  for (const auto& [sequence, config] : host.routing_configs)
    versions.merge(ListGateVersions(config.gate));
  return versions;
}

// A caller tries another route after a refusal, and a gateway may also change the version, which
// nullopt expresses.
bool CanReachCallee(const Host& caller, const std::string& callee,
                    const std::optional<std::string>& version,
                    const std::map<std::string, Host>& hosts) {
  const auto routes = caller.routing_config().routes.find(callee);
  return routes != caller.routing_config().routes.end() &&
         std::ranges::any_of(routes->second, [&](const Route& route) {
           const GateState& gate = hosts.at(route.address).routing_config().gate;
           return version ? ListGateVersions(gate).contains(*version) : gate.open;
         });
}

}  // namespace

std::string CheckVersionIsolation(const Host& host) {
  if (host.loaded.size() > 2) {
    return fmt::format("memory: {} holds {}", host.id(),
                       fmt::join(host.loaded | std::views::keys, ", "));
  }
  const RoutingConfig& config = host.routing_config();
  for (const std::string& version : ListVersionsWithRequests(host)) {
    if (version != GetDatasetVersion(config.outbound_versions) &&
        version != GetDatasetVersion(config.standby_outbound_versions)) {
      return fmt::format("one version: {} has requests on {}, but its calls name another version",
                         host.id(), version);
    }
  }
  return "";
}

std::string CheckRequestsSucceed(const Spec& spec, const std::map<std::string, Host>& hosts) {
  for (const auto& [address, host] : hosts) {
    if (host.service.empty()) {
      if (!CanReachCallee(host, spec.services.begin()->first, std::nullopt, hosts))
        return "failed request: the gateway reaches no open node";
      continue;
    }
    for (const std::string& callee : spec.services.at(host.service).calls) {
      for (const std::string& version : ListVersionsWithRequests(host)) {
        if (CanReachCallee(host, callee, version, hosts)) continue;
        return fmt::format("failed request: {} reaches no node of {} that admits {}", host.id(),
                           callee, version);
      }
    }
  }
  return "";
}

double GetUnpinnedShare(const GateState& gate, const std::string& version) {
  if (!gate.open) return 0;
  if (GetDatasetVersion(gate.standby_versions) == version) return gate.standby_share;
  return GetDatasetVersion(gate.versions) == version ? 1 - gate.standby_share : 0;
}

}  // namespace lockstep::sim
