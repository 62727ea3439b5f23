// A step's `traffic`, as the clients of an HAProxy gateway and of an SDK router observe it.
#include "tests/integration/routing/mesh.h"

namespace lockstep::test {
namespace {

class TrafficSteps : public MeshTest {
 protected:
  // Returns how many of `request_count` unpinned requests T2 answers. All must succeed.
  int CountTargetResponses(int request_count) {
    int target_count = 0;
    for (int i = 0; i < request_count; ++i) {
      const TestResponse response = SendToGateway("b", "/data");
      EXPECT_EQ(response.status, 200);
      target_count += response.version_header == "index=T2" ? 1 : 0;
    }
    return target_count;
  }

  // Returns how many of `call_count` unpinned calls `router` starts on T2.
  static int CountTargetCalls(Router& router, int call_count) {
    int target_count = 0;
    for (int i = 0; i < call_count; ++i)
      target_count += router.StartAtFrontDoor("b").stamp() == "index=T2" ? 1 : 0;
    return target_count;
  }
};

TEST_F(TrafficSteps, GatewaysSendOnlyTheStepsShareToTheTarget) {
  ASSERT_NO_FATAL_FAILURE(Deploy(R"("b": {})", {"b/b1", "b/b2", "b/b3"},
                                 R"("analysis": false,
                                    "steps": [{"to": 1, "traffic": "0%", "hold": "manual"},
                                              {"to": 1, "traffic": "1%", "hold": "manual"}])"));
  ASSERT_NO_FATAL_FAILURE(StartGateway({"b"}));
  AgentLink gateway(GetDataDir(kGatewayId));

  // Unpinned requests run from before the canary's swap until it answers a pinned request.
  StartRollout("T2");
  int target_count = 0;
  ASSERT_TRUE(WaitUntil([&] {
    target_count += CountTargetResponses(5);
    return SendToGateway("b", "/data", "index=T2").status == 200;
  }));
  EXPECT_EQ(target_count + CountTargetResponses(100), 0);
  ASSERT_TRUE(WaitUntil([&] {
    return Decode<Rollouts>(ReadZnodeData("/lockstep/rollouts/index"))
        .active.value()
        .hold.has_value();
  }));
  EXPECT_TRUE(StartLockstep({"status"}).WaitForExit(0, "T1 100%, T2 0% (T2 is limited to 0%)"));
  EXPECT_EQ(CountTargetCalls(gateway.router(), 1000), 0);

  ASSERT_TRUE(StartLockstep({"resume", "index"}).WaitForExit(0));
  ASSERT_TRUE(WaitUntil([&] { return CountTargetResponses(20) > 0; }));
  EXPECT_NEAR(CountTargetResponses(500), 5, 2);
  ASSERT_TRUE(WaitUntil([&] { return CountTargetCalls(gateway.router(), 1000) > 0; }));
  EXPECT_NEAR(CountTargetCalls(gateway.router(), 100'000), 1000, 200);
}

}  // namespace
}  // namespace lockstep::test
