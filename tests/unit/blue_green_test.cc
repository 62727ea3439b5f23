// Blue-green swaps, with `Reconcile` as the leader and the agent's decision functions as the nodes.
#include <gmock/gmock.h>

#include <ranges>

#include "agent/routing/compose.h"
#include "agent/store/formats.h"
#include "agent/swap/standby_decisions.h"
#include "agent/swap/swapper.h"
#include "common/base/error.h"
#include "common/model/routes.h"
#include "common/scheduler/traffic_split.h"
#include "tests/simulation/loops/scheduler.h"
#include "tests/support/test_utils.h"
#include "tests/unit/reconcile_fixture.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Pair;

// Service a calls b, which calls c. Nodes are named "1", "2" and so on, and start on T1.
class BlueGreen : public test::ReconcileTest {
 protected:
  struct AgentState {
    LocalState local{.version = "T1", .gate_phase = GatePhase::kServing};
    SwapProgress progress;
    std::string target;
    bool lacks_memory = false;
    std::string unloadable_version;
  };

  void CreateFleet(int a_size, int b_size, int c_size, double floor = 1) {
    const Spec spec{.dataset = "index",
                    .services = {{"a", {.calls = {"b"}}}, {"b", {.calls = {"c"}}}, {"c", {}}},
                    .min_capacity = floor,
                    .swap_mode = SwapMode::kBlueGreen};
    dataset = {MakeSyntheticDataset(spec, {{"a", a_size}, {"b", b_size}, {"c", c_size}}, "T1")};
    RunPass();
  }

  Spec& GetSpec() { return dataset.spec.value(); }

  void SubmitAndRun(const std::string& version, bool rollback = false) {
    steps.clear();
    SubmitRollout(dataset, {version, version, rollback}, {{{"a", {}}, {"b", {}}, {"c", {}}}});
    RunFleet();
  }

  // Advances the clocks, then alternates a reconcile pass and one step of each agent until nothing
  // changes.
  void RunFleet(Duration elapsed = {}) {
    RunPass(elapsed);
    for (int pass_count = 0; pass_count < 1000; ++pass_count) {
      const Dataset before = dataset;
      const size_t step_count = steps.size();
      for (auto& [name, service] : dataset.services) {
        for (auto& [node, record] : service.nodes) RunAgentStep(name, node, record);
      }
      RunPass();
      lowest_capacity = std::min(lowest_capacity, CountNodes(dataset).ComputeCapacity());
      if (before == static_cast<const Dataset&>(dataset) && steps.size() == step_count) return;
    }
    FAIL() << "the fleet never becomes idle";
  }

  // Returns the ids of the nodes that have run one of `kinds` since the last request, in order.
  [[nodiscard]] std::vector<std::string> ListNodesThatRan(const std::set<SwapStep>& kinds) const {
    std::vector<std::string> ids;
    for (const auto& [id, step] : steps) {
      if (kinds.contains(step)) ids.push_back(id);
    }
    return ids;
  }

  // Returns "VERSION" or "VERSION+STANDBY" for each node of `service`, or of all services.
  [[nodiscard]] std::vector<std::string> ListHeldVersions(const std::string& service = "") const {
    std::vector<std::string> versions;
    for (const auto& [id, agent] : agents) {
      const std::string& standby = agent.local.standby.version;
      if (id.starts_with(service))
        versions.push_back(agent.local.version + (standby.empty() ? "" : "+" + standby));
    }
    return versions;
  }

  [[nodiscard]] double GetTrafficShare(const std::string& version) const {
    return NormalizeShares(dataset.split.shares)[version];
  }

  std::map<std::string, AgentState> agents;             // By node id.
  std::vector<std::pair<std::string, SwapStep>> steps;  // With the node id.
  double lowest_capacity = 1;

