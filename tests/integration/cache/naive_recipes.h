// Common caching and locking recipes with their known races. The tests use them as negative
// controls, and the benchmark as baselines.
#pragma once

#include <thread>

#include "common/base/identity.h"
#include "sdk/cache/mutex.h"
#include "sdk/cache/store.h"

namespace lockstep::cache::test {

// Readers and writers take an expiring lock on the key, then write the cache unconditionally.
class NaiveCachedStore {
 public:
  NaiveCachedStore(Cache& cache, Store& store, Duration lock_ttl, Duration poll_interval)
      : cache_(cache), store_(store), lock_ttl_(lock_ttl), poll_interval_(poll_interval) {}

  Row Get(std::string_view key) {
    for (;; std::this_thread::sleep_for(poll_interval_)) {
      if (Row row = cache_.Get(key)) return row;
      const std::optional<Held> held_lock = Mutex(cache_, key, lock_ttl_).TryLock();
      if (!held_lock) continue;
      if (Row row = cache_.Get(key)) return row;
      Row row = store_.Load(key, Mode::kEventual, MakeDeadline()).row;
      if (row) cache_.Put(key, *row);
      return row;
    }
  }

  Row Update(std::string_view key, const Change& change) {
    const Held held_lock = Mutex(cache_, key, lock_ttl_).Lock(std::chrono::minutes(1));
    Row row;
    const Edit edit{[&](const Row& current) { return row = change(current); }};
    const std::unique_ptr<PreparedWrite> write = store_.Prepare(key, edit, MakeDeadline());
    if (!write || !write->Commit(MakeDeadline()))
      ThrowCacheFailure(Fault::kBusy, "another writer came first");
    cache_.Erase(key);
    return row;
  }

 private:
  static Instant MakeDeadline() { return Clock::now() + std::chrono::minutes(1); }

  Cache& cache_;
  Store& store_;
  const Duration lock_ttl_;
  const Duration poll_interval_;
};

// Racy: two callers can both find `key` unset, and each verify before the other sets it.
template <typename CriticalSection>
void RunWithGetSetVerifyMutex(Cache& cache, const std::string& key,
                              CriticalSection critical_section) {
  thread_local const std::string owner_id = GenerateRandomId();
  for (;;) {
    if (cache.Get(key)) continue;
    cache.Put(key, owner_id);
    if (cache.Get(key) == owner_id) break;
  }
  critical_section();
  cache.Erase(key);
}

}  // namespace lockstep::cache::test
