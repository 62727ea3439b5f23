// HAProxy under a real agent: as a node's sidecar, and as a gateway.
#include "agent/haproxy/sidecar.h"

#include <csignal>

#include "tests/integration/routing/mesh.h"
#include "tests/integration/routing/sidecar_fixture.h"
#include "tests/support/relay.h"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

using SidecarProxy = MeshTest;
using GatewayProxy = MeshTest;

const std::string kBodyTooLargeToRetry(80'000, 'x');

// Sends the Content-Length of kBodyTooLargeToRetry, and returns the response's header. The body is
// not sent, because a proxy that closes the connection with unread bytes resets it, which can
// discard the response.
std::string SendLargeRequestHeader(const ReservedPort& port) {
  const Connection connection(port);
  connection.Write(fmt::format("POST /data HTTP/1.1\r\nHost: test\r\nContent-Length: {}\r\n\r\n",
                               kBodyTooLargeToRetry.size()));
  return connection.ReadUntil("\r\n\r\n");
}

TEST_F(SidecarProxy, OneProcessSurvivesRolloutsAndAnAgentCrash) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  std::map<std::string, int> pids;
  for (const std::string& id : kPairNodes) ASSERT_NE(pids[id] = GetHaproxyPid(id), 0);
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  for (const char* id : {"a/a1", "b/b1"}) {
    KillAgent(id);
    EXPECT_EQ(SendToNode(id, "/data", "index=T2").status, 200);
    ASSERT_TRUE(StartMeshAgent(id).WaitForOutput("took over the running HAProxy"));
    ASSERT_TRUE(agent(id).WaitForOutput("joined"));
  }
  ASSERT_TRUE(StartRollout("T3").WaitForExit(0));
  EXPECT_THAT(SendToNode("a/a1", "/to/b/data").body, EndsWith("b T3"));
  for (const std::string& id : kPairNodes) EXPECT_EQ(GetHaproxyPid(id), pids[id]) << id;
}

TEST_F(SidecarProxy, IsRestartedWithItsGateStateAfterAKill) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const auto kill_haproxy_and_send = [&](const std::string& id, const std::string& path) {
    KillHaproxy(id);
    TestResponse response;
    EXPECT_TRUE(WaitUntil([&] { return (response = SendToNode(id, path, "*")).status != 0; }));
    return response;
  };
  EXPECT_THAT(kill_haproxy_and_send("a/a1", "/to/b/data").body, EndsWith("b T1"));

  BlockHook("b/b1", "reload");
  const ChildProcess& rollout = StartRolloutOnFirstNodes();
  ASSERT_TRUE(WaitForHook("b/b1", "reload", "T2"));
  EXPECT_EQ(kill_haproxy_and_send("b/b1", "/data"), kClosedResponse);
  EXPECT_EQ(SendToNode("b/b1", "/data", "index=T1"), kClosedResponse);
  ResetHook("b/b1", "reload");
  FinishRollout(rollout);
}

TEST_F(SidecarProxy, ANodeRestartsOnNewPortsWithoutZooKeeper) {
  ASSERT_NO_FATAL_FAILURE(Deploy(kPairServices, {"a/a1", "b/b1"}));
  zookeeper.Kill();
  KillAgent("a/a1");
  FakeService& moved_service = service("a/a1");
  const ReservedPort old_gate_port = std::exchange(moved_service.gate_port, {});
  const ReservedPort old_call_port = std::exchange(moved_service.call_ports.at("b"), {});
  ASSERT_TRUE(StartMeshAgent("a/a1").WaitForOutput("started HAProxy"));
  EXPECT_EQ(SendToNode("a/a1", "/to/b/data"),
            (TestResponse{200, "index=T1", "a1 has a T1, b1 has b T1"}));
  EXPECT_EQ(SendPost(old_gate_port.address(), "/data").status, 0);
  EXPECT_EQ(SendPost(old_call_port.address(), "/data").status, 0);
}

TEST_F(SidecarProxy, AStartupFailureKeepsTheNodeFromRegistering) {
  ASSERT_NO_FATAL_FAILURE(StartNodes(kPairServices, {"b/b1"}));
  const std::string used_port = std::to_string(service("b/b1").gate_port.number());
  EXPECT_TRUE(StartMeshAgent("a/a1", {"--call", "c=" + used_port}).WaitForExit(2, used_port));
  EXPECT_TRUE(StartMeshAgent("a/a2", {"--haproxy", directory / "missing"})
                  .WaitForExit(2, "apt-get install haproxy"));
  EXPECT_THAT(ListChildren("/data/index/a"), IsEmpty());
  EXPECT_THAT(ListChildren("/lockstep/nodes/index/a"), IsEmpty());
  EXPECT_EQ(GetHaproxyPid("a/a1"), 0);
}

