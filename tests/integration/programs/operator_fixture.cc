#include "tests/integration/programs/operator_fixture.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "common/base/text.h"

namespace lockstep::test {
namespace {

// Throws, which ends the test even from a nested helper.
void ThrowUnlessSuccess(const testing::AssertionResult& result) {
  if (!result) throw std::runtime_error(result.message());
}

void WaitOrThrow(const std::string& description, const std::function<bool()>& condition) {
  if (!WaitUntil(condition)) throw std::runtime_error("timed out waiting for " + description);
}

}  // namespace

void OperatorTest::DeploySingleService(int node_count, const std::string& spec_fields) {
  Deploy(kSingleService, {{"a", node_count}}, spec_fields);
}

ChildProcess& OperatorTest::ApplySpec(const std::string& services, const std::string& spec_fields) {
  return StartLockstep({"apply", WriteSpec(services, spec_fields)});
}

void OperatorTest::StopAgent(const std::string& id) {
  agent(id).SendSignal(SIGTERM);
  ThrowUnlessSuccess(agent(id).WaitForExit(0));
}

void OperatorTest::ReplaceCoordinator(int signal, const StringList& flags) {
  coordinator->SendSignal(signal);
  ThrowUnlessSuccess(coordinator->WaitForExit(signal == SIGTERM ? 0 : 128 + signal));
  coordinator = &StartCoordinator(flags);
  ThrowUnlessSuccess(coordinator->WaitForOutput("leading"));
  WaitForReconcile();
}

std::string OperatorTest::MakeCoordinatorHook(const std::string& hook) const {
  return fmt::format("LOCKSTEP_NODE=serve sh '{0}/hook' '{0}' {1}", directory.path().string(),
                     hook);
}

void OperatorTest::BlockVerifyHook(const StringList& ids) {
  for (const std::string& id : ids) BlockHook(id, "verify");
}

void OperatorTest::UnblockVerifyHook(const StringList& ids) {
  for (const std::string& id : ids) ResetHook(id, "verify");
}

void OperatorTest::UnblockAndFailVerify(const std::string& id) {
  MakeHookFail(id, "verify");
  fs::remove(GetHookMarkerPath("block", id, "verify"));
}

// Writes an invalid traffic split, which only gateways read, and waits for the leader to repair it.
// By the second repair, the leader has reconciled every change made before the first write.
void OperatorTest::WaitForReconcile() {
  const std::string path = "/lockstep/splits/index";
  const std::string invalid_split = Encode(TrafficSplit{{{"unknown-version", 1}}});
  for (int round = 0; round < 2; ++round) {
    CommitOp(ReadZnodeData(path) == "(none)" ? zk::Op::Create(path, invalid_split)
                                             : zk::Op::Set(path, invalid_split));
    WaitOrThrow("the coordinator", [&] { return ReadZnodeData(path) != invalid_split; });
  }
}

void OperatorTest::WaitForStagedAndReconcile(const std::string& version) {
  for (const std::string& id : ListNodes()) {
    WaitOrThrow(fmt::format("{} to fetch {}", id, version), [&] {
      const NodeRecord record = ReadNodeRecord(id);
      return record.staged == version || record.HasLoaded(version);
    });
  }
  WaitForReconcile();
}

bool OperatorTest::WaitForStepHold(size_t step) {
  return WaitUntil([&] {
    const std::optional<Rollout> active = ReadRollouts().active;
    return active && active->hold && active->step == step - 1;
  });
}

Rollouts OperatorTest::ReadRollouts() {
  return Decode<Rollouts>(ReadZnodeData("/lockstep/rollouts/index"));
}

StringList OperatorTest::ListNodes() {
  StringList ids;
  for (const std::string& service : ListChildren("/data/index")) {
    for (const std::string& node : ListChildren("/data/index/" + service)) {
      ids.push_back(Join({service, node}, "/"));
    }
  }
  return ids;
}

StringList OperatorTest::ListSlotHolders() {
  StringList ids = ListNodes();
  std::erase_if(ids,
                [&](const auto& id) { return ReadZnodeData("/updating/index/" + id) == "(none)"; });
  return ids;
}

StringList OperatorTest::ListNodesServing(const std::string& version) {
  StringList ids = ListNodes();
  std::erase_if(ids, [&](const std::string& id) {
    GateState gate = ReadRoutingConfig(id).gate;
    return !gate.open || gate.versions["index"] != version;
  });
  return ids;
}

StringList OperatorTest::ListNodesThatRanHook(const std::string& hook,
                                              const std::string& version) const {
  StringList nodes;
  for (const std::string& line : ReadJournal()) {
    const StringList fields = Split(line, ' ');
    if (fields.at(1) == hook && fields.at(2) == version) nodes.push_back(fields[0]);
  }
  return nodes;
}

nlohmann::json OperatorTest::RunJsonCommand(StringList command) {
  command.emplace_back("--json");
  const ChildProcess& program = StartLockstep(command);
  ThrowUnlessSuccess(program.WaitForExit(0));
  return nlohmann::json::parse(program.output());
}

ReportedBlocker OperatorTest::WaitForBlocker(const std::string& rule, const std::string& dataset) {
  nlohmann::json blockers;
  const auto find_blocker = [&] {
    return std::find_if(blockers.begin(), blockers.end(),
                        [&](const nlohmann::json& entry) { return entry.at("rule") == rule; });
  };
  const bool found = WaitUntil([&] {
    blockers = RunJsonCommand({"status", dataset}).at("datasets").at(0).at("holds");
    return find_blocker() != blockers.end();
  });
  if (!found) throw std::runtime_error(fmt::format("{} is not among {}", rule, blockers.dump(2)));
  const nlohmann::json& suggested_action = find_blocker()->at("remedy");
  return {find_blocker()->at("nodes").get<StringList>(),
          suggested_action.is_null() ? "" : suggested_action.get<std::string>()};
}

ChildProcess& OperatorTest::RunSuggestedAction(const ReportedBlocker& blocker) {
  const StringList fields = Split(Split(blocker.suggested_action, '`').at(1), ' ');
  return StartProgram(fields.at(0), {fields.begin() + 1, fields.end()});
}

nlohmann::json OperatorTest::ListEvents(const std::string& kind) {
  const nlohmann::json history = RunJsonCommand({"history", "index"});
  nlohmann::json events = nlohmann::json::array();
  for (const nlohmann::json& event : history.at("events")) {
    if (event.at("event") == kind) events.push_back(event);
  }
  return events;
}

}  // namespace lockstep::test
