// The presence, route and quota records that are stored in ZooKeeper, as plain value types.
// docs/reference.md gives the path and the writer of each.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/unknown_fields.h"
#include "common/model/capabilities.h"
#include "common/model/fetch_progress.h"
#include "common/model/node_record.h"
#include "common/routing/routing_config.h"

namespace lockstep {

// In queue order, the number of slots that lock holders may create for themselves. Each holder
// decrements `remaining_count` in the transaction that creates its slot.
struct SlotQuota {
  std::string version;
  int remaining_count = 0;
  UnknownFields unknown;
  bool operator==(const SlotQuota&) const = default;
};

// The UDP endpoint at which an agent collects acknowledgements, to store them in one write.
struct AckEndpoint {
  std::string address;  // Empty if the agent has no endpoint.
  std::string token;    // Proves that a sender has read this record from ZooKeeper.
  bool operator==(const AckEndpoint&) const = default;
};

// The callers whose acknowledgement of `round` arrived at an AckEndpoint.
struct AckBatch {
  int64_t round = 0;
  std::set<std::string> callers;
  bool operator==(const AckBatch&) const = default;
};

// The ephemeral record of a connected agent.
struct Presence {
  std::string data_directory_id;   // Distinguishes an agent's earlier session from another agent's.
  std::string location;            // Host and data directory, for display.
  std::vector<std::string> calls;  // The services that a gateway routes to.
  // By callee: the last round acknowledged here instead of over UDP.
  std::map<std::string, int64_t> acks;
  AckEndpoint ack_endpoint;
  AckBatch ack_batch;
  // Requests admitted only because the gate observes.
  std::optional<uint64_t> unversioned_request_count;
  std::optional<FetchProgress> fetch;
  std::optional<PeerOffer> peer_offer;  // Set if the agent has --peer-address.
  Capabilities capabilities = Capabilities::ForThisProgram();
  bool connected = true;  // Not stored. False for a disconnected gateway within absent_grace.
  bool operator==(const Presence&) const = default;
};

struct RouteEntry {
  std::string address;
  std::string version;
  RouteState state = RouteState::kWithdrawn;
  std::string standby_version;  // A second version that the node admits, or "".
  bool operator==(const RouteEntry&) const = default;
};

struct RoutePage {
  std::map<std::string, RouteEntry> nodes;
  bool operator==(const RoutePage&) const = default;
};

inline constexpr int kMaxPages = 512;

// How a service's routes are spread over the znodes "0", "1" and so on.
struct Paging {
  int page_count = 1;
  // Pages that each caller subscribes to. It subscribes to more if they list too few nodes on its
  // version.
  int subscribed_page_count = 1;
  bool operator==(const Paging&) const = default;
};

// A request that a service's callers confirm that they have applied its routes. One
// acknowledgement covers every withdrawal so far.
struct AckRound {
  int64_t number = 0;
  std::set<std::string> versions;  // Only callers on these, and gateways, must acknowledge.
  // The withdrawn node that collects the acknowledgements. Empty if only one is due, or if no
  // withdrawn node has an AckEndpoint.
  std::string collector;
  AckEndpoint ack_endpoint;
  int expected_ack_count = 0;  // Counts only the acknowledgements that are certain to arrive.
  Paging paging;
  bool operator==(const AckRound&) const = default;
};

struct OverlayEntry {
  std::string version;
  RouteState state = RouteState::kWithdrawn;
  std::string standby_version;
  bool operator==(const OverlayEntry&) const = default;
};

// Overrides the versions and states that some pages list. See route_codec.h.
struct RouteOverlay {
  std::vector<OverlayEntry> state_table;
  std::vector<std::string> page_states;  // Run-length encoded, by page. Empty: no override.
  bool operator==(const RouteOverlay&) const = default;
};

// The record in the parent znode of a service's pages.
struct RoutesHeader {
  AckRound round;
  RouteOverlay overlay;
};

// The largest fraction of unpinned requests that `version` should get: a step's `traffic`.
struct TrafficLimit {
  std::string version;
  double fraction = 0;
  bool operator==(const TrafficLimit&) const = default;
};

struct TrafficSplit {
  VersionShares shares;  // The gateways' weights. Their sum is the capacity.
  // The minimum during the latest rollout. Not stored in Rollouts, which every agent watches.
  double lowest_capacity = 1;
  // While `shares` is empty: the services that can still answer, as can all of their callees.
  std::set<std::string> available_services;
  std::optional<TrafficLimit> limit;
  VersionShares capacity_shares;  // Only with `limit`: `shares` as they would be without it.

  [[nodiscard]] const VersionShares& GetCapacityShares() const {
    return limit ? capacity_shares : shares;
  }
  bool operator==(const TrafficSplit&) const = default;
};

// Defined for every top-level record. Decode throws if `text` is corrupt or has a newer format.
template <typename Record>
std::string Encode(const Record& record);
template <typename Record>
Record Decode(std::string_view text);

}  // namespace lockstep
