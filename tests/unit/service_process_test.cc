// The settings, process table, ports and memory admission of --exec and --load.
#include <gmock/gmock.h>

#include <csignal>

#include "agent/config.h"
#include "agent/process/hook_actions.h"
#include "agent/process/memory.h"
#include "agent/process/ports.h"
#include "agent/process/supervisor_handle.h"
#include "tests/support/test_utils.h"

namespace lockstep {
namespace {

using ExecFlagValues = decltype(AgentFlags::values);

AgentConfig ReadNodeConfig(ExecFlagValues values, std::vector<std::string> calls = {}) {
  values.insert({{"service", "a"}, {"node", "a1"}, {"data_dir", "data"}, {"address", "h:1"}});
  return ReadConfig({.datasets = {"index"}, .calls = std::move(calls), .values = values});
}

ProcessTable MakeProcessTable(const Versions& first, const Versions& second) {
  return {.entries = {{.versions = first, .launch_id = first.empty() ? "" : "first"},
                      {.versions = second, .launch_id = second.empty() ? "" : "second"}}};
}

TEST(ExecConfig, AddsTheGateAndTheBuiltInHooks) {
  const AgentConfig config = ReadNodeConfig({{"exec", "./server"}});
  const HookSettings& hooks = config.datasets.at("index").hooks;
  EXPECT_TRUE(hooks.runs_processes);
  EXPECT_FALSE(hooks.settle_time);
  for (const Hook hook : {Hook::kReload, Hook::kLoad, Hook::kUnload, Hook::kMemory, Hook::kHealth})
    EXPECT_EQ(hooks.actions.at(hook), kBuiltInAction);
  EXPECT_EQ(FormatAddress(config.proxy.gate.value()), "h:1");
  EXPECT_EQ(config.proxy.instance_mode, InstanceMode::kProcessPerInstance);
}

TEST(ExecConfig, KeepsAHealthUrlWithTheBackendPlaceholder) {
  const AgentConfig config = ReadNodeConfig({{"exec", "x"}, {"health", "http://{backend}/up"}});
  EXPECT_EQ(ReplaceBackendPlaceholder(config.datasets.at("index").hooks.actions.at(Hook::kHealth),
                                      "127.0.0.1:9"),
            "http://127.0.0.1:9/up");
}

TEST(ExecConfig, LoadHooksAddTheMemoryCheckAndAreHiddenFromClients) {
  ExecFlagValues values{{"load", "http://127.0.0.1:2/load"}, {"unload", "true"}};
  EXPECT_EQ(ReadNodeConfig(values).proxy.instance_mode, InstanceMode::kSingle);
  values["backend"] = "2";
  const AgentConfig config = ReadNodeConfig(values);
  EXPECT_EQ(config.proxy.instance_mode, InstanceMode::kSharedProcess);
  EXPECT_THAT(config.proxy.hook_urls, testing::ElementsAre("http://127.0.0.1:2/load"));
  EXPECT_EQ(config.datasets.at("index").hooks.actions.at(Hook::kMemory), kBuiltInAction);
  EXPECT_FALSE(config.datasets.at("index").hooks.runs_processes);
}

TEST(ExecConfig, ErrorsNameTheFlagAndTheCause) {
  const auto expect_error = [](const ExecFlagValues& values, const std::string& message,
                               const std::vector<std::string>& calls = {}) {
    EXPECT_THAT([&] { ReadNodeConfig(values, calls); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(message)));
  };
  for (const std::string key : {"reload", "load", "unload", "backend"})
    expect_error({{"exec", "x"}, {key, "2"}}, "--exec conflicts with --" + key);
  expect_error({{"exec", "x"}}, "--exec conflicts with --call", {"b=2"});
  expect_error({{"exec", "x"}, {"gateway", "true"}, {"address", std::nullopt}},
               "--exec conflicts with --gateway");
  expect_error({{"exec", "x"}, {"address", std::nullopt}}, "--exec needs --address");
  expect_error({{"exec", " "}}, "the command is empty");
  expect_error({{"exec", "x"}, {"health_expect", "{version}"}}, "needs a --health hook");
  expect_error({{"load", "x"}}, "--load and --unload need each other");
  expect_error({{"health", "http://{backend}/"}}, "--health: {backend} needs --exec");
}

TEST(ProcessTableDecisions, ADatasetOfBothProcessesSelectsThePrimary) {
  ProcessTable table =
      MakeProcessTable({{"index", "T1"}, {"model", "M1"}}, {{"index", "T2"}, {"model", "M1"}});
  table.entries[0].is_standby = true;
  EXPECT_EQ(FindInstance(table, {{"model", "M1"}}), 1U);
  EXPECT_EQ(FindInstance(table, {{"index", "T1"}}), 0U);
  EXPECT_EQ(FindInstance(table, {{"index", "T3"}}), std::nullopt);
  EXPECT_EQ(FindInstance(table, {}), std::nullopt);
  table.entries[0].launch_id.clear();
  EXPECT_EQ(FindInstance(table, {{"index", "T1"}}), std::nullopt);
}

TEST(ProcessTableDecisions, ANewProcessReplacesAnyButTheKeptOne) {
  const Versions kept{{"index", "T1"}};
  const Versions other{{"index", "T2"}};
  EXPECT_EQ(ChooseInstance(MakeProcessTable(kept, {}), kept), 1U);
  EXPECT_EQ(ChooseInstance(MakeProcessTable(other, kept), kept), 0U);
  EXPECT_EQ(ChooseInstance(MakeProcessTable({}, other), kept), 1U);
}

TEST(ProcessTableDecisions, TheEnvironmentNamesEachDatasetAndCallee) {
  const ProcessEntry entry{.versions = {{"index", "T1"}, {"word-list", "W1"}},
                           .port = 20001,
                           .call_ports = {{"store@0", 20002}}};
  EXPECT_EQ(BuildEnvironment(entry, "/data", "a@3", "a1"),
            (Environment{{"PORT", "20001"},
                         {"LOCKSTEP_SERVICE", "a"},
                         {"LOCKSTEP_SHARD", "3"},
                         {"LOCKSTEP_NODE", "a1"},
                         {"LOCKSTEP_DATASET", "index"},
                         {"LOCKSTEP_VERSION", "T1"},
                         {"LOCKSTEP_DATA_PATH", "/data/index/versions/T1"},
                         {"LOCKSTEP_VERSION_INDEX", "T1"},
                         {"LOCKSTEP_DATA_PATH_INDEX", "/data/index/versions/T1"},
                         {"LOCKSTEP_VERSION_WORD_LIST", "W1"},
                         {"LOCKSTEP_DATA_PATH_WORD_LIST", "/data/word-list/versions/W1"},
                         {"LOCKSTEP_CALL_STORE_0", "http://127.0.0.1:20002"}}));
  EXPECT_THROW(CheckVariableSuffixes({"a-b", "a.b"}), Error);
}

TEST(ProcessTableRecovery, ACopyOfTheDirectoryDiscardsPortsAndPids) {
  const test::TempDirectory directory;
  ProcessTable table = MakeProcessTable({{"index", "T1"}}, {});
  table.entries[0].port = 20001;
  WriteProcessTable(directory / "original", table);
  test::WriteTestFile(InstanceFiles(directory / "original", 0).supervisor_pid, "");
  fs::copy(directory / "original", directory / "copy", fs::copy_options::recursive);
  EXPECT_EQ(RecoverProcessTable(directory / "original").entries, table.entries);
  table.entries[0].port = 0;
  EXPECT_EQ(RecoverProcessTable(directory / "copy").entries, table.entries);
  EXPECT_FALSE(fs::exists(InstanceFiles(directory / "copy", 0).supervisor_pid));
}

TEST(ProcessRecords, AReusedPidIsNotTheRecordedProcess) {
  const test::TempDirectory directory;
  const Process child({"sleep", "60"}, directory / "output");
  WritePidFile(directory / "pid", child.pid());
  const ProcessRecord record = ReadPidFile(directory / "pid").value();
  EXPECT_TRUE(IsProcessRunning(record));
  EXPECT_THAT(ListGroupMembers(record), testing::ElementsAre(child.pid()));
  ProcessRecord earlier = record;
  --earlier.start_ticks;
  EXPECT_FALSE(IsProcessRunning(earlier));
  EXPECT_THAT(ListGroupMembers(earlier), testing::IsEmpty());
  child.SignalGroup(SIGKILL);
  ASSERT_EQ(child.Wait(), 128 + SIGKILL);
  EXPECT_FALSE(IsProcessRunning(record));
}

TEST(ServicePorts, CandidatesAvoidTheEphemeralRangeIfItLeavesEnough) {
  const std::vector<int> ports = ListCandidatePorts("32768\t60999\n");
  EXPECT_EQ(ports.size(), (32768U - 20000) + (65535 - 60999));
  EXPECT_TRUE(std::ranges::none_of(ports, [](int port) { return port >= 32768 && port < 61000; }));
  EXPECT_FALSE(ListCandidatePorts("1024\t65535\n").empty());
}

TEST(ServicePorts, AnUnboundPortBelongsToOneAllocatorUntilItIsReleased) {
  PortAllocator first;
  PortAllocator second;
  int port = 0;
  first.AssignPorts({&port});
  int requested_port = port;
  second.AssignPorts({&requested_port});
  EXPECT_NE(requested_port, port);
  first.AssignPorts({});
  requested_port = port;
  second.AssignPorts({&requested_port});
  EXPECT_EQ(requested_port, port);
}

TEST(MemoryAdmission, TheEstimateScalesTheProcessByTheData) {
  const auto estimate_mib = [](uint64_t memory_mib, uint64_t data_mib, uint64_t target_mib) {
    return EstimateCopyBytes({memory_mib << 20, data_mib << 20}, target_mib << 20) >> 20;
  };
  EXPECT_EQ(estimate_mib(2048, 1024, 1536), 3393U);
  EXPECT_EQ(estimate_mib(10, 1000, 2001), 53U);  // Mapped data.
  EXPECT_EQ(estimate_mib(0, 0, 1001), 1133U);    // No process is known.
  EXPECT_EQ(EstimateCopyBytes({256 << 20, 1}, 100) >> 20, 313U);
}

TEST(MemoryAdmission, TheTightestCgroupV2AncestorDecides) {
  const test::TempDirectory root;
  test::WriteTestFile(root / "proc/meminfo", "MemTotal:  99 kB\nMemAvailable:   8 kB\n");
  EXPECT_EQ(ReadAvailableMemory(root.path()), 8192U);
  test::WriteTestFile(root / "proc/self/cgroup", "0::/slice/unit\n");
  test::WriteTestFile(root / "proc/self/mountinfo",
                      "30 1 0:26 / /cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
  test::WriteTestFile(root / "cgroup/slice/unit/memory.max", "max\n");
  test::WriteTestFile(root / "cgroup/slice/memory.max", "5000\n");
  test::WriteTestFile(root / "cgroup/slice/memory.current", "4000\n");
  test::WriteTestFile(root / "cgroup/slice/memory.stat",
                      "anon 3000\nactive_file 300\ninactive_file 200\n");
  EXPECT_EQ(ReadAvailableMemory(root.path()), 1500U);
}

TEST(MemoryAdmission, ReadsCgroupV1BelowTheRootOfItsMount) {
  const test::TempDirectory root;
  test::WriteTestFile(root / "proc/self/cgroup", "5:cpu:/other\n4:memory:/container/unit\n");
  test::WriteTestFile(root / "proc/self/mountinfo",
                      "40 1 0:36 /container /memory rw - cgroup cgroup rw,memory\n");
  test::WriteTestFile(root / "memory/unit/memory.limit_in_bytes", "5000\n");
  test::WriteTestFile(root / "memory/unit/memory.usage_in_bytes", "4000\n");
  test::WriteTestFile(root / "memory/unit/memory.stat", "active_file 1\ntotal_active_file 700\n");
  EXPECT_EQ(ReadAvailableMemory(root.path()), 1700U);
}

TEST(MemoryAdmission, DataThatExceedsTheAvailableMemoryIsRefusedWithTheFigures) {
  const test::TempDirectory directory;
  test::WriteTestFile(directory / "small/data", "x");
  test::WriteTestFile(directory / "sparse/data", "");
  fs::resize_file(directory / "sparse/data", uint64_t{4} << 40);
  MemoryCheck check;
  EXPECT_EQ(check.Run({.target_paths = {directory / "small"}}).error_message, "");
  EXPECT_THAT(check.Run({.target_paths = {directory / "sparse"}}).error_message,
              testing::MatchesRegex("a second copy needs about .* of memory, and .* is available"));
}

}  // namespace
}  // namespace lockstep
