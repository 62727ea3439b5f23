// Fixture for one service, a, whose rollouts run in queue order with no coordinator.
#pragma once

#include <ostream>

#include "tests/integration/programs/operator_fixture.h"

namespace lockstep::test {

struct LockSettings {
  std::string lock_kind = "sequential";
  size_t max_parallel = 1;

  friend std::ostream& operator<<(std::ostream& out, const LockSettings& lock_settings) {
    return out << lock_settings.lock_kind;
  }
};

class QueueRollout : public OperatorTest {
 protected:
  // `spec_fields` is a fragment of the spec's JSON.
  ChildProcess& ApplyQueueSpec(const LockSettings& lock_settings = {},
                               const std::string& spec_fields = "");

  // Applies a spec, starts a1 to a<node_count> and rolls out T1. The last is the embedded leader.
  void DeployQueue(int node_count, const LockSettings& lock_settings = {},
                   const std::string& spec_fields = "");

  // Flags for the agents that DeployQueue() starts.
  std::map<std::string, StringList> agent_flags;

  // Rolls out T2 until a1 is blocked in its reload hook, and the others wait for the lock.
  ChildProcess& StartRolloutAndBlockFirstReload();

  // Returns the node id that `status` reports, or "" if there is none.
  std::string GetEmbeddedLeader();

  // Returns the nodes that hold or wait for the service's lock, in queue order.
  StringList ListContenders();

  // Waits until ZooKeeper has ended the agent's session.
  [[nodiscard]] bool WaitForSessionExpiry(const std::string& id);

  // Returns the most nodes that the journal shows between their drain hook and `last_hook` at once.
  // A node's own rollout counts it until `undrain`; others count it only while it has its slot.
  [[nodiscard]] size_t GetPeakConcurrency(const std::string& last_hook = "undrain") const;
};

// Parameterized by the kind of lock.
class QueueLockKindTest : public QueueRollout, public testing::WithParamInterface<LockSettings> {};

inline const StringList kLongSessionFlags{"--session-timeout", "10m"};
inline const StringList kShortSessionFlags{"--session-timeout", "1s"};

}  // namespace lockstep::test
