#include "sdk/cache/core/read_through.h"

#include "sdk/cache/core/backoff.h"
#include "sdk/cache/core/checks.h"

namespace lockstep::cache::internal {

struct ReadThrough::ReadState {
  const std::string cache_key;
  const LoadFunction& load;
  const Instant deadline;
  const Instant wait_deadline;
  size_t remaining_attempts;
  bool has_waited = false;
  std::optional<Failure> cache_failure;

  [[nodiscard]] bool CanRetry() const {
    return !cache_failure && remaining_attempts > 0 && Clock::now() < wait_deadline;
  }
};

ReadThrough::ReadThrough(EntryClient& entry_client, Mode mode, const Policy& policy,
                         ReloadFunction reload, TableIdCache::FetchIdFunction fetch_table_id)
    : entry_client_(entry_client),
      mode_(mode),
      policy_(ValidateSettings(policy)),
      reload_(std::move(reload)),
      table_id_cache_(std::move(fetch_table_id)),
      direct_load_semaphore_(policy.max_direct_loads) {}

Row ReadThrough::Get(std::string_view key_namespace, std::string_view key,
                     const LoadFunction& load) {
  const Instant start_time = Clock::now();
  ReadState read_state{.cache_key = entry_client_.MakeCacheKey(key_namespace, key),
                       .load = load,
                       .deadline = start_time + policy_.read_timeout,
                       .wait_deadline = start_time + std::min(policy_.wait, policy_.read_timeout),
                       .remaining_attempts = policy_.max_tries};
  for (bool is_first_attempt = true; is_first_attempt || read_state.CanRetry();
       is_first_attempt = false) {
    std::optional<Entry> entry = LookUpEntry(read_state);
    if (read_state.cache_failure) break;
    const ReaderContext reader = MakeReaderContext(entry, read_state.deadline);
    const ReadAction action = ChooseReadAction(entry, reader, GetWallTime());
    const bool is_hit = action == ReadAction::kServe || action == ReadAction::kServeAndRefresh;
    if (is_first_attempt) entry_client_.counters().Add(is_hit ? Counter::kHits : Counter::kMisses);
    if (is_first_attempt && entry && IsFromOtherTable(*entry, reader))
      entry_client_.counters().Add(Counter::kForeignRows);
    if (action == ReadAction::kServeAndRefresh) {
      refresh_executor_.TrySubmit(read_state.cache_key, [this, cache_key = read_state.cache_key,
                                                         key_copy = std::string(key)] {
        entry_client_.RunBestEffort([&] { Refresh(cache_key, key_copy); });
      });
    }
    if (is_hit) return std::move(entry->row);

    std::optional<Row> row = action == ReadAction::kWait
                                 ? WaitForLoad(read_state, entry->id)
                                 : LoadUnderLease(read_state, entry ? &*entry : nullptr);
    if (row) return std::move(*row);
  }
  return LoadDirectly(read_state);
}

std::optional<Entry> ReadThrough::LookUpEntry(ReadState& read_state) {
  --read_state.remaining_attempts;
  try {
    return entry_client_.Get(read_state.cache_key, read_state.deadline);
  } catch (const Failure& failure) {
    read_state.cache_failure = failure;
    return std::nullopt;
  }
}

// The table id is fetched only for a filled entry, so a cold key costs the store just one load.
ReaderContext ReadThrough::MakeReaderContext(const std::optional<Entry>& entry, Instant deadline) {
  return {mode_, entry && entry->filled ? table_id_cache_.Get(deadline) : TableId()};
}

std::optional<Row> ReadThrough::LoadUnderLease(ReadState& read_state, const Entry* expected) {
  const Entry lease = MakeLease();
  SingleFlight::Participant participant(single_flight_, lease.id);
  try {
    if (!entry_client_.CompareAndSwap(read_state.cache_key, expected, lease,
                                      {.ttl = policy_.lease, .fenced = true},
                                      read_state.deadline)) {
      return std::nullopt;
    }
  } catch (const Failure& failure) {
    read_state.cache_failure = failure;
    return std::nullopt;
  }

  const auto release_lease = [&] {
    entry_client_.RunBestEffort(
        [&] { entry_client_.CompareAndDelete(read_state.cache_key, lease); });
  };
  entry_client_.counters().Add(Counter::kLoads);
  Loaded loaded;
  try {
    loaded = RunLoad(read_state.load, read_state.deadline);
  } catch (...) {
    release_lease();
    throw;
  }
  // Fill before publishing: other processes wait for the fill, and woken threads would delay it.
  if (!FillEntry(read_state.cache_key, lease, loaded)) release_lease();
  if (loaded.cacheable) participant.PublishRow(loaded.row);
  return std::make_optional(std::move(loaded.row));
}

std::optional<Row> ReadThrough::WaitForLoad(ReadState& read_state, const Id& lease_id) {
  if (!std::exchange(read_state.has_waited, true)) entry_client_.counters().Add(Counter::kWaits);
  SingleFlight::Participant participant(single_flight_, lease_id);
  if (!participant.is_leader()) return participant.AwaitRow(read_state.wait_deadline);

  Backoff backoff(read_state.wait_deadline);
  while (read_state.CanRetry() && backoff.Sleep()) {
    std::optional<Entry> entry = LookUpEntry(read_state);
    if (entry && IsUsable(*entry, MakeReaderContext(entry, read_state.deadline))) {
      if (entry->id == lease_id) participant.PublishRow(entry->row);
      return std::make_optional(std::move(entry->row));
    }
    if (!entry || entry->id != lease_id || !entry->leased) break;
  }
  return std::nullopt;
}

Row ReadThrough::LoadDirectly(const ReadState& read_state) {
  const bool are_direct_loads_enabled = policy_.max_direct_loads > 0;
  if (read_state.cache_failure) {
    if (!are_direct_loads_enabled) throw Failure(*read_state.cache_failure);
    entry_client_.ReportError(*read_state.cache_failure);
  }
  const FairSemaphore::Permit permit =
      are_direct_loads_enabled ? direct_load_semaphore_.Acquire(read_state.deadline) : nullptr;
  if (!permit) {
    ThrowCacheFailure(
        Fault::kBusy, "cannot read {}: {}, and {}", Quote(read_state.cache_key),
        read_state.cache_failure ? read_state.cache_failure->what()
                                 : "another reader is still loading it",
        are_direct_loads_enabled ? "max_direct_loads was reached" : "max_direct_loads is 0");
  }
  entry_client_.counters().Add(Counter::kDirectLoads);
  return RunLoad(read_state.load, read_state.deadline).row;
}

// If the reload fails, the old row is served until the lease ends, and then loaded as on any miss.
void ReadThrough::Refresh(const std::string& cache_key, std::string_view key) {
  const std::optional<Entry> current = entry_client_.Get(cache_key);
  const ReaderContext reader = MakeReaderContext(current, Clock::now() + policy_.read_timeout);
  if (ChooseReadAction(current, reader, GetWallTime()) != ReadAction::kServeAndRefresh) return;
  Entry lease = *current;
  lease.id = GenerateId();
  lease.leased = true;
  if (!entry_client_.CompareAndSwap(cache_key, &*current, lease,
                                    {.ttl = policy_.lease, .fenced = true}))
    return;

  entry_client_.counters().Add(Counter::kLoads);
  entry_client_.counters().Add(Counter::kRefreshes);
  const LoadFunction load = [&](Instant deadline) { return reload_(key, lease.row, deadline); };
  FillEntry(cache_key, lease, RunLoad(load, Clock::now() + policy_.read_timeout));
}

Loaded ReadThrough::RunLoad(const LoadFunction& load, Instant deadline) {
  try {
    Loaded loaded = load(deadline);
    table_id_cache_.Set(loaded.table);
    return loaded;
  } catch (...) {
    entry_client_.counters().Add(Counter::kLoadErrors);
    throw;
  }
}

// Returns false if the lease may still be in the cache.
bool ReadThrough::FillEntry(const std::string& cache_key, const Entry& lease,
                            const Loaded& loaded) {
  if (!loaded.cacheable || (loaded.row && loaded.row->size() > kMaxValueBytes)) {
    entry_client_.counters().Add(Counter::kUncacheable);
    return false;
  }
  const EntryLifetime lifetime =
      ComputeLifetime(loaded.row, policy_, GetWallTime(), GenerateRandomFraction());
  const Entry filled_entry{.id = lease.id,
                           .filled = true,
                           .strong = mode_ == Mode::kStrong,
                           .refresh_at = lifetime.refresh_at,
                           .row = loaded.row,
                           .table_id = loaded.table};
  return entry_client_.RunBestEffort([&] {
    if (!entry_client_.CompareAndSwap(cache_key, &lease, filled_entry,
                                      {.ttl = lifetime.ttl, .fenced = true})) {
      entry_client_.counters().Add(Counter::kLateLoads);
    }
  });
}

}  // namespace lockstep::cache::internal
