// An expiring lock stored in the cache. It avoids duplicate work, but cannot fence a database: it
// ends early if the server evicts it, restarts or fails over, and a holder that pauses does not
// notice its expiry.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "sdk/cache/cache.h"
#include "sdk/cache/core/entry.h"

namespace lockstep::cache {

// One acquisition, with a random owner token. For one thread at a time.
class Held {
 public:
  Held(Held&& other) noexcept;
  Held& operator=(Held&&) = delete;

  // Unlocks. If the cache fails, the lock is left to expire.
  ~Held();

  // Both return false, and change nothing, if this owner no longer holds the lock.
  [[nodiscard]] bool Renew();
  bool Unlock();

  // The lock does not expire before this.
  [[nodiscard]] Instant valid_until() const { return valid_until_; }

 private:
  friend class Mutex;
  Held(internal::EntryClient& entry_client, std::string cache_key, Duration ttl);
  bool TryWriteToken(const internal::Entry* expected);

  internal::EntryClient& entry_client_;
  std::string cache_key_;
  Duration ttl_;
  internal::Entry token_;
  Instant valid_until_;
  bool may_hold_lock_ = true;
};

// Thread-safe. Not reentrant, and waiters are served in no order.
class Mutex {
 public:
  Mutex(Cache& cache, std::string_view key, Duration ttl = std::chrono::seconds(10));

  // Returns nullopt if the lock is held.
  [[nodiscard]] std::optional<Held> TryLock() const;

  // Retries with jittered backoff. Throws a Failure of kind kBusy after `wait`.
  [[nodiscard]] Held Lock(Duration wait) const;

 private:
  internal::EntryClient& entry_client_;
  std::string cache_key_;
  Duration ttl_;
};

}  // namespace lockstep::cache
