// The flock-like behaviour of `lockstep lock`: exit codes, ordering, timeouts and signals.
#include <csignal>

#include "tests/integration/lock/fixture.h"

namespace lockstep::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST_F(LockCommand, PropagatesTheExitCodeAndPassesAnIncreasingToken) {
  int64_t last_token = 0;
  for (const char* kind : {"sequential", "exclusive", "sequential"}) {
    ChildProcess& lock_process = StartLockstep(
        {"lock", "x", "--kind", kind, "--", "sh", "-c", "echo $LOCKSTEP_LOCK_TOKEN; exit 42"});
    ASSERT_TRUE(lock_process.WaitForExit(42));
    EXPECT_GT(std::stoll(lock_process.output()), last_token);
    last_token = std::stoll(lock_process.output());
    EXPECT_THAT(ListChildren("/locks/x"), IsEmpty());
  }
  EXPECT_TRUE(StartLockstep({"lock", "x", "--", "echo", "--help", "--", "[a,b]", ""})
                  .WaitForExit(0, "--help -- [a,b] \n"));
  EXPECT_TRUE(
      StartLockstep({"lock", "x", "--", "sh", "-c", "kill -PIPE $$"}).WaitForExit(128 + SIGPIPE));
  EXPECT_TRUE(StartLockstep({"lock", "x", "--", "no-such-program"}).WaitForExit(127, "cannot run"));
  EXPECT_TRUE(StartLockstep({"lock", "x", "--", directory.path()}).WaitForExit(126, "cannot run"));
}

TEST_F(LockCommand, RefusesBadInput) {
  EXPECT_TRUE(StartLockstep({"lock", "x"}).WaitForExit(2, "COMMAND is required"));
  EXPECT_TRUE(
      StartLockstep({"lock", "x", "echo", "--timeout", "5s", "y"}).WaitForExit(2, "put -- before"));
  EXPECT_TRUE(StartJob("j", {"a/b"}).WaitForExit(2, "a/b"));
  EXPECT_TRUE(StartJob("j", {"x", "--permits", "0"}).WaitForExit(2, "--permits"));
  EXPECT_TRUE(StartJob("j", {"x", "--kind", "exclusiv"}).WaitForExit(2, "did you mean"));
  EXPECT_TRUE(
      StartJob("j", {"x", "--kind", "exclusive", "--permits", "2"}).WaitForExit(2, "one permit"));
  EXPECT_TRUE(StartJob("j", {"x", "--timeout", "5"}).WaitForExit(2, "--timeout"));
  EXPECT_THAT(ReadJournal(), IsEmpty());
}

TEST_F(LockCommand, GrantsInFifoOrderAndNamesTheHolder) {
  ChildProcess& first_holder = StartJob("1", {"x"});
  ASSERT_TRUE(WaitForJobStart("1"));
  for (const char* job : {"2", "3", "4"}) {
    ASSERT_TRUE(StartJob(job, {"x"}).WaitForOutput("pid " + std::to_string(first_holder.pid())));
  }
  for (const std::string& name : ListChildren("/locks/x")) EXPECT_THAT(name, Not(HasSubstr(",")));
  for (const char* job : {"4", "3", "2", "1"}) FinishJob(job);
  EXPECT_TRUE(WaitUntil([&] { return ListChildren("/locks/x").empty(); }));
  EXPECT_THAT(ReadJournal(), ElementsAre("start 1", "end 1", "start 2", "end 2", "start 3", "end 3",
                                         "start 4", "end 4"));
}

TEST_F(LockCommand, AdmitsOneHolderPerPermitAndRefusesADifferentPermitCount) {
  for (const char* job : {"1", "2"}) {
    StartJob(job, {"x", "--permits", "2"});
    ASSERT_TRUE(WaitForJobStart(job));
  }
  EXPECT_TRUE(
      StartJob("more", {"x", "--permits", "3"}).WaitForExit(2, "in use with --permits 2, not 3"));
  EXPECT_TRUE(
      StartJob("alone", {"x", "--kind", "exclusive"}).WaitForExit(2, "in use with --permits 2"));
  ASSERT_TRUE(StartJob("3", {"x", "--permits", "2"}).WaitForOutput("waiting for the lock x"));
  FinishJob("2");
  EXPECT_TRUE(WaitForJobStart("3"));
}

TEST_F(LockCommand, WaiterLeavesOnATimeoutOrASignal) {
  StartJob("holder", {"x"});
  ASSERT_TRUE(WaitForJobStart("holder"));
  for (const char* kind : {"sequential", "exclusive"}) {
    for (const char* timeout : {"0s", "100ms"}) {
      EXPECT_TRUE(
          StartJob("j", {"x", "--kind", kind, "--timeout", timeout}).WaitForExit(1, "did not get"));
    }
  }
  ChildProcess& waiter = StartJob("j", {"x"});
  ASSERT_TRUE(waiter.WaitForOutput("waiting"));
  waiter.SendSignal(SIGINT);
  EXPECT_TRUE(waiter.WaitForExit(128 + SIGINT));
  EXPECT_EQ(ListChildren("/locks/x").size(), 1);
  EXPECT_THAT(ReadJournal(), ElementsAre("start holder"));
  EXPECT_TRUE(StartLockstep({"lock", "free", "--timeout", "0s", "--", "true"}).WaitForExit(0));
}

TEST_F(LockCommand, ForwardsSignalsAndKillsAKilledCommandsDescendants) {
  ChildProcess& lock_process =
      StartLockstep({"lock", "x", "--", "sh", "-c",
                     "trap 'echo got it' USR1; sleep 100 & echo $! ready; wait; wait"});
  ASSERT_TRUE(lock_process.WaitForOutput("ready"));
  ::kill(lock_process.pid(), SIGUSR1);
  ASSERT_TRUE(lock_process.WaitForOutput("got it"));
  ::kill(lock_process.pid(), SIGTERM);
  EXPECT_TRUE(lock_process.WaitForExit(128 + SIGTERM));
  EXPECT_NE(::kill(std::stoi(lock_process.output()), 0), 0);
}

TEST_F(LockCommand, AnInterruptStopsTheScriptThatCalledIt) {
  const ChildProcess script(
      {"bash", "-c",
       R"(for host in 1 2; do "$0" lock x -- sh -c "echo at $host; exec sleep 100"; done)",
       fs::path(PROGRAMS_DIRECTORY) / "lockstep"},
      directory / "script.log", zookeeper_address);
  ASSERT_TRUE(script.WaitForOutput("at 1"));
  script.SendSignal(SIGINT);
  EXPECT_TRUE(script.WaitForExit(128 + SIGINT));
  EXPECT_THAT(script.output(), Not(HasSubstr("at 2")));
}

TEST_F(LockCommand, LeavesAFinishedCommandsDescendantsRunning) {
  ChildProcess& lock_process =
      StartLockstep({"lock", "x", "--", "sh", "-c", "sleep 100 & echo $!"});
  ASSERT_TRUE(lock_process.WaitForExit(0));
  EXPECT_EQ(::kill(std::stoi(lock_process.output()), SIGKILL), 0);
}

TEST_F(LockCommand, WorksOnATerminal) {
  EXPECT_TRUE(
      StartPython("terminal.py", {fs::path(PROGRAMS_DIRECTORY) / "lockstep"})->WaitForExit(0));
}

}  // namespace
}  // namespace lockstep::test
