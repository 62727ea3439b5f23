// A fair lock with N permits: the first N ephemeral sequential znodes under a path hold it.
//
// To avoid a thundering herd, only the first waiter watches the list of holders. Every other waiter
// watches its predecessor, which marks its znode (by writing to it) when it gets a permit. The
// successor then becomes the first waiter.
//
// Only a listing of the children grants the lock. The predecessor's deletion is not sufficient: it
// may have been a waiter that gave up, and this contender's znode may have been deleted too.
#pragma once

#include <string>
#include <vector>

#include "common/zookeeper/lock.h"

namespace lockstep::zk {

class SequentialLock final : public Lock {
 public:
  // A holder starts to watch its own znode after this delay. A shorter hold saves two requests, but
  // does not detect the deletion of its znode.
  static constexpr Duration kSelfWatchDelay{100};

  // See MakeLock. `kind` is encoded in the znode's name, for other contenders to read.
  SequentialLock(Loop& loop, Client& client, std::string path, std::string owner, Task on_change,
                 LockKind kind = LockKind::kSequential,
                 Duration self_watch_delay = kSelfWatchDelay);

  [[nodiscard]] const std::string& znode_path() const override { return znode_path_; }
  [[nodiscard]] int64_t fencing_token() const override { return fencing_token_; }

 private:
  void OnAcquire() override;
  void OnRelease() override;
  void Advance() override;
  void OnEvent(Event event);
  void Enqueue();
  void ListQueue(bool watch);
  void OnQueueListed(const Reply& listing, bool watching);
  void Recover(const std::vector<std::string>& queue);
  void BecomeHolder(int64_t token, bool has_successor);
  void MarkAsHolder();
  void OnZnodeLost();
  void WatchPredecessor(const std::string& predecessor, bool check_mark);
  void WatchOwnZnode();
  void EnterWaitingState();
  void DeleteZnode(const std::string& znode);
  Task MakeWatch();

  const LockKind kind_;
  const Duration self_watch_delay_;
  std::string znode_path_;
  std::string replaced_znode_;  // The znode that the last Enqueue() was to delete.
  int64_t fencing_token_ = 0;
  bool must_delete_znode_ = false;  // Delete the znode even if the lock is requested again.
  bool needs_recovery_ = false;     // A write's outcome is unknown: first find this owner's znodes.
  bool is_position_known_ = false;  // The lock is held, or a watch will trigger the next listing.
  bool needs_listing_ = false;
  bool is_watching_self_ = false;
  bool is_marked_as_holder_ = false;
  std::string marked_predecessor_;  // The predecessor, if it is known to hold a permit.
  std::string last_contender_;      // In the latest listing; empty if that was this contender.

  Subscription self_watch_timer_;  // Non-null until `self_watch_delay_` has elapsed.
  Subscription session_subscription_;
  Lifetime watch_lifetime_;  // Guards the latest watch.
};

}  // namespace lockstep::zk
