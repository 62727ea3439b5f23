// The Redis servers behind one URL: their connection pools, and the map from hash slot to server.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "sdk/cache/backend.h"
#include "sdk/cache/net/pool.h"
#include "sdk/cache/redis/connection.h"

namespace lockstep::cache::internal {

struct RedisNode {
  RedisNode(const Address& node_address, const Url& url, const BackendOptions& options);

  const Address address;
  Pool<RedisConnection> pool;
  std::atomic<Instant>
      skip_failover_check_until{};  // Failover checks skip it until then, after an error.

  std::mutex mutex;  // Guards the next two.
  std::string term;  // Identifies the server process and its replication history. See the README.
  Instant term_checked_at;
};

// Thread-safe. A standalone server is treated as a cluster of one shard.
class Topology {
 public:
  Topology(Url url, const BackendOptions& options);

  // The owner may be stale, in which case it redirects. Nodes live as long as the Topology.
  RedisNode& GetSlotOwner(int slot, Instant deadline);
  RedisNode& GetNode(const Address& address);

  // Fetches the slot map from `node`, or from any node if `node` is null. Does nothing within
  // kMinRefreshInterval of the previous attempt.
  void RefreshSlotMap(RedisNode* node, Instant deadline);

  // The promoted replica learns of a failover before the old primary does. Throws a Redirect if a
  // replica of `primary` reports that it now owns `slot`.
  void CheckReplicasForFailover(const RedisNode& primary, int slot, Instant deadline);

 private:
  struct SlotMap {
    std::vector<RedisNode*> owners;  // By slot; null where there is none.
    std::map<const RedisNode*, std::vector<RedisNode*>> replicas;
    std::vector<RedisNode*> known_nodes;  // Can be asked for the map. Empty if standalone.
  };

  std::shared_ptr<const SlotMap> FetchSlotMap(RedisNode& node, Instant deadline);
  std::shared_ptr<const SlotMap> FetchSlotMapFromAny(std::vector<RedisNode*> nodes,
                                                     Instant deadline);
  std::shared_ptr<const SlotMap> GetSlotMap();
  void SetSlotMap(std::shared_ptr<const SlotMap> slot_map);

  const Url url_;
  const BackendOptions options_;
  std::vector<RedisNode*> seeds_;
  std::atomic<Instant> last_refresh_time_{};

  std::mutex mutex_;  // Guards everything below.
  std::map<Address, RedisNode> nodes_;
  std::shared_ptr<const SlotMap> slot_map_;
};

}  // namespace lockstep::cache::internal
