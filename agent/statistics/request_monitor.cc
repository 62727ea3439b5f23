#include "agent/statistics/request_monitor.h"

#include <algorithm>
#include <ranges>

#include "common/model/node_statistics.h"

namespace lockstep {
namespace {

// Each version is a set of metric series.
constexpr size_t kMaxCountedVersions = 3;

}  // namespace

void RequestMonitor::Collect() {
  const Instant now = loop_.Now();
  std::erase_if(recent_counts_,
                [&](const auto& entry) { return entry.first + kRecentRequestWindow <= now; });
  const Versions& own_versions = data_plane_.routing_config().gate.versions;
  for (const auto& [header, counts] : data_plane_.TakeRequestCounts()) {
    if (counts.request_count() == 0) continue;
    recent_counts_.emplace_back(now, counts.request_count());
    for (const std::string& dataset : std::views::keys(own_versions)) {
      const std::optional<std::string_view> version = FindVersion(header, dataset);
      if (!version) continue;
      std::vector<VersionTraffic>& traffic = traffic_by_dataset_[dataset];
      auto entry = std::ranges::find(traffic, *version, &VersionTraffic::version);
      if (entry == traffic.end()) entry = traffic.insert(entry, {std::string(*version)});
      entry->counts += counts;
      std::rotate(entry, entry + 1, traffic.end());
      if (traffic.size() > kMaxCountedVersions) traffic.erase(traffic.begin());
    }
  }
}

Coroutine<> RequestMonitor::Refresh() {
  co_await AwaitCallback<>([this](const Task& done) {
    if (!data_plane_.RefreshRequestCounts(done)) loop_.Post(done);
    return nullptr;
  });
  Collect();
}

const std::vector<RequestMonitor::VersionTraffic>& RequestMonitor::GetTraffic(
    const std::string& dataset) const {
  static const std::vector<VersionTraffic> none;
  const auto found = traffic_by_dataset_.find(dataset);
  return found == traffic_by_dataset_.end() ? none : found->second;
}

uint64_t RequestMonitor::GetRecentCount() const {
  return std::ranges::fold_left(std::views::values(recent_counts_), uint64_t{0}, std::plus{});
}

}  // namespace lockstep
