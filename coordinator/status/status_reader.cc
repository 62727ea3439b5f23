#include "coordinator/status/status_reader.h"

#include "common/storage/paths.h"
#include "common/zookeeper/lock_queue.h"

namespace lockstep {
namespace {

std::vector<std::string> ListElectionCandidates(const FleetMirror& mirror,
                                                const std::string& election) {
  const std::set<std::string>& candidates = mirror.znodes().GetChildren(election);
  return zk::SortContenders({candidates.begin(), candidates.end()});
}

// The leader first.
std::vector<std::string> ListCoordinators(const FleetMirror& mirror) {
  std::vector<std::string> names = ListElectionCandidates(mirror, std::string(paths::kElection));
  for (std::string& name : names) name = mirror.GetText(paths::BuildPath(paths::kElection, name));
  return names;
}

// Returns only locks with a holder or a waiter.
std::vector<LockStatus> ReadLockStatuses(const FleetMirror& mirror,
                                         const std::optional<std::string>& dataset) {
  std::vector<LockStatus> locks;
  const std::optional<Spec>& spec = mirror.dataset(dataset.value_or("")).spec;
  for (const std::string& lock : mirror.znodes().GetChildren(std::string(paths::kLocks))) {
    if (dataset && !(spec && spec->services.contains(lock))) continue;
    std::map<std::string, std::string> descriptions;
    for (const std::string& contender :
         mirror.znodes().GetChildren(paths::BuildPath(paths::kLocks, lock))) {
      descriptions[contender] = mirror.GetText(paths::BuildPath(paths::kLocks, lock, contender));
    }
    LockStatus summary = SummarizeLock(mirror.fleet(), lock, descriptions);
    if (!summary.holders.empty() || !summary.waiters.empty()) locks.push_back(std::move(summary));
  }
  return locks;
}

}  // namespace

void SubscribeToStatus(FleetMirror& mirror, const std::optional<std::string>& dataset,
                       ReadPurpose purpose) {
  const auto subscribe = [&](std::string_view root, int depth, bool read_leaves = true) {
    mirror.znodes().Subscribe(
        std::string(root), read_leaves ? depth : depth - 1,
        read_leaves ? zk::Mirror::LeafMode::kDataOnly : zk::Mirror::LeafMode::kChildNames);
  };
  const auto subscribe_per_dataset = [&](std::string_view root, int depth,
                                         bool read_leaves = true) {
    if (!dataset) return subscribe(root, depth, read_leaves);
    subscribe(paths::BuildPath(root, *dataset), depth - 1, read_leaves);
  };
  const bool is_display = purpose == ReadPurpose::kDisplay;
  subscribe(paths::kElection, 1);
  // Other datasets may share a service.
  subscribe(paths::kSpecs, 1);
  subscribe(paths::kRollouts, 1);
  subscribe(paths::kLocks, 2, /*read_leaves=*/is_display);
  subscribe_per_dataset(paths::kEmbeddedElections, 2, /*read_leaves=*/false);
  subscribe_per_dataset(paths::kNodes, 3);
  if (purpose != ReadPurpose::kForecast) subscribe_per_dataset(paths::kPresence, 3);
  subscribe_per_dataset(paths::kGateways, 2);
  // Route pages, splits and slot quotas are read only to detect corruption, which stops the leader.
  subscribe_per_dataset(paths::kRoutes, 3, /*read_leaves=*/is_display);
  subscribe_per_dataset(paths::kSplits, 1);
  subscribe_per_dataset(paths::kSlotQuotas, 1);
}

std::string GetLeaderName(const FleetMirror& mirror, const std::string& dataset) {
  const std::optional<Spec>& spec = mirror.dataset(dataset).spec;
  if (!spec || !spec->queue_order) {
    const std::vector<std::string> coordinators = ListCoordinators(mirror);
    return coordinators.empty() ? "" : coordinators.front();
  }
  const auto agents = ListElectionCandidates(mirror, paths::GetElectionPath(dataset));
  if (agents.empty()) return "";
  return MakeNodeId(spec->services.begin()->first, std::string(zk::GetContenderOwner(agents[0])));
}

DatasetStatus ReadDatasetStatus(const FleetMirror& mirror, const std::string& name,
                                WallTime wall_time) {
  const bool has_spec = mirror.dataset(name).spec.has_value();
  return SummarizeDataset(mirror.fleet(), name,
                          {has_spec ? mirror.GetOverlappingDatasets(name) : OverlappingDatasets(),
                           wall_time, GetLeaderName(mirror, name)});
}

FleetStatus ReadFleetStatus(const FleetMirror& mirror, const std::optional<std::string>& dataset,
                            WallTime wall_time) {
  FleetStatus status{.coordinators = ListCoordinators(mirror),
                     .locks = ReadLockStatuses(mirror, dataset)};
  for (const std::string& name :
       dataset ? std::set{*dataset} : mirror.znodes().GetChildren(std::string(paths::kSpecs))) {
    if (!mirror.dataset(name).spec && mirror.dataset(name).corrupt_znodes.empty()) continue;
    try {
      status.datasets.push_back(ReadDatasetStatus(mirror, name, wall_time));
    } catch (const std::exception& error) {
      // Inconsistent records in one dataset must not hide the other datasets.
      DatasetStatus& corrupt = status.datasets.emplace_back(name, DatasetState::kCorrupt);
      corrupt.blockers = {
          MakeBlocker(BlockerReason::kInconsistentRecords, corrupt, {}, {error.what()})};
    }
  }
  return status;
}

}  // namespace lockstep
