// Event counters of one Cache and the objects built on it, in this process.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <string_view>

namespace lockstep::cache {

enum class Counter {
  kHits,
  kMisses,       // Reads whose first lookup found no usable row.
  kForeignRows,  // Misses that found a row from another table of the same name.
  kWaits,        // Reads that waited for another reader's load.
  kLoads,        // Loads under a lease, refreshes included.
  kRefreshes,
  kDirectLoads,  // Loads without a lease.
  kLoadErrors,
  kLateLoads,    // Not cached, because the lease had expired or a write had dropped it.
  kUncacheable,  // Not cached, because the row was too large or a write was under way.
  kWrites,
  kConflicts,  // Writes and updates that were retried after a conflict.
  kLostDrops,  // Eventual writes that could not remove the cached row.
  kCacheErrors,
  kLostLocks,  // Locks that were gone when their owner renewed or released them.
  kLostJobs,
};

// Thread-safe.
class Counters {
 public:
  void Add(Counter counter) {
    counts_[static_cast<size_t>(counter)].fetch_add(1, std::memory_order_relaxed);
  }

  uint64_t operator[](Counter counter) const { return counts_[static_cast<size_t>(counter)]; }

  [[nodiscard]] std::map<std::string_view, uint64_t> ByName() const {
    std::map<std::string_view, uint64_t> counts;
    for (size_t i = 0; i < kNames.size(); ++i) counts[kNames[i]] = counts_[i];
    return counts;
  }

 private:
  static constexpr std::array kNames = {"hits",       "misses",       "foreign_rows", "waits",
                                        "loads",      "refreshes",    "direct_loads", "load_errors",
                                        "late_loads", "uncacheable",  "writes",       "conflicts",
                                        "lost_drops", "cache_errors", "lost_locks",   "lost_jobs"};
  static_assert(kNames.size() == static_cast<size_t>(Counter::kLostJobs) + 1);

  std::array<std::atomic<uint64_t>, kNames.size()> counts_{};
};

}  // namespace lockstep::cache
