#include "agent/haproxy/host_cache.h"

#include "common/runtime/log.h"
#include "common/runtime/resolve.h"

namespace lockstep {

void HostCache::SetHostNames(std::set<std::string> names) {
  std::erase_if(hosts_, [&](const auto& host) { return !names.contains(host.first); });
  std::set<std::string> new_names;
  for (const std::string& name : names) {
    if (IsIpAddress(name)) {
      hosts_[name] = name;
    } else if (!names_.contains(name)) {
      new_names.insert(name);
    }
  }
  std::erase_if(names, IsIpAddress);
  names_ = std::move(names);
  if (new_names.empty()) return;
  pending_names_.insert(new_names.begin(), new_names.end());
  std::erase_if(first_lookups_, std::not_fn(&Coroutine<>::is_running));
  first_lookups_.emplace_back().Start(ResolveNames(std::move(new_names), /*is_refresh=*/false));
  if (!refresh_.is_running()) refresh_.Start(RefreshPeriodically());
}

Coroutine<> HostCache::ResolveNames(std::set<std::string> names, bool is_refresh) {
  const auto addresses = co_await RunOnWorker(loop_, [names] {
    std::map<std::string, std::optional<std::string>> results;
    for (const std::string& name : names) results[name] = ResolveHost(name);
    return results;
  });
  bool has_changed = false;
  for (const auto& [name, address] : addresses) {
    has_changed |= pending_names_.erase(name) > 0;
    if (!address && !is_refresh)
      log::Warn("cannot resolve {}; it gets no requests until it does", name);
    if (address && names_.contains(name))
      has_changed |= std::exchange(hosts_[name], *address) != *address;
  }
  if (has_changed) on_change_();
}

Coroutine<> HostCache::RefreshPeriodically() {
  while (true) {
    co_await Sleep(loop_, std::chrono::seconds(15));
    co_await ResolveNames(names_, /*is_refresh=*/true);
  }
}

}  // namespace lockstep
