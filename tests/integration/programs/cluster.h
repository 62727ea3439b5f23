// Fixture that runs the built programs against a real ZooKeeper, and owns them for one test. Its
// WaitFor and WaitUntil methods poll, and return a failure after the default test timeout.
#pragma once

#include <gmock/gmock.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/model/records.h"
#include "common/runtime/asio_loop.h"
#include "common/runtime/process.h"
#include "common/zookeeper/session.h"
#include "tests/support/test_utils.h"
#include "tests/support/zookeeper.h"

namespace lockstep::test {

using StringList = std::vector<std::string>;

// A background process with its output in a log file. The destructor kills it.
class ChildProcess {
 public:
  ChildProcess(const StringList& argv, fs::path log_path, const std::string& zookeeper_address);

  [[nodiscard]] std::string output() const { return ReadFileOrEmpty(log_path_); }
  [[nodiscard]] testing::AssertionResult WaitForOutput(const std::string& expected_text) const;

  // Succeeds if the process exits with `exit_code` and its output contains `expected_text`.
  [[nodiscard]] testing::AssertionResult WaitForExit(int exit_code,
                                                     const std::string& expected_text = "") const;

  void SendSignal(int signal) const { process_.SignalGroup(signal); }
  [[nodiscard]] bool is_running() const { return !process_.Poll(); }
  [[nodiscard]] int pid() const { return process_.pid(); }

 private:
  fs::path log_path_;
  Process process_;
};

// The dataset is "index". A node's id is "<service>/<node>", such as "b/b2".
//
// Every agent has all five hooks. Each appends "<node> <hook> <version>" to a shared journal. It
// blocks after BlockHook() and fails after MakeHookFail(), both until ResetHook(). It also fails if
// the data has a file named bad-<hook>.
class Cluster : public testing::Test {
 protected:
  void TearDown() override;

  ChildProcess& StartProgram(const std::string& program, const StringList& arguments);
  ChildProcess& StartLockstep(const StringList& arguments) {
    return StartProgram("lockstep", arguments);
  }
  ChildProcess& StartCoordinator(const StringList& extra_flags = {});
  ChildProcess& StartAgent(const std::string& id, const StringList& extra_flags = {});

  // Starts lockstep-agent with exactly `flags`, and makes it available as agent(id).
  ChildProcess& StartAgentWithFlags(const std::string& id, const StringList& flags);
  ChildProcess& agent(const std::string& id) { return *agents_.at(id); }
  [[nodiscard]] const std::map<std::string, ChildProcess*>& agents() const { return agents_; }
  void KillAgent(const std::string& id);

  // Adds defaults to the agent's `flags`, so that the journal has one health check per gate opening
  // and a missing source fails immediately.
  static StringList AddDefaultAgentFlags(StringList flags);

  // Adds the journal's hook script for each hook that `flags` does not set.
  StringList AddHookFlags(StringList flags);

  // `services` and `spec_fields` are fragments of the spec's JSON.
  fs::path WriteSpec(const std::string& services, const std::string& spec_fields = "",
                     const std::string& dataset = "index");

  // Applies a spec, starts a coordinator and the agents, and rolls out T1.
  void Deploy(const std::string& services, const std::map<std::string, int>& node_counts,
              const std::string& spec_fields = "");

  // Calls Deploy() with kPairServices, in which a calls b, and two nodes of each service.
  void DeployPair(const std::string& spec_fields = "");

  // Returns a directory with a subdirectory for each of the services a to d. Each has a file named
  // "content" that contains "<service> <version>".
  fs::path CreateSource(const std::string& version);
  ChildProcess& StartRollout(const std::string& version, const StringList& extra_flags = {});

  void BlockHook(const std::string& id, const std::string& hook);
  void MakeHookFail(const std::string& id, const std::string& hook);
  void ResetHook(const std::string& id, const std::string& hook);

  // Returns the file that makes the hook block or fail. `marker_kind` is "block" or "fail".
  [[nodiscard]] fs::path GetHookMarkerPath(const std::string& marker_kind, const std::string& id,
                                           const std::string& hook) const;
  [[nodiscard]] bool WaitForHook(const std::string& id, const std::string& hook,
                                 const std::string& version) const;
  [[nodiscard]] StringList ReadJournal() const;

  [[nodiscard]] fs::path GetDataDir(const std::string& id) const;
  [[nodiscard]] std::string ReadCurrentContent(const std::string& id) const;
  [[nodiscard]] RoutingConfig ReadRoutingConfig(const std::string& id) const;
  void ExpectAllServe(const std::string& version);

  // A missing znode reads as "(none)".
  zk::Znode ReadZnode(const std::string& path);
  std::string ReadZnodeData(const std::string& path) { return ReadZnode(path).data; }
  [[nodiscard]] testing::AssertionResult WaitForZnodeData(const std::string& path,
                                                          const std::string& expected_data);
  [[nodiscard]] bool WaitUntilJoined(const std::string& id, const std::string& dataset = "index");
  StringList ListChildren(const std::string& path);
  void CommitOp(zk::Op op);
  NodeRecord ReadNodeRecord(const std::string& id);

  // Lists every znode under `path` with the id of the transaction that last changed it.
  StringList SnapshotZnodes(const std::string& path = "/");

  TempDirectory directory;
  ZooKeeper zookeeper;
  // Passed to each program when it starts.
  std::string zookeeper_address = zookeeper.address();
  ChildProcess* coordinator = nullptr;

 private:
  zk::Reply SendRequest(const std::function<void(zk::ReplyCallback)>& send_request);

  AsioLoop loop_;
  zk::Session session_{loop_, {zookeeper.address(), std::chrono::seconds(4)}};
  std::vector<std::unique_ptr<ChildProcess>> programs_;
  std::map<std::string, ChildProcess*> agents_;
};

// Fragments of a spec's JSON.
inline constexpr const char* kPairServices = R"("a": {"calls": ["b"]}, "b": {})";
inline constexpr const char* kPauseOnFailure = R"("on_failure": "pause")";
inline constexpr const char* kZeroMinCapacity = R"("min_capacity": "0%")";

}  // namespace lockstep::test
