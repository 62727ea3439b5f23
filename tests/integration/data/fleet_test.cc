// Fetches by the real programs: crashes, full disks, limits, retention and secrets.
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "tests/integration/data/origin.h"
#include "tests/integration/programs/operator_fixture.h"
#include "tests/support/relay.h"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::SizeIs;

constexpr const char* kNodeId = "a/a1";
constexpr uint64_t kNewFileBytes = 3 * kMiB;

class Fetching : public OperatorTest {
 protected:
  static std::string MakeSpecFields(const std::string& spec_fields) {
    return R"("min_capacity": "0%", "max_size_change": false)" +
           (spec_fields.empty() ? "" : ", " + spec_fields);
  }

  void DeploySingleNode(const StringList& flags = {}, const std::string& spec_fields = "") {
    StartAgent(kNodeId, flags);
    DeploySingleService(1, MakeSpecFields(spec_fields));
  }

  // Packs a source for `version`, and returns its URL. The files same1 and same2 are identical in
  // all versions; content and fresh differ.
  std::string BuildSource(const std::string& version, size_t new_file_bytes = kNewFileBytes) {
    WriteTestFile(origin / version / "content", "a " + version);
    WriteTestFile(origin / version / "same1", MakeRandomBytes(kMiB / 4, 1));
    WriteTestFile(origin / version / "same2", MakeRandomBytes(kMiB / 4, 2));
    WriteTestFile(origin / version / "fresh",
                  MakeRandomBytes(new_file_bytes, std::hash<std::string>()(version)));
    origin.RunShell("lockstep pack " + version);
    return origin.http_url() + "/" + version;
  }

  ChildProcess& RollOutFrom(const std::string& version, const std::string& source,
                            const StringList& extra_flags = {}) {
    StringList arguments{"rollout", "index", "--version", version, "--from", "a=" + source};
    arguments.insert(arguments.end(), extra_flags.begin(), extra_flags.end());
    return StartLockstep(arguments);
  }

  // Passes the manifest as a local file, so that only the agents send requests to the server.
  StringList MakeManifestFlag(const std::string& version) {
    return {"--manifest", origin / version / "lockstep.manifest"};
  }

  [[nodiscard]] fs::path GetDatasetDirectory(const std::string& id = kNodeId) const {
    return GetDataDir(id) / "index";
  }

  [[nodiscard]] bool IsInMidFetch(const std::string& id) const {
    std::error_code error;
    return fs::file_size(GetDatasetDirectory(id) / "staging/data/fresh", error) >= kMiB && !error;
  }

  // Waits until exactly `versions` are on the disk, with no temporary files.
  [[nodiscard]] testing::AssertionResult WaitForStoredVersions(
      const std::set<std::string>& versions) const {
    const auto list_names = [&](const char* subdirectory) {
      std::set<std::string> names;
      for (const auto& entry : fs::directory_iterator(GetDatasetDirectory() / subdirectory)) {
        names.insert(entry.path().filename());
      }
      return names;
    };
    const bool is_clean = WaitUntil([&] {
      return list_names("versions") == versions && list_names("manifests") == versions &&
             !fs::exists(GetDatasetDirectory() / "trash") &&
             list_names("staging") == std::set<std::string>{"digest"};
    });
    return testing::AssertionResult(is_clean) << testing::PrintToString(list_names("versions"))
                                              << " in " << testing::PrintToString(list_names("."));
  }

  void ExpectServes(const std::string& version, const std::string& id = kNodeId) const {
    EXPECT_EQ(DescribeTree(GetDatasetDirectory(id) / "current/"),
              DescribeTree(origin / version / ""))
        << id;
    EXPECT_TRUE(ReadRoutingConfig(id).gate.open) << id;
  }

  nlohmann::json ReadNodeStatuses() {
    return RunJsonCommand({"status", "index"})
        .at("datasets")
        .at(0)
        .at("services")
        .at(0)
        .at("nodes");
  }

  Origin origin;
};

class KilledAgent : public Fetching {
 protected:
  void SetUp() override {
    ASSERT_NO_FATAL_FAILURE(DeploySingleNode());
    ASSERT_TRUE(RollOutFrom("T2", BuildSource("T2")).WaitForExit(0));
    origin.TakeBytesSent();
  }

