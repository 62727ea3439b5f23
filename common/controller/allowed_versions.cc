#include "common/controller/allowed_versions.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "common/model/routes.h"

namespace lockstep {
namespace {

struct ServedVersions {
  bool has_nodes = false;
  std::set<std::string> confirmed;  // Served by a present node.
  std::set<std::string> possible;  // Also by absent nodes, and by slot holders that are still open.
};

// Decides what the nodes of one service may serve, given what its callees serve. Opening needs
// `confirmed` callees and staying open only `possible` ones, so an absence changes nothing.
class PairingRules {
 public:
  PairingRules(const Dataset& dataset, const std::string& service,
               const std::map<std::string, ServedVersions>& served_by_service,
               const std::set<std::string>& closing_versions)
      : dataset_(dataset),
        service_(service),
        served_by_service_(served_by_service),
        closing_versions_(closing_versions) {}

  void UpdateNode(NodeRecord& record) {
    record.allowed_standby = IsStandbyAllowed(record) ? record.standby.version : "";
    const std::string& next = record.fallback_version.empty() ? target_ : record.fallback_version;
    const bool can_open_next = record.fallback_version.empty() ? can_open_target_ : CanOpen(next);
    if (record.drained) {
      record.allowed_version.clear();
    } else if (record.has_in_place_slot()) {
      record.allowed_version = can_open_next ? next : "";
    } else if (record.is_allowed_to_serve()) {
      if (MustClose(record)) record.allowed_version.clear();
    } else {
      // A node whose withdrawal is complete may already have closed, so it must finish closing. So
      // must one that is to open on its standby.
      const bool is_closing =
          record.leaving || (record.phase == Phase::kServing &&
                             (record.is_withdrawal_complete() || record.version != next));
      const bool may_open =
          can_open_next && record.HasLoaded(next) && !record.failure && !is_closing;
      record.allowed_version = may_open ? next : "";
    }
  }

  [[nodiscard]] ServedVersions CollectServedVersions() const {
    const ServiceState& service = dataset_.service(service_);
    ServedVersions versions{.has_nodes = !service.nodes.empty()};
    for (const auto& [node, record] : service.nodes) {
      if (record.has_in_place_slot() && record.phase == Phase::kServing)
        versions.possible.insert(record.version);
      if (!record.is_serving()) continue;
      const auto add_version = [&](const std::string& version) {
        versions.possible.insert(version);
        if (!record.unavailable && service.present.contains(node))
          versions.confirmed.insert(version);
      };
      add_version(record.version);
      if (const std::string standby = record.GetServedStandby();
          !standby.empty() && IsStandbyUsable(standby))
        add_version(standby);
    }
    return versions;
  }

 private:
  [[nodiscard]] bool HoldsForAllCallees(const std::string& version, auto predicate) const {
    return std::ranges::all_of(dataset_.spec->services.at(service_).calls, [&](const auto& callee) {
      return dataset_.rollouts.LacksArtifact(version, callee) ||
             predicate(served_by_service_.at(callee));
    });
  }

  [[nodiscard]] bool CanOpen(const std::string& version) const {
    return HoldsForAllCallees(
        version, [&](const ServedVersions& callee) { return callee.confirmed.contains(version); });
  }

  [[nodiscard]] bool CanKeepServing(const std::string& version) const {
    return HoldsForAllCallees(version, [&](const ServedVersions& callee) {
      return !callee.has_nodes || callee.possible.contains(version);
    });
  }

  [[nodiscard]] bool IsStandbyUsable(const std::string& version) const {
    return !closing_versions_.contains(version) && CanKeepServing(version);
  }

  bool IsUsedByCallers(const std::string& version) {
    const auto [entry, inserted] = is_used_by_callers_.try_emplace(version);
    if (inserted) entry->second = HasCallerOn(dataset_, service_, version);
    return entry->second;
  }

  // A standby is not withdrawn, so it stays open until its callers have closed that version, or
  // until the whole node closes. Once it may have begun to close, it must finish closing.
  bool IsStandbyAllowed(const NodeRecord& record) {
    const Standby& standby = record.standby;
    if (!standby.is_loaded() || record.phase != Phase::kServing) return false;
    if (record.allowed_standby == standby.version)
      return IsStandbyUsable(standby.version) || IsUsedByCallers(standby.version);
    return standby.phase == StandbyPhase::kClosed && record.is_serving() && !record.drained &&
           !record.failure && record.unload_version.empty() && IsStandbyUsable(standby.version) &&
           CanOpen(standby.version);
  }

  // For a node that is allowed to serve its version.
  [[nodiscard]] bool MustClose(const NodeRecord& record) const {
    const bool is_retired = closing_versions_.contains(record.version);
    const bool has_target_standby = record.standby.HasLoaded(target_);
    // Its agent promotes the standby once the version has lost its traffic.
    const bool awaits_promotion =
        !record.allowed_standby.empty() && IsStandbyUsable(record.allowed_standby) &&
        (has_target_standby || record.standby.phase == StandbyPhase::kOpen) &&
        (is_retired || !dataset_.split.shares.empty());
    if (awaits_promotion) return false;
    // A service added after the stable version has no version to roll back to.
    const bool has_only_bad_version =
        target_.empty() && !dataset_.rollouts.active &&
        std::ranges::contains(dataset_.rollouts.bad_versions, record.version);
    return !CanKeepServing(record.version) || has_only_bad_version ||
           (may_serve_only_target_ && record.version != target_) ||
           (is_retired && has_target_standby);
  }

  const Dataset& dataset_;
  const std::string& service_;
  const std::map<std::string, ServedVersions>& served_by_service_;
  const std::set<std::string>& closing_versions_;
  const std::string target_ = dataset_.GetTarget(service_);
  const bool can_open_target_ = CanOpen(target_);
  // After a rollout has ended, an outdated node gets no traffic until it has loaded the target.
  const bool may_serve_only_target_ =
      !dataset_.rollouts.active && CollectServedVersions().confirmed.contains(target_);
  std::map<std::string, bool> is_used_by_callers_;  // By version.
};

}  // namespace

void UpdateAllowedVersions(Dataset& dataset, const std::set<std::string>& closing_versions) {
  std::map<std::string, ServedVersions> served_by_service;
  for (const std::string& name : SortCallersFirst(*dataset.spec) | std::views::reverse) {
    PairingRules rules(dataset, name, served_by_service, closing_versions);
    for (auto& [node, record] : dataset.services.at(name).nodes) rules.UpdateNode(record);
    served_by_service[name] = rules.CollectServedVersions();
  }
}

}  // namespace lockstep