 private:
  void RunAgentStep(const std::string& service, const std::string& node, NodeRecord& record) {
    AgentState& agent = agents[MakeNodeId(service, node)];
    LocalState& local = agent.local;
    SwapProgress& progress = agent.progress;
    Assignment assignment{.record = record, .target = dataset.GetTarget(service, record)};
    if (dataset.rollouts.gate_weights.contains(service))
      assignment.gate_weights = dataset.rollouts.gate_weights.at(service);
    progress = ReconcileProgress(progress, std::exchange(agent.target, assignment.target),
                                 assignment, progress.failure.has_value());
    if (NeedsStaging(local, progress, assignment)) progress.staged_version = assignment.target;
    // The memory check runs when the node is granted a slot.
    if (agent.lacks_memory && record.slot) progress.drain_reason = "it lacks memory";
    progress.needs_drain = progress.awaits_resources =
        agent.lacks_memory && !progress.drain_reason.empty() && !local.Holds(assignment.target);
    if (record.has_in_place_slot()) progress.awaits_resources = false;

    const SwapStep step = GetNextStep(local, progress, assignment);
    if (step != SwapStep::kNone) steps.emplace_back(MakeNodeId(service, node), step);
    if (step == SwapStep::kLoad && local.standby.version == agent.unloadable_version) {
      progress.failure = {local.standby.version, "the load hook exited with 1"};
    } else if (step != SwapStep::kNone) {
      local = ApplyStep(step, local, assignment);
      progress = ApplyStep(step, progress, assignment);
    }
    record = AdvanceNodeRecord(record, local, progress, /*holds_lock=*/true);
  }
};

TEST_F(BlueGreen, RollsOutSingleNodeServicesAtFullCapacity) {
  CreateFleet(1, 1, 1);
  SubmitAndRun("T2");
  EXPECT_EQ(dataset.rollouts.updated_version, "T2");
  EXPECT_EQ(lowest_capacity, 1);
  EXPECT_THAT(ListNodesThatRan({SwapStep::kDrain}), IsEmpty());
  EXPECT_THAT(ListNodesThatRan({SwapStep::kOpenStandby}), ElementsAre("c/1", "b/1", "a/1"));
  EXPECT_THAT(dataset.split.shares, ElementsAre(Pair("T2", 1)));
}

TEST_F(BlueGreen, ServesThePreviousVersionForRetainPreviousAndThenClosesItCallersFirst) {
  CreateFleet(1, 1, 1);
  SubmitAndRun("T2");
  RunFleet(GetSpec().retain_previous - 1s);
  EXPECT_THAT(ListHeldVersions(), Each("T2+T1"));
  EXPECT_TRUE(GetNode("a", "1").Serves("T1"));

  steps.clear();
  RunFleet(1s);
  EXPECT_THAT(ListHeldVersions(), Each("T2"));
  EXPECT_THAT(ListNodesThatRan({SwapStep::kCloseStandby, SwapStep::kDrainStandby}),
              ElementsAre("a/1", "a/1", "b/1", "b/1", "c/1", "c/1"));
}

TEST_F(BlueGreen, InAMixedDatasetLoadsFirstAndOnlyTheDrainingServiceLimitsCapacity) {
  CreateFleet(1, 4, 3, /*floor=*/0.75);
  GetSpec().services.at("b").blue_green = false;
  SubmitAndRun("T2");
  EXPECT_EQ(dataset.rollouts.updated_version, "T2");
  EXPECT_EQ(lowest_capacity, 0.75);
  EXPECT_THAT(ListNodesThatRan({SwapStep::kLoad, SwapStep::kDrain}),
              ElementsAre("a/1", "c/1", "c/2", "c/3", "b/1", "b/2", "b/3", "b/4"));
  EXPECT_THAT(ListHeldVersions("a"), Each("T2+T1"));
  EXPECT_FALSE(GetNode("a", "1").Serves("T1")) << "b no longer serves T1";

  SubmitAndRun("T1", /*rollback=*/true);
  EXPECT_THAT(ListHeldVersions(), Each("T1"));
  EXPECT_THAT(ListNodesThatRan({SwapStep::kLoad}), IsEmpty());
  EXPECT_EQ(lowest_capacity, 0.75);
}

TEST_F(BlueGreen, GivesTheTargetTenPercentUntilTheAnalysisHasAVerdict) {
  CreateFleet(2, 2, 2);
  GetNode("a", "1").counts_requests = true;
  SubmitAndRun("T2");
  EXPECT_THAT(ListHeldVersions(), Each("T1+T2"));
  EXPECT_THAT(GetTrafficShare("T2"), DoubleNear(0.1, 1e-9));
  EXPECT_THAT(dataset.rollouts.gate_weights.at("a").at("T2"), DoubleNear(0.1, 1e-9));

  assessment.verdict = Verdict::kNoWorse;
  RunFleet();
  EXPECT_EQ(dataset.rollouts.updated_version, "T2");
}

