#include "common/artifact/parallel_work.h"

#include <algorithm>
#include <condition_variable>
#include <thread>
#include <vector>

#include "common/base/error.h"

namespace lockstep {

void ThrowIfStopped(const std::stop_token& stop) {
  if (stop.stop_requested()) ThrowFailure("stopped");
}

void SleepUntil(Instant time, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_until(lock, stop, time, [] { return false; });
  ThrowIfStopped(stop);
}

bool TryRun(const std::stop_token& stop, const std::function<void()>& operation) {
  try {
    operation();
    return true;
  } catch (const Error&) {
    ThrowIfStopped(stop);
    return false;
  }
}

void RunInParallel(size_t task_count, size_t thread_count, const std::stop_token& stop,
                   const std::function<void(const TaskClaimer&, const std::stop_token&)>& work) {
  if (task_count == 0) return;
  std::stop_source abort_source;
  const std::stop_token abort_token = abort_source.get_token();
  const std::stop_callback forward_stop(stop, [&] { abort_source.request_stop(); });
  // Adjacent tasks share a file or directory, in which the kernel serializes writes. So the list is
  // divided into kStripeCount contiguous stripes, and tasks are claimed from them in rotation.
  constexpr size_t kStripeCount = 8;
  const size_t stripe_length = (task_count + kStripeCount - 1) / kStripeCount;
  std::atomic<size_t> next_sequence = 0;
  const TaskClaimer claim_task = [&]() -> std::optional<size_t> {
    ThrowIfStopped(abort_token);
    for (size_t sequence = next_sequence++; sequence < stripe_length * kStripeCount;
         sequence = next_sequence++) {
      const size_t task = sequence % kStripeCount * stripe_length + sequence / kStripeCount;
      if (task < task_count) return task;
    }
    return std::nullopt;
  };
  std::once_flag error_once;
  std::exception_ptr error;
  const auto run = [&] {
    try {
      work(claim_task, abort_token);
    } catch (...) {
      std::call_once(error_once, [&] { error = std::current_exception(); });
      abort_source.request_stop();
    }
  };
  {
    std::vector<std::jthread> extra_threads;
    while (extra_threads.size() + 1 < std::min(task_count, thread_count))
      extra_threads.emplace_back(run);
    run();
  }
  if (error) std::rethrow_exception(error);
}

void ParallelFor(size_t task_count, const std::stop_token& stop,
                 const std::function<void(size_t)>& run_task) {
  static const size_t thread_count = std::clamp(std::thread::hardware_concurrency(), 1U, 4U);
  RunInParallel(task_count, thread_count, stop, [&](const TaskClaimer& claim_task, const auto&) {
    while (const auto task = claim_task()) run_task(*task);
  });
}

void ProgressCounter::Begin(bool from_source, uint64_t total_bytes) {
  const std::lock_guard lock(mutex_);
  snapshot_ = {.from_source = from_source, .total_bytes = total_bytes};
  done_bytes_ = 0;
}

void ProgressCounter::SetLastError(std::string last_error) {
  const std::lock_guard lock(mutex_);
  snapshot_.last_error = std::move(last_error);
}

ProgressCounter::Snapshot ProgressCounter::GetSnapshot() const {
  const std::lock_guard lock(mutex_);
  Snapshot snapshot = snapshot_;
  snapshot.done_bytes = done_bytes_;
  snapshot.total_bytes = std::max(snapshot.total_bytes, snapshot.done_bytes);
  return snapshot;
}

}  // namespace lockstep