TEST_F(SidecarProxy, ALeavingNodeWaitsForItsCallersAndRemovesItsProxyAndZnodes) {
  StartMeshAgent("b/b1", {"--leave-on-exit"});
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("withdraw_timeout": "1h")"));
  const auto request = SendBlockedRequest("a/a1", "/to/b/slow", "b/b1");
  agent("b/b1").SendSignal(SIGTERM);
  ASSERT_TRUE(WaitUntil([&] { return HasAcknowledged("a/a2", "b/b1"); }));
  ASSERT_TRUE(WaitUntil([&] {
    const int request_count_before = CountGateRequests("b/b1");
    for (int i = 0; i < 4; ++i) EXPECT_EQ(SendToNode("a/a1", "/to/b/data").status, 200);
    return CountGateRequests("b/b1") == request_count_before;
  }));
  EXPECT_FALSE(HasAcknowledged("a/a1", "b/b1"));
  EXPECT_EQ(SendToNode("b/b1", "/data", "index=T1").status, 200);

  service("b/b1").blocks_slow_requests = false;
  EXPECT_EQ(request.get().body, "a1 has a T1, b1 has b T1");
  ASSERT_TRUE(agent("b/b1").WaitForExit(0));
  EXPECT_EQ(GetHaproxyPid("b/b1"), 0);
  for (const std::string root : {"/data", "/lockstep/nodes", "/lockstep/presence"}) {
    EXPECT_EQ(ListChildren(root + "/index/b"), StringList{"b2"}) << root;
  }
}

TEST_F(SidecarProxy, ANodeLeavesWithZooKeeperDown) {
  StartMeshAgent("b/b1", {"--leave-on-exit", "--session-timeout", "2s"});
  ASSERT_NO_FATAL_FAILURE(
      Deploy(kPairServices, {"a/a1", "b/b1"}, R"("withdraw_timeout": "100ms")"));
  zookeeper.Kill();
  agent("b/b1").SendSignal(SIGTERM);
  ASSERT_TRUE(agent("b/b1").WaitForExit(0, "still on record"));
  EXPECT_EQ(ReadJournal(), StringList{"b1 drain T1"});
  EXPECT_EQ(GetHaproxyPid("b/b1"), 0);
}

TEST_F(SidecarProxy, AServicesOwnErrorsPassThroughAndRunOnce) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  ASSERT_NO_FATAL_FAILURE(StartGateway({"a"}));
  const auto count_requests = [&] {
    return service("b/b1").request_count + service("b/b2").request_count;
  };
  for (const int status : {500, 503, 425, 409}) {
    const std::string path = "/to/b/status/" + std::to_string(status);
    const int request_count_before = count_requests();
    for (const TestResponse& response :
         {SendToGateway("a", path), SendToGateway("a", path, "index=T1"),
          SendToNode("a/a1", path)}) {
      EXPECT_EQ(response.status, status);
      EXPECT_THAT(response.body, EndsWith("has b T1"));
    }
    EXPECT_EQ(count_requests(), request_count_before + 3) << status;
  }
}

TEST_F(SidecarProxy, TheGateRefusesRequestsWhileItsServiceIsDown) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  service("b/b1").Stop();
  EXPECT_EQ(SendToNode("b/b1", "/data", "index=T1"), kClosedResponse);
  EXPECT_EQ(SendToNode("b/b1", "/data", "*"), kClosedResponse);
  for (int i = 0; i < 6; ++i)
    EXPECT_EQ(SendToNode("a/a1", "/to/b/data").body, "a1 has a T1, b2 has b T1");

  // b1 no longer counts as capacity, so a rollout cannot swap b2, the only node that serves.
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("b/b1").unavailable; }));
  EXPECT_TRUE(StartLockstep({"status"}).WaitForExit(0, "as its service refuses connections"));
  EXPECT_TRUE(StartRollout("T2").WaitForOutput("repair b/b1"));
  EXPECT_EQ(ReadCurrentContent("b/b1"), "b T2");
  EXPECT_EQ(ReadCurrentContent("b/b2"), "b T1");
}

