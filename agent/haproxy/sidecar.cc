#include "agent/haproxy/sidecar.h"

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <cerrno>
#include <system_error>

#include "agent/haproxy/abandoned_requests.h"
#include "agent/haproxy/gate_instances.h"
#include "agent/haproxy/haproxy_config.h"
#include "agent/haproxy/layout.h"
#include "agent/store/data_directory.h"
#include "common/artifact/sha256.h"
#include "common/base/error.h"
#include "common/base/text.h"
#include "common/runtime/log.h"
#include "common/runtime/resolve.h"

namespace lockstep {
namespace {

namespace asio = boost::asio;

constexpr Duration kSidecarPollInterval{100};
constexpr Duration kSyncRetryInterval{500};
constexpr Duration kWriteRetryInterval = std::chrono::seconds(1);
constexpr Duration kIdleSyncInterval = std::chrono::seconds(2);
constexpr Duration kCountReadInterval = std::chrono::seconds(1);
constexpr Duration kProbeInterval = std::chrono::seconds(2);
constexpr Duration kFastProbeInterval{250};

// The interval between searches for abandoned requests on draining servers. Closing a request is an
// abort, which costs more than waiting for a short request to end.
constexpr Duration kAbandonmentCheckInterval = std::chrono::seconds(1);

// If HAProxy is still running, each failure is a response timeout of 5 seconds.
constexpr int kFailuresBeforeKill = 3;

fs::path GetProxyDirectory(const fs::path& data_dir) {
  return data_dir / kPrivateDirectory / "haproxy";
}

// Whether `message` reports EMFILE, or ENFILE, whose text begins with EMFILE's.
bool IsDescriptorError(const std::string& message) {
  return message.contains(std::generic_category().message(EMFILE));
}

// Returns nullopt if this process cannot make the attempt, as when it has no descriptor left.
std::optional<bool> IsConnectionRefused(const Address& address) try {
  boost::system::error_code result;
  const auto ip = asio::ip::make_address(ResolveHost(address.host).value_or(""), result);
  if (result) return false;
  asio::io_context context;
  asio::ip::tcp::socket socket(context, asio::ip::tcp::endpoint(ip, 0).protocol());
  socket.async_connect(asio::ip::tcp::endpoint(ip, address.port),
                       [&](auto error) { result = error; });
  context.run_for(kFastProbeInterval);
  return result == asio::error::connection_refused;
} catch (const boost::system::system_error& error) {
  log::Warn("cannot probe the service at {}: {}", FormatAddress(address), error.code().message());
  return std::nullopt;
}

NodesByAddress GetNodesByAddress(const ProxySettings& settings, const RoutingConfig& config,
                                 const HostAddresses& hosts) {
  if (!settings.is_gateway) return {{layout::kLocalServer, settings.node_name}};
  NodesByAddress nodes;
  for (const auto& [service, routes] : config.routes) {
    for (const Route& route : routes) {
      const Address address = ParseAddress(route.address);
      if (const auto ip = hosts.find(address.host); ip != hosts.end())
        nodes[fmt::format("{}:{}", ip->second, address.port)] = service + "/" + route.node;
    }
  }
  return nodes;
}

}  // namespace

// Synchronizes HAProxy with one config. Runs on a worker thread.
struct Sidecar::SyncJob {
  ProxyStatus Run() {
    const bool is_hung = status.failure_count >= kFailuresBeforeKill;
    try {
      if (is_hung) haproxy->Kill();
      Synchronize();
      status.error_message.clear();
      status.failure_count = 0;
    } catch (const std::exception& error) {
      const auto* typed_error = dynamic_cast<const Error*>(&error);
      status.is_error_fatal =
          !status.applied_sequence && typed_error && typed_error->code() == ExitCode::kInvalidInput;
      status.error_message = error.what();
      // HAProxy is not hung, and could not be started again, if the agent has no descriptor left.
      const bool may_be_hung = !is_starting && !IsDescriptorError(status.error_message);
      status.failure_count = may_be_hung && !is_hung ? status.failure_count + 1 : 0;
      if (routing_config.gate.open) status.is_gate_drained = false;
    }
    return std::move(status);
  }

