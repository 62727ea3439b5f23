#include "common/model/canary_steps.h"

#include <fmt/core.h>

namespace lockstep {

std::optional<size_t> GetFirstStep(const Dataset& dataset, const Rollout& rollout) {
  if (dataset.spec->steps.empty() || rollout.rollback ||
      rollout.version == dataset.rollouts.stable()) {
    return std::nullopt;
  }
  const auto needs_canary = [&](const NodeRecord& record, bool /*present*/) {
    return !record.version.empty() && record.MayHaveRequestsOn(record.version) &&
           (record.version != rollout.version || !dataset.rollouts.stable().empty());
  };
  return dataset.FindNodes(needs_canary).empty() ? std::nullopt : std::optional<size_t>(0);
}

std::vector<std::string> FindCanaries(const Dataset& dataset) {
  const std::string target = dataset.rollouts.target();
  return dataset.FindNodes([&](const NodeRecord& record, bool /*present*/) {
    return record.HasLoaded(target) && !record.lost && !record.IsExcluded();
  });
}

bool IsHeldByAnalysis(const Dataset& dataset) {
  if (!dataset.AwaitsVerdict()) return false;
  const Rollout& active = dataset.rollouts.active.value();
  if (!dataset.spec->steps.empty()) return active.hold && active.hold->expired;
  if (active.analysis.value().verdict != Verdict::kPending) return true;
  // The target gets no traffic to analyse while blue-green nodes are loading it.
  if (HasBlueGreenService(*dataset.spec)) return dataset.split.shares.contains(active.version);
  return !FindCanaries(dataset).empty();
}

std::string DescribeStep(const Dataset& dataset) {
  return fmt::format("step {} of {} ({})", dataset.rollouts.active.value().step.value() + 1,
                     dataset.spec->steps.size(), dataset.current_step()->to.text());
}

void AdvanceStep(DatasetUpdate& dataset, std::string_view verb) {
  Rollout& active = dataset.rollouts.active.value();
  dataset.AddEvent(active, EventKind::kStep,
                   fmt::format("{} {} {}", active.version, verb, DescribeStep(dataset)));
  active.hold.reset();
  active.check_failure.reset();
  if (++active.step.value() == dataset.spec->steps.size()) active.step.reset();
  // Each step has its own verdict.
  if (active.step && dataset.IsBeingAnalyzed()) active.analysis.emplace();
}

}  // namespace lockstep
