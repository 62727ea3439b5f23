#include "sdk/cache/versioned_cache.h"

#include <algorithm>

#include "sdk/cache/core/checks.h"
#include "sdk/cache/core/read_through.h"

namespace lockstep::cache {

VersionedCache::VersionedCache(Cache& cache, std::string_view name,
                               std::vector<std::string> datasets, const Policy& policy)
    : key_namespace_("derived" + internal::AddLengthPrefix(name)),
      datasets_(std::move(datasets)),
      read_through_(std::make_unique<internal::ReadThrough>(
          cache.entry_client(), Mode::kStrong, policy,
          [](std::string_view, const Row& cached, Instant) { return Loaded{cached}; },
          [](Instant) { return TableId(); })) {
  internal::CheckSize("name", name, kMaxKeyBytes);
  if (datasets_.empty()) ThrowInvalidInput("a VersionedCache needs at least one dataset");
  std::ranges::sort(datasets_);
}

VersionedCache::~VersionedCache() = default;

template <typename GetVersion>
Row VersionedCache::Read(GetVersion get_version, std::string_view key, const Compute& compute) {
  std::string version_list;
  for (const std::string& dataset : datasets_) {
    const std::string_view version = get_version(dataset);
    if (version.empty())
      ThrowInvalidInput("no version of {} is in the ticket or version map", Quote(dataset));
    version_list.append(version_list.empty() ? "" : ",")
        .append(dataset)
        .append("=")
        .append(version);
  }
  return read_through_->Get(key_namespace_ + internal::AddLengthPrefix(version_list), key,
                            [&](Instant) { return Loaded{compute()}; });
}

Row VersionedCache::Get(const Ticket& ticket, std::string_view key, const Compute& compute) {
  return Read([&](const std::string& dataset) { return ticket.version(dataset); }, key, compute);
}

Row VersionedCache::Warm(const std::map<std::string, std::string>& versions, std::string_view key,
                         const Compute& compute) {
  const auto get_version = [&](const std::string& dataset) {
    const auto found = versions.find(dataset);
    return found == versions.end() ? std::string_view() : std::string_view(found->second);
  };
  return Read(get_version, key, compute);
}

}  // namespace lockstep::cache