TEST_F(BlueGreen, AWorseVerdictRemovesTheTargetsTrafficInOnePass) {
  CreateFleet(1, 1, 1);
  GetNode("a", "1").counts_requests = true;
  SubmitAndRun("T2");
  assessment.verdict = Verdict::kWorse;
  RunPass();
  EXPECT_THAT(dataset.rollouts.gate_weights.at("a"), ElementsAre(Pair("T1", 1)));
  RunFleet();
  EXPECT_THAT(ListHeldVersions(), Each("T1"));
}

TEST_F(BlueGreen, BelowTheFloorTheTargetGetsOnlyWhatTheStableVersionCannotTake) {
  CreateFleet(4, 4, 4);
  GetNode("a", "1").counts_requests = true;
  SubmitAndRun("T2");
  agents.at("c/1").local.standby = {};
  agents.at("c/1").local.version = "T2";
  RunFleet();
  EXPECT_THAT(GetTrafficShare("T2"), DoubleNear(0.25, 1e-9));
}

TEST_F(BlueGreen, MaxWaitDoesNotRunDuringAPause) {
  CreateFleet(1, 1, 1);
  GetNode("a", "1").counts_requests = true;
  SubmitAndRun("T2");
  dataset.rollouts.paused.emplace();
  RunFleet();
  RunFleet(1min);
  dataset.rollouts.paused.reset();
  RunFleet();
  EXPECT_THAT(GetTrafficShare("T2"), DoubleNear(0.1, 1e-9));
}

TEST_F(BlueGreen, ASuspiciousTargetIsAnalysedForLongerThanMaxWait) {
  CreateFleet(1, 1, 1);
  GetNode("a", "1").counts_requests = true;
  assessment.is_suspicious = true;
  SubmitAndRun("T2");
  RunFleet(59s);
  EXPECT_THAT(GetTrafficShare("T2"), DoubleNear(0.1, 1e-9));
  RunFleet(1s);
  EXPECT_EQ(dataset.rollouts.updated_version, "T2");
}

TEST_F(BlueGreen, AJoinerLoadsTheStableVersionFirstUntilTrafficHasShifted) {
  CreateFleet(2, 2, 2);
  GetNode("a", "1").counts_requests = true;
  SubmitAndRun("T2");
  dataset.services.at("b").nodes["3"];
  dataset.services.at("b").present["3"];
  agents["b/3"].local = {};
  RunFleet();
  EXPECT_THAT(ListHeldVersions("b"), ElementsAre("T1+T2", "T1+T2", "T1+T2"));
}

TEST_F(BlueGreen, AStepLoadsOnlyItsNodesAndWorksForASingleNodeService) {
  CreateFleet(1, 4, 2);
  GetSpec().steps = {{.to = {1}, .hold = 1s, .traffic = 0.05},
                     {.to = {.fraction = 0.5}, .hold = 1s}};
  SubmitAndRun("T2");
  EXPECT_THAT(ListHeldVersions("a"), ElementsAre("T1+T2"));
  EXPECT_THAT(ListHeldVersions("b"), ElementsAre("T1+T2", "T1", "T1", "T1"));
  EXPECT_THAT(GetTrafficShare("T2"), DoubleNear(0.05, 1e-9));

  RunFleet(1s);
  EXPECT_THAT(ListHeldVersions("b"), ElementsAre("T1+T2", "T1+T2", "T1", "T1"));
  EXPECT_THAT(GetTrafficShare("T2"), DoubleNear(0.5, 1e-9));

  RunFleet(1s);
  EXPECT_EQ(dataset.rollouts.updated_version, "T2");
  EXPECT_EQ(lowest_capacity, 1);
}

