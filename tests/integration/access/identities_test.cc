// The permissions of the operator, agent, reader and unauthenticated clients on a real ZooKeeper.
#include <fmt/core.h>

#include <csignal>
#include <set>

#include "common/base/text.h"
#include "common/storage/paths.h"
#include "common/storage/schema.h"
#include "common/storage/zookeeper_options.h"
#include "common/zookeeper/mirror.h"
#include "tests/integration/programs/cluster.h"
#include "tests/support/input_error.h"
#include "tests/support/retry_request.h"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using zk::Op;
using Permissions = std::set<std::string>;

constexpr const char* kQueueOrderFields = R"("min_capacity": "0%", "order": "queue")";

StringList operator+(StringList arguments, const StringList& suffix) {
  arguments.insert(arguments.end(), suffix.begin(), suffix.end());
  return arguments;
}

std::string ReadPassword(const fs::path& auth_file) {
  return GetPasswords({.login = ReadAuthFile(auth_file)}).at(0);
}

// A raw ZooKeeper client with an optional auth file. It has none of the programs' role checks, so
// only the ACLs limit it.
class AclProbe {
 public:
  AclProbe(const std::string& zookeeper_address, const fs::path& auth_file)
      : session_(loop_, {.address = zookeeper_address,
                         .login = auth_file.empty() ? std::nullopt
                                                    : std::optional(ReadAuthFile(auth_file))}) {}

  zk::Reply ReadZnode(const std::string& path) {
    return SendRequest([&](const auto& done) { session_.Get(path, nullptr, std::move(done)); });
  }

  StringList ListTree(const std::string& path = "/") {
    const zk::Reply reply =
        SendRequest([&](const auto& done) { session_.GetChildren(path, nullptr, done); });
    EXPECT_NE(reply.code, zk::Code::kDenied) << path;
    StringList tree{path};
    for (const std::string& name : reply.children)
      tree = tree + ListTree(zk::MakeChildPath(path, name));
    return tree;
  }

  // Commits `op` with a check that always fails, so nothing changes, and tests which one failed.
  bool IsPermitted(const Op& op) {
    const zk::Reply reply = SendRequest(
        [&](const auto& done) { session_.Commit({op, Op::Check("/nonexistent")}, done); });
    // kNoNode for the path of `op` means that it was deleted meanwhile, which shows no permission.
    return reply.code != zk::Code::kDenied &&
           (reply.code != zk::Code::kNoNode || reply.path == "/nonexistent");
  }

  // Returns "<verb> <path>" for each permitted write, with "*" for a name that varies between runs.
  Permissions ListWritePermissions(const StringList& tree) {
    Permissions permissions;
    for (const std::string& path : tree) {
      const std::string parent = path.substr(0, path.rfind('/'));
      const bool name_varies = parent.starts_with("/locks/") || parent.ends_with("routes/index/a");
      const std::string name = name_varies ? parent + "/*" : path;
      if (IsPermitted(Op::Set(path, ""))) permissions.insert("set " + name);
      if (IsPermitted(Op::Create(zk::MakeChildPath(path, "new"))))
        permissions.insert("create in " + name);
      if (!parent.empty() && IsPermitted(Op::Delete(path)))
        permissions.insert("delete in " + parent);
      if (SetAcl(path, zk::MakeOpenAcl())) permissions.insert("open " + name);
    }
    return permissions;
  }

  bool SetAcl(const std::string& path, const zk::Acl& acl) {
    return SendRequest([&](const auto& done) { session_.SetAcl(path, acl, done); }).ok();
  }

  void ExpectNoAccess(const StringList& tree) {
    for (const std::string& path : tree) EXPECT_FALSE(ReadZnode(path).ok()) << path;
    EXPECT_THAT(ListWritePermissions(tree), IsEmpty());
  }

 private:
  zk::Reply SendRequest(const std::function<void(zk::ReplyCallback)>& send_request) {
    return RetryUntilReply(loop_, session_, kWaitTimeout, send_request);
  }

  AsioLoop loop_;
  zk::Session session_;
};

