// `lockstep rollout` enforces the spec's max_size_change.
#include "tests/integration/programs/operator_fixture.h"

namespace lockstep::test {
namespace {

class MaxSizeChange : public OperatorTest {
 protected:
  // Adds `size_mib` MiB to the artifact of service a in the source of `version`.
  void PadSource(const std::string& version, size_t size_mib) {
    WriteTestFile(CreateSource(version) / "a/padding", std::string(size_mib << 20, 'x'));
  }
};

TEST_F(MaxSizeChange, RefusesARolloutWithoutTheOverrideButNotARollback) {
  PadSource("T1", 2);
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  EXPECT_TRUE(StartRollout("T2").WaitForExit(2, "a shrinks from 2.0 MiB to 4 B"));
  EXPECT_THAT(ListChildren("/lockstep/releases/index"), testing::ElementsAre("T1"));
  EXPECT_EQ(ReadRollouts().target(), "T1");
  EXPECT_FALSE(ReadRollouts().waiting);

  ASSERT_TRUE(StartRollout("T2", {"--allow-size-change"}).WaitForExit(0));
  EXPECT_TRUE(StartLockstep({"history", "index"}).WaitForExit(0, "with --allow-size-change"));
  EXPECT_TRUE(StartLockstep({"rollout", "index", "--version", "T1"})
                  .WaitForExit(2, "a grows from 4 B to 2.0 MiB"));
  ASSERT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(0));
  ExpectAllServe("T1");
}

TEST_F(MaxSizeChange, ComparesAQueuedRolloutWithTheActiveOne) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  PadSource("T2", 2);
  PadSource("T3", 3);
  BlockVerifyHook({"a/a1", "a/a2"});
  ASSERT_TRUE(StartRollout("T2", {"--allow-size-change", "--detach"}).WaitForExit(0));
  ASSERT_TRUE(WaitForHook("a/a1", "verify", "T2"));

  EXPECT_TRUE(StartRollout("T2", {"--detach"}).WaitForExit(0, "already rolling out T2"));
  EXPECT_TRUE(StartRollout("T3", {"--now"}).WaitForExit(2, "from that of T1"));
  EXPECT_TRUE(StartRollout("T4").WaitForExit(2, "from that of T2"));
  const ChildProcess& queued = StartRollout("T3");
  ASSERT_TRUE(queued.WaitForOutput("rolling out T3"));
  UnblockVerifyHook({"a/a1", "a/a2"});
  ASSERT_TRUE(queued.WaitForExit(0));
  ExpectAllServe("T3");
}

}  // namespace
}  // namespace lockstep::test
