// The behaviour that every kind of data plane must have, tested with real agents.
#include <csignal>

#include "tests/integration/routing/mesh.h"

namespace lockstep::test {
namespace {

class Conformance : public MeshTest, public testing::WithParamInterface<DataPlaneKind> {
 protected:
  Conformance() { data_plane_kind = GetParam(); }
};

TEST_P(Conformance, AGateIsClosedBeforeItsFirstVersionThenChecksTheVersionHeader) {
  ASSERT_NO_FATAL_FAILURE(StartNodes(kPairServices, kPairNodes));
  for (const char* version_header : {"", "*", "index=T1"}) {
    EXPECT_EQ(SendToNode("a/a1", "/data", version_header), kClosedResponse) << version_header;
    EXPECT_EQ(SendToNode("b/b1", "/data", version_header), kClosedResponse) << version_header;
  }

  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const TestResponse admitted_response{200, "index=T1", "b1 has b T1"};
  const TestResponse refused_response{kRefusalStatus, "index=T1"};
  EXPECT_EQ(SendToNode("b/b1", "/data", "index=T1"), admitted_response);
  EXPECT_EQ(SendToNode("b/b1", "/data", "*"), admitted_response);
  EXPECT_EQ(SendToNode("b/b1", "/data", "model=M1, index=T1"),
            (TestResponse{200, "model=M1, index=T1", admitted_response.body}));
  for (const char* version_header :
       {"index=T0", "index=T11", "", "model=M1", "reindex=T1", "none", "index=T1, index=T2",
        "index=T2, index=T1", "index=T1, model"}) {
    EXPECT_EQ(SendToNode("b/b1", "/data", version_header), refused_response) << version_header;
  }

  // No service calls a, so its gate does not require the header.
  EXPECT_EQ(SendToNode("a/a1", "/data"), (TestResponse{200, "index=T1", "a1 has a T1"}));
  EXPECT_EQ(SendToNode("a/a1", "/data", "model=M1"),
            (TestResponse{200, "model=M1, index=T1", "a1 has a T1"}));
  EXPECT_EQ(SendToNode("a/a1", "/data", "index=T0"), refused_response);
}

TEST_P(Conformance, CallsGoOnlyToCalleesOnTheirVersion) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const ChildProcess& rollout = StartRolloutOnFirstNodes();
  ASSERT_TRUE(WaitUntilServing("a/a1", "index=T2"));
  const TestResponse new_version_response{200, "index=T2", "a1 has a T2, b1 has b T2"};
  ASSERT_TRUE(WaitUntil([&] { return SendToNode("a/a1", "/to/b/data") == new_version_response; }));

  // A gate's refusal and the retry would hide a wrong choice of callee, so count the requests.
  const int b1_request_count = CountGateRequests("b/b1");
  const int b2_request_count = CountGateRequests("b/b2");
  for (int i = 0; i < 10; ++i) {
    EXPECT_EQ(SendToNode("a/a1", "/to/b/data"), new_version_response);
    EXPECT_EQ(SendToNode("a/a2", "/to/b/data"),
              (TestResponse{200, "index=T1", "a2 has a T1, b2 has b T1"}));
  }
  EXPECT_EQ(CountGateRequests("b/b1"), b1_request_count + 10);
  EXPECT_EQ(CountGateRequests("b/b2"), b2_request_count + 10);
  FinishRollout(rollout);
}

TEST_P(Conformance, AWithdrawnCalleeGetsNoNewCallsBeforeItCloses) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("withdraw_timeout": "1h")"));
  // One more caller, whose unfinished call keeps b1 open.
  ASSERT_TRUE(StartProgram("lockstep-agent", {"--gateway", "--dataset", "index", "--service", "b",
                                              "--node", "slow", "--data-dir", GetDataDir("/slow")})
                  .WaitForOutput("joined"));
  AgentLink slow_caller(GetDataDir("/slow"));
  std::optional<Call> call;
  ASSERT_TRUE(WaitUntil([&] {
    const Route* route = call.emplace(slow_caller.router().StartAtFrontDoor("b")).Next();
    return route && route->node == "b1";
  }));

  const ChildProcess& rollout = StartRolloutOnFirstNodes();
  ASSERT_TRUE(WaitUntil([&] { return HasAcknowledged("a/a2", "b/b1"); }));
  for (int i = 0; i < 20; ++i) {
    EXPECT_EQ(SendToNode("a/a2", "/to/b/data").body, "a2 has a T1, b2 has b T1");
  }
  EXPECT_EQ(SendToNode("b/b1", "/data", "index=T1").status, 200);
  call.reset();
  FinishRollout(rollout);
}

TEST_P(Conformance, ARequestInFlightIsDrainedBeforeTheSymlinkSwitch) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const auto request = SendBlockedRequest("b/b1", "/slow", "b/b1");
  const ChildProcess& rollout = StartRolloutOnFirstNodes();
  ASSERT_TRUE(WaitUntil([&] {
    return ReadNodeRecord("b/b1").activity == "draining" || ReadCurrentContent("b/b1") != "b T1";
  }));
  EXPECT_EQ(ReadCurrentContent("b/b1"), "b T1");
  EXPECT_EQ(SendToNode("b/b1", "/data", "index=T1"), kClosedResponse);
  service("b/b1").blocks_slow_requests = false;
  EXPECT_EQ(request.get(), (TestResponse{200, "index=T1", "b1 has b T1"}));
  FinishRollout(rollout);
}

TEST_P(Conformance, ARefusalIsRetriedElsewhere) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  // With no coordinator, the routes keep listing b1 as serving.
  coordinator->SendSignal(SIGKILL);
  ASSERT_TRUE(coordinator->WaitForExit(128 + SIGKILL));
  NodeRecord record = ReadNodeRecord("b/b1");
  record.allowed_version.clear();
  record.withdrawal = {.complete = true};
  const std::string path = "/lockstep/nodes/index/b/b1";
  CommitOp(zk::Op::Set(path, Encode(record), ReadZnode(path).version));
  ASSERT_TRUE(WaitUntilClosed("b/b1"));

  const int request_count_before = CountGateRequests("b/b1");
  EXPECT_TRUE(WaitUntil([&] {
    EXPECT_EQ(SendToNode("a/a1", "/to/b/data"),
              (TestResponse{200, "index=T1", "a1 has a T1, b2 has b T1"}));
    return CountGateRequests("b/b1") >= request_count_before + 5;
  }));
}

TEST_P(Conformance, ANodeKeepsServingAfterItsAgentIsKilled) {
  ASSERT_NO_FATAL_FAILURE(Deploy(kPairServices, {"a/a1", "b/b1"}));
  KillAgent("a/a1");
  KillAgent("b/b1");
  EXPECT_EQ(SendToNode("a/a1", "/to/b/data"),
            (TestResponse{200, "index=T1", "a1 has a T1, b1 has b T1"}));
  EXPECT_EQ(SendToNode("b/b1", "/data", "index=T2"), (TestResponse{kRefusalStatus, "index=T1"}));
}

std::string GetDataPlaneName(const testing::TestParamInfo<DataPlaneKind>& param_info) {
  return StringList{"Sdk", "Sidecar", "File"}.at(param_info.index);
}

INSTANTIATE_TEST_SUITE_P(DataPlanes, Conformance,
                         testing::Values(DataPlaneKind::kSdk, DataPlaneKind::kSidecar,
                                         DataPlaneKind::kFile),
                         GetDataPlaneName);

}  // namespace
}  // namespace lockstep::test
