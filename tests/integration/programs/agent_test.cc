// The agent's lifecycle: startup, registration, crashes and restarts.
#include <fmt/core.h>

#include <csignal>

#include "tests/integration/programs/cluster.h"

namespace lockstep::test {
namespace {

using testing::ElementsAre;

using Agents = Cluster;

TEST_F(Agents, WaitForZooKeeperAndTheirDatasetAndLogTheReason) {
  zookeeper.Kill();
  const ChildProcess& waiting_agent = StartAgent("a/a1");
  ASSERT_TRUE(waiting_agent.WaitForOutput("waiting for ZooKeeper at " + zookeeper_address));
  EXPECT_FALSE(ReadRoutingConfig("a/a1").gate.open);
  zookeeper.Start();
  ASSERT_TRUE(waiting_agent.WaitForOutput("waiting for the dataset index"));
  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(R"("b": {})")}).WaitForExit(0));
  ASSERT_TRUE(waiting_agent.WaitForOutput("unknown service \"a\""));
  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(kPairServices)}).WaitForExit(0));
  EXPECT_TRUE(WaitForZnodeData("/data/index/a/a1", ""));
}

TEST_F(Agents, RunHooksInOrderWithTheirEnvironmentVariables) {
  const fs::path environment_file = directory / "environment";
  StartAgent("a/a1",
             {"--health", "env | grep -E '^LOCKSTEP_[^Z]' | sort > " + environment_file.string()});
  ASSERT_NO_FATAL_FAILURE(Deploy(R"("a": {})", {{"a", 1}}, R"("min_capacity": "0%")"));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  EXPECT_THAT(ReadJournal(),
              ElementsAre("a1 verify T2", "a1 drain T2", "a1 reload T2", "a1 undrain T2"));
  for (const std::string& line :
       StringList{"DATASET=index", "SERVICE=a", "NODE=a1", "VERSION=T2", "PREVIOUS_VERSION=T1",
                  "DATA_PATH=" + (GetDataDir("a/a1") / "index/versions/T2").string()}) {
    EXPECT_THAT(ReadFileOrEmpty(environment_file), testing::HasSubstr("LOCKSTEP_" + line + "\n"));
  }
}

TEST_F(Agents, ThatJoinLateOrReturnCatchUpAutomatically) {
  ASSERT_NO_FATAL_FAILURE(Deploy(kPairServices, {{"a", 4}, {"b", 2}},
                                 R"("absent_grace": "0s", "min_capacity": "25%")"));
  agent("a/a4").SendSignal(SIGTERM);
  ASSERT_TRUE(agent("a/a4").WaitForExit(0));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0, "1 will catch up"));
  EXPECT_EQ(ReadZnodeData("/data/index/a/a4"), "T1");

  BlockHook("a/a4", "verify");
  StartAgent("a/a4");
  StartAgent("b/b3");
  ASSERT_TRUE(WaitForHook("a/a4", "drain", "T1"));
  EXPECT_FALSE(ReadRoutingConfig("a/a4").gate.open);
  ResetHook("a/a4", "verify");
  ASSERT_TRUE(WaitForHook("a/a4", "undrain", "T2"));
  ASSERT_TRUE(WaitForHook("b/b3", "undrain", "T2"));
  ExpectAllServe("T2");
}

TEST_F(Agents, ThatShareANameOrADirectoryAreRefused) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const auto start_duplicate = [&](const std::string& service, const std::string& node,
                                   const fs::path& data_directory) {
    return &StartProgram("lockstep-agent", {"--dataset", "index", "--service", service, "--node",
                                            node, "--data-dir", data_directory});
  };
  const StringList znodes_before = SnapshotZnodes("/data");
  EXPECT_TRUE(start_duplicate("a", "a1", directory / "other")
                  ->WaitForExit(2, "another agent has this name"));
  EXPECT_TRUE(start_duplicate("a", "a9", GetDataDir("a/a1"))
                  ->WaitForExit(2, fmt::format("another agent (pid {})", agent("a/a1").pid())));
  // fs::copy cannot copy the agent's socket.
  Process copy({"cp", "-a", GetDataDir("a/a1"), directory / "clone"}, directory / "cp.log");
  ASSERT_EQ(copy.Wait(), 0);
  EXPECT_TRUE(start_duplicate("a", "a1", directory / "clone")
                  ->WaitForExit(2, "another agent has this name"));
  EXPECT_TRUE(
      start_duplicate("b", "b9", directory / "clone")->WaitForExit(2, "belongs to the service a"));
  EXPECT_EQ(SnapshotZnodes("/data"), znodes_before);
  EXPECT_TRUE(agent("a/a1").is_running());
}

