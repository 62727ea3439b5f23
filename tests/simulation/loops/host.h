// A simulated machine: the state of its disk and its service, which both survive an agent restart,
// and the agent's interfaces to them, with fault injection.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "agent/agent.h"
#include "tests/simulation/loops/scheduler.h"

namespace lockstep::sim {

// Each rate N means a probability of 1/N. Zero means never.
struct FaultSettings {
  int crash = 0;  // At each write to the disk, before or after it has become durable.
  int disk_error_one_in = 0;
  int hook_failure_one_in = 0;
  // At each routing change, a request outlasts withdraw_timeout, and perhaps drain_timeout.
  int slow_request_one_in = 0;
  int lost_datagram_one_in = 0;
  int hook_hang_one_in = 0;
  // The hook that fails, by version. "reload" includes the load hook.
  std::map<std::string, std::string> failing_hooks;
  std::set<std::string> deleted_sources;  // The versions that can no longer be fetched.
};

// The state of a version in a service's memory.
enum class LoadState {
  kPartial,  // Its load or unload has not finished, or its load has failed. It cannot be served.
  kLoaded,
  kWrongContent,  // Loaded from a directory in `versions_with_wrong_content`.
};

struct Host {
  [[nodiscard]] std::string id() const {
    return service.empty() ? name : MakeNodeId(service, name);
  }
  [[nodiscard]] const RoutingConfig& routing_config() const {
    return routing_configs.rbegin()->second;
  }

  // Returns the version on which the gate admits requests, or empty if it is closed or in a hot
  // swap.
  [[nodiscard]] std::string GetOpenVersion() const;

  // Returns the state in which a successful load of `version` would leave it.
  [[nodiscard]] LoadState ReadContent(const std::string& version) const;
  [[nodiscard]] std::optional<LoadState> GetLoadState(const std::string& version) const;
  [[nodiscard]] bool HasIntactVersion(const std::string& version) const;

  std::string service;  // Empty for a gateway.
  std::string name;
  std::string zone;
  bool has_reload_hook = true;
  bool has_load_hook = false;   // With the unload and memory hooks.
  bool runs_processes = false;  // As in HookSettings.

  // The disk.
  LocalState state;
  std::string current;
  std::vector<std::string> versions;  // Newest first.
  // The versions whose content does not match their label: another fleet's, or since corrupted.
  std::set<std::string> versions_with_wrong_content;
  int directory_generation = 1;  // Changes when the directory is replaced.
  bool is_data_lost = false;     // `current` has been deleted and not yet recreated.

  // The service: its loaded versions, and the routing configurations that still have requests, by
  // sequence number.
  std::map<std::string, LoadState> loaded;
  std::map<uint64_t, RoutingConfig> routing_configs{{0, {}}};
  int drain_hook_count = 0;
  int load_hook_count = 0;
  Duration low_memory_until{};  // The memory hook fails until then.
  Duration slow_until{};        // A slow request or disk error may delay route updates until then.

  // Callbacks of the running agent, if any.
  Task on_progress;
  std::vector<std::weak_ptr<const std::function<bool(std::string_view)>>> datagram_listeners;
};

// Returns the versions of kDataset that `gate` admits. During a hot swap that is the empty version.
std::set<std::string> ListGateVersions(const GateState& gate);

// Returns the entry of kDataset in `versions`, or an empty string.
std::string GetDatasetVersion(const Versions& versions);

// Restarts the service from the state on disk, without its agent, as after a power failure.
void RestartService(Host& host);

struct SimEnvironment {
  Scheduler& scheduler;
  const FaultSettings& fault_settings;
  std::map<std::string, Host>& hosts;  // By address.
};

// The results of both belong to one agent process, and must be destroyed with it.
std::unique_ptr<DatagramTransport> MakeSimTransport(const SimEnvironment& environment,
                                                    SimLoop& loop, Host& host);
Platform MakeSimPlatform(const SimEnvironment& environment, SimLoop& loop, Host& host,
                         DatagramTransport& transport);

inline constexpr const char* kDataset = "index";
std::string GetHostAddress(const Host& host);

}  // namespace lockstep::sim