// Returns the permissions that the agent role has in any dataset, for `node` of the service "a".
Permissions GetBaseAgentPermissions(const std::string& node) {
  Permissions permissions{"create in /locks/a",
                          "delete in /locks/a",
                          "set /locks/a/*",
                          "delete in /updating/index/a",
                          "create in /lockstep/gateways/index",
                          "create in /lockstep/statistics/index"};
  for (const auto root : {paths::kVersionLabels, paths::kNodes, paths::kPresence}) {
    const std::string service = paths::BuildPath(root, "index", "a");
    permissions.insert(
        {"create in " + service, "delete in " + service, "set " + paths::BuildPath(service, node)});
  }
  return permissions;
}

class Identities : public Cluster {
 protected:
  void SetUp() override {
    zookeeper_address += "/fleet";
    for (const char* auth_directory_name : {"keys", "other"}) {
      ASSERT_TRUE(
          StartLockstep({"access", "create", directory / auth_directory_name}).WaitForExit(0));
    }
  }

  [[nodiscard]] fs::path GetAuthFilePath(const std::string& role,
                                         const std::string& auth_directory_name = "keys") const {
    return directory / auth_directory_name / (role + ".json");
  }
  [[nodiscard]] StringList MakeAuthFlags(const std::string& role,
                                         const std::string& auth_directory_name = "keys") const {
    return {"--zk-auth-file", GetAuthFilePath(role, auth_directory_name)};
  }
  ChildProcess& RunAs(const std::string& role, const StringList& arguments) {
    return StartLockstep(MakeAuthFlags(role) + arguments);
  }
  ChildProcess& RunAsOperator(const StringList& arguments) { return RunAs("operator", arguments); }
  StringList ListTree() {
    return AclProbe(zookeeper_address, GetAuthFilePath("operator")).ListTree();
  }

  // Leaves a1 in the middle of its swap to T2, with its slot and its lock.
  void StartRolloutAndBlockReload() {
    ASSERT_TRUE(agent("a/a1").WaitForOutput("joined"));
    ASSERT_TRUE(StartRollout("T1", MakeAuthFlags("operator")).WaitForExit(0));
    BlockHook("a/a1", "reload");
    ASSERT_TRUE(
        StartRollout("T2", MakeAuthFlags("operator") + StringList{"--detach"}).WaitForExit(0));
    ASSERT_TRUE(WaitForHook("a/a1", "reload", "T2"));
  }

  void FinishSwap() {
    ResetHook("a/a1", "reload");
    ASSERT_TRUE(StartRollout("T2", MakeAuthFlags("operator")).WaitForExit(0));
    EXPECT_EQ(ReadCurrentContent("a/a1"), "a T2");
  }

  bool IsPermittedForAgent(const Op& op) {
    return AclProbe(zookeeper_address, GetAuthFilePath("agent")).IsPermitted(op);
  }
};

