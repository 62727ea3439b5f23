// Runs the node's service for --exec. Its operations change the process table, and a periodic pass
// makes the sidecar and the supervisors match the table, so each operation is safe to cancel or
// to repeat after a crash. Borrows the sidecar. Use it on the agent's loop only. Destruction leaves
// the processes running.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "agent/config.h"
#include "agent/haproxy/sidecar.h"
#include "agent/process/memory.h"
#include "agent/process/ports.h"
#include "agent/process/process_table.h"
#include "agent/process/supervisor_handle.h"
#include "common/runtime/coroutine.h"
#include "common/runtime/system_hook_runner.h"

namespace lockstep {

class ServiceRuntime {
 public:
  // What the agent knows from ZooKeeper. Set it before the loop runs.
  struct FleetQueries {
    std::function<bool()> has_joined;  // The routing config then lists the callees.
    std::function<bool(const std::string& dataset)> has_stable_version;
  };
  void SetFleetQueries(FleetQueries queries) { fleet_ = std::move(queries); }

  // Construct it before the sidecar's first Apply(). `config` must outlive it. The values of
  // `get_secrets` are redacted from the output in a result. Throws if the stored table is corrupt.
  ServiceRuntime(Loop& loop, const AgentConfig& config, Sidecar& sidecar, SecretSource get_secrets);

  // These three run one at a time. A process that exits or times out before it listens is removed,
  // and the result has its output. Other failures throw.
  //
  // Stops every process, then starts one with `version`. While the gate is open, equals Load().
  Coroutine<HookResult> Reload(std::string dataset, std::string version, Duration timeout);
  // Starts a process with `version` beside the one that has the node's versions.
  Coroutine<HookResult> Load(std::string dataset, std::string version, Duration timeout);
  // Stops the process that has `version`, unless it is the only one.
  Coroutine<HookResult> Unload(std::string dataset, std::string version);

  // True while a joining node lacks one of its datasets. The service may need them all, so only the
  // last dataset's Reload() starts it.
  [[nodiscard]] bool AwaitsOtherDataset() const;

  // The port of the process that has all of `versions`.
  [[nodiscard]] std::optional<int> FindPort(const Versions& versions) const;
  // The port of the process that is not the standby.
  [[nodiscard]] std::optional<int> FindPrimaryPort() const;

  [[nodiscard]] MemoryQuery MakeMemoryQuery(const std::string& dataset,
                                            const std::string& version) const;

  // Call it after the data directory has been deleted and created again.
  void RestoreFiles() { saved_table_.reset(); }

 private:
  Coroutine<> RunPeriodicPasses();
  void RunPass();
  void AddMissingPrimary();
  void StopSupersededProcess();
  void CompleteTable();
  void PublishTable();
  void ReconcileInstance(size_t index);

  // No other operation runs until the result is destroyed.
  Coroutine<Subscription> LockOperations();
  void AddProcess(size_t index, Versions versions);
  Coroutine<> StopProcesses(std::vector<size_t> indexes);
  Coroutine<HookResult> AwaitStartup(size_t index, Duration timeout);
  Coroutine<std::string> WaitUntilListening(size_t index, Duration timeout);

  // Returns "" if the dataset has no `current`.
  [[nodiscard]] std::string ReadCurrentVersion(const std::string& dataset) const;
  // Returns `version` of `dataset`, and the current version of each other dataset that is in use.
  [[nodiscard]] Versions GetTargetVersions(const std::string& dataset,
                                           const std::string& version) const;
  [[nodiscard]] const Versions& node_versions() const {
    return sidecar_.routing_config().outbound_versions;
  }

  Loop& loop_;
  const AgentConfig& config_;
  Sidecar& sidecar_;
  const SecretSource get_secrets_;
  const fs::path directory_;
  FleetQueries fleet_;
  ProcessTable table_;
  std::optional<ProcessTable> saved_table_;
  PortAllocator ports_;
  std::array<SupervisorHandle, kInstanceCount> supervisors_;
  std::weak_ptr<const void> operation_lock_;
  Coroutine<> periodic_passes_;
};

}  // namespace lockstep
