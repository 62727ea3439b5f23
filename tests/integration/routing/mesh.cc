#include "tests/integration/routing/mesh.h"

#include <fmt/core.h>
#include <httplib.h>

#include <algorithm>
#include <csignal>

#include "agent/haproxy/haproxy.h"
#include "common/base/text.h"

namespace lockstep::test {
namespace {

void AppendAll(StringList& list, const StringList& items) {
  list.insert(list.end(), items.begin(), items.end());
}

// Checks `version_header` against `gate`, independently of the SDK's code. Returns the header with
// the gate's other datasets added, or nullopt if the request is refused.
std::optional<std::string> CheckVersionHeader(const GateState& gate, std::string version_header) {
  const bool is_wildcard = version_header == "*";
  if (is_wildcard) version_header.clear();
  Versions header_versions;
  for (std::string entry : version_header.empty() ? StringList() : Split(version_header, ',')) {
    std::erase(entry, ' ');
    const StringList key_and_value = Split(entry, '=');
    if (key_and_value.size() != 2 ||
        header_versions.emplace(key_and_value[0], key_and_value[1]).first->second !=
            key_and_value[1])
      return {};
  }
  for (const std::string& dataset : gate.required) {
    if (!header_versions.contains(dataset) && !is_wildcard) return {};
  }
  for (const auto& [dataset, version] : gate.versions) {
    if (!header_versions.contains(dataset)) {
      version_header +=
          fmt::format("{}{}={}", version_header.empty() ? "" : ", ", dataset, version);
    } else if (header_versions.at(dataset) != version) {
      return {};
    }
  }
  return version_header;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const TestResponse& reply) {
  return out << reply.status << " [" << reply.version_header << "] " << reply.body;
}

TestResponse SendPost(const std::string& address, const std::string& path,
                      const std::string& version_header, const std::string& body) {
  httplib::Client client("http://" + address);
  client.set_read_timeout(kWaitTimeout);
  httplib::Headers headers;
  if (!version_header.empty()) headers.emplace(kVersionHeader, version_header);
  const httplib::Result result = client.Post(path, headers, body, "text/plain");
  if (!result) return {};
  return {result->status, result->get_header_value(kVersionHeader), result->body};
}

FakeService::FakeService(std::string name, DataPlaneKind kind, fs::path data_dir,
                         const StringList& callees)
    : data_plane_kind(kind),
      name_(std::move(name)),
      data_dir_(std::move(data_dir)),
      server_(std::make_unique<httplib::Server>()) {
  for (const std::string& callee : callees) call_ports[callee];
  if (data_plane_kind == DataPlaneKind::kSdk) agent_link.emplace(data_dir_);
  server_->set_socket_options([](int socket) {
    const int enabled = 1;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &enabled, sizeof(enabled));
  });
  // An idle connection would keep one of the server's few threads.
  server_->set_keep_alive_max_count(1);
  server_->Post("/hook/(.*)", [this](const httplib::Request& request, httplib::Response&) {
    RunHook(request.matches[1]);
  });
  server_->Post(".*", [this](const httplib::Request& request, httplib::Response& response) {
    ++request_count;
    const TestResponse reply = AdmitRequest(request.path, request.get_header_value(kVersionHeader));
    response.status = reply.status;
    response.body = reply.body;
    if (!reply.version_header.empty()) response.set_header(kVersionHeader, reply.version_header);
  });
  const int port = (data_plane_kind == DataPlaneKind::kSidecar ? backend_port : gate_port).number();
  if (!server_->bind_to_port("127.0.0.1", port)) throw std::runtime_error("cannot listen");
  thread_ = std::thread([this] { server_->listen_after_bind(); });
  // stop() has no effect until the server is running.
  EXPECT_TRUE(WaitUntil([&] { return server_->is_running(); }));
}

FakeService::~FakeService() { Stop(); }

void FakeService::Stop() {
  if (!thread_.joinable()) return;
  blocks_slow_requests = false;
  server_->stop();
  thread_.join();
}

StringList FakeService::GetAgentFlags() const {
  StringList flags{"--address", fmt::format("{}:{}", host, gate_port.number())};
  if (data_plane_kind == DataPlaneKind::kSidecar) {
    AppendAll(flags, {"--backend", backend_port.address()});
    for (const auto& [callee, port] : call_ports) {
      AppendAll(flags, {"--call", fmt::format("{}={}", callee, port.number())});
    }
  } else if (data_plane_kind == DataPlaneKind::kFile) {
    for (const std::string hook : {"drain", "reload", "undrain"}) {
      AppendAll(flags, {"--" + hook, fmt::format("http://{}/hook/{}", gate_port.address(), hook)});
    }
  }
  return flags;
}

TestResponse FakeService::AdmitRequest(const std::string& path, const std::string& version_header) {
  // Behind a sidecar it neither reads nor forwards the header.
  if (data_plane_kind == DataPlaneKind::kSidecar) return HandleRequest(path, "");
  if (data_plane_kind == DataPlaneKind::kFile) {
    // Counted before the gate is read, so the drain hook misses no request that found it open.
    ++in_flight_count_;
    TestResponse reply = AdmitByRoutesFile(path, version_header);
    --in_flight_count_;
    return reply;
  }
  const Ticket ticket = agent_link->gate().Enter(version_header);
  const std::string ticket_header(ticket.stamp());
  return ticket ? HandleRequest(path, ticket_header) : TestResponse{kRefusalStatus, ticket_header};
}

TestResponse FakeService::AdmitByRoutesFile(const std::string& path,
                                            const std::string& version_header) {
  const GateState state = ReadRoutesFile().gate;
  if (!state.open || drained_) return kClosedResponse;
  const std::optional<std::string> completed_header = CheckVersionHeader(state, version_header);
  return completed_header ? HandleRequest(path, *completed_header)
                          : TestResponse{kRefusalStatus, FormatVersionHeader(state.versions)};
}

TestResponse FakeService::HandleRequest(const std::string& path,
                                        const std::string& version_header) {
  const StringList parts = Split(path, '/');
  TestResponse reply{200, version_header};
  if (parts.at(1) == "status") {
    reply.status = std::stoi(parts.at(2));
  } else if (parts.at(1) == "slow") {
    ++blocked_count;
    EXPECT_TRUE(WaitUntil([&] { return !blocks_slow_requests; }));
    if (parts.size() > 2) return HandleRequest(path.substr(path.find('/', 1)), version_header);
  } else if (parts.at(1) == "to") {
    const TestResponse callee_response =
        CallService(parts.at(2), path.substr(path.find('/', 4)), version_header);
    reply.status = callee_response.status;
    reply.body = ", " + callee_response.body;
  }
  // Reads the content last, so that a swap during the request is visible in the response.
  const std::lock_guard lock(mutex_);
  const std::string content = data_plane_kind == DataPlaneKind::kFile
                                  ? loaded_content_
                                  : ReadFileOrEmpty(data_dir_ / "index/current/content");
  reply.body = fmt::format("{} has {}{}", name_, content, reply.body);
  if (parts.at(1) == "to") last_call_response_body_ = reply.body;
  return reply;
}

std::string FakeService::GetLastCallResponseBody() {
  const std::lock_guard lock(mutex_);
  return last_call_response_body_;
}

TestResponse FakeService::CallService(const std::string& callee, const std::string& path,
                                      const std::string& version_header) {
  if (data_plane_kind == DataPlaneKind::kSidecar)
    return SendPost(call_ports.at(callee).address(), path);
  if (data_plane_kind == DataPlaneKind::kSdk) {
    Call call = agent_link->router().Start(callee, version_header);
    while (const Route* route = call.Next()) {
      TestResponse reply = SendPost(route->address, path, version_header);
      if (reply.status != kRefusalStatus) return reply;
      call.Refused(reply.version_header);
    }
    return {503};
  }
  std::vector<Route> routes = ReadRoutesFile().routes[callee];
  std::ranges::stable_partition(routes, [&](const Route& route) {
    return route.state == RouteState::kServing &&
           FormatVersionHeader(route.versions) == version_header;
  });
  for (const Route& route : routes) {
    TestResponse reply = SendPost(route.address, path, version_header);
    if (reply.status != kRefusalStatus) return reply;
  }
  return {503};
}

void FakeService::RunHook(const std::string& hook) {
  if (hook == "reload") {
    const std::lock_guard lock(mutex_);
    loaded_content_ = ReadFileOrEmpty(data_dir_ / "index/current/content");
    return;
  }
  drained_ = hook == "drain";
  EXPECT_TRUE(WaitUntil([&] { return !drained_ || in_flight_count_ == 0; }));
}

RoutingConfig FakeService::ReadRoutesFile() const {
  const std::string text = ReadFileOrEmpty(data_dir_ / kRoutingConfigFileName);
  return text.empty() ? RoutingConfig() : DecodeRoutingConfig(text);
}

void MeshTest::TearDown() {
  Cluster::TearDown();
  for (auto& [id, fake_service] : services_) fake_service.blocks_slow_requests = false;
  // Agents first, or they would start their proxies again.
  for (const auto& [id, agent_process] : agents()) {
    if (agent_process->is_running()) agent_process->SendSignal(SIGKILL);
    EXPECT_TRUE(WaitUntil([&] { return !agent_process->is_running(); })) << id;
  }
  std::error_code error;
  for (const auto& node : fs::directory_iterator(directory / "nodes", error)) {
    KillHaproxy("/" + node.path().filename().string());
  }
}

FakeService& MeshTest::service(const std::string& id) {
  const StringList service_callees = id.starts_with("a/") ? callees : StringList();
  return services_
      .try_emplace(id, Split(id, '/').at(1), data_plane_kind, GetDataDir(id), service_callees)
      .first->second;
}

ChildProcess& MeshTest::StartMeshAgent(const std::string& id, const StringList& extra_flags) {
  const StringList parts = Split(id, '/');
  const StringList shard = Split(parts.at(0), '@');
  StringList flags{"--dataset", "index",     "--service",  shard.at(0),
                   "--node",    parts.at(1), "--data-dir", GetDataDir(id)};
  if (shard.size() > 1) AppendAll(flags, {"--shard", shard[1]});
  AppendAll(flags, service(id).GetAgentFlags());
  AppendAll(flags, extra_flags);
  return StartAgentWithFlags(id, AddDefaultAgentFlags(AddHookFlags(flags)));
}

void MeshTest::StartGateway(const StringList& services) {
  StringList flags{"--gateway",  "--dataset",           "index", "--node", "front",
                   "--data-dir", GetDataDir(kGatewayId)};
  for (const std::string& name : services) {
    AppendAll(flags, {"--call", fmt::format("{}={}", name, gateway_ports_[name].number())});
  }
  StartAgentWithFlags(kGatewayId, flags);
  ASSERT_TRUE(agent(kGatewayId).WaitForOutput("joined"));
  for (const std::string& name : services) {
    ASSERT_TRUE(WaitUntil([&] { return SendToGateway(name, "/data").status == 200; }));
  }
}

TestResponse MeshTest::SendToGateway(const std::string& service, const std::string& path,
                                     const std::string& version_header, const std::string& body) {
  return SendPost(gateway_ports_.at(service).address(), path, version_header, body);
}

void MeshTest::ApplySpec(const std::string& services, const std::string& spec_fields) {
  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(services, spec_fields)}).WaitForExit(0));
}

