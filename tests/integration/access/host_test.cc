// The ports and files that a node exposes to other local users, and its handling of unsafe znodes.
#include <fmt/core.h>
#include <sys/stat.h>

#include <csignal>
#include <set>
#include <sstream>

#include "common/base/text.h"
#include "tests/integration/programs/cluster.h"

namespace lockstep::test {
namespace {

using testing::AnyOf;
using testing::Each;
using testing::HasSubstr;
using testing::Not;
using testing::SizeIs;
using testing::UnorderedElementsAre;
using zk::Op;

// Returns the paths whose modes give access to other users, and checks that it is read-only.
StringList ListWorldReadablePaths(const fs::path& root) {
  StringList readable_paths;
  for (auto entry = fs::recursive_directory_iterator(root); entry != fs::end(entry); ++entry) {
    const auto mode = static_cast<int>(entry->symlink_status().permissions());
    if ((mode & 077) == 0) {
      entry.disable_recursion_pending();
      continue;
    }
    const int default_mode = entry->is_directory() ? 0755 : 0644;
    EXPECT_TRUE(entry->is_symlink() || mode == default_mode) << entry->path();
    readable_paths.push_back(entry->path().lexically_relative(root));
  }
  return readable_paths;
}

// Returns the local address of each listening socket of `pid`, in the hexadecimal of /proc/net.
StringList ListListeningHosts(int pid) {
  std::set<std::string> sockets;
  for (const auto& fd : fs::directory_iterator(fmt::format("/proc/{}/fd", pid))) {
    std::error_code error;
    sockets.insert(fs::read_symlink(fd, error));
  }
  std::map<std::string, std::string> hosts;
  for (const char* table : {"tcp", "tcp6", "udp", "udp6"}) {
    for (const std::string& line : Split(ReadFileOrEmpty(fs::path("/proc/net") / table), '\n')) {
      std::istringstream stream(line);
      const StringList row(std::istream_iterator<std::string>(stream), {});
      if (row.size() < 10 || !row[2].ends_with(":0000")) continue;
      if (sockets.contains("socket:[" + row[9] + "]"))
        hosts[row[1] + table] = Split(row[1], ':')[0];
    }
  }
  StringList list;
  for (const auto& [socket, host] : hosts) list.push_back(host);
  return list;
}

auto AreLoopback(size_t count) {
  return testing::AllOf(SizeIs(count), Each(AnyOf("0100007F", "0000000000000000FFFF00000100007F")));
}

class HostIsolation : public Cluster {
 protected:
  // HAProxy outlives its agent. Kills the agent first, since it would restart HAProxy.
  void TearDown() override {
    if (sidecar_agent) {
      sidecar_agent->SendSignal(SIGKILL);
      EXPECT_TRUE(WaitUntil([&] { return !sidecar_agent->is_running(); }));
      if (const int id = GetHaproxyPid(); id > 1) ::kill(id, SIGKILL);
    }
    Cluster::TearDown();
  }

  void StartSidecarAgent(const StringList& extra_flags) {
    StringList arguments{"--dataset", "index", "--node", "a1", "--data-dir", GetDataDir("a/a1")};
    arguments.insert(arguments.end(), extra_flags.begin(), extra_flags.end());
    sidecar_agent = &StartProgram("lockstep-agent", arguments);
  }

  [[nodiscard]] int GetHaproxyPid() const { return ReadHaproxyPid(GetDataDir("a/a1")); }

  ChildProcess* sidecar_agent = nullptr;
};

TEST_F(HostIsolation, PortsAreOnLoopbackAndOnlyTheServicesFilesAreWorldReadable) {
  const ReservedPort gate_port;
  const ReservedPort call_port;
  const ReservedPort http_port;
  const fs::path data_directory = GetDataDir("a/a1");
  // Existing files with permissive modes, which the agent must restrict.
  fs::create_directories(data_directory / ".lockstep");
  WriteTestFile(data_directory / "index/hooks/reload.log", "");
  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(kPairServices, kZeroMinCapacity)}).WaitForExit(0));
  coordinator = &StartCoordinator();
  const mode_t default_mode = ::umask(022);
  CreateSource("T1");
  ::umask(0);
  // Any port that takes connections will do as the backend.
  StartSidecarAgent({"--service", "a", "--address", gate_port.address(), "--backend",
                     zookeeper.address(), "--call", fmt::format("b={}", call_port.number()),
                     "--http", std::to_string(http_port.number()), "--reload", "echo secret"});
  ::umask(default_mode);
  ASSERT_TRUE(sidecar_agent->WaitForOutput("joined"));
  ASSERT_TRUE(StartAgent("b/b1").WaitForOutput("joined"));
  ASSERT_TRUE(StartRollout("T1").WaitForExit(0));

  EXPECT_THAT(ListListeningHosts(sidecar_agent->pid()), AreLoopback(2));
  EXPECT_THAT(ListListeningHosts(GetHaproxyPid()), AreLoopback(3));
  EXPECT_THAT(ListListeningHosts(coordinator->pid()), AreLoopback(0));
  EXPECT_THAT(ListListeningHosts(zookeeper.process().pid()), AreLoopback(1));
  EXPECT_EQ(fs::status(data_directory / ".lockstep/haproxy/admin.sock").permissions(),
            fs::perms(0600));
  EXPECT_THAT(ListWorldReadablePaths(data_directory),
              UnorderedElementsAre("routes.json", "index", "index/current", "index/versions",
                                   "index/versions/T1", "index/versions/T1/content"));

  const fs::path zookeeper_directory =
      fs::read_symlink(fmt::format("/proc/{}/cwd", zookeeper.process().pid()));
  EXPECT_EQ(fs::status(zookeeper_directory / "data").permissions(), fs::perms(0700));
}

