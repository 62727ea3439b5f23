#include "agent/run.h"

#include <algorithm>
#include <cmath>

#include "agent/agent.h"
#include "agent/disk_store.h"
#include "agent/haproxy/sidecar.h"
#include "agent/network/datagram_transport.h"
#include "agent/network/internal_port.h"
#include "agent/peers/peer_server.h"
#include "agent/process/built_in_hook_runner.h"
#include "agent/process/service_runtime.h"
#include "agent/store/data_directory.h"
#include "common/base/error.h"
#include "common/base/identity.h"
#include "common/http/metrics.h"
#include "common/http/server.h"
#include "common/runtime/log.h"
#include "common/runtime/program.h"
#include "common/runtime/system_hook_runner.h"
#include "common/storage/session_observers.h"
#include "common/storage/zookeeper_options.h"

namespace lockstep {
namespace {

constexpr Duration kMaintenanceInterval = std::chrono::seconds(2);

// `config` must outlive the result.
SecretSource MakeSecretSource(const AgentConfig& config) {
  return [&config] {
    std::vector<std::string> secrets = config.access.GetSecrets();
    secrets.append_range(GetPasswords(config.zookeeper));
    return secrets;
  };
}

// With --exec, `runtime` is set when the data plane is created.
Platform MakeSystemPlatform(Loop& loop, const AgentConfig& config, const ProxySettings& proxy,
                            const DataDirectory& data_directory, DatagramTransport& transport,
                            std::unique_ptr<ServiceRuntime>& runtime, PeerServer* peer_server) {
  const fs::path& root = config.data_dir;
  const auto make_data_plane = [&](const Task& wake) -> std::unique_ptr<DataPlane> {
    if (config.exec.empty()) StopServiceProcesses(root);
    if (proxy.is_enabled()) {
      auto sidecar = std::make_unique<Sidecar>(loop, root, proxy, wake);
      if (!config.exec.empty())
        runtime =
            std::make_unique<ServiceRuntime>(loop, config, *sidecar, MakeSecretSource(config));
      return sidecar;
    }
    // An HAProxy left by an earlier agent would keep its gate open indefinitely.
    StopSidecar(root);
    return std::make_unique<RoutesFile>(loop, root, wake);
  };
  const auto make_store = [&, peer_server](const std::string& dataset) {
    auto store = std::make_unique<DiskStore>(loop, root / dataset, config.access);
    if (const DatasetConfig& settings = config.datasets.at(dataset);
        !settings.adopt_version.empty()) {
      WithErrorContext("--adopt",
                       [&] { store->Adopt(settings.adopt_version, settings.adopt_directory); });
    }
    if (peer_server) store->EnablePeers(peer_server->AddCatalog());
    return store;
  };
  const auto make_runner = [&](const std::string& dataset) {
    return std::make_unique<BuiltInHookRunner>(
        loop,
        std::make_unique<SystemHookRunner>(loop, root / dataset / "hooks",
                                           MakeSecretSource(config)),
        runtime.get());
  };
  return {data_directory.identity(),
          GetHostName() + ":" + root.string(),
          GenerateRandomId(),
          &transport,
          make_data_plane,
          make_store,
          make_runner};
}

void AddRequestMetrics(const RequestCounts& counts, const Metrics::Labels& labels,
                       Metrics& metrics) {
  metrics.AddCounter("lockstep_agent_requests_total", "Requests that the gate admitted.", labels,
                     counts.request_count());
  metrics.AddCounter("lockstep_agent_request_errors_total", "Admitted requests that failed.",
                     labels, counts.error_count);
  prometheus::ClientMetric::Histogram& histogram = metrics.AddHistogram(
      "lockstep_agent_request_duration_seconds", "The latency of the admitted requests.", labels);
  for (size_t index = 0; index < kLatencyBucketCount; ++index) {
    const double bound =
        std::chrono::duration<double>(kLatencyBounds[std::min(index, kLatencyBounds.size() - 1)])
            .count();
    histogram.sample_count += counts.latency_buckets[index];
    // Gates keep no sum, so it is estimated from the geometric middle of each bucket.
    histogram.sample_sum +=
        static_cast<double>(counts.latency_buckets[index]) * bound * std::exp2(-0.25);
    if (index % 2 == 0) histogram.bucket.push_back({histogram.sample_count, bound});
  }
}

// Every node exports each series, so there are few.
void AddDatasetMetrics(const Swapper& swapper, const RequestMonitor& requests, Metrics& metrics) {
  const NodeName& name = swapper.name();
  const LocalState& local = swapper.local();
  const std::optional<Assignment>& assignment = swapper.assignment();
  const Metrics::Labels labels{
      {"dataset", name.dataset}, {"service", name.service}, {"node", name.node}};
  Metrics::Labels versioned = labels;
  versioned.push_back({"version", local.version});

  metrics.AddGauge("lockstep_agent_data_info", "The version that the node last loaded.", versioned,
                   1);
  metrics.AddGauge("lockstep_agent_serving", "Whether the node serves the dataset.", labels,
                   local.gate_phase == GatePhase::kServing && !swapper.progress().unavailable);
  metrics.AddGauge("lockstep_agent_outdated", "Whether the node has yet to load its target.",
                   labels,
                   assignment && !assignment->target.empty() && !local.Holds(assignment->target));
  metrics.AddGauge("lockstep_agent_failed", "Whether the node's last fetch or swap failed.", labels,
                   swapper.progress().failure || (assignment && assignment->record.failure));
  const FetchProgress fetch = swapper.fetch_status().value_or(FetchProgress());
  metrics.AddGauge("lockstep_agent_fetch_remaining_bytes", "What is left of the fetch under way.",
                   labels, fetch.remaining_bytes());
  const FetchedBytes fetched = swapper.store().GetFetchedBytes();
  for (const auto& [from, bytes] :
       {std::pair("origin", fetched.from_origin), std::pair("peers", fetched.from_peers)}) {
    Metrics::Labels with_from = labels;
    with_from.push_back({"from", from});
    metrics.AddCounter("lockstep_agent_fetched_bytes_total", "Data that the node has fetched.",
                       with_from, bytes);
  }
  for (const auto& [version, counts] : requests.GetTraffic(name.dataset)) {
    versioned.back().value = version;
    AddRequestMetrics(counts, versioned, metrics);
  }
}

HttpResponse RenderAgentMetrics(Agent& agent, const PeerServer* peer_server,
                                bool zookeeper_connected) {
  agent.request_monitor().Collect();
  Metrics metrics("lockstep-agent", zookeeper_connected);
  metrics.AddGauge("lockstep_agent_ready", "Whether /ready passes.", {}, agent.is_ready());
  if (peer_server) {
    metrics.AddCounter("lockstep_agent_uploaded_bytes_total",
                       "Data that the agent has sent to peers.", {},
                       peer_server->GetUploadedBytes());
  }
  for (const Swapper* swapper : agent.swappers())
    AddDatasetMetrics(*swapper, agent.request_monitor(), metrics);
  return metrics.ToResponse();
}

HttpResponse HandleAgentRequest(const HttpRequest& request, Agent& agent,
                                const PeerServer* peer_server, bool zookeeper_connected) {
  if (request.path == "/ready") {
    return agent.is_ready() ? HttpResponse{200, "ready\n"} : HttpResponse{503, "not ready\n"};
  }
  if (request.path == "/healthz") return MakeHealthResponse(zookeeper_connected);
  if (auto rejection = ValidateRequest(request)) return *rejection;
  if (request.path == "/metrics")
    return RenderAgentMetrics(agent, peer_server, zookeeper_connected);
  return {404, "only /ready, /healthz and /metrics are here\n"};
}

Subscription ServeEndpoints(AsioLoop& loop, const Address& address, Agent& agent,
                            const PeerServer* peer_server, const zk::Client& client) {
  return WithErrorContext("--http", [&] {
    return ServeHttp(
        loop, address,
        [&agent, peer_server, &client](const HttpRequest& request, const RespondCallback& respond) {
          respond(HandleAgentRequest(request, agent, peer_server, client.connected()));
        });
  });
}

bool ShouldDeregister(const AgentConfig& config) {
  return config.leave_on_exit && !IsRestartRequested();
}

void LeaveFleet(AsioLoop& loop, Agent& agent, Duration timeout) {
  log::Info("leaving; signal again to stop at once");
  agent.Leave();
  const auto is_interrupted_again = [&] { return loop.interrupt_count() > 1; };
  loop.RunUntil([&] { return agent.is_closed() || is_interrupted_again(); });
  loop.RunUntil([&] { return agent.is_deregistered() || is_interrupted_again(); }, timeout);
  if (!agent.is_deregistered() && !is_interrupted_again())
    log::Warn("the node is still on record; `lockstep node remove` forgets it");
}

// An agent that fails to start stops its HAProxy, but only if that has never been in use.
bool HasNeverServed(const fs::path& data_dir) {
  if (!fs::exists(data_dir / kRoutingConfigFileName)) return false;
  const RoutingConfig routing_config =
      DecodeRoutingConfig(ReadFile(data_dir / kRoutingConfigFileName, kMaxRoutingConfigBytes));
  return !routing_config.gate.open && routing_config.routes.empty();
}

void RestoreDeletedFiles(DataDirectory& directory, Agent& agent, ServiceRuntime* runtime) {
  try {
    if (directory.RestoreIfDeleted()) {
      log::Warn("the data directory was deleted; restoring it");
      if (runtime) runtime->RestoreFiles();
    }
  } catch (const Error& error) {
    if (directory.is_locked_by_other()) throw;
    return log::Warn("{}", error.what());
  }
  agent.DetectDeletion();
}

// Returns the longest drain_timeout of its datasets.
Duration RunLoop(const AgentConfig& config, DataDirectory& data_directory) {
  // Declared first, so that it outlives the loop's workers.
  const auto peer_server = WithErrorContext("--peer-address", [&] {
    return config.peer_address.empty()
               ? nullptr
               : std::make_unique<PeerServer>(ParseAddress(config.peer_address),
                                              config.upload_throttle);
  });
  AsioLoop loop;
  zk::Session session(loop, config.zookeeper);
  LoginCheck login_check(loop, session, LoginCheck::Until::kAuthenticated);
  const ConnectionLog connection_log(loop, session);
  std::optional<Address> ack_address;
  if (!config.address.empty() && config.ack_port)
    ack_address = {ParseAddress(config.address).host, *config.ack_port};
  const auto transport = MakeUdpTransport(loop, ack_address);
  ProxySettings proxy = config.proxy;
  std::optional<Address> http_address = config.http;
  std::optional<InternalPort> internal_port;
  if (config.http && proxy.is_enabled()) {
    internal_port = WithErrorContext("--http", [&] { return ReserveInternalPort(*config.http); });
    proxy.endpoints = internal_port->settings;
    http_address = proxy.endpoints->agent;
  }
  std::unique_ptr<ServiceRuntime> runtime;  // Outlives the hooks of `agent`.
  Agent agent(loop, session, config,
              MakeSystemPlatform(loop, config, proxy, data_directory, *transport, runtime,
                                 peer_server.get()));
  if (runtime) {
    runtime->SetFleetQueries({std::bind_front(&Agent::HasJoined, &agent),
                              std::bind_front(&Agent::HasStableVersion, &agent)});
  }
  const Subscription http =
      http_address ? ServeEndpoints(loop, *http_address, agent, peer_server.get(), session)
                   : nullptr;

  loop.CatchInterrupts();
  loop.RunUntil([&] { return agent.has_started() || loop.interrupted(); });
  if (agent.has_started()) NotifyReady();
  while (!loop.RunUntil([&] { return loop.interrupted(); }, kMaintenanceInterval)) {
    RestoreDeletedFiles(data_directory, agent, runtime.get());
    agent.request_monitor().Collect();
  }
  if (ShouldDeregister(config)) {
    LeaveFleet(loop, agent, config.zookeeper.timeout);
  } else {
    log::Info("stopping; the service keeps its data and routes");
  }
  return agent.GetDrainTimeout();
}

}  // namespace

void RunAgent(const AgentConfig& config) {
  // Declared outside RunLoop(), so that the lock outlives any worker that is still stopping.
  DataDirectory data_directory(config.data_dir, config.gateway ? "" : config.service);
  Duration drain_timeout{};
  try {
    drain_timeout = RunLoop(config, data_directory);
  } catch (const Error& error) {
    if (error.code() == ExitCode::kInvalidInput && HasNeverServed(config.data_dir))
      StopSidecar(config.data_dir);
    throw;
  }
  if (!ShouldDeregister(config)) return;
  StopSidecar(config.data_dir, drain_timeout);
  StopServiceProcesses(config.data_dir);
}

}  // namespace lockstep
