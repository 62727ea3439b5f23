// Commands and settings in queue order, and other datasets and lock users on the same service.
#include "tests/integration/programs/queue_fixture.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

namespace lockstep::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

TEST_F(QueueRollout, ApplyRefusesWhatNeedsACoordinator) {
  const std::string queue_order_field = R"("order": "queue")";
  EXPECT_TRUE(ApplySpec(kPairServices, queue_order_field).WaitForExit(2, "services: with"));
  EXPECT_TRUE(ApplySpec(R"("a": {"shards": 2})", queue_order_field).WaitForExit(2, "no shards"));
  for (const auto& [key, value] :
       std::map<std::string, std::string>{{"steps", R"([{"to": 1, "hold": "1m"}])"},
                                          {"windows", R"(["Mon 09:00-17:00 UTC"])"},
                                          {"on_failure", R"("rollback")"},
                                          {"max_failures", "1"}}) {
    EXPECT_TRUE(
        ApplyQueueSpec({}, fmt::format(R"("{}": {})", key, value)).WaitForExit(2, key + ": with"));
  }
  EXPECT_TRUE(ApplyQueueSpec({"exclusive", 2}).WaitForExit(2, "an exclusive lock has one permit"));
  EXPECT_TRUE(ApplyQueueSpec({"fair"}).WaitForExit(2, "sequential"));
  EXPECT_TRUE(ApplySpec(kSingleService, R"("order": "line")").WaitForExit(2, "queue"));
  EXPECT_TRUE(ApplySpec(kSingleService, R"("lock": "exclusive")")
                  .WaitForExit(2, R"(is for "order": "queue")"));
  EXPECT_THAT(ListChildren("/lockstep/specs"), IsEmpty());

  ASSERT_TRUE(ApplyQueueSpec({}, R"("on_failure": "pause", "max_failures": 0)").WaitForExit(0));
  EXPECT_TRUE(StartLockstep({"status"}).WaitForExit(0, "steward: none"));
}

TEST_F(QueueRollout, PausesResumesRollsBackAndKeepsAHistory) {
  ASSERT_NO_FATAL_FAILURE(DeployQueue(3));
  const ChildProcess& rollout = StartRolloutAndBlockFirstReload();
  ASSERT_TRUE(StartLockstep({"pause", "index"}).WaitForExit(0));
  ResetHook("a/a1", "reload");
  ASSERT_TRUE(WaitForHook("a/a1", "undrain", "T2"));
  ASSERT_TRUE(WaitUntil([&] { return ListContenders().empty(); }));
  WaitForReconcile();
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"), ElementsAre("a1"));
  ASSERT_TRUE(RunSuggestedAction(WaitForBlocker("paused")).WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");

  ASSERT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(0, "T1 is live"));
  ExpectAllServe("T1");
  EXPECT_TRUE(StartRollout("T3").WaitForExit(2, "pinned"));
  EXPECT_EQ(GetPeakConcurrency(), 1);

  EXPECT_THAT(ListEvents("pause"), SizeIs(1));
  EXPECT_THAT(ListEvents("resume"), SizeIs(1));
  StringList finished_versions;
  for (const nlohmann::json& event : ListEvents("finish"))
    finished_versions.push_back(event.at("version"));
  EXPECT_THAT(finished_versions, ElementsAre("T1", "T2", "T1"));
  EXPECT_THAT(ListEvents("finish").at(1).at("node_seconds"), SizeIs(3));
}

TEST_F(QueueRollout, ARollbackRetargetsASlotAndRepairsAFailedNode) {
  ASSERT_NO_FATAL_FAILURE(DeployQueue(3));
  const ChildProcess& rollout = StartRolloutAndBlockFirstReload();
  const ChildProcess& rollback = StartLockstep({"rollback", "index"});
  ASSERT_TRUE(WaitForZnodeData("/data/index", "T1"));
  ResetHook("a/a1", "reload");
  ASSERT_TRUE(rollback.WaitForExit(0));
  EXPECT_TRUE(rollout.WaitForExit(1));
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"), ElementsAre("a1"));
  ExpectAllServe("T1");

  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  WriteTestFile(CreateSource("T3") / "a/bad-reload", "");
  ASSERT_TRUE(StartRollout("T3").WaitForExit(1));
  ASSERT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(0, "T1 is live"));
  EXPECT_THAT(ListNodesThatRanHook("drain", "T3"), SizeIs(1));
  EXPECT_EQ(GetPeakConcurrency(), 1);
  ExpectAllServe("T1");
}

