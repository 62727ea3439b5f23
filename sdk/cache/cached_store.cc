#include "sdk/cache/cached_store.h"

#include "sdk/cache/core/backoff.h"
#include "sdk/cache/core/checks.h"
#include "sdk/cache/core/read_through.h"

namespace lockstep::cache {
namespace {

constexpr int kMaxDropAttempts = 3;

std::string MakeKeyNamespace(const Store* store) {
  if (!store) ThrowInvalidInput("a CachedStore needs a store");
  return "row" + internal::AddLengthPrefix(store->name());
}

bool Commit(PreparedWrite& write, Instant deadline) {
  return RunWriteAndClassifyFailure([&] { return write.Commit(deadline); });
}

}  // namespace

CachedStore::CachedStore(Cache& cache, std::shared_ptr<Store> store, Mode mode,
                         const Policy& policy)
    : entry_client_(cache.entry_client()),
      store_(std::move(store)),
      mode_(mode),
      write_timeout_(policy.write_timeout),
      key_namespace_(MakeKeyNamespace(store_.get())),
      read_through_(std::make_unique<internal::ReadThrough>(
          entry_client_, mode, policy,
          [this](std::string_view key, const Row&, Instant deadline) {
            return store_->Load(key, mode_, deadline);
          },
          [this](Instant deadline) { return store_->Identify(deadline); })) {}

CachedStore::~CachedStore() = default;

Row CachedStore::Get(std::string_view key) {
  return read_through_->Get(key_namespace_, key,
                            [&](Instant deadline) { return store_->Load(key, mode_, deadline); });
}

void CachedStore::Put(std::string_view key, std::string_view value) {
  internal::CheckValue(value);
  Write(key, {.change = [&](const Row&) { return Row(value); }, .reads_row = false});
}

void CachedStore::Erase(std::string_view key) {
  Write(key, {.change = [](const Row&) { return Row(); }, .reads_row = false});
}

Row CachedStore::Update(std::string_view key, const Change& change) {
  Row new_row;
  Write(key, {.change = [&](const Row& current) {
          new_row = change(current);
          if (new_row) internal::CheckValue(*new_row);
          return new_row;
        }});
  return new_row;
}

void CachedStore::Write(std::string_view key, const Edit& edit) {
  const std::string cache_key = entry_client_.MakeCacheKey(key_namespace_, key);
  const Instant deadline = Clock::now() + write_timeout_;
  internal::Backoff backoff(deadline);
  do {
    if (const std::unique_ptr<PreparedWrite> write = store_->Prepare(key, edit, deadline)) {
      // The drop invalidates every earlier lease. A load under a later one sees this write.
      if (mode_ == Mode::kStrong) entry_client_.Drop(cache_key, deadline);
      if (mode_ == Mode::kStrong ? Commit(*write, deadline)
                                 : CommitThenDrop(*write, cache_key, deadline)) {
        entry_client_.counters().Add(Counter::kWrites);
        return;
      }
    }
    entry_client_.counters().Add(Counter::kConflicts);
  } while (backoff.Sleep() && Clock::now() < deadline);
  ThrowCacheFailure(Fault::kBusy, "writing {} conflicted with other writers for {}", Quote(key),
                    FormatDuration(write_timeout_));
}

bool CachedStore::CommitThenDrop(PreparedWrite& write, const std::string& cache_key,
                                 Instant deadline) {
  const auto drop_with_retries = [&] {
    internal::Backoff backoff(deadline);
    for (int attempt_count = 1;
         !entry_client_.RunBestEffort([&] { entry_client_.Drop(cache_key); }); ++attempt_count) {
      if (attempt_count == kMaxDropAttempts || !backoff.Sleep()) {
        entry_client_.counters().Add(Counter::kLostDrops);
        return;
      }
    }
  };
  try {
    if (!Commit(write, deadline)) return false;
  } catch (...) {
    drop_with_retries();
    throw;
  }
  drop_with_retries();
  return true;
}

}  // namespace lockstep::cache