TEST_F(HostIsolation, HandWrittenRoutesNeverReachTheProxy) {
  const ReservedPort call_port;
  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(R"("a": {})")}).WaitForExit(0));
  StartSidecarAgent({"--gateway", "--call", fmt::format("a={}", call_port.number())});
  ASSERT_TRUE(sidecar_agent->WaitForOutput("joined"));

  const std::string page = "/lockstep/routes/index/a/0";
  const auto encode_routes = [](const std::string& node, const std::string& route_address,
                                const std::string& version) {
    return Encode(RoutePage{{{node, {route_address, version, RouteState::kServing}}}});
  };
  const std::vector<std::pair<std::string, std::string>> edits{
      {page, encode_routes("n1", "127.0.0.1:1;disable frontend odd0", "T1")},
      {page, encode_routes("n1", "odd1\n  bind 127.0.0.1:1", "T1")},
      {page, encode_routes("n1", "127.0.0.1:1", "odd2;set var proc.open str(yes)")},
      {page, encode_routes("n1", "127.0.0.1:1", "odd3%[env(HOME)]")},
      {page, encode_routes("odd4'\nglobal", "127.0.0.1:1", "T1")},
      {"/lockstep/splits/index", Encode(TrafficSplit{{{"odd5;help", 1}}})}};
  for (size_t i = 0; i < edits.size(); ++i) {
    const auto& [path, value] = edits[i];
    CommitOp(Op::Create(path, value));
    ASSERT_TRUE(sidecar_agent->WaitForOutput(fmt::format("odd{}", i)));
    EXPECT_THAT(sidecar_agent->output(), HasSubstr("waiting: " + path + ": damaged"));
    EXPECT_THAT(ReadFileOrEmpty(GetDataDir("a/a1") / kRoutingConfigFileName),
                Not(HasSubstr("odd")));
    CommitOp(Op::Delete(path));
  }
  CommitOp(Op::Create(page, encode_routes("n1", "127.0.0.1:1", "T1")));
  EXPECT_TRUE(WaitUntil([&] { return ReadRoutingConfig("a/a1").routes["a"].size() == 1; }));
}

TEST_F(HostIsolation, HandWrittenNamesAndSourcesRunNothingAndWriteNowhere) {
  const fs::path marker_file = directory / "mark";
  StartAgent(
      "b/b1",
      {"--fetch",
       fmt::format(
           R"(echo "$LOCKSTEP_SOURCE" >{}; cp -r "$LOCKSTEP_SOURCE"/. "$LOCKSTEP_DATA_PATH")",
           (directory / "fetched").string())});
  ASSERT_NO_FATAL_FAILURE(Deploy(kPairServices, {{"a", 1}, {"b", 1}}, kZeroMinCapacity));

  // The coordinator must not copy the name into the routes, which would stay corrupt after the
  // znode is deleted.
  const std::string unsafe_path = "/lockstep/nodes/index/b/$(touch mark)";
  CommitOp(Op::Create(unsafe_path, Encode(ReadNodeRecord("b/b1"))));
  ASSERT_TRUE(
      coordinator->WaitForOutput(unsafe_path + R"-(: "$(touch mark)" is not a safe node name)-"));
  CommitOp(Op::Delete(unsafe_path));

  const auto publish = [&](const std::string& version, const std::string& service,
                           Artifact artifact) {
    auto release = Decode<Release>(ReadZnodeData("/lockstep/releases/index/T1"));
    artifact.digest = "sha256:00";
    artifact.file_count = artifact.total_bytes = artifact.archive_bytes = 1;
    release.artifacts[service] = std::move(artifact);
    CommitOp(Op::Create("/lockstep/releases/index/" + version, Encode(release)));
    return StringList{"rollout", "index", "--version", version};
  };
  const std::string command = fmt::format("/none/$(touch {0});`touch {0}`", marker_file.string());
  EXPECT_TRUE(
      StartLockstep(publish("T2", "b", {.source = command})).WaitForExit(1, "the fetch hook"));
  EXPECT_EQ(ReadFileOrEmpty(directory / "fetched"), command + "\n");

  const ReservedPort origin;
  const std::string traversal_url =
      fmt::format("http://{}/..%2F..%2F..%2F..%2F..%2Fmark", origin.address());
  EXPECT_TRUE(
      StartLockstep(publish("T3", "a", {.source = traversal_url, .source_type = SourceType::kFile}))
          .WaitForExit(1, "may lead outside the data"));
  EXPECT_TRUE(StartLockstep(publish("T4", "a",
                                    {.source = traversal_url, .source_type = SourceType::kArchive}))
                  .WaitForExit(1, "may lead outside the data"));
  EXPECT_FALSE(fs::exists(marker_file));
  EXPECT_EQ(ReadCurrentContent("a/a1"), "a T1");
}

