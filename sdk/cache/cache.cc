#include "sdk/cache/cache.h"

#include "sdk/cache/core/checks.h"
#include "sdk/cache/core/entry_client.h"

namespace lockstep::cache {
namespace {

constexpr std::string_view kKeyNamespace = "value";

internal::WriteOptions MakeWriteOptions(Duration ttl) {
  if (ttl != Duration::zero()) internal::CheckDuration("ttl", ttl);
  return {.ttl = ttl};
}

}  // namespace

Cache::Cache(std::shared_ptr<Backend> backend, CacheOptions options)
    : entry_client_(
          std::make_unique<internal::EntryClient>(std::move(backend), std::move(options))) {}

Cache::~Cache() = default;

Row Cache::Get(std::string_view key) {
  std::optional<internal::Entry> entry =
      entry_client_->Get(entry_client_->MakeCacheKey(kKeyNamespace, key));
  return entry ? std::move(entry->row) : std::nullopt;
}

void Cache::Put(std::string_view key, std::string_view value, Duration ttl) {
  internal::CheckValue(value);
  const std::string cache_key = entry_client_->MakeCacheKey(kKeyNamespace, key);
  const internal::Entry entry = internal::MakeFilledEntry(std::string(value));
  RunWriteAndClassifyFailure([&] { entry_client_->Set(cache_key, entry, MakeWriteOptions(ttl)); });
}

void Cache::Erase(std::string_view key) {
  RunWriteAndClassifyFailure(
      [&] { entry_client_->Drop(entry_client_->MakeCacheKey(kKeyNamespace, key)); });
}

Row Cache::Update(std::string_view key, const Change& change, Duration ttl) {
  return entry_client_->Update(entry_client_->MakeCacheKey(kKeyNamespace, key), change,
                               MakeWriteOptions(ttl), entry_client_->MakeRetryDeadlines());
}

const Counters& Cache::counters() const { return entry_client_->counters(); }

}  // namespace lockstep::cache
