#include "sdk/cache/redis/topology.h"

#include <algorithm>

#include "sdk/cache/core/backoff.h"
#include "sdk/cache/redis/slots.h"

namespace lockstep::cache::internal {
namespace {

using namespace std::chrono_literals;

constexpr Duration kSlotMapTtl = 5s;  // So that new replicas are discovered.
constexpr Duration kMinRefreshInterval = 20ms;
constexpr Duration kReplicaRetryDelay = 1s;

// An auxiliary query gets a quarter of the remaining time, leaving the rest for the request itself.
Instant GetAuxiliaryDeadline(Instant deadline) {
  const Instant now = Clock::now();
  return now + (deadline - now) / 4;
}

}  // namespace

RedisNode::RedisNode(const Address& node_address, const Url& url, const BackendOptions& options)
    : address(node_address),
      pool("Redis at " + node_address.ToString(), options.max_connections,
           [this, &url](Instant deadline) {
             return std::make_unique<RedisConnection>(address, url, deadline);
           }) {}

Topology::Topology(Url url, const BackendOptions& options)
    : url_(std::move(url)), options_(options) {
  seeds_.push_back(&GetNode(url_.address));
  for (const Address& seed : url_.seeds) seeds_.push_back(&GetNode(seed));
}

RedisNode& Topology::GetNode(const Address& address) {
  const std::lock_guard lock(mutex_);
  return nodes_.try_emplace(address, address, url_, options_).first->second;
}

RedisNode& Topology::GetSlotOwner(int slot, Instant deadline) {
  std::shared_ptr<const SlotMap> slot_map = GetSlotMap();
  if (!slot_map) {
    slot_map = FetchSlotMapFromAny(seeds_, deadline);
    SetSlotMap(slot_map);
  } else if (!slot_map->owners[slot] || Clock::now() - last_refresh_time_.load() > kSlotMapTtl) {
    RefreshSlotMap(nullptr, deadline);
    slot_map = GetSlotMap();
  }
  if (!slot_map->owners[slot])
    ThrowCacheFailure(Fault::kUnavailable, "no Redis node has slot {}", slot);
  return *slot_map->owners[slot];
}

void Topology::RefreshSlotMap(RedisNode* node, Instant deadline) {
  const Instant now = Clock::now();
  Instant last_refresh_time = last_refresh_time_;
  if (now - last_refresh_time < kMinRefreshInterval ||
      !last_refresh_time_.compare_exchange_strong(last_refresh_time, now))
    return;
  std::vector<RedisNode*> nodes = node ? std::vector{node} : GetSlotMap()->known_nodes;
  if (nodes.empty()) return;
  const auto start_index =
      static_cast<ptrdiff_t>(GenerateRandomFraction() * static_cast<double>(nodes.size()));
  std::ranges::rotate(nodes, nodes.begin() + start_index);
  try {
    // Refresh even if the request has timed out on an unresponsive node, so the next one avoids it.
    SetSlotMap(FetchSlotMapFromAny(
        std::move(nodes), std::max(GetAuxiliaryDeadline(deadline), now + kMinRefreshInterval)));
  } catch (const Failure&) {
    // Keep the old map until a node replies.
  }
}

void Topology::CheckReplicasForFailover(const RedisNode& primary, int slot, Instant deadline) {
  const std::shared_ptr<const SlotMap> slot_map = GetSlotMap();
  const auto replicas_entry = slot_map->replicas.find(&primary);
  std::vector<RedisNode*> candidates;
  if (replicas_entry != slot_map->replicas.end()) candidates = replicas_entry->second;
  // If the map already reflects the failover, it lists the replica as the owner instead.
  RedisNode* const owner = slot_map->owners[slot];
  if (owner && owner != &primary) candidates.push_back(owner);

  for (RedisNode* candidate : candidates) {
    if (Clock::now() < candidate->skip_failover_check_until.load()) continue;
    try {
      const Instant query_deadline = GetAuxiliaryDeadline(deadline);
      const std::string info = candidate->pool.Borrow(query_deadline)
                                   ->RunTextCommand({"INFO", "replication"}, query_deadline);
      if (GetInfoField(info, "role") != "master") continue;
      const std::shared_ptr<const SlotMap> candidate_map = FetchSlotMap(*candidate, query_deadline);
      if (candidate_map->owners[slot] != candidate) continue;
      SetSlotMap(candidate_map);
      throw Redirect{candidate->address};
    } catch (const Failure& failure) {
      if (Clock::now() >= deadline) ThrowCacheFailure(Fault::kUnavailable, "{}", failure.what());
      candidate->skip_failover_check_until = Clock::now() + kReplicaRetryDelay;
    }
  }
}

std::shared_ptr<const Topology::SlotMap> Topology::FetchSlotMap(RedisNode& node, Instant deadline) {
  const auto connection = node.pool.Borrow(deadline);
  const auto slot_map = std::make_shared<SlotMap>();
  if (!connection->is_clustered()) {
    if (seeds_.size() > 1) {
      ThrowInvalidInput("Redis at {} is not in cluster mode, so the URL must have no seeds",
                        node.address.ToString());
    }
    slot_map->owners.assign(kSlotCount, &node);
    return slot_map;
  }
  slot_map->owners.resize(kSlotCount);
  slot_map->known_nodes = seeds_;
  const std::string nodes_reply = connection->RunTextCommand({"CLUSTER", "NODES"}, deadline);
  for (const Shard& shard : ParseShards(nodes_reply, node.address.host)) {
    RedisNode* const primary = slot_map->known_nodes.emplace_back(&GetNode(shard.primary));
    for (const Address& replica : shard.replicas) {
      slot_map->replicas[primary].push_back(slot_map->known_nodes.emplace_back(&GetNode(replica)));
    }
    for (const auto& [first_slot, last_slot] : shard.slot_ranges) {
      for (int slot = first_slot; slot <= last_slot; ++slot) slot_map->owners[slot] = primary;
    }
  }
  return slot_map;
}

std::shared_ptr<const Topology::SlotMap> Topology::FetchSlotMapFromAny(
    std::vector<RedisNode*> nodes, Instant deadline) {
  RedisNode* const last_node = nodes.back();
  nodes.pop_back();
  for (RedisNode* node : nodes) {
    try {
      return FetchSlotMap(*node, GetAuxiliaryDeadline(deadline));
    } catch (const Failure&) {
      if (Clock::now() >= deadline) throw;
    }
  }
  return FetchSlotMap(*last_node, deadline);
}

std::shared_ptr<const Topology::SlotMap> Topology::GetSlotMap() {
  const std::lock_guard lock(mutex_);
  return slot_map_;
}

void Topology::SetSlotMap(std::shared_ptr<const SlotMap> slot_map) {
  last_refresh_time_ = Clock::now();
  const std::lock_guard lock(mutex_);
  slot_map_.swap(slot_map);
}

}  // namespace lockstep::cache::internal