  // See crash_injector.cc.
  void RestartWithKillPoint(const std::string& kill_point) {
    StopAgent(kNodeId);
    ::setenv("LD_PRELOAD", CRASH_INJECTOR, 1);
    ::setenv("KILL_AT", kill_point.c_str(), 1);
    StartAgent(kNodeId);
    ::unsetenv("LD_PRELOAD");
    ::unsetenv("KILL_AT");
    ASSERT_TRUE(WaitUntilJoined(kNodeId));
  }

  // Also checks that each byte is transferred once in total, before and after the restart.
  void ExpectResumes(const ChildProcess& rollout, const std::string& version,
                     uint64_t expected_bytes) {
    SCOPED_TRACE(version);
    ASSERT_TRUE(agent(kNodeId).WaitForExit(128 + SIGKILL));
    ExpectServes(served_version_);
    origin.ClearFaults();
    StartAgent(kNodeId);
    ASSERT_TRUE(rollout.WaitForExit(0));
    ExpectServes(version);
    EXPECT_THAT(origin.TakeBytesSent(),
                AllOf(testing::Ge(expected_bytes), testing::Le(expected_bytes + 64'000)));
    EXPECT_TRUE(WaitForStoredVersions({std::exchange(served_version_, version), version}));
  }

 private:
  std::string served_version_ = "T2";
};

TEST_F(KilledAgent, ResumesFromReadingTheManifestTransferringOrVerifying) {
  origin.FailRequests();
  const std::string url = BuildSource("manifest");
  const ChildProcess& manifest_rollout = RollOutFrom("manifest", url, MakeManifestFlag("manifest"));
  ASSERT_TRUE(agent(kNodeId).WaitForOutput("lockstep.manifest: status 503; trying again"));
  KillAgent(kNodeId);
  ASSERT_NO_FATAL_FAILURE(ExpectResumes(manifest_rollout, "manifest", kNewFileBytes));

  origin.StallResponses();
  const ChildProcess& transfer_rollout = RollOutFrom("transfer", BuildSource("transfer"));
  ASSERT_TRUE(WaitUntil([&] { return IsInMidFetch(kNodeId); }));
  KillAgent(kNodeId);
  ASSERT_NO_FATAL_FAILURE(ExpectResumes(transfer_rollout, "transfer", kNewFileBytes));

  BlockHook(kNodeId, "verify");
  const ChildProcess& verify_rollout = RollOutFrom("verify", BuildSource("verify"));
  ASSERT_TRUE(WaitForHook(kNodeId, "verify", "verify"));
  KillAgent(kNodeId);
  ResetHook(kNodeId, "verify");
  ExpectResumes(verify_rollout, "verify", kNewFileBytes);
}

TEST_F(KilledAgent, ResumesFromLinkingCheckingOrInstalling) {
  for (const auto& [version, kill_point] :
       std::map<std::string, std::string>{{"linking", "link staging/data/same2"},
                                          {"checking", "open staging/data/same2"},
                                          {"installing", "renameat2 versions/installing"}}) {
    ASSERT_NO_FATAL_FAILURE(RestartWithKillPoint(kill_point));
    ASSERT_NO_FATAL_FAILURE(
        ExpectResumes(RollOutFrom(version, BuildSource(version)), version, kNewFileBytes));
  }
}

TEST_F(KilledAgent, ResumesFromUnpackingOrInstallingAnArchive) {
  for (const auto& [version, kill_point] :
       std::map<std::string, std::string>{{"unpacking", "open staging/data/same2"},
                                          {"installing", "renameat2 versions/installing"}}) {
    ASSERT_NO_FATAL_FAILURE(RestartWithKillPoint(kill_point));
    const std::string url = BuildSource(version) + ".tar";
    origin.RunShell(
        fmt::format("tar --sort=name -C {0} -cf {0}.tar .; lockstep pack {0}.tar", version));
    const uint64_t bytes = fs::file_size(origin / (version + ".tar"));
    ASSERT_NO_FATAL_FAILURE(ExpectResumes(RollOutFrom(version, url), version, bytes));
  }
}

TEST_F(KilledAgent, FinishesRemovingAnOldVersion) {
  ASSERT_NO_FATAL_FAILURE(RestartWithKillPoint("remove trash/content"));
  const ChildProcess& rollout = RollOutFrom("T3", BuildSource("T3"));
  ASSERT_TRUE(agent(kNodeId).WaitForExit(128 + SIGKILL));
  EXPECT_TRUE(fs::exists(GetDatasetDirectory() / "trash/content"));
  EXPECT_FALSE(fs::exists(GetDatasetDirectory() / "versions/T1"));
  StartAgent(kNodeId);
  ASSERT_TRUE(rollout.WaitForExit(0));
  EXPECT_TRUE(WaitForStoredVersions({"T2", "T3"}));
  ExpectServes("T3");
}

TEST_F(Fetching, TheFetchHookReplacesTheTransferAndItsOutputIsVerified) {
  // The hook accepts a path or vault://NAME as its source.
  WriteTestFile(directory / "fetch",
                fmt::format(R"sh(set -e; cd "$LOCKSTEP_DATA_PATH"; [ -z "$(ls)" ]
    echo begun >partial; sh '{0}/hook' '{0}' fetch; rm partial
    case $LOCKSTEP_SOURCE in
      vault://*) cp -a "{1}/${{LOCKSTEP_SOURCE#vault://}}/." . ;;
      *) cp -a "$LOCKSTEP_SOURCE/." . ;;
    esac)sh",
                            directory.path().string(), origin.root().string()));
  const StringList flags{"--fetch", "sh " + (directory / "fetch").string()};
  ASSERT_NO_FATAL_FAILURE(DeploySingleNode(flags));
  BuildSource("T2");
  EXPECT_TRUE(RollOutFrom("T2", "vault://T2").WaitForExit(2, "--manifest"));

  BlockHook(kNodeId, "fetch");
  const ChildProcess& rollout = RollOutFrom("T2", "vault://T2", MakeManifestFlag("T2"));
  ASSERT_TRUE(rollout.WaitForOutput("running the fetch hook"));
  ASSERT_TRUE(WaitForHook(kNodeId, "fetch", "T2"));
  KillAgent(kNodeId);
  StartAgent(kNodeId, flags);
  ASSERT_TRUE(WaitUntil([&] { return ListNodesThatRanHook("fetch", "T2").size() == 2; }));
  ResetHook(kNodeId, "fetch");
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectServes("T2");

  BuildSource("T3");
  WriteTestFile(origin / "T3/content", "a T4");
  EXPECT_TRUE(RollOutFrom("T3", "vault://T3", MakeManifestFlag("T3"))
                  .WaitForExit(1, "\"content\" has been altered"));
  BuildSource("T4");
  origin.RunShell("ln -s ../.. T4/out");
  EXPECT_TRUE(
      RollOutFrom("T4", "vault://T4", MakeManifestFlag("T4")).WaitForExit(1, "may lead outside"));
  ExpectServes("T2");
}

TEST_F(Fetching, WithNoSourceTheHookMakesEachVersion) {
  StartAgent(kNodeId,
             {"--fetch", R"(printf "a $LOCKSTEP_VERSION" >"$LOCKSTEP_DATA_PATH/content")"});
  ASSERT_TRUE(ApplySpec(kSingleService, MakeSpecFields("")).WaitForExit(0));
  StartCoordinator();
  ASSERT_TRUE(WaitUntilJoined(kNodeId));
  for (const char* version : {"T1", "T2"}) {
    ASSERT_TRUE(StartLockstep({"rollout", "index", "--version", version}).WaitForExit(0));
    ExpectAllServe(version);
  }
}

TEST_F(Fetching, WithNoSourceTheHookRunsAgainForAVersionThatFailed) {
  const fs::path upstream_directory = directory / "upstream";
  WriteTestFile(upstream_directory / "content", "a T1");
  StartAgent(kNodeId,
             {"--fetch",
              fmt::format(R"(cp -a '{}/.' "$LOCKSTEP_DATA_PATH"; chmod 555 "$LOCKSTEP_DATA_PATH")",
                          upstream_directory.string())});
  ASSERT_TRUE(ApplySpec(kSingleService, MakeSpecFields("")).WaitForExit(0));
  StartCoordinator();
  ASSERT_TRUE(WaitUntilJoined(kNodeId));
  WriteTestFile(upstream_directory / "bad-verify", "");
  ASSERT_TRUE(
      StartLockstep({"rollout", "index", "--version", "T1"}).WaitForExit(1, "the verify hook"));
  fs::remove(upstream_directory / "bad-verify");
  ASSERT_TRUE(StartLockstep({"rollout", "index", "--version", "T1"}).WaitForExit(0));
  ExpectAllServe("T1");
  EXPECT_EQ(fs::status(GetDataDir(kNodeId) / "index/current").permissions(), fs::perms(0755));
}

TEST_F(Fetching, ProgressAndErrorsShowInRolloutAndStatus) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleNode({"--max-bandwidth", "100kB/s"}));
  const std::string url = BuildSource("T2", 20 * kMiB - kMiB / 2);
  origin.FailRequests();
  const ChildProcess& rollout = RollOutFrom("T2", url, MakeManifestFlag("T2"));
  EXPECT_THAT(WaitForBlocker("source").nodes, ElementsAre(kNodeId));
  EXPECT_TRUE(StartLockstep({"status", "index"}).WaitForExit(0, "lockstep.manifest: status 503"));
  const Instant recovery_time = std::chrono::steady_clock::now();
  origin.ClearFaults();

  nlohmann::json fetch_status;
  ASSERT_TRUE(WaitUntil([&] {
    fetch_status = ReadNodeStatuses().at(0).at("fetch");
    return fetch_status.at("stage") == "transferring" && fetch_status.at("bytes_done") > 200'000 &&
           fetch_status.at("bytes_per_second") > 0;
  }));
  // Subtracts one read, because the rate limiter charges for a read after it has happened.
  const auto min_elapsed =
      Duration((fetch_status.at("bytes_done").get<int64_t>() - (256 << 10)) / 100 - 50);
  EXPECT_GE(std::chrono::steady_clock::now() - recovery_time, min_elapsed);
  EXPECT_EQ(fetch_status.at("version"), "T2");
  EXPECT_EQ(fetch_status.at("bytes_total"), 20 * kMiB + 4);
  EXPECT_GT(fetch_status.at("seconds_left"), 0);
  const auto progress_matcher = ContainsRegex("fetched .*B of 20.0 MiB at .*B/s, .* left");
  EXPECT_TRUE(WaitUntil([&] {
    const ChildProcess& status = StartLockstep({"status", "index"});
    return status.WaitForExit(0) && testing::Value(status.output(), progress_matcher);
  }));
  EXPECT_TRUE(WaitUntil([&] { return testing::Value(rollout.output(), progress_matcher); }));
  ExpectAllServe("T1");
}

