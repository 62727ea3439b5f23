// The status model from which the terminal output, JSON, dashboard and metrics are rendered. Pure.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/model/dataset.h"
#include "coordinator/status/blocker.h"
#include "coordinator/status/lock_status.h"

namespace lockstep {

struct NodeStatus {
  std::string name;
  std::string address;
  std::string zone;
  std::string version;
  std::string slot_version;  // The version that it may swap to.
  NodeState state = NodeState::kClosed;
  bool serving = false;
  bool is_on_target = false;  // Serves the target version.
  std::string activity;
  std::optional<Failure> failure;
  std::optional<Attribution> drained;
  std::optional<uint64_t> unversioned_request_count;  // As in Presence.
  std::optional<FetchProgress> fetch;
  bool in_blue_green_dataset = false;  // See DatasetStatus::is_blue_green.
  Standby standby;
  bool serves_standby = false;
  bool has_blue_green_slot = false;
  std::string drain_reason;  // Why it swaps, or has swapped, to the target by draining.
  bool operator==(const NodeStatus&) const = default;
};

using NodePredicate = std::function<bool(const NodeStatus&)>;

// Returns a predicate that matches a node in any of `states`.
NodePredicate MakeStatePredicate(std::same_as<NodeState> auto... states) {
  return [=](const NodeStatus& node) { return ((node.state == states) || ...); };
}

struct ServiceStatus {
  std::string name;
  std::vector<std::string> calls;
  int max_parallel = 1;
  int done_count = 0;
  std::vector<NodeStatus> nodes;
  bool has_artifact = true;  // In the target version.
  // By version, the number of nodes that serve it. A node with an open standby counts for both.
  std::map<std::string, int> serving_counts;
};

// The version before the stable one, while nodes keep it as their standby.
struct RetainedVersion {
  std::string version;
  int node_count = 0;
  bool is_on_all_nodes = false;  // Of those that serve. A rollback then only shifts traffic.
};

enum class DatasetState {
  kEmpty,
  kSteady,
  kCatchingUp,
  kRollingOut,
  kRollingBack,
  kHolding,  // At a canary step.
  kPaused,
  kStopped,
  kZooKeeperBehind,  // Node epochs are ahead of ZooKeeper's.
  kCorrupt
};
std::string_view ToString(DatasetState state);

struct DatasetStatus {
  std::string name;
  DatasetState state = DatasetState::kEmpty;
  std::string target;
  std::string stable;
  std::string updated;
  std::optional<Rollout> active;
  std::optional<Rollout> waiting;
  std::string step;  // As "step 1 of 2 (10%)".
  std::optional<Attribution> paused;
  std::optional<Attribution> pinned;
  // Set if the last rollout to start did not succeed.
  std::optional<RolloutResult> last_failed_rollout;
  // Of the active rollout or else the last one, not counting a rollback.
  std::optional<Analysis> analysis;
  std::string analyzed_version;
  std::optional<std::string> embedded_leader;  // Set in queue order. Empty if no agent is running.
  bool is_observe_only = false;                // Gates admit requests without a version header.
  double capacity = 0;
  VersionShares shares;  // Each version's capacity. With standbys, the sum can exceed `capacity`.
  // Each version's fraction of the unpinned requests, as the leader has published it.
  VersionShares traffic;
  std::optional<TrafficLimit> traffic_limit;
  double floor = 0;
  int done_count = 0;
  int node_count = 0;
  std::vector<ServiceStatus> services;  // Callers first.
  std::vector<std::string> gateways;
  std::vector<Blocker> blockers;
  bool is_blue_green = false;        // A service is blue-green, or a node still has a standby.
  bool gates_split_traffic = false;  // A service without callers is blue-green.
  std::optional<RetainedVersion> retained;
  FetchedBytes fetched;  // By all nodes, in the active rollout or else the last one.

  // Returns the ids of the matching nodes. A `service_index` of -1 selects all services.
  [[nodiscard]] std::vector<std::string> FindNodes(const NodePredicate& predicate,
                                                   int service_index = -1) const;
};

struct FleetStatus {
  std::vector<std::string> coordinators;  // The leader first.
  std::vector<DatasetStatus> datasets;
  std::vector<LockStatus> locks;  // Only locks with a holder or a waiter.
};

// Inputs to SummarizeDataset that are not in the dataset's own records.
struct StatusContext {
  OverlappingDatasets overlapping_datasets;
  WallTime wall_time;
  // The leader's name, or empty if the dataset has none. The default is a placeholder for a caller
  // that is itself the leader.
  std::string leader = "this one";
};

// The dataset must have a spec or be corrupt.
DatasetStatus SummarizeDataset(const Fleet& fleet, const std::string& name,
                               const StatusContext& context);

// `status` must be complete except for `blockers`. Actionable blockers come first.
std::vector<Blocker> FindBlockers(const Fleet& fleet, const DatasetStatus& status,
                                  const StatusContext& context);

// Depends only on `status.blockers`, and on whether a rollout is active, waiting or a rollback.
RolloutCondition GetRolloutCondition(const DatasetStatus& status);
std::string_view ToString(RolloutCondition condition);

// True if the dataset has a stable version, and its capacity is zero or below its floor.
bool IsBelowFloor(const DatasetStatus& status);

// Counts the nodes that a finished rollout did not update and that the active one will not.
// Does not count nodes that an operator has drained.
int CountOutdatedNodes(const DatasetStatus& status, const ServiceStatus& service);

}  // namespace lockstep