TEST_F(BlueGreen, ARollbackDuringRetentionShiftsTrafficInOnePassAndLoadsNothing) {
  CreateFleet(2, 2, 2);
  SubmitAndRun("T2");
  steps.clear();
  SubmitRollout(dataset, {"rollback", "T1", true}, {{{"a", {}}, {"b", {}}, {"c", {}}}});
  RunPass();
  for (const auto& [service, weights] : dataset.rollouts.gate_weights)
    EXPECT_THAT(weights, ElementsAre(Pair("T1", 1))) << service;

  RunFleet();
  EXPECT_EQ(dataset.rollouts.updated_version, "T1");
  EXPECT_THAT(ListNodesThatRan({SwapStep::kLoad, SwapStep::kDrain}), IsEmpty());
  EXPECT_THAT(ListHeldVersions(), Each("T1"));
}

TEST_F(BlueGreen, ARollbackLoadsARetainedVersionAgainIfItIsDown) {
  CreateFleet(1, 1, 1);
  SubmitAndRun("T2");
  agents.at("a/1").progress.standby_down = true;
  RunFleet();
  SubmitAndRun("T1", /*rollback=*/true);
  EXPECT_THAT(ListNodesThatRan({SwapStep::kLoad}), ElementsAre("a/1"));
}

TEST_F(BlueGreen, AFurtherRolloutFirstUnloadsTheRetainedVersion) {
  CreateFleet(1, 1, 1);
  SubmitAndRun("T2");
  SubmitAndRun("T3");
  const auto unload = std::ranges::find(steps, std::pair(std::string("c/1"), SwapStep::kUnload));
  const auto load = std::ranges::find(steps, std::pair(std::string("c/1"), SwapStep::kLoad));
  EXPECT_TRUE(unload < load);
  EXPECT_THAT(ListHeldVersions(), Each("T3+T2"));
  EXPECT_EQ(lowest_capacity, 1);
}

TEST_F(BlueGreen, AVersionThatFailsToLoadIsRolledBackWithoutReachingACaller) {
  CreateFleet(1, 1, 1);
  agents["b/1"].unloadable_version = "T2";
  SubmitAndRun("T2");
  ASSERT_NE(dataset.rollouts.FindResult("T2"), nullptr);
  EXPECT_THAT(dataset.rollouts.FindResult("T2")->text(), HasSubstr("was rolled back: b/1 failed"));
  EXPECT_THAT(ListNodesThatRan({SwapStep::kOpenStandby}), Each("c/1"));
  EXPECT_THAT(ListHeldVersions(), Each("T1"));
  EXPECT_EQ(lowest_capacity, 1);
}

TEST_F(BlueGreen, ANodeWithoutMemoryDrainsIfTheFloorAllows) {
  CreateFleet(1, 2, 1, /*floor=*/0.5);
  agents["b/2"].lacks_memory = true;
  SubmitAndRun("T2");
  EXPECT_EQ(dataset.rollouts.updated_version, "T2");
  EXPECT_THAT(ListNodesThatRan({SwapStep::kDrain}), ElementsAre("b/2"));
  EXPECT_EQ(lowest_capacity, 0.5);
}

TEST_F(BlueGreen, ANodeWithoutMemoryWaitsIfDrainingWouldBreakTheFloor) {
  CreateFleet(1, 2, 1);
  agents["b/2"].lacks_memory = true;
  SubmitAndRun("T2");
  EXPECT_THAT(ListHeldVersions("b"), ElementsAre("T1+T2", "T1"));
  EXPECT_THAT(ExplainInfeasibility(dataset, dataset.rollouts.active.value()).value_or(""),
              HasSubstr("b/2 must drain, because it lacks memory"));

  agents["b/2"].lacks_memory = false;
  RunFleet();
  EXPECT_EQ(dataset.rollouts.updated_version, "T2");
  EXPECT_EQ(lowest_capacity, 1);
}

TEST_F(BlueGreen, ARolloutOfAnOverlappingDatasetEndsTheRetention) {
  CreateFleet(1, 1, 1);
  SubmitAndRun("T2");
  overlapping_datasets.active_dataset = "model";
  RunFleet();
  EXPECT_THAT(ListHeldVersions(), Each("T2"));
}

TEST_F(BlueGreen, ADirtyNodeWhoseSlotIsRetargetedToItsOwnVersionReloadsIt) {
  CreateFleet(1, 1, 1);
  agents["a/1"].local = {.version = "T1", .dirty = true};
  GetNode("a", "1").slot = {.version = "T1", .started = true, .mode = SwapMode::kBlueGreen};
  RunFleet();
  EXPECT_THAT(ListNodesThatRan({SwapStep::kLoad}), IsEmpty());
  EXPECT_THAT(ListNodesThatRan({SwapStep::kReload}), ElementsAre("a/1"));
  EXPECT_TRUE(GetNode("a", "1").Serves("T1"));
}