class FetchLimit : public Fetching, public testing::WithParamInterface<std::string> {
 protected:
  static std::string MakeLimitedSpecFields(const std::string& spec_fields) {
    return MakeSpecFields(R"("max_fetching": 1, "order": ")" + GetParam() + "\", " + spec_fields);
  }

  // Returns once one node's fetch has stalled and the other nodes are queued.
  ChildProcess& StartStalledRollout() {
    origin.StallResponses();
    BuildSource("T2");
    ChildProcess& rollout = RollOutFrom("T2", "http://" + relay.address() + "/T2");
    EXPECT_TRUE(WaitUntil([&] { return WaitForBlocker("max_fetching").nodes.size() == 2; }));
    EXPECT_TRUE(WaitUntil([&] { return !ListFetchingNodes().empty(); }));
    WaitForReconcile();
    return rollout;
  }

  StringList ListFetchingNodes() {
    StringList ids = ListNodes();
    std::erase_if(ids, [&](const std::string& id) { return !IsInMidFetch(id); });
    return ids;
  }

  StringList ListPermitHolders() {
    StringList ids = ListNodes();
    std::erase_if(ids,
                  [&](const std::string& id) { return ReadNodeRecord(id).fetch_permit.empty(); });
    return ids;
  }

  Relay relay{origin.port()};
};

