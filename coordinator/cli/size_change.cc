#include "coordinator/cli/size_change.h"

#include <algorithm>
#include <cmath>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/scheduler/stop_conditions.h"

namespace lockstep {
namespace {

constexpr uint64_t kMinCheckedArtifactBytes = uint64_t{1} << 20;
constexpr size_t kMaxListedSizeViolations = 10;

// Returns nullopt if the change from `baseline` to `artifact` is allowed or cannot be computed.
std::optional<std::string> DescribeSizeViolation(const Artifact& baseline, const Artifact& artifact,
                                                 const SizeChangeLimits& limits) {
  // Without a source, the service has no data, or a fetch hook provides data of unknown size.
  if (artifact.source.empty() || baseline.total_bytes == 0) return std::nullopt;
  const auto [min_bytes, max_bytes] = std::minmax(baseline.total_bytes, artifact.total_bytes);
  if (max_bytes < kMinCheckedArtifactBytes) return std::nullopt;

  const bool is_growth = artifact.total_bytes > baseline.total_bytes;
  const Ratio limit = is_growth ? limits.growth : limits.shrink;
  // Rounded up, so that the message never shows a change that equals the limit.
  const double change_thousandths = std::ceil(static_cast<double>(max_bytes - min_bytes) * 1000 /
                                              static_cast<double>(baseline.total_bytes));
  if (change_thousandths <= limit.thousandths) return std::nullopt;
  return fmt::format("{} from {} to {}, by {}%; max_size_change.{} is {}%",
                     is_growth ? "grows" : "shrinks", FormatBytes(baseline.total_bytes),
                     FormatBytes(artifact.total_bytes), change_thousandths / 10,
                     is_growth ? "growth" : "shrink", limit.thousandths / 10.0);
}

}  // namespace

std::string GetSizeBaselineVersion(const Dataset& dataset, const Rollout& rollout) {
  if (!dataset.spec->max_size_change || rollout.rollback || !rollout.inherited_version.empty())
    return "";
  const bool can_active_finish = !rollout.preempt && !FindStopCause(dataset);
  return can_active_finish ? dataset.rollouts.target() : dataset.rollouts.GetFallbackVersion();
}

void RequireSizeChangeWithinLimits(const Dataset& dataset, const Rollout& rollout,
                                   const Release& release) {
  // A repeated request follows or restarts a rollout whose sizes were accepted.
  for (const auto* accepted : {&dataset.rollouts.active, &dataset.rollouts.waiting}) {
    if (*accepted && (*accepted)->version == rollout.version) return;
  }
  const auto baseline = dataset.releases.find(GetSizeBaselineVersion(dataset, rollout));
  if (baseline == dataset.releases.end()) return;

  std::vector<std::string> violations;
  for (const auto& [service, baseline_artifact] : baseline->second.artifacts) {
    if (!dataset.spec->services.contains(service) || !release.artifacts.contains(service)) continue;
    if (const auto violation = DescribeSizeViolation(
            baseline_artifact, release.artifacts.at(service), *dataset.spec->max_size_change)) {
      violations.push_back(service + " " + *violation);
    }
  }
  if (violations.empty()) return;
  if (violations.size() > kMaxListedSizeViolations) {
    const size_t omitted_count = violations.size() - kMaxListedSizeViolations;
    violations.resize(kMaxListedSizeViolations);
    violations.push_back(fmt::format("and {} more", omitted_count));
  }
  ThrowInvalidInput(
      "{}: {} is refused, because its size differs too much from that of {}:\n  {}\n"
      "Check that the source is complete and correct. If the change is intended, repeat the "
      "command with --allow-size-change, or raise max_size_change in the spec",
      dataset.spec->dataset, rollout.version, baseline->first, Join(violations, "\n  "));
}

}  // namespace lockstep
