// Wraps a Backend with entry encoding, key prefixes, timeouts and counters. Owned by a Cache.
#pragma once

#include "sdk/cache/cache.h"
#include "sdk/cache/core/entry.h"

namespace lockstep::cache::internal {

// The fields have the same meaning as in Item.
struct WriteOptions {
  Duration ttl{0};
  bool fenced = false;
};

// The deadlines of a call that retries. No attempt starts after `retry_until`. `completion` is
// later, to let the last attempt finish, since an interrupted write has an unknown outcome.
struct RetryDeadlines {
  Instant retry_until;
  Instant completion;
};

// Returns ":SIZE:BYTES", so that arbitrary bytes can be part of a key namespace without ambiguity.
std::string AddLengthPrefix(std::string_view bytes);

// Thread-safe. A request throws a Failure after `request_timeout` or at `max_deadline`, whichever
// comes first.
class EntryClient {
 public:
  static constexpr Instant kNoDeadline = Instant::max();

  EntryClient(std::shared_ptr<Backend> backend, CacheOptions options);

  // Returns "PREFIX:KEY_NAMESPACE:KEY". Throws an Error if `key` is too long.
  [[nodiscard]] std::string MakeCacheKey(std::string_view key_namespace,
                                         std::string_view key) const;

  std::optional<Entry> Get(const std::string& cache_key, Instant max_deadline = kNoDeadline);
  void Set(const std::string& cache_key, const Entry& entry, WriteOptions write_options,
           Instant max_deadline = kNoDeadline);
  void Drop(const std::string& cache_key, Instant max_deadline = kNoDeadline);

  // Both return false unless the entry under `cache_key` is still `expected`. A null `expected`
  // means no entry.
  bool CompareAndSwap(const std::string& cache_key, const Entry* expected, const Entry& entry,
                      WriteOptions write_options, Instant max_deadline = kNoDeadline);
  bool CompareAndDelete(const std::string& cache_key, const Entry& expected,
                        Instant max_deadline = kNoDeadline);

  [[nodiscard]] RetryDeadlines MakeRetryDeadlines() const;

  // As Cache::Update.
  Row Update(const std::string& cache_key, const Change& change, WriteOptions write_options,
             const RetryDeadlines& deadlines);

  // Runs `work`. If it throws, passes the error to ReportError and returns false.
  template <typename Work>
  bool RunBestEffort(Work work) const {
    try {
      work();
      return true;
    } catch (const std::exception& error) {
      ReportError(error);
      return false;
    }
  }

  void ReportError(const std::exception& error) const;
  Counters& counters() { return counters_; }

 private:
  template <typename Request>
  auto SendRequest(Instant max_deadline, Request request);

  const std::shared_ptr<Backend> backend_;
  const CacheOptions options_;
  Counters counters_;
};

}  // namespace lockstep::cache::internal
