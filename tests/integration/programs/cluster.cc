#include "tests/integration/programs/cluster.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <iostream>

#include "common/base/text.h"
#include "common/zookeeper/mirror.h"
#include "tests/support/retry_request.h"

namespace lockstep::test {
namespace {

// $1 is the test's directory and $2 the hook. A blocked hook exits when that directory is removed.
constexpr const char* kHookScript = R"(
echo "$LOCKSTEP_NODE $2 $LOCKSTEP_VERSION" >> "$1/journal"
while [ -e "$1/block/$LOCKSTEP_NODE.$2" ]; do sleep 0.01; done
if [ -e "$1/fail/$LOCKSTEP_NODE.$2" ] || [ -e "$LOCKSTEP_DATA_PATH/bad-$2" ]; then
  echo "$2 failed on $LOCKSTEP_VERSION"
  exit 7
fi
)";

std::string GetNodeName(const std::string& id) { return Split(id, '/').at(1); }

StringList Concatenate(StringList first, const StringList& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

ChildProcess::ChildProcess(const StringList& argv, fs::path log_path,
                           const std::string& zookeeper_address)
    : log_path_(std::move(log_path)),
      process_(Concatenate({"setpriv", "--pdeathsig", "KILL"}, argv), log_path_,
               {{"LOCKSTEP_ZK", zookeeper_address}}) {}

testing::AssertionResult ChildProcess::WaitForOutput(const std::string& expected_text) const {
  const auto has_text = [&] { return output().find(expected_text) != std::string::npos; };
  if (WaitUntil([&] { return has_text() || !is_running(); }) && has_text())
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "expected output containing " << expected_text << ", got:\n"
                                     << output();
}

testing::AssertionResult ChildProcess::WaitForExit(int exit_code,
                                                   const std::string& expected_text) const {
  if (!WaitUntil([&] { return !is_running(); })) {
    return testing::AssertionFailure() << "timed out waiting for the process to exit:\n"
                                       << output();
  }
  if (process_.Wait() == exit_code) return WaitForOutput(expected_text);
  return testing::AssertionFailure()
         << "expected exit code " << exit_code << ", got " << process_.Wait() << ":\n"
         << output();
}

StringList Cluster::AddDefaultAgentFlags(StringList flags) {
  for (const StringList& flag :
       {StringList{"--settle-time", "0"}, StringList{"--health-interval", "off"},
        StringList{"--missing-timeout", "0s"}}) {
    if (!std::ranges::contains(flags, flag.front())) flags.append_range(flag);
  }
  return flags;
}

StringList Cluster::AddHookFlags(StringList flags) {
  if (!fs::exists(directory / "hook")) WriteTestFile(directory / "hook", kHookScript);
  for (const std::string hook : {"verify", "drain", "reload", "health", "undrain"}) {
    if (std::ranges::contains(flags, "--" + hook)) continue;
    flags.push_back("--" + hook);
    flags.push_back(fmt::format("exec sh '{0}/hook' '{0}' {1}", directory.path().string(), hook));
  }
  return flags;
}

void Cluster::TearDown() {
  if (!HasFailure()) return;
  for (const auto& program : programs_) std::cout << "----\n" << program->output();
}

ChildProcess& Cluster::StartProgram(const std::string& program, const StringList& arguments) {
  return *programs_.emplace_back(std::make_unique<ChildProcess>(
      Concatenate({fs::path(PROGRAMS_DIRECTORY) / program}, arguments),
      directory / fmt::format("{}.log", programs_.size()), zookeeper_address));
}

ChildProcess& Cluster::StartCoordinator(const StringList& extra_flags) {
  return StartLockstep(Concatenate({"serve", "--session-timeout", "3s"}, extra_flags));
}

ChildProcess& Cluster::StartAgent(const std::string& id, const StringList& extra_flags) {
  StringList arguments{"--dataset", "index",         "--service",  Split(id, '/').front(),
                       "--node",    GetNodeName(id), "--data-dir", GetDataDir(id),
                       "--address", "127.0.0.1:1"};
  if (std::ranges::find(extra_flags, std::string_view("--session-timeout")) == extra_flags.end()) {
    arguments = Concatenate(arguments, {"--session-timeout", "3s"});
  }
  return StartAgentWithFlags(
      id, AddDefaultAgentFlags(AddHookFlags(Concatenate(arguments, extra_flags))));
}

ChildProcess& Cluster::StartAgentWithFlags(const std::string& id, const StringList& flags) {
  return *(agents_[id] = &StartProgram("lockstep-agent", flags));
}

void Cluster::KillAgent(const std::string& id) {
  agent(id).SendSignal(SIGKILL);
  ASSERT_TRUE(agent(id).WaitForExit(128 + SIGKILL));
}

fs::path Cluster::WriteSpec(const std::string& services, const std::string& spec_fields,
                            const std::string& dataset) {
  WriteTestFile(directory / "spec.json",
                fmt::format(R"({{"dataset": "{}", "services": {{{}}}{}{}}})", dataset, services,
                            spec_fields.empty() ? "" : ", ", spec_fields));
  return directory / "spec.json";
}

void Cluster::Deploy(const std::string& services, const std::map<std::string, int>& node_counts,
                     const std::string& spec_fields) {
  ASSERT_TRUE(StartLockstep({"apply", WriteSpec(services, spec_fields)}).WaitForExit(0, "created"));
  coordinator = &StartCoordinator();
  for (const auto& [service, node_count] : node_counts) {
    for (int number = 1; number <= node_count; ++number) {
      const std::string id = fmt::format("{0}/{0}{1}", service, number);
      if (!agents_.contains(id)) StartAgent(id);
    }
  }
  for (const auto& [id, process] : agents_) ASSERT_TRUE(WaitUntilJoined(id));
  ASSERT_TRUE(StartRollout("T1").WaitForExit(0));
  fs::remove(directory / "journal");
}

void Cluster::DeployPair(const std::string& spec_fields) {
  Deploy(kPairServices, {{"a", 2}, {"b", 2}}, spec_fields);
}

fs::path Cluster::CreateSource(const std::string& version) {
  fs::path source = directory / "sources" / version;
  for (const char* service : {"a", "b", "c", "d"}) {
    const fs::path file = source / service / "content";
    if (!fs::exists(file)) WriteTestFile(file, fmt::format("{} {}", service, version));
  }
  return source;
}

ChildProcess& Cluster::StartRollout(const std::string& version, const StringList& extra_flags) {
  return StartLockstep(Concatenate(
      {"rollout", "index", "--version", version, "--from", CreateSource(version)}, extra_flags));
}

fs::path Cluster::GetHookMarkerPath(const std::string& marker_kind, const std::string& id,
                                    const std::string& hook) const {
  return directory / marker_kind / (GetNodeName(id) + "." + hook);
}

void Cluster::BlockHook(const std::string& id, const std::string& hook) {
  WriteTestFile(GetHookMarkerPath("block", id, hook), "");
}

void Cluster::MakeHookFail(const std::string& id, const std::string& hook) {
  WriteTestFile(GetHookMarkerPath("fail", id, hook), "");
}

void Cluster::ResetHook(const std::string& id, const std::string& hook) {
  fs::remove(GetHookMarkerPath("fail", id, hook));
  fs::remove(GetHookMarkerPath("block", id, hook));
}

bool Cluster::WaitForHook(const std::string& id, const std::string& hook,
                          const std::string& version) const {
  const std::string line = Join({GetNodeName(id), hook, version}, " ");
  return WaitUntil([&] { return std::ranges::count(ReadJournal(), line) > 0; });
}

StringList Cluster::ReadJournal() const {
  StringList lines = Split(ReadFileOrEmpty(directory / "journal"), '\n');
  lines.pop_back();
  return lines;
}

fs::path Cluster::GetDataDir(const std::string& id) const {
  return directory / "nodes" / GetNodeName(id);
}

std::string Cluster::ReadCurrentContent(const std::string& id) const {
  return ReadFileOrEmpty(GetDataDir(id) / "index/current/content");
}

RoutingConfig Cluster::ReadRoutingConfig(const std::string& id) const {
  return DecodeRoutingConfig(ReadFileOrEmpty(GetDataDir(id) / kRoutingConfigFileName));
}

void Cluster::ExpectAllServe(const std::string& version) {
  EXPECT_EQ(ReadZnodeData("/updated/index"), version);
  for (const auto& [id, process] : agents_) {
    if (!process->is_running()) continue;
    EXPECT_EQ(ReadZnodeData("/data/index/" + id), version) << id;
    EXPECT_EQ(ReadCurrentContent(id), Split(id, '/').front() + " " + version);
    EXPECT_TRUE(ReadRoutingConfig(id).gate.open) << id;
    EXPECT_EQ(ReadRoutingConfig(id).gate.versions["index"], version) << id;
    EXPECT_EQ(ReadZnodeData("/updating/index/" + id), "(none)");
  }
}

zk::Reply Cluster::SendRequest(const std::function<void(zk::ReplyCallback)>& send_request) {
  return RetryUntilReply(loop_, session_, kWaitTimeout, send_request);
}

zk::Znode Cluster::ReadZnode(const std::string& path) {
  const zk::Reply reply =
      SendRequest([&](auto done) { session_.Get(path, nullptr, std::move(done)); });
  return reply.ok() ? reply.znode : zk::Znode{.data = "(none)"};
}

testing::AssertionResult Cluster::WaitForZnodeData(const std::string& path,
                                                   const std::string& expected_data) {
  if (WaitUntil([&] { return ReadZnodeData(path) == expected_data; }))
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << path << " is " << ReadZnodeData(path) << ", not " << expected_data;
}

bool Cluster::WaitUntilJoined(const std::string& id, const std::string& dataset) {
  return WaitUntil([&] {
    return ReadZnode(fmt::format("/lockstep/presence/{}/{}", dataset, id)).ephemeral_owner != 0;
  });
}

StringList Cluster::ListChildren(const std::string& path) {
  StringList names = SendRequest([&](auto done) {
                       session_.GetChildren(path, nullptr, std::move(done));
                     }).children;
  std::ranges::sort(names);
  return names;
}

void Cluster::CommitOp(zk::Op op) {
  ASSERT_TRUE(SendRequest([&](auto done) { session_.Commit({op}, std::move(done)); }).ok());
}

NodeRecord Cluster::ReadNodeRecord(const std::string& id) {
  return Decode<NodeRecord>(ReadZnodeData("/lockstep/nodes/index/" + id));
}

StringList Cluster::SnapshotZnodes(const std::string& path) {
  StringList znodes{fmt::format("{} {}", path, ReadZnode(path).modify_zxid)};
  for (const std::string& name : ListChildren(path)) {
    znodes = Concatenate(std::move(znodes), SnapshotZnodes(zk::MakeChildPath(path, name)));
  }
  return znodes;
}

}  // namespace lockstep::test
