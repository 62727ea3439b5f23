#include "common/scheduler/planner.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <set>

namespace lockstep {
namespace {

constexpr std::array kAbsentCases{AbsentAs::kDown, AbsentAs::kServing};

// Applies the rules in planner.h. Caches the shares and the slowest service of `fleet_counts`, so
// it is valid for one grant.
class GrantEvaluator {
 public:
  explicit GrantEvaluator(const FleetCounts& fleet_counts)
      : fleet_counts_(fleet_counts),
        shares_{fleet_counts.ComputeShares(AbsentAs::kDown),
                fleet_counts.ComputeShares(AbsentAs::kServing),
                fleet_counts.ComputeShares(AbsentAs::kRecovered)} {
    for (int index = 0; index < std::ssize(fleet_counts.services); ++index) {
      const ServiceCounts& counts = fleet_counts.services[index];
      if (counts.has_target() && !counts.any_node_has_target) unstaged_service_index_ = index;
      if (counts.remaining_count > 0 &&
          (slowest_index_ < 0 || GetProgressAfterSwap(counts) <
                                     GetProgressAfterSwap(fleet_counts.services[slowest_index_]))) {
        slowest_index_ = index;
      }
    }
  }

  struct Rules {
    bool require_even_progress = true;
    bool avoid_dead_ends = true;
    bool zero_cost_only = false;
    bool expect_recovery = true;  // Rule 5.
  };

  [[nodiscard]] GrantResult EvaluateGrant(int index, Rules rules) const {
    const ServiceCounts& service = fleet_counts_.services[index];
    if (unstaged_service_index_ >= 0)
      return {.block_reason = BlockReason::kNoData, .other_service_index = unstaged_service_index_};
    if (service.step_quota <= 0) return {BlockReason::kCanaryStep};
    if (service.budget.free_count() <= 0) return {BlockReason::kBudget};
    if (service.closed_candidate_count > 0) return {};
    if (fleet_counts_.only_closed_nodes_may_swap) return {BlockReason::kNoCandidate};

    std::optional<GrantResult> first;
    for (int version = kTargetIndex + 1; version < std::ssize(service.by_version); ++version) {
      if (service.by_version[version].unhealthy_candidate_count == 0) continue;
      const GrantResult result = EvaluateUnhealthy(index, version, rules);
      if (result.block_reason == BlockReason::kNone) return result;
      if (!first) first = result;
    }
    // A dry run would mistake an opening node for one that can swap at no cost.
    if (fleet_counts_.old_version_opening && fleet_counts_.versions.size() > 2) {
      return {BlockReason::kNoCandidate};
    }
    if (service.awaiting_repair_count > 0) return {BlockReason::kRepairPending};

    for (const int version : ListCandidateVersions(service)) {
      if (rules.zero_cost_only && CostsCapacity(service, version)) break;
      const GrantResult result = EvaluateServingNode(index, version, rules);
      if (result.block_reason == BlockReason::kNone) return result;
      if (!first) first = result;
    }
    return first.value_or(
        GrantResult{service.other_zone_count > 0 ? BlockReason::kZone : BlockReason::kNoCandidate});
  }

  [[nodiscard]] GrantResult EvaluateUnhealthy(int index, int version, Rules rules) const {
    const CandidateKind kind{version, /*is_unhealthy=*/true};
    if (const auto caller = FindDependentCaller(index, kind)) {
      return {BlockReason::kPairing, kind, *caller};
    }
    if (rules.expect_recovery &&
        LeavesNoRecoverableCapacity(fleet_counts_.services[index], version)) {
      return {BlockReason::kCapacity, kind};
    }
    return {.kind = kind};
  }

  [[nodiscard]] GrantResult EvaluateServingNode(int index, int version, Rules rules) const {
    const ServiceCounts& counts = fleet_counts_.services[index];
    const CandidateKind kind{version};
    if (const auto caller = FindDependentCaller(index, kind)) {
      return {BlockReason::kPairing, kind, *caller};
    }
    for (const AbsentAs absent_as : kAbsentCases) {
      const double after = ComputeCapacityWithout(counts, version, absent_as);
      if (after < std::min(fleet_counts_.floor, SumShares(absent_as)) - kCapacityEpsilon) {
        return {.block_reason = BlockReason::kCapacity, .kind = kind, .capacity_after = after};
      }
    }
    if (rules.expect_recovery && LeavesNoRecoverableCapacity(counts, version))
      return {BlockReason::kCapacity, kind};
    if (rules.require_even_progress &&
        counts.ToFraction(counts.done_count + counts.budget.slot_count + 1 -
                          counts.budget.max_parallel) >
            GetProgressAfterSwap(fleet_counts_.services[slowest_index_]) - kCapacityEpsilon) {
      return {BlockReason::kTooFarAhead, kind, slowest_index_};
    }
    // A zero-cost swap stays zero-cost after any other grant, so it cannot cause a dead end.
    if (rules.avoid_dead_ends && fleet_counts_.versions.size() > 2 &&
        CostsCapacity(counts, version) && LeadsToDeadEnd(index, version)) {
      return {BlockReason::kDeadEnd, kind};
    }
    return {.kind = kind};
  }