TEST_P(FetchLimit, OneNodeFetchesAtATimeAndALostHoldersPermitIsReassigned) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(3, MakeLimitedSpecFields(R"("absent_grace": "0s")")));
  const ChildProcess& rollout = StartStalledRollout();
  ASSERT_THAT(ListFetchingNodes(), SizeIs(1));
  const std::string holder = ListFetchingNodes().front();
  EXPECT_THAT(ListPermitHolders(), ElementsAre(holder));

  KillAgent(holder);
  ASSERT_TRUE(WaitUntil([&] { return ListFetchingNodes().size() > 1; }));
  StartAgent(holder);
  ASSERT_TRUE(WaitUntil([&] { return WaitForBlocker("max_fetching").nodes.size() == 2; }));
  WaitForReconcile();
  EXPECT_THAT(ListFetchingNodes(), SizeIs(2));
  EXPECT_THAT(ListPermitHolders(), ElementsAre(Not(holder)));

  origin.ClearFaults();
  relay.ResetConnections();
  relay.Heal();
  ASSERT_TRUE(rollout.WaitForExit(0));
  for (const std::string& id : ListNodes()) ExpectServes("T2", id);
  EXPECT_THAT(ListPermitHolders(), IsEmpty());
}

TEST_P(FetchLimit, TimeInTheQueueDoesNotCountTowardsFetchTimeout) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(3, MakeLimitedSpecFields(kPauseOnFailure)));
  const ChildProcess& rollout = StartStalledRollout();
  const std::string holder = ListFetchingNodes().at(0);
  // Every node has been fetching or queued for longer than this timeout.
  ASSERT_TRUE(ApplySpec(kSingleService,
                        MakeLimitedSpecFields(R"("on_failure": "pause", "fetch_timeout": "1ms")"))
                  .WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(1, "fetch_timeout (1ms)"));
  WaitForReconcile();
  EXPECT_TRUE(ReadNodeRecord(holder).failure);
  for (const std::string& id : ListNodes()) {
    EXPECT_THAT(ReadNodeRecord(id).failure.value_or(Failure()).message, Not(HasSubstr("queued")))
        << id;
  }
}