TEST_F(Agents, KilledBetweenSymlinkSwitchAndReloadStayClosedAndResumeAtOnce) {
  // The test would time out before this session expired.
  const StringList long_session_flags{"--session-timeout", "10m"};
  StartAgent("b/b1", long_session_flags);
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  BlockHook("b/b1", "reload");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("b/b1", "reload", "T2"));
  KillAgent("b/b1");

  const ReservedPort closed_port;
  ASSERT_TRUE(
      StartAgent("b/b1", {"--zk", closed_port.address()}).WaitForOutput("waiting for ZooKeeper"));
  EXPECT_FALSE(ReadRoutingConfig("b/b1").gate.open);
  KillAgent("b/b1");

  // The first reload hook is still blocked. It must be killed, or it could end after the second.
  const std::string orphan_pid = ReadFileOrEmpty(GetDataDir("b/b1") / "index/hooks/reload.pid");
  EXPECT_TRUE(WaitUntil([&] {
    return ReadFileOrEmpty(fmt::format("/proc/{}/cmdline", std::stoi(orphan_pid))).empty();
  }));

  ResetHook("b/b1", "reload");
  StartAgent("b/b1", long_session_flags);
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
  EXPECT_EQ(std::ranges::count(ReadJournal(), std::string_view("b1 reload T2")), 2);
}

TEST_F(Agents, RestartFromLocalStateWithoutZooKeeperAndSurviveItsDataLoss) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  // Either callee may be the last to reach the routes.
  ASSERT_TRUE(WaitUntil([&] {
    RoutingConfig config = ReadRoutingConfig("a/a1");
    return std::ranges::count(config.routes["b"], RouteState::kServing, &Route::state) == 2;
  }));
  const RoutingConfig routing_config_before = ReadRoutingConfig("a/a1");
  zookeeper.Wipe();
  KillAgent("a/a1");
  ASSERT_TRUE(StartAgent("a/a1").WaitForOutput("waiting for ZooKeeper"));
  EXPECT_EQ(ReadRoutingConfig("a/a1"), routing_config_before);

  zookeeper.Start();
  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(kPairServices)}).WaitForExit(0));
  for (const char* id : {"a/a1", "a/a2", "b/b1", "b/b2"}) ASSERT_TRUE(WaitUntilJoined(id));
  EXPECT_TRUE(StartLockstep({"rollout", "index", "--version", "T1", "--from", CreateSource("T2")})
                  .WaitForExit(2, "other content"));
  ASSERT_TRUE(StartRollout("T1").WaitForExit(0));
  ExpectAllServe("T1");
  EXPECT_THAT(ReadJournal(), testing::IsEmpty());
}

TEST_F(Agents, WithOtherContentUnderTheVersionLabelCloseAndSwap) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  KillAgent("b/b2");
  const fs::path state_path = GetDataDir("b/b2") / "index/state.json";
  std::string state_json = ReadFileOrEmpty(state_path);
  WriteTestFile(state_path, state_json.replace(state_json.find("sha256:"), 7, "other::"));
  WriteTestFile(GetDataDir("b/b2") / "index/current/content", "other content");
  StartAgent("b/b2");
  ASSERT_TRUE(WaitForHook("b/b2", "undrain", "T1"));
  ExpectAllServe("T1");
}

TEST_F(Agents, WhoseDataWasDeletedFetchItAgain) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  KillAgent("b/b1");
  fs::remove_all(GetDataDir("b/b1") / "index/versions");
  StartAgent("b/b1");
  ASSERT_TRUE(WaitForHook("b/b1", "undrain", "T1"));
  ExpectAllServe("T1");
}

TEST_F(Agents, WithAConfigFileServeSeveralDatasetsThatRollOutSequentially) {
  for (const char* dataset : {"index", "model"}) {
    ASSERT_TRUE(StartLockstep({"apply", WriteSpec(R"("a": {})", "", dataset)}).WaitForExit(0));
  }
  StartCoordinator();
  for (const std::string node : {"a1", "a2"}) {
    const fs::path config_path = directory / (node + ".json");
    WriteTestFile(
        config_path,
        fmt::format(R"({{"service": "a", "node": "{0}", "data_dir": "nodes/{0}", "datasets": {{
        "index": {{"reload": "while [ -e {1}/block-reload ]; do sleep 0.01; done"}},
        "model": {{}}}}}})",
                    node, directory.path().string()));
    StartProgram("lockstep-agent", {"--config", config_path});
    ASSERT_TRUE(WaitUntilJoined("a/" + node) && WaitUntilJoined("a/" + node, "model"));
  }
  ASSERT_TRUE(StartRollout("T1").WaitForExit(0));
  EXPECT_TRUE(ReadRoutingConfig("a/a1").gate.open);

  WriteTestFile(directory / "block-reload", "");
  ASSERT_TRUE(StartRollout("T2", {"--detach"}).WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/data/index", "T2"));
  const ChildProcess& model_rollout =
      StartLockstep({"rollout", "model", "--version", "M1", "--from", CreateSource("M1")});
  ASSERT_TRUE(model_rollout.WaitForOutput("the rollout of index, which shares a service"));
  EXPECT_EQ(ReadZnodeData("/data/model"), "");
  fs::remove(directory / "block-reload");
  ASSERT_TRUE(model_rollout.WaitForExit(0));
  EXPECT_EQ(ReadRoutingConfig("a/a2").gate, (GateState{true, {{"index", "T2"}, {"model", "M1"}}}));
  EXPECT_EQ(ReadFileOrEmpty(GetDataDir("a/a2") / "model/current/content"), "a M1");
}

}  // namespace
}  // namespace lockstep::test
