// Support for long-running work: distributing tasks over threads, cancellation and progress
// reporting.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>

#include "common/base/units.h"
#include "common/model/fetched_bytes.h"

namespace lockstep {

// Both throw once a stop has been requested.
void ThrowIfStopped(const std::stop_token& stop);
void SleepUntil(Instant time, const std::stop_token& stop);

// Returns false if `operation` throws Error, unless a stop has been requested: then it throws.
bool TryRun(const std::stop_token& stop, const std::function<void()>& operation);

// Returns the index of an unclaimed task, or nullopt if none remains. Throws if stopped.
using TaskClaimer = std::function<std::optional<size_t>()>;

// Runs `work` on up to `thread_count` threads, including this one. Rethrows the first exception.
// The stop token of `work` is also requested when another thread has thrown.
void RunInParallel(size_t task_count, size_t thread_count, const std::stop_token& stop,
                   const std::function<void(const TaskClaimer&, const std::stop_token&)>& work);

// RunInParallel for CPU-bound tasks. Uses at most 4 threads, to leave cores for the service on the
// same machine.
void ParallelFor(size_t task_count, const std::stop_token& stop,
                 const std::function<void(size_t task)>& run_task);

// The progress of the current stage of an operation. Thread-safe.
class ProgressCounter {
 public:
  struct Snapshot {
    bool from_source = false;  // Otherwise the bytes are being read from the local disk.
    uint64_t done_bytes = 0;
    uint64_t total_bytes = 0;
    std::string last_error;  // Why a transfer is being retried.
  };

  void Begin(bool from_source, uint64_t total_bytes);
  void Add(uint64_t bytes) { done_bytes_.fetch_add(bytes, std::memory_order_relaxed); }

  // Like Add(), but also counts towards GetFetchedBytes(), which Begin() does not reset.
  void AddFetched(uint64_t bytes, bool is_from_peer) {
    Add(bytes);
    (is_from_peer ? peer_bytes_ : origin_bytes_).fetch_add(bytes, std::memory_order_relaxed);
  }
  [[nodiscard]] FetchedBytes GetFetchedBytes() const { return {origin_bytes_, peer_bytes_}; }

  void SetLastError(std::string last_error);
  [[nodiscard]] Snapshot GetSnapshot() const;

 private:
  mutable std::mutex mutex_;
  Snapshot snapshot_;
  std::atomic<uint64_t> done_bytes_ = 0;
  std::atomic<uint64_t> origin_bytes_ = 0;
  std::atomic<uint64_t> peer_bytes_ = 0;
};

// The stop token and progress counter that a caller passes to a long-running operation.
struct WorkContext {
  std::stop_token stop;
  ProgressCounter& progress;
};

}  // namespace lockstep