TEST_F(QueueRollout, RemovingADeadHolderFreesItsSlot) {
  agent_flags["a/a1"] = kShortSessionFlags;
  ASSERT_NO_FATAL_FAILURE(DeployQueue(4));
  const ChildProcess& rollout = StartRolloutAndBlockFirstReload();
  KillAgent("a/a1");
  ASSERT_TRUE(WaitForSessionExpiry("a/a1"));
  ASSERT_TRUE(StartLockstep({"node", "remove", "a/a1"}).WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(0));
  EXPECT_THAT(ListNodes(), ElementsAre("a/a2", "a/a3", "a/a4"));
  ExpectAllServe("T2");
}

TEST_F(QueueRollout, ADrainedEmbeddedLeaderKeepsLeadingAndThenCatchesUp) {
  ASSERT_NO_FATAL_FAILURE(DeployQueue(4));
  ASSERT_TRUE(StartLockstep({"node", "drain", "a/a4"}).WaitForExit(0));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0, "left out as failed or drained: a/a4"));
  EXPECT_THAT(ListNodesServing("T2"), ElementsAre("a/a1", "a/a2", "a/a3"));
  EXPECT_FALSE(ReadRoutingConfig("a/a4").gate.open);
  ASSERT_TRUE(RunSuggestedAction(WaitForBlocker("drained")).WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/updated/index", "T2"));
  ExpectAllServe("T2");
}

TEST_F(QueueRollout, TheFloorBlocksTheQueueAndLeavesTheLockFreeForMaintenance) {
  ASSERT_NO_FATAL_FAILURE(DeployQueue(4, {.max_parallel = 3}, R"("min_capacity": "75%")"));
  EXPECT_TRUE(StartRollout("T2", {"--min-capacity", "100%"}).WaitForExit(2));
  BlockVerifyHook(ListNodes());
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForZnodeData("/data/index", "T2"));
  StopAgent("a/a1");
  UnblockVerifyHook(ListNodes());
  EXPECT_THAT(WaitForBlocker("min_capacity").nodes, ElementsAre("a/a1"));
  EXPECT_TRUE(StartLockstep({"lock", "a", "--", "true"}).WaitForExit(0));
  WaitForReconcile();
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"), IsEmpty());

  StartAgent("a/a1");
  ASSERT_TRUE(rollout.WaitForExit(0));
  EXPECT_EQ(GetPeakConcurrency(), 1);
  ExpectAllServe("T2");
}

TEST_F(QueueRollout, ANodeJoinsAndTheEmbeddedLeaderLeavesInMidRollout) {
  agent_flags["a/a4"] = {"--leave-on-exit"};
  ASSERT_NO_FATAL_FAILURE(DeployQueue(4, {}, R"("absent_grace": "1h")"));
  const ChildProcess& rollout = StartRolloutAndBlockFirstReload();
  StartAgent("a/a5");
  ASSERT_TRUE(WaitUntilJoined("a/a5"));
  StopAgent("a/a4");
  EXPECT_TRUE(WaitForZnodeData("/data/index/a/a4", "(none)"));
  ResetHook("a/a1", "reload");
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");

  StartAgent("a/a6");
  ASSERT_TRUE(WaitForHook("a/a6", "undrain", "T2"));
  EXPECT_THAT(ListNodesThatRanHook("reload", "T1"), IsEmpty());
}

TEST_F(QueueRollout, AGatewaysRoutesFollowTheSwaps) {
  ASSERT_NO_FATAL_FAILURE(DeployQueue(2, {}, R"("withdraw_timeout": "1h")"));
  ASSERT_TRUE(StartProgram("lockstep-agent", {"--gateway", "--dataset", "index", "--node", "front",
                                              "--data-dir", GetDataDir("/front")})
                  .WaitForOutput("joined"));
  const auto list_routed_nodes = [&] {
    StringList nodes;
    RoutingConfig routing_config = ReadRoutingConfig("/front");
    for (const Route& route : routing_config.routes["a"]) {
      if (route.state == RouteState::kServing) nodes.push_back(route.node);
    }
    return nodes;
  };
  const ChildProcess& rollout = StartRolloutAndBlockFirstReload();
  EXPECT_THAT(list_routed_nodes(), ElementsAre("a2"));
  ResetHook("a/a1", "reload");
  ASSERT_TRUE(rollout.WaitForExit(0));
  EXPECT_TRUE(WaitUntil([&] {
    return list_routed_nodes().size() == 2 &&
           ReadRoutingConfig("/front").shares["index"] == VersionShares{{"T2", 1}};
  }));
}

