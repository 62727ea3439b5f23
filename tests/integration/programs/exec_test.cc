// The processes that a real agent runs for --exec.
#include <csignal>

#include "agent/haproxy/sidecar.h"
#include "agent/process/supervisor.h"
#include "agent/process/supervisor_handle.h"
#include "tests/integration/programs/cluster.h"

namespace lockstep::test {
namespace {

// Serves the version's files, unless it has one named "corrupt". `sleep` is a second member of the
// process group.
constexpr const char* kExecCommand = R"(
if [ -e "$LOCKSTEP_DATA_PATH/corrupt" ]; then echo "cannot parse $LOCKSTEP_VERSION"; exit 3; fi
sleep 600 &
exec /usr/bin/python3 -m http.server --bind 127.0.0.1 --directory "$LOCKSTEP_DATA_PATH" "$PORT")";

constexpr const char* kExecNode = "a/a1";
constexpr const char* kBlueGreenFields = R"("swap": "blue-green", "min_capacity": "100%",
    "on_failure": "pause", "analysis": {"max_wait": "0s"})";

class ExecProcesses : public Cluster {
 protected:
  void TearDown() override {
    Cluster::TearDown();
    if (agents().contains(kExecNode) && agent(kExecNode).is_running()) KillAgent(kExecNode);
    StopSidecar(GetDataDir(kExecNode), Duration::zero());
    StopServiceProcesses(GetDataDir(kExecNode));
  }

  void StartNodeAgent(StringList flags = {"--exec", kExecCommand}) {
    flags.append_range(StringList{"--dataset", "index", "--service", "a", "--node", "a1",
                                  "--data-dir", GetDataDir(kExecNode), "--address",
                                  gate_port_.address(), "--session-timeout", "3s"});
    StartAgentWithFlags(kExecNode, flags);
  }

  void DeployNode(const std::string& spec_fields = kZeroMinCapacity) {
    if (!agents().contains(kExecNode)) StartNodeAgent();
    ASSERT_NO_FATAL_FAILURE(Deploy(R"("a": {})", {{"a", 1}}, spec_fields));
    ASSERT_TRUE(WaitUntilServing("T1"));
  }

  // Requests the file "content" through the gate.
  [[nodiscard]] bool WaitUntilServing(const std::string& version) const {
    return WaitUntil([&] {
      try {
        const Fd socket = ConnectToLoopback(gate_port_.number());
        WriteAll(socket, "the gate", "GET /content HTTP/1.0\r\nHost: a\r\n\r\n");
        return ReadAll(socket, "the gate", 1 << 16).ends_with("a " + version);
      } catch (const Error&) {
        return false;
      }
    });
  }

  [[nodiscard]] InstanceFiles GetFiles(size_t index = 0) const {
    return {GetProcessDirectory(GetDataDir(kExecNode)), index};
  }
  [[nodiscard]] ProcessRecord ReadService(size_t index = 0) const {
    return ReadPidFile(GetFiles(index).service_pid).value();
  }
  [[nodiscard]] ProcessRecord ReadSupervisor(size_t index = 0) const {
    return ReadPidFile(GetFiles(index).supervisor_pid).value();
  }

  // Kills `victim`, and waits until a new process has replaced the service's whole group.
  void KillAndAwaitRestart(const ProcessRecord& victim, const std::string& version = "T1") const {
    const ProcessRecord service = ReadService();
    ASSERT_EQ(::kill(victim.pid, SIGKILL), 0);
    ASSERT_TRUE(WaitUntil(
        [&] { return ReadPidFile(GetFiles().service_pid).value_or(service).pid != service.pid; }));
    EXPECT_THAT(ListGroupMembers(service), testing::IsEmpty());
    ASSERT_TRUE(WaitUntilServing(version));
  }

 private:
  const ReservedPort gate_port_;
};

std::string ReadProcessEntry(const ProcessRecord& process, const std::string& name) {
  return ReadFileOrEmpty(fmt::format("/proc/{}/{}", process.pid, name));
}

TEST_F(ExecProcesses, ADrainingSwapReplacesTheProcess) {
  StartNodeAgent({"--exec", kExecCommand, "--health", "http://{backend}/content", "--health-expect",
                  "a {version}"});
  ASSERT_NO_FATAL_FAILURE(DeployNode());
  const ProcessRecord first = ReadService();
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  EXPECT_TRUE(WaitUntilServing("T2"));
  EXPECT_THAT(ListGroupMembers(first), testing::IsEmpty());
}

TEST_F(ExecProcesses, RestartsAfterACrashOfTheServiceOrItsSupervisor) {
  ASSERT_NO_FATAL_FAILURE(DeployNode());
  ASSERT_NO_FATAL_FAILURE(KillAndAwaitRestart(ReadService()));
  EXPECT_THAT(ReadFileOrEmpty(GetFiles().output), testing::HasSubstr("exited with 137"));
  KillAndAwaitRestart(ReadSupervisor());
}

