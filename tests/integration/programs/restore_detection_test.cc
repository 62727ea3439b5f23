// ZooKeeper loses its data, is restored from a backup, or is edited manually.
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "tests/integration/programs/operator_fixture.h"

namespace lockstep::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class RestoreDetection : public OperatorTest {
 protected:
  void RunRolloutToCompletion(const std::string& version) {
    ASSERT_TRUE(StartRollout(version).WaitForExit(0));
  }

  // Waits until all four nodes have registered again and the leader has reconciled.
  ReportedBlocker WaitForRestoreBlocker() {
    ReportedBlocker blocker;
    EXPECT_TRUE(
        WaitUntil([&] { return (blocker = WaitForBlocker("restored")).nodes.size() == 4; }));
    WaitForReconcile();
    return blocker;
  }

  void ExpectNodesUnchanged(const StringList& journal_before) {
    EXPECT_EQ(ReadJournal(), journal_before);
    EXPECT_THAT(ListNodesServing("T3"), ElementsAre("a/a1", "a/a2", "b/b1", "b/b2"));
    EXPECT_THAT(ListSlotHolders(), IsEmpty());
    for (const char* version : {"T2", "T3"}) {
      EXPECT_TRUE(fs::exists(GetDataDir("b/b1") / "index/versions" / version)) << version;
    }
  }
};

TEST_F(RestoreDetection, AnOlderBackupMovesNoNodeUntilAVersionIsNamed) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  zookeeper.BackUp();
  ASSERT_NO_FATAL_FAILURE(RunRolloutToCompletion("T2"));
  ASSERT_NO_FATAL_FAILURE(RunRolloutToCompletion("T3"));
  const StringList journal_before = ReadJournal();
  zookeeper.Restore();

  EXPECT_THAT(WaitForRestoreBlocker().suggested_action,
              HasSubstr("lockstep rollout index --version T3 --from"));
  EXPECT_EQ(ReadZnodeData("/data/index"), "T1");
  EXPECT_TRUE(StartLockstep({"rollout", "index"}).WaitForExit(2, "so give --from"));
  EXPECT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(2, "so give --to"));
  EXPECT_TRUE(WaitUntil(
      [&] { return ReadRoutingConfig("a/a1").routes.at("b").at(0).versions.at("index") == "T3"; }));
  ExpectNodesUnchanged(journal_before);

  ASSERT_NO_FATAL_FAILURE(RunRolloutToCompletion("T3"));
  EXPECT_EQ(ReadZnodeData("/updated/index"), "T3");
  ExpectNodesUnchanged(journal_before);
  EXPECT_TRUE(StartLockstep({"rollback", "index", "--to", "T1"}).WaitForExit(0));
  ExpectAllServe("T1");
}

TEST_F(RestoreDetection, ARolloutRequestedBeforeAgentsReconnectRevertsNoNode) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  zookeeper.BackUp();
  ASSERT_NO_FATAL_FAILURE(RunRolloutToCompletion("T2"));
  ASSERT_NO_FATAL_FAILURE(RunRolloutToCompletion("T3"));
  const StringList journal_before = ReadJournal();
  const StringList ids = ListNodes();
  for (const std::string& id : ids) KillAgent(id);
  zookeeper.Restore();
  ASSERT_TRUE(
      StartLockstep({"rollout", "index", "--version", "hourly", "--detach"}).WaitForExit(0));
  ASSERT_TRUE(WaitForZnodeData("/data/index", "hourly"));
  for (const std::string& id : ids) StartAgent(id);
  WaitForRestoreBlocker();
  ExpectNodesUnchanged(journal_before);

  WriteTestFile(CreateSource("T4") / "b/bad-verify", "");
  EXPECT_TRUE(StartRollout("T4").WaitForExit(1, "stopped on the way to T4"));
  WaitForReconcile();
  EXPECT_THAT(ListNodesServing("T3"), testing::SizeIs(4));
}

