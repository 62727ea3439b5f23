#include <gmock/gmock.h>
#include <unistd.h>

#include "agent/config.h"
#include "agent/routing/compose.h"
#include "agent/swap/abort_grace.h"
#include "agent/swap/swap_decisions.h"
#include "common/runtime/asio_loop.h"
#include "common/runtime/system_hook_runner.h"
#include "tests/support/input_error.h"
#include "tests/support/test_utils.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using test::CaptureInputError;
using testing::ElementsAre;
using testing::HasSubstr;

TEST(AgentConfig, FlagsOverrideTheFileAndADatasetOverridesFileDefaults) {
  const test::TempDirectory directory;
  test::WriteTestFile(directory / "agent.json",
                      R"({"service": "a", "node": "a1", "data_dir": "data",
    "reload": "shared", "health": "shared", "health_timeout": "5s",
    "datasets": {"index": {"reload": "own"}, "model": {}}})");
  const AgentConfig config = ReadConfig(
      {.config_file = directory / "agent.json", .values = {{"node", "a2"}, {"health", "flag"}}});
  EXPECT_EQ(config.node, "a2");
  EXPECT_EQ(config.data_dir, directory / "data");
  EXPECT_EQ(config.datasets.at("index").hooks.actions.at(Hook::kReload), "own");
  EXPECT_EQ(config.datasets.at("model").hooks.actions.at(Hook::kReload), "shared");
  EXPECT_EQ(config.datasets.at("index").hooks.actions.at(Hook::kHealth), "flag");
  EXPECT_EQ(config.datasets.at("index").hooks.health_timeout, 5s);
}

TEST(AgentConfig, MemberInitializersEqualTheParsersDefaults) {
  const test::TempDirectory directory;
  const AgentConfig config =
      ReadConfig({.datasets = {"index"},
                  .values = {{"service", "a"}, {"node", "a1"}, {"data_dir", directory / "data"}}});
  const HookSettings& hooks = config.datasets.at("index").hooks;
  EXPECT_EQ(hooks.timeout, HookSettings().timeout);
  EXPECT_EQ(hooks.health_timeout, HookSettings().health_timeout);
  EXPECT_EQ(hooks.health_interval, HookSettings().health_interval);
  EXPECT_EQ(config.access.stall_timeout, SourceAccess().stall_timeout);
  EXPECT_EQ(config.access.stream_count, SourceAccess().stream_count);
  EXPECT_EQ(config.proxy.program, ProxySettings().program);
  EXPECT_EQ(config.proxy.threads, ProxySettings().threads);
}

TEST(AgentConfig, SettleTimeDefaultsOnlyForAReloadCommandOnARoutedNode) {
  const auto get_settle_time = [](decltype(AgentFlags::values) values) {
    values.insert({{"service", "a"}, {"node", "a1"}, {"data_dir", "data"}});
    const AgentConfig config = ReadConfig({.datasets = {"index"}, .values = values});
    return config.datasets.at("index").hooks.settle_time.value_or(0ms);
  };
  EXPECT_EQ(get_settle_time({{"reload", "true"}, {"address", "h:1"}}), 500ms);
  EXPECT_EQ(get_settle_time({{"reload", "true"}}), 0ms);
  EXPECT_EQ(get_settle_time({{"reload", "http://h:2/"}, {"address", "h:1"}}), 0ms);
  EXPECT_EQ(get_settle_time({{"reload", "true"}, {"address", "h:1"}, {"settle_time", "0"}}), 0ms);
}

TEST(AbortGraceTimer, StartsAgainWhenAServiceThatHungDuringItRecovers) {
  const Instant abort_time{1h};
  for (const Duration hang_start : {29s, 31s}) {
    AbortGraceTimer timer;
    timer.Observe(abort_time, /*is_service_hung=*/true, 30s, abort_time + hang_start);
    timer.Observe(abort_time, /*is_service_hung=*/false, 30s, abort_time + 100s);
    EXPECT_EQ(timer.GetRemaining(30s, abort_time + 110s), hang_start < 30s ? 20s : -80s);
  }
}