TEST_F(BlueGreen, UnloadsTheStableVersionIfItIsAStandbyThatBlocksTheRollout) {
  CreateFleet(1, 1, 1);
  SubmitAndRun("T2");
  // As after a failed rollback to T1.
  dataset.rollouts.good_versions = {"T1"};
  dataset.rollouts.active = Rollout{.id = "T3", .version = "T3"};
  RunFleet();
  EXPECT_EQ(dataset.rollouts.updated_version, "T3");
}

TEST_F(BlueGreen, TheRefusalForASingleDrainingNodeSuggestsTheMode) {
  CreateFleet(2, 1, 2);
  GetSpec().services.at("b").blue_green = false;
  EXPECT_THAT(ExplainInfeasibility(dataset, {.version = "T2"}).value_or(""),
              testing::EndsWith(R"("blue-green", a service of one node keeps full capacity)"));
}

// A Swapper that serves T1 and has T2 as its open standby. The fixture is also its disk, its data
// plane and its hooks, which all succeed after `hook_duration`.
class StandbySwapper : public testing::Test, Store, DataPlane, HookRunner {
 protected:
  void Advance() {
    swapper.SetAssignment(assignment, /*is_failure_reported=*/false);
    do {
      swapper.Advance();
    } while (scheduler.RunNext(scheduler.now()));
  }

  LocalState saved_state{
      .version = "T1", .gate_phase = GatePhase::kServing, .standby = {"T2", StandbyPhase::kOpen}};
  std::string current_version = "T1";
  RoutingConfig applied_config;
  bool is_save_failing = false;
  bool has_old_requests = false;
  bool is_service_down = false;
  Duration hook_duration{};
  std::vector<std::string> hook_calls;
  Assignment assignment{
      .record = {{.version = "T1", .phase = Phase::kServing, .standby = saved_state.standby},
                 {.allowed_version = "T1", .allowed_standby = "T2"}},
      .target = "T2",
      .drain_timeout = 1min};
  sim::Scheduler scheduler{1};
  sim::SimLoop loop{scheduler, "agent"};
  RoutingPublisher publisher{*this};
  Swapper swapper{loop,
                  *this,
                  *this,
                  publisher,
                  {"index", "a", "1"},
                  {.actions = {{Hook::kLoad, "true"}, {Hook::kUnload, "true"}}},
                  [] {}};

 private:
  LocalState Load() override { return saved_state; }
  void Save(const LocalState& state) override {
    if (is_save_failing) ThrowFailure("cannot write state.json");
    saved_state = state;
  }
  void Stage(const std::string& /*version*/, const Artifact& /*artifact*/,
             StageOperation /*operation*/,
             std::function<void(const StageResult&)> /*done*/) override {}
  void CancelStage() override {}
  [[nodiscard]] FetchProgress GetProgress() const override { return {}; }
  [[nodiscard]] uint64_t GetFreeBytes() const override { return 0; }
  [[nodiscard]] std::vector<std::string> ListVersions() const override { return {}; }
  void RemoveOldVersions(std::vector<std::string> /*versions*/, bool /*clear_staging*/,
                         Task done) override {
    loop.Post(std::move(done));
  }
  std::string GetCurrentVersion() override { return current_version; }
  void SwitchSymlink(const std::string& version) override { current_version = version; }
  [[nodiscard]] std::string GetVersionPath(const std::string& version) const override {
    return version;
  }
  [[nodiscard]] std::string GetHookOutputPath() const override { return ""; }

  [[nodiscard]] const RoutingConfig& routing_config() const override { return applied_config; }
  void Apply(const RoutingConfig& config) override { applied_config = config; }
  [[nodiscard]] uint64_t sequence() const override { return 1; }
  bool HasConverged(uint64_t /*sequence*/) override { return !has_old_requests; }
  [[nodiscard]] bool IsServiceDown() const override { return is_service_down; }
  [[nodiscard]] std::string DescribeFailure() const override {
    return is_service_down ? "as its service refuses connections" : "";
  }

