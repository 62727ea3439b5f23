// Extends Cluster with HTTP traffic. The test process runs a FakeService for each agent.
#pragma once

#include <atomic>
#include <future>
#include <list>
#include <ostream>
#include <thread>

#include "sdk/routing/agent_link.h"
#include "tests/integration/programs/cluster.h"

namespace httplib {
class Server;
}

namespace lockstep::test {

// How a service takes part in routing.
enum class DataPlaneKind {
  kSdk,
  kSidecar,
  kFile,  // Reads routes.json with no lock, and drains in its hook.
};

struct TestResponse {
  int status = 0;  // Zero if there was no response.
  std::string version_header;
  std::string body;
  bool operator==(const TestResponse&) const = default;
};
std::ostream& operator<<(std::ostream& out, const TestResponse& reply);

// Sends a POST request on a new connection.
TestResponse SendPost(const std::string& address, const std::string& path,
                      const std::string& version_header = "", const std::string& body = "");

// An HTTP server on its own threads, with these paths:
//   /data        answers "<node> has <content>"
//   /slow        the same, once blocks_slow_requests is false; /slow/PATH then continues as PATH
//   /status/500  answers with that status
//   /to/b/PATH   calls b, and answers "<node> has <content>, <b's answer>" with b's status
class FakeService {
 public:
  FakeService(std::string name, DataPlaneKind kind, fs::path data_dir, const StringList& callees);
  ~FakeService();

  void Stop();

  // Returns the body of the last response to a /to request, even if no client received it.
  std::string GetLastCallResponseBody();

  [[nodiscard]] StringList GetAgentFlags() const;

  const DataPlaneKind data_plane_kind;
  std::string host = "127.0.0.1";
  ReservedPort gate_port;
  const ReservedPort backend_port;                 // Where it listens behind a sidecar.
  std::map<std::string, ReservedPort> call_ports;  // By callee.
  std::optional<AgentLink> agent_link;

  std::atomic<int> request_count = 0;  // Including those that it refused itself.
  std::atomic<int> blocked_count = 0;
  std::atomic<bool> blocks_slow_requests = true;

 private:
  TestResponse AdmitRequest(const std::string& path, const std::string& version_header);
  TestResponse AdmitByRoutesFile(const std::string& path, const std::string& version_header);
  TestResponse HandleRequest(const std::string& path, const std::string& version_header);
  TestResponse CallService(const std::string& callee, const std::string& path,
                           const std::string& version_header);
  void RunHook(const std::string& hook);
  [[nodiscard]] RoutingConfig ReadRoutesFile() const;

  const std::string name_;
  const fs::path data_dir_;
  std::atomic<int> in_flight_count_ = 0;
  std::atomic<bool> drained_ = false;
  std::mutex mutex_;
  std::string last_call_response_body_;
  std::string loaded_content_;  // Set by the reload hook of DataPlaneKind::kFile.
  std::unique_ptr<httplib::Server> server_;
  std::thread thread_;
};

// Cluster's journal, BlockHook() and MakeHookFail() apply to hooks that the service does not set.
class MeshTest : public Cluster {
 protected:
  // Also kills every HAProxy, since they outlive their agents.
  void TearDown() override;

  // Creates the node's service on first use, with the current data_plane_kind.
  FakeService& service(const std::string& id);

  // Starts an agent for service(id), with the flags of its data plane.
  ChildProcess& StartMeshAgent(const std::string& id, const StringList& extra_flags = {});

  // Starts a gateway proxy with a port for each of `services`. Its id is kGatewayId.
  void StartGateway(const StringList& services);
  TestResponse SendToGateway(const std::string& service, const std::string& path,
                             const std::string& version_header = "", const std::string& body = "");

  [[nodiscard]] const ReservedPort& gateway_port(const std::string& service) const {
    return gateway_ports_.at(service);
  }

  void ApplySpec(const std::string& services, const std::string& spec_fields = "");

  // Starts those of the nodes that have no agent yet, and waits for all to join.
  void StartNodes(const std::string& services, const StringList& ids,
                  const std::string& spec_fields = "");

  // Also rolls out T1, and waits until every node serves it.
  void Deploy(const std::string& services, const StringList& ids,
              const std::string& spec_fields = "");
  void DeployPair(const std::string& spec_fields = "");

  // Starts a rollout of T2, in which only a1 and b1 can swap before FinishRollout().
  ChildProcess& StartRolloutOnFirstNodes();
  void FinishRollout(const ChildProcess& rollout);

  TestResponse SendToNode(const std::string& id, const std::string& path,
                          const std::string& version_header = "");
  [[nodiscard]] testing::AssertionResult WaitUntilServing(const std::string& id,
                                                          const std::string& version_header);
  [[nodiscard]] bool WaitUntilClosed(const std::string& id);

  // Sends a request to `id`, with retries, until one is blocked in the service of `blocking_node`.
  std::shared_future<TestResponse> SendBlockedRequest(const std::string& id,
                                                      const std::string& path,
                                                      const std::string& blocking_node);

  // Whether `caller` has acknowledged the withdrawal of `callee`, a node of b, by UDP or ZooKeeper.
  bool HasAcknowledged(const std::string& caller, const std::string& callee);

  // Returns the number of requests that have reached the node's gate, including refused ones.
  int CountGateRequests(const std::string& id);

  // Zero if the node's HAProxy does not run.
  [[nodiscard]] int GetHaproxyPid(const std::string& id) const;
  void KillHaproxy(const std::string& id) const;

  static constexpr const char* kGatewayId = "gateway/front";

  DataPlaneKind data_plane_kind = DataPlaneKind::kSidecar;
  StringList callees{"b"};  // Of the service a.

 private:
  [[nodiscard]] fs::path GetHaproxyDirectory(const std::string& id) const;

  std::map<std::string, FakeService> services_;
  std::map<std::string, ReservedPort> gateway_ports_;
  std::list<std::shared_future<TestResponse>> blocked_requests_;
};

inline const StringList kPairNodes{"a/a1", "a/a2", "b/b1", "b/b2"};
inline const TestResponse kClosedResponse{.status = kRefusalStatus};

}  // namespace lockstep::test