TEST_F(Identities, UnderACoordinatorAnAgentOnlyReportsAndAReaderOnlyReads) {
  ASSERT_TRUE(RunAsOperator({"apply", WriteSpec(R"("a": {})", kZeroMinCapacity)}).WaitForExit(0));
  const ChildProcess& leader =
      StartCoordinator(MakeAuthFlags("operator") + StringList{"--notify", "true"});
  StartAgent("a/a1", MakeAuthFlags("agent") + StringList{"--session-timeout", "30s"});
  WriteTestFile(directory / "gateway.json",
                R"({"gateway": true, "dataset": "index", "node": "front",
      "data_dir": "front", "zk_auth_file": "keys/agent.json"})");
  ASSERT_TRUE(StartProgram("lockstep-agent", {"--config", directory / "gateway.json"})
                  .WaitForOutput("joined"));
  ASSERT_NO_FATAL_FAILURE(StartRolloutAndBlockReload());

  const StringList tree = ListTree();
  Permissions expected = GetBaseAgentPermissions("a1");
  expected.insert({"delete in /lockstep/gateways/index", "set /lockstep/gateways/index/front"});
  EXPECT_EQ(AclProbe(zookeeper_address, GetAuthFilePath("agent")).ListWritePermissions(tree),
            expected);
  EXPECT_THAT(AclProbe(zookeeper_address, GetAuthFilePath("reader")).ListWritePermissions(tree),
              IsEmpty());
  AclProbe(zookeeper_address, "").ExpectNoAccess(tree);
  AclProbe(zookeeper_address, GetAuthFilePath("operator", "other")).ExpectNoAccess(tree);
  ASSERT_NO_FATAL_FAILURE(FinishSwap());

  EXPECT_TRUE(RunAs("reader", {"status"}).WaitForExit(0, "index: steady on T2"));
  EXPECT_TRUE(RunAs("reader", {"history", "index"}).WaitForExit(0, "T2"));
  EXPECT_TRUE(RunAs("reader", {"plan", "index"}).WaitForExit(0));
  EXPECT_TRUE(RunAs("reader", {"tree"}).WaitForExit(0, "a1 = T2"));
  for (const char* role : {"agent", "reader"}) {
    for (const StringList& command : std::vector<StringList>{{"rollout", "index"},
                                                             {"rollback", "index"},
                                                             {"pause", "index"},
                                                             {"apply", directory / "spec.json"},
                                                             {"node", "drain", "a/a1"},
                                                             {"access", "protect"},
                                                             {"serve"}}) {
      EXPECT_TRUE(RunAs(role, command).WaitForExit(2, "needs the operator's auth file"))
          << command[0];
    }
  }
  EXPECT_TRUE(RunAs("reader", {"lock", "a", "--", "true"}).WaitForExit(2, "is the reader's"));
  EXPECT_TRUE(RunAs("agent", {"lock", "a", "--", "true"}).WaitForExit(0));
  EXPECT_TRUE(
      RunAs("agent", {"lock", "backup", "--", "true"}).WaitForExit(2, "there is no lock backup"));
  EXPECT_TRUE(RunAsOperator({"lock", "backup", "--", "true"}).WaitForExit(0));
  EXPECT_TRUE(
      RunAs("agent", {"lock", "backup", "--kind", "exclusive", "--", "true"}).WaitForExit(0));

  // The ACL that an interrupted password rotation leaves.
  leader.SendSignal(SIGTERM);
  AclProbe operator_probe(zookeeper_address, GetAuthFilePath("operator"));
  const std::string record_path = "/lockstep/nodes/index/a/a1";
  ASSERT_TRUE(operator_probe.SetAcl(
      record_path, MakeAcl(ReadAuthFile(GetAuthFilePath("operator", "other")), record_path)));
  EXPECT_TRUE(StartCoordinator(MakeAuthFlags("operator"))
                  .WaitForOutput("cannot reconcile the dataset, because of " + record_path));
  EXPECT_EQ(
      DecodeRoutingConfig(ReadFileOrEmpty(directory / "front/routes.json")).routes["a"].size(), 1);
}

