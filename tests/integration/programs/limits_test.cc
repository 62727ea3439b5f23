// What counts as a node failure, and how many of them a rollout tolerates.
#include <fmt/core.h>

#include "tests/integration/programs/operator_fixture.h"

namespace lockstep::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;

using FailureLimits = OperatorTest;

TEST_F(FailureLimits, AReloadThatExitsZeroAndLoadsNothingIsCaught) {
  const fs::path loaded_content_path = directory / "loaded";
  StartAgent("a/a1",
             {"--reload",
              fmt::format(R"(cd "$LOCKSTEP_DATA_PATH"; test -e skip-reload || cp content '{}')",
                          loaded_content_path.string()),
              "--health", fmt::format("cat '{}'", loaded_content_path.string()), "--health-expect",
              "a {version}", "--health-timeout", "500ms"});
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  ASSERT_TRUE(StartRollout("T22").WaitForExit(0));

  // The health hook keeps printing "a T22", of which the expected "a T2" is only a prefix.
  WriteTestFile(CreateSource("T2") / "a/skip-reload", "");
  BlockVerifyHook({"a/a2"});
  ASSERT_TRUE(StartRollout("T2").WaitForExit(1, R"(did not report "a T2")"));
  EXPECT_THAT(ListNodesThatRanHook("undrain", "T2"), IsEmpty());
  ExpectAllServe("T22");
}

TEST_F(FailureLimits, AToleratedFailureStaysClosedAndDelaysTheUpdatedZnode) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(4, R"("max_failures": 1)"));
  MakeHookFail("a/a2", "reload");
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0, "left out as failed or drained: a/a2"));
  WaitForReconcile();
  EXPECT_THAT(ListNodesServing("T2"), ElementsAre("a/a1", "a/a3", "a/a4"));
  EXPECT_FALSE(ReadRoutingConfig("a/a2").gate.open);
  EXPECT_EQ(ReadZnodeData("/updated/index"), "T1");

  ResetHook("a/a2", "reload");
  ASSERT_TRUE(RunSuggestedAction(WaitForBlocker("failure")).WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/updated/index", "T2"));
  ExpectAllServe("T2");
}

TEST_F(FailureLimits, AToleratedNodeThatNeverSwappedDoesNotStayOnTheOldVersion) {
  ASSERT_NO_FATAL_FAILURE(Deploy(kPairServices, {{"a", 4}, {"b", 4}}, R"("max_failures": 1)"));
  MakeHookFail("a/a2", "verify");
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  EXPECT_THAT(ListNodesServing("T2"), SizeIs(7));
  EXPECT_FALSE(ReadRoutingConfig("a/a2").gate.open);
  EXPECT_EQ(ReadCurrentContent("a/a2"), "a T1");
}

TEST_F(FailureLimits, OneFailureMoreThanMaxFailuresRollsBack) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(5, R"("max_failures": 2, "min_capacity": "0%")"));
  WriteTestFile(CreateSource("T2") / "a/bad-reload", "");
  ASSERT_TRUE(StartRollout("T2").WaitForExit(1, "max_failures is 2"));
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"), SizeIs(3));
  ExpectAllServe("T1");
}

TEST_F(FailureLimits, ToleratedFailuresThatLeaveNoWayToFinishRollBack) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2, R"("max_failures": 1)"));
  WriteTestFile(CreateSource("T2") / "a/bad-reload", "");
  ASSERT_TRUE(StartRollout("T2").WaitForExit(1, "the rest cannot finish alone"));
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"), SizeIs(1));
  ExpectAllServe("T1");
}

TEST_F(FailureLimits, FetchTimeoutBoundsVerifyToo) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  ASSERT_TRUE(ApplySpec(kSingleService, R"("fetch_timeout": "200ms")").WaitForExit(0));
  BlockVerifyHook({"a/a1", "a/a2"});
  ASSERT_TRUE(StartRollout("T2").WaitForExit(1, "fetch_timeout"));
  EXPECT_EQ(ReadZnodeData("/data/index"), "T1");
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"), IsEmpty());
  ExpectAllServe("T1");
}

struct HookTimeoutCase {
  std::string hook;
  StringList agent_flags;
  std::string spec_fields;
};

void PrintTo(const HookTimeoutCase& test_case, std::ostream* out) { *out << test_case.hook; }

class HangingHook : public OperatorTest, public testing::WithParamInterface<HookTimeoutCase> {};

TEST_P(HangingHook, IsKilledAtItsTimeoutAndTheRolloutIsRolledBack) {
  const auto& [hook, agent_flags, spec_fields] = GetParam();
  const fs::path pid_file = directory / "pid";
  StringList arguments = agent_flags;
  arguments.push_back("--" + hook);
  arguments.push_back(
      fmt::format(R"(if [ "$LOCKSTEP_VERSION" = T2 ]; then echo $$ > '{}'; exec sleep 600; fi)",
                  pid_file.string()));
  StartAgent("a/a1", arguments);
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2, spec_fields));
  BlockVerifyHook({"a/a2"});
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(rollout.WaitForExit(1, "timed out after"));
  EXPECT_TRUE(rollout.WaitForOutput("the " + hook + " hook"));
  EXPECT_THAT(
      ReadFileOrEmpty(fmt::format("/proc/{}/cmdline", std::stoi(ReadFileOrEmpty(pid_file)))),
      IsEmpty());
  ExpectAllServe("T1");
}

INSTANTIATE_TEST_SUITE_P(Each, HangingHook,
                         testing::Values(HookTimeoutCase{"verify", {"--hook-timeout", "2s"}},
                                         HookTimeoutCase{"drain", {}, R"("drain_timeout": "2s")"},
                                         HookTimeoutCase{"reload", {"--hook-timeout", "2s"}},
                                         HookTimeoutCase{"health", {"--health-timeout", "2s"}},
                                         HookTimeoutCase{"undrain", {"--hook-timeout", "2s"}}));

}  // namespace
}  // namespace lockstep::test