INSTANTIATE_TEST_SUITE_P(Orders, FetchLimit, testing::Values("coordinated", "queue"),
                         [](const auto& order) { return order.param; });

TEST_F(Fetching, RetentionKeepsTheCurrentTargetAndRollbackVersions) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleNode({}, R"("keep": 1)"));
  for (const char* version : {"T2", "T3"})
    ASSERT_TRUE(RollOutFrom(version, BuildSource(version)).WaitForExit(0));
  EXPECT_TRUE(WaitForStoredVersions({"T2", "T3"}));

  StopAgent(kNodeId);
  for (const char* leftover : {"staging/data/x", "trash/x", "manifests/T0", "versions/T0/x"}) {
    WriteTestFile(GetDatasetDirectory() / leftover, "leftover");
  }
  StartAgent(kNodeId);
  EXPECT_TRUE(WaitForStoredVersions({"T2", "T3"}));

  // With the sources gone, only the disk can serve a rollback.
  origin.RunShell("mv T2 T2-moved; rm -r T3");
  ASSERT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(0));
  ExpectServes("T2-moved");
}

TEST_F(Fetching, AMissingOrUnsafeSourceLeavesTheServedDataUnchanged) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleNode());
  ASSERT_TRUE(RollOutFrom("T2", BuildSource("T2")).WaitForExit(0));
  const std::string url = BuildSource("T3");
  origin.RunShell("tar -C /dev -cf device.tar null; mv T2 T2-moved; mv T3 T3-moved");
  EXPECT_TRUE(RollOutFrom("T3", url).WaitForExit(2, "is missing"));
  EXPECT_TRUE(
      RollOutFrom("T3", origin.http_url() + "/device.tar").WaitForExit(2, "\"null\" is a device"));
  EXPECT_TRUE(RollOutFrom("T3", url, MakeManifestFlag("T3-moved"))
                  .WaitForExit(1, "T3/lockstep.manifest is missing"));
  EXPECT_TRUE(WaitForStoredVersions({"T1", "T2"}));

  KillAgent(kNodeId);
  StartAgent(kNodeId);
  ASSERT_TRUE(StartLockstep({"rollout", "index", "--version", "again"}).WaitForExit(0));
  ExpectServes("T2-moved");
}

// The node's data directory is a small tmpfs in a private mount namespace.
class FullDisk : public Fetching {
 protected:
  ~FullDisk() override { ::umount2(GetDataDir(kNodeId).c_str(), MNT_DETACH); }

  bool MountTmpfs() {
    fs::create_directories(GetDataDir(kNodeId));
    return ::unshare(CLONE_NEWNS) == 0 &&
           ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
           ::mount("tmpfs", GetDataDir(kNodeId).c_str(), "tmpfs", 0, "size=16m") == 0;
  }

