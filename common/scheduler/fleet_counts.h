// A dataset reduced to node counts by service and version. The planner's rules read only these
// counts, so their cost does not depend on the number of nodes. Pure.
#pragma once

#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "common/model/dataset.h"

namespace lockstep {

// Versions are identified by their index in FleetCounts::versions.
inline constexpr int kTargetIndex = 0;
inline constexpr int kNoVersion = -1;

inline constexpr int kNoLimit = std::numeric_limits<int>::max();

// Capacities are sums of fractions; two that differ by less than this are equal.
inline constexpr double kCapacityEpsilon = 1e-10;

// How to count absent nodes. Within absent_grace it is unknown whether an absent node serves, so
// the rules must hold for kDown and kServing. Lost and unhealthy nodes serve only in kRecovered.
enum class AbsentAs { kDown, kServing, kRecovered };

// The kind of node that a slot takes.
struct CandidateKind {
  int version = kNoVersion;  // The version that it is open on; kNoVersion if it is closed.
  bool is_unhealthy = false;
  bool is_blue_green = false;  // It loads the target as its standby. `version` is then kNoVersion.
  auto operator<=>(const CandidateKind&) const = default;
};

// One service's nodes on one version.
struct VersionCounts {
  int serving_count = 0;    // Present, and with no slot.
  int candidate_count = 0;  // Serving nodes that have the target staged, in an allowed zone.
  int absent_count = 0;     // Last seen serving.
  int lost_count = 0;       // Last seen serving.
  int unhealthy_count = 0;  // Present and open, with no slot, but its service is down.
  int unhealthy_candidate_count = 0;  // As `candidate_count`, for unhealthy nodes.
  int undrained_count = 0;            // Present and not yet drained, with or without a slot.
  int absent_undrained_count = 0;
  bool lacks_artifact = false;  // The service has no artifact in this version.

  [[nodiscard]] int CountServing(AbsentAs absent_as) const {
    if (absent_as == AbsentAs::kDown) return serving_count;
    return serving_count + absent_count +
           (absent_as == AbsentAs::kRecovered ? unhealthy_count + lost_count : 0);
  }
  [[nodiscard]] int CountUndrained(AbsentAs absent_as) const {
    return undrained_count + (absent_as == AbsentAs::kDown ? 0 : absent_undrained_count);
  }
};

struct ServiceCounts {
  std::string service;
  // Indices into FleetCounts::services. Includes indirect callers, which may reach this service
  // through a lost node that is not itself waited for.
  std::vector<int> callers;
  int node_count = 0;
  // `budget.other_holder_count` counts opening nodes, other datasets' slots and external lock
  // contenders.
  ConcurrencyBudget budget;
  // Nodes that must stay on a version for an absent caller. Such a caller cannot learn of nodes
  // outside its subset, and this many almost certainly include one inside it.
  int min_count_for_absent_caller = 1;

  int done_count = 0;       // Nodes that have loaded the target.
  int remaining_count = 0;  // Nodes that have not, and are not excluded. Includes slot holders.
  int closed_candidate_count = 0;  // As `candidate_count`, for nodes that are not serving.
  int other_zone_count = 0;        // Nodes that would be candidates in an allowed zone.
  int awaiting_repair_count = 0;   // Dirty nodes that wait for a rollback to repair them.
  int fetching_count = 0;
  int opening_count = 0;
  int closing_count = 0;
  int absent_count = 0;       // Absent or unavailable: either may recover at any moment, or never.
  int excluded_count = 0;     // Lost, failed or drained.
  int canary_count = 0;       // Have a slot for the target, or have loaded it and are not excluded.
  int step_quota = kNoLimit;  // Slots that the canary step still allows.
  std::optional<std::string> zone;   // The zone of the current slots.
  bool any_node_has_target = false;  // Some node has loaded or staged the target.

  std::vector<VersionCounts> by_version;  // A node with an open standby counts for two versions.

  bool is_blue_green = false;
  int blue_green_remaining_count = 0;  // The part of `remaining_count` that will load a standby.
  int blue_green_candidate_count = 0;  // As `candidate_count`, for those nodes.
  int standby_change_count = 0;        // Nodes that are opening, closing or unloading a standby.
  VersionCounts standbys;              // The nodes that `by_version` counts twice.
  // The part of `by_version` that needs no draining swap: those nodes serve the version beside the
  // target, and can close it separately.
  std::vector<VersionCounts> retainable;

