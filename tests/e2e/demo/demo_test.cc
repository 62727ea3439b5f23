// Runs scripts/demo as a user does, and checks that the example's load generator reports errors
// and that its hook endpoints work.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <httplib.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <optional>

#include "common/routing/routing_config.h"
#include "common/runtime/process.h"
#include "tests/support/test_utils.h"

namespace lockstep {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::StartsWith;

constexpr const char* kSearchExamplePath = PROGRAMS_DIRECTORY "/search-example";

// Reaps the children that have ended.
bool HasNoChildProcess() {
  pid_t child = 0;
  while ((child = ::waitpid(-1, nullptr, WNOHANG)) > 0) {
  }
  return child < 0;
}

class Demo : public testing::Test {
 protected:
  Demo() {
    // Whatever the script leaves running becomes a child of this process.
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    fs::create_directory(child_temp_directory_);
  }

  void StartProcess(const std::vector<std::string>& argv) {
    fs::remove(log_path_);
    process_.emplace(argv, log_path_,
                     std::map<std::string, std::string>{{"TMPDIR", child_temp_directory_}});
  }

  void StartDemo(std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(), {DEMO_SCRIPT, "--programs", PROGRAMS_DIRECTORY});
    StartProcess(arguments);
  }

  // Returns the exit code.
  int WaitForExit() {
    const int exit_code = process_->Wait();
    process_.reset();
    EXPECT_TRUE(HasNoChildProcess());
    EXPECT_TRUE(fs::is_empty(child_temp_directory_));
    return exit_code;
  }

  int RunDemo(const std::vector<std::string>& arguments) {
    StartDemo(arguments);
    return WaitForExit();
  }

  // Adds the JSON member `setting` to the spec that the demo applies.
  int RunDemoWithSetting(const std::string& scenario_flag, const std::string& setting) {
    const fs::path programs_directory = test_directory_ / "programs";
    test::WriteTestFile(programs_directory / "setting", setting + ",\n");
    test::WriteTestFile(programs_directory / "lockstep", R"(#!/bin/sh
if [ "$1" = apply ]; then
  sed "1r ${0%/*}/setting" "$2" >"$2.changed"
  set -- apply "$2.changed"
fi
exec ')" PROGRAMS_DIRECTORY R"(/lockstep' "$@")");
    fs::permissions(programs_directory / "lockstep", fs::perms::owner_all);
    for (const char* name : {"lockstep-agent", "search-example"}) {
      fs::create_symlink(fs::path(PROGRAMS_DIRECTORY) / name, programs_directory / name);
    }
    return RunDemo({"2x4", scenario_flag, "--programs", programs_directory});
  }

  [[nodiscard]] std::string output() const { return test::ReadFileOrEmpty(log_path_); }

  [[nodiscard]] bool WaitForOutput(std::string_view text) const {
    return test::WaitUntil([&] { return output().find(text) != std::string::npos; });
  }

  void ExpectCleanRollout(const std::vector<std::string>& arguments) {
    ASSERT_EQ(RunDemo(arguments), 0) << output();
    EXPECT_THAT(output(), ContainsRegex("answers? from index=v1\n[0-9]+ answers? from index=v2"));
    EXPECT_THAT(output(),
                ContainsRegex("requests: +[1-9][0-9]*\nfailures: +0\nwrong answers: 0\n"));
  }

  test::TempDirectory test_directory_;
  const fs::path child_temp_directory_ = test_directory_ / "tmp";
  const fs::path log_path_ = test_directory_ / "output";
  std::optional<Process> process_;
};

TEST_F(Demo, RollsTwoByTwoWithNoFailureAndNoWrongAnswer) {
  ExpectCleanRollout({});
  EXPECT_THAT(output(), ContainsRegex("The znode tree.*postings-2[^\n]*v2.*updated"));
}

