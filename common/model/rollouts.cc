#include "common/model/rollouts.h"

#include <fmt/core.h>

#include <algorithm>

namespace lockstep {

std::string Analysis::Describe(const std::string& version) const {
  if (verdict == Verdict::kPending)
    return fmt::format("the analysis of {} has no verdict", version);
  if (verdict == Verdict::kInconclusive)
    return fmt::format("the analysis of {} was inconclusive: {}", version, evidence);
  return fmt::format("the analysis found {} {}: {}", version, ToString(verdict), evidence);
}

std::string Rollout::title() const {
  return (rollback ? "the rollback to " : "the rollout of ") + version;
}

std::string MakeRollbackId(const std::string& id) { return id + "-undo"; }

std::string RolloutResult::text() const {
  return fmt::format("{}{} {}{}{}{}", rollback ? "the rollback to " : "", version,
                     outcome > Outcome::kFailed ? "was " : "", ToString(outcome),
                     reason.empty() ? "" : ": ", reason);
}

std::string Rollouts::GetFallbackVersion() const {
  if (active && active->rollback) return active->version;
  return active && !active->fallback_version.empty() ? active->fallback_version : stable();
}

std::string Rollouts::GetCanonicalVersion(const std::string& version) const {
  const auto found = duplicates.find(version);
  return found == duplicates.end() ? version : found->second;
}

bool Rollouts::LacksArtifact(const std::string& version, const std::string& service) const {
  const auto found = missing_artifacts.find(version);
  return found != missing_artifacts.end() && found->second.contains(service);
}

bool Rollouts::HasRollout(const std::string& id) const {
  return (active && active->id == id) || (waiting && waiting->id == id) || FindResult(id);
}

const RolloutResult* Rollouts::FindResult(const std::string& id) const {
  const auto found = std::ranges::find(results, id, &RolloutResult::id);
  return found == results.end() ? nullptr : &*found;
}

const RolloutResult& Rollouts::EndRollout(std::optional<Rollout>& rollout, Outcome outcome,
                                          std::string reason, std::string output) {
  // Every agent reads this record, so it must stay small. The history keeps older results.
  constexpr size_t kMaxResults = 20;
  if (results.size() >= kMaxResults) results.erase(results.begin());
  for (RolloutResult& older : results) {
    if (!output.empty()) older.output.clear();
    if (!rollout->rollback) older.analysis.reset();
  }
  results.push_back({rollout->id, rollout->version, outcome, std::move(reason), rollout->rollback,
                     std::move(output), rollout->analysis});
  rollout.reset();
  return results.back();
}

}  // namespace lockstep
