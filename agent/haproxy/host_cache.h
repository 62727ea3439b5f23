// Resolves the hosts in the routes, which HAProxy does not do for servers added at run time. Use it
// on its loop only; the lookups run on a worker thread.
#pragma once

#include <list>
#include <set>
#include <string>

#include "agent/haproxy/proxy_plan.h"
#include "common/runtime/coroutine.h"

namespace lockstep {

class HostCache {
 public:
  // `on_change` is called when is_ready() becomes true, and when an address has changed.
  HostCache(Loop& loop, Task on_change) : loop_(loop), on_change_(std::move(on_change)) {}

  // Names are resolved again every 15 seconds. One that stops resolving keeps its last address.
  void SetHostNames(std::set<std::string> names);

  // Every name has been looked up at least once.
  [[nodiscard]] bool is_ready() const { return pending_names_.empty(); }
  [[nodiscard]] const HostAddresses& hosts() const { return hosts_; }

 private:
  Coroutine<> ResolveNames(std::set<std::string> names, bool is_refresh);
  Coroutine<> RefreshPeriodically();

  Loop& loop_;
  const Task on_change_;
  std::set<std::string> names_;          // Excludes IP addresses.
  std::set<std::string> pending_names_;  // Not yet looked up.
  HostAddresses hosts_;
  std::list<Coroutine<>> first_lookups_;
  Coroutine<> refresh_;  // Runs once there has been a name to resolve.
};

}  // namespace lockstep
