#include "sdk/cache/mutex.h"

#include "sdk/cache/core/backoff.h"
#include "sdk/cache/core/checks.h"
#include "sdk/cache/core/entry_client.h"

namespace lockstep::cache {

Held::Held(internal::EntryClient& entry_client, std::string cache_key, Duration ttl)
    : entry_client_(entry_client),
      cache_key_(std::move(cache_key)),
      ttl_(ttl),
      token_(internal::MakeLease()) {}

Held::Held(Held&& other) noexcept
    : entry_client_(other.entry_client_),
      cache_key_(std::move(other.cache_key_)),
      ttl_(other.ttl_),
      token_(std::move(other.token_)),
      valid_until_(other.valid_until_),
      may_hold_lock_(std::exchange(other.may_hold_lock_, false)) {}

Held::~Held() {
  entry_client_.RunBestEffort([this] { Unlock(); });
}

// If this throws, the token may be in the cache, so the destructor still tries to remove it.
bool Held::TryWriteToken(const internal::Entry* expected) {
  const Instant sent_at = Clock::now();
  may_hold_lock_ = entry_client_.CompareAndSwap(cache_key_, expected, token_, {.ttl = ttl_});
  valid_until_ = may_hold_lock_ ? sent_at + ttl_ : Instant();
  return may_hold_lock_;
}

bool Held::Renew() {
  if (!may_hold_lock_) return false;
  if (!TryWriteToken(&token_)) entry_client_.counters().Add(Counter::kLostLocks);
  return may_hold_lock_;
}

bool Held::Unlock() {
  if (!may_hold_lock_) return false;
  const bool was_granted = std::exchange(valid_until_, {}) != Instant();
  const bool released = entry_client_.CompareAndDelete(cache_key_, token_);
  may_hold_lock_ = false;
  if (was_granted && !released) entry_client_.counters().Add(Counter::kLostLocks);
  return released;
}

Mutex::Mutex(Cache& cache, std::string_view key, Duration ttl)
    : entry_client_(cache.entry_client()),
      cache_key_(entry_client_.MakeCacheKey("lock", key)),
      ttl_(ttl) {
  internal::CheckDuration("ttl", ttl);
}

std::optional<Held> Mutex::TryLock() const {
  Held held(entry_client_, cache_key_, ttl_);
  if (!held.TryWriteToken(nullptr)) return std::nullopt;
  return held;
}

Held Mutex::Lock(Duration wait) const {
  internal::CheckDuration("wait", wait);
  internal::Backoff backoff(Clock::now() + wait);
  do {
    if (std::optional<Held> held = TryLock()) return std::move(*held);
  } while (backoff.Sleep());
  ThrowCacheFailure(Fault::kBusy, "{} was still held after {}", Quote(cache_key_),
                    FormatDuration(wait));
}

}  // namespace lockstep::cache
