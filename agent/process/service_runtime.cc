#include "agent/process/service_runtime.h"

#include <algorithm>

#include "agent/store/version_directory.h"
#include "common/base/identity.h"
#include "common/base/text.h"
#include "common/runtime/log.h"

namespace lockstep {
namespace {

constexpr Duration kRuntimePassInterval{250};
constexpr Duration kMinRuntimePollInterval{5};
constexpr Duration kMaxRuntimePollInterval{100};

// Well beyond SIGKILL, which a process in uninterruptible sleep outlasts.
constexpr Duration kProcessStopTimeout = std::chrono::minutes(1);

// 2% of the time that has been waited, so that a slow start costs few polls.
Duration GetRuntimePollInterval(Instant start_time, Instant now) {
  return std::clamp(std::chrono::floor<Duration>(now - start_time) / 50, kMinRuntimePollInterval,
                    kMaxRuntimePollInterval);
}

}  // namespace

ServiceRuntime::ServiceRuntime(Loop& loop, const AgentConfig& config, Sidecar& sidecar,
                               SecretSource get_secrets)
    : loop_(loop),
      config_(config),
      sidecar_(sidecar),
      get_secrets_(std::move(get_secrets)),
      directory_(GetProcessDirectory(config.data_dir)),
      table_(RecoverProcessTable(directory_)),
      saved_table_(ReadProcessTable(directory_)),
      supervisors_{SupervisorHandle(directory_, 0), SupervisorHandle(directory_, 1)} {
  if (table_.command != config.exec && FindPrimaryPort())
    log::Info("--exec has changed; it applies when the service next starts");
  table_.command = config.exec;
  CompleteTable();
  sidecar_.SetInstances(ToServiceInstances(table_));
  for (size_t index = 0; index < kInstanceCount; ++index) {
    const ProcessEntry& entry = table_.entries[index];
    if (entry.is_active() && supervisors_[index].IsRunning())
      log::Info("took over the service's process for {}", FormatVersionHeader(entry.versions));
  }
  periodic_passes_.Start(RunPeriodicPasses());
}

Coroutine<HookResult> ServiceRuntime::Reload(std::string dataset, std::string version,
                                             Duration timeout) {
  // In a dataset's first rollout, the node continues to serve its other datasets.
  if (sidecar_.routing_config().gate.open)
    co_return co_await Load(std::move(dataset), std::move(version), timeout);
  const Subscription lock = co_await LockOperations();
  co_await StopProcesses({0, 1});
  if (AwaitsOtherDataset()) co_return {};
  AddProcess(0, GetTargetVersions(dataset, version));
  co_return co_await AwaitStartup(0, timeout);
}

Coroutine<HookResult> ServiceRuntime::Load(std::string dataset, std::string version,
                                           Duration timeout) {
  const Subscription lock = co_await LockOperations();
  const Versions versions = GetTargetVersions(dataset, version);
  const size_t index =
      FindInstance(table_, versions).value_or(ChooseInstance(table_, node_versions()));
  if (FindInstance(table_, versions) != index || supervisors_[index].ReadExitCode()) {
    co_await StopProcesses({index});
    AddProcess(index, versions);
  }
  co_return co_await AwaitStartup(index, timeout);
}

Coroutine<HookResult> ServiceRuntime::Unload(std::string dataset, std::string version) {
  const Subscription lock = co_await LockOperations();
  // Includes a process that is already stopping, to wait for it.
  for (size_t index = 0; index < kInstanceCount; ++index) {
    const Versions& versions = table_.entries[index].versions;
    if (versions.contains(dataset) && versions.at(dataset) == version &&
        table_.entries[1 - index].is_active())
      co_await StopProcesses({index});
  }
  co_return {};
}

bool ServiceRuntime::AwaitsOtherDataset() const {
  return std::ranges::any_of(config_.datasets, [&](const auto& dataset) {
    return fleet_.has_stable_version(dataset.first) && ReadCurrentVersion(dataset.first).empty();
  });
}

std::optional<int> ServiceRuntime::FindPort(const Versions& versions) const {
  return FindInstance(table_, versions).transform([&](size_t index) {
    return table_.entries[index].port;
  });
}

std::optional<int> ServiceRuntime::FindPrimaryPort() const {
  for (const ProcessEntry& entry : table_.entries) {
    if (entry.is_active() && !entry.is_standby) return entry.port;
  }
  return std::nullopt;
}

MemoryQuery ServiceRuntime::MakeMemoryQuery(const std::string& dataset,
                                            const std::string& version) const {
  const auto list_paths = [&](const Versions& versions) {
    std::vector<fs::path> paths;
    for (const auto& [name, label] : versions)
      paths.push_back(VersionDirectory(config_.data_dir / name).GetVersionPath(label));
    return paths;
  };
  MemoryQuery query{.target_paths = list_paths(GetTargetVersions(dataset, version))};
  if (const std::optional<size_t> index = FindInstance(table_, node_versions())) {
    query.serving_paths = list_paths(table_.entries[*index].versions);
    query.serving_pid_file = supervisors_[*index].files().service_pid;
  }
  return query;
}

Coroutine<> ServiceRuntime::RunPeriodicPasses() {
  std::string last_error;
  for (;;) {
    co_await Sleep(loop_, kRuntimePassInterval);
    try {
      if (operation_lock_.expired()) {
        AddMissingPrimary();
        StopSupersededProcess();
      }
      RunPass();
    } catch (const std::exception& error) {
      if (std::exchange(last_error, error.what()) != error.what())
        log::Warn("--exec: {}", last_error);
    }
  }
}

void ServiceRuntime::RunPass() {
  // Processes must stop even if the table cannot be written.
  for (size_t index = 0; index < kInstanceCount; ++index) {
    ProcessEntry& entry = table_.entries[index];
    if (entry.has_process() && !entry.is_active() && supervisors_[index].PollStop())
      entry = {.call_ports = entry.call_ports};
  }
  CompleteTable();
  PublishTable();
  for (size_t index = 0; index < kInstanceCount; ++index) ReconcileInstance(index);
}

// The node has versions but no process after --adopt, and when --exec is new to its agent.
void ServiceRuntime::AddMissingPrimary() {
  if (!fleet_.has_joined() || node_versions().empty() || FindInstance(table_, node_versions()))
    return;
  const size_t index = ChooseInstance(table_, sidecar_.routing_config().standby_outbound_versions);
  if (table_.entries[index].has_process()) {
    table_.entries[index].launch_id.clear();
  } else {
    AddProcess(index, node_versions());
  }
}

// Stops a process that lacks one of the datasets that the gate admits, once it has no request.
void ServiceRuntime::StopSupersededProcess() {
  const GateState& gate = sidecar_.routing_config().gate;
  const std::optional<size_t> primary = FindInstance(table_, gate.versions);
  if (!gate.open || !primary) return;
  ProcessEntry& other = table_.entries[1 - *primary];
  if (other.is_active() && other.versions.size() < gate.versions.size() &&
      sidecar_.HasConverged(sidecar_.sequence()))
    other.launch_id.clear();
}

// Sets the fields that follow from the entries' versions and the routing config.
void ServiceRuntime::CompleteTable() {
  const auto& callees = sidecar_.routing_config().callees;
  // A running process may still use the call port of a former callee.
  const bool keeps_call_ports = std::ranges::any_of(table_.entries, &ProcessEntry::has_process);
  std::vector<int*> ports;
  for (ProcessEntry& entry : table_.entries) {
    std::erase_if(entry.call_ports, [&](const auto& call) {
      return !keeps_call_ports && !callees.contains(call.first);
    });
    for (const auto& [callee, info] : callees) entry.call_ports.try_emplace(callee);
    for (auto& [callee, port] : entry.call_ports) ports.push_back(&port);
    if (entry.has_process()) ports.push_back(&entry.port);
  }
  ports_.AssignPorts(ports);
  const std::optional<size_t> primary = FindInstance(table_, node_versions());
  for (size_t index = 0; index < kInstanceCount; ++index) {
    ProcessEntry& entry = table_.entries[index];
    if (!entry.has_process()) continue;
    entry.is_standby = primary && index != *primary;
    entry.environment = BuildEnvironment(entry, config_.data_dir, config_.service, config_.node);
  }
}

void ServiceRuntime::PublishTable() {
  sidecar_.SetInstances(ToServiceInstances(table_));
  if (table_ == saved_table_) return;
  WriteProcessTable(directory_, table_);
  saved_table_ = table_;
  for (const SupervisorHandle& supervisor : supervisors_) supervisor.NotifyTableChange();
}

// Starts the supervisor of a new process, or one that has gone.
void ServiceRuntime::ReconcileInstance(size_t index) {
  const ProcessEntry& entry = table_.entries[index];
  SupervisorHandle& supervisor = supervisors_[index];
  if (!entry.is_active() || supervisor.IsRunning() || !sidecar_.AreInstancesApplied() ||
      !supervisor.PollStop())
    return;
  supervisor.Start(entry.launch_id);
  log::Info("starting the service for {} on port {}; its output is in {}",
            FormatVersionHeader(entry.versions), entry.port, supervisor.files().output.string());
}

Coroutine<Subscription> ServiceRuntime::LockOperations() {
  while (!operation_lock_.expired()) co_await Sleep(loop_, kMaxRuntimePollInterval);
  const Subscription lock = std::make_shared<char>();
  operation_lock_ = lock;
  co_return lock;
}

void ServiceRuntime::AddProcess(size_t index, Versions versions) {
  CheckVariableSuffixes(GetKeys(sidecar_.routing_config().callees));
  supervisors_[index].ResetResults();
  table_.entries[index].versions = std::move(versions);
  table_.entries[index].launch_id = GenerateRandomId();
}

// An entry keeps its versions until its group has gone, so that its call ports add no others.
Coroutine<> ServiceRuntime::StopProcesses(std::vector<size_t> indexes) {
  for (const size_t index : indexes) table_.entries[index].launch_id.clear();
  const auto has_process = [&](size_t index) { return table_.entries[index].has_process(); };
  const Instant start_time = loop_.Now();
  for (RunPass(); std::ranges::any_of(indexes, has_process); RunPass()) {
    if (loop_.Now() - start_time > kProcessStopTimeout)
      ThrowFailure("the service did not stop within {}", FormatDuration(kProcessStopTimeout));
    co_await Sleep(loop_, GetRuntimePollInterval(start_time, loop_.Now()));
  }
}

Coroutine<HookResult> ServiceRuntime::AwaitStartup(size_t index, Duration timeout) {
  HookResult result;
  try {
    result.error_message = co_await WaitUntilListening(index, timeout);
  } catch (const std::exception& error) {
    result.error_message = fmt::format("could not start the service: {}", error.what());
  }
  if (result.error_message.empty()) co_return result;
  result.output = ReadOutputTail(supervisors_[index].files().output, get_secrets_());
  try {
    co_await StopProcesses({index});
  } catch (const std::exception& error) {
    log::Warn("--exec: {}", error.what());
  }
  co_return result;
}

// Returns the error message, or "" on success.
Coroutine<std::string> ServiceRuntime::WaitUntilListening(size_t index, Duration timeout) {
  const Instant start_time = loop_.Now();
  for (;;) {
    RunPass();
    const int port = table_.entries[index].port;
    const std::optional<bool> is_listening =
        co_await RunOnWorker(loop_, std::bind_front(IsPortListening, port));
    if (const std::optional<int> exit_code = supervisors_[index].ReadExitCode()) {
      co_return fmt::format("failed: the service exited with {} before it listened on $PORT",
                            *exit_code);
    }
    if (is_listening.value_or(false)) co_return "";
    if (loop_.Now() - start_time >= timeout) {
      co_return fmt::format("timed out after {}: the service did not listen on $PORT ({})",
                            FormatDuration(timeout), FormatAddress(MakeLoopbackAddress(port)));
    }
    co_await Sleep(loop_, GetRuntimePollInterval(start_time, loop_.Now()));
  }
}

std::string ServiceRuntime::ReadCurrentVersion(const std::string& dataset) const {
  std::error_code ignored;
  return fs::read_symlink(config_.data_dir / dataset / "current", ignored).filename();
}

Versions ServiceRuntime::GetTargetVersions(const std::string& dataset,
                                           const std::string& version) const {
  Versions versions{{dataset, version}};
  for (const auto& [name, settings] : config_.datasets) {
    // After a failed first rollout, `current` points to data that the service cannot load.
    if (!fleet_.has_stable_version(name) && !node_versions().contains(name)) continue;
    if (std::string current = ReadCurrentVersion(name); !current.empty())
      versions.emplace(name, std::move(current));
  }
  return versions;
}

}  // namespace lockstep
