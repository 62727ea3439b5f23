// Health checks after a reload, before a gate opens and between swaps.
#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "tests/integration/programs/operator_fixture.h"

namespace lockstep::test {
namespace {

class HealthChecks : public OperatorTest {
 protected:
  void DeployWithPeriodicHealthChecks(int node_count, const std::string& spec_fields = "") {
    for (int number = 1; number <= node_count; ++number) {
      StartAgent(fmt::format("a/a{}", number),
                 {"--health-interval", "100ms", "--health-timeout", "2s"});
    }
    DeploySingleService(node_count, spec_fields);
  }

  [[nodiscard]] bool WaitUntilServiceDown(const std::string& id) {
    return WaitUntil([&] { return ReadNodeRecord(id).service_down; });
  }
};

TEST_F(HealthChecks, ANodeOpensOnlyAfterItsChecksHaveBeenConsistent) {
  // Like a server whose new worker answers the first check, and whose old worker the second.
  const fs::path check_count_file = directory / "checks";
  StartAgent(
      "a/a1",
      {"--settle-time", "300ms", "--health",
       fmt::format(
           R"sh([ $LOCKSTEP_VERSION = T1 ] || {{ echo >>'{0}'; [ $(wc -l <'{0}') != 2 ]; }})sh",
           check_count_file.string())});
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  EXPECT_GE(ReadFileOrEmpty(check_count_file).size(), 4)
      << "a pass, a failure, and two passes settle_time apart";
  EXPECT_GE(ReadNodeRecord("a/a1").times.phases.at("health"), Duration(300));
}

TEST_F(HealthChecks, AHungServiceStopsCountingAndItsPeerStaysOpen) {
  ASSERT_NO_FATAL_FAILURE(DeployWithPeriodicHealthChecks(2));
  BlockHook("a/a2", "health");
  ASSERT_TRUE(WaitUntilServiceDown("a/a2"));
  EXPECT_TRUE(StartLockstep({"status"}).WaitForExit(0, "as its health hook timed out"));
  EXPECT_TRUE(ReadRoutingConfig("a/a2").gate.open) << "callers may still try it as a last resort";

  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a2").failure.has_value(); }));
  WaitForReconcile();
  EXPECT_EQ(ListNodesServing("T1"), StringList{"a/a1"});
  ResetHook("a/a2", "health");
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(HealthChecks, AResumedNodeOpensOnlyOnceItIsHealthy) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  ASSERT_TRUE(StartLockstep({"node", "drain", "a/a1"}).WaitForExit(0));
  MakeHookFail("a/a1", "health");
  ASSERT_TRUE(StartLockstep({"node", "resume", "a/a1"}).WaitForExit(0));
  ASSERT_TRUE(WaitUntilServiceDown("a/a1"));
  EXPECT_FALSE(ReadRoutingConfig("a/a1").gate.open);
  ResetHook("a/a1", "health");
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a1").is_in_service(); }));
  EXPECT_TRUE(ReadRoutingConfig("a/a1").gate.open);
}

TEST_F(HealthChecks, AServiceThatWasAlreadyDownGetsOneAttemptAndCatchesUpLater) {
  ASSERT_NO_FATAL_FAILURE(DeployWithPeriodicHealthChecks(4));
  MakeHookFail("a/a1", "health");
  ASSERT_TRUE(WaitUntilServiceDown("a/a1"));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0, "left out"));
  EXPECT_EQ(WaitForBlocker("failure").suggested_action,
            "start the service; the node then catches up by itself");

  KillAgent("a/a1");
  ASSERT_TRUE(StartAgent("a/a1").WaitForOutput("joined"));
  WaitForReconcile();
  EXPECT_EQ(std::ranges::count(ReadJournal(), std::string("a1 reload T2")), 1);
  ResetHook("a/a1", "health");
  ASSERT_TRUE(WaitForZnodeData("/updated/index", "T2"));
  ExpectAllServe("T2");
}

TEST_F(HealthChecks, ARolloutDoesNotCloseEveryNodeOfAnUnhealthyService) {
  ASSERT_NO_FATAL_FAILURE(DeployWithPeriodicHealthChecks(3, kPauseOnFailure));
  for (const std::string& id : ListNodes()) MakeHookFail(id, "health");
  for (const std::string& id : ListNodes()) ASSERT_TRUE(WaitUntilServiceDown(id));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(1, "the health hook did not pass"));
  WaitForReconcile();
  EXPECT_EQ(ListNodesServing("T1").size(), 2);
}

TEST_F(HealthChecks, TheFailureOfAServiceThatStoppedWhileDrainedIsIgnored) {
  ASSERT_NO_FATAL_FAILURE(DeployWithPeriodicHealthChecks(4));
  ASSERT_TRUE(StartLockstep({"node", "drain", "a/a1"}).WaitForExit(0));
  MakeHookFail("a/a1", "health");
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  ASSERT_TRUE(StartLockstep({"node", "resume", "a/a1"}).WaitForExit(0));
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a1").failure.has_value(); }));
  EXPECT_TRUE(ReadNodeRecord("a/a1").failure->ignored);
}

TEST_F(HealthChecks, AServiceThatGoesDownOnTheTargetFailsTheRollout) {
  ASSERT_NO_FATAL_FAILURE(
      DeployWithPeriodicHealthChecks(2, R"("absent_grace": "2s", "on_failure": "pause")"));
  BlockVerifyHook({"a/a2"});
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("a/a1", "undrain", "T2"));
  MakeHookFail("a/a1", "health");
  EXPECT_TRUE(rollout.WaitForExit(1, "its service went down after the swap"));
}

}  // namespace
}  // namespace lockstep::test