  // Returns the allowed swap from `version` that leaves the most capacity.
  [[nodiscard]] std::optional<SlotGrant> FindCheapestGrant(int version, Rules rules) const {
    std::optional<SlotGrant> best;
    const auto loss = [&](int index) {
      return ComputeCapacityLoss(fleet_counts_.services[index], version, AbsentAs::kDown);
    };
    for (int index = 0; index < std::ssize(fleet_counts_.services); ++index) {
      const ServiceCounts& counts = fleet_counts_.services[index];
      if (counts.remaining_count > 0 && counts.by_version[version].candidate_count > 0 &&
          EvaluateServingNode(index, version, rules).block_reason == BlockReason::kNone &&
          (!best || loss(index) < loss(best->service_index))) {
        best = SlotGrant{index, {version}};
      }
    }
    return best;
  }

  [[nodiscard]] double ComputeCapacityWithout(const ServiceCounts& counts, int version,
                                              AbsentAs absent_as) const {
    return SumShares(absent_as) - ComputeCapacityLoss(counts, version, absent_as);
  }

 private:
  static double GetProgressAfterSwap(const ServiceCounts& counts) {
    return counts.ToFraction(counts.done_count + 1);
  }

  // Whether, without one more node of `counts` on `version`, no request could be served even if all
  // unhealthy and lost nodes worked.
  [[nodiscard]] bool LeavesNoRecoverableCapacity(const ServiceCounts& counts, int version) const {
    return std::min(fleet_counts_.floor, SumShares(AbsentAs::kRecovered)) > kCapacityEpsilon &&
           ComputeCapacityWithout(counts, version, AbsentAs::kRecovered) < kCapacityEpsilon;
  }

