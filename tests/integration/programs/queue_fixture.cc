#include "tests/integration/programs/queue_fixture.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "common/base/text.h"
#include "common/storage/lock_owners.h"

namespace lockstep::test {

ChildProcess& QueueRollout::ApplyQueueSpec(const LockSettings& lock_settings,
                                           const std::string& spec_fields) {
  return ApplySpec(fmt::format(R"("a": {{"max_parallel": {}}})", lock_settings.max_parallel),
                   fmt::format(R"("order": "queue", "lock": "{}"{}{})", lock_settings.lock_kind,
                               spec_fields.empty() ? "" : ", ", spec_fields));
}

void QueueRollout::DeployQueue(int node_count, const LockSettings& lock_settings,
                               const std::string& spec_fields) {
  ASSERT_TRUE(ApplyQueueSpec(lock_settings, spec_fields).WaitForExit(0, "created"));
  const auto make_id = [](int number) { return fmt::format("a/a{}", number); };
  ASSERT_TRUE(StartAgent(make_id(node_count), agent_flags[make_id(node_count)])
                  .WaitForOutput("steward of index"));
  for (int number = 1; number < node_count; ++number)
    StartAgent(make_id(number), agent_flags[make_id(number)]);
  for (int number = 1; number <= node_count; ++number)
    ASSERT_TRUE(WaitUntilJoined(make_id(number)));
  ASSERT_TRUE(StartRollout("T1").WaitForExit(0));
  ASSERT_THAT(ListChildren("/lockstep/election"), testing::IsEmpty());
  fs::remove(directory / "journal");
}

ChildProcess& QueueRollout::StartRolloutAndBlockFirstReload() {
  StringList other_nodes = ListNodes();
  std::erase(other_nodes, "a/a1");
  BlockVerifyHook(other_nodes);
  BlockHook("a/a1", "reload");
  // Nodes may queue only while the slot quota is open, so an external contender holds the lock
  // and keeps a1 from using the quota.
  CommitOp(zk::Op::Create("/locks/a/backup@0-lock-", "", zk::Op::Mode::kEphemeralSequential));
  ChildProcess& rollout = StartRollout("T2");
  EXPECT_TRUE(WaitUntil([&] { return ListContenders() == StringList{"a/a1"}; }));
  UnblockVerifyHook(other_nodes);
  WaitForStagedAndReconcile("T2");
  CommitOp(zk::Op::Delete("/locks/a/" + zk::SortContenders(ListChildren("/locks/a")).at(0)));
  EXPECT_TRUE(WaitForHook("a/a1", "reload", "T2"));
  return rollout;
}

std::string QueueRollout::GetEmbeddedLeader() {
  const nlohmann::json leader =
      RunJsonCommand({"status", "index"}).at("datasets").at(0).at("steward");
  return leader.is_null() ? "" : leader.get<std::string>();
}

StringList QueueRollout::ListContenders() {
  StringList ids;
  for (const std::string& name : zk::SortContenders(ListChildren("/locks/a"))) {
    if (!IsExternalContender(name)) ids.push_back("a/" + name.substr(0, name.find(',')));
  }
  return ids;
}

bool QueueRollout::WaitForSessionExpiry(const std::string& id) {
  return WaitForZnodeData("/lockstep/presence/index/" + id, "(none)");
}

size_t QueueRollout::GetPeakConcurrency(const std::string& last_hook) const {
  std::set<std::string> swapping_nodes;
  size_t peak_count = 0;
  for (const std::string& line : ReadJournal()) {
    const StringList fields = Split(line, ' ');
    if (fields.at(1) == "drain") swapping_nodes.insert(fields[0]);
    if (fields[1] == last_hook) swapping_nodes.erase(fields[0]);
    peak_count = std::max(peak_count, swapping_nodes.size());
  }
  return peak_count;
}

}  // namespace lockstep::test
