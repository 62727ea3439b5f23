// The records through which agents find the peers that they fetch from. Plain value types.
//
// A part is the data of one artifact. An agent publishes a
// PeerOffer and, while it fetches a part, a PeerRequest. The leader answers with a PeerPlan.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "common/model/artifact.h"

namespace lockstep {

// The artifact's digest and then, unless it accepts any permissions, a prefix of their digest.
inline std::string MakePartId(const Artifact& artifact) {
  if (artifact.entry_modes_digest.empty()) return artifact.digest;
  return artifact.digest + "-" + artifact.entry_modes_digest.substr(0, 16);
}

// A part also satisfies a request for this id, which names no permissions.
inline std::string StripModesFromPartId(const std::string& part_id) {
  return part_id.substr(0, part_id.find('-'));
}

inline bool SatisfiesPartId(const std::string& offered_id, const std::string& requested_id) {
  return offered_id == requested_id || StripModesFromPartId(offered_id) == requested_id;
}

struct PeerEndpoint {
  std::string address;
  std::string token;  // Random, and new with each start of the agent. Every request must carry it.
  auto operator<=>(const PeerEndpoint&) const = default;
};

struct PeerOffer {
  PeerEndpoint endpoint;
  std::set<std::string> part_ids;  // Of the complete parts on the agent's disk.
  bool operator==(const PeerOffer&) const = default;
};

struct PeerRequest {
  std::string part_id;
  int max_chain_length = 1;   // See GetMaxChainLength().
  bool needs_origin = false;  // It has no usable peer, so under max_fetching it needs a permit.
  std::set<std::string> bypassed_addresses;  // Of peers that were slow or sent wrong bytes.
  bool operator==(const PeerRequest&) const = default;
};

struct PeerPlan {
  std::string part_id;
  // The peer to read from, and then its replacements in order. The origin follows the last one.
  std::vector<PeerEndpoint> upstreams;
  bool operator==(const PeerPlan&) const = default;
};

}  // namespace lockstep
