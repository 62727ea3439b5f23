// The settings of the HAProxy sidecar. All but `instances` are fixed for the life of an agent
// process.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/routing/names.h"
#include "common/routing/version_header.h"

namespace lockstep {

// HAProxy listens on the agent's --http port, so that /ready outlasts the agent.
struct EndpointSettings {
  Address address;
  Address agent;             // On loopback, and different for each agent process. Set at run time.
  bool is_loopback = false;  // Whether `address` is a loopback address.
};

// A blue-green node serves two sets of versions at once. Each is an instance, numbered 0 or 1.
inline constexpr size_t kInstanceCount = 2;

enum class InstanceMode {
  kSingle,
  kSharedProcess,       // --load: both instances are at `backend`, and share the call ports.
  kProcessPerInstance,  // --exec: each instance has its own port and call ports.
};

inline bool operator==(const Address& left, const Address& right) {
  return left.host == right.host && left.port == right.port;
}

// With --exec, one of the two processes that the agent can run.
struct ServiceInstance {
  Versions versions;                     // Empty if there is no process.
  std::optional<Address> backend;        // Set if and only if there is one.
  std::map<std::string, Address> calls;  // By callee. Both instances have the same keys.
  bool operator==(const ServiceInstance&) const = default;
};
using ServiceInstances = std::array<ServiceInstance, kInstanceCount>;

// Everything that HAProxy's configuration file depends on. Other state changes at run time.
struct ProxySettings {
  std::optional<Address> gate;           // Where callers connect.
  std::optional<Address> backend;        // The service. Set if `gate` is, except with --exec.
  std::map<std::string, Address> calls;  // By callee: the local port that proxies to it.
  std::optional<EndpointSettings> endpoints;
  bool is_gateway = false;
  std::vector<std::string> datasets;
  std::vector<std::string> hook_urls;  // Endpoints that clients of the gate must not reach.
  int threads = 1;
  std::string program = "/usr/sbin/haproxy";
  std::string access_log;  // A file. Empty for none.
  std::string node_name;   // As SERVICE/NODE, for the access log of a gate.
  InstanceMode instance_mode = InstanceMode::kSingle;
  // Only with kProcessPerInstance, where `backend` and `calls` are empty. See
  // Sidecar::SetInstances.
  ServiceInstances instances;

  [[nodiscard]] bool is_enabled() const { return gate || !calls.empty(); }
  [[nodiscard]] bool is_single_instance() const { return instance_mode == InstanceMode::kSingle; }
  [[nodiscard]] bool has_process_per_instance() const {
    return instance_mode == InstanceMode::kProcessPerInstance;
  }
  [[nodiscard]] bool has_version_pools() const { return is_gateway || !is_single_instance(); }
  [[nodiscard]] size_t instance_count() const { return is_single_instance() ? 1 : kInstanceCount; }

  // The call ports of `instance`. Every instance has the same callees.
  [[nodiscard]] const std::map<std::string, Address>& GetCalls(size_t instance = 0) const {
    return has_process_per_instance() ? instances.at(instance).calls : calls;
  }
};

}  // namespace lockstep