  void Synchronize() {
    const bool has_same_call_ports =
        std::ranges::equal(settings.instances, status.applied_instances, {},
                           &ServiceInstance::calls, &ServiceInstance::calls);
    if (!status.applied_sequence || !haproxy->is_alive() || !has_same_call_ports) AttachOrStart();
    if (should_abort) status.aborted_request_count += haproxy->KillPredecessors();
    haproxy->DrainPredecessors(drain_timeout);
    if (haproxy->TakePredecessorAbort()) RecordAbort();
    std::vector<std::string> variable_names{layout::kUnversionedRequestCountVariable,
                                            layout::kAbortCountVariable, layout::kAbortTimeVariable,
                                            layout::kCallWithHeaderVariable,
                                            layout::kCallWithoutHeaderVariable};
    for (const ProxyPlan::Stage& stage : PlanProxy(settings, routing_config, hosts, {}).stages) {
      for (const auto& [name, value] : stage.variables) variable_names.push_back(name);
    }
    for (size_t call_index = 0;
         settings.has_version_pools() && call_index < settings.GetCalls().size(); ++call_index) {
      for (int pool_index = 1; pool_index <= layout::kVersionPoolCount; ++pool_index)
        variable_names.push_back(layout::GetPoolBackendVariable(call_index, pool_index));
    }
    // Success is determined by the resulting state, not by the commands' responses.
    std::string responses;
    for (int attempt = 0; attempt < 4; ++attempt) {
      const ProxyState state = haproxy->ReadState(variable_names);
      const ProxyPlan plan = PlanProxy(settings, routing_config, hosts, state.variables, is_ready);
      const std::vector<std::string> commands = ComputeProxyCommands(plan, state);
      if (commands.empty()) return FinishSync(state, FindDrainingServers(plan, state));
      responses = haproxy->RunCommands(commands);
    }
    ThrowFailure("HAProxy did not apply its commands: {}", Quote(responses));
  }

  void FinishSync(const ProxyState& state, const std::set<ServerId>& draining) {
    status.abort_record =
        UpdateAbortRecord(status.abort_record, state, std::chrono::steady_clock::now());
    UpdateGateServers(state, status.gate_servers);
    if (should_abort) AbortRequests(state, draining);
    if (should_check_abandonment) CloseAbandonedRequests(state, draining);
    haproxy->RunCommands(
        GetAbortRecordCommands(status.abort_record, state, haproxy->has_replaced_processes()));
    status.unversioned_request_count = state.GetInteger(layout::kUnversionedRequestCountVariable);
    if (!settings.gate || routing_config.gate.observed.empty())
      status.unversioned_request_count.reset();
    status.has_call_without_header |= state.GetInteger(layout::kCallWithoutHeaderVariable) != 0;
    status.is_header_forwarded = IsVersionHeaderForwarded(state) && !status.has_call_without_header;
    status.has_replaced_processes = haproxy->has_replaced_processes();
    status.is_gate_drained =
        !routing_config.gate.open &&
        std::ranges::none_of(draining, layout::IsGateBackend, &ServerId::backend);
    std::erase_if(status.aborted_servers, [&](const auto& id) { return !draining.contains(id); });
    std::erase_if(status.draining_servers,
                  [&](const auto& server) { return !draining.contains(server.first); });
    // One job may cover several configs, and any of them may have closed a server.
    const uint64_t earliest = std::min(status.applied_sequence.value_or(0) + 1, sequence);
    for (const ServerId& server : draining) status.draining_servers.emplace(server, earliest);
    status.applied_sequence = sequence;
    status.applied_instances = settings.instances;
  }

  void RecordAbort() { status.abort_record.time = std::chrono::steady_clock::now(); }

  void CloseRequests(const ServerId& server) {
    haproxy->RunCommands(
        {fmt::format("shutdown sessions server {}/{}", server.backend, server.name)});
    // HAProxy counts the abort only once the client has read what is buffered.
    if (layout::IsGateBackend(server.backend)) RecordAbort();
  }

  void AbortRequests(const ProxyState& state, const std::set<ServerId>& servers) {
    for (const ServerId& server : servers) {
      CloseRequests(server);
      // Behind a gate, a call is part of the request that made it.
      const bool is_counted = !settings.gate || layout::IsGateBackend(server.backend);
      if (is_counted && status.aborted_servers.insert(server).second)
        status.aborted_request_count += state.servers.at(server).request_count;
    }
  }

