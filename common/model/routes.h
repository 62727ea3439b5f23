// Derives the published routes from node records, and finds the callers that have not acknowledged
// a withdrawal. Pure.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/model/dataset.h"

namespace lockstep {

// True if `node` must close without a slot: it is leaving, or may no longer serve its version.
bool IsDeparting(const NodeRecord& node);

// True if `node` has an address and its gate is open.
bool IsReachable(const NodeRecord& node);

// Returns the maximum average page size. A caller also needs this many nodes on its version.
int GetNodesPerPage(const Spec& spec);

// The page count doubles as the service grows. A caller subscribes to enough pages to know about
// `subset_size` nodes, and to more if its own service is small, so that each node is also known to
// about that many callers.
Paging ComputePaging(const Dataset& dataset, const std::string& service);

RouteEntry MakeRouteEntry(const NodeRecord& node, bool present);

// The route to every node of a service that has an address, in name order.
using RouteTable = std::vector<std::pair<std::string_view, RouteEntry>>;

// The result points into `service`.
RouteTable BuildRouteTable(const ServiceState& service);

// The same for `desired`, with the nodes that it omits as they are in `stored`.
RouteTable BuildRouteTable(const ServiceState& stored, const ServiceState& desired);

bool MustAcknowledge(const AckRound& round, const NodeRecord& caller);

// The versions whose callers must acknowledge the withdrawal of `node`.
std::set<std::string> ListAdmittedVersions(const NodeRecord& node);

// The acknowledgements of a service's callers, sent directly or through its collector. Points into
// `dataset`, which must outlive it.
class Acknowledgements {
 public:
  Acknowledgements(const Dataset& dataset, const std::string& service);

  // Returns 0 if the caller has acknowledged no round. `id` is from MakeNodeId or MakeGatewayId.
  [[nodiscard]] int64_t GetLastAckedRound(const std::string& id, const Presence* presence) const;

 private:
  std::string service_;
  int64_t last_round_;
  const AckBatch* ack_batch_ = nullptr;
};

struct UnackedCallers {
  std::vector<std::string> ids;
  bool any_connected = false;
};

// Returns the gateways, and the callers on `versions`, that have not acknowledged `round`. Omits
// lost callers.
UnackedCallers FindUnackedCallers(const Dataset& dataset, const std::string& service,
                                  const std::set<std::string>& versions, int64_t round);

// True if a node that calls `service`, and is not lost, may have a request on `version`.
bool HasCallerOn(const Dataset& dataset, const std::string& service, const std::string& version);

// Returns the ids of the callers that may still send requests to the withdrawn `node`.
std::vector<std::string> FindPendingCallers(const Dataset& dataset, const std::string& service,
                                            const NodeRecord& node);

}  // namespace lockstep
