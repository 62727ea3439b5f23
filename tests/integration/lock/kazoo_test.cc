// Mutual exclusion with the lock of kazoo, a Python ZooKeeper client, on the same path.
#include "tests/integration/lock/fixture.h"

namespace lockstep::test {
namespace {

TEST_F(LockCommand, KazooWaitsForEitherKind) {
  for (const char* kind : {"sequential", "exclusive"}) {
    fs::remove(directory / "kazoo_lock.py.log");
    StartJob(kind, {"x", "--kind", kind});
    ASSERT_TRUE(WaitForJobStart(kind));
    const auto kazoo = StartPython("kazoo_lock.py", {directory / "nonexistent"});
    ASSERT_TRUE(kazoo->WaitForOutput("taken"));
    FinishJob(kind);
    EXPECT_TRUE(kazoo->WaitForExit(0, "held"));
  }
}

TEST_F(LockCommand, WaitsForKazooWhateverItsKindOrPermits) {
  WriteTestFile(directory / "keep_holding", "");
  const auto kazoo = StartPython("kazoo_lock.py", {directory / "keep_holding"});
  ASSERT_TRUE(kazoo->WaitForOutput("held"));
  for (const char* option : {"--kind=sequential", "--kind=exclusive", "--permits=3"}) {
    EXPECT_TRUE(StartLockstep({"lock", "x", option, "--timeout", "0s", "--", "true"})
                    .WaitForExit(1, "behind a Python job"));
  }
  ASSERT_TRUE(StartJob("j", {"x"}).WaitForOutput("waiting"));
  fs::remove(directory / "keep_holding");
  EXPECT_TRUE(WaitForJobStart("j"));
}

}  // namespace
}  // namespace lockstep::test
