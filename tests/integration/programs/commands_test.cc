// The command line: help, bad input and exit codes.
#include <csignal>

#include "tests/integration/programs/cluster.h"

namespace lockstep::test {
namespace {

using testing::HasSubstr;

using Commands = Cluster;

TEST_F(Commands, EachHasHelpWithExamples) {
  for (StringList arguments : std::vector<StringList>{{},
                                                      {"serve"},
                                                      {"apply"},
                                                      {"plan"},
                                                      {"rollout"},
                                                      {"rollback"},
                                                      {"pause"},
                                                      {"resume"},
                                                      {"status"},
                                                      {"history"},
                                                      {"tree"},
                                                      {"node"},
                                                      {"node", "drain"},
                                                      {"node", "resume"},
                                                      {"node", "retry"},
                                                      {"node", "remove"}}) {
    arguments.emplace_back("--help");
    EXPECT_TRUE(StartLockstep(arguments).WaitForExit(0, "Examples:\n  lockstep "));
  }
  EXPECT_TRUE(
      StartProgram("lockstep-agent", {"--help"}).WaitForExit(0, "Examples:\n  lockstep-agent "));
  EXPECT_TRUE(StartLockstep({"rolout"}).WaitForExit(2, R"(did you mean "rollout"?)"));
  EXPECT_TRUE(StartLockstep({"rollout"}).WaitForExit(2, "DATASET is required"));
  EXPECT_TRUE(StartProgram("lockstep-agent", {"--dataset", "index"}).WaitForExit(2, "--data-dir"));
}

TEST_F(Commands, ABadSpecExitsTwoAndWritesNothing) {
  const StringList znodes_before = SnapshotZnodes();
  zookeeper_address += "/chroot";
  const std::vector<std::pair<std::string, std::string>> cases{
      {"\n\n\"a\": {},", "invalid JSON at line 3"},
      {R"("a": {"cals": []})", R"(did you mean "calls"?)"},
      {R"("a": {"calls": ["b"]}, "b": {"calls": ["a"]})", "cycle"},
      {R"("a": {"calls": ["x"]})", R"(unknown service "x")"},
      {R"("a": {}, "b": {})", "no call connects"},
      {R"("a\r\nb": {})", "not a safe service name"}};
  for (const auto& [services, expected_error] : cases) {
    EXPECT_TRUE(StartLockstep({"apply", WriteSpec(services)}).WaitForExit(2, expected_error));
  }
  EXPECT_TRUE(StartLockstep({"apply", directory / "missing.json"}).WaitForExit(2, "No such file"));
  EXPECT_TRUE(StartRollout("T1").WaitForExit(2, "lockstep apply"));
  EXPECT_TRUE(StartLockstep({"status"}).WaitForExit(0, "no datasets"));
  EXPECT_EQ(SnapshotZnodes(), znodes_before);
}

TEST_F(Commands, ABadRolloutExitsTwoAndWritesNothing) {
  ASSERT_NO_FATAL_FAILURE(Deploy(kPairServices, {{"a", 2}, {"b", 1}}));
  ASSERT_TRUE(WaitUntil(
      [&] { return ListChildren("/locks/a").empty() && ListChildren("/locks/b").empty(); }));
  const StringList znodes_before = SnapshotZnodes();
  const auto roll_out_from = [&](const std::string& version, const std::string& source) {
    return &StartLockstep(
        {"rollout", "index", "--version", version, "--from", source, "--min-capacity", "0%"});
  };
  EXPECT_TRUE(StartRollout("T2").WaitForExit(
      2, "service b has 1 node. Add a node to b, or accept the dip"));
  EXPECT_TRUE(
      roll_out_from("T2", directory / "missing")->WaitForExit(2, "No such file or directory"));
  EXPECT_TRUE(
      roll_out_from("T2", CreateSource("T2") / "a")->WaitForExit(2, "needs one for each service"));
  EXPECT_TRUE(
      roll_out_from("T2", "a=" + CreateSource("T2").string())->WaitForExit(2, "b has no source"));
  EXPECT_TRUE(
      roll_out_from("T2", "x=" + CreateSource("T2").string())->WaitForExit(2, "unknown service"));
  EXPECT_TRUE(roll_out_from("T1", CreateSource("T2"))
                  ->WaitForExit(2, "already published with other content"));
  EXPECT_TRUE(
      roll_out_from("../T2", CreateSource("T2"))->WaitForExit(2, "not a safe version label"));
  const fs::path empty_source = CreateSource("T3");
  fs::remove(empty_source / "b/content");
  EXPECT_TRUE(roll_out_from("T3", empty_source)->WaitForExit(2, "has no files"));
  EXPECT_TRUE(StartLockstep({"rollout", "indx"}).WaitForExit(2, R"(did you mean "index"?)"));
  EXPECT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(2, "no earlier version"));
  EXPECT_TRUE(StartLockstep({"rollback", "index", "--to", "T0"}).WaitForExit(2, "unknown version"));
  EXPECT_TRUE(StartLockstep({"node", "retry", "a/a7"}).WaitForExit(2, "unknown node"));
  EXPECT_TRUE(StartLockstep({"node", "remove", "a/a1"}).WaitForExit(2, "has a live agent"));
  EXPECT_TRUE(StartLockstep({"plan", "index"}).WaitForExit(2, "would be refused"));
  EXPECT_TRUE(StartLockstep({"tree", "/nothing"}).WaitForExit(2, "no znode"));

