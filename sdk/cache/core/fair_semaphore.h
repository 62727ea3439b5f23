// A thread-safe counting semaphore that serves waiters in FIFO order, so that none starves.
#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>

#include "sdk/cache/row.h"

namespace lockstep::cache::internal {

class FairSemaphore {
 public:
  struct Releaser {
    void operator()(FairSemaphore* semaphore) const { semaphore->Release(); }
  };
  using Permit = std::unique_ptr<FairSemaphore, Releaser>;

  explicit FairSemaphore(size_t count) : available_count_(count) {}

  // Returns null if no permit is available by `deadline`. Destroying the Permit releases it.
  Permit Acquire(Instant deadline) {
    std::unique_lock lock(mutex_);
    if (available_count_ > 0) {
      --available_count_;
      return Permit(this);
    }
    Waiter waiter;
    const auto position = waiters_.insert(waiters_.end(), &waiter);
    if (waiter.condition.wait_until(lock, deadline, [&] { return waiter.is_granted; }))
      return Permit(this);
    waiters_.erase(position);
    return nullptr;
  }

 private:
  struct Waiter {
    std::condition_variable condition;
    bool is_granted = false;
  };

  void Release() {
    const std::lock_guard lock(mutex_);
    if (waiters_.empty()) {
      ++available_count_;
      return;
    }
    waiters_.front()->is_granted = true;
    waiters_.front()->condition.notify_one();
    waiters_.pop_front();
  }

  std::mutex mutex_;
  size_t available_count_;
  std::list<Waiter*> waiters_;
};

}  // namespace lockstep::cache::internal
