// A database's rows, read through a cache. Every write of those rows must go through a CachedStore,
// and for strong reads through one in strong mode.
#pragma once

#include <memory>
#include <string_view>

#include "sdk/cache/cache.h"
#include "sdk/cache/policy.h"
#include "sdk/cache/store.h"

namespace lockstep::cache {

namespace internal {
class ReadThrough;
}

// Thread-safe. `cache` must outlive it. The destructor waits for running background refreshes.
class CachedStore {
 public:
  CachedStore(Cache& cache, std::shared_ptr<Store> store, Mode mode = Mode::kStrong,
              const Policy& policy = {});
  ~CachedStore();

  // One reader in all processes loads a missing row, and the others wait for it. If the cache
  // fails, reads the database directly. Throws what the store throws.
  Row Get(std::string_view key);

  // A write that throws has changed nothing, unless its fault is kOutcomeUnknown. In strong mode,
  // writes fail while the cache is unavailable.
  void Put(std::string_view key, std::string_view value);
  void Erase(std::string_view key);

  // Applies `change` to the database's row exactly once, and returns the new row.
  Row Update(std::string_view key, const Change& change);

 private:
  void Write(std::string_view key, const Edit& edit);
  bool CommitThenDrop(PreparedWrite& write, const std::string& cache_key, Instant deadline);

  internal::EntryClient& entry_client_;
  const std::shared_ptr<Store> store_;
  const Mode mode_;
  const Duration write_timeout_;
  const std::string key_namespace_;
  const std::unique_ptr<internal::ReadThrough> read_through_;
};

}  // namespace lockstep::cache