TEST_F(Identities, AgentsHaveEmbeddedLeaderPermissionsOnlyInQueueOrder) {
  ASSERT_TRUE(RunAsOperator({"apply", WriteSpec(R"("z": {})", "", "another")}).WaitForExit(0));
  ASSERT_TRUE(RunAsOperator({"apply", WriteSpec(R"("a": {})", kQueueOrderFields)}).WaitForExit(0));
  StartAgent("a/a1", MakeAuthFlags("agent") + StringList{"--session-timeout", "30s"});
  ASSERT_NO_FATAL_FAILURE(StartRolloutAndBlockReload());

  StringList tree = ListTree();
  AclProbe(zookeeper_address, "").ExpectNoAccess(tree);
  EXPECT_THAT(AclProbe(zookeeper_address, GetAuthFilePath("reader")).ListWritePermissions(tree),
              IsEmpty());
  EXPECT_FALSE(IsPermittedForAgent(Op::Set("/lockstep/rollouts/another", "")));
  std::erase_if(tree, [](const std::string& path) {
    return path.find("another") != std::string::npos || path == "/locks/z";
  });
  const Permissions leader_permissions{"set /data/index",
                                       "set /data/index/a",
                                       "set /updated/index",
                                       "create in /updating/index/a",
                                       "set /updating/index/a/a1",
                                       "set /lockstep/rollouts/index",
                                       "set /lockstep/history/index",
                                       "set /lockstep/splits/index",
                                       "set /lockstep/turns/index",
                                       "create in /lockstep/timings/index",
                                       "delete in /lockstep/timings/index",
                                       "set /lockstep/routes/index/a",
                                       "set /lockstep/routes/index/a/*",
                                       "create in /lockstep/routes/index/a",
                                       "delete in /lockstep/routes/index/a"};
  Permissions expected = GetBaseAgentPermissions("a1");
  expected.insert(leader_permissions.begin(), leader_permissions.end());
  expected.insert({"create in /lockstep/stewards/index", "delete in /lockstep/stewards/index"});
  EXPECT_EQ(AclProbe(zookeeper_address, GetAuthFilePath("agent")).ListWritePermissions(tree),
            expected);
  ASSERT_NO_FATAL_FAILURE(FinishSwap());

  ASSERT_TRUE(RunAsOperator({"apply", WriteSpec(R"("a": {})", kZeroMinCapacity)}).WaitForExit(0));
  const Permissions remaining_permissions =
      AclProbe(zookeeper_address, GetAuthFilePath("agent")).ListWritePermissions(tree);
  for (const std::string& permission : leader_permissions)
    EXPECT_THAT(remaining_permissions, Not(Contains(permission)));

  ASSERT_TRUE(RunAsOperator({"apply", WriteSpec(R"("a": {})", kQueueOrderFields)}).WaitForExit(0));
  EXPECT_TRUE(RunAsOperator({"rollback", "index"}).WaitForExit(0));
  EXPECT_EQ(ReadCurrentContent("a/a1"), "a T1");
}

TEST_F(Identities, AgentsPublishOnlyTheVersionAllowedAndOnlyUntilItIsAdopted) {
  const auto start_adopting_agent = [&](const std::string& id) -> ChildProcess& {
    return StartAgent(
        id, MakeAuthFlags("agent") +
                StringList{"--adopt", "T0=" + (CreateSource("T0") / id.substr(0, 1)).string()});
  };
  const Op rewrite_release_op = Op::Set("/lockstep/releases/index/T0", "");
  ASSERT_TRUE(RunAsOperator({"apply", WriteSpec(kPairServices, kZeroMinCapacity)}).WaitForExit(0));
  const ChildProcess& leader = StartCoordinator(MakeAuthFlags("operator"));
  ASSERT_TRUE(start_adopting_agent("a/a1").WaitForOutput("run `lockstep access adopt index T0`"));

  ASSERT_TRUE(RunAsOperator({"access", "adopt", "index", "typo"}).WaitForExit(0));
  ASSERT_TRUE(RunAsOperator({"access", "adopt", "index", "T0"}).WaitForExit(0));
  ASSERT_TRUE(agent("a/a1").WaitForOutput("joined"));
  EXPECT_TRUE(IsPermittedForAgent(rewrite_release_op));
  EXPECT_FALSE(IsPermittedForAgent(Op::Set("/lockstep/releases/index/typo", "")));
  EXPECT_FALSE(IsPermittedForAgent(Op::Create("/lockstep/releases/index/T9")));

  start_adopting_agent("b/b1");
  ASSERT_TRUE(leader.WaitForOutput("agents can no longer write the release T0"));
  EXPECT_FALSE(IsPermittedForAgent(rewrite_release_op));
  const zk::Reply release =
      AclProbe(zookeeper_address, GetAuthFilePath("reader")).ReadZnode(rewrite_release_op.path);
  EXPECT_EQ(GetKeys(Decode<Release>(release.znode.data).artifacts), (StringList{"a", "b"}));
  EXPECT_TRUE(
      RunAsOperator({"access", "adopt", "index", "T0"}).WaitForExit(2, "already has a version"));

  ASSERT_TRUE(RunAsOperator({"apply", WriteSpec(R"("a": {"calls": ["b", "c"]}, "b": {}, "c": {})",
                                                kZeroMinCapacity)})
                  .WaitForExit(0));
  EXPECT_TRUE(start_adopting_agent("c/c1").WaitForOutput("joined"));
  EXPECT_EQ(AclProbe(zookeeper_address, GetAuthFilePath("reader"))
                .ReadZnode(rewrite_release_op.path)
                .znode.data,
            release.znode.data);
}

