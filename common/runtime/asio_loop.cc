#include "common/runtime/asio_loop.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <csignal>
#include <list>
#include <optional>
#include <system_error>
#include <thread>

namespace lockstep {

namespace asio = boost::asio;

constexpr Duration kThreadRetryInterval{100};

struct AsioLoop::State {
  void AwaitSignal() {
    signals->async_wait([this](auto error, int /*signal*/) {
      if (error) return;
      ++interrupt_count;
      AwaitSignal();
    });
  }

  asio::io_context context{1};
  asio::executor_work_guard<asio::io_context::executor_type> work_guard{context.get_executor()};
  std::optional<asio::signal_set> signals;
  int interrupt_count = 0;
  // One thread per job, so that a long copy never delays a hook. Joined before `context` is
  // destroyed.
  std::list<std::jthread> workers;
};

AsioLoop::AsioLoop() : state_(std::make_unique<State>()) {
  // Asio creates its file descriptors with the first timer. Do that now, so that a later RunAfter()
  // cannot throw for lack of descriptors.
  const asio::steady_timer timer(state_->context);
}

AsioLoop::~AsioLoop() = default;

Instant AsioLoop::Now() const { return std::chrono::steady_clock::now(); }

void AsioLoop::Post(Task task) { asio::post(state_->context, std::move(task)); }

Subscription AsioLoop::RunAfter(Duration delay, Task task) {
  auto timer = std::make_shared<asio::steady_timer>(state_->context, delay);
  // A timer that has already fired cannot be cancelled, so check that the caller still owns it.
  timer->async_wait(
      [weak_timer = std::weak_ptr(timer), callback = std::move(task)](auto /*error*/) {
        if (!weak_timer.expired()) callback();
      });
  return timer;
}

void AsioLoop::Offload(Task work, Task done) {
  State* const state = state_.get();
  const auto worker = state->workers.emplace(state->workers.end());
  // Shared, because a thread that cannot be created destroys its function.
  const auto tasks = std::make_shared<std::pair<Task, Task>>(std::move(work), std::move(done));
  try {
    *worker = std::jthread([state, worker, tasks] {
      std::exchange(tasks->first, nullptr)();
      asio::post(state->context, [state, worker, on_done = std::exchange(tasks->second, nullptr)] {
        state->workers.erase(worker);
        on_done();
      });
    });
  } catch (const std::system_error&) {
    state->workers.erase(worker);
    const auto timer = std::make_shared<asio::steady_timer>(state->context, kThreadRetryInterval);
    timer->async_wait([this, timer, tasks](auto /*error*/) {
      Offload(std::move(tasks->first), std::move(tasks->second));
    });
  }
}

void AsioLoop::RunUntil(const std::function<bool()>& condition) {
  while (!condition()) state_->context.run_one();
}

bool AsioLoop::RunUntil(const std::function<bool()>& condition, Duration timeout) {
  bool timed_out = false;
  bool is_satisfied = false;
  const Subscription deadline = RunAfter(timeout, [&] { timed_out = true; });
  RunUntil([&] {
    is_satisfied = condition();
    return is_satisfied || timed_out;
  });
  return is_satisfied;
}

void AsioLoop::CatchInterrupts() {
  asio::signal_set& signals = state_->signals.emplace(state_->context, SIGINT, SIGTERM);
  // Keep ignoring SIGHUP under nohup.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) signals.add(SIGHUP);
  state_->AwaitSignal();
}

int AsioLoop::interrupt_count() const { return state_->interrupt_count; }

asio::io_context& AsioLoop::context() { return state_->context; }

}  // namespace lockstep
