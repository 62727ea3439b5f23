// The read-through protocol: look up the entry; on a miss acquire a lease, load the row, and
// replace the lease with the row by compare-and-swap.
#pragma once

#include "sdk/cache/core/background_executor.h"
#include "sdk/cache/core/entry_client.h"
#include "sdk/cache/core/fair_semaphore.h"
#include "sdk/cache/core/read_decisions.h"
#include "sdk/cache/core/single_flight.h"
#include "sdk/cache/core/table_id_cache.h"
#include "sdk/cache/policy.h"
#include "sdk/cache/store.h"

namespace lockstep::cache::internal {

// Thread-safe.
class ReadThrough {
 public:
  using LoadFunction = std::function<Loaded(Instant deadline)>;

  // Called on a background thread, possibly after the read that triggered it has returned.
  using ReloadFunction =
      std::function<Loaded(std::string_view key, const Row& cached, Instant deadline)>;

  ReadThrough(EntryClient& entry_client, Mode mode, const Policy& policy, ReloadFunction reload,
              TableIdCache::FetchIdFunction fetch_table_id);

  // Throws what `load` throws.
  Row Get(std::string_view key_namespace, std::string_view key, const LoadFunction& load);

 private:
  struct ReadState;

  // Both return nullopt if the caller must repeat the lookup.
  std::optional<Row> LoadUnderLease(ReadState& read_state, const Entry* expected);
  std::optional<Row> WaitForLoad(ReadState& read_state, const Id& lease_id);

  std::optional<Entry> LookUpEntry(ReadState& read_state);
  ReaderContext MakeReaderContext(const std::optional<Entry>& entry, Instant deadline);
  Row LoadDirectly(const ReadState& read_state);
  void Refresh(const std::string& cache_key, std::string_view key);
  Loaded RunLoad(const LoadFunction& load, Instant deadline);
  bool FillEntry(const std::string& cache_key, const Entry& lease, const Loaded& loaded);

  EntryClient& entry_client_;
  const Mode mode_;
  const Policy policy_;
  const ReloadFunction reload_;
  TableIdCache table_id_cache_;
  FairSemaphore direct_load_semaphore_;
  SingleFlight single_flight_;
  BackgroundExecutor refresh_executor_;  // Last, since its threads use the other members.
};

}  // namespace lockstep::cache::internal
