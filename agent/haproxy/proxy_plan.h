// Computes HAProxy's desired run-time state for a RoutingConfig, and the admin commands that
// produce it. Pure.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <ranges>
#include <set>
#include <string>
#include <vector>

#include "agent/haproxy/settings.h"
#include "common/routing/routing_config.h"

namespace lockstep {

using ProxyVariables = std::map<std::string, std::string>;

// Host name to IP address. A host without an entry is omitted from the pools.
using HostAddresses = std::map<std::string, std::string>;

struct ServerId {
  std::string backend;
  std::string name;  // Encodes protocol and address: "h1_10.0.0.7:80", or "h2_..." for gRPC.

  [[nodiscard]] std::string address() const { return name.substr(name.find('_') + 1); }
  auto operator<=>(const ServerId&) const = default;
};

// What follows the name on a `server` line or in `add server`.
std::string FormatServerOptions(const ServerId& server, int weight);

struct ProxyPlan {
  // Stages are applied in order, servers before variables, so that no request is routed to an empty
  // backend or to a wrong server.
  struct Stage {
    // Returns the entries of `servers` that are in `backend`.
    [[nodiscard]] auto GetServers(const std::string& backend) const {
      return std::ranges::subrange(servers.lower_bound({backend, ""}),
                                   servers.lower_bound({backend + '\0', ""}));
    }

    std::map<ServerId, int> servers;  // With their weights.
    ProxyVariables variables;
    // Their obsolete servers are disabled at the end of this stage, instead of after the last.
    std::set<std::string> completed_backends;
  };
  std::array<Stage, 5> stages;
  std::set<std::string> routable_addresses;  // Requests in flight to these need not be waited for.
  // Variables that HAProxy sets after refusals. They are reset to 0 with any other change.
  std::vector<std::string> refusal_variable_names;
};

struct GateCounters {
  int request_count = 0;    // In flight.
  int64_t abort_count = 0;  // Increases with each abort, by one or more.
};

struct ProxyState {
  struct Server {
    bool enabled = false;
    int weight = 0;
    int request_count = 0;
    int64_t seconds_unchanged = 0;
  };

  [[nodiscard]] int64_t GetInteger(const std::string& variable) const {
    return std::stoll(variables.at(variable));
  }

  std::map<ServerId, Server> servers;
  ProxyVariables variables;
  GateCounters gate;
};

// `current_variables` keeps each version pool and each instance on its version. `is_ready` is the
// /ready status.
ProxyPlan PlanProxy(const ProxySettings& settings, const RoutingConfig& config,
                    const HostAddresses& hosts, const ProxyVariables& current_variables,
                    bool is_ready = false);

// Returns no commands if `state` already matches `plan`.
std::vector<std::string> ComputeProxyCommands(const ProxyPlan& plan, const ProxyState& state);

// Returns the servers that `plan` has closed and that still have requests.
std::set<ServerId> FindDrainingServers(const ProxyPlan& plan, const ProxyState& state);

}  // namespace lockstep
