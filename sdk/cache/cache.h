// A client of one cache server or cluster, for values that are stored only there. CachedStore,
// VersionedCache, Mutex and JobQueue are built on a Cache, which must outlive them. Each uses a
// separate key namespace.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "sdk/cache/backend.h"
#include "sdk/cache/counters.h"
#include "sdk/cache/failure.h"

namespace lockstep::cache {

namespace internal {
class EntryClient;
}

struct CacheOptions {
  std::string prefix = "lockstep";  // Of every key. Up to 64 letters, digits and underscores.
  Duration request_timeout = std::chrono::seconds(1);
  Duration update_timeout = std::chrono::seconds(10);  // For an Update, Push or Pop.

  // Receives failures that are not thrown to a caller, such as a cache error after which a read
  // fell back to the store. Called on any thread; must not throw.
  std::function<void(const std::string& message)> on_error;
};

// Thread-safe. Construct it after any fork(). The server may evict a value at any time, and a Redis
// restart or failover may restore an earlier value.
class Cache {
 public:
  explicit Cache(std::shared_ptr<Backend> backend, CacheOptions options = {});
  ~Cache();

  Row Get(std::string_view key);

  // A `ttl` of zero means no expiry.
  void Put(std::string_view key, std::string_view value, Duration ttl = {});
  void Erase(std::string_view key);

  // Applies `change` exactly once, however many processes compete, and returns the new row.
  Row Update(std::string_view key, const Change& change, Duration ttl = {});

  [[nodiscard]] const Counters& counters() const;

  // Internal: used by the classes that are built on a Cache.
  internal::EntryClient& entry_client() { return *entry_client_; }

 private:
  std::unique_ptr<internal::EntryClient> entry_client_;
};

}  // namespace lockstep::cache
