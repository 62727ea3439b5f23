// Computes Redis Cluster hash slots, and parses INFO and CLUSTER NODES replies. No I/O.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "sdk/cache/net/address.h"

namespace lockstep::cache::internal {

inline constexpr int kSlotCount = 16384;

int ComputeHashSlot(std::string_view key);

// Parses "HOST:PORT", optionally followed by "@...". An empty HOST means `default_host`.
Address ParseNodeAddress(std::string_view text, const std::string& default_host);

struct Shard {
  Address primary;
  std::vector<Address> replicas;
  std::vector<std::pair<int, int>> slot_ranges;  // Inclusive.
};

// Returns the shards that own slots. `nodes_reply` is the CLUSTER NODES reply from `default_host`.
std::vector<Shard> ParseShards(const std::string& nodes_reply, const std::string& default_host);

// The value on a "name:value" line of INFO or CLUSTER INFO, or empty.
std::string_view GetInfoField(std::string_view info, std::string_view name);

}  // namespace lockstep::cache::internal
