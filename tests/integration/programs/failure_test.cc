// Rollouts in which a hook, the data or a node fails.
#include <csignal>

#include "tests/integration/programs/cluster.h"

namespace lockstep::test {
namespace {

using testing::HasSubstr;

using RolloutFailures = Cluster;

class FailingHook : public Cluster, public testing::WithParamInterface<const char*> {};

TEST_P(FailingHook, StopsTheRolloutUntilThatNodeIsRetried) {
  const std::string hook = GetParam();
  StartAgent("b/b1", {"--health-timeout", "1s"});
  ASSERT_NO_FATAL_FAILURE(DeployPair(kPauseOnFailure));
  MakeHookFail("b/b1", hook);
  BlockHook("b/b2", "verify");  // So that b1 is first.
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(rollout.WaitForExit(1, "| " + hook + " failed on T2"));
  EXPECT_THAT(rollout.output(), HasSubstr("exited with 7"));
  EXPECT_THAT(rollout.output(), HasSubstr("lockstep node retry b/b1"));
  if (hook == "drain") {
    // Its data has not changed, so it goes back into service.
    EXPECT_TRUE(WaitUntil([&] { return ReadNodeRecord("b/b1").is_in_service(); }));
    EXPECT_EQ(ReadRoutingConfig("b/b1").gate.versions.at("index"), "T1");
  } else {
    EXPECT_FALSE(ReadRoutingConfig("b/b1").gate.open);
  }
  EXPECT_EQ(ReadCurrentContent("b/b2"), "b T1");
  EXPECT_TRUE(ReadRoutingConfig("b/b2").gate.open);
  EXPECT_EQ(ReadZnodeData("/updated/index"), "T1");
  EXPECT_TRUE(StartLockstep({"status", "index", "--json"}).WaitForExit(0, R"("state": "stopped")"));

  // A retry checks the data again.
  fs::remove_all(GetDataDir("b/b1") / "index/versions/T2");
  ResetHook("b/b1", hook);
  ResetHook("b/b2", "verify");
  ASSERT_TRUE(StartLockstep({"node", "retry", "b/b1"}).WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/updated/index", "T2"));
  ExpectAllServe("T2");
}

INSTANTIATE_TEST_SUITE_P(Each, FailingHook, testing::Values("drain", "reload", "health", "undrain"),
                         [](const auto& hook) { return hook.param; });

TEST_F(RolloutFailures, BadDataIsRolledBackOrReplaced) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(kPauseOnFailure));
  WriteTestFile(CreateSource("T2") / "b/bad-reload", "");
  ASSERT_TRUE(StartRollout("T2").WaitForExit(1, "lockstep rollback index"));
  ASSERT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(0));
  ExpectAllServe("T1");

  ASSERT_TRUE(StartLockstep({"resume", "index"}).WaitForExit(0));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(1));
  ASSERT_TRUE(StartRollout("T3").WaitForExit(0));
  ExpectAllServe("T3");
  // Each of the two rollouts of T2 reached one node of b.
  EXPECT_THAT(ReadJournal(), testing::Contains(testing::ContainsRegex("b. reload T2")).Times(2));
}

TEST_F(RolloutFailures, DataThatChangedOrFailsVerifyClosesNothing) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  WriteTestFile(CreateSource("T2") / "b/bad-verify", "");
  ASSERT_TRUE(StartRollout("T2").WaitForExit(1, "the verify hook exited with 7"));
  ExpectAllServe("T1");

  coordinator->SendSignal(SIGTERM);
  ASSERT_TRUE(coordinator->WaitForExit(0));
  const ChildProcess& rollout = StartRollout("T3");
  ASSERT_TRUE(rollout.WaitForOutput("no coordinator is running"));
  WriteTestFile(CreateSource("T3") / "b/content", "b T4");
  StartCoordinator();
  ASSERT_TRUE(rollout.WaitForExit(1, "is not what was published"));
  ExpectAllServe("T1");
  EXPECT_FALSE(fs::exists(GetDataDir("b/b1") / "index/versions/T3"));
}

TEST_F(RolloutFailures, ASlotHolderThatDiesIsNotFollowedByAnother) {
  ASSERT_NO_FATAL_FAILURE(Deploy(R"("a": {})", {{"a", 4}}, R"("absent_grace": "0s")"));
  const fs::path short_timeout_spec = WriteSpec(
      R"("a": {})", R"("absent_grace": "0s", "swap_timeout": "1s", "on_failure": "pause")");
  for (const char* id : {"a/a2", "a/a3", "a/a4"}) BlockHook(id, "verify");
  BlockHook("a/a1", "reload");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("a/a1", "reload", "T2"));
  for (const char* id : {"a/a2", "a/a3", "a/a4"}) ResetHook(id, "verify");
  KillAgent("a/a1");
  ASSERT_TRUE(rollout.WaitForOutput("a/a1 went absent in mid-swap"));
  ASSERT_TRUE(StartLockstep({"apply", short_timeout_spec}).WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(1, "swap_timeout"));
  EXPECT_THAT(ListChildren("/updating/index/a"), testing::IsEmpty());
  EXPECT_THAT(ReadJournal(),
              testing::Not(testing::Contains(testing::ContainsRegex("a[234] drain"))));

  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(R"("a": {})", kPauseOnFailure)}).WaitForExit(0));
  ASSERT_TRUE(StartLockstep({"node", "remove", "a/a1"}).WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/updated/index", "T2"));
  ExpectAllServe("T2");
}

TEST_F(RolloutFailures, ARolloutBlockedByTheFloorSuggestsAnAction) {
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("absent_grace": "1h")"));
  agent("b/b2").SendSignal(SIGTERM);
  ASSERT_TRUE(agent("b/b2").WaitForExit(0));
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(rollout.WaitForOutput("held (min_capacity)"));
  EXPECT_TRUE(rollout.WaitForOutput("bring back b/b2"));
  EXPECT_TRUE(rollout.WaitForOutput("lockstep rollout index --version T2 --min-capacity 0%"));
  EXPECT_EQ(ReadCurrentContent("b/b1"), "b T1");

  StartAgent("b/b2");
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(RolloutFailures, ARolloutReportsARoutePageThatBecomesCorrupt) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  for (const char* id : {"b/b1", "b/b2"}) BlockHook(id, "verify");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(rollout.WaitForOutput("rolling out T2"));
  const std::string page_path = "/lockstep/routes/index/b/0";
  CommitOp(zk::Op::Set(page_path, "{oops"));
  EXPECT_TRUE(rollout.WaitForExit(2, page_path + ": damaged"));
}

TEST_F(RolloutFailures, ACorruptZnodeIsReportedAndClosesNothing) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const std::string path = "/lockstep/nodes/index/b/b1";
  const std::string valid_record = ReadZnodeData(path);
  CommitOp(zk::Op::Set(path, "{oops"));
  EXPECT_TRUE(coordinator->WaitForOutput(path));
  EXPECT_TRUE(agent("b/b1").WaitForOutput(path));
  EXPECT_TRUE(StartLockstep({"status"}).WaitForExit(0, path + ": damaged"));
  EXPECT_TRUE(StartRollout("T2").WaitForExit(2, path));
  ExpectAllServe("T1");

  CommitOp(zk::Op::Set(path, valid_record));
  CommitOp(zk::Op::Set("/data/index/a", "../../mistyped"));
  EXPECT_TRUE(WaitForZnodeData("/data/index/a", "T1"));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  ExpectAllServe("T2");
}

}  // namespace
}  // namespace lockstep::test