  // A calling service that would have no callee on its version once a node of `kind` has gone.
  [[nodiscard]] std::optional<int> FindDependentCaller(int index, CandidateKind kind) const {
    const ServiceCounts& counts = fleet_counts_.services[index];
    const VersionCounts& callees = counts.by_version[kind.version];
    for (const AbsentAs absent_as : kAbsentCases) {
      const int open_count =
          callees.CountServing(absent_as) + (kind.is_unhealthy ? callees.unhealthy_count : 0);
      if (open_count > counts.min_count_for_absent_caller) continue;
      for (const int caller : counts.callers) {
        const ServiceCounts& caller_counts = fleet_counts_.services[caller];
        const VersionCounts& version_counts = caller_counts.by_version[kind.version];
        if (caller_counts.has_target() &&
            (open_count > 1 ? version_counts.absent_undrained_count
                            : version_counts.CountUndrained(absent_as)) > 0) {
          return caller;
        }
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] const std::vector<double>& GetShares(AbsentAs absent_as) const {
    return shares_.at(static_cast<size_t>(absent_as));
  }

  [[nodiscard]] double SumShares(AbsentAs absent_as) const {
    return std::accumulate(GetShares(absent_as).begin(), GetShares(absent_as).end(), 0.0);
  }

  [[nodiscard]] double ComputeCapacityLoss(const ServiceCounts& counts, int version,
                                           AbsentAs absent_as) const {
    const VersionCounts& version_counts = counts.by_version[version];
    if (version_counts.lacks_artifact) return 0;
    return std::max(0.0, GetShares(absent_as)[version] -
                             counts.ToFraction(version_counts.CountServing(absent_as) - 1));
  }

  [[nodiscard]] bool CostsCapacity(const ServiceCounts& counts, int version) const {
    return std::ranges::any_of(kAbsentCases, [&](AbsentAs absent_as) {
      return ComputeCapacityLoss(counts, version, absent_as) > kCapacityEpsilon;
    });
  }

  [[nodiscard]] std::vector<int> ListCandidateVersions(const ServiceCounts& counts) const {
    std::vector<int> versions;
    for (int version = kTargetIndex + 1; version < std::ssize(counts.by_version); ++version) {
      if (counts.by_version[version].candidate_count > 0) versions.push_back(version);
    }
    std::ranges::sort(versions, {}, [&](int version) {
      return std::tuple(CostsCapacity(counts, version), GetShares(AbsentAs::kDown)[version],
                        std::string_view(fleet_counts_.versions[version]));
    });
    return versions;
  }

  [[nodiscard]] bool LeadsToDeadEnd(int service_index, int version) const {
    FleetCounts after = fleet_counts_;
    --after.services[service_index].by_version[version].serving_count;
    return !DryRunRollout(after, AbsentAs::kServing).finishes ||
           !DryRunRollout(after, AbsentAs::kDown).finishes;
  }

  const FleetCounts& fleet_counts_;
  std::array<std::vector<double>, 3> shares_;
  int unstaged_service_index_ = -1;
  int slowest_index_ = -1;
};

std::optional<SlotGrant> FindNextGrant(const FleetCounts& fleet_counts,
                                       const GrantEvaluator& evaluator,
                                       GrantEvaluator::Rules rules) {
  std::vector<int> order;
  for (int index = 0; index < std::ssize(fleet_counts.services); ++index) {
    if (fleet_counts.services[index].remaining_count > 0) order.push_back(index);
  }
  std::ranges::sort(order, {}, [&](int index) {
    const ServiceCounts& counts = fleet_counts.services[index];
    return std::pair(counts.ToFraction(counts.done_count + counts.budget.slot_count), index);
  });
  for (const int index : order) {
    const GrantResult result = evaluator.EvaluateGrant(index, rules);
    if (result.block_reason == BlockReason::kNone) return SlotGrant{index, result.kind};
  }
  return std::nullopt;
}

// Moves every node that is not serving an old version to the target, except excluded nodes and,
// with AbsentAs::kDown, absent ones.
void PrepareForDryRun(ServiceCounts& counts, AbsentAs absent_as) {
  counts.remaining_count = 0;
  for (size_t version = kTargetIndex + 1; version < counts.by_version.size(); ++version) {
    VersionCounts& version_counts = counts.by_version[version];
    const int serving = version_counts.CountServing(absent_as);
    version_counts = {.serving_count = serving,
                      .candidate_count = serving,
                      .undrained_count = serving,
                      .lacks_artifact = version_counts.lacks_artifact};
    if (counts.has_target()) counts.remaining_count += serving;
  }
  counts.done_count = counts.node_count - counts.remaining_count - counts.excluded_count -
                      (absent_as == AbsentAs::kDown ? counts.absent_count : 0);
  counts.by_version[kTargetIndex] = {.serving_count = counts.done_count,
                                     .lacks_artifact = !counts.has_target()};
  counts.budget = {counts.budget.max_parallel};
  counts.closed_candidate_count = counts.awaiting_repair_count = counts.other_zone_count = 0;
  counts.step_quota = kNoLimit;
  counts.any_node_has_target = true;
}

constexpr GrantEvaluator::Rules kDryRunRules{
    .require_even_progress = false, .avoid_dead_ends = false, .expect_recovery = false};
constexpr GrantEvaluator::Rules kZeroCostDryRunRules{
    .require_even_progress = false, .avoid_dead_ends = false, .zero_cost_only = true};

// Returns the rules that still apply when no candidate passes them all.
GrantEvaluator::Rules GetUnwaivedRules(const FleetCounts& fleet_counts) {
  // A lock is released, and an absent node returns or becomes lost, without any further grant.
  const auto has_temporary_blocker = [](const ServiceCounts& counts) {
    const bool waits_for_budget = counts.remaining_count > 0 &&
                                  counts.budget.other_holder_count >= counts.budget.max_parallel;
    return waits_for_budget || std::ranges::any_of(counts.by_version, &VersionCounts::absent_count);
  };
  const bool in_progress =
      std::ranges::any_of(fleet_counts.services, &ServiceCounts::is_in_progress);
  return {.require_even_progress = in_progress,
          .expect_recovery =
              in_progress || std::ranges::any_of(fleet_counts.services, has_temporary_blocker)};
}

// Waives rule 4 and then rule 5, as far as GetUnwaivedRules allows.
std::optional<SlotGrant> FindGrantWithWaiver(const FleetCounts& fleet_counts,
                                             const GrantEvaluator& evaluator) {
  const GrantEvaluator::Rules unwaived_rules = GetUnwaivedRules(fleet_counts);
  if (unwaived_rules.require_even_progress) return std::nullopt;
  std::optional<SlotGrant> grant =
      FindNextGrant(fleet_counts, evaluator, {.require_even_progress = false});
  if (grant || unwaived_rules.expect_recovery) return grant;
  return FindNextGrant(fleet_counts, evaluator, unwaived_rules);
}

// Bounds the search time for a large fleet that has no feasible order.
constexpr size_t kMaxSearchStates = 1000;

struct DryRunState {
  void ApplyGrant(const GrantEvaluator& evaluator, const SlotGrant& grant) {
    ServiceCounts& counts = fleet_counts.services[grant.service_index];
    lowest_capacity = std::min(lowest_capacity, evaluator.ComputeCapacityWithout(
                                                    counts, grant.kind.version, AbsentAs::kDown));
    VersionCounts& version_counts = counts.by_version[grant.kind.version];
    version_counts.serving_count = version_counts.undrained_count =
        --version_counts.candidate_count;
    ++counts.by_version[kTargetIndex].serving_count;
    ++counts.done_count;
    --counts.remaining_count;
  }

  // Returns false if `rules` allow no grant.
  bool ApplyNextGrant(GrantEvaluator::Rules rules) {
    const GrantEvaluator evaluator(fleet_counts);
    const std::optional<SlotGrant> grant = FindNextGrant(fleet_counts, evaluator, rules);
    if (grant) ApplyGrant(evaluator, *grant);
    return grant.has_value();
  }

  [[nodiscard]] bool is_finished() const {
    return std::ranges::all_of(fleet_counts.services, [](const ServiceCounts& counts) {
      return counts.remaining_count == 0;
    });
  }

  [[nodiscard]] std::vector<int> GetSearchKey() const {
    std::vector<int> serving_counts;
    for (const ServiceCounts& counts : fleet_counts.services) {
      for (const VersionCounts& version_counts : counts.by_version)
        serving_counts.push_back(version_counts.serving_count);
    }
    return serving_counts;
  }

  FleetCounts fleet_counts;
  double lowest_capacity = fleet_counts.ComputeCapacity();
};

// Depth-first search. With two old versions, the order in which they lose capacity can decide
// whether the floor holds. Zero-cost swaps cause no dead end, so only other swaps are branches.
std::optional<DryRunState> SearchSwapOrder(DryRunState start) {
  std::vector<DryRunState> stack{std::move(start)};
  std::set<std::vector<int>> seen;
  while (!stack.empty() && seen.size() < kMaxSearchStates) {
    DryRunState dry_run = std::move(stack.back());
    stack.pop_back();
    while (dry_run.ApplyNextGrant(kZeroCostDryRunRules)) {
    }
    if (dry_run.is_finished()) return dry_run;
    if (!seen.insert(dry_run.GetSearchKey()).second) continue;
    const GrantEvaluator evaluator(dry_run.fleet_counts);
    for (int version = kTargetIndex + 1; version < std::ssize(dry_run.fleet_counts.versions);
         ++version) {
      if (const auto grant = evaluator.FindCheapestGrant(version, kDryRunRules)) {
        stack.emplace_back(dry_run).ApplyGrant(evaluator, *grant);
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<SlotGrant> PlanGrants(FleetCounts& fleet_counts, Candidates& candidates) {
  std::vector<SlotGrant> grants;
  for (;;) {
    const GrantEvaluator evaluator(fleet_counts);
    std::optional<SlotGrant> grant = FindNextGrant(fleet_counts, evaluator, {});
    if (!grant) grant = FindGrantWithWaiver(fleet_counts, evaluator);
    if (!grant) return grants;

    ServiceCounts& counts = fleet_counts.services[grant->service_index];
    ++counts.budget.slot_count;
    ++counts.canary_count;
    --counts.step_quota;
    if (grant->kind.version == kNoVersion) {
      counts.awaiting_repair_count = std::max(0, counts.awaiting_repair_count - 1);
    } else {
      VersionCounts& version_counts = counts.by_version[grant->kind.version];
      --(grant->kind.is_unhealthy ? version_counts.unhealthy_count : version_counts.serving_count);
    }
    grant->node = candidates.TakeNext(fleet_counts, grant->service_index, grant->kind);
    grants.push_back(*grant);
  }
}

GrantResult EvaluateGrant(const FleetCounts& fleet_counts, int service) {
  return GrantEvaluator(fleet_counts).EvaluateGrant(service, GetUnwaivedRules(fleet_counts));
}

bool CanCloseNode(const FleetCounts& fleet_counts, int service_index, int version) {
  return GrantEvaluator(fleet_counts)
             .EvaluateServingNode(service_index, version, kDryRunRules)
             .block_reason == BlockReason::kNone;
}

DryRunResult DryRunRollout(FleetCounts fleet_counts, AbsentAs absent_as) {
  fleet_counts.only_closed_nodes_may_swap = fleet_counts.old_version_opening = false;
  for (ServiceCounts& counts : fleet_counts.services) PrepareForDryRun(counts, absent_as);
  DryRunState greedy{fleet_counts};
  while (greedy.ApplyNextGrant(kZeroCostDryRunRules) || greedy.ApplyNextGrant(kDryRunRules)) {
  }
  if (!greedy.is_finished() && fleet_counts.versions.size() > 2) {
    if (const auto found = SearchSwapOrder({std::move(fleet_counts)}))
      return {true, found->lowest_capacity};
  }
  return {greedy.is_finished(), greedy.lowest_capacity};
}

}  // namespace lockstep
