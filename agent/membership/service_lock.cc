#include "agent/membership/service_lock.h"

#include "common/scheduler/queue_order.h"
#include "common/storage/lock_budget.h"
#include "common/storage/lock_owners.h"
#include "common/storage/paths.h"

namespace lockstep {

ServiceLock::ServiceLock(Loop& loop, zk::Client& client, FleetMirror& mirror, NodeName name,
                         Task wake)
    : loop_(loop),
      client_(client),
      mirror_(mirror),
      name_(std::move(name)),
      wake_(std::move(wake)),
      queue_path_(paths::BuildPath(paths::kLocks, name_.service)),
      quota_path_(paths::BuildPath(paths::kSlotQuotas, name_.dataset)) {}

void ServiceLock::UpdateContention(const Spec& spec, const NodeRecord& record) {
  const zk::LockKind kind =
      spec.exclusive_lock ? zk::LockKind::kExclusive : zk::LockKind::kSequential;
  std::unique_ptr<zk::Lock>& lock = locks_by_kind_[kind];
  if (!lock) {
    lock = zk::MakeLock(kind, loop_, client_, queue_path_,
                        MakeAgentOwner(name_.node, name_.dataset), wake_);
  }
  if (zk::Lock* const old = std::exchange(lock_, lock.get()); old && old != lock_) old->Release();

  const std::optional<Slot>& slot = record.slot;
  const bool may_contend = !slot && record.lock_permits > 0 && !record.leaving;
  if (may_contend || (slot && !slot->self_granted)) {
    lock_->Acquire(slot ? slot->lock_permits : record.lock_permits, name_.label());
  } else if (!slot || lock_->fencing_token() == 0) {
    // A node with a self-claimed slot must not queue again: it would be behind the contenders that
    // are waiting for that slot to end.
    lock_->Release();
  }
  UpdateSubscriptions(may_contend && lock_->held(), slot && slot->self_granted);
}

// Only lock holders watch these znodes, which avoids a thundering herd.
void ServiceLock::UpdateSubscriptions(bool is_claiming_slot, bool has_claimed_slot) {
  zk::Mirror& znodes = mirror_.znodes();
  const std::string updating_path(paths::kUpdating);
  std::set<std::string> desired_paths;
  if (is_claiming_slot || has_claimed_slot) desired_paths.insert(quota_path_);
  if (is_claiming_slot) {
    desired_paths.insert({queue_path_, updating_path});
    for (const std::string& dataset : znodes.GetChildren(updating_path)) {
      desired_paths.insert(paths::BuildPath(updating_path, dataset, name_.service));
    }
  }
  for (const std::string& path : std::exchange(subscribed_paths_, desired_paths)) {
    if (!desired_paths.contains(path)) znodes.Unsubscribe(path);
  }
  for (const std::string& path : desired_paths)
    znodes.Subscribe(path, 0, zk::Mirror::LeafMode::kChildNames);
}

void ServiceLock::AddQuotaResetOp(std::vector<zk::Op>& ops) const {
  if (!mirror_.znodes().Find(quota_path_)) return;
  SlotQuota quota = mirror_.dataset(name_.dataset).slot_quota;
  quota.remaining_count = 0;
  ops.push_back(mirror_.MakePutOp(quota_path_, Encode(quota)));
}

void ServiceLock::AddSlotClaimOps(NodeRecord& record, std::vector<zk::Op>& ops) {
  const zk::Mirror& znodes = mirror_.znodes();
  const std::string rollouts_path = paths::BuildPath(paths::kRollouts, name_.dataset);
  if (!is_held() || !znodes.is_synchronized() || !znodes.Find(quota_path_) ||
      !znodes.Find(rollouts_path))
    return;

  const Dataset& dataset = mirror_.dataset(name_.dataset);
  if (!CanClaimSlot(dataset, record)) return;

  std::vector<SlotHolder> slots;
  for (const std::string& other : znodes.GetChildren(std::string(paths::kUpdating))) {
    for (const std::string& node :
         znodes.GetChildren(paths::BuildPath(paths::kUpdating, other, name_.service))) {
      slots.push_back({other, node});
    }
  }
  const std::set<std::string>& contenders = znodes.GetChildren(queue_path_);
  const QueuePosition position =
      GetQueuePosition(MakeAgentOwner(name_.node, name_.dataset),
                       zk::SortContenders({contenders.begin(), contenders.end()}), slots);
  if (!position.CanAcquire(record.lock_permits)) {
    if (!position.blocks_slot_holder) return;
    lock_->Release();
    return wake_();
  }

  const SlotQuota quota = ClaimSlot(dataset, record);
  ops.push_back(zk::Op::Check(lock_->znode_path()));
  ops.push_back(zk::Op::Check(rollouts_path, znodes.Find(rollouts_path)->version));
  ops.push_back(mirror_.MakePutOp(quota_path_, Encode(quota)));
  ops.push_back(zk::Op::Create(
      paths::BuildPath(paths::kUpdating, name_.dataset, name_.service, name_.node), quota.version));
}

}  // namespace lockstep
