// The base class of distributed locks. Contenders on one path exclude each other even if their lock
// kinds differ. Call it only on the loop. Failed requests are retried.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "common/zookeeper/client.h"
#include "common/zookeeper/lock_queue.h"

namespace lockstep::zk {

class Lock {
 public:
  virtual ~Lock() = default;

  // Contends for the lock, and again after each loss, until Release(). `description` is one line
  // for operators. A repeated call changes only `permit_count`.
  //
  // If the lock has not been held within `timeout`, gives up as soon as it is waiting() or
  // disconnected. So a timeout of zero makes one attempt.
  void Acquire(int permit_count, std::string description = {},
               std::optional<Duration> timeout = {});

  // Releases the lock or stops waiting, as soon as there is a connection. The destructor does not
  // do this. The next Acquire() always starts at the end of the queue.
  void Release();

  // False while disconnected, since the session may have expired unnoticed.
  [[nodiscard]] bool held() const { return fencing_token() != 0 && client_.connected(); }

  // True once an attempt has found the lock unavailable.
  [[nodiscard]] bool waiting() const { return waiting_; }
  [[nodiscard]] bool timed_out() const { return timed_out_; }

  // The holder's znode, while held. A transaction that checks it fails once the lock is lost.
  [[nodiscard]] virtual const std::string& znode_path() const = 0;

  // Greater than the token of every holder that had left when this one acquired the lock. It
  // survives a disconnection, and is zero once the lock is released or known to be lost: the
  // session has expired, or znode_path() has been deleted.
  [[nodiscard]] virtual int64_t fencing_token() const = 0;

 protected:
  Lock(Loop& loop, Client& client, std::string path, std::string owner, Task on_change);

  virtual void OnAcquire() {}
  virtual void OnRelease() = 0;

  // Sends the next request that the current state requires, if can_send().
  virtual void Advance() = 0;
  [[nodiscard]] bool can_send() const {
    return pending_request_count_ == 0 && !retry_timer_ && client_.connected();
  }

  // Wraps a reply handler, so that can_send() is false until the reply, and Advance() runs after
  // it.
  ReplyCallback TrackRequest(ReplyCallback handler);

  // Both call `on_change_`, which may destroy this object.
  void ReportChange();
  void ReportWaiting();

  Loop& loop_;
  Client& client_;
  const std::string path_;
  const std::string owner_;
  bool is_requested_ = false;
  int permit_count_ = 1;
  std::string description_;
  Lifetime lifetime_;

 private:
  const Task on_change_;
  bool waiting_ = false;
  bool has_deadline_passed_ = false;
  bool timed_out_ = false;
  int pending_request_count_ = 0;
  Subscription deadline_timer_;
  Subscription retry_timer_;
  CoalescedTask deferred_advance_;
};

// `owner` must be unique among live contenders. Znodes from an earlier session of the same owner
// are deleted, so a restart need not wait for that session to expire. `on_change` is called
// whenever the lock's state may have changed, other than by Release(), and may destroy the lock.
std::unique_ptr<Lock> MakeLock(LockKind kind, Loop& loop, Client& client, std::string path,
                               std::string owner, Task on_change);

}  // namespace lockstep::zk
