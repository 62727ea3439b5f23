#include "common/scheduler/fleet_counts.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <ranges>

namespace lockstep {
namespace {

// With this many nodes expected in a caller's subscribed pages, the probability that there are none
// is below 1e-13.
constexpr int kReservedNodesPerSubset = 32;

constexpr CanaryStep kFirstNodeStep{.to = {.nodes = 1}};

int FindNameIndex(const std::vector<std::string>& names, const std::string& name) {
  return static_cast<int>(std::ranges::find(names, name) - names.begin());
}

std::vector<std::string> ListVersionsInUse(const Dataset& dataset) {
  std::vector<std::string> versions{dataset.rollouts.target()};
  const auto add_version = [&](const std::string& version) {
    if (!version.empty() && !std::ranges::contains(versions, version)) versions.push_back(version);
  };
  for (const auto& [name, unused] : dataset.spec->services) {
    for (const auto& [node, record] : dataset.service(name).nodes) {
      if (record.phase != Phase::kClosed) add_version(record.version);
      add_version(record.allowed_version);
    }
  }
  return versions;
}

struct WeightedNode {
  const NodeRecord& record;
  bool present;
  int weight;

  void AddTo(int& count, bool condition = true) const { count += condition ? weight : 0; }
};

void CountNodeAvailability(const WeightedNode& node, const FleetCounts& fleet_counts,
                           ServiceCounts& counts) {
  const NodeRecord& record = node.record;
  for (size_t version = 0; version < fleet_counts.versions.size(); ++version) {
    const std::string& label = fleet_counts.versions[version];
    if (label.empty() || !record.MayHaveRequestsOn(label)) continue;
    VersionCounts& version_counts = counts.by_version[version];
    node.AddTo(
        node.present ? version_counts.undrained_count : version_counts.absent_undrained_count,
        node.present || !record.lost);
    if (record.version != label) continue;
    const Availability availability = GetAvailability(record, node.present);
    node.AddTo(version_counts.serving_count, availability == Availability::kServing);
    node.AddTo(version_counts.unhealthy_count,
               availability == Availability::kUnhealthy && node.present);
    node.AddTo(version_counts.absent_count, availability == Availability::kAbsent);
    node.AddTo(version_counts.lost_count, availability == Availability::kLost);
  }
}

// Returns true if `node` could be granted a slot.
bool CountProgress(const WeightedNode& node, const std::string& target, ServiceCounts& counts) {
  const NodeRecord& record = node.record;
  const bool present = node.present;
  const bool excluded = (record.lost && !present) || record.IsExcluded();
  const bool staged = present && record.staged == target;
  const bool done = record.HasLoaded(target);
  const bool on_target = done || (record.slot && record.fallback_version.empty());
  node.AddTo(excluded ? counts.excluded_count : counts.absent_count,
             excluded || !present || record.unavailable);
  counts.any_node_has_target = counts.any_node_has_target || staged || on_target;
  node.AddTo(counts.budget.slot_count, record.slot.has_value());
  node.AddTo(counts.opening_count, present && record.is_opening());
  node.AddTo(counts.closing_count, present && record.is_closing());
  node.AddTo(counts.done_count, done);
  node.AddTo(counts.canary_count, on_target && (!excluded || record.slot));
  if (done || target.empty() || excluded || record.failure) return false;
  node.AddTo(counts.remaining_count);
  if (!present || !record.IsAwaitingSlot()) return false;
  node.AddTo(counts.awaiting_repair_count, record.dirty);
  node.AddTo(counts.fetching_count, !staged);
  return record.CanSwapTo(target);
}

std::optional<std::string> FindActiveZone(const ServiceState& service) {
  for (const auto& [node, record] : service.nodes) {
    if (record.slot || (record.is_opening() && service.present.contains(node))) return record.zone;
  }
  return std::nullopt;
}

}  // namespace

std::vector<double> FleetCounts::ComputeShares(AbsentAs absent_as) const {
  std::vector<double> shares(versions.size(), 1.0);
  for (size_t version = 0; version < versions.size(); ++version) {
    bool has_any_artifact = false;
    for (const ServiceCounts& counts : services) {
      const VersionCounts& version_counts = counts.by_version[version];
      if (version_counts.lacks_artifact) continue;
      has_any_artifact = true;
      shares[version] =
          std::min(shares[version], counts.ToFraction(version_counts.CountServing(absent_as)));
    }
    if (!has_any_artifact) shares[version] = 0;
  }
  return shares;
}

double FleetCounts::ComputeCapacity(AbsentAs absent_as) const {
  const std::vector<double> shares = ComputeShares(absent_as);
  return std::accumulate(shares.begin(), shares.end(), 0.0);
}

CandidateKind FleetCounts::GetCandidateKind(const NodeRecord& record) const {
  if (!record.is_in_service() && !record.is_unhealthy()) return {};
  return {FindNameIndex(versions, record.version), record.is_unhealthy()};
}

int& ServiceCounts::GetCandidateCounter(CandidateKind kind) {
  if (kind.version == kNoVersion) return closed_candidate_count;
  return kind.is_unhealthy ? by_version[kind.version].unhealthy_candidate_count
                           : by_version[kind.version].candidate_count;
}

int ServiceCounts::CountUnhealthyCandidates() const {
  return std::ranges::fold_left(
      by_version | std::views::transform(&VersionCounts::unhealthy_candidate_count), 0,
      std::plus{});
}

void ServiceCounts::SetStepQuota(const CanaryStep* step) {
  step_quota = kNoLimit;
  if (!step || step->is_full_rollout()) return;
  step_quota =
      std::max(1, std::min(step->to.Resolve(node_count), node_count - excluded_count - 1)) -
      canary_count;
}

FleetCounts CountNodes(const Dataset& dataset, const OverlappingDatasets& overlapping,
                       Candidates* candidates) {
  FleetCounts fleet_counts{.versions = ListVersionsInUse(dataset),
                           .floor = dataset.GetCapacityFloor()};
  const std::vector<std::string> order = SortCallersFirst(*dataset.spec);
  fleet_counts.services.resize(order.size());
  for (int index = 0; index < std::ssize(order); ++index) {
    const std::string& name = order[index];
    const ServiceState& service = dataset.service(name);
    const std::string target = dataset.GetTarget(name);
    ServiceCounts& counts = fleet_counts.services[index];
    counts.service = name;
    counts.node_count = service.size();
    counts.budget.max_parallel = dataset.GetMaxParallel(name);
    if (const Paging paging = service.round.paging;
        paging.subscribed_page_count < paging.page_count) {
      counts.min_count_for_absent_caller =
          kReservedNodesPerSubset * paging.page_count / paging.subscribed_page_count;
    }
    for (const std::string& callee : dataset.spec->services.at(name).calls) {
      std::vector<int>& callers = fleet_counts.services[FindNameIndex(order, callee)].callers;
      callers.push_back(index);
      std::ranges::copy_if(counts.callers, std::back_inserter(callers),
                           [&](int caller) { return !std::ranges::contains(callers, caller); });
    }
    for (const std::string& version : fleet_counts.versions) {
      counts.by_version.push_back(
          {.lacks_artifact = dataset.rollouts.LacksArtifact(version, name)});
    }

    const ExternalSlotUsage slot_usage = overlapping.GetSlotUsage(name);
    counts.zone = slot_usage.zone ? slot_usage.zone : FindActiveZone(service);
    for (const auto& [node, record] : service.nodes) {
      const bool present = service.present.contains(node);
      const WeightedNode weighted_node{record, present, service.GetRepresentedNodeCount(node)};
      CountNodeAvailability(weighted_node, fleet_counts, counts);
      if (present && record.is_opening() && record.version != target)
        fleet_counts.old_version_opening = true;
      if (!CountProgress(weighted_node, target, counts)) continue;
      const CandidateKind kind = fleet_counts.GetCandidateKind(record);
      weighted_node.AddTo(counts.IsZoneAllowed(record.zone) ? counts.GetCandidateCounter(kind)
                                                            : counts.other_zone_count);
      if (candidates) candidates->Add(index, kind, node, record);
    }
    counts.budget.other_holder_count = counts.opening_count + slot_usage.total_count();
    if (!dataset.rollouts.is_rolling_back()) counts.awaiting_repair_count = 0;
    counts.SetStepQuota(dataset.LimitsSlotsForAnalysis() ? &kFirstNodeStep
                                                         : dataset.current_step());
  }
  return fleet_counts;
}

void Candidates::Add(int service_index, CandidateKind kind, const std::string& node,
                     const NodeRecord& record) {
  Queue& queue = queues_[{service_index, kind}][record.zone];
  queue.emplace_hint(queue.end(), !record.dirty, record.recent_abort, node);
}

std::string Candidates::TakeNext(FleetCounts& fleet_counts, int service_index, CandidateKind kind) {
  ServiceCounts& counts = fleet_counts.services[service_index];
  QueuesByZone& zones = queues_.at({service_index, kind});
  if (!counts.zone) counts.zone = zones.begin()->first;
  Queue& queue = zones.at(*counts.zone);
  std::string node = std::get<std::string>(std::move(queue.extract(queue.begin()).value()));
  if (queue.empty()) zones.erase(*counts.zone);
  UpdateCandidateCounts(counts, service_index);
  return node;
}

void Candidates::ReleaseZone(FleetCounts& fleet_counts, int service_index) const {
  fleet_counts.services[service_index].zone.reset();
  UpdateCandidateCounts(fleet_counts.services[service_index], service_index);
}

void Candidates::UpdateCandidateCounts(ServiceCounts& counts, int service_index) const {
  counts.other_zone_count = 0;
  for (auto entry = queues_.lower_bound({service_index, CandidateKind{}});
       entry != queues_.end() && entry->first.first == service_index; ++entry) {
    int& candidate_count = counts.GetCandidateCounter(entry->first.second) = 0;
    for (const auto& [zone, queue] : entry->second) {
      (counts.IsZoneAllowed(zone) ? candidate_count : counts.other_zone_count) +=
          static_cast<int>(queue.size());
    }
  }
}

VersionShares ComputeTrafficShares(const FleetCounts& fleet_counts) {
  const std::vector<double> shares = fleet_counts.ComputeShares(
      fleet_counts.ComputeCapacity() > 0 ? AbsentAs::kDown : AbsentAs::kServing);
  VersionShares split;
  for (size_t version = 0; version < shares.size(); ++version) {
    if (shares[version] > 0) split[fleet_counts.versions[version]] = shares[version];
  }
  return split;
}

std::set<std::string> FindAvailableServices(const FleetCounts& fleet_counts) {
  std::set<std::string> services;
  for (size_t version = 0; version < fleet_counts.versions.size(); ++version) {
    std::set<int> unavailable;
    for (const auto& [index, counts] : std::views::enumerate(fleet_counts.services)) {
      const VersionCounts& version_counts = counts.by_version[version];
      if (version_counts.CountServing(AbsentAs::kServing) > 0) continue;
      unavailable.insert(static_cast<int>(index));
      if (!version_counts.lacks_artifact) unavailable.insert_range(counts.callers);
    }
    for (const auto& [index, counts] : std::views::enumerate(fleet_counts.services)) {
      if (!unavailable.contains(static_cast<int>(index))) services.insert(counts.service);
    }
  }
  return services;
}

}  // namespace lockstep
