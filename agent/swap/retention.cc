#include "agent/swap/retention.h"

#include <algorithm>

namespace lockstep {

RetentionPolicy GetRetentionPolicy(const Rollouts& rollouts, int keep_count,
                                   const std::string& target) {
  const std::vector<std::string>& good_versions = rollouts.good_versions;
  if (good_versions.empty()) return {};
  // The target of `lockstep rollback` is the last good version while a rollout is replacing it, and
  // otherwise the one before it.
  const bool is_replacing_last_good =
      rollouts.active && rollouts.active->version != good_versions.back();
  const auto required_count = std::min<ptrdiff_t>(
      std::max(keep_count, is_replacing_last_good ? 1 : 2), std::ssize(good_versions));
  RetentionPolicy policy{{good_versions.end() - required_count, good_versions.end()},
                         {target},
                         static_cast<size_t>(keep_count),
                         {rollouts.bad_versions.begin(), rollouts.bad_versions.end()}};
  for (const auto* rollout : {&rollouts.active, &rollouts.waiting}) {
    if (*rollout) policy.exempt_versions.insert((*rollout)->version);
  }
  policy.exempt_versions.insert(rollouts.GetFallbackVersion());
  // A rollback skips the versions that have the target's content. Those share their files on disk.
  const std::string content = rollouts.GetCanonicalVersion(rollouts.target());
  const auto has_other_content = [&](const std::string& version) {
    return rollouts.GetCanonicalVersion(version) != content;
  };
  const auto other = std::ranges::find_last_if(good_versions, has_other_content);
  if (!other.empty()) policy.required.insert(other.front());
  return policy;
}

std::vector<std::string> SelectVersionsToRemove(std::vector<std::string> on_disk,
                                                RetentionPolicy policy, const LocalState& local) {
  if (policy.keep_count == 0) return {};
  if (local.is_foreign) {
    policy.required.clear();
    policy.keep_count = 0;
  }
  policy.exempt_versions.insert(local.version);
  if (local.dirty) policy.exempt_versions.insert(local.previous_version);
  const size_t kept_count = std::erase_if(
      on_disk, [&](const std::string& name) { return policy.required.contains(name); });
  std::erase_if(on_disk,
                [&](const std::string& name) { return policy.exempt_versions.contains(name); });
  size_t spare_count = policy.keep_count - std::min(policy.keep_count, kept_count);
  std::vector<std::string> removable;
  for (std::string& version : on_disk) {
    if (spare_count > 0 && !policy.failed.contains(version)) {
      --spare_count;
    } else {
      removable.push_back(std::move(version));
    }
  }
  return removable;
}

}  // namespace lockstep
