#include "sdk/cache/job_queue.h"

#include <fmt/format.h>

#include <deque>
#include <sstream>

#include "common/base/identity.h"
#include "sdk/cache/core/checks.h"
#include "sdk/cache/core/entry_client.h"
#include "sdk/cache/core/fair_semaphore.h"

namespace lockstep::cache {
namespace {

constexpr int kFormat = 1;
constexpr std::string_view kJobKeyNamespace = "job";

// Values of JobList::pending_event, which the next Pop reports. They are stored in the cache.
constexpr char kNoEvent = '-';
constexpr char kNewQueueEvent = 'N';
constexpr char kLostQueueEvent = 'L';

}  // namespace

// A job is stored before its id is added to the list, and dropped after its id is removed, so a
// listed job that is missing has been lost.
struct JobQueue::JobList {
  std::string generation;
  char pending_event = kNoEvent;
  uint64_t first_number = 1;
  std::deque<std::string> job_ids;

  [[nodiscard]] std::string Encode() const {
    return fmt::format("{} {} {} {} {}", kFormat, generation, pending_event, first_number,
                       fmt::join(job_ids, " "));
  }

  static JobList Decode(const std::string& text) {
    std::istringstream stream(text);
    JobList list;
    int format = 0;
    stream >> format >> list.generation >> list.pending_event >> list.first_number;
    if (!stream || format != kFormat) {
      ThrowCacheFailure(Fault::kDamaged, "the list of jobs is not in format {}", kFormat);
    }
    for (std::string id; stream >> id;) list.job_ids.push_back(id);
    return list;
  }
};

JobQueue::JobQueue(Cache& cache, std::string_view key, Duration job_ttl)
    : entry_client_(cache.entry_client()),
      list_key_(entry_client_.MakeCacheKey("queue", key)),
      marker_key_(entry_client_.MakeCacheKey("queue_witness", key)),
      job_ttl_(job_ttl),
      update_semaphore_(std::make_unique<internal::FairSemaphore>(1)) {
  internal::CheckDuration("job_ttl", job_ttl);
}

JobQueue::~JobQueue() = default;

void JobQueue::UpdateList(const internal::RetryDeadlines& deadlines,
                          const std::function<void(JobList&)>& mutate) {
  {
    const internal::FairSemaphore::Permit permit =
        update_semaphore_->Acquire(deadlines.retry_until);
    if (!permit)
      ThrowCacheFailure(Fault::kBusy, "timed out waiting for other threads to update {}",
                        Quote(list_key_));
    JobList list;
    const Change change = [&](const Row& stored) {
      if (stored) {
        list = JobList::Decode(*stored);
      } else {
        list = {GenerateRandomId(), entry_client_.Get(marker_key_, deadlines.completion)
                                        ? kLostQueueEvent
                                        : kNewQueueEvent};
      }
      if (!generation_.empty() && generation_ != list.generation)
        list.pending_event = kLostQueueEvent;
      mutate(list);
      return list.Encode();
    };
    // Fenced, since a list from a snapshot would repeat some jobs and silently omit others.
    entry_client_.Update(list_key_, change, {.fenced = true}, deadlines);
    generation_ = list.generation;
  }
  // Written after the list, so that LRU eviction tends to remove the list before the marker.
  entry_client_.RunBestEffort([&] {
    entry_client_.Set(marker_key_, internal::MakeFilledEntry(""), {}, deadlines.completion);
  });
}

uint64_t JobQueue::Push(std::string_view job) {
  internal::CheckValue(job);
  const internal::RetryDeadlines deadlines = entry_client_.MakeRetryDeadlines();
  const std::string job_id = GenerateRandomId();
  const std::string job_key = entry_client_.MakeCacheKey(kJobKeyNamespace, job_id);
  entry_client_.Set(job_key, internal::MakeFilledEntry(std::string(job)), {.ttl = job_ttl_},
                    deadlines.completion);
  uint64_t job_number = 0;
  try {
    UpdateList(deadlines, [&](JobList& list) {
      if (list.job_ids.size() >= kMaxJobs) {
        ThrowCacheFailure(Fault::kBusy, "{} is full, with {} jobs", Quote(list_key_), kMaxJobs);
      }
      job_number = list.first_number + list.job_ids.size();
      list.job_ids.push_back(job_id);
    });
  } catch (const Failure& failure) {
    if (failure.fault() == Fault::kBusy) {
      entry_client_.RunBestEffort([&] { entry_client_.Drop(job_key, deadlines.completion); });
    }
    throw;
  }
  return job_number;
}

Popped JobQueue::Pop() {
  using Kind = Popped::Kind;
  Popped popped;
  std::string job_key;
  const internal::RetryDeadlines deadlines = entry_client_.MakeRetryDeadlines();
  UpdateList(deadlines, [&](JobList& list) {
    if (const char pending_event = std::exchange(list.pending_event, kNoEvent);
        pending_event != kNoEvent) {
      popped = {pending_event == kNewQueueEvent ? Kind::kNewQueue : Kind::kLostQueue};
    } else if (list.job_ids.empty()) {
      popped = {Kind::kEmpty};
    } else {
      job_key = entry_client_.MakeCacheKey(kJobKeyNamespace, list.job_ids.front());
      const std::optional<internal::Entry> job = entry_client_.Get(job_key, deadlines.completion);
      popped = {job ? Kind::kJob : Kind::kLostJob, list.first_number++,
                job ? job->row.value_or("") : ""};
      list.job_ids.pop_front();
    }
  });
  if (popped.kind == Kind::kJob) {
    entry_client_.RunBestEffort([&] { entry_client_.Drop(job_key, deadlines.completion); });
  } else if (popped.kind == Kind::kLostJob || popped.kind == Kind::kLostQueue) {
    entry_client_.counters().Add(Counter::kLostJobs);
  }
  return popped;
}

}  // namespace lockstep::cache
