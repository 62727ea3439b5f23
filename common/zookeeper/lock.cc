#include "common/zookeeper/lock.h"

#include "common/runtime/log.h"
#include "common/zookeeper/exclusive_lock.h"
#include "common/zookeeper/sequential_lock.h"

namespace lockstep::zk {

Lock::Lock(Loop& loop, Client& client, std::string path, std::string owner, Task on_change)
    : loop_(loop),
      client_(client),
      path_(std::move(path)),
      owner_(std::move(owner)),
      on_change_(std::move(on_change)),
      deferred_advance_(loop, [this] { Advance(); }) {}

void Lock::Acquire(int permit_count, std::string description, std::optional<Duration> timeout) {
  if (is_requested_ && permit_count == permit_count_) return;
  permit_count_ = permit_count;
  if (!std::exchange(is_requested_, true)) {
    description_ = std::move(description);
    timed_out_ = false;
    if (timeout) {
      deadline_timer_ = loop_.RunAfter(*timeout, [this] {
        has_deadline_passed_ = true;
        ReportChange();
      });
    }
  }
  OnAcquire();
  Advance();
}

void Lock::Release() {
  if (!std::exchange(is_requested_, false)) return;
  waiting_ = has_deadline_passed_ = false;
  deadline_timer_ = nullptr;
  OnRelease();
  // Deferred, so that an Acquire() in the same loop iteration can share the transaction.
  deferred_advance_.Schedule();
}

ReplyCallback Lock::TrackRequest(ReplyCallback handler) {
  ++pending_request_count_;
  return lifetime_.Guard([this, callback = std::move(handler)](const Reply& reply) {
    --pending_request_count_;
    const bool is_rejected = reply.code >= Code::kTooLarge;
    if (is_rejected && !retry_timer_) {
      log::Warn("cannot use the lock {}: {}", path_, DescribeCode(reply.code));
      retry_timer_ = loop_.RunAfter(std::chrono::seconds(5), [this] {
        retry_timer_ = nullptr;
        Advance();
      });
    }
    const auto resume =
        lifetime_.Guard([this, is_rejected] { is_rejected ? ReportWaiting() : Advance(); });
    if (callback) callback(reply);
    resume();
  });
}

void Lock::ReportChange() {
  if (fencing_token() != 0) {
    waiting_ = has_deadline_passed_ = false;
    deadline_timer_ = nullptr;
  } else if (has_deadline_passed_ && (waiting_ || !client_.connected())) {
    Release();
    timed_out_ = true;
  }
  on_change_();
}

void Lock::ReportWaiting() {
  if (is_requested_ && !std::exchange(waiting_, true)) ReportChange();
}

std::unique_ptr<Lock> MakeLock(LockKind kind, Loop& loop, Client& client, std::string path,
                               std::string owner, Task on_change) {
  if (kind == LockKind::kExclusive) {
    return std::make_unique<ExclusiveLock>(loop, client, std::move(path), std::move(owner),
                                           std::move(on_change));
  }
  return std::make_unique<SequentialLock>(loop, client, std::move(path), std::move(owner),
                                          std::move(on_change));
}

}  // namespace lockstep::zk
