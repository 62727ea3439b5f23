// The SDK with real agents. The test process acts as the services.
#include "sdk/routing/agent_link.h"
#include "tests/integration/programs/cluster.h"

namespace lockstep::test {
namespace {

class Routing : public Cluster {
 protected:
  // Repeats `start_call` until a call is routed to `node`. It is in flight until it is destroyed.
  static Call StartCallTo(const std::string& node, const std::function<Call()>& start_call) {
    for (;;) {
      Call call = start_call();
      const Route* route = call.Next();
      if (route && route->node == node) return call;
    }
  }

  // So that the first slot of each service goes to its node 1.
  void BlockVerifyOnSecondNodes() {
    BlockHook("a/a2", "verify");
    BlockHook("b/b2", "verify");
  }

  void FinishRollout(const ChildProcess& rollout) {
    ResetHook("a/a2", "verify");
    ResetHook("b/b2", "verify");
    ASSERT_TRUE(rollout.WaitForExit(0));
    ExpectAllServe("T2");
  }
};

TEST_F(Routing, ANodeStaysOpenUntilItsCallersCallsHaveEnded) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("withdraw_timeout": "1h")"));
  AgentLink caller(GetDataDir("a/a2"));
  AgentLink callee(GetDataDir("b/b1"));
  std::optional<Call> call =
      StartCallTo("b1", [&] { return caller.router().Start("b", "index=T1"); });

  BlockVerifyOnSecondNodes();
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(rollout.WaitForOutput("b/b1 waits for a/a2 to stop sending"));
  EXPECT_TRUE(callee.gate().Enter("index=T1"));
  for (int i = 0; i < 20; ++i) EXPECT_EQ(caller.router().Start("b", "index=T1").Next()->node, "b2");
  call.reset();
  FinishRollout(rollout);
  EXPECT_FALSE(callee.gate().Enter("index=T1"));
  EXPECT_FALSE(callee.gate().Enter(""));
  EXPECT_TRUE(callee.gate().Enter("index=T2"));
}

TEST_F(Routing, AStuckCallerDelaysASwapOnlyByWithdrawTimeout) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("withdraw_timeout": "200ms")"));
  AgentLink caller(GetDataDir("a/a2"));
  std::optional<Call> call =
      StartCallTo("b1", [&] { return caller.router().Start("b", "index=T1"); });
  BlockVerifyOnSecondNodes();
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForZnodeData("/data/index/b/b1", "T2"));
  call.reset();
  FinishRollout(rollout);
}

TEST_F(Routing, DataIsNotSwitchedDuringARequestEvenAcrossAnAgentRestart) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  AgentLink service(GetDataDir("b/b1"));
  std::optional<Ticket> ticket = service.gate().Enter("index=T1");
  ASSERT_TRUE(*ticket);
  BlockVerifyOnSecondNodes();
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitUntil([&] { return !service.gate().Enter("index=T1"); }));

  KillAgent("b/b1");
  ASSERT_TRUE(StartAgent("b/b1").WaitForOutput("joined"));
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("b/b1").activity == "draining"; }));
  EXPECT_EQ(ReadCurrentContent("b/b1"), "b T1");
  ticket.reset();
  FinishRollout(rollout);
}

TEST_F(Routing, ARequestThatOutlivesTheDrainFailsTheSwap) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const fs::path spec_path =
      WriteSpec(kPairServices, R"("drain_timeout": "1s", "on_failure": "pause")");
  ASSERT_TRUE(StartLockstep({"apply", spec_path}).WaitForExit(0));
  AgentLink service(GetDataDir("b/b1"));
  const Ticket ticket = service.gate().Enter("index=T1");
  ASSERT_TRUE(
      StartRollout("T2").WaitForExit(1, "requests were still in the service after drain_timeout"));
  EXPECT_EQ(ReadCurrentContent("b/b1"), "b T1");
  EXPECT_TRUE(WaitUntil([&] { return static_cast<bool>(service.gate().Enter("index=T1")); }));
}

TEST_F(Routing, TheGatewaySplitsTrafficByCapacityAndAcknowledgesWithdrawals) {
  ASSERT_NO_FATAL_FAILURE(
      Deploy(kPairServices, {{"a", 4}, {"b", 2}}, R"("withdraw_timeout": "1h")"));
  StartProgram("lockstep-agent", {"--gateway", "--dataset", "index", "--node", "front",
                                  "--data-dir", GetDataDir("/front")});
  AgentLink gateway(GetDataDir("/front"));
  std::optional<Call> call =
      StartCallTo("a1", [&] { return gateway.router().StartAtFrontDoor("a"); });
  for (const char* id : {"a/a2", "a/a3", "a/a4", "b/b2"}) BlockHook(id, "verify");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(rollout.WaitForOutput("a/a1 waits for gateway front"));
  call.reset();

  // a1 and b1 are on T2, which makes a quarter of a and half of b.
  ASSERT_TRUE(
      WaitUntil([&] { return gateway.router().StartAtFrontDoor("a").stamp() == "index=T2"; }));
  EXPECT_EQ(ReadRoutingConfig("/front").shares["index"],
            (VersionShares{{"T1", 0.5}, {"T2", 0.25}}));
  int new_version_count = 0;
  for (int i = 0; i < 30'000; ++i) {
    Call next_call = gateway.router().StartAtFrontDoor("a");
    const bool is_routed_to_a1 = next_call.Next()->node == "a1";
    ASSERT_EQ(next_call.stamp(), is_routed_to_a1 ? "index=T2" : "index=T1");
    new_version_count += is_routed_to_a1 ? 1 : 0;
  }
  EXPECT_NEAR(new_version_count, 10'000, 1'000);
  for (const char* id : {"a/a3", "a/a4"}) ResetHook(id, "verify");
  FinishRollout(rollout);
}

}  // namespace
}  // namespace lockstep::test