  // Runs this test again, as the root of a user namespace.
  void RerunInUserNamespace() {
    const fs::path log = directory / "unshare.log";
    if (::geteuid() == 0 || Process({"unshare", "-rm", "true"}, log).Wait() != 0) {
      GTEST_SKIP() << "this user may not mount a tmpfs, even through `unshare -rm`";
    }
    const std::string name = testing::UnitTest::GetInstance()->current_test_info()->name();
    const Process rerun(
        {"unshare", "-rm", fs::read_symlink("/proc/self/exe"), "--gtest_filter=FullDisk." + name},
        log);
    ASSERT_EQ(rerun.Wait(), 0) << ReadFileOrEmpty(log);
    if (ReadFileOrEmpty(log).find("SKIPPED") != std::string::npos)
      GTEST_SKIP() << "no tmpfs can be mounted";
  }

  void FillDisk(uint64_t remaining_free_bytes) {
    WriteTestFile(
        filler_path,
        std::string(fs::space(GetDataDir(kNodeId)).available - remaining_free_bytes, 'x'));
  }

  void ExpectBlocksThenResumes(const ChildProcess& rollout, const std::string& version,
                               const std::string& amounts_regex) {
    EXPECT_THAT(WaitForBlocker("disk").nodes, ElementsAre(kNodeId));
    const ChildProcess& status = StartLockstep({"status", "index"});
    ASSERT_TRUE(status.WaitForExit(0, "the fetch then goes on by itself"));
    EXPECT_THAT(status.output(), ContainsRegex("the disk is full: " + amounts_regex));
    EXPECT_TRUE(ReadRoutingConfig(kNodeId).gate.open);
    fs::remove(filler_path);
    ASSERT_TRUE(rollout.WaitForExit(0));
    ExpectServes(version);
  }

  const fs::path filler_path = GetDataDir(kNodeId) / "filler";
};

