#include "tests/simulation/loops/invariant_checker.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "common/base/text.h"
#include "common/model/routes.h"
#include "common/storage/paths.h"
#include "common/zookeeper/lock_queue.h"
#include "tests/simulation/grants.h"
#include "tests/simulation/invariants.h"
#include "tests/simulation/loops/request_invariants.h"
#include "tests/simulation/loops/simulated_operator.h"

namespace lockstep::sim {
namespace {

// How long a hot swap waits for requests that named the old version (docs/connect.md, Hot swaps).
constexpr Duration kHotSwapWait = std::chrono::seconds(1);

// A rollback during retention takes a few ZooKeeper round trips.
constexpr Duration kMaxRollbackDelay = std::chrono::seconds(1);

int ParseVersionNumber(const std::string& version) {
  return version.empty() ? 0 : std::stoi(version.substr(1));
}

template <typename Record>
void UpdateRecord(std::map<std::string, Record>& records, const std::string& key,
                  const ZnodeTree::Node* node) {
  records.erase(key);
  if (node) records.emplace(key, lockstep::Decode<Record>(node->znode.data));
}

}  // namespace

InvariantChecker::InvariantChecker(SimulatedCluster& cluster) : cluster_(cluster) {
  cluster.ensemble.observer = std::bind_front(&InvariantChecker::OnTransaction, this);
}

void InvariantChecker::Require(bool condition, const std::string& violation) {
  if (!condition) ReportViolation(violation);
}

void InvariantChecker::ReportViolation(const std::string& violation) {
  if (cluster_.violation.empty()) cluster_.violation = violation;
}

void InvariantChecker::OnRestore() {
  const int64_t epoch = stored_.rollouts.epoch;
  stored_ = TreeSnapshot(cluster_.ensemble.tree()).dataset();
  restored_ = awaits_rollout_after_restore_ = true;
  // If the backup has the latest epoch, slow nodes may still be completing the last rollback.
  if (stored_.rollouts.epoch != epoch) rolled_back_to_.clear();
}

bool InvariantChecker::IsResponsive(const Program& program) const {
  const Duration since = std::max(program.disrupted_until, program.host->slow_until);
  return program.instance && program.instance->client.connected() && !program.leaving &&
         cluster_.scheduler.now() > since + cluster_.spec.withdraw_timeout + Duration(500);
}

const NodeRecord* InvariantChecker::FindNodeRecord(const Host& host) const {
  const auto& nodes = stored_.service(host.service).nodes;
  const auto found = nodes.find(host.name);
  return found == nodes.end() ? nullptr : &found->second;
}

void InvariantChecker::ApplyZnodeChange(const std::string& path) {
  const std::vector<std::string> names = Split(path, '/');
  const ZnodeTree::Node* const node = cluster_.ensemble.tree().Find(path);
  if (names.size() == 6 && path.starts_with(paths::kNodes)) {
    auto& nodes = stored_.services[names[4]].nodes;
    const std::optional<Slot> slot = nodes[names[5]].slot;
    UpdateRecord(nodes, names[5], node);
    if (!node || !slot || !slot->started || restored_) return;
    const NodeRecord& record = nodes.at(names[5]);
    // A rollout that starts in the same write clears the failure.
    const bool superseded = stored_.rollouts.epoch != epoch_before_transaction_;
    Require(record.slot || record.failure || record.HasLoaded(slot->version) || superseded,
            "budget: a started swap lost its slot with no failure recorded: " + path);
  } else if (names.size() == 6 && path.starts_with(paths::kPresence)) {
    auto& present = stored_.services[names[4]].present;
    node ? void(present[names[5]]) : void(present.erase(names[5]));
  } else if (names.size() == 4 && path.starts_with(paths::kRollouts)) {
    stored_.rollouts = lockstep::Decode<Rollouts>(node->znode.data);
    const std::optional<Rollout>& active = stored_.rollouts.active;
    if (active && active->rollback) rolled_back_to_ = active->version;
    for (const RolloutResult& result : stored_.rollouts.results) {
      if (result.outcome == Outcome::kFinished) finished_versions_.insert(result.version);
    }
  } else if (names.size() == 4 && path.starts_with(paths::kSpecs)) {
    stored_.spec = cluster_.spec;
  }
}

void InvariantChecker::OnTransaction(const ServerTransaction& transaction,
                                     const std::vector<ZnodeTree::Change>& changes) {
  std::set<std::string> granted_service_paths;
  bool sets_updated_znode = false;
  bool by_leader = false;
  bool is_state_change = false;
  for (const auto& [kind, path] : changes) {
    if (kind == zk::Op::Kind::kCreate && path.starts_with("/updating/") &&
        transaction.session != 0) {
      granted_service_paths.insert(GetParentPath(path));
    }
    sets_updated_znode |= kind == zk::Op::Kind::kSet && path.starts_with(paths::kUpdated);
    by_leader |= path.starts_with(paths::kRoutes) || path.starts_with(paths::kRollouts);
    is_state_change |= path.starts_with(paths::kNodes) || path.starts_with(paths::kRollouts) ||
                       (path.starts_with(paths::kPresence) && kind != zk::Op::Kind::kSet);
  }
  const Dataset before = granted_service_paths.empty() ? Dataset() : stored_;
  epoch_before_transaction_ = stored_.rollouts.epoch;
  for (const ZnodeTree::Change& change : changes) ApplyZnodeChange(change.path);

  for (const std::string& parent_path : granted_service_paths) {
    const std::string service = Split(parent_path, '/').back();
    const size_t slot_count = cluster_.ensemble.tree().Find(parent_path)->children.size();
    ReportViolation(test::CheckMaxParallel(stored_, service, static_cast<int>(slot_count)));
  }
  if (by_leader && transaction.session != 0) CheckWriterIsLeader(transaction);
  // A decision is checked only if its writer had seen the latest change.
  const bool is_writer_current =
      !restored_ && std::ranges::any_of(cluster_.programs, [&](const Program& program) {
        return program.instance && program.instance->client.session_id() == transaction.session &&
               program.instance->client.zxid_at_last_commit() >= last_change_zxid_;
      });
  if (is_writer_current && !granted_service_paths.empty() && !cluster_.spec.queue_order) {
    ReportViolation(test::CheckGrants(before, stored_));
  }
  if (is_writer_current && sets_updated_znode) CheckUpdatedVersion();
  if (is_writer_current && by_leader) CheckStoredRoutes();
  if (!is_state_change) return;
  last_change_zxid_ = transaction.zxid;
  last_change_time_ = cluster_.scheduler.now();
}

void InvariantChecker::CheckWriterIsLeader(const ServerTransaction& transaction) {
  const std::string parent_path = paths::GetElectionPath(cluster_.spec.queue_order ? kDataset : "");
  const std::set<std::string>& names = cluster_.ensemble.tree().Find(parent_path)->children;
  const std::vector<std::string> queue = zk::SortContenders({names.begin(), names.end()});
  Require(
      !queue.empty() &&
          cluster_.ensemble.tree().Find(parent_path + "/" + queue.front())->znode.ephemeral_owner ==
              transaction.session,
      "a deposed leader wrote");
}

void InvariantChecker::CheckStoredRoutes() {
  for (const auto& [name, service] : stored_.services) {
    const std::string parent_path = paths::BuildPath(paths::kRoutes, kDataset, name);
    std::string pages;
    for (const std::string& page : cluster_.ensemble.tree().Find(parent_path)->children) {
      pages += cluster_.ensemble.tree().Find(paths::BuildPath(parent_path, page))->znode.data;
    }
    for (const auto& [node, record] : service.nodes) {
      Require(!record.is_serving() || pages.find('"' + node + '"') != std::string::npos,
              "fail static: the routes have dropped " + MakeNodeId(name, node));
    }
  }
}

void InvariantChecker::CheckCallerRoutes() {
  if (cluster_.scheduler.now() < last_change_time_ + std::chrono::seconds(3)) return;
  for (const Program& caller : cluster_.programs) {
    if (!caller.host || !IsResponsive(caller)) continue;
    // With subset_size 1, a closed caller subscribes to one route page. If that page is empty, the
    // caller keeps its previous routes.
    if (cluster_.spec.subset_size == 1 && !caller.host->service.empty() &&
        caller.host->GetOpenVersion().empty())
      continue;
    for (const auto& [service, routes] : caller.host->routing_config().routes) {
      const ServiceState& callee = stored_.service(service);
      for (const Route& route : routes) {
        const auto record = callee.nodes.find(route.node);
        const RouteEntry expected =
            record == callee.nodes.end()
                ? RouteEntry()
                : MakeRouteEntry(record->second, callee.present.contains(route.node));
        const bool has_versions =
            route.versions.at(kDataset) == expected.version &&
            GetDatasetVersion(route.standby_versions) == expected.standby_version;
        Require(route.state == expected.state &&
                    (expected.state == RouteState::kWithdrawn || has_versions),
                fmt::format("routes: {} has a stale route to {}", caller.name,
                            MakeNodeId(service, route.node)));
      }
    }
  }
}

void InvariantChecker::CheckUpdatedVersion() {
  const std::string& version = stored_.rollouts.updated_version;
  std::set<std::string> services;
  std::vector<test::ObservedNode> nodes;
  for (const Program& program : cluster_.programs) {
    const NodeRecord* const record = program.host ? FindNodeRecord(*program.host) : nullptr;
    if (!record) continue;
    const Host& host = *program.host;
    if (!stored_.service(host.service).present.contains(host.name)) {
      Require(record->lost, "accurate completion: " + host.id() + " is absent but not yet lost");
      continue;
    }
    services.insert(host.service);
    const bool is_open_or_exempt =
        host.GetOpenVersion() == version || !IsResponsive(program) || host.state.dirty;
    nodes.push_back({host.service, host.name});
    // Does not use is_serving(), because the write that sets /updated may also begin to drain this
    // node.
    if (record->phase == Phase::kServing && !record->slot && is_open_or_exempt)
      nodes.back().version = record->version;
  }
  ReportViolation(test::CheckUpdatedVersion(version, nodes));
  Require(services.size() == cluster_.spec.services.size(),
          "accurate completion: a service has no node");
}

void InvariantChecker::AfterEvent() {
  bool has_gate_changed = false;
  for (const Program& program : cluster_.programs) {
    if (program.host && is_downtime_forbidden_) CheckNoDowntime(*program.host);
    if (!program.host || program.host->service.empty()) continue;
    const Host& host = *program.host;
    HostObservation& observed = observations_[&host];
    const bool is_hot_and_open = cluster_.uses_hot_swaps && host.routing_config().gate.open;
    if (is_hot_and_open && host.GetOpenVersion().empty()) {
      observed.unversioned_gate_times.try_emplace(host.routing_configs.rbegin()->first,
                                                  cluster_.scheduler.now());
    }
    CheckSymlinkAndLoadedVersion(host, observed);
    if (host.current != observed.current && !host.current.empty()) {
      const auto& active = stored_.rollouts.active;
      const bool is_rollback = (active && active->rollback) || host.current == rolled_back_to_;
      Require(!awaits_rollout_after_restore_ || is_rollback ||
                  ParseVersionNumber(host.current) >= ParseVersionNumber(host.state.version) ||
                  observed.may_finish_earlier_swap,
              fmt::format("{} reverted to {} without a request", host.id(), host.current));
      observed.current = host.current;
    }
    observed.may_finish_earlier_swap =
        host.state.dirty && (observed.may_finish_earlier_swap || !awaits_rollout_after_restore_);
    if (!bad_version_.empty()) CheckRollback(host, observed);
    has_gate_changed = ObserveGate(program, observed) || has_gate_changed;
  }
  if (has_gate_changed && !restored_) CheckPairing();
  if (cluster_.uses_blue_green_swaps) CheckRequests();
  CheckStableVersion();
}

void InvariantChecker::CheckRequests() {
  uint64_t change_count = 0;
  for (const auto& [address, host] : cluster_.hosts)
    change_count += host.routing_configs.rbegin()->first + host.load_hook_count;
  // Only a new routing configuration or a load can violate these invariants.
  if (std::exchange(checked_change_count_, change_count) == change_count) return;
  for (const auto& [address, host] : cluster_.hosts) ReportViolation(CheckVersionIsolation(host));
  if (are_failed_requests_forbidden_)
    ReportViolation(CheckRequestsSucceed(cluster_.spec, cluster_.hosts));
}

// Returns true if the gate admits other versions than at the previous call.
bool InvariantChecker::ObserveGate(const Program& program, HostObservation& observed) {
  const auto& [sequence, config] = *program.host->routing_configs.rbegin();
  if (std::exchange(observed.sequence, sequence) == sequence) return false;
  const std::set<std::string> versions = ListGateVersions(config.gate);
  // During a hot swap the gate is open with no version, which is not a closure.
  if (versions.contains("")) return false;
  const std::set<std::string> previous_versions = std::exchange(observed.open_versions, versions);
  const NodeRecord* const record = FindNodeRecord(*program.host);
  for (const std::string& version : previous_versions) {
    if (!config.gate.open) {
      CheckClosing(program, version);
    } else if (!versions.contains(version) && record && record->allowed_standby == version) {
      unplanned_closures_.emplace(program.host->service, version);  // The standby has failed.
    }
  }
  return previous_versions != versions;
}

void InvariantChecker::ExpectRollbackWithoutLoad(const std::string& bad_version) {
  bad_version_ = bad_version;
  rollback_time_ = cluster_.scheduler.now();
  for (auto& [host, observed] : observations_) {
    observed.load_hook_count_before_rollback = host->load_hook_count;
    observed.has_applied_rollback = false;
  }
}

void InvariantChecker::CheckRollback(const Host& host, HostObservation& observed) {
  if (host.load_hook_count != observed.load_hook_count_before_rollback)
    ReportViolation("rollback: " + host.id() + " ran its load hook during retention");
  if (!cluster_.CanAllNodesLoadStandby()) return;
  if (GetUnpinnedShare(host.routing_config().gate, bad_version_) == 0) {
    observed.has_applied_rollback = true;
  } else if (observed.has_applied_rollback ||
             cluster_.scheduler.now() > rollback_time_ + kMaxRollbackDelay) {
    ReportViolation(
        fmt::format("rollback: {} sends unpinned requests to {}", host.id(), bad_version_));
  }
}

void InvariantChecker::CheckStableVersion() {
  const std::string stable = stored_.rollouts.stable();
  if (stable.empty()) return;
  if (!finished_versions_.contains(stable))
    Require(false, "stable version: stable is " + stable + ", which never finished");
  if (!cluster_.fault_settings.deleted_sources.contains(stable)) return;
  for (const auto& [service, unused] : cluster_.spec.services) {
    const bool is_on_disk = std::ranges::any_of(cluster_.hosts, [&](const auto& host) {
      return host.second.service == service && host.second.HasIntactVersion(stable);
    });
    Require(is_on_disk, fmt::format("stable version: stable is {}, which no node of {} can get",
                                    stable, service));
  }
}

void InvariantChecker::CheckNoDowntime(const Host& host) {
  Require(host.service.empty() || (host.routing_config().gate.open && host.drain_hook_count == 0),
          "full capacity: " + host.id() + " closed, or ran its drain hook");
  for (const auto& [dataset, shares] : host.routing_config().shares) {
    const double capacity = std::ranges::fold_left(shares | std::views::values, 0.0, std::plus());
    Require(cluster_.uses_hot_swaps || std::abs(capacity - 1) < 1e-6,
            fmt::format("full capacity: the traffic shares add up to {}", capacity));
  }
  for (const auto& [service, routes] : host.routing_config().routes) {
    for (const Route& route : routes) {
      Require(route.state == RouteState::kServing,
              fmt::format("full capacity: {} stopped routing to {}", host.id(), route.node));
    }
  }
}

bool InvariantChecker::HasHotSwapWaitExpired(const HostObservation& observed,
                                             uint64_t sequence) const {
  const auto swap_start = observed.unversioned_gate_times.upper_bound(sequence);
  return swap_start != observed.unversioned_gate_times.end() &&
         cluster_.scheduler.now() >= swap_start->second + kHotSwapWait;
}

void InvariantChecker::CheckSymlinkAndLoadedVersion(const Host& host,
                                                    const HostObservation& observed) {
  if (!host.current.empty() && std::ranges::count(host.versions, host.current) == 0) {
    Require(false, "data integrity: `current` is a dangling symlink on " + host.id());
  }
  for (const auto& [sequence, config] : host.routing_configs) {
    for (const std::string& version : ListGateVersions(config.gate)) {
      const std::optional<LoadState> state = host.GetLoadState(version);
      if (state == LoadState::kLoaded) continue;
      // A hot swap admits requests that name no version, and does not wait for slow ones that did.
      if (cluster_.uses_hot_swaps && (version.empty() || HasHotSwapWaitExpired(observed, sequence)))
        continue;
      // A foreign node opens on its local state, which is harmless while no route leads to it.
      const NodeRecord* const record = FindNodeRecord(host);
      if (state == LoadState::kWrongContent && !(record && record->is_in_service())) continue;
      ReportViolation(fmt::format(
          "one version: {} has requests on {}, which {}", host.id(), version,
          state == LoadState::kWrongContent ? "has the wrong content" : "is not loaded"));
    }
  }
}

void InvariantChecker::CheckClosing(const Program& program, const std::string& version) {
  const Host& host = *program.host;
  const NodeRecord* const record = FindNodeRecord(host);
  if (program.instance && !program.instance->ever_connected && !program.leaving) {
    Require(!host.state.is_open() || host.is_data_lost,
            "fail static: " + host.id() + " closed with no ZooKeeper");
  }
  if (!record || !record->has_in_place_slot() || !record->has_started_slot()) {
    unplanned_closures_.emplace(host.service, version);
    return;
  }
  // A hot swap has no withdrawal, and closes the node only if it fails.
  if (restored_ || (cluster_.uses_hot_swaps && record->slot->mode == SwapMode::kHot)) return;
  std::vector<test::ObservedCaller> callers;
  for (const Program& caller : cluster_.programs) {
    if (!caller.host || !IsResponsive(caller)) continue;
    for (const auto& [sequence, config] : caller.host->routing_configs) {
      const auto routes = config.routes.find(host.service);
      if (routes == config.routes.end()) continue;
      const bool has_route = std::ranges::any_of(routes->second, [&](const Route& route) {
        return route.node == host.name && route.state != RouteState::kWithdrawn;
      });
      if (!has_route) continue;
      if (caller.host->service.empty()) {
        callers.push_back({caller.name});
        continue;
      }
      for (const std::string& caller_version : ListGateVersions(config.gate))
        callers.push_back({caller.name, caller_version});
    }
  }
  ReportViolation(test::CheckWithdrawal({host.service, host.name, version}, callers));
}

void InvariantChecker::CheckPairing() {
  test::ServiceVersions served(unplanned_closures_.begin(), unplanned_closures_.end());
  std::vector<test::ObservedNode> callers;
  for (const Program& program : cluster_.programs) {
    if (!program.host || program.host->GetOpenVersion().empty()) continue;
    const Host& host = *program.host;
    for (const std::string& version : observations_[&host].open_versions) {
      served.emplace(host.service, version);
      if (IsResponsive(program)) callers.push_back({host.service, host.name, version});
    }
  }
  ReportViolation(test::CheckPairing(cluster_.spec, callers, served));
}

}  // namespace lockstep::sim
