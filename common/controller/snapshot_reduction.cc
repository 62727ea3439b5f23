#include "common/controller/snapshot_reduction.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "common/controller/absences.h"
#include "common/controller/peer_plans.h"
#include "common/model/routes.h"

namespace lockstep {
namespace {

// True if `node` has no operation in progress and no running deadline, and is not sampled.
bool IsNodeIdle(const NodeRecord& node, const Presence& presence, const std::string& target) {
  const bool is_steady =
      node.phase == Phase::kClosed ? node.allowed_version.empty() : node.is_serving();
  return is_steady && static_cast<const SharedFields&>(node) == SharedFields() && !node.dirty &&
         !node.unavailable && !node.leaving && !node.lost && !node.sampled &&
         node.fallback_version.empty() && !presence.fetch &&
         (target.empty() || node.HasLoaded(target) || node.staged == target);
}

// For idle nodes, whose SharedFields are empty.
bool AreEquivalent(const NodeRecord& first, const NodeRecord& second) {
  return static_cast<const AgentFields&>(first) == second &&
         static_cast<const LeaderFields&>(first) == second;
}

// The acknowledgements that one callee has received from this service's nodes.
struct CalleeAcks {
  Acknowledgements acks;
  int64_t first_pending_round;  // Acknowledgements of earlier rounds are equivalent to none.
};

std::vector<CalleeAcks> CollectCalleeAcks(const Dataset& dataset, const std::string& name) {
  std::vector<CalleeAcks> callees;
  for (const std::string& callee : dataset.spec->services.at(name).calls) {
    int64_t first = dataset.service(callee).round.number + 1;
    for (const auto& [node, record] : dataset.service(callee).nodes) {
      if (record.withdrawal && !record.is_withdrawal_complete())
        first = std::min(first, record.withdrawal->round);
    }
    callees.push_back({{dataset, callee}, first});
  }
  return callees;
}

struct EquivalenceClass {
  const NodeRecord* first_record;
  std::vector<int64_t> acked_rounds;  // By callee.
  int remaining_copy_count;           // How many more members the reduced snapshot keeps.
  int* omitted_count = nullptr;       // The representative node's entry in `omitted_counts`.
};

ServiceState ReduceService(const Dataset& dataset, const std::string& name) {
  const ServiceState& full = dataset.service(name);
  const std::string target = dataset.GetTarget(name);
  const int max_parallel = dataset.GetMaxParallel(name);
  const std::vector<CalleeAcks> callees = CollectCalleeAcks(dataset, name);
  std::map<std::string_view, std::vector<EquivalenceClass>> classes_by_zone;
  std::vector<int64_t> acked_rounds;
  const auto find_or_add_class = [&](const std::string& node, const NodeRecord& record,
                                     const Presence* presence) -> EquivalenceClass& {
    acked_rounds.clear();
    for (const CalleeAcks& callee : callees) {
      const int64_t round = callee.acks.GetLastAckedRound(MakeNodeId(name, node), presence);
      acked_rounds.push_back(round < callee.first_pending_round ? 0 : round);
    }
    std::vector<EquivalenceClass>& classes = classes_by_zone[record.zone];
    const auto known = std::ranges::find_if(classes, [&](const EquivalenceClass& node_class) {
      return AreEquivalent(*node_class.first_record, record) &&
             node_class.acked_rounds == acked_rounds;
    });
    if (known != classes.end()) return *known;
    return classes.emplace_back(&record, acked_rounds, record.HasLoaded(target) ? 0 : max_parallel);
  };

  ServiceState reduced{.round = full.round};
  size_t present_count = 0;
  full.ForEachNode(
      [&](const std::string& node, const NodeRecord& record, const Presence* presence) {
        present_count += presence ? 1 : 0;
        if (presence && IsNodeIdle(record, *presence, target) && node != full.round.collector) {
          EquivalenceClass& node_class = find_or_add_class(node, record, presence);
          if (node_class.omitted_count) return void(++*node_class.omitted_count);
          if (node_class.remaining_copy_count-- == 0)
            node_class.omitted_count = &reduced.omitted_counts[node];
        }
        reduced.nodes.emplace_hint(reduced.nodes.end(), node, record);
        if (presence) reduced.present.emplace_hint(reduced.present.end(), node, *presence);
      });
  // An agent is present without a record if that was deleted manually.
  if (present_count < full.present.size()) reduced.present = full.present;
  std::erase_if(reduced.omitted_counts, [](const auto& entry) { return entry.second == 0; });
  return reduced;
}

// Returns nullopt if no reduction is possible.
std::optional<Dataset> ReduceDataset(const Dataset& full) {
  Dataset reduced{.spec = full.spec,
                  .rollouts = full.rollouts,
                  .gateways = full.gateways,
                  .split = full.split,
                  .slot_quota = full.slot_quota};
  bool is_reduced = false;
  for (const auto& [name, unused] : full.spec->services) {
    if (!FindRenamedNodes(full.service(name)).empty()) return std::nullopt;
    const ServiceState& service = reduced.services[name] = ReduceService(full, name);
    is_reduced = is_reduced || !service.omitted_counts.empty();
  }
  return is_reduced && !NeedsPeerPlans(full) ? std::optional(std::move(reduced)) : std::nullopt;
}

// True if `desired` is also correct for the nodes that `reduced` omits. False if it has events,
// whose node lists could be incomplete.
bool IsValidForOmittedNodes(const Dataset& reduced, const DatasetUpdate& desired) {
  if (!desired.new_events.empty() || desired.rollouts != reduced.rollouts) return false;
  return std::ranges::all_of(reduced.services, [&](const auto& entry) {
    const ServiceState& before = entry.second;
    const ServiceState& after = desired.service(entry.first);
    return std::ranges::all_of(before.omitted_counts, [&](const auto& node) {
      return after.nodes.contains(node.first) &&
             before.nodes.at(node.first) == after.nodes.at(node.first);
    });
  });
}

}  // namespace

Decision ReconcileReduced(const Snapshot& snapshot) {
  if (const std::optional<Dataset> reduced = ReduceDataset(snapshot.dataset)) {
    Decision decision = Reconcile({*reduced, snapshot.overlapping, snapshot.clock, snapshot.memory,
                                   snapshot.checks, snapshot.assessment});
    for (auto& [name, service] : decision.desired.services) {
      if (service.omitted_counts.empty()) continue;
      for (const auto& [node, record] : reduced->service(name).nodes) {
        if (!service.nodes.contains(node)) service.removed_nodes.insert(node);
      }
    }
    if (IsValidForOmittedNodes(*reduced, decision.desired)) return decision;
  }
  return Reconcile(snapshot);
}

}  // namespace lockstep
