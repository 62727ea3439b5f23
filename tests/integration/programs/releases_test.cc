// A release is deleted only once nothing references it.
#include "tests/integration/programs/cluster.h"

namespace lockstep::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::Not;
using testing::SizeIs;
using testing::UnorderedElementsAreArray;

class Releases : public Cluster {
 protected:
  StringList ListReleases() { return ListChildren("/lockstep/releases/index"); }

  ChildProcess& RollOutOtherContentAs(const std::string& version) {
    return StartLockstep(
        {"rollout", "index", "--version", version, "--from", CreateSource("other")});
  }
};

TEST_F(Releases, AreKeptWhileARolloutOrAnAbsentNodeReferencesThem) {
  ASSERT_NO_FATAL_FAILURE(
      Deploy(R"("a": {})", {{"a", 2}}, R"("min_capacity": "0%", "absent_grace": "0s")"));
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  KillAgent("a/a2");
  WriteTestFile(CreateSource("bad") / "a/bad-verify", "");
  ASSERT_TRUE(StartRollout("bad").WaitForExit(1));
  for (int number = 3; number <= 55; ++number) {
    ASSERT_TRUE(StartRollout(fmt::format("T{}", number)).WaitForExit(0));
  }

  // When T55 was requested, the 50 good versions began with T5.
  StringList expected_releases{"bad", "T2"};
  for (int number = 5; number <= 55; ++number)
    expected_releases.push_back(fmt::format("T{}", number));
  EXPECT_THAT(ListReleases(), UnorderedElementsAreArray(expected_releases));
  EXPECT_TRUE(RollOutOtherContentAs("T2").WaitForExit(2, "already published with other content"));
  EXPECT_TRUE(StartLockstep({"rollback", "index", "--to", "T4"}).WaitForExit(2, "unknown version"));

  // A reused label still has its old content on the disk of the node that was absent.
  ASSERT_TRUE(fs::exists(GetDataDir("a/a2") / "index/versions/T1"));
  ASSERT_TRUE(RollOutOtherContentAs("T1").WaitForExit(0));
  StartAgent("a/a2");
  ASSERT_TRUE(WaitForHook("a/a2", "undrain", "T1"));
  EXPECT_EQ(ReadCurrentContent("a/a2"), "a other");

  ASSERT_TRUE(StartLockstep({"rollback", "index", "--to", "T7"}).WaitForExit(0));
  ExpectAllServe("T7");
  EXPECT_THAT(ListReleases(), Not(Contains("T2")));
}

TEST_F(Releases, ABacklogIsDeletedInBatchesThatFitATransaction) {
  ASSERT_NO_FATAL_FAILURE(Deploy(R"("a": {})", {{"a", 2}}));
  const std::string release = ReadZnodeData("/lockstep/releases/index/T1");
  for (int number = 0; number < 510; ++number) {
    CommitOp(zk::Op::Create(fmt::format("/lockstep/releases/index/old{}", number), release));
  }
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  EXPECT_THAT(ListReleases(), SizeIs(12));
  ASSERT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(0));
  EXPECT_THAT(ListReleases(), testing::WhenSorted(ElementsAre("T1", "T2")));
}

}  // namespace
}  // namespace lockstep::test
