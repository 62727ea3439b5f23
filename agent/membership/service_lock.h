// Contends for a service's lock on behalf of one node: for a granted slot, or to claim a slot in
// queue order. Use it on its loop only.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "agent/swap/swapper.h"
#include "common/storage/fleet_mirror.h"
#include "common/zookeeper/lock.h"

namespace lockstep {

class ServiceLock {
 public:
  ServiceLock(Loop& loop, zk::Client& client, FleetMirror& mirror, NodeName name, Task wake);

  // Acquires or releases the lock, as `record` requires.
  void UpdateContention(const Spec& spec, const NodeRecord& record);

  [[nodiscard]] bool is_held() const { return lock_ && lock_->held(); }

  // If the node may claim a slot, sets it in `record` and appends the accompanying writes. They
  // fail if the lock was lost, another holder used the quota, or a command changed the rollouts.
  void AddSlotClaimOps(NodeRecord& record, std::vector<zk::Op>& ops);

  // Sets the slot quota to zero in the write that reports a failed swap, so that no other holder
  // starts before the leader has seen the failure.
  void AddQuotaResetOp(std::vector<zk::Op>& ops) const;

 private:
  void UpdateSubscriptions(bool is_claiming_slot, bool has_claimed_slot);

  Loop& loop_;
  zk::Client& client_;
  FleetMirror& mirror_;
  const NodeName name_;
  const Task wake_;
  const std::string queue_path_;
  const std::string quota_path_;

  // A lock of a kind that is no longer in use is kept, so that its release can complete.
  std::map<zk::LockKind, std::unique_ptr<zk::Lock>> locks_by_kind_;
  zk::Lock* lock_ = nullptr;
  std::set<std::string> subscribed_paths_;
};

}  // namespace lockstep