TEST_F(Identities, WithNoCoordinatorTheNextCommandEndsAnAdoption) {
  const fs::path spec = WriteSpec(R"("a": {})", kQueueOrderFields);
  ASSERT_TRUE(RunAsOperator({"apply", spec}).WaitForExit(0));
  ASSERT_TRUE(RunAsOperator({"access", "adopt", "index", "T0"}).WaitForExit(0));
  ASSERT_TRUE(RunAsOperator({"apply", spec}).WaitForExit(0));
  ASSERT_TRUE(StartAgent("a/a1", MakeAuthFlags("agent") + StringList{"--adopt", "T0"})
                  .WaitForOutput("adopted T0"));
  const Op rewrite_release_op = Op::Set("/lockstep/releases/index/T0", "");
  EXPECT_TRUE(IsPermittedForAgent(rewrite_release_op));
  ASSERT_TRUE(StartRollout("T1", MakeAuthFlags("operator")).WaitForExit(0));
  EXPECT_FALSE(IsPermittedForAgent(rewrite_release_op));
}

TEST_F(Identities, WrongOrMissingPasswordsFailAtStartAndNoneIsEverShown) {
  const ChildProcess& waiting_agent = StartAgent("a/a9", MakeAuthFlags("agent", "other"));
  ASSERT_TRUE(waiting_agent.WaitForOutput("waiting for the dataset"));
  ASSERT_TRUE(RunAsOperator({"apply", WriteSpec(R"("a": {})", kQueueOrderFields)}).WaitForExit(0));
  EXPECT_TRUE(waiting_agent.WaitForExit(2, "does not accept the agent's password"));

  for (const StringList& command :
       std::vector<StringList>{{"status"}, {"serve"}, {"lock", "a", "--", "true"}}) {
    EXPECT_TRUE(StartLockstep(command).WaitForExit(2, "no password was given"));
    EXPECT_TRUE(StartLockstep(MakeAuthFlags("operator", "other") + command)
                    .WaitForExit(2, "does not accept the operator's password in " +
                                        GetAuthFilePath("operator", "other").string()));
  }
  EXPECT_TRUE(StartAgent("a/a1").WaitForExit(2, "no password was given"));
  EXPECT_TRUE(
      StartAgent("a/a1", MakeAuthFlags("operator")).WaitForExit(2, "needs the agent's auth file"));

  const std::string leaking_hook = fmt::format(
      "env >{}; cat /proc/$PPID/cmdline >>{}; cat {}; ! test -e $LOCKSTEP_DATA_PATH/bad",
      (directory / "hook-environment.log").string(), (directory / "hook-environment.log").string(),
      GetAuthFilePath("agent").string());
  const StringList agent_flags = MakeAuthFlags("agent") + StringList{"--verify", leaking_hook};
  ASSERT_TRUE(StartAgent("a/a1", agent_flags).WaitForOutput("joined"));
  ASSERT_TRUE(StartRollout("T1", MakeAuthFlags("operator")).WaitForExit(0));

  KillAgent("a/a1");
  zookeeper.Kill();
  ASSERT_TRUE(
      StartAgent("a/a1", MakeAuthFlags("agent", "other")).WaitForOutput("waiting for ZooKeeper"));
  EXPECT_TRUE(ReadRoutingConfig("a/a1").gate.open);
  zookeeper.Start();
  ASSERT_TRUE(agent("a/a1").WaitForExit(2, "does not accept the agent's password"));
  EXPECT_TRUE(ReadRoutingConfig("a/a1").gate.open);

  // The agent must send its password again on each reconnection.
  ASSERT_TRUE(StartAgent("a/a1", agent_flags).WaitForOutput("joined"));
  zookeeper.Kill();
  zookeeper.Start();
  WriteTestFile(CreateSource("T2") / "a/bad", "");
  EXPECT_TRUE(
      StartRollout("T2", MakeAuthFlags("operator")).WaitForExit(1, R"-("password": "(secret)")-"));

  EXPECT_THAT(ReadFileOrEmpty(directory / "hook-environment.log"),
              AllOf(HasSubstr("LOCKSTEP_NODE"), HasSubstr("--verify")));
  for (const auto& log : fs::directory_iterator(directory.path())) {
    if (log.path().extension() != ".log") continue;
    for (const char* auth_directory_name : {"keys", "other"}) {
      for (const char* role : {"operator", "agent"}) {
        EXPECT_THAT(ReadFileOrEmpty(log),
                    Not(HasSubstr(ReadPassword(GetAuthFilePath(role, auth_directory_name)))))
            << log;
      }
    }
  }
}