TEST_F(SidecarProxy, AStreamIsCutAtDrainTimeoutUnlessTheSpecForbidsIt) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  ASSERT_NO_FATAL_FAILURE(ApplySpec(
      kPairServices, R"("drain_timeout": "2s", "on_failure": "pause", "cut_streams": false)"));
  const auto stream = SendBlockedRequest("a/a1", "/slow", "a/a1");
  ASSERT_TRUE(StartRolloutOnFirstNodes().WaitForExit(1, "requests were still in the service"));
  EXPECT_EQ(ReadCurrentContent("a/a1"), "a T1");

  ASSERT_NO_FATAL_FAILURE(ApplySpec(
      kPairServices, R"("drain_timeout": "2s", "on_failure": "pause", "abort_grace": "0s")"));
  FinishRollout(StartRollout("T2"));
  EXPECT_NE(stream.get().status, 200);
}

TEST_F(SidecarProxy, ASmallPostIsRetriedThoughItsBodyComesLate) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  KillAgent("b/b1");  // So that nothing takes it out of the routes.
  coordinator->SendSignal(SIGSTOP);
  service("b/b1").Stop();
  const std::string port = std::to_string(service("a/a1").call_ports.at("b").number());
  // The 100 Continue response proves that the headers were read before the body was sent.
  const Process client({"bash", "-c", R"(for try in 1 2 3 4; do exec 3<>"/dev/tcp/127.0.0.1/$0"
    printf 'POST /data HTTP/1.1\r\nHost: b\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n' >&3
    read -r interim <&3; read -r _ <&3; [[ $interim == *100* ]] || exit 1
    printf hi >&3; read -r status <&3; [[ $status == *200* ]] || exit 2; done)",
                        port},
                       directory / "client.log");
  EXPECT_EQ(client.Wait(), 0);
}

TEST_F(SidecarProxy, AHungProcessCountsAsDownAndIsReplaced) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const int hung_pid = GetHaproxyPid("b/b1");
  ASSERT_GT(hung_pid, 1);
  ::kill(hung_pid, SIGSTOP);
  EXPECT_TRUE(WaitUntil(
      [&] { return ReadNodeRecord("b/b1").activity == "as its HAProxy is not working"; }));
  ASSERT_TRUE(WaitUntil([&] { return !ReadNodeRecord("b/b1").unavailable; }));
  EXPECT_NE(GetHaproxyPid("b/b1"), hung_pid);
  EXPECT_EQ(SendToNode("b/b1", "/data", "index=T1").status, 200);
}

TEST_F(SidecarProxy, AnAgentWithADuplicateNameLeavesNoProxyRunning) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const ReservedPort port;
  ASSERT_TRUE(StartProgram("lockstep-agent",
                           {"--dataset", "index", "--service", "a", "--node", "a1", "--data-dir",
                            GetDataDir("a/duplicate"), "--call", "b=" + port.address()})
                  .WaitForExit(2, "another agent has this name"));
  EXPECT_EQ(SendPost(port.address(), "/data").status, 0);
}

TEST_F(SidecarProxy, ANodeClosesItsGateWhenNoCalleeServesItsVersion) {
  Relay relay(zookeeper.port());
  StartMeshAgent("a/a2", {"--zk", relay.address(), "--session-timeout", "2s"});
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("absent_grace": "100ms", "min_capacity": "0%")"));
  relay.ResetConnections();
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a2").lost; }));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));

  EXPECT_EQ(SendToNode("a/a2", "/data").body, "a2 has a T1");
  for (const char* version_header : {"", "index=T1"}) {
    EXPECT_TRUE(WaitUntil([&] {
      EXPECT_EQ(SendToNode("a/a2", "/to/b/data").status, kRefusalStatus);
      return SendToNode("a/a2", "/data", version_header) == kClosedResponse;
    }));
  }
  relay.Heal();
  EXPECT_TRUE(WaitUntilServing("a/a2", "index=T2"));
}

TEST_F(SidecarProxy, ANodeWithStaleRoutesFindsTheCalleeThatHasItsVersionNow) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("withdraw_timeout": "100ms", "min_capacity": "0%")"));
  ASSERT_TRUE(StartLockstep({"node", "drain", "b/b2"}).WaitForExit(0));
  ASSERT_TRUE(WaitUntil([&] {
    return ReadRoutingConfig("a/a1").routes.at("b").at(1).state == RouteState::kWithdrawn;
  }));
  // A new HAProxy has exactly those routes.
  KillHaproxy("a/a1");
  ASSERT_TRUE(WaitUntilServing("a/a1", "index=T1"));
  KillAgent("a/a1");

  // b1, the only callee in a1's pool, swaps to T2, and b2 reopens on T1.
  ASSERT_TRUE(StartLockstep({"node", "resume", "b/b2"}).WaitForExit(0));
  ASSERT_TRUE(WaitUntilServing("b/b2", "index=T1"));
  BlockHook("b/b2", "verify");
  StartRollout("T2");
  ASSERT_TRUE(WaitUntilServing("b/b1", "index=T2"));

  const std::string call_address = service("a/a1").call_ports.at("b").address();
  EXPECT_EQ(SendPost(call_address, "/data", "", "small").body, "b2 has b T1");
  // The large request has one attempt, which fails. That must not close the gate.
  EXPECT_THAT(SendLargeRequestHeader(service("a/a1").call_ports.at("b")),
              AllOf(StartsWith("HTTP/1.1 425"), HasSubstr("lockstep-version: index=T2\r\n")));
  EXPECT_EQ(SendToNode("a/a1", "/to/b/data").body, "a1 has a T1, b2 has b T1");
}