TEST_F(QueueRollout, OrderAndLockChangeOnlyBetweenRollouts) {
  ASSERT_NO_FATAL_FAILURE(DeployQueue(3));
  const ChildProcess& rollout = StartRolloutAndBlockFirstReload();
  EXPECT_TRUE(ApplySpec(kSingleService).WaitForExit(2, "order:"));
  EXPECT_TRUE(ApplyQueueSpec({"exclusive"}).WaitForExit(2, "lock:"));
  ResetHook("a/a1", "reload");
  ASSERT_TRUE(rollout.WaitForExit(0));

  ASSERT_TRUE(ApplySpec(kSingleService).WaitForExit(0));
  const ChildProcess& coordinated_rollout = StartRollout("T3");
  WaitForBlocker("no_coordinator");
  EXPECT_EQ(ReadZnodeData("/data/index"), "T2");
  coordinator = &StartCoordinator({"--notify", MakeCoordinatorHook("notify")});
  ASSERT_TRUE(coordinated_rollout.WaitForExit(0));
  ExpectAllServe("T3");

  // The coordinator keeps running, and must leave the dataset to its embedded leader.
  ASSERT_TRUE(ApplyQueueSpec({"exclusive"}).WaitForExit(0));
  ASSERT_TRUE(StartRollout("T4").WaitForExit(0));
  EXPECT_TRUE(WaitForHook(kCoordinatorId, "notify", "T4"));
  EXPECT_THAT(coordinator->output(), testing::Not(HasSubstr("rolling out T4")));
  EXPECT_EQ(GetPeakConcurrency(), 1);
  ExpectAllServe("T4");
}

