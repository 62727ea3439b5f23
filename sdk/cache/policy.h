// Expiry, refresh and timeout settings of a read-through cache.
#pragma once

#include "sdk/cache/row.h"

namespace lockstep::cache {

struct Policy {
  // Each entry's TTL is jittered to 90 to 100% of these, so that entries do not expire together.
  Duration ttl = std::chrono::minutes(5);
  Duration absent_ttl = std::chrono::seconds(30);

  // A hit after this fraction of an entry's TTL reloads it in the background. 1 disables that.
  double refresh_after = 0.8;

  // How long one loader has the exclusive lease on a key. A load that takes longer is not cached.
  Duration lease = std::chrono::seconds(3);

  // How long a reader waits for another loader, and its maximum lookup count. Keep `wait` above
  // `lease`, so that one waiter takes over from a dead loader before the others time out.
  Duration wait = std::chrono::seconds(7);
  size_t max_tries = 1000;

  // The maximum number of concurrent loads without a lease, which readers make when `wait` expires
  // or the cache fails. The other readers queue. With 0 they all get a Failure.
  size_t max_direct_loads = 4;

  Duration read_timeout = std::chrono::seconds(10);
  Duration write_timeout = std::chrono::seconds(10);
};

}  // namespace lockstep::cache
