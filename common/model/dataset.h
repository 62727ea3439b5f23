// A snapshot of one dataset's records, which is the input of every decision. Plain value types.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/model/records.h"

namespace lockstep {

struct ServiceState {
  std::map<std::string, NodeRecord> nodes;
  std::map<std::string, Presence> present;
  AckRound round;
  // Only in a reduced snapshot: by node, the number of equivalent nodes that were omitted.
  std::map<std::string, int> omitted_counts;
  // Only in the decision for a reduced snapshot, to distinguish these from the omitted nodes.
  std::set<std::string> removed_nodes;

  // Both include omitted nodes, so all code that counts nodes must use them.
  [[nodiscard]] int size() const;
  [[nodiscard]] int GetRepresentedNodeCount(const std::string& node) const;

  // Requires that `node` is stored. True if it is missing from `nodes` only by reduction.
  [[nodiscard]] bool IsOmitted(const std::string& node) const {
    return !omitted_counts.empty() && !nodes.contains(node) && !removed_nodes.contains(node);
  }

  // Calls `visit(node, record, presence)` in name order. `presence` is null for an absent node.
  void ForEachNode(const auto& visit) const {
    auto presence = present.begin();
    for (const auto& [node, record] : nodes) {
      while (presence != present.end() && presence->first < node) ++presence;
      const bool is_present = presence != present.end() && presence->first == node;
      visit(node, record, is_present ? &(presence++)->second : nullptr);
    }
  }

  // Returns null unless `node` is present and reports a fetch.
  [[nodiscard]] const FetchProgress* FindFetchProgress(const std::string& node) const;
  bool operator==(const ServiceState&) const = default;
};

struct Dataset {
  std::optional<Spec> spec;  // Required by every function of a Dataset, unless documented.
  Rollouts rollouts;
  std::map<std::string, ServiceState> services;
  std::map<std::string, Presence> gateways;
  TrafficSplit split;
  SlotQuota slot_quota;
  std::map<std::string, Release> releases;            // Only those that the reader subscribed to.
  std::map<std::string, std::string> corrupt_znodes;  // Errors, by the path of the znode.

  // Returns an empty state if service `name` is unknown.
  [[nodiscard]] const ServiceState& service(const std::string& name) const;

  // The effective limits: the active rollout's, or else the spec's.
  [[nodiscard]] double GetCapacityFloor() const;
  [[nodiscard]] int GetMaxParallel(const std::string& name) const;

  // Returns the target, or "" if service `name` has no artifact in it.
  [[nodiscard]] std::string GetTarget(const std::string& name) const;

  // The same, but returns `node.fallback_version` if that is set.
  [[nodiscard]] std::string GetTarget(const std::string& name, const NodeRecord& node) const;

  // The active rollout's current canary step, or null.
  [[nodiscard]] const CanaryStep* current_step() const;

  // True if the active rollout's live traffic is being compared with the stable version's.
  [[nodiscard]] bool IsBeingAnalyzed() const;

  // True if the analysis does not yet let the active rollout go beyond its canaries.
  [[nodiscard]] bool AwaitsVerdict() const;

  // The same for a rollout without steps, whose canaries are the first node of each service.
  [[nodiscard]] bool LimitsSlotsForAnalysis() const {
    return spec->steps.empty() && AwaitsVerdict();
  }

  // Returns the ids of the nodes in the spec's services for which `predicate(record, present)`.
  [[nodiscard]] std::vector<std::string> FindNodes(
      const std::function<bool(const NodeRecord&, bool)>& predicate) const;

  // What the nodes have fetched for the rollout `rollout_id`, including fetches in progress if it
  // is active. A node's share is lost when it takes part in another rollout.
  [[nodiscard]] FetchedBytes SumFetchedBytes(const std::string& rollout_id) const;

  // True if a service calls `name`. Callers with no artifact in the stable version do not count.
  [[nodiscard]] bool HasCallers(const std::string& name) const;

  bool operator==(const Dataset&) const = default;
};

using Fleet = std::map<std::string, Dataset>;

// The desired state of a dataset, with the history entries that describe how it was reached. The
// leader and the commands make one from a snapshot, change it, and write the difference.
struct DatasetUpdate : Dataset {
  Attribution author;
  std::vector<Event> new_events;
  std::map<std::string, Timings> timings;  // Of the rollouts that it ends, by id.

  // Both return the new event, which is attributed to `author`.
  Event& AddEvent(EventKind kind, std::string text, std::vector<std::string> nodes = {});
  Event& AddEvent(const Rollout& rollout, EventKind kind, std::string text,
                  std::vector<std::string> nodes = {});
};

// A service's max_parallel, and its use.
struct ConcurrencyBudget {
  int max_parallel = 1;
  int slot_count = 0;
  // Used by anything but these slots, such as other holders of the lock.
  int other_holder_count = 0;

  // Negative if the budget is exceeded.
  [[nodiscard]] int free_count() const { return max_parallel - slot_count - other_holder_count; }
};

// The use of a service's max_parallel budget from outside one dataset.
struct ExternalSlotUsage {
  int slot_count = 0;                // Slots of other datasets.
  std::optional<std::string> zone;   // The zone of those slots.
  int external_contender_count = 0;  // Holders of and waiters for the lock that are not agents.
  int contender_count = 0;           // All holders and waiters, including agents.

  [[nodiscard]] int total_count() const { return slot_count + external_contender_count; }
};

// The datasets that share a service with one dataset, and the budget that others use.
struct OverlappingDatasets {
  std::set<std::string> names;
  std::string active_dataset;  // A dataset whose rollout must end before this one's may start.
  bool has_waiting_rollout = false;
  std::map<std::string, ExternalSlotUsage> slot_usage;  // By service.

  [[nodiscard]] ExternalSlotUsage GetSlotUsage(const std::string& service) const;
};

// Returns "service/node", the form that commands accept.
std::string MakeNodeId(const std::string& service, const std::string& node);
std::string MakeGatewayId(const std::string& name);

}  // namespace lockstep