TEST_F(SidecarProxy, EachOfSeveralDatasetsIsChecked) {
  for (const std::string& id : kPairNodes) StartMeshAgent(id, {"--dataset", "model"});
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(kPairServices, "", "model")}).WaitForExit(0));
  for (const std::string& id : kPairNodes) ASSERT_TRUE(WaitUntilJoined(id, "model"));
  for (const std::string version : {"M1", "M2"}) {
    ASSERT_TRUE(
        StartLockstep({"rollout", "model", "--version", version, "--from", CreateSource(version)})
            .WaitForExit(0));
  }
  const std::string both_versions_header = "index=T1, model=M2";
  for (const char* version_header : {"", "index=T1"}) {
    const TestResponse response = SendToNode("a/a1", "/to/b/data", version_header);
    EXPECT_EQ(response.status, 200);
    EXPECT_EQ(response.version_header, both_versions_header);
  }
  EXPECT_EQ(SendToNode("b/b1", "/data", "model=M2,index=T1").status, 200);
  for (const char* version_header :
       {"index=T1", "model=M2", "index=T1, model=M1", "index=T0, model=M2"}) {
    EXPECT_EQ(SendToNode("b/b1", "/data", version_header),
              (TestResponse{kRefusalStatus, both_versions_header}))
        << version_header;
  }
}

TEST_F(SidecarProxy, AnAddressMayBeAHostName) {
  for (const std::string& id : kPairNodes) service(id).host = "localhost";
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  EXPECT_THAT(SendToNode("a/a1", "/to/b/data").body, EndsWith("b T2"));
}

// Routing configs that arrive while an earlier one is being sent to HAProxy are coalesced.
TEST_F(SidecarProxy, ADrainIsAwaitedEvenIfALaterConfigSupersedesIt) {
  FakeService& backend_service = service("b/b1");
  AsioLoop loop;
  Sidecar sidecar(loop, GetDataDir("b/b1"),
                  {.gate = ParseAddress(backend_service.gate_port.address()),
                   .backend = ParseAddress(backend_service.backend_port.address()),
                   .datasets = {"index"}},
                  [] {});
  RoutingConfig routing_config{.gate = {.open = true, .versions = {{"index", "T1"}}}};
  sidecar.Apply(routing_config);
  ASSERT_TRUE(
      loop.RunUntil([&] { return sidecar.HasConverged(sidecar.sequence()); }, kWaitTimeout));
  const auto request = SendBlockedRequest("b/b1", "/slow", "b/b1");

  routing_config.routes["c"] = {};
  sidecar.Apply(routing_config);
  routing_config.gate.open = false;
  sidecar.Apply(routing_config);
  const uint64_t closing_sequence = sidecar.sequence();
  // This last config enables the unversioned request count, which shows when it is in effect.
  routing_config.gate.required = {"index"};
  routing_config.gate.observed = {"index"};
  sidecar.Apply(routing_config);
  ASSERT_TRUE(
      loop.RunUntil([&] { return sidecar.unversioned_request_count().has_value(); }, kWaitTimeout));
  EXPECT_FALSE(sidecar.HasConverged(closing_sequence));
  backend_service.blocks_slow_requests = false;
  EXPECT_TRUE(loop.RunUntil([&] { return sidecar.HasConverged(closing_sequence); }, kWaitTimeout));
}