TEST_F(Identities, ProtectSetsAclsOnALiveTreeAndRotatesPasswords) {
  zookeeper_address = zookeeper.address();
  CommitOp(Op::Create("/neighbour", "not ours"));
  ASSERT_NO_FATAL_FAILURE(Deploy(R"("a": {})", {{"a", 1}}, kQueueOrderFields));
  EXPECT_TRUE(
      RunAs("reader", {"status"}).WaitForExit(2, "open to all; run `lockstep access protect --zk"));
  const auto list_lockstep_tree = [&](const std::string& auth_directory_name) {
    StringList tree =
        AclProbe(zookeeper_address, GetAuthFilePath("operator", auth_directory_name)).ListTree();
    std::erase_if(tree, [](const std::string& path) {
      return path == "/" || path == "/neighbour" || path.starts_with("/zookeeper");
    });
    return tree;
  };

  ASSERT_TRUE(RunAsOperator({"access", "protect"}).WaitForExit(0, "is protected"));
  AclProbe(zookeeper_address, "").ExpectNoAccess(list_lockstep_tree("keys"));
  EXPECT_EQ(ReadZnodeData("/neighbour"), "not ours");
  EXPECT_TRUE(coordinator->WaitForExit(2, "no password was given"));
  EXPECT_TRUE(RunAsOperator({"access", "protect"}).WaitForExit(0, "changed the ACL of 0 znodes"));
  KillAgent("a/a1");
  ASSERT_TRUE(StartAgent("a/a1", MakeAuthFlags("agent")).WaitForOutput("joined"));
  ASSERT_TRUE(StartRollout("T2", MakeAuthFlags("operator")).WaitForExit(0));

  const StringList rotate_arguments =
      MakeAuthFlags("operator", "other") + StringList{"access", "protect"};
  EXPECT_TRUE(StartLockstep(rotate_arguments).WaitForExit(2, "does not accept"));
  ASSERT_TRUE(
      StartLockstep(rotate_arguments + StringList{"--previous", GetAuthFilePath("operator")})
          .WaitForExit(0));
  for (const char* role : {"operator", "agent", "reader"}) {
    AclProbe(zookeeper_address, GetAuthFilePath(role)).ExpectNoAccess(list_lockstep_tree("other"));
  }

  // An agent that is locked out keeps its node in service, even in a new session.
  agent("a/a1").SendSignal(SIGSTOP);
  AclProbe reader(zookeeper_address, GetAuthFilePath("reader", "other"));
  ASSERT_TRUE(WaitUntil([&] { return !reader.ReadZnode("/lockstep/presence/index/a/a1").ok(); }));
  agent("a/a1").SendSignal(SIGCONT);
  ASSERT_TRUE(agent("a/a1").WaitForOutput("permission denied to read znode"));
  EXPECT_TRUE(agent("a/a1").is_running());
  EXPECT_TRUE(ReadRoutingConfig("a/a1").gate.open);
  KillAgent("a/a1");
  ASSERT_TRUE(StartAgent("a/a1", MakeAuthFlags("agent", "other")).WaitForOutput("joined"));
  ASSERT_TRUE(StartRollout("T3", MakeAuthFlags("operator", "other")).WaitForExit(0));
  EXPECT_EQ(ReadCurrentContent("a/a1"), "a T3");
}

