// The content of <data-dir>/routes.json: the gate state and routes that an agent gives its service.
//
// The agent replaces the file atomically. A reader holds a shared flock on the copy that it uses.
// By unlocking a replaced copy it confirms that it has drained and no longer uses the old routes.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/routing/version_header.h"

namespace lockstep {

inline constexpr std::string_view kRoutingConfigFileName = "routes.json";
inline constexpr size_t kMaxRoutingConfigBytes = size_t{64} << 20;

// From most to least preferred.
enum class RouteState {
  kServing,
  kAbsent,     // Its agent is disconnected, but it was serving and may still be.
  kWithdrawn,  // Closed, or about to close.
};

std::string_view ToString(RouteState state);

struct Route {
  std::string node;
  std::string address;  // HOST:PORT
  Versions versions;    // Only hints: the node's gate decides.
  RouteState state = RouteState::kWithdrawn;
  Versions standby_versions;  // As in GateState.
  bool operator==(const Route&) const = default;
};

// Ranks a route for a request with `version_header`; lower is better. `versions` may be stale, so
// no route is excluded. A withdrawn node ranks last, since it waits for its callers to stop.
inline constexpr int kRouteRankCount = 6;
int RankRoute(RouteState state, const Versions& versions, std::string_view version_header);

// The better rank of the route's versions and its standby versions.
int RankRoute(const Route& route, std::string_view version_header);

struct GateState {
  bool open = false;
  Versions versions;  // An empty version refuses every request that names its dataset.
  std::vector<std::string> required;  // Datasets that a request must name to be admitted.
  std::vector<std::string> observed;  // Datasets whose omission from a request is only counted.
  // In a blue-green swap, the second set of versions that an open gate admits, or else empty. It
  // differs from `versions` in one dataset.
  Versions standby_versions;
  double standby_share = 0;  // Of the requests that do not name that dataset.
  bool operator==(const GateState&) const = default;
};

// Version to the fraction of full capacity that serves it.
using VersionShares = std::map<std::string, double>;

enum class Protocol { kHttp, kGrpc };
std::string_view ToString(Protocol protocol);

// The properties of a service that a proxy needs.
struct CalleeInfo {
  Protocol protocol = Protocol::kHttp;
  bool has_callers = false;  // Another service calls it, so its gates expect a version header.
  bool operator==(const CalleeInfo&) const = default;
};

struct RoutingConfig {
  GateState gate;
  std::map<std::string, std::vector<Route>> routes;  // By service.
  std::map<std::string, VersionShares> shares;       // By dataset; only for a gateway.
  // For outbound calls with no version header to forward. Stays set after the gate closes, until
  // the node has drained.
  Versions outbound_versions;
  Protocol protocol = Protocol::kHttp;  // Of this node's own service.
  std::map<std::string, CalleeInfo> callees;
  // As `outbound_versions` for the standby, from the start of its load to the end of its unload.
  Versions standby_outbound_versions;
  bool operator==(const RoutingConfig&) const = default;
};

std::string EncodeRoutingConfig(const RoutingConfig& config);

// Throws if `text` is corrupt or has an unsupported format.
RoutingConfig DecodeRoutingConfig(std::string_view text);

}  // namespace lockstep
