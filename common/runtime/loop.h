// The interface of a single-threaded event loop with timers and clocks, and helpers for its
// callbacks. Except for Loop::Post, use everything here only on the loop's thread.
#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "common/base/units.h"

namespace lockstep {

using Task = std::function<void()>;

// Owns a timer, listener or operation. Destroying or reassigning the last copy cancels it.
using Subscription = std::shared_ptr<const void>;

class Loop {
 public:
  virtual ~Loop() = default;

  [[nodiscard]] virtual Instant Now() const = 0;

  // For timestamps, and for deadlines that must survive a restart. Not monotonic.
  [[nodiscard]] virtual WallTime WallTimeNow() const = 0;

  // Queues `task` to run in FIFO order. The only method that other threads may call.
  virtual void Post(Task task) = 0;

  [[nodiscard]] virtual Subscription RunAfter(Duration delay, Task task) = 0;

  // Runs the blocking `work` on another thread, then `done` on the loop. Neither may throw.
  virtual void Offload(Task work, Task done) = 0;
};

// Makes callbacks safe to call after their owner is destroyed: a callback wrapped by Guard() does
// nothing once this object has been destroyed or Reset().
class Lifetime {
 public:
  Lifetime() = default;
  Lifetime(const Lifetime&) = delete;
  Lifetime& operator=(const Lifetime&) = delete;

  template <typename Callback>
  [[nodiscard]] auto Guard(Callback callback) const {
    return [weak_token = std::weak_ptr(token_), callback = std::move(callback)](auto&&... args) {
      if (!weak_token.expired()) callback(std::forward<decltype(args)>(args)...);
    };
  }

  void Reset() { token_ = std::make_shared<char>(); }

 private:
  std::shared_ptr<char> token_ = std::make_shared<char>();
};

// Coalesces any number of Schedule() calls into one later run of the task.
class CoalescedTask {
 public:
  CoalescedTask(Loop& loop, Task task) : loop_(loop), task_(std::move(task)) {}

  void Schedule() {
    if (std::exchange(is_scheduled_, true)) return;
    loop_.Post(lifetime_.Guard([this] {
      is_scheduled_ = false;
      task_();
    }));
  }

 private:
  Loop& loop_;
  Task task_;
  bool is_scheduled_ = false;
  Lifetime lifetime_;
};

}  // namespace lockstep