TEST(AgentConfig, ParsesSourceAccessSettings) {
  const test::TempDirectory directory;
  test::WriteTestFile(directory / "ca.pem", "");
  test::WriteTestFile(directory / "agent.json",
                      R"({"service": "a", "node": "a1", "data_dir": "data",
    "dataset": "index", "max_bandwidth": "8Mbit/s", "fetch_streams": 3, "stall_timeout": "5s",
    "ca_file": "ca.pem", "fetch": "copy", "s3": {"endpoint": "http://127.0.0.1:1",
    "access_key_id": "id", "secret_access_key": "key"}})");
  const AgentConfig config = ReadConfig({.config_file = directory / "agent.json"});
  EXPECT_EQ(config.access.throttle->rate(), 1'000'000);
  EXPECT_EQ(config.access.stream_count, 3);
  EXPECT_EQ(config.access.stall_timeout, 5s);
  EXPECT_EQ(config.access.ca_file, directory / "ca.pem");
  EXPECT_EQ(config.access.s3.secret_access_key, "key");
  EXPECT_EQ(config.access.s3.session_token, "");
  EXPECT_EQ(config.datasets.at("index").hooks.actions.at(Hook::kFetch), "copy");
}

TEST(AgentConfig, ErrorsNameTheLocationAndTheCause) {
  const auto get_error = [](const std::string& key, const std::string& value) {
    AgentFlags flags{.datasets = {"index"}, .values = {{"service", "a"}, {"data_dir", "d"}}};
    flags.values[key] = value;
    return CaptureInputError([&] { ReadConfig(flags); });
  };
  EXPECT_THAT(get_error("node", "a/1"), HasSubstr("--node: \"a/1\" is not a safe node name"));
  EXPECT_THAT(get_error("data_dir", ""), HasSubstr("give --data-dir"));
  EXPECT_THAT(get_error("address", "0.0.0.0:80"), HasSubstr("callers cannot reach"));
  EXPECT_THAT(get_error("backend", "8080"), HasSubstr("--backend needs --address"));
  EXPECT_THAT(get_error("backend", "a\nb:1"), HasSubstr("is not an address"));
  EXPECT_THAT(get_error("shard", "-1"), HasSubstr("--shard: \"-1\" is not a whole number"));
  EXPECT_THAT(get_error("adopt", "T1="), HasSubstr("names no directory"));
  EXPECT_THAT(get_error("reload", " "), HasSubstr("--reload: the hook is empty"));
  EXPECT_THAT(get_error("health", "http://host:port/"),
              HasSubstr("--health: the URL is malformed"));
  EXPECT_THAT(get_error("max_bandwidth", "50M"),
              HasSubstr("--max-bandwidth: \"50M\" is not a rate with a valid unit"));
  EXPECT_THAT(get_error("fetch_streams", "0"), HasSubstr("--fetch-streams: "));
  EXPECT_THAT(get_error("stall_timeout", "0s"), HasSubstr("--stall-timeout: "));
  EXPECT_THAT(get_error("ca_file", "missing.pem"), HasSubstr("cannot read the certificates"));
  EXPECT_THAT(get_error("health_timeout", "5"),
              HasSubstr("--health-timeout: \"5\" is not a duration"));

  const test::TempDirectory directory;
  test::WriteTestFile(directory / "agent.json", R"({"datasets": {"index": {"relaod": "x"}}})");
  EXPECT_THAT(CaptureInputError([&] { ReadConfig({.config_file = directory / "agent.json"}); }),
              HasSubstr(R"(datasets.index: unknown key "relaod"; did you mean "reload"?)"));
}

TEST(ContainsLabel, MatchesAVersionOnlyAsAWholeLabel) {
  for (const char* matching_text :
       {"T1", "on T1.", R"({"index":"T1"})", "versions/T1\n", "index:T1", "T10 T1"}) {
    EXPECT_TRUE(ContainsLabel(matching_text, "T1")) << matching_text;
  }
  for (const char* other_text : {"", "T10", "T1.2", "T1-fix", "old-T1", "XT1", "T1:30"}) {
    EXPECT_FALSE(ContainsLabel(other_text, "T1")) << other_text;
  }
}

