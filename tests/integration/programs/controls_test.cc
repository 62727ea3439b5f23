// Delaying and changing a rollout: pause, windows, other datasets and `apply`.
#include <fmt/core.h>

#include <csignal>

#include "tests/integration/programs/operator_fixture.h"

namespace lockstep::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;

class Controls : public OperatorTest {
 protected:
  ChildProcess& PauseRollout() { return StartLockstep({"pause", "index"}); }
};

// Returns a window in `time_zone` that covers the current and next weekday of UTC+14. It is open at
// UTC+14 (Kiritimati), and closed for at least another hour at UTC-11 (Pago Pago).
std::string MakeWindowsField(const std::string& time_zone) {
  const auto format_weekday = [](int hours_ahead) {
    return FormatTime(GetWallTime() + std::chrono::hours(hours_ahead), "%a");
  };
  return fmt::format(R"("windows": ["{}-{} 00:00-24:00 {}"])", format_weekday(14),
                     format_weekday(38), time_zone);
}

std::string MakeOpenWindows() { return MakeWindowsField("Pacific/Kiritimati"); }
std::string MakeClosedWindows() { return MakeWindowsField("Pacific/Pago_Pago"); }

TEST_F(Controls, PauseLetsASwapEndAndStartsNoOther) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(3));
  BlockVerifyHook({"a/a2", "a/a3"});
  BlockHook("a/a1", "reload");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("a/a1", "reload", "T2"));
  ASSERT_TRUE(PauseRollout().WaitForExit(0, "a/a1"));
  UnblockVerifyHook({"a/a2", "a/a3"});
  ResetHook("a/a1", "reload");
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a1").is_serving(); }));

  StartAgent("a/a4");
  ASSERT_TRUE(WaitForHook("a/a4", "undrain", "T1"));
  ReplaceCoordinator(SIGTERM);
  WaitForStagedAndReconcile("T2");
  EXPECT_THAT(ListSlotHolders(), IsEmpty());
  EXPECT_THAT(ListNodesThatRanHook("reload", "T2"), ElementsAre("a1"));

  ASSERT_TRUE(RunSuggestedAction(WaitForBlocker("paused")).WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(Controls, ARolloutRequestedDuringAPauseWaits) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  ASSERT_TRUE(PauseRollout().WaitForExit(0));
  const ChildProcess& rollout = StartRollout("T2", {"--now"});
  WaitForBlocker("paused");
  WaitForReconcile();
  EXPECT_EQ(ReadZnodeData("/data/index"), "T1");
  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(Controls, NothingIsRolledBackUntilAPauseEnds) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  WriteTestFile(CreateSource("T2") / "a/bad-reload", "");
  BlockVerifyHook({"a/a2"});
  BlockHook("a/a1", "reload");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("a/a1", "reload", "T2"));
  ASSERT_TRUE(PauseRollout().WaitForExit(0));
  ResetHook("a/a1", "reload");
  ASSERT_TRUE(rollout.WaitForExit(1));
  WaitForReconcile();
  EXPECT_EQ(ReadZnodeData("/data/index"), "T2");
  EXPECT_EQ(ReadCurrentContent("a/a1"), "a T2");
  EXPECT_FALSE(ReadRoutingConfig("a/a1").gate.open);

  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  ASSERT_TRUE(WaitUntil([&] { return ListNodesServing("T1").size() == 2; }));
  ExpectAllServe("T1");
}

TEST_F(Controls, ResumeClearsOneBlockerAtATime) {
  ASSERT_NO_FATAL_FAILURE(
      DeploySingleService(2, R"("steps": [{"to": 1, "hold": "manual"}], "on_failure": "pause")"));
  BlockVerifyHook({"a/a2"});
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  UnblockAndFailVerify("a/a2");
  ASSERT_TRUE(rollout.WaitForExit(1));
  ResetHook("a/a2", "verify");
  ASSERT_TRUE(PauseRollout().WaitForExit(0));

  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  EXPECT_FALSE(ReadRollouts().paused);
  EXPECT_TRUE(ReadNodeRecord("a/a2").failure);

  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  EXPECT_FALSE(ReadNodeRecord("a/a2").failure);
  WaitForStagedAndReconcile("T2");
  EXPECT_THAT(ListSlotHolders(), IsEmpty());
  EXPECT_THAT(ListNodesServing("T2"), ElementsAre("a/a1"));

  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/updated/index", "T2"));
  EXPECT_TRUE(ResumeRollout().WaitForExit(0, "nothing to resume"));
}

TEST_F(Controls, OutsideItsWindowsARolloutWaitsAndARollbackDoesNot) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  ASSERT_TRUE(ApplySpec(kSingleService, MakeClosedWindows()).WaitForExit(0));
  const ChildProcess& rollout = StartRollout("T2");
  WaitForBlocker("windows");
  WaitForReconcile();
  EXPECT_EQ(ReadZnodeData("/data/index"), "T1");
  EXPECT_THAT(ReadJournal(), IsEmpty());

  ASSERT_TRUE(ApplySpec(kSingleService, MakeOpenWindows()).WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");

  ASSERT_TRUE(ApplySpec(kSingleService, MakeClosedWindows()).WaitForExit(0));
  ASSERT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(0));
  ExpectAllServe("T1");
  EXPECT_TRUE(ApplySpec(kSingleService, MakeWindowsField("Europe/Atlantis"))
                  .WaitForExit(2, "not a time zone"));
}