TEST_F(RestoreDetection, ABackupFromMidRolloutDoesNotReopenIt) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(3, kManualCanary));
  ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForStepHold(1));
  zookeeper.BackUp();
  ASSERT_TRUE(ResumeRollout().WaitForExit(0));
  ASSERT_TRUE(rollout.WaitForExit(0));
  ASSERT_TRUE(WaitUntil([&] {
    return nlohmann::json::parse(ReadFileOrEmpty(GetDataDir("a/a1") / "index/state.json"))
               .at("serial") == ReadRollouts().epoch;
  }));
  zookeeper.Restore();
  EXPECT_THAT(WaitForBlocker("restored").suggested_action, HasSubstr("lockstep rollout index"));
}

TEST_F(RestoreDetection, AnEmptyZooKeeperRemovesNoDataAndLocalCopiesCanBeRepublished) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  ASSERT_NO_FATAL_FAILURE(RunRolloutToCompletion("T2"));
  ASSERT_NO_FATAL_FAILURE(RunRolloutToCompletion("T3"));
  const StringList journal_before = ReadJournal();
  zookeeper.Wipe();
  zookeeper.Start();
  ASSERT_TRUE(ApplySpec(kPairServices).WaitForExit(0));
  WaitForRestoreBlocker();
  ExpectNodesUnchanged(journal_before);

  const auto make_local_source = [&](const std::string& id) {
    return id.substr(0, 1) + "=" + (GetDataDir(id) / "index/versions/T3").string();
  };
  EXPECT_TRUE(StartLockstep({"rollout", "index", "--version", "T3", "--from",
                             make_local_source("a/a1"), "--from", make_local_source("b/b1")})
                  .WaitForExit(0));
  EXPECT_EQ(ReadZnodeData("/updated/index"), "T3");
  ExpectNodesUnchanged(journal_before);
}

TEST_F(RestoreDetection, ManuallyDeletedRoutesAreRecreated) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const std::string routes_path = "/lockstep/routes/index/b";
  const int64_t round_before = Decode<RoutesHeader>(ReadZnodeData(routes_path)).round.number;
  coordinator->SendSignal(SIGSTOP);
  CommitOp(zk::Op::Delete(routes_path + "/0"));
  CommitOp(zk::Op::Delete(routes_path));
  coordinator->SendSignal(SIGCONT);
  ASSERT_NO_FATAL_FAILURE(RunRolloutToCompletion("T2"));
  EXPECT_GT(Decode<RoutesHeader>(ReadZnodeData(routes_path)).round.number, round_before);
  EXPECT_EQ(Decode<RoutePage>(ReadZnodeData(routes_path + "/0")).nodes.size(), 2);
}

TEST_F(RestoreDetection, EachCorruptOrNewerRecordIsReportedAndLeftUnchanged) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const StringList journal_before = ReadJournal();
  for (const std::string relative_path :
       {"specs/index", "rollouts/index", "nodes/index/b/b1", "presence/index/b/b1",
        "routes/index/b", "routes/index/b/0", "splits/index", "turns/index"}) {
    const std::string path = "/lockstep/" + relative_path;
    if (relative_path == "turns/index") CommitOp(zk::Op::Create(path, Encode(SlotQuota())));
    const std::string valid_record = ReadZnodeData(path);
    nlohmann::json newer_format_record = nlohmann::json::parse(valid_record);
    newer_format_record["format"] = 2;
    for (const auto& [unreadable_record, expected_error] :
         {std::pair{valid_record.substr(0, 20), "damaged"},
          {std::string(50'000, '['), "damaged"},
          {newer_format_record.dump(), "written in format 2"}}) {
      CommitOp(zk::Op::Set(path, unreadable_record));
      EXPECT_TRUE(StartLockstep({"status"}).WaitForExit(0, path + ": " + expected_error));
      EXPECT_TRUE(coordinator->WaitForOutput(path + ": " + expected_error));
      EXPECT_TRUE(StartRollout("T2").WaitForExit(2, path));
      EXPECT_TRUE(ApplySpec(kPairServices, kPauseOnFailure).WaitForExit(2, path));
      EXPECT_EQ(ReadZnodeData(path), unreadable_record);
    }
    CommitOp(zk::Op::Set(path, valid_record));
  }
  EXPECT_EQ(ReadJournal(), journal_before);
  ASSERT_NO_FATAL_FAILURE(RunRolloutToCompletion("T2"));
  ExpectAllServe("T2");
}

}  // namespace
}  // namespace lockstep::test