  Subscription Run(const HookCall& call, std::function<void(HookResult)> done) override {
    hook_calls.push_back(call.name + " " + call.variables.at("VERSION"));
    return loop.RunAfter(hook_duration, [callback = std::move(done)] { callback({}); });
  }
};

TEST_F(StandbySwapper, APromotionThatCannotBeSavedStillMatchesTheSymlink) {
  assignment.gate_weights = {{"T2", 1}};
  is_save_failing = true;
  Advance();
  EXPECT_EQ(current_version, "T2");
  EXPECT_EQ(swapper.local().version, "T2");
  EXPECT_EQ(swapper.progress().failure, std::nullopt);
}

TEST_F(StandbySwapper, UnloadsAnotherFleetsStandbyOnceItsRequestsHaveEnded) {
  swapper.ApplyMembership(Membership::kForeignData);
  assignment.record.failure = {"T2", "the verify hook exited with 1"};
  has_old_requests = true;
  Advance();
  EXPECT_THAT(hook_calls, IsEmpty());

  has_old_requests = false;
  Advance();
  EXPECT_THAT(hook_calls, ElementsAre("unload T2"));
  EXPECT_EQ(saved_state.standby, Standby());
}

TEST_F(StandbySwapper, ReportsAnOutageWhileAHookOfTheStandbyRuns) {
  assignment.target = "T1";
  assignment.record.allowed_standby.clear();
  assignment.record.unload_version = "T2";
  hook_duration = 1min;
  Advance();
  ASSERT_THAT(hook_calls, ElementsAre("unload T2"));

  is_service_down = true;
  Advance();
  EXPECT_TRUE(swapper.progress().service_down);
}

TEST(StandbyRecovery, UnloadsAStandbyThatOnlyTheRoutingConfigNames) {
  const RoutingConfig config{.outbound_versions = {{"index", "T2"}, {"model", "M1"}},
                             .standby_outbound_versions = {{"index", "T1"}, {"model", "M1"}}};
  EXPECT_EQ(RecoverStandby({.version = "T2"}, config, "index").standby,
            (Standby{"T1", StandbyPhase::kUnloading}));
  EXPECT_EQ(RecoverStandby({}, config, "model").standby, Standby());
  const LocalState intact{.version = "T2", .standby = {"T1", StandbyPhase::kOpen}};
  EXPECT_EQ(RecoverStandby(intact, config, "index"), intact);
}

TEST_F(BlueGreen, StoredFormatsKeepTheStandby) {
  CreateFleet(1, 1, 1);
  GetSpec().services.at("c").blue_green = true;
  GetSpec().retain_previous = 90s;
  SubmitAndRun("T2");
  EXPECT_EQ(Decode<Spec>(Encode(GetSpec())), GetSpec());
  EXPECT_EQ(Decode<Rollouts>(Encode(dataset.rollouts)).gate_weights, dataset.rollouts.gate_weights);

  NodeRecord record = GetNode("b", "1");
  record.address = "host:1";
  const RoutePage page{{{"1", MakeRouteEntry(record, /*present=*/true)}}};
  EXPECT_EQ(Decode<RoutePage>(Encode(page)).nodes.at("1").standby_version, "T1");
  record.slot = {.version = "T3", .mode = SwapMode::kBlueGreen};
  record.needs_drain = true;
  record.drain_reason = "it lacks memory";
  record.unload_version = "T1";
  EXPECT_EQ(Decode<NodeRecord>(Encode(record)), record);

  const test::TempDirectory directory;
  LocalState& local = agents.at("b/1").local;
  local.standby_digest = "sha256:1";
  WriteLocalState(directory / "state.json", local);
  EXPECT_EQ(ReadLocalState(directory / "state.json"), local);

  const RoutingConfig config =
      ComposeRoutingConfig({{{"index", {"T2", true, "T1", true}}},
                            {{"index",
                              {.has_stable_version = true,
                               .callees = {{"b", page}},
                               .gate_weights = {{"T1", 0.25}, {"T2", 0.75}}}}}});
  EXPECT_EQ(config.gate.standby_share, 0.25);
  EXPECT_EQ(DecodeRoutingConfig(EncodeRoutingConfig(config)), config);
}

}  // namespace
}  // namespace lockstep