TEST_F(ExecProcesses, OutlivesAKilledAgentAndIsTakenOver) {
  ASSERT_NO_FATAL_FAILURE(DeployNode());
  KillAgent(kExecNode);
  ASSERT_NO_FATAL_FAILURE(KillAndAwaitRestart(ReadService()));
  const ProcessRecord service = ReadService();
  StartNodeAgent();
  ASSERT_TRUE(agent(kExecNode).WaitForOutput("took over the service's process for index=T1"));
  ASSERT_TRUE(agent(kExecNode).WaitForOutput("joined"));
  EXPECT_TRUE(IsProcessRunning(service));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  EXPECT_TRUE(WaitUntilServing("T2"));
  EXPECT_FALSE(IsProcessRunning(service));
}

TEST_F(ExecProcesses, StartsTheAdoptedVersion) {
  StartNodeAgent({"--exec", kExecCommand, "--adopt", "T0=" + (CreateSource("T0") / "a").string()});
  // The process needs a call port for each callee in the spec.
  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(R"("a": {})", kZeroMinCapacity)}).WaitForExit(0));
  EXPECT_TRUE(WaitUntilServing("T0"));
}

TEST_F(ExecProcesses, BoundsTheOutputAndKeepsItsEnd) {
  StartNodeAgent({"--exec", fmt::format("head -c {} /dev/zero; echo last line; {}",
                                        7 * kMaxOutputFileBytes / 2, kExecCommand)});
  ASSERT_NO_FATAL_FAILURE(DeployNode());
  EXPECT_TRUE(WaitUntil([&] { return ReadFileOrEmpty(GetFiles().output).contains("last line"); }));
  uintmax_t total_bytes = 0;
  for (const auto& entry : fs::directory_iterator(GetFiles().directory))
    total_bytes += entry.file_size();
  EXPECT_GT(total_bytes, kMaxOutputFileBytes);
  EXPECT_LT(total_bytes, 2 * kMaxOutputFileBytes);
}

TEST_F(ExecProcesses, LeavingStopsTheWholeGroup) {
  StartNodeAgent({"--exec", kExecCommand, "--leave-on-exit"});
  ASSERT_NO_FATAL_FAILURE(DeployNode());
  const ProcessRecord service = ReadService();
  EXPECT_THAT(ListGroupMembers(service), testing::SizeIs(testing::Ge(2U)));
  agent(kExecNode).SendSignal(SIGTERM);
  ASSERT_TRUE(agent(kExecNode).WaitForExit(0));
  EXPECT_THAT(ListGroupMembers(service), testing::IsEmpty());
  EXPECT_FALSE(IsProcessRunning(ReadSupervisor()));
}

TEST_F(ExecProcesses, AnAgentWithoutExecStopsThem) {
  ASSERT_NO_FATAL_FAILURE(DeployNode());
  KillAgent(kExecNode);
  StartNodeAgent({});
  ASSERT_TRUE(agent(kExecNode).WaitForOutput("joined"));
  EXPECT_THAT(ListGroupMembers(ReadService()), testing::IsEmpty());
}

TEST_F(ExecProcesses, AVersionThatExitsAtStartFailsWithItsOutput) {
  ASSERT_NO_FATAL_FAILURE(DeployNode(kBlueGreenFields));
  const ProcessRecord service = ReadService();
  WriteTestFile(CreateSource("T2") / "a/corrupt", "");
  StartRollout("T2");
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord(kExecNode).failure.has_value(); }));
  const Failure failure = ReadNodeRecord(kExecNode).failure.value();
  EXPECT_THAT(failure.message, testing::HasSubstr("exited with 3"));
  EXPECT_THAT(failure.output, testing::HasSubstr("cannot parse T2"));
  EXPECT_FALSE(IsProcessRunning(ReadSupervisor(1)));
  EXPECT_TRUE(IsProcessRunning(service));
  EXPECT_TRUE(WaitUntilServing("T1"));
}

TEST_F(ExecProcesses, TheStandbyHasTheHighestOomScoreAfterAPromotionAndARestart) {
  ASSERT_NO_FATAL_FAILURE(DeployNode(kBlueGreenFields));
  const std::string own_score = ReadFileOrEmpty("/proc/self/oom_score_adj");
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  ASSERT_TRUE(WaitUntil([&] {
    return ReadProcessEntry(ReadService(0), "oom_score_adj") == "1000\n" &&
           ReadProcessEntry(ReadService(1), "oom_score_adj") == own_score;
  }));
  ASSERT_NO_FATAL_FAILURE(KillAndAwaitRestart(ReadService(), "T2"));
  EXPECT_EQ(ReadProcessEntry(ReadService(), "oom_score_adj"), "1000\n");
}

TEST_F(ExecProcesses, TheServiceDoesNotInheritTheAgentsCredentials) {
  ::setenv("AWS_SESSION_TOKEN", "test-token", /*replace=*/1);
  StartNodeAgent();
  ::unsetenv("AWS_SESSION_TOKEN");
  ASSERT_NO_FATAL_FAILURE(DeployNode());
  const std::string environment = ReadProcessEntry(ReadService(), "environ");
  EXPECT_TRUE(environment.contains("LOCKSTEP_VERSION_INDEX=T1"));
  EXPECT_FALSE(environment.contains("test-token"));
}

}  // namespace
}  // namespace lockstep::test
