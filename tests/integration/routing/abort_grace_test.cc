// abort_grace: a service that keeps working on an aborted request still calls the old version.
#include "tests/integration/routing/mesh.h"

namespace lockstep::test {
namespace {

using AbortGrace = MeshTest;

TEST_F(AbortGrace, WorkForAnAbortedStreamStillCallsOnTheOldVersion) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("drain_timeout": "2s", "abort_grace": "1h")"));
  const auto stream = SendBlockedRequest("a/a1", "/slow/to/b/data", "a/a1");
  const ChildProcess& rollout = StartRolloutOnFirstNodes();
  EXPECT_NE(stream.get().status, 200);
  ASSERT_TRUE(rollout.WaitForOutput("a/a1 is keeping T1 until 1h after an aborted request"));
  ASSERT_TRUE(WaitUntilServing("b/b1", "index=T2"));

  service("a/a1").blocks_slow_requests = false;
  ASSERT_TRUE(WaitUntil([&] { return !service("a/a1").GetLastCallResponseBody().empty(); }));
  EXPECT_EQ(service("a/a1").GetLastCallResponseBody(), "a1 has a T1, b2 has b T1");

  ASSERT_NO_FATAL_FAILURE(ApplySpec(kPairServices, R"("abort_grace": "0s")"));
  FinishRollout(rollout);
  EXPECT_TRUE(StartLockstep({"history", "index"})
                  .WaitForExit(0, "closed 1 stream at drain_timeout on a/a1"));
}

TEST_F(AbortGrace, ARollbackCapsTheWaitAndRecordsThat) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("abort_grace": "1h")"));
  FinishRollout(StartRollout("T2"));
  KillHaproxy("a/a1");
  ASSERT_TRUE(WaitUntilServing("a/a1", "index=T2"));
  ASSERT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(0));
  EXPECT_TRUE(
      StartLockstep({"history", "index"}).WaitForExit(0, "capped abort_grace at 5s on a/a1"));
}

}  // namespace
}  // namespace lockstep::test