  [[nodiscard]] double ToFraction(int count) const {
    return node_count == 0 ? 0 : static_cast<double>(count) / node_count;
  }
  [[nodiscard]] bool is_in_progress() const {
    return budget.slot_count + opening_count + closing_count + fetching_count +
               standby_change_count >
           0;
  }
  [[nodiscard]] bool has_target() const { return !by_version[kTargetIndex].lacks_artifact; }
  [[nodiscard]] bool IsZoneAllowed(const std::string& node_zone) const {
    return !zone || zone == node_zone;
  }
  [[nodiscard]] bool WillLoadStandby(const NodeRecord& record) const {
    return is_blue_green && record.is_in_service() && !record.needs_drain && !record.failure;
  }
  // The number of nodes that serve any version.
  [[nodiscard]] int CountServingNodes(AbsentAs absent_as) const;
  int& GetCandidateCounter(CandidateKind kind);
  [[nodiscard]] int CountUnhealthyCandidates() const;

  // A step below 100% leaves a node on the old version, so that both versions can be served.
  void SetStepQuota(const CanaryStep* step);
};

struct FleetCounts {
  std::vector<std::string> versions;
  std::vector<ServiceCounts> services;  // Callers first.
  double floor = 0;
  bool only_closed_nodes_may_swap = false;  // No node may leave service.
  bool old_version_opening = false;  // A node is about to serve a version other than the target.
  // The step quotas are the analysis's, which limit no blue-green slot: it limits traffic instead.
  bool has_analysis_quotas = false;

  // Returns, by version, the smallest fraction of any service that serves it. Capacity is the sum,
  // but at most ComputeNodeCapacity().
  [[nodiscard]] std::vector<double> ComputeShares(AbsentAs absent_as) const;
  // Returns the smallest fraction of serving nodes in any service with an open standby, or
  // infinity.
  [[nodiscard]] double ComputeNodeCapacity(AbsentAs absent_as) const;
  [[nodiscard]] double ComputeCapacity(AbsentAs absent_as = AbsentAs::kDown) const;
  [[nodiscard]] CandidateKind GetCandidateKind(const ServiceCounts& service,
                                               const NodeRecord& record) const;

  [[nodiscard]] bool HasBlueGreenQuota(const ServiceCounts& service) const {
    return has_analysis_quotas || service.step_quota > 0;
  }

  // Returns the index of a service that has yet to load its standbys for the current step.
  [[nodiscard]] std::optional<int> FindLoadingService() const;
};

// The nodes that `candidate_count` and `closed_candidate_count` count, in grant order. Enforces
// that a service's concurrent slots are in one zone.
class Candidates {
 public:
  void Add(int service_index, CandidateKind kind, const std::string& node,
           const NodeRecord& record);

  // Removes and returns the next node by zone and name, with dirty nodes first and those with a
  // recent abort last. Sets the service's zone if it has none.
  std::string TakeNext(FleetCounts& fleet_counts, int service_index, CandidateKind kind);

  // Clears the zone of a service whose slots have all ended.
  void ReleaseZone(FleetCounts& fleet_counts, int service_index) const;

 private:
  void UpdateCandidateCounts(ServiceCounts& counts, int service_index) const;

  // The sort key is (!dirty, recent_abort, node name).
  using Queue = std::set<std::tuple<bool, bool, std::string>>;
  using QueuesByZone = std::map<std::string, Queue>;
  std::map<std::pair<int, CandidateKind>, QueuesByZone> queues_;
};

// Also adds the nodes that could be granted a slot to `candidates`, unless that is null.
FleetCounts CountNodes(const Dataset& dataset, const OverlappingDatasets& overlapping = {},
                       Candidates* candidates = nullptr);

// Returns how gateways divide traffic without a TrafficLimit: by each version's share of capacity.
// Absent nodes count only if capacity is otherwise 0.
VersionShares ComputeTrafficShares(const FleetCounts& fleet_counts);

// Returns the services that serve a version that all their direct and indirect callees also serve.
std::set<std::string> FindAvailableServices(const FleetCounts& fleet_counts);

}  // namespace lockstep