TEST_F(HostIsolation, AHandWrittenFallbackVersionStartsNoFetch) {
  ASSERT_NO_FATAL_FAILURE(Deploy(R"("a": {})", {{"a", 1}}, kZeroMinCapacity));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  coordinator->SendSignal(SIGTERM);
  ASSERT_TRUE(coordinator->WaitForExit(0));
  const size_t log_size = agent("a/a1").output().size();

  // The agent corrects its zone in the same pass that would begin the fetch.
  NodeRecord record = ReadNodeRecord("a/a1");
  record.fallback_version = "T1";
  record.zone = "forged";
  CommitOp(Op::Set("/lockstep/nodes/index/a/a1", Encode(record)));
  ASSERT_TRUE(WaitUntil([&] { return ReadNodeRecord("a/a1").zone.empty(); }));
  EXPECT_THAT(agent("a/a1").output().substr(log_size), Not(HasSubstr("fetching")));
}

template <typename Record>
std::string GetDecodeError(const Record& record) {
  try {
    Decode<Record>(Encode(record));
    return "none";
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(HandWrittenRecords, AreCorruptIfAValueCouldBeReadAsAPathAnOptionOrACommand) {
  const auto release = [](const std::string& source, const std::string& subdirectory = "") {
    return Release{{{"a", {.source = source, .subdirectory = subdirectory}}}};
  };
  for (const char* source : {"", "/srv/odd name", "s3://bucket/key", "git+ssh://host/x"}) {
    EXPECT_EQ(GetDecodeError(release(source, "a@1")), "none") << source;
  }
  for (const char* source : {"--rsh=sh", "-e://x", "ext::sh://x", "host:path", "../x"}) {
    EXPECT_THAT(GetDecodeError(release(source)), HasSubstr("neither a full path nor a URL"))
        << source;
  }
  EXPECT_THAT(GetDecodeError(release("/srv", "../etc")), HasSubstr("not a valid subdirectory"));

  const AckEndpoint multiline_endpoint{"127.0.0.1:1", "x\r\nflush_all"};
  EXPECT_THAT(GetDecodeError(RoutesHeader{{.ack_endpoint = multiline_endpoint}}),
              HasSubstr("inbox.token: expected only"));
  EXPECT_THAT(GetDecodeError(Presence{.ack_endpoint = multiline_endpoint}),
              HasSubstr("inbox.token: expected only"));
  EXPECT_THAT(GetDecodeError(Presence{.ack_endpoint = {"a b", "x"}}), HasSubstr("not an address"));
  EXPECT_THAT(GetDecodeError(NodeRecord{{}, {}, {}, {.address = "a;b:1"}}),
              HasSubstr("not an address"));
  EXPECT_THAT(GetDecodeError(Spec{.dataset = "$(x)", .services = {{"a", {}}}}),
              HasSubstr("not a safe"));

  const std::string path = "../../x";
  for (const std::string& decode_error :
       {GetDecodeError(NodeRecord{{.version = path}}),
        GetDecodeError(NodeRecord{{}, {.fallback_version = path}}),
        GetDecodeError(NodeRecord{{}, {}, {.slot = Slot{path}}}),
        GetDecodeError(SlotQuota{path, 1}), GetDecodeError(Rollouts{.good_versions = {path}}),
        GetDecodeError(Rollouts{.updated_version = path}),
        GetDecodeError(History{{Event{.version = path}}})}) {
    EXPECT_THAT(decode_error, HasSubstr("not a safe version label"));
  }
}

}  // namespace
}  // namespace lockstep::test
