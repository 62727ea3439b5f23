// A Store wrapper that can block a calling thread after a load, before a prepare or before a
// commit, to reproduce races.
#pragma once

#include <condition_variable>
#include <mutex>

#include "sdk/cache/store.h"

namespace lockstep::cache::test {

// After Arm(), blocks the next thread that calls BlockIfArmed() until Release(). Thread-safe.
class Breakpoint {
 public:
  void Arm() { SetState(State::kArmed); }
  void Release() { SetState(State::kDisarmed); }

  [[nodiscard]] bool is_hit() {
    const std::lock_guard lock(mutex_);
    return state_ == State::kHit;
  }

  void BlockIfArmed() {
    std::unique_lock lock(mutex_);
    if (state_ != State::kArmed) return;
    state_ = State::kHit;
    state_changed_.wait(lock, [&] { return state_ != State::kHit; });
  }

 private:
  enum class State { kDisarmed, kArmed, kHit };

  void SetState(State state) {
    const std::lock_guard lock(mutex_);
    state_ = state;
    state_changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable state_changed_;
  State state_ = State::kDisarmed;
};

class BreakpointStore : public Store {
 public:
  explicit BreakpointStore(std::shared_ptr<Store> store) : inner_store_(std::move(store)) {}

  [[nodiscard]] std::string name() const override { return inner_store_->name(); }

  TableId Identify(Instant deadline) override { return inner_store_->Identify(deadline); }

  Loaded Load(std::string_view key, Mode mode, Instant deadline) override {
    Loaded loaded = inner_store_->Load(key, mode, deadline);
    after_load.BlockIfArmed();
    return loaded;
  }

  std::unique_ptr<PreparedWrite> Prepare(std::string_view key, const Edit& edit,
                                         Instant deadline) override {
    before_prepare.BlockIfArmed();
    std::unique_ptr<PreparedWrite> write = inner_store_->Prepare(key, edit, deadline);
    if (!write) return nullptr;
    return std::make_unique<BreakpointWrite>(std::move(write), before_commit);
  }

  Breakpoint after_load;
  Breakpoint before_prepare;
  Breakpoint before_commit;

 private:
  struct BreakpointWrite : PreparedWrite {
    BreakpointWrite(std::unique_ptr<PreparedWrite> inner_write, Breakpoint& commit_breakpoint)
        : write(std::move(inner_write)), breakpoint(commit_breakpoint) {}

    bool Commit(Instant deadline) override {
      breakpoint.BlockIfArmed();
      return write->Commit(deadline);
    }

    std::unique_ptr<PreparedWrite> write;
    Breakpoint& breakpoint;
  };

  const std::shared_ptr<Store> inner_store_;
};

}  // namespace lockstep::cache::test
