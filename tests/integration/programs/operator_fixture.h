// Extends Cluster with an operator's commands and observations: gates, slots, `status` and
// `history`. Helpers that return no success value throw on a timeout.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "tests/integration/programs/cluster.h"

namespace lockstep::test {

// An element of "holds" in `status --json`.
struct ReportedBlocker {
  StringList nodes;
  std::string suggested_action;
};

class OperatorTest : public Cluster {
 protected:
  // Deploys only the service a.
  void DeploySingleService(int node_count, const std::string& spec_fields = "");
  ChildProcess& ApplySpec(const std::string& services, const std::string& spec_fields = "");
  ChildProcess& ResumeRollout() { return StartLockstep({"resume", "index"}); }
  void StopAgent(const std::string& id);

  // Stops the coordinator with `signal`, and starts another with `flags`.
  void ReplaceCoordinator(int signal, const StringList& flags = {});

  // Returns a command for `lockstep serve` that runs the journal's hook script as `hook`. Pass
  // kCoordinatorId as the node id to BlockHook(), MakeHookFail() and WaitForHook().
  [[nodiscard]] std::string MakeCoordinatorHook(const std::string& hook) const;
  static constexpr const char* kCoordinatorId = "/serve";

  // A node gets no slot until it has verified the data, so these control the order of swaps.
  void BlockVerifyHook(const StringList& ids);
  void UnblockVerifyHook(const StringList& ids);

  // Unblocks the node's verify hook and makes it fail.
  void UnblockAndFailVerify(const std::string& id);

  // Returns once the leader has reconciled the current ZooKeeper state, so that a test can assert
  // that it did not do something.
  void WaitForReconcile();

  // Waits until every node has staged or loaded `version`, then calls WaitForReconcile().
  void WaitForStagedAndReconcile(const std::string& version);

  // `step` counts from 1.
  [[nodiscard]] bool WaitForStepHold(size_t step);

  Rollouts ReadRollouts();
  StringList ListNodes();
  StringList ListSlotHolders();

  // Returns the nodes whose gates are open on `version`.
  StringList ListNodesServing(const std::string& version);

  // Returns the names of the nodes that have started `hook` for `version`, in order.
  [[nodiscard]] StringList ListNodesThatRanHook(const std::string& hook,
                                                const std::string& version) const;

  // Runs `command` with --json and parses its output.
  nlohmann::json RunJsonCommand(StringList command);

  // Waits until `status` reports a blocker with `rule`.
  ReportedBlocker WaitForBlocker(const std::string& rule, const std::string& dataset = "index");

  // Runs the first command in blocker.suggested_action.
  ChildProcess& RunSuggestedAction(const ReportedBlocker& blocker);

  // Returns the events of `kind` in `history --json`.
  nlohmann::json ListEvents(const std::string& kind);
};

inline constexpr const char* kSingleService = R"("a": {})";
inline constexpr const char* kManualCanary = R"("steps": [{"to": 1, "hold": "manual"}])";

}  // namespace lockstep::test
