// Coroutines for sequential procedures on a Loop. They suspend only in Loop's own operations or in
// other callbacks, so a simulated loop drives them too. Use them on the loop's thread only. An
// exception propagates to the awaiting coroutine, and finally out of Start() or the loop's task.
#pragma once

#include <coroutine>
#include <exception>
#include <memory>
#include <optional>
#include <tuple>
#include <variant>

#include "common/runtime/loop.h"

namespace lockstep {
namespace coroutine_internal {

struct PromiseBase {
  // The owner's reference to the outermost frame. It expires on cancellation.
  using Owner = std::weak_ptr<std::shared_ptr<PromiseBase>>;

  struct FinalAwaiter : std::suspend_always {
    std::coroutine_handle<> await_suspend(std::coroutine_handle<>) noexcept { return next; }
    std::coroutine_handle<> next;
  };

  std::suspend_always initial_suspend() { return {}; }
  FinalAwaiter final_suspend() noexcept {
    return {.next = owner.expired() ? std::noop_coroutine() : caller};
  }
  // After a cancellation the caller is not resumed, so it could not pass the exception on.
  void unhandled_exception() {
    (owner.expired() ? outermost : this)->exception = std::current_exception();
  }

  void Resume(std::coroutine_handle<> handle) const {
    // Keeps the frames alive if the coroutine is cancelled while it runs.
    const std::shared_ptr<PromiseBase> frames = *owner.lock();
    handle.resume();
    if (frames->exception) std::rethrow_exception(frames->exception);
  }

  Owner owner;
  PromiseBase* outermost = this;
  std::coroutine_handle<> caller = std::noop_coroutine();
  std::exception_ptr exception;
};

template <typename T>
struct Promise : PromiseBase {
  void return_value(T value) { result = std::move(value); }
  std::optional<T> result;
};

template <>
struct Promise<void> : PromiseBase {
  void return_void() {}
};

}  // namespace coroutine_internal

// Owns a coroutine, which runs once it is awaited or passed to Start(). Destroying or reassigning
// this object cancels it: its local variables are destroyed, and with them its pending timer or
// hook. One that is cancelled while it runs continues up to its next co_await, which starts
// nothing.
template <typename T = void>
class [[nodiscard]] Coroutine : public std::suspend_always {
 public:
  struct promise_type : coroutine_internal::Promise<T> {
    Coroutine get_return_object() { return Coroutine(*this); }
  };

  Coroutine() = default;
  Coroutine(Coroutine&&) = default;
  Coroutine& operator=(Coroutine&&) = default;

  // Replaces the owned coroutine with `coroutine`, and runs that until it first suspends.
  void Start(Coroutine coroutine) {
    *this = std::move(coroutine);
    handle_.promise().owner = frame_;
    handle_.promise().Resume(handle_);
  }

  [[nodiscard]] bool is_running() const { return frame_ && !handle_.done(); }

  template <typename CallerPromise>
  std::coroutine_handle<> await_suspend(std::coroutine_handle<CallerPromise> caller) {
    handle_.promise().owner = caller.promise().owner;
    handle_.promise().outermost = caller.promise().outermost;
    handle_.promise().caller = caller;
    if (caller.promise().owner.expired()) return std::noop_coroutine();
    return handle_;
  }

  T await_resume() {
    if (handle_.promise().exception) std::rethrow_exception(handle_.promise().exception);
    if constexpr (!std::is_void_v<T>) return *std::move(handle_.promise().result);
  }

 private:
  explicit Coroutine(promise_type& promise)
      : handle_(decltype(handle_)::from_promise(promise)),
        frame_(std::make_shared<coroutine_internal::PromiseBase::Owner::element_type>(
            &promise, [handle = handle_](auto*) { handle.destroy(); })) {}

  std::coroutine_handle<promise_type> handle_;
  std::shared_ptr<std::shared_ptr<coroutine_internal::PromiseBase>> frame_;
};

// Awaits a callback-based operation. `start` receives the callback, and returns the operation's
// Subscription, or nullptr if it cannot be cancelled. The callback must be called at most once, and
// after `start` has returned. It does nothing if the coroutine has been cancelled.
template <typename... Result>
class [[nodiscard]] AwaitCallback : public std::suspend_always {
 public:
  using Callback = std::function<void(Result...)>;
  explicit AwaitCallback(std::function<Subscription(Callback)> start) : start_(std::move(start)) {}

  template <typename Promise>
  void await_suspend(std::coroutine_handle<Promise> handle) {
    if (handle.promise().owner.expired()) return;
    operation_ = start_([this, handle, owner = handle.promise().owner](Result... result) {
      if (owner.expired()) return;
      result_.emplace(std::move(result)..., std::monostate());
      handle.promise().Resume(handle);
    });
  }

  auto await_resume() { return std::get<0>(*std::move(result_)); }

 private:
  std::function<Subscription(Callback)> start_;
  std::optional<std::tuple<Result..., std::monostate>> result_;
  Subscription operation_;
};

inline AwaitCallback<> Sleep(Loop& loop, Duration delay) {
  return AwaitCallback<>(
      [&loop, delay](Task done) { return loop.RunAfter(delay, std::move(done)); });
}

// Runs the blocking `work` on another thread, and returns its result. `work` may not throw. It is
// not interrupted by a cancellation, so it must own what it uses.
template <typename Work, typename Result = std::invoke_result_t<Work>>
AwaitCallback<Result> RunOnWorker(Loop& loop, Work work) {
  return AwaitCallback<Result>([&loop, job = std::move(work)](const auto& done) mutable {
    const auto result = std::make_shared<Result>();
    loop.Offload([result, run = std::move(job)]() mutable { *result = run(); },
                 [result, done] { done(std::move(*result)); });
    return nullptr;
  });
}

}  // namespace lockstep
