// Caches values computed from datasets. Each key includes the dataset versions, so a rollout or
// rollback needs no invalidation and never serves another version's entry.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "sdk/cache/cache.h"
#include "sdk/cache/policy.h"
#include "sdk/routing/gate.h"

namespace lockstep::cache {

namespace internal {
class ReadThrough;
}

// Thread-safe. The Cache must outlive it.
class VersionedCache {
 public:
  // Must depend only on the key and the dataset versions. It runs synchronously on the caller's
  // thread: a background refresh extends an entry's TTL without recomputing it.
  using Compute = std::function<Row()>;

  // `name` is the key namespace; change it when the computation changes. `datasets` lists every
  // dataset that the computation reads.
  VersionedCache(Cache& cache, std::string_view name, std::vector<std::string> datasets,
                 const Policy& policy = {});
  ~VersionedCache();

  // As CachedStore::Get. Throws an Error if `ticket` has no version of one of the datasets.
  Row Get(const Ticket& ticket, std::string_view key, const Compute& compute);

  // As Get, for a node that has no ticket because its gate is closed, as in a reload hook.
  // `versions` maps dataset to version.
  Row Warm(const std::map<std::string, std::string>& versions, std::string_view key,
           const Compute& compute);

 private:
  template <typename GetVersion>
  Row Read(GetVersion get_version, std::string_view key, const Compute& compute);

  const std::string key_namespace_;
  std::vector<std::string> datasets_;  // Sorted.
  const std::unique_ptr<internal::ReadThrough> read_through_;
};

}  // namespace lockstep::cache
