// A small thread pool for best-effort tasks, which may be discarded without running.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

namespace lockstep::cache::internal {

// Thread-safe. Threads start on demand. The destructor waits for running tasks only.
class BackgroundExecutor {
 public:
  // Discards `task` if `task_key` is already pending, or kMaxTasks tasks are. `task` must not
  // throw.
  void TrySubmit(const std::string& task_key, std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    if (pending_keys_.size() >= kMaxTasks || !pending_keys_.insert(task_key).second) return;
    queue_.emplace_back(task_key, std::move(task));
    if (threads_.size() < std::min(pending_keys_.size(), kMaxThreads)) {
      threads_.emplace_back([this](const std::stop_token& stop_token) { RunWorker(stop_token); });
    }
    task_available_.notify_one();
  }

  ~BackgroundExecutor() {
    for (std::jthread& thread : threads_) thread.request_stop();
  }

 private:
  static constexpr size_t kMaxThreads = 4;
  static constexpr size_t kMaxTasks = 1024;

  void RunWorker(const std::stop_token& stop_token) {
    std::unique_lock lock(mutex_);
    while (task_available_.wait(lock, stop_token, [&] { return !queue_.empty(); }) &&
           !stop_token.stop_requested()) {
      const auto [task_key, task] = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      task();
      lock.lock();
      pending_keys_.erase(task_key);
    }
  }

  std::mutex mutex_;
  std::condition_variable_any task_available_;
  std::deque<std::pair<std::string, std::function<void()>>> queue_;
  std::set<std::string> pending_keys_;
  std::vector<std::jthread> threads_;  // Last, so that they are joined first.
};

}  // namespace lockstep::cache::internal