void MeshTest::StartNodes(const std::string& services, const StringList& ids,
                          const std::string& spec_fields) {
  ASSERT_NO_FATAL_FAILURE(ApplySpec(services, spec_fields));
  if (!coordinator) coordinator = &StartCoordinator();
  for (const std::string& id : ids) {
    if (!agents().contains(id)) StartMeshAgent(id);
  }
  for (const std::string& id : ids) ASSERT_TRUE(agent(id).WaitForOutput("joined"));
}

void MeshTest::Deploy(const std::string& services, const StringList& ids,
                      const std::string& spec_fields) {
  ASSERT_NO_FATAL_FAILURE(StartNodes(services, ids, spec_fields));
  ASSERT_TRUE(StartRollout("T1").WaitForExit(0));
  // The last routes may reach a caller after the rollout has ended.
  for (const std::string& id : ids) {
    ASSERT_TRUE(WaitUntil([&] {
      return std::ranges::all_of(ReadRoutingConfig(id).routes, [](const auto& callee) {
        return std::ranges::all_of(
            callee.second, [](const Route& route) { return route.state == RouteState::kServing; });
      });
    }));
    ASSERT_TRUE(WaitUntilServing(id, "index=T1"));
  }
  fs::remove(directory / "journal");
}

void MeshTest::DeployPair(const std::string& spec_fields) {
  Deploy(kPairServices, kPairNodes, spec_fields);
}

