// The primitive operations of a cache server. The rest of the library is implemented on these.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "sdk/cache/row.h"

namespace lockstep::cache {

// The length of an item's head: a prefix that is unique among all items ever stored under one key.
inline constexpr size_t kHeaderBytes = 18;

struct Item {
  std::string_view bytes;  // At least kHeaderBytes.
  Duration ttl{0};         // The minimum lifetime. Zero means no expiry.

  // Once replaced or dropped, a fenced item never reappears, even from a snapshot or a replica.
  // Consequently it does not survive a restart or failover.
  bool fenced = false;
};

// Thread-safe. Each call is atomic, and throws a Failure if no reply arrives by `deadline`; a write
// may then still take effect. The server may evict any item at any time.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::optional<std::string> Get(std::string_view cache_key, Instant deadline) = 0;
  virtual void Set(std::string_view cache_key, const Item& item, Instant deadline) = 0;
  virtual void Drop(std::string_view cache_key, Instant deadline) = 0;

  // Returns false if an item already exists under `cache_key`.
  virtual bool Add(std::string_view cache_key, const Item& item, Instant deadline) = 0;

  // Compare-and-swap and compare-and-delete. Both return false, and change nothing, unless the item
  // under `cache_key` begins with `head`.
  virtual bool Swap(std::string_view cache_key, std::string_view head, const Item& item,
                    Instant deadline) = 0;
  virtual bool Release(std::string_view cache_key, std::string_view head, Instant deadline) = 0;
};

struct BackendOptions {
  size_t max_connections = 16;  // Per server. Connections are opened on demand.
};

}  // namespace lockstep::cache