  // Closes whole servers, and only disabled ones, which get no new request meanwhile. The id of a
  // single session is a pointer, which HAProxy may reuse before `shutdown session` arrives.
  void CloseAbandonedRequests(const ProxyState& state, std::set<ServerId> servers) {
    std::set<int> ports;
    if (settings.gate) ports.insert(settings.gate->port);
    for (size_t instance = 0; instance < settings.instance_count(); ++instance) {
      for (const auto& [service, address] : settings.GetCalls(instance)) ports.insert(address.port);
    }
    std::erase_if(servers, [&](const ServerId& id) { return state.servers.at(id).enabled; });
    // Twice, because a read of the socket table can skip a row while the table changes.
    for (int pass = 0; pass < 2 && !servers.empty(); ++pass) {
      const std::string sessions = haproxy->RunCommands({"show sess"});
      const auto abandoned = FindAbandonedServers(sessions, ReadSocketTable(), ports);
      std::erase_if(servers, [&](const ServerId& id) { return !abandoned.contains(id); });
    }
    for (const ServerId& server : servers) {
      log::Info("closing the requests to {}: their clients have disconnected", server.address());
      CloseRequests(server);
    }
  }

  void AttachOrStart() {
    Sha256 hash;  // Depends only on `settings`, not on the run-time state.
    hash.Update(FormatHaproxyConfig(settings, {}, ""));
    const std::string config_hash = EncodeHex(hash.Finish());
    const bool running = haproxy->Attach();
    if (!running && haproxy->HasPidFile() && !status.is_gate_drained) RecordAbort();
    status.abort_record.count.reset();
    if (running && haproxy->GetConfigHash() == config_hash) {
      status.gate_servers = {.pid = haproxy->pid(), .is_inherited = true};
      return log::Info("took over the running HAProxy");
    }
    if (running) log::Info("replacing HAProxy, because its configuration has changed");
    // HAProxy could resolve a dual-stack name to IPv6, but callers use IPv4.
    ProxySettings resolved = settings;
    const auto resolve = [](std::string& host) { host = ResolveHost(host).value_or(host); };
    if (resolved.gate) resolve(resolved.gate->host);
    if (resolved.endpoints) resolve(resolved.endpoints->address.host);
    is_starting = true;
    const ProxyPlan plan = PlanProxy(settings, routing_config, hosts, {}, is_ready);
    haproxy->Start(settings.program, FormatHaproxyConfig(resolved, plan, config_hash), config_hash);
    is_starting = false;
    status.abort_record.count = 0;
    status.gate_servers = {.pid = haproxy->pid()};
    log::Info("started HAProxy");
  }