class HookExecution : public testing::Test {
 protected:
  HookResult RunAction(const std::string& action, Duration timeout = test::kWaitTimeout) {
    std::optional<HookResult> result;
    const Subscription subscription =
        hooks.Run({"reload", action, timeout, {{"VERSION", "$(x); y"}}},
                  [&](const HookResult& hook_result) { result = hook_result; });
    loop.RunUntil([&] { return result.has_value(); });
    return result.value();
  }

  test::TempDirectory directory;
  AsioLoop loop;
  SystemHookRunner hooks{loop, directory.path()};
};

TEST_F(HookExecution, PassesVariablesUnexpandedAndReturnsTheOutputTail) {
  const HookResult result = RunAction("seq 100; echo \"$LOCKSTEP_VERSION\" >&2; exit 3");
  EXPECT_EQ(result.error_message, "exited with 3");
  EXPECT_THAT(result.output,
              testing::AllOf(testing::StartsWith("82\n"), testing::EndsWith("100\n$(x); y")));
}

TEST_F(HookExecution, InheritsNoFileDescriptors) {
  const Fd inheritable(::dup(STDERR_FILENO));
  EXPECT_EQ(RunAction(fmt::format("test ! -e /proc/$$/fd/{}", inheritable.get())).error_message,
            "");
}

TEST_F(HookExecution, KillsAHookAtItsTimeout) {
  EXPECT_EQ(RunAction("sleep 600", 50ms).error_message, "timed out after 50ms");
}

TEST_F(HookExecution, AUrlHookFailsWhenTheConnectionIsRefused) {
  const test::ReservedPort port;
  EXPECT_THAT(RunAction("http://" + port.address() + "/reload").error_message,
              HasSubstr("got no answer"));
}

TEST(SwapDecisions, ASlotStartsOnlyWhenWithdrawnLockedAndStaged) {
  const LocalState serving{.version = "T1", .gate_phase = GatePhase::kServing};
  const auto is_slot_started = [&](bool is_withdrawal_complete, bool holds_lock,
                                   const char* staged) {
    const NodeRecord record{
        {}, {}, {.slot = Slot{"T2"}, .withdrawal = Withdrawal{1, is_withdrawal_complete}}};
    return AdvanceNodeRecord(record, serving, {.staged_version = staged}, holds_lock)
        .slot.value()
        .started;
  };
  EXPECT_TRUE(is_slot_started(true, true, "T2"));
  EXPECT_FALSE(is_slot_started(false, true, "T2"));
  EXPECT_FALSE(is_slot_started(true, false, "T2"));
  EXPECT_FALSE(is_slot_started(true, true, "T3"));
}

TEST(SwapDecisions, ARefusedCommitLeavesTheGateClosedAndSwapsAgain) {
  const LocalState swapped{.version = "T2"};
  Assignment assignment{{{.dirty = true},
                         {.allowed_version = "T2"},
                         {.slot = Slot{.version = "T2", .started = true}}}};
  EXPECT_EQ(GetNextStep(swapped, {}, assignment), SwapStep::kNone);
  assignment.record.slot->version = assignment.record.allowed_version = "T1";
  EXPECT_EQ(GetNextStep(swapped, {}, assignment), SwapStep::kMarkDirty);
  EXPECT_TRUE(AdvanceNodeRecord(assignment.record, swapped, {}, true).slot);
}

TEST(SwapDecisions, UndrainWaitsForTheNodesOtherDatasetsWithoutHoldingASlot) {
  const LocalState opening{.version = "T1", .gate_phase = GatePhase::kOpening};
  const Assignment assignment{{{.version = "T1"}, {.allowed_version = "T1"}}};
  EXPECT_EQ(GetNextStep(opening, {}, assignment), SwapStep::kUndrain);
  EXPECT_EQ(GetNextStep(opening, {.unavailable = true}, assignment), SwapStep::kNone);
  const NodeRecord report =
      AdvanceNodeRecord(assignment.record, opening, {.unavailable = true}, false);
  EXPECT_FALSE(report.is_opening() || report.is_in_service());
}