TEST_F(Identities, TheLargestSpecFitsWithItsAcls) {
  const std::string dataset(100, 'd');
  const std::string services = R"("a": {"shards": 256, "calls": ["b"]}, "b": {"shards": 256})";
  EXPECT_TRUE(
      RunAsOperator({"apply", WriteSpec(services, "", dataset)}).WaitForExit(0, "512 services"));
}

class AuthFiles : public testing::Test {
 protected:
  [[nodiscard]] std::unique_ptr<ChildProcess> StartAccessCreate() const {
    return std::make_unique<ChildProcess>(StringList{fs::path(PROGRAMS_DIRECTORY) / "lockstep",
                                                     "access", "create", directory / "keys"},
                                          directory / "log", "");
  }

  fs::path WriteAuthFileText(const std::string& text, int mode = 0600) {
    WriteTestFile(directory / "auth.json", text);
    fs::permissions(directory / "auth.json", fs::perms(mode));
    return directory / "auth.json";
  }

  TempDirectory directory;
};

TEST_F(AuthFiles, EachIsPrivateContainsOnePasswordAndIsNeverOverwritten) {
  ASSERT_TRUE(StartAccessCreate()->WaitForExit(0));
  EXPECT_EQ(fs::status(directory / "keys").permissions(), fs::perms(0700));
  const StringList names{"keys/operator.json", "keys/agent.json", "keys/reader.json"};
  for (const std::string& name : names) {
    EXPECT_EQ(fs::status(directory / name).permissions(), fs::perms(0600));
    for (const std::string& other : names) {
      EXPECT_EQ(ReadFileOrEmpty(directory / name).find(ReadPassword(directory / other)) !=
                    std::string::npos,
                name == other);
    }
  }
  const std::string content_before = ReadFileOrEmpty(directory / "keys/reader.json");
  fs::remove(directory / "keys/operator.json");
  EXPECT_TRUE(StartAccessCreate()->WaitForExit(2, "exists"));
  EXPECT_FALSE(fs::exists(directory / "keys/operator.json"));
  EXPECT_EQ(ReadFileOrEmpty(directory / "keys/reader.json"), content_before);
}

TEST_F(AuthFiles, InvalidFilesAreRefusedWithoutQuotingThePassword) {
  const std::string valid_json = R"({"format": 1, "role": "reader", "password": "hunter2"})";
  EXPECT_EQ(ReadPassword(WriteAuthFileText("\xef\xbb\xbf// Ours\r\n" + valid_json + "\r\n", 0400)),
            "hunter2");
  const auto expect_error = [&](const std::string& text, const std::string& expected_error,
                                int mode = 0600) {
    EXPECT_THAT(
        CaptureInputError([&] { ReadAuthFile(WriteAuthFileText(text, mode)); }),
        AllOf(HasSubstr("auth.json"), HasSubstr(expected_error), Not(HasSubstr("hunter2"))));
  };
  expect_error(valid_json, "open to other users (mode 604)", 0604);
  expect_error(valid_json, "open to other users (mode 640)", 0640);
  expect_error(valid_json, "open to other users (mode 620)", 0620);
  expect_error("reader:hunter2", "invalid JSON");
  expect_error(R"({"format": 1, "role": "reader", "password": "hunter2)", "invalid JSON");
  expect_error(R"({"format": 2, "role": "reader", "password": "hunter2"})", "only format 1");
  expect_error(R"({"format": 1, "role": "hunter2", "password": "reader"})", "role: expected");
  expect_error(R"({"format": 1, "role": "reader", "password": ""})", "password: it is empty");
  expect_error(R"({"format": 1, "role": "agent", "password": "hunter2"})",
               R"("digests" is missing)");
  expect_error(
      R"({"format": 1, "role": "agent", "password": "x", "digests": {"operator": "hunter2"}})",
      "digests.operator: this is not a digest");
}

}  // namespace
}  // namespace lockstep::test