TEST_F(QueueRollout, IsSerializedWithACoordinatedDatasetOnTheSameService) {
  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(kSingleService, "", "model")}).WaitForExit(0));
  ASSERT_TRUE(ApplyQueueSpec().WaitForExit(0));
  StartCoordinator();
  for (const char* id : {"a/a1", "a/a2", "a/a3"}) {
    StartAgent(id, {"--dataset", "model"});
    ASSERT_TRUE(WaitUntilJoined(id) && WaitUntilJoined(id, "model"));
  }
  const auto start_model_rollout = [&](const std::string& version) -> ChildProcess& {
    return StartLockstep(
        {"rollout", "model", "--version", version, "--from", CreateSource(version)});
  };
  ASSERT_TRUE(StartRollout("T1", {"--detach"}).WaitForExit(0));
  ASSERT_TRUE(start_model_rollout("M1").WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/updated/index", "T1"));
  ASSERT_TRUE(WaitUntil([&] { return ListNodesServing("T1").size() == 3; }));
  fs::remove(directory / "journal");

  const ChildProcess& index_rollout = StartRolloutAndBlockFirstReload();
  const ChildProcess& model_rollout = start_model_rollout("M2");
  WaitForBlocker("shared_service", "model");
  BlockHook("a/a2", "verify");
  ResetHook("a/a1", "reload");
  ASSERT_TRUE(index_rollout.WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/data/model", "M2"));
  const ChildProcess& next_index_rollout = StartRollout("T3");
  WaitForBlocker("shared_service");
  ResetHook("a/a2", "verify");
  ASSERT_TRUE(model_rollout.WaitForExit(0));
  ASSERT_TRUE(next_index_rollout.WaitForExit(0));
  EXPECT_EQ(GetPeakConcurrency("health"), 1);
  ExpectAllServe("T3");
}

TEST_F(QueueRollout, StatusShowsTheEmbeddedLeaderHoldersAndWaiters) {
  ASSERT_NO_FATAL_FAILURE(DeployQueue(3));
  const ChildProcess& rollout = StartRolloutAndBlockFirstReload();
  ASSERT_TRUE(WaitUntil([&] { return ListContenders().size() == 3; }));
  const StringList contenders = ListContenders();
  const ChildProcess& job = StartLockstep({"lock", "a", "--", "true"});
  ASSERT_TRUE(job.WaitForOutput("waiting for the lock a"));

  const nlohmann::json status = RunJsonCommand({"status"});
  EXPECT_THAT(status.at("coordinators"), IsEmpty());
  EXPECT_EQ(status.at("datasets").at(0).at("order"), "queue");
  EXPECT_EQ(GetEmbeddedLeader(), "a/a3");
  const nlohmann::json& lock = status.at("locks").at(0);
  EXPECT_EQ(lock.at("name"), "a");
  EXPECT_THAT(lock.at("holders").get<StringList>(), ElementsAre("index a/a1"));
  EXPECT_THAT(lock.at("waiters").get<StringList>(),
              ElementsAre("index " + contenders[1], "index " + contenders[2], HasSubstr("true")));
  const ChildProcess& text_status = StartLockstep({"status", "index"});
  EXPECT_TRUE(text_status.WaitForExit(0, "coordinator: none is needed"));
  EXPECT_TRUE(text_status.WaitForOutput("queue order; steward: a/a3"));
  EXPECT_TRUE(
      text_status.WaitForOutput("lock a:\n  holds  index a/a1\n  waits  index " + contenders[1]));

  ResetHook("a/a1", "reload");
  ASSERT_TRUE(rollout.WaitForExit(0));
  ASSERT_TRUE(job.WaitForExit(0));
  EXPECT_THAT(ListNodesThatRanHook("drain", "T2"),
              ElementsAre("a1", contenders[1].substr(2), contenders[2].substr(2)));
  EXPECT_TRUE(WaitUntil([&] { return RunJsonCommand({"status"}).at("locks").empty(); }));

  for (const std::string& id : ListNodes()) StopAgent(id);
  ASSERT_TRUE(StartRollout("T3", {"--detach"}).WaitForExit(0, "no agent is running"));
  WaitForBlocker("no_agents");
}

class MaintenanceJobs : public QueueLockKindTest {
 protected:
  // Runs `lockstep lock` with a command that writes drain, reload and health to the journal, as a
  // swap does. Its node id for BlockHook() is "/<name>".
  ChildProcess& StartJob(const std::string& name) {
    return StartLockstep(
        {"lock", "a", "--", "sh", "-c",
         fmt::format("export LOCKSTEP_NODE={0} LOCKSTEP_VERSION=job; for hook in drain "
                     "reload health; do sh '{1}/hook' '{1}' $hook; done",
                     name, directory.path().string())});
  }
};

TEST_P(MaintenanceJobs, ShareMaxParallelWithARollout) {
  const size_t max_parallel = GetParam().max_parallel;
  ASSERT_NO_FATAL_FAILURE(DeployQueue(6, GetParam(), kZeroMinCapacity));
  BlockHook("/first", "reload");
  std::vector<const ChildProcess*> programs{&StartJob("first")};
  ASSERT_TRUE(WaitForHook("/first", "reload", "job"));
  for (const std::string& id : ListNodes()) BlockHook(id, "reload");
  programs.push_back(&StartRollout("T2"));
  WaitForStagedAndReconcile("T2");
  ASSERT_TRUE(
      WaitUntil([&] { return ListNodesThatRanHook("reload", "T2").size() >= max_parallel - 1; }));
  WaitForBlocker(max_parallel == 1 ? "lock" : "swap");
  for (const char* name : {"second", "third", "fourth"}) {
    programs.push_back(&StartJob(name));
    ASSERT_TRUE(programs.back()->WaitForOutput("waiting for the lock a"));
  }
  EXPECT_THAT(ListSlotHolders(), SizeIs(max_parallel - 1));

  ResetHook("/first", "reload");
  for (const std::string& id : ListNodes()) ResetHook(id, "reload");
  for (const ChildProcess* program : programs) ASSERT_TRUE(program->WaitForExit(0));
  EXPECT_EQ(GetPeakConcurrency("health"), max_parallel);
  ExpectAllServe("T2");
}

TEST_P(MaintenanceJobs, CountACrashedHoldersSlotAndDoNotBlockItsResumption) {
  const size_t max_parallel = GetParam().max_parallel;
  agent_flags["a/a1"] = kShortSessionFlags;
  ASSERT_NO_FATAL_FAILURE(DeployQueue(4, GetParam(), kZeroMinCapacity));
  BlockVerifyHook({"a/a2", "a/a3", "a/a4"});
  BlockHook("a/a1", "reload");
  std::vector<const ChildProcess*> programs{&StartRollout("T2")};
  ASSERT_TRUE(WaitForHook("a/a1", "reload", "T2"));
  KillAgent("a/a1");
  ASSERT_TRUE(WaitForSessionExpiry("a/a1"));

  // With two permits, a job uses the rest of the budget and an agent gets the other permit. With
  // one, the job holds the lock and waits for the slot.
  BlockHook("/first", "reload");
  programs.push_back(&StartJob("first"));
  ASSERT_TRUE(max_parallel > 1 ? WaitForHook("/first", "reload", "job")
                               : programs.back()->WaitForOutput("the slot of index a/a1"));
  UnblockVerifyHook({"a/a2", "a/a3", "a/a4"});
  WaitForStagedAndReconcile("T2");
  ASSERT_TRUE(max_parallel == 1 || WaitUntil([&] { return ListContenders().size() >= 2; }));
  programs.push_back(&StartJob("last"));
  ASSERT_TRUE(programs.back()->WaitForOutput("waiting for the lock a"));
  WaitForReconcile();
  ASSERT_THAT(ListSlotHolders(), ElementsAre("a/a1"));

  ResetHook("a/a1", "reload");
  StartAgent("a/a1");
  ASSERT_TRUE(WaitForHook("a/a1", "undrain", "T2"));
  ResetHook("/first", "reload");
  for (const ChildProcess* program : programs) ASSERT_TRUE(program->WaitForExit(0));
  EXPECT_EQ(GetPeakConcurrency("health"), max_parallel);
  ExpectAllServe("T2");
}

INSTANTIATE_TEST_SUITE_P(Locks, MaintenanceJobs,
                         testing::Values(LockSettings{"sequential", 2}, LockSettings{"exclusive"}));

}  // namespace
}  // namespace lockstep::test
