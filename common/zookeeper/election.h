// Leader election on a SequentialLock, in which each waiting candidate watches only its
// predecessor. Call it only on the loop.
#pragma once

#include <functional>
#include <string>

#include "common/zookeeper/mirror.h"
#include "common/zookeeper/sequential_lock.h"

namespace lockstep::zk {

class Election {
 public:
  // Joins the election immediately, and again after each session expiry. `owner` is as in MakeLock.
  // `description` identifies the candidate to operators.
  Election(Loop& loop, Client& client, const std::string& path, std::string owner,
           std::string description, std::function<void(bool is_leader)> on_change)
      : client_(client),
        on_change_(std::move(on_change)),
        lock_(
            loop, client, path, std::move(owner), [this] { OnLockChange(); }, LockKind::kSequential,
            Duration::zero()),
        fencing_znode_(MakeChildPath(path, "never-led")) {
    lock_.Acquire(1, std::move(description));
  }

  // Becomes false as soon as the connection is lost, or an operator deletes this candidate's znode.
  [[nodiscard]] bool is_leader() const { return is_leader_; }

  // Commits only if this candidate is still the leader when the server applies `ops`. Otherwise the
  // reply is kNoNode.
  void Commit(std::vector<Op> ops, ReplyCallback done) {
    ops.insert(ops.begin(), Op::Check(fencing_znode_));
    client_.Commit(std::move(ops), std::move(done));
  }

 private:
  void OnLockChange() {
    if (is_leader_ == lock_.held()) return;
    is_leader_ = !is_leader_;
    if (is_leader_) fencing_znode_ = lock_.znode_path();
    on_change_(is_leader_);
  }

  Client& client_;
  const std::function<void(bool)> on_change_;
  SequentialLock lock_;
  bool is_leader_ = false;
  // The znode with which this candidate last became leader. Never one that is only waiting.
  std::string fencing_znode_;
};

}  // namespace lockstep::zk