TEST_F(GatewayProxy, SplitsByCapacityAndLetsAClientPinTwoServices) {
  ASSERT_NO_FATAL_FAILURE(Deploy(kPairServices, {"a/a1", "a/a2", "a/a3", "a/a4", "b/b1", "b/b2"}));
  ASSERT_NO_FATAL_FAILURE(StartGateway({"a", "b"}));
  const ChildProcess& rollout = StartRolloutOnFirstNodes();
  for (const char* name : {"a", "b"}) {
    ASSERT_TRUE(
        WaitUntil([&] { return SendToGateway(name, "/data").version_header == "index=T2"; }));
  }

  // T2 has a quarter of the capacity and T1 half, though T2 has only one of a's four nodes.
  int new_version_count = 0;
  for (int i = 0; i < 180; ++i) {
    const TestResponse first_response = SendToGateway("a", "/data");
    const bool is_new_version = first_response.body == "a1 has a T2";
    ASSERT_EQ(first_response.version_header, is_new_version ? "index=T2" : "index=T1")
        << first_response;
    ASSERT_EQ(SendToGateway("b", "/data", first_response.version_header),
              (TestResponse{200, first_response.version_header,
                            is_new_version ? "b1 has b T2" : "b2 has b T1"}));
    new_version_count += is_new_version ? 1 : 0;
  }
  EXPECT_NEAR(new_version_count, 60, 8);

  const int request_count_before = CountGateRequests("a/a1");
  for (int i = 0; i < 6; ++i) {
    EXPECT_EQ(SendToGateway("a", "/to/b/data", "index=T2").body, "a1 has a T2, b1 has b T2");
    EXPECT_THAT(SendToGateway("a", "/to/b/data", "index=T1").body, EndsWith("a T1, b2 has b T1"));
  }
  EXPECT_EQ(CountGateRequests("a/a1"), request_count_before + 6);
  FinishRollout(rollout);
  EXPECT_TRUE(WaitUntil([&] {
    return SendToGateway("a", "/data", "index=T1") == TestResponse{kRefusalStatus, "index=T2"};
  }));
}

TEST_F(GatewayProxy, KeepsWorkingThroughARolloutWhileDisconnectedFromZooKeeper) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("withdraw_timeout": "100ms")"));
  Relay relay(zookeeper.port());
  zookeeper_address = relay.address();
  ASSERT_NO_FATAL_FAILURE(StartGateway({"a"}));
  zookeeper_address = zookeeper.address();
  relay.ResetConnections();

  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitUntil([&] {
    const TestResponse response = SendToGateway("a", "/to/b/data");
    EXPECT_THAT(response.body, testing::MatchesRegex("a. has a (T1, b. has b T1|T2, b. has b T2)"));
    return !rollout.is_running();
  }));
  FinishRollout(rollout);
  EXPECT_EQ(SendToGateway("a", "/to/b/data").version_header, "index=T2");
  EXPECT_EQ(SendToGateway("a", "/to/b/data", "index=T2").status, 200);
}

TEST_F(GatewayProxy, FindsTheOpenNodeWhenItsRoutesStoppedInMidRollout) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("withdraw_timeout": "1h")"));
  ASSERT_NO_FATAL_FAILURE(StartGateway({"a"}));
  BlockHook("a/a1", "reload");
  BlockHook("a/a2", "reload");
  const ChildProcess& rollout = StartRolloutOnFirstNodes();
  ASSERT_TRUE(WaitForHook("a/a1", "reload", "T2"));
  KillAgent(kGatewayId);
  ASSERT_NO_FATAL_FAILURE(ApplySpec(kPairServices, R"("withdraw_timeout": "100ms")"));

  // Neither a valid request nor one for an unknown version is sent to the withdrawn node.
  const int request_count_before = CountGateRequests("a/a1");
  EXPECT_EQ(SendToGateway("a", "/data", "index=T0").status, kRefusalStatus);
  for (int i = 0; i < 4; ++i) EXPECT_EQ(SendToGateway("a", "/data").body, "a2 has a T1");
  EXPECT_EQ(CountGateRequests("a/a1"), request_count_before);

  ResetHook("a/a1", "reload");
  ResetHook("a/a2", "verify");
  ResetHook("b/b2", "verify");
  ASSERT_TRUE(WaitForHook("a/a2", "reload", "T2"));
  for (int i = 0; i < 4; ++i) EXPECT_EQ(SendToGateway("a", "/data").body, "a1 has a T2");
  // This request fails, which makes the proxy send the next one to the fallback pool.
  EXPECT_THAT(SendLargeRequestHeader(gateway_port("a")), StartsWith("HTTP/1.1 503"));
  EXPECT_TRUE(WaitUntil(
      [&] { return SendToGateway("a", "/data", "", kBodyTooLargeToRetry).body == "a1 has a T2"; }));
  ResetHook("a/a2", "reload");
  FinishRollout(rollout);

  // Once the node that its routes list answers again, the proxy stops using the fallback pool.
  ASSERT_TRUE(WaitUntil([&] { return SendToGateway("a", "/data").body == "a2 has a T2"; }));
  for (int i = 0; i < 4; ++i) EXPECT_EQ(SendToGateway("a", "/data").body, "a2 has a T2");
}

}  // namespace
}  // namespace lockstep::test
