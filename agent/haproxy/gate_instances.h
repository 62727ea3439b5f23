// Decides which versions each instance of the sidecar has, and whether its gate is open. An
// instance keeps its versions when they change roles, so a promotion changes no server. Pure.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "agent/haproxy/proxy_plan.h"

namespace lockstep {

struct GateInstance {
  Versions versions;  // Those that it admits, if `is_open`.
  Versions outbound_versions;
  std::optional<Address> backend;
  bool is_open = false;
};

struct InstanceAssignment {
  std::vector<GateInstance> instances;  // Only one with InstanceMode::kSingle.
  size_t primary_index = 0;             // The instance for the node's version, not its standby.
};

InstanceAssignment AssignInstances(const ProxySettings& settings, const RoutingConfig& config,
                                   const ProxyVariables& current_variables);

// Returns the value of layout::kShareVariable. Requires kInstanceCount instances.
int ComputeInstanceShare(const InstanceAssignment& assignment, double standby_share);

// Returns the process that has the node's version, or an empty one if there is none.
ServiceInstance FindPrimaryProcess(const ProxySettings& settings, const RoutingConfig& config);

// Returns the header entries, such as "index=T1" and "index=T2", of the first dataset for which the
// arguments have two different versions. Both are empty if there is no such dataset.
std::array<std::string, 2> FindDifferingEntries(const Versions& first, const Versions& second);

// Returns the header entry of `dataset`, or "" if `versions` has no version of it.
std::string FormatVersionEntry(const Versions& versions, const std::string& dataset);

}  // namespace lockstep