ChildProcess& MeshTest::StartRolloutOnFirstNodes() {
  for (const auto& [id, agent_process] : agents()) {
    if (!id.ends_with('1')) BlockHook(id, "verify");
  }
  return StartRollout("T2");
}

void MeshTest::FinishRollout(const ChildProcess& rollout) {
  for (const auto& [id, agent_process] : agents()) ResetHook(id, "verify");
  ASSERT_TRUE(rollout.WaitForExit(0));
  for (const auto& [id, fake_service] : services_) EXPECT_TRUE(WaitUntilServing(id, "index=T2"));
}

TestResponse MeshTest::SendToNode(const std::string& id, const std::string& path,
                                  const std::string& version_header) {
  return SendPost(service(id).gate_port.address(), path, version_header);
}

testing::AssertionResult MeshTest::WaitUntilServing(const std::string& id,
                                                    const std::string& version_header) {
  TestResponse last_response;
  if (WaitUntil([&] {
        return (last_response = SendToNode(id, "/data", version_header)).status == 200;
      })) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << id << " answers " << version_header << " with " << last_response;
}

bool MeshTest::WaitUntilClosed(const std::string& id) {
  return WaitUntil([&] { return SendToNode(id, "/data", "*") == kClosedResponse; });
}

std::shared_future<TestResponse> MeshTest::SendBlockedRequest(const std::string& id,
                                                              const std::string& path,
                                                              const std::string& blocking_node) {
  for (auto& [node_id, fake_service] : services_)
    fake_service.blocks_slow_requests = node_id == blocking_node;
  const std::string gate_address = service(id).gate_port.address();
  const auto send = [&] {
    blocked_requests_.push_back(
        std::async(std::launch::async, SendPost, gate_address, path, "index=T1", "").share());
  };
  send();
  EXPECT_TRUE(WaitUntil([&] {
    if (blocked_requests_.back().wait_for(Duration(0)) == std::future_status::ready) send();
    return service(blocking_node).blocked_count > 0;
  }));
  return blocked_requests_.back();
}

