// An unfair lock with one permit: contenders create one fixed znode, or watch it and retry.
//
// The winner also acquires a SequentialLock on the same path, normally uncontended. That excludes
// other lock kinds, and provides a znode name that no later holder can have. Mutual exclusion
// depends only on that queue, so deleting the fixed znode merely admits one more contender to it.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "common/zookeeper/mirror.h"
#include "common/zookeeper/sequential_lock.h"

namespace lockstep::zk {

class ExclusiveLock final : public Lock {
 public:
  // See MakeLock. A permit count above 1 is treated as 1.
  ExclusiveLock(Loop& loop, Client& client, std::string path, std::string owner, Task on_change)
      : Lock(loop, client, std::move(path), std::move(owner), std::move(on_change)),
        session_subscription_(client.Subscribe([this](Event event) { OnEvent(event); })),
        queue_lock_(
            loop, client, path_, owner_, [this] { OnQueueChange(); }, LockKind::kExclusive) {}

  [[nodiscard]] const std::string& znode_path() const override { return queue_lock_.znode_path(); }
  [[nodiscard]] int64_t fencing_token() const override { return queue_lock_.fencing_token(); }

 private:
  void OnRelease() override {
    queue_lock_.Release();
    must_delete_fixed_znode_ = true;
    is_watching_ = had_fencing_token_ = false;
  }

  void OnEvent(Event event) {
    if (event == Event::kExpired) {
      // The server may not have deleted the old session's znodes yet.
      needs_recovery_ = std::exchange(owns_fixed_znode_, false) || needs_recovery_;
      OnRelease();
    }
    Advance();
  }

  void OnQueueChange() {
    // A holder that has lost the queue lock must contend for the fixed znode again.
    if (std::exchange(had_fencing_token_, fencing_token() != 0) && fencing_token() == 0) {
      OnRelease();
      Advance();
    }
    if (queue_lock_.waiting() && !waiting()) return ReportWaiting();
    ReportChange();
  }

  void Advance() override {
    if (!can_send()) return;
    if (needs_recovery_) {
      client_.Sync([](const Reply& /*reply*/) {});
      ReadFixedZnode();
    } else if (!owns_fixed_znode_) {
      if (is_requested_ && !is_watching_) TryCreateFixedZnode();
    } else if (must_delete_fixed_znode_) {
      DeleteFixedZnode({});
    } else {
      queue_lock_.Acquire(std::min(permit_count_, 1), description_);
    }
  }

  void TryCreateFixedZnode() {
    must_delete_fixed_znode_ = false;
    client_.Commit({Op::Create(fixed_path_, claim_data_, Op::Mode::kEphemeral)},
                   TrackRequest([this](const Reply& reply) {
                     owns_fixed_znode_ = reply.ok();
                     if (reply.code == Code::kNodeExists) ReadFixedZnode();
                     if (reply.code == Code::kDisconnected) needs_recovery_ = true;
                     if (reply.code == Code::kNoNode)
                       client_.CreatePath(path_, TrackRequest(nullptr));
                   }));
  }

  void ReadFixedZnode() {
    watch_lifetime_.Reset();
    const Task retry = watch_lifetime_.Guard([this] {
      is_watching_ = false;
      Advance();
    });
    client_.Get(fixed_path_, retry, TrackRequest([this](const Reply& reply) {
                  if (reply.code == Code::kNoNode) needs_recovery_ = false;
                  if (!reply.ok()) return;
                  const bool is_own_claim = reply.znode.data == claim_data_;
                  if (is_own_claim && reply.znode.ephemeral_owner != client_.session_id())
                    return DeleteStaleZnodes();
                  needs_recovery_ = false;
                  owns_fixed_znode_ = is_own_claim;
                  is_watching_ = !is_own_claim && is_requested_;
                  if (is_watching_) ReportWaiting();
                }));
  }

  // Also deletes an earlier session's queue znode, which would block the next winner.
  void DeleteStaleZnodes() {
    client_.GetChildren(path_, nullptr, TrackRequest([this](const Reply& reply) {
                          if (!reply.ok()) return;
                          std::vector<Op> ops;
                          for (const std::string& name : reply.children) {
                            if (GetContenderOwner(name) == owner_)
                              ops.push_back(Op::Delete(MakeChildPath(path_, name)));
                          }
                          DeleteFixedZnode(std::move(ops));
                        }));
  }

  // Deletes the fixed znode in one transaction with `ops`.
  void DeleteFixedZnode(std::vector<Op> ops) {
    owns_fixed_znode_ = false;
    ops.push_back(Op::Delete(fixed_path_));
    client_.Commit(std::move(ops),
                   TrackRequest([this](const Reply& reply) { needs_recovery_ = !reply.ok(); }));
  }

  // The comma prevents IsExternalContender (common/storage/lock_owners.h) from counting this znode
  // against a service's max_parallel.
  const std::string fixed_path_ = MakeChildPath(path_, "kind,exclusive");
  // The fixed znode's data, by which a restarted owner recognizes it.
  const std::string claim_data_ = "won by " + owner_;
  bool owns_fixed_znode_ = false;
  bool must_delete_fixed_znode_ = false;  // Even if the lock is requested again.
  bool needs_recovery_ = false;           // This or an earlier session may own the fixed znode.
  bool is_watching_ = false;
  bool had_fencing_token_ = false;

  Subscription session_subscription_;  // Before `queue_lock_`, so that it gets each event first.
  SequentialLock queue_lock_;
  Lifetime watch_lifetime_;  // Guards the latest watch.
};

}  // namespace lockstep::zk