  std::shared_ptr<Haproxy> haproxy;
  ProxySettings settings;
  RoutingConfig routing_config;
  HostAddresses hosts;
  uint64_t sequence = 0;
  bool should_abort = false;
  bool should_check_abandonment = false;
  bool is_ready = false;
  std::optional<Duration> drain_timeout;
  ProxyStatus status;
  bool is_starting = false;  // If the job has failed, the running HAProxy is not the cause.
};

Sidecar::Sidecar(Loop& loop, const fs::path& data_dir, ProxySettings settings,
                 const Task& on_progress)
    : loop_(loop),
      settings_(std::move(settings)),
      on_progress_(on_progress),
      file_(loop, data_dir, on_progress, /*receives_reports=*/!settings_.gate),
      hosts_(loop, [this] { RequestSync(); }),
      haproxy_(std::make_shared<Haproxy>(GetProxyDirectory(data_dir))) {
  if (!settings_.access_log.empty())
    access_log_.emplace(settings_.access_log, GetProxyDirectory(data_dir) / "access-log.cursor",
                        haproxy_);
}

void Sidecar::SetInstances(ServiceInstances instances) {
  if (instances == settings_.instances) return;
  settings_.instances = std::move(instances);
  if (!has_config_) return;
  UpdateServiceProbe();
  UpdateHostNames();
  RequestSync();
}

void Sidecar::Apply(const RoutingConfig& config) {
  const uint64_t previous_sequence = file_.sequence();
  routing_config_ = config;
  WriteRoutesFile();
  UpdateServiceProbe();
  if (std::exchange(has_config_, true) && previous_sequence == file_.sequence()) return;
  UpdateHostNames();
  drain_poll_count_ = 0;
  RequestSync();
}

void Sidecar::UpdateHostNames() {
  std::set<std::string> host_names;
  if (settings_.endpoints) host_names.insert(settings_.endpoints->agent.host);
  if (settings_.backend) host_names.insert(settings_.backend->host);
  for (const ServiceInstance& instance : settings_.instances) {
    if (instance.backend) host_names.insert(instance.backend->host);
  }
  for (const auto& [service, routes] : routing_config_.routes) {
    for (const Route& route : routes) host_names.insert(ParseAddress(route.address).host);
  }
  hosts_.SetHostNames(std::move(host_names));
}

void Sidecar::WriteRoutesFile() {
  const bool had_failed = !file_.DescribeFailure().empty();
  write_retry_ = nullptr;
  try {
    file_.Apply(routing_config_);
  } catch (const std::exception& error) {
    if (!had_failed) log::Warn("{}; applying the routes to HAProxy only", error.what());
    write_retry_ =
        loop_.RunAfter(kWriteRetryInterval, [this] { Apply(RoutingConfig(routing_config_)); });
  }
  // A service that implements its own gate could start later and read the stale file.
  const bool is_gate_enforced =
      settings_.gate || settings_.is_gateway || file_.routing_config().gate == routing_config_.gate;
  const bool is_bypassed = write_retry_ && is_gate_enforced && !file_.HasReaders();
  if (std::exchange(is_file_bypassed_, is_bypassed) != is_bypassed) on_progress_();
}

void Sidecar::UpdateServiceProbe() {
  const bool was_down = IsServiceDown();
  const ServiceInstance process = FindPrimaryProcess(settings_, routing_config_);
  const bool has_process_changed = std::exchange(probed_process_, process) != process;
  if (has_process_changed || (!routing_config_.gate.open && !was_down)) service_probe_ = {};
  if (!service_probe_.is_running()) service_probe_.Start(ProbeService());
  if (IsServiceDown() != was_down) on_progress_();
}

// Detects a service that has crashed behind its gate, so that it stops counting as capacity. Probes
// while the gate is open, and also while the service is down, until it accepts a connection. With
// --exec, a missing process counts as a refusal.
Coroutine<> Sidecar::ProbeService() {
  refused_connection_count_ = 0;
  const std::optional<Address> backend = probed_process_.backend;
  while (settings_.gate && (routing_config_.gate.open || IsServiceDown())) {
    co_await Sleep(loop_, refused_connection_count_ == 0 ? kProbeInterval : kFastProbeInterval);
    std::optional<bool> is_refused = true;
    if (backend)
      is_refused = co_await RunOnWorker(loop_, std::bind_front(IsConnectionRefused, *backend));
    const bool was_down = IsServiceDown();
    if (is_refused)
      refused_connection_count_ = *is_refused ? std::min(refused_connection_count_ + 1, 2) : 0;
    if (IsServiceDown() == was_down) continue;
    if (backend) {
      log::Warn("the service at {} {}", FormatAddress(*backend),
                was_down ? "accepts connections again" : "refuses connections");
    } else {
      log::Warn("no process of the service has the node's version");
    }
    on_progress_();
  }
}

bool Sidecar::HasConverged(uint64_t sequence) {
  // Sequence 0 precedes every config, and tests only whether HAProxy has started.
  if ((status_.has_replaced_processes || !AreInstancesApplied()) && sequence > 0) return false;
  return (is_file_bypassed_ || file_.HasConverged(sequence)) &&
         status_.applied_sequence >= sequence &&
         std::ranges::none_of(status_.draining_servers,
                              [&](const auto& server) { return server.second <= sequence; });
}

std::string Sidecar::DescribeFailure() const {
  if (IsDescriptorError(status_.error_message)) return "as its agent has no file descriptor left";
  if (!status_.error_message.empty()) return "as its HAProxy is not working";
  if (write_retry_ && !is_file_bypassed_) return file_.DescribeFailure();
  return IsServiceDown() ? "as its service refuses connections" : "";
}

std::optional<Instant> Sidecar::GetLastAbortTime() const {
  // With --exec, a call port adds only the versions of its own process.
  if (!settings_.gate || settings_.has_process_per_instance() || settings_.calls.empty() ||
      status_.is_header_forwarded)
    return std::nullopt;
  return status_.abort_record.time;
}

void Sidecar::SetReady(bool is_ready) {
  if (std::exchange(is_ready_, is_ready) != is_ready && settings_.endpoints && has_config_)
    RequestSync();
}

void Sidecar::AbortRequests() {
  is_abort_due_ = true;
  RequestSync();
}

void Sidecar::RequestSync() {
  is_sync_due_ = true;
  if (!is_syncing_) sync_loop_.Start(RunSyncLoop());
}

// Ends while a host name's first lookup is pending. `hosts_` then requests the next sync.
Coroutine<> Sidecar::RunSyncLoop() {
  while (hosts_.is_ready()) {
    const bool is_draining = !status_.draining_servers.empty();
    const bool should_check_abandonment = is_draining && loop_.Now() >= next_disconnect_check_time_;
    if (!is_draining || should_check_abandonment)
      next_disconnect_check_time_ = loop_.Now() + kAbandonmentCheckInterval;
    if (access_log_ && is_sync_due_)
      access_log_->SetNodes(GetNodesByAddress(settings_, routing_config_, hosts_.hosts()));
    SyncJob job{.haproxy = haproxy_,
                .settings = settings_,
                .routing_config = routing_config_,
                .hosts = hosts_.hosts(),
                .sequence = file_.sequence(),
                .should_abort = std::exchange(is_abort_due_, false),
                .should_check_abandonment = should_check_abandonment,
                .is_ready = is_ready_,
                .drain_timeout = drain_timeout_,
                .status = status_};
    is_sync_due_ = false;
    is_syncing_ = true;
    SetStatus(co_await RunOnWorker(loop_, std::bind_front(&SyncJob::Run, std::move(job))));
    is_syncing_ = false;
    if (!is_sync_due_) co_await WaitUntilSyncIsDue();
  }
}

void Sidecar::SetStatus(ProxyStatus status) {
  if (status.is_error_fatal) ThrowInvalidInput("{}", status.error_message);
  const std::optional<Instant> previous_abort_time = GetLastAbortTime();
  const ProxyStatus previous = std::exchange(status_, std::move(status));
  const std::string& error = status_.error_message;
  if (!error.empty() && error != previous.error_message) log::Warn("{}", error);
  if (settings_.gate && previous.gate_servers.pid != status_.gate_servers.pid)
    RefreshRequestCounts([] {});
  if (access_log_ && previous.applied_sequence &&
      previous.gate_servers.pid != status_.gate_servers.pid)
    access_log_->Reconnect();
  if (access_log_ && status_.applied_sequence) access_log_->Start();
  const bool may_have_changed =
      !error.empty() || !previous.error_message.empty() || !previous.draining_servers.empty() ||
      previous.unversioned_request_count || previous.applied_sequence != status_.applied_sequence ||
      previous.has_replaced_processes != status_.has_replaced_processes ||
      previous.applied_instances != status_.applied_instances ||
      previous_abort_time != GetLastAbortTime();
  if (may_have_changed) on_progress_();
}

Coroutine<> Sidecar::WaitUntilSyncIsDue() {
  const bool has_failed = !status_.error_message.empty();
  const bool is_draining = !status_.draining_servers.empty();
  const Instant deadline = loop_.Now() + (has_failed ? kSyncRetryInterval : kIdleSyncInterval);
  // The end of a request has no notification, so poll. Most end within 2 ms.
  Duration delay = kSidecarPollInterval;
  if (is_draining) delay = std::min(delay, Duration(1 + drain_poll_count_++ / 4));
  do {
    co_await Sleep(loop_, std::exchange(delay, kSidecarPollInterval));
    if (has_failed) continue;
    if (!haproxy_->is_alive()) co_return log::Warn("HAProxy has died");
    if (is_draining || status_.has_replaced_processes) co_return;
  } while (loop_.Now() < deadline);
}

bool Sidecar::RefreshRequestCounts(const Task& done) {
  if (!settings_.gate) return file_.RefreshRequestCounts(done);
  count_callbacks_.push_back(done);
  if (!is_reading_counts_) count_loop_.Start(RunCountLoop());
  return true;
}

Coroutine<> Sidecar::RunCountLoop() {
  const auto read_counters = [haproxy = haproxy_, instance_count = settings_.instance_count()] {
    try {
      return haproxy->RunCommands(GetGateCountCommands(instance_count));
    } catch (const std::exception&) {
      return std::string();  // The sync loop reports the failure, and restarts HAProxy.
    }
  };
  for (;;) {
    const std::vector<Task> callbacks = std::exchange(count_callbacks_, {});
    is_reading_counts_ = true;
    const std::string output = co_await RunOnWorker(loop_, read_counters);
    count_tracker_.Update(output, status_.gate_servers);
    for (const Task& done : callbacks) done();
    is_reading_counts_ = false;
    if (count_callbacks_.empty()) co_await Sleep(loop_, kCountReadInterval);
  }
}

void StopSidecar(const fs::path& data_dir, Duration timeout) {
  Haproxy haproxy(GetProxyDirectory(data_dir));
  if (!haproxy.Attach() && !haproxy.has_replaced_processes()) return;
  log::Info("stopping HAProxy");
  haproxy.Stop(timeout);
}

}  // namespace lockstep