bool MeshTest::HasAcknowledged(const std::string& caller, const std::string& callee) {
  const std::optional<Withdrawal> withdrawal = ReadNodeRecord(callee).withdrawal;
  if (!withdrawal) return false;
  auto caller_presence = Decode<Presence>(ReadZnodeData("/lockstep/presence/index/" + caller));
  const AckBatch ack_batch =
      Decode<Presence>(ReadZnodeData("/lockstep/presence/index/" + callee)).ack_batch;
  return caller_presence.acks["b"] >= withdrawal->round ||
         (ack_batch.round >= withdrawal->round && ack_batch.callers.contains(caller));
}

int MeshTest::CountGateRequests(const std::string& id) {
  if (service(id).data_plane_kind != DataPlaneKind::kSidecar) return service(id).request_count;
  const StringList lines =
      Split(Haproxy(GetHaproxyDirectory(id)).RunCommands({"show stat gate 1 -1"}), '\n');
  const auto header = std::ranges::find_if(lines, [](auto& line) { return line.starts_with('#'); });
  const StringList columns = Split(lines.at(header - lines.begin()), ',');
  const StringList cells = Split(lines.at(header - lines.begin() + 1), ',');
  return std::stoi(
      cells.at(std::ranges::find(columns, std::string_view("req_tot")) - columns.begin()));
}

fs::path MeshTest::GetHaproxyDirectory(const std::string& id) const {
  return GetDataDir(id) / ".lockstep/haproxy";
}

int MeshTest::GetHaproxyPid(const std::string& id) const {
  const int pid = ReadHaproxyPid(GetDataDir(id));
  // The file outlives the process, whose pid may have been reused.
  const std::string command = ReadFileOrEmpty(fmt::format("/proc/{}/cmdline", pid));
  return command.find(GetHaproxyDirectory(id).string()) == std::string::npos ? 0 : pid;
}

void MeshTest::KillHaproxy(const std::string& id) const {
  const int pid = GetHaproxyPid(id);
  if (pid == 0) return;
  ::kill(pid, SIGKILL);
  EXPECT_TRUE(WaitUntil([&] { return GetHaproxyPid(id) != pid; }));
}

}  // namespace lockstep::test