  EXPECT_TRUE(StartLockstep({"apply", WriteSpec(kPairServices)}).WaitForExit(0, "unchanged"));
  EXPECT_TRUE(StartLockstep({"plan", "index", "--min-capacity", "0%"}).WaitForExit(0, "3 swaps"));
  EXPECT_TRUE(StartLockstep({"tree", "/data"}).WaitForExit(0, "── b1 = T1\n"));
  EXPECT_EQ(SnapshotZnodes(), znodes_before);

  ASSERT_TRUE(StartRollout("T2", {"--min-capacity", "0%"}).WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(Commands, ExitThreeWhenZooKeeperIsDownOrSilent) {
  const ReservedPort closed_port;
  zookeeper.process().SignalGroup(SIGSTOP);
  std::vector<const ChildProcess*> commands;
  for (const std::string& unreachable_address : {closed_port.address(), zookeeper.address()}) {
    zookeeper_address = unreachable_address;
    commands.insert(commands.end(),
                    {&StartLockstep({"status"}), &StartLockstep({"tree"}), &StartRollout("T1"),
                     &StartLockstep({"node", "retry", "a/a1"})});
  }
  commands.push_back(&StartLockstep({"apply", WriteSpec(kPairServices)}));
  for (const ChildProcess* command : commands)
    EXPECT_TRUE(command->WaitForExit(3, "cannot reach ZooKeeper at"));
}

TEST_F(Commands, PlanSimulatesASpecWithoutZooKeeper) {
  zookeeper.Kill();
  const std::string spec_path = WriteSpec(kPairServices, R"("min_capacity": "75%")");
  EXPECT_TRUE(StartLockstep({"plan", spec_path, "--nodes", "a=4", "--nodes", "b=12", "--json"})
                  .WaitForExit(0, R"("lowest_capacity": 0.75)"));
  EXPECT_TRUE(StartLockstep({"plan", spec_path, "--nodes", "a=3", "--nodes", "b=12"})
                  .WaitForExit(2, "--min-capacity 66.6%"));
  EXPECT_TRUE(
      StartLockstep({"plan", spec_path, "--nodes", "a=4"}).WaitForExit(2, "--nodes b=COUNT"));
  EXPECT_TRUE(
      StartLockstep({"plan", spec_path, "--nodes", "a=0"}).WaitForExit(2, "not a whole number"));
}

TEST_F(Commands, ServeDevRunsAZooKeeperThatEndsWithIt) {
  EXPECT_TRUE(StartCoordinator({"--dev"}).WaitForExit(2, "choose another port"));
  const ReservedPort port;
  zookeeper_address = port.address();
  const StringList dev_flags{"--dev", "--dev-dir", directory / "dev"};
  const ChildProcess& first_coordinator = StartCoordinator(dev_flags);
  ASSERT_TRUE(first_coordinator.WaitForOutput("leading"));
  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(kPairServices)}).WaitForExit(0));
  first_coordinator.SendSignal(SIGTERM);
  ASSERT_TRUE(first_coordinator.WaitForExit(0));

  ASSERT_TRUE(StartCoordinator(dev_flags).WaitForOutput("leading"));
  const ChildProcess& status = StartLockstep({"status"});
  ASSERT_TRUE(status.WaitForExit(0, "index: no version yet"));
  EXPECT_THAT(status.output(), HasSubstr("0 standing by"));
}

}  // namespace
}  // namespace lockstep::test