TEST(SwapDecisions, ANodeWithNoAllowedVersionClosesOnlyOnceItIsWithdrawn) {
  const LocalState serving{.version = "T1", .gate_phase = GatePhase::kServing};
  Assignment assignment{{{.version = "T1", .phase = Phase::kServing}}};
  EXPECT_EQ(GetNextStep(serving, {}, assignment), SwapStep::kNone);
  assignment.record.withdrawal = {1, true};
  EXPECT_EQ(GetNextStep(serving, {}, assignment), SwapStep::kClose);
}

TEST(SwapDecisions, ANodeWhoseStateWasDeletedDrainsTheRequestsThatItMayHave) {
  const Versions versions{{"index", "T1"}};
  for (const RoutingConfig& config :
       {RoutingConfig{.gate = {true, versions}}, RoutingConfig{.outbound_versions = versions}})
    EXPECT_EQ(GetNextStep(RecoverDeletedState(config, "index").value(), {}, {}), SwapStep::kDrain);
  EXPECT_FALSE(RecoverDeletedState({}, "index"));
}

TEST(SwapDecisions, TheDirtyFlagKeepsTheGateClosedOnAnAllowedVersion) {
  EXPECT_EQ(GetNextStep({.version = "T1", .dirty = true}, {}, {{{}, {.allowed_version = "T1"}}}),
            SwapStep::kNone);
  EXPECT_EQ(GetNextStep({.version = "T1"}, {}, {{{}, {.allowed_version = "T1"}}}), SwapStep::kOpen);
}

RoutingInputs MakeTwoDatasetInputs() {
  const auto make_dataset_routes = [](const char* version, RouteState state) {
    return DatasetRoutes{true, true, {{"b", {{{"b1", {"host:1", version, state}}}}}}};
  };
  return {{{"index", {"T1", true}}, {"model", {"M1", true}}},
          {{"index", make_dataset_routes("T1", RouteState::kServing)},
           {"model", make_dataset_routes("M1", RouteState::kWithdrawn)}}};
}

TEST(ComposeRoutingConfig, ANodeIsUnavailableWhileAnyOfItsDatasetsIs) {
  RoutingInputs inputs = MakeTwoDatasetInputs();
  EXPECT_EQ(ComposeRoutingConfig(inputs).gate,
            (GateState{true, {{"index", "T1"}, {"model", "M1"}}, {"index", "model"}}));
  EXPECT_THAT(ComposeRoutingConfig(inputs).routes.at("b"),
              ElementsAre(Route{
                  "b1", "host:1", {{"index", "T1"}, {"model", "M1"}}, RouteState::kWithdrawn}));
  inputs.gates["model"].open = false;
  EXPECT_FALSE(ComposeRoutingConfig(inputs).gate.open);
}

TEST(ComposeRoutingConfig, ADatasetsFirstRolloutClosesNothing) {
  RoutingInputs inputs = MakeTwoDatasetInputs();
  inputs.routes_by_dataset["model"].has_stable_version = inputs.gates["model"].open = false;
  const RoutingConfig routing_config = ComposeRoutingConfig(inputs);
  EXPECT_EQ(routing_config.gate, (GateState{true, {{"index", "T1"}, {"model", ""}}, {"index"}}));
  EXPECT_THAT(
      routing_config.routes.at("b"),
      ElementsAre(Route{"b1", "host:1", {{"index", "T1"}, {"model", ""}}, RouteState::kServing}));
}

TEST(ComposeRoutingConfig, ARestartWithoutZooKeeperGivesTheSameRoutingConfig) {
  const RoutingConfig before = ComposeRoutingConfig(MakeTwoDatasetInputs());
  RoutingInputs inputs = MakeTwoDatasetInputs();
  for (auto& [dataset, dataset_routes] : inputs.routes_by_dataset)
    dataset_routes = ExtractDatasetRoutes(before, dataset);
  EXPECT_EQ(ComposeRoutingConfig(inputs), before);
}

}  // namespace
}  // namespace lockstep
