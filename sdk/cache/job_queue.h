// A small FIFO queue stored in the cache. It can lose jobs, and Pop reports each loss. Each job is
// delivered at most once. Store jobs that must not be lost in a database.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "sdk/cache/cache.h"

namespace lockstep::cache {

namespace internal {
struct RetryDeadlines;
class FairSemaphore;
}  // namespace internal

struct Popped {
  enum class Kind {
    kEmpty,
    kJob,
    kLostJob,    // The job with this number was evicted or expired.
    kLostQueue,  // The job list was lost, with any jobs on it. Numbering restarts.
    kNewQueue,   // Neither list nor marker exists: first use, or both were lost.
  };

  Kind kind = Kind::kEmpty;
  uint64_t number = 0;
  std::string job;

  bool operator==(const Popped&) const = default;
};

// Thread-safe, for any number of producers and consumers. Each call ends within the Cache's
// `update_timeout` and one `request_timeout`.
class JobQueue {
 public:
  static constexpr size_t kMaxJobs = 1000;

  JobQueue(Cache& cache, std::string_view key, Duration job_ttl = std::chrono::hours(24));
  ~JobQueue();

  // Returns the job's number, counting from 1. Throws a Failure of kind kBusy if the queue is full.
  uint64_t Push(std::string_view job);

  // Does not block. The first Pop of every list returns kLostQueue or kNewQueue, so no loss goes
  // unreported. Each JobQueue that had used the lost list may report the loss again.
  Popped Pop();

 private:
  struct JobList;
  void UpdateList(const internal::RetryDeadlines& deadlines,
                  const std::function<void(JobList&)>& mutate);

  internal::EntryClient& entry_client_;
  const std::string list_key_;
  const std::string marker_key_;  // A key that shows that a list has existed.
  const Duration job_ttl_;

  // Held during each UpdateList, so that `generation_` only moves forward.
  const std::unique_ptr<internal::FairSemaphore> update_semaphore_;
  std::string generation_;  // Random id of the list that this object last used.
};

}  // namespace lockstep::cache
