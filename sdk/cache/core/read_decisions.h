// The decisions of a cached read, as pure functions: no I/O, clock reads or randomness.
#pragma once

#include "sdk/cache/core/entry.h"
#include "sdk/cache/policy.h"
#include "sdk/cache/store.h"

namespace lockstep::cache::internal {

enum class ReadAction { kServe, kServeAndRefresh, kAcquireLease, kWait };

struct ReaderContext {
  Mode mode;
  TableId table_id{};
};

// Tables of the same name share cache keys, so that a write drops the entry even if its writer and
// its readers have different table ids.
inline bool IsFromOtherTable(const Entry& entry, const ReaderContext& reader) {
  return entry.filled && entry.table_id != reader.table_id;
}

// A strong reader does not use a row from an eventual load, which may have been cached between a
// writer's drop and its commit.
inline bool IsUsable(const Entry& entry, const ReaderContext& reader) {
  return entry.filled && !IsFromOtherTable(entry, reader) &&
         (entry.strong || reader.mode == Mode::kEventual);
}

inline ReadAction ChooseReadAction(const std::optional<Entry>& entry, const ReaderContext& reader,
                                   WallTime now) {
  if (!entry) return ReadAction::kAcquireLease;
  if (!IsUsable(*entry, reader))
    return entry->leased ? ReadAction::kWait : ReadAction::kAcquireLease;
  const bool is_refresh_due = entry->refresh_at != WallTime() && entry->refresh_at <= now;
  return is_refresh_due && !entry->leased ? ReadAction::kServeAndRefresh : ReadAction::kServe;
}

struct EntryLifetime {
  Duration ttl;
  WallTime refresh_at;
};

inline EntryLifetime ComputeLifetime(const Row& row, const Policy& policy, WallTime now,
                                     double random_fraction) {
  const auto scale = [](Duration duration, double fraction) {
    return std::chrono::ceil<Duration>(duration * fraction);
  };
  const Duration ttl = scale(row ? policy.ttl : policy.absent_ttl, 1 - random_fraction / 10);
  return {ttl, policy.refresh_after < 1 ? now + scale(ttl, policy.refresh_after) : WallTime()};
}

}  // namespace lockstep::cache::internal
