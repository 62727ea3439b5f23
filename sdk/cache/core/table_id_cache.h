// Caches the table id that a Store last reported.
#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "sdk/cache/core/fair_semaphore.h"
#include "sdk/cache/failure.h"

namespace lockstep::cache::internal {

// Thread-safe.
class TableIdCache {
 public:
  using FetchIdFunction = std::function<TableId(Instant deadline)>;

  explicit TableIdCache(FetchIdFunction fetch_table_id)
      : fetch_table_id_(std::move(fetch_table_id)) {}

  // If no id is cached, one thread calls `fetch_table_id` while the others wait. Throws what it
  // throws.
  TableId Get(Instant deadline) {
    if (const std::optional<TableId> id = GetCachedId()) return *id;
    const FairSemaphore::Permit permit = lookup_semaphore_.Acquire(deadline);
    if (!permit)
      ThrowCacheFailure(Fault::kUnavailable, "the store did not return its table id in time");
    if (const std::optional<TableId> id = GetCachedId()) return *id;
    const TableId id = fetch_table_id_(deadline);
    Set(id);
    return id;
  }

  void Set(const TableId& id) {
    const std::lock_guard lock(mutex_);
    cached_id_ = id;
  }

 private:
  std::optional<TableId> GetCachedId() {
    const std::lock_guard lock(mutex_);
    return cached_id_;
  }

  const FetchIdFunction fetch_table_id_;
  FairSemaphore lookup_semaphore_{1};
  std::mutex mutex_;
  std::optional<TableId> cached_id_;
};

}  // namespace lockstep::cache::internal