TEST_F(Controls, AWindowThatClosesInMidRolloutStopsNewSwapsButNotARollback) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(3, MakeOpenWindows()));
  BlockVerifyHook({"a/a2", "a/a3"});
  BlockHook("a/a1", "reload");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("a/a1", "reload", "T2"));
  ASSERT_TRUE(ApplySpec(kSingleService, MakeClosedWindows()).WaitForExit(0));
  UnblockVerifyHook({"a/a2", "a/a3"});
  ResetHook("a/a1", "reload");
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a1").is_serving(); }));
  StartAgent("a/a4");
  ASSERT_TRUE(WaitForHook("a/a4", "undrain", "T1"));
  WaitForStagedAndReconcile("T2");
  EXPECT_THAT(ListSlotHolders(), IsEmpty());
  EXPECT_THAT(ListNodesThatRanHook("reload", "T2"), ElementsAre("a1"));
  WaitForBlocker("windows");

  // A restarted agent verifies the target again.
  StopAgent("a/a2");
  MakeHookFail("a/a2", "verify");
  StartAgent("a/a2");
  ASSERT_TRUE(rollout.WaitForExit(1, "verify failed on T2"));
  ExpectAllServe("T1");
}

TEST_F(Controls, OnlyDatasetsThatShareAServiceWaitForEachOther) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2, kManualCanary));
  for (const auto& [dataset, service] : {std::pair{"model", "a"}, {"rules", "c"}}) {
    const std::string services = fmt::format(R"("{}": {{}})", service);
    ASSERT_TRUE(StartLockstep({"apply", WriteSpec(services, "", dataset)}).WaitForExit(0));
    StartProgram("lockstep-agent", {"--dataset", dataset, "--service", service, "--node", "x",
                                    "--data-dir", directory / dataset});
    ASSERT_TRUE(WaitUntilJoined(fmt::format("{}/x", service), dataset));
  }
  StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  const ChildProcess& model_rollout =
      StartLockstep({"rollout", "model", "--version", "M1", "--from", CreateSource("M1")});
  const ReportedBlocker blocker = WaitForBlocker("shared_service", "model");
  ASSERT_TRUE(StartLockstep({"rollout", "rules", "--version", "R1", "--from", CreateSource("R1")})
                  .WaitForExit(0));
  EXPECT_EQ(ReadZnodeData("/updated/rules"), "R1");
  EXPECT_EQ(ReadZnodeData("/data/model"), "");

  ASSERT_TRUE(RunSuggestedAction(blocker).WaitForExit(0));
  ASSERT_TRUE(model_rollout.WaitForExit(0));
  EXPECT_EQ(ReadZnodeData("/updated/model"), "M1");
  ExpectAllServe("T1");
}

TEST_F(Controls, ApplyRefusesWhatWouldBeUnsafeInMidRollout) {
  const std::string services_prefix = R"("a": {"calls": ["b", "c"]}, "c": {}, "b": )";
  const std::string services = services_prefix + "{}";
  ASSERT_NO_FATAL_FAILURE(Deploy(services, {{"a", 2}, {"b", 2}, {"c", 2}}, kManualCanary));
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  const std::string steps_field = kManualCanary;
  const int64_t spec_zxid = ReadZnode("/lockstep/specs/index").modify_zxid;
  EXPECT_TRUE(ApplySpec(services_prefix + R"({"calls": ["c"]})", steps_field)
                  .WaitForExit(2, "services.b.calls"));
  EXPECT_TRUE(ApplySpec(services, steps_field + R"(, "swap": "hot")").WaitForExit(2, "swap:"));
  EXPECT_TRUE(
      ApplySpec(services, R"("steps": [{"to": 2, "hold": "manual"}])").WaitForExit(2, "steps:"));
  EXPECT_TRUE(ApplySpec(services).WaitForExit(2, "steps:"));
  EXPECT_TRUE(ApplySpec(services, steps_field + R"(, "min_capacity": "75%")")
                  .WaitForExit(2, "min_capacity:"));
  EXPECT_EQ(ReadZnode("/lockstep/specs/index").modify_zxid, spec_zxid);

  ASSERT_TRUE(ApplySpec(services, R"("steps": [{"to": 1, "hold": "1ms"}])").WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
  EXPECT_TRUE(ApplySpec(services_prefix + R"({"calls": ["c"]})").WaitForExit(0));
}

TEST_F(Controls, ApplyChangesTheBudgetOfARunningRollout) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(4));
  for (const std::string& id : ListNodes()) BlockHook(id, "reload");
  const ChildProcess& rollout = StartRollout("T2");
  WaitForStagedAndReconcile("T2");
  EXPECT_THAT(ListSlotHolders(), SizeIs(1));
  EXPECT_EQ(WaitForBlocker("max_parallel").nodes, ListSlotHolders());

  // min_capacity allows only two of the three slots.
  ASSERT_TRUE(ApplySpec(R"("a": {"max_parallel": 3})").WaitForExit(0));
  ASSERT_TRUE(WaitUntil([&] { return ListNodesThatRanHook("reload", "T2").size() >= 2; }));
  WaitForReconcile();
  EXPECT_THAT(ListSlotHolders(), SizeIs(2));
  for (const std::string& id : ListNodes()) ResetHook(id, "reload");
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

}  // namespace
}  // namespace lockstep::test