TEST_F(FullDisk, IsReportedAndTheFetchResumesOnceSpaceIsFreed) {
  if (!MountTmpfs()) return RerunInUserNamespace();
  ASSERT_NO_FATAL_FAILURE(DeploySingleNode());
  FillDisk(kMiB);
  ASSERT_NO_FATAL_FAILURE(ExpectBlocksThenResumes(RollOutFrom("T2", BuildSource("T2")), "T2",
                                                  "3.7 MiB is needed and [0-9.]+ [KM]iB is free"));
  EXPECT_LE(origin.TakeBytesSent(), kNewFileBytes + kMiB / 2 + 64'000);

  Relay relay(origin.port());
  origin.StallResponses();
  BuildSource("T3");
  const ChildProcess& rollout = RollOutFrom("T3", "http://" + relay.address() + "/T3");
  ASSERT_TRUE(WaitUntil([&] { return IsInMidFetch(kNodeId); }));
  FillDisk(0);
  origin.ClearFaults();
  relay.ResetConnections();
  relay.Heal();
  ExpectBlocksThenResumes(rollout, "T3", "[12].[0-9] MiB is needed and 0 B is free");
}

class Secrets : public Fetching {
 protected:
  // Every secret in these tests and in origin.h begins with this.
  static constexpr const char* kSecretPrefix = "hush";

  void ExpectNoSecretLeaked() {
    for (const StringList& command : std::vector<StringList>{{"status"},
                                                             {"status", "--json"},
                                                             {"history", "index"},
                                                             {"history", "index", "--json"}}) {
      ASSERT_TRUE(StartLockstep(command).WaitForExit(0));
    }
    for (const std::string& line : SnapshotZnodes()) {
      EXPECT_THAT(ReadZnodeData(Split(line, ' ').front()), Not(HasSubstr(kSecretPrefix))) << line;
    }
    for (const auto& entry : fs::directory_iterator(directory.path())) {
      if (entry.path().extension() != ".log") continue;
      EXPECT_THAT(ReadFileOrEmpty(entry), Not(HasSubstr(kSecretPrefix)));
    }
    EXPECT_THAT(ReadFileOrEmpty(GetDatasetDirectory() / "state.json"),
                Not(HasSubstr(kSecretPrefix)));
  }

  StringList MakeConfigFlag(const std::string& json) {
    WriteTestFile(directory / "agent.json", json);
    return {"--config", directory / "agent.json"};
  }
};

TEST_F(Secrets, S3CredentialsStayOutOfZnodesLogsAndStatus) {
  if (!origin.StartS3()) GTEST_SKIP() << kNoS3ServerMessage;
  ASSERT_NO_FATAL_FAILURE(DeploySingleNode());
  BuildSource("T2");
  ASSERT_TRUE(RollOutFrom("T2", Origin::s3_url() + "/T2").WaitForExit(0));
  ExpectServes("T2");

  StopAgent(kNodeId);
  StartAgent(
      kNodeId,
      MakeConfigFlag(fmt::format(
          R"({{"s3": {{"access_key_id": "{}", "secret_access_key": "hush-wrong"}}}})", kS3Key)));
  ASSERT_TRUE(WaitUntilJoined(kNodeId));
  BuildSource("T3");
  EXPECT_TRUE(RollOutFrom("T3", Origin::s3_url() + "/T3").WaitForExit(1, "SignatureDoesNotMatch"));
  ExpectNoSecretLeaked();
}

TEST_F(Secrets, FromACredentialProcessAreUsedByBothProgramsAndNotLeaked) {
  if (!origin.StartS3()) GTEST_SKIP() << kNoS3ServerMessage;
  const std::string print_keys = "cat " + (origin.home() / "keys.json").string();
  WriteTestFile(origin.home() / "keys.json",
                fmt::format(R"({{"Version": 1, "AccessKeyId": "{}", "SecretAccessKey": "{}"}})",
                            kS3Key, kS3Secret));
  WriteTestFile(
      origin.home() / ".aws/config",
      fmt::format("[profile data]\nendpoint_url = {0}\ncredential_process = {1} >&2; {1}\n",
                  std::getenv("AWS_ENDPOINT_URL"), print_keys));
  SetSourceEnvironment({{"AWS_PROFILE", "data"}});
  ASSERT_NO_FATAL_FAILURE(DeploySingleNode(
      {"--verify",
       fmt::format(R"([ "$LOCKSTEP_VERSION" != T3 ] || {{ {}; false; }})", print_keys)}));
  BuildSource("T2");
  ASSERT_TRUE(RollOutFrom("T2", Origin::s3_url() + "/T2").WaitForExit(0));
  ExpectServes("T2");
  EXPECT_TRUE(
      RollOutFrom("T3", BuildSource("T3")).WaitForExit(1, R"x("SecretAccessKey": "(secret)")x"));
  ExpectNoSecretLeaked();
}

TEST_F(Secrets, InUrlsConfigFilesAndHookOutputAreNotLeaked) {
  StringList flags =
      MakeConfigFlag(R"({"s3": {"access_key_id": "id", "secret_access_key": "hush-file"}})");
  flags.insert(flags.end(), {"--verify", fmt::format(R"([ "$LOCKSTEP_VERSION" != T3 ] ||
    {{ env | grep ^AWS_S; cat '{}'; false; }})",
                                                     flags[1])});
  ASSERT_NO_FATAL_FAILURE(DeploySingleNode(flags));
  BuildSource("T2");
  ASSERT_TRUE(RollOutFrom("T2", origin.https_url() + "/private/T2").WaitForExit(0));
  EXPECT_TRUE(
      RollOutFrom("T3", BuildSource("T3")).WaitForExit(1, R"x("secret_access_key": "(secret)")x"));

  const std::string host = origin.http_url().substr(7);
  for (const std::string& url :
       {"http://node:hush@" + host + "/T2", "http://" + host + "/T2?signature=hush",
        "http://" + host + "/T2#hush", std::string("s3://key:hush/x@www/T2"),
        std::string("vault://node:hush@T2")}) {
    EXPECT_TRUE(RollOutFrom("T4", url).WaitForExit(2, "no user, password, query or fragment"));
    for (const std::string& source_argument : {url, "typo=" + url, "a= " + url, "A B=" + url}) {
      EXPECT_TRUE(StartLockstep({"rollout", "index", "--from", source_argument}).WaitForExit(2));
    }
  }
  for (const char* invalid_config :
       {R"({"s3": {"secret_access_key": "hush)", R"({"s3": {"secret_access_key": hush}})",
        R"({"s3": {"secret_access_key": ["hush"]}})", R"({"s3": "hush"})",
        R"({"s3": {"secret_access_key": "hush\n"}})", R"({"s3": {"session_token": "hush" "x"}})",
        R"({"s3": {"endpoint": "http://node:hush@127.0.0.1:1"}})"}) {
    EXPECT_TRUE(
        StartProgram("lockstep-agent", MakeConfigFlag(invalid_config)).WaitForExit(2, "agent.json"))
        << invalid_config;
  }
  ExpectNoSecretLeaked();
}

}  // namespace
}  // namespace lockstep::test