TEST_F(Demo, RollsAnUnequalMeshOverUnusualInputFiles) {
  const fs::path text_directory = test_directory_ / "my text";
  test::WriteTestFile(text_directory / "plain", "One fish, two FISH; red fish");
  test::WriteTestFile(text_directory / "sub/directory/line\nbreak\t\xff",
                      "naïve 100% a+b \xfe\xff red");
  test::WriteTestFile(text_directory / "-long", std::string(100'000, 'x'));
  test::WriteTestFile(text_directory / "binary", std::string_view("fish\0chips", 10));
  test::WriteTestFile(text_directory / "empty", "");
  fs::create_symlink("nowhere", text_directory / "broken");
  fs::create_directory_symlink(".", text_directory / "loop");
  ASSERT_EQ(::mkfifo((text_directory / "pipe").c_str(), 0600), 0);

  ExpectCleanRollout({"3x5", "--text", text_directory});
  EXPECT_THAT(output(), HasSubstr("Indexed 10 distinct words in 3 documents."));
}

TEST_F(Demo, GivesWrongAnswersWithTheUnpairedFlag) {
  ASSERT_EQ(RunDemo({"--unpaired"}), 0) << output();
  EXPECT_THAT(output(), ContainsRegex("failures: +0\nwrong answers: [1-9].*expected result"));
}

TEST_F(Demo, StopsBadDataAtOneNodeAndRollsBack) {
  ASSERT_EQ(RunDemo({"3x5", "--bad-data"}), 0) << output();
  EXPECT_THAT(output(), ContainsRegex("lockstep history.*matches.txt is cut short.*"
                                      "v2 was rolled back.*the rollback to v1 finished"));
  EXPECT_THAT(output(), ContainsRegex("reached 1 of 5 postings nodes.*All 8 nodes serve v1"));
  EXPECT_THAT(output(), ContainsRegex("requests: +[1-9][0-9]*\nfailures: +0\nwrong answers: 0\n"));
}

TEST_F(Demo, FailsIfBadDataReachesASecondNode) {
  EXPECT_EQ(RunDemoWithSetting("--bad-data", R"("max_failures": 1)"), 1);
  EXPECT_THAT(output(), HasSubstr("reached 2 postings nodes"));
}

TEST_F(Demo, FailsIfBadDataIsNotRolledBack) {
  EXPECT_EQ(RunDemoWithSetting("--bad-data", R"("on_failure": "pause")"), 1);
  EXPECT_THAT(output(), HasSubstr("did not return to v1"));
}

TEST_F(Demo, RollsBackAnIndexThatLoadsButAnswersBadly) {
  ASSERT_EQ(RunDemo({"3x3", "--bad-answers"}), 0) << output();
  EXPECT_THAT(output(), ContainsRegex("v2 was rolled back: the analysis found[^\n]*postings"));
  EXPECT_THAT(output(), ContainsRegex("reached 1 of 3 postings nodes.*All 6 nodes serve v1"));
  EXPECT_THAT(output(), ContainsRegex("failures: +[1-9][0-9]*\nwrong answers: 0\n"));
}

TEST_F(Demo, FailsIfBadAnswersAreNotRolledBack) {
  EXPECT_EQ(RunDemoWithSetting("--bad-answers", R"("analysis": false)"), 1);
  EXPECT_THAT(output(), HasSubstr("exited with 0, not 1"));
}

TEST_F(Demo, RollsOutAndBackInBlueGreenMode) {
  for (const char* mesh_size : {"2x2", "1x1"}) {
    SCOPED_TRACE(mesh_size);
    ExpectCleanRollout({mesh_size, "--blue-green"});
    EXPECT_THAT(output(), HasSubstr("nodes kept v1 in memory, and have unloaded v2"));
    EXPECT_THAT(output(), ContainsRegex("The rollback took [0-9]+ ms. Failed requests: 0. "
                                        "Requests that mixed versions: 0."));
  }
}

TEST_F(Demo, LeavesNoProcessOrFileAfterCtrlC) {
  StartDemo({});
  EXPECT_TRUE(WaitForOutput("under load")) << output();
  process_->SignalGroup(SIGINT);
  EXPECT_EQ(WaitForExit(), 130) << output();
}

TEST_F(Demo, RefusesBadInputWithTheCause) {
  fs::create_directory(test_directory_ / "empty");
  const std::map<std::string, std::vector<std::string>> arguments_by_error = {
      {"at least 2 nodes", {"1x3"}},
      {"at least 1 node", {"0x1", "--blue-green"}},
      {"is not a size", {"2by2"}},
      {"is the limit", {"2x999"}},
      {"unknown argument", {"--unpared"}},
      {"choose one of", {"--unpaired", "--bad-data"}},
      {"needs a directory", {"--text"}},
      {"is not a directory", {"--text", test_directory_ / "missing"}},
      {"no readable text", {"--text", test_directory_ / "empty"}},
      {"the demo's own files", {"--text", test_directory_.path()}},
  };
  for (const auto& [expected_error, arguments] : arguments_by_error) {
    EXPECT_EQ(RunDemo(arguments), 2) << expected_error;
    EXPECT_THAT(output(), HasSubstr(expected_error));
  }
}

// One node of each service on one index. The test writes routes.json instead of the agents.
class LoadGenerator : public Demo {
 protected:
  void SetUp() override {
    test::WriteTestFile(text_directory_ / "a", "red fish");
    StartProcess({kSearchExamplePath, "index", "--text", text_directory_, "--out",
                  test_directory_ / "build"});
    ASSERT_EQ(WaitForExit(), 0) << output();
    StartService("postings", postings_, {});
    StartService("terms", terms_, {{"postings", {MakeRoute(postings_)}}});
    test::WriteTestFile(test_directory_ / "front/routes.json",
                        EncodeRoutingConfig({.routes = {{"terms", {MakeRoute(terms_)}}}}));
  }

  struct Node {
    test::ReservedPort port;
    std::optional<Process> process;
  };

  static Route MakeRoute(const Node& node) {
    return {"node", node.port.address(), {{"index", "v1"}}, RouteState::kServing};
  }

  void StartService(const std::string& service, Node& node,
                    decltype(RoutingConfig::routes) routes) {
    const fs::path directory = test_directory_ / service;
    test::WriteTestFile(directory / "routes.json",
                        EncodeRoutingConfig({{true, {{"index", "v1"}}}, std::move(routes)}));
    fs::create_directories(directory / "index/versions");
    fs::rename(test_directory_ / "build" / service, directory / "index/versions/v1");
    fs::create_directory_symlink("versions/v1", directory / "index/current");
    StartServiceProcess(service, node);
  }

  void StartServiceProcess(const std::string& service, Node& node) {
    const fs::path directory = test_directory_ / service;
    node.process.reset();
    fs::remove(directory / "log");
    node.process.emplace(
        std::vector<std::string>{kSearchExamplePath, service, "--data-dir", directory, "--port",
                                 std::to_string(node.port.number())},
        directory / "log");
    ASSERT_TRUE(test::WaitUntil([&] {
      return test::ReadFileOrEmpty(directory / "log").find("listening") != std::string::npos;
    }));
  }

  // Stops the load once it has printed `line`, and returns its exit code.
  int RunLoadUntil(std::string_view line, std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(), {kSearchExamplePath, "load", "--data-dir",
                                         test_directory_ / "front", "--text", text_directory_});
    StartProcess(arguments);
    EXPECT_TRUE(WaitForOutput(line)) << output();
    process_->SignalGroup(SIGTERM);
    return process_->Wait();
  }

  const fs::path text_directory_ = test_directory_ / "text";
  Node terms_;
  Node postings_;
};

TEST_F(LoadGenerator, PassesOnlyIfTheResultsMatchItsFlags) {
  EXPECT_EQ(RunLoadUntil("first answer", {"--versions=1"}), 0) << output();
  EXPECT_EQ(RunLoadUntil("first answer", {}), 1);
  EXPECT_THAT(output(), HasSubstr("answers came from 1 version, not 2"));
  EXPECT_EQ(RunLoadUntil("first answer", {"--versions=1", "--expect-wrong-answers"}), 1);
  EXPECT_THAT(output(), HasSubstr("there were none"));
  EXPECT_EQ(RunLoadUntil("first answer", {"--versions=1", "--expect-failures"}), 1);
  EXPECT_THAT(output(), HasSubstr("failures were expected"));
}

TEST_F(LoadGenerator, ComputesExpectedAnswersFromTheTextNotTheIndex) {
  test::WriteTestFile(text_directory_ / "a", "red fish, red fish");
  EXPECT_EQ(RunLoadUntil("wrong: ", {"--versions=1"}), 1);
  EXPECT_THAT(output(), HasSubstr("did not match the text"));
}

TEST_F(LoadGenerator, CountsFailuresEvenWhereWrongAnswersAreExpected) {
  postings_.process.reset();
  EXPECT_EQ(RunLoadUntil("failure: ", {"--versions=0", "--expect-wrong-answers"}), 1);
  EXPECT_THAT(output(), HasSubstr("some requests failed"));
}

// Calls the hook endpoints of the postings node, which has v1 in memory and v2 on disk.
class SearchHooks : public LoadGenerator {
 protected:
  void SetUp() override {
    ASSERT_NO_FATAL_FAILURE(LoadGenerator::SetUp());
    fs::copy(versions_directory_ / "v1", versions_directory_ / "v2");
  }

  // Returns the status and the body. An empty `version` sends no headers.
  [[nodiscard]] std::string CallHook(const std::string& name, const std::string& version) const {
    httplib::Client client("http://" + postings_.port.address());
    httplib::Headers headers;
    if (!version.empty()) {
      headers.emplace("Lockstep-Hook-Version", version);
      headers.emplace("Lockstep-Hook-Data-Path", (versions_directory_ / version).string());
    }
    const httplib::Result result = name == "health"
                                       ? client.Get("/health", headers)
                                       : client.Post("/" + name, headers, "", "text/plain");
    return result ? std::to_string(result->status) + " " + result->body : "no response";
  }

  const fs::path versions_directory_ = test_directory_ / "postings/index/versions";
};

TEST_F(SearchHooks, ReportTheHealthOfTheRequestedVersion) {
  EXPECT_EQ(CallHook("health", ""), "200 loaded v1");
  EXPECT_THAT(CallHook("health", "v2"), StartsWith("503"));
  EXPECT_EQ(CallHook("load", "v2"), "200 loaded");
  EXPECT_EQ(CallHook("health", "v1"), "200 loaded v1");
  EXPECT_EQ(CallHook("health", "v2"), "200 loaded v2");
  EXPECT_EQ(CallHook("unload", "v1"), "200 unloaded");
  EXPECT_EQ(CallHook("unload", "v1"), "200 unloaded");
  EXPECT_THAT(CallHook("health", "v1"), StartsWith("503"));
  EXPECT_EQ(CallHook("health", "v2"), "200 loaded v2");

  EXPECT_EQ(CallHook("reload", ""), "200 loaded");
  EXPECT_EQ(CallHook("health", "v1"), "200 loaded v1");
  EXPECT_THAT(CallHook("health", "v2"), StartsWith("503"));
}

TEST_F(SearchHooks, RejectBadInputAndKeepTheLoadedVersion) {
  EXPECT_THAT(CallHook("load", ""), StartsWith("400 Lockstep-Hook-Version"));
  EXPECT_THAT(CallHook("unload", ""), StartsWith("400 Lockstep-Hook-Version"));
  EXPECT_THAT(CallHook("load", "v3"), ContainsRegex("^500 .*v3/matches.txt"));
  EXPECT_EQ(CallHook("health", "v1"), "200 loaded v1");
}

TEST_F(SearchHooks, AreNotNeededToLoadTheStandbyAfterARestart) {
  test::WriteTestFile(test_directory_ / "postings/routes.json",
                      EncodeRoutingConfig({.outbound_versions = {{"index", "v1"}},
                                           .standby_outbound_versions = {{"index", "v2"}}}));
  StartServiceProcess("postings", postings_);
  EXPECT_EQ(CallHook("health", "v1"), "200 loaded v1");
  EXPECT_EQ(CallHook("health", "v2"), "200 loaded v2");
}

}  // namespace
}  // namespace lockstep
