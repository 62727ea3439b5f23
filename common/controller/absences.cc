#include "common/controller/absences.h"

#include <fmt/core.h>

#include <string_view>
#include <utility>

#include "common/base/text.h"

namespace lockstep {
namespace {

// Removing such a node would erase the failure, or the capacity loss, that stops the rollout.
bool IsAffectedByRollout(const NodeRecord& record, const std::optional<Rollout>& active) {
  return record.slot || (active && (record.failure ||
                                    (!active->rollback && record.HasAttempted(active->version))));
}

void UpdateLostAfterSwapCount(const std::string& service, const NodeRecord& record,
                              Rollouts& rollouts) {
  std::optional<Rollout>& active = rollouts.active;
  if (!active || active->rollback || record.drained || record.failure) return;
  active->nodes_lost_after_swap[service] += record.HasAttempted(active->version) ? 1 : -1;
}

void MarkNodeLost(const std::string& service, NodeRecord& record, Dataset& dataset) {
  record.lost = true;
  const std::string target = dataset.rollouts.target();
  if (dataset.current_step() && record.HasLoaded(target) && !record.drained && !record.failure &&
      !record.leaving) {
    record.failure = {target,
                      fmt::format("it was absent as a canary for longer than absent_grace ({})",
                                  FormatDuration(dataset.spec->absent_grace))};
  }
  // A node that still has its slot will fail at swap_timeout.
  if (!record.slot) UpdateLostAfterSwapCount(service, record, dataset.rollouts);
}

// `directory` is "ID:HOST:INODE". Returns the ID and the inode.
std::pair<std::string_view, std::string_view> GetDirectoryKey(std::string_view directory) {
  return {directory.substr(0, directory.find(':')), directory.substr(directory.rfind(':') + 1)};
}

// The clone of a machine has the same ID and inode, but another address and usually host name.
bool IsSameMachine(const NodeRecord& first, const NodeRecord& second) {
  return first.address.empty() || second.address.empty()
             ? first.data_directory_id == second.data_directory_id
             : first.address == second.address;
}

}  // namespace

void UpdateLostNodes(Dataset& dataset, ConditionTimers& timers) {
  for (auto& [name, service] : dataset.services) {
    for (auto& [node, record] : service.nodes) {
      if (service.present.contains(node)) {
        record.lost = false;
      } else if (!record.lost && timers.HasElapsed({TimerKind::kNodeAbsent, MakeNodeId(name, node)},
                                                   dataset.spec->absent_grace)) {
        MarkNodeLost(name, record, dataset);
      }
    }
  }
}

void RemoveDepartedNodes(DatasetUpdate& dataset) {
  std::vector<std::string> departed_canaries;
  for (auto& entry : dataset.services) {
    std::erase_if(entry.second.nodes, [&](const auto& node) {
      const NodeRecord& record = node.second;
      if (!record.leaving || record.phase == Phase::kServing ||
          entry.second.present.contains(node.first) ||
          (record.failure && dataset.rollouts.active)) {
        return false;
      }
      UpdateLostAfterSwapCount(entry.first, record, dataset.rollouts);
      if (dataset.current_step() && record.HasAttempted(dataset.rollouts.target()))
        departed_canaries.push_back(MakeNodeId(entry.first, node.first));
      return true;
    });
  }
  if (departed_canaries.empty()) return;
  dataset.AddEvent(EventKind::kNode,
                   FormatTruncatedList(departed_canaries) + " left the fleet as a canary",
                   departed_canaries);
}

void RemoveExpiredNodes(DatasetUpdate& dataset, ConditionTimers& timers) {
  const std::optional<Duration> limit = dataset.spec->forget_after;
  if (!limit) return;
  std::vector<std::string> removed_ids;
  for (auto& entry : dataset.services) {
    ServiceState& service = entry.second;
    // With no agent connected, callers have no routes other than these.
    if (service.present.empty()) continue;
    std::erase_if(service.nodes, [&](const auto& node) {
      const NodeRecord& record = node.second;
      if (service.present.contains(node.first)) return false;
      const std::string id = MakeNodeId(entry.first, node.first);
      const bool is_expired = timers.HasElapsed({TimerKind::kNodeExpiry, id}, *limit) &&
                              record.lost && !record.drained &&
                              !IsAffectedByRollout(record, dataset.rollouts.active);
      if (is_expired) removed_ids.push_back(id);
      return is_expired;
    });
  }
  if (removed_ids.empty()) return;
  dataset.AddEvent(EventKind::kNode,
                   fmt::format("removed {}, absent for longer than forget_after ({})",
                               FormatTruncatedList(removed_ids), FormatDuration(*limit)),
                   removed_ids);
}

void RetainAbsentGateways(Dataset& dataset, ConditionTimers& timers,
                          std::map<std::string, Presence>& known_gateways) {
  std::erase_if(known_gateways, [&](const auto& gateway) {
    return dataset.gateways.contains(gateway.first) ||
           timers.HasElapsed({TimerKind::kGatewayAbsent, gateway.first},
                             dataset.spec->absent_grace);
  });
  for (auto& [name, gateway] : known_gateways) gateway.connected = false;
  known_gateways.insert(dataset.gateways.begin(), dataset.gateways.end());
  dataset.gateways = known_gateways;
}

std::map<std::string, std::string> FindRenamedNodes(const ServiceState& service) {
  std::multimap<std::pair<std::string_view, std::string_view>, const std::string*> absent_nodes;
  service.ForEachNode(
      [&](const std::string& node, const NodeRecord& record, const Presence* presence) {
        if (!presence && !record.data_directory_id.empty())
          absent_nodes.emplace(GetDirectoryKey(record.data_directory_id), &node);
      });
  std::map<std::string, std::string> new_names;
  if (absent_nodes.empty()) return new_names;
  for (const auto& [node, record] : service.nodes) {
    const auto [first, last] = absent_nodes.equal_range(GetDirectoryKey(record.data_directory_id));
    if (first == last || !service.present.contains(node)) continue;
    for (auto entry = first; entry != last; ++entry) {
      if (IsSameMachine(service.nodes.at(*entry->second), record)) new_names[*entry->second] = node;
    }
  }
  return new_names;
}

void RemoveRenamedNodes(DatasetUpdate& dataset) {
  for (auto& [name, service] : dataset.services) {
    for (const auto& [old_name, new_name] : FindRenamedNodes(service)) {
      NodeRecord& record = service.nodes.at(new_name);
      if (!record.drained) record.drained = service.nodes.at(old_name).drained;
      service.nodes.erase(old_name);
      const std::vector ids{MakeNodeId(name, old_name), MakeNodeId(name, new_name)};
      dataset.AddEvent(EventKind::kNode, fmt::format("{} is now {}", ids[0], ids[1]), ids);
    }
  }
}

}  // namespace lockstep
