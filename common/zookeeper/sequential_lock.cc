#include "common/zookeeper/sequential_lock.h"

#include <algorithm>

#include "common/zookeeper/mirror.h"

namespace lockstep::zk {

SequentialLock::SequentialLock(Loop& loop, Client& client, std::string path, std::string owner,
                               Task on_change, LockKind kind, Duration self_watch_delay)
    : Lock(loop, client, std::move(path), std::move(owner), std::move(on_change)),
      kind_(kind),
      self_watch_delay_(self_watch_delay),
      session_subscription_(client.Subscribe([this](Event event) { OnEvent(event); })) {}

void SequentialLock::OnAcquire() {
  if (fencing_token_ == 0) needs_listing_ = true;
}

void SequentialLock::OnRelease() {
  fencing_token_ = 0;
  must_delete_znode_ = true;
  self_watch_timer_ = nullptr;
  watch_lifetime_.Reset();
}

void SequentialLock::OnEvent(Event event) {
  if (event == Event::kExpired) {
    // The server may not have deleted the old session's znode yet.
    needs_recovery_ = needs_recovery_ || !znode_path_.empty();
    return OnZnodeLost();
  }
  Advance();
  ReportChange();
}

void SequentialLock::Advance() {
  if (!can_send()) return;
  if (std::exchange(needs_listing_, false)) is_position_known_ = false;
  if (needs_recovery_) {
    client_.Sync([](const Reply& /*reply*/) {});
    client_.GetChildren(path_, nullptr, TrackRequest([this](const Reply& reply) {
                          if (reply.ok() || reply.code == Code::kNoNode) Recover(reply.children);
                        }));
  } else if (znode_path_.empty() || must_delete_znode_) {
    if (is_requested_) return Enqueue();
    if (!znode_path_.empty()) DeleteZnode(znode_path_);
  } else if (!is_position_known_) {
    ListQueue(false);
  } else if (fencing_token_ != 0 && !self_watch_timer_) {
    MarkAsHolder();
    if (!is_watching_self_) WatchOwnZnode();
  }
}

void SequentialLock::Enqueue() {
  is_position_known_ = must_delete_znode_ = false;
  replaced_znode_ = std::exchange(znode_path_, {});
  std::vector<Op> ops;
  if (!replaced_znode_.empty()) ops.push_back(Op::Delete(replaced_znode_));
  ops.push_back(
      Op::Create(MakeChildPath(path_, MakeContenderPrefix(kind_, owner_, client_.session_id())),
                 description_, Op::Mode::kEphemeralSequential));
  client_.Commit(std::move(ops), TrackRequest([this](const Reply& reply) {
                   if (reply.ok()) {
                     znode_path_ = reply.path;
                   } else if (reply.code == Code::kDisconnected || !replaced_znode_.empty()) {
                     needs_recovery_ = true;
                   } else if (reply.code == Code::kNoNode) {
                     client_.CreatePath(path_, TrackRequest(nullptr));
                   }
                 }));
  // Replies arrive in order, so the next request is pipelined. `last_contender_` precedes the new
  // znode, so with one permit it can be watched without a listing.
  if (replaced_znode_.empty() || last_contender_.empty() || permit_count_ != 1)
    return ListQueue(false);
  WatchPredecessor(std::exchange(last_contender_, {}), false);
}

void SequentialLock::ListQueue(bool watch) {
  client_.GetChildren(path_, watch ? MakeWatch() : nullptr,
                      TrackRequest([this, watch](const Reply& reply) {
                        if (znode_path_.empty()) return;
                        if (reply.ok() || reply.code == Code::kNoNode) OnQueueListed(reply, watch);
                      }));
}

void SequentialLock::OnQueueListed(const Reply& listing, bool watching) {
  const std::vector<std::string> queue = SortContenders(listing.children);
  const auto own_entry = std::ranges::find(queue, znode_path_.substr(znode_path_.rfind('/') + 1));
  if (own_entry == queue.end()) return OnZnodeLost();
  for (const std::string& name : queue) {
    if (GetContenderOwner(name) == owner_ && name != *own_entry)
      return DeleteZnode(MakeChildPath(path_, name));
  }
  last_contender_ = queue.back() == *own_entry ? "" : queue.back();
  if (must_delete_znode_) return;

  const bool is_shared =
      permit_count_ > 1 && std::none_of(queue.begin(), own_entry, IsExclusiveContender);
  const int usable_permits = is_shared ? permit_count_ : std::min(permit_count_, 1);
  const auto position = own_entry - queue.begin();
  const bool has_successor = queue.back() != *own_entry;
  if (fencing_token_ != 0) return BecomeHolder(fencing_token_, has_successor);
  // Each release changes the children, so the next holder's token is greater.
  if (position < usable_permits) return BecomeHolder(listing.znode.children_zxid, has_successor);
  if (usable_permits < 1) return EnterWaitingState();  // Until Acquire() raises the permit count.

  const std::string& predecessor = *(own_entry - 1);
  const bool is_first_waiter =
      is_shared && (position == usable_permits || predecessor == marked_predecessor_);
  if (!is_first_waiter) return WatchPredecessor(predecessor, is_shared);
  if (!watching) return ListQueue(true);
  EnterWaitingState();
}

void SequentialLock::Recover(const std::vector<std::string>& queue) {
  znode_path_.clear();
  const std::string prefix = MakeContenderPrefix(kind_, owner_, client_.session_id());
  for (const std::string& name : queue) {
    if (GetContenderOwner(name) != owner_) continue;
    const std::string znode = MakeChildPath(path_, name);
    if (!name.starts_with(prefix) || !znode_path_.empty() || znode == replaced_znode_)
      return DeleteZnode(znode);
    znode_path_ = znode;
  }
  needs_recovery_ = is_position_known_ = false;
}

void SequentialLock::BecomeHolder(int64_t token, bool has_successor) {
  is_position_known_ = true;
  is_watching_self_ = is_marked_as_holder_ = false;
  watch_lifetime_.Reset();
  // Only an existing successor needs the mark now. A later contender sees in its listing that it is
  // the first waiter, unless its permit count is lower.
  if (has_successor) MarkAsHolder();
  if (std::exchange(fencing_token_, token) != 0) return;
  if (self_watch_delay_ > Duration::zero()) {
    self_watch_timer_ = loop_.RunAfter(self_watch_delay_, [this] {
      self_watch_timer_ = nullptr;
      Advance();
    });
  }
  ReportChange();
}

void SequentialLock::MarkAsHolder() {
  if (permit_count_ <= 1 || std::exchange(is_marked_as_holder_, true)) return;
  // A failed mark does not affect holding the lock, but must be retried.
  client_.Commit({Op::Set(znode_path_, description_)}, TrackRequest([this](const Reply& reply) {
                   if (!reply.ok()) is_position_known_ = false;
                 }));
}

void SequentialLock::OnZnodeLost() {
  znode_path_.clear();
  fencing_token_ = 0;
  is_position_known_ = false;
  watch_lifetime_.Reset();
  const auto advance = lifetime_.Guard([this] { Advance(); });
  ReportChange();
  advance();
}

void SequentialLock::WatchPredecessor(const std::string& predecessor, bool check_mark) {
  client_.Get(MakeChildPath(path_, predecessor), MakeWatch(),
              TrackRequest([this, predecessor, check_mark](const Reply& reply) {
                if (!reply.ok() || znode_path_.empty() || must_delete_znode_) return;
                if (!check_mark || reply.znode.version == 0) return EnterWaitingState();
                marked_predecessor_ = predecessor;
              }));
}

// Does not use TrackRequest, so that a release never waits for this read.
void SequentialLock::WatchOwnZnode() {
  is_watching_self_ = true;
  const Task renew_watch = watch_lifetime_.Guard([this] {
    is_watching_self_ = false;
    Advance();
  });
  client_.Get(znode_path_, renew_watch,
              watch_lifetime_.Guard([this, renew_watch](const Reply& reply) {
                if (reply.code == Code::kDisconnected) return renew_watch();
                if (reply.code == Code::kNoNode) OnZnodeLost();
              }));
}

void SequentialLock::EnterWaitingState() {
  is_position_known_ = true;
  ReportWaiting();
}

void SequentialLock::DeleteZnode(const std::string& znode) {
  client_.Commit({Op::Delete(znode)}, TrackRequest([this, znode](const Reply& reply) {
                   if (znode != znode_path_) return;
                   if (reply.ok() || reply.code == Code::kNoNode) znode_path_.clear();
                   if (reply.code == Code::kDisconnected) needs_recovery_ = true;
                 }));
}

Task SequentialLock::MakeWatch() {
  watch_lifetime_.Reset();
  return watch_lifetime_.Guard([this] {
    needs_listing_ = true;
    Advance();
  });
}

}  // namespace lockstep::zk
