#include "coordinator/cli/rollout_request.h"

#include <algorithm>
#include <ranges>

#include "common/artifact/manifest.h"
#include "common/base/text.h"
#include "common/model/restore_detection.h"
#include "common/scheduler/forecast.h"
#include "common/scheduler/stop_conditions.h"
#include "common/storage/paths.h"

namespace lockstep {
namespace {

void RequireSameContent(const std::string& version, const Release& stored,
                        const Release& candidate) {
  for (const auto& [service, artifact] : candidate.artifacts) {
    const auto previous = stored.artifacts.find(service);
    if (previous == stored.artifacts.end() || previous->second.digest != artifact.digest) {
      ThrowInvalidInput(
          "the version {} was already published with other content for the service {}; a label "
          "identifies one content, so choose a new one",
          version, service);
    }
    const std::string& modes = previous->second.entry_modes_digest;
    if (!modes.empty() && modes != artifact.entry_modes_digest) {
      ThrowInvalidInput(
          "the version {} was already published with other file modes for the service {}; copy "
          "it with its modes (cp -a), or choose a new label",
          version, service);
    }
  }
}

// False if either release is unknown or has no files, since a hook may then depend on the label.
bool HaveSameContent(const Dataset& dataset, const std::string& first, const std::string& second) {
  if (!dataset.releases.contains(first) || !dataset.releases.contains(second)) return false;
  const auto& first_artifacts = dataset.releases.at(first).artifacts;
  const auto is_same = [](const auto& one, const auto& other) {
    return one.first == other.first && !one.second.digest.empty() &&
           one.second.digest == other.second.digest;
  };
  return std::ranges::equal(first_artifacts, dataset.releases.at(second).artifacts, is_same) &&
         std::ranges::any_of(first_artifacts,
                             [](const auto& entry) { return entry.second.file_count > 0; });
}

void RequireFeasible(const Dataset& dataset, const Rollout& rollout) {
  const auto reason = ExplainInfeasibility(dataset, rollout);
  if (!reason ||
      (FindNodesWithNewerEpoch(dataset).empty() && IsFeasibleAfterRollback(dataset, rollout)))
    return;
  ThrowInvalidInput("cannot roll {} {} {}: {}", dataset.spec->dataset,
                    rollout.rollback ? "back to" : "to", rollout.version, *reason);
}

// The new epoch must exceed every node's, and could then soon be too large to store.
void RequireValidEpochs(const Dataset& dataset) {
  const auto is_out_of_range = [](const NodeRecord& node, bool /*present*/) {
    return node.epoch > int64_t{1} << 52;
  };
  if (const std::vector<std::string> nodes = dataset.FindNodes(is_out_of_range); !nodes.empty()) {
    ThrowInvalidInput("the record of {} has a serial that is out of range; delete it under {}",
                      FormatTruncatedList(nodes), paths::kNodes);
  }
}

void RequireRolloutAllowed(const Dataset& dataset, const Rollout& rollout) {
  const Rollouts& rollouts = dataset.rollouts;
  const std::string& name = dataset.spec->dataset;
  if (dataset.spec->exclusive_lock && rollout.max_parallel.value_or(NodeCount{1}) != NodeCount{1}) {
    ThrowInvalidInput("--max-parallel: the lock of {} is exclusive, so it has one permit", name);
  }
  if (rollout.rollback && std::ranges::contains(rollouts.bad_versions, rollout.version)) {
    ThrowInvalidInput(
        "{1} failed when it was last rolled out, and a rollback skips the canaries; to try it "
        "again, run `lockstep rollout {0} --version {1}`",
        name, rollout.version);
  }
  if (rollout.rollback && CanRollBack(rollouts) && rollouts.target() == rollout.version) {
    ThrowInvalidInput("--to: {} is what is being rolled out; to go back from it, leave out --to",
                      rollout.version);
  }
  if (rollout.rollback) return;
  if (rollouts.pinned) {
    ThrowInvalidInput(
        "{0} is pinned since the rollback by {1}; `lockstep resume {0}{2}` allows rollouts again",
        name, rollouts.pinned->text(), rollouts.paused || FindStopCause(dataset) ? " --unpin" : "");
  }
  if (rollouts.waiting && rollouts.waiting->rollback) {
    ThrowInvalidInput(
        "a rollback to {} has been asked for and has not started; try again once it has",
        rollouts.waiting->version);
  }
}

void DropWaitingRollout(DatasetUpdate& dataset, const Rollout& successor) {
  Rollouts& rollouts = dataset.rollouts;
  const Rollout dropped = rollouts.waiting.value();
  const RolloutResult& result = rollouts.EndRollout(rollouts.waiting, Outcome::kReplaced,
                                                    successor.title() + " was asked for later");
  dataset.AddEvent(dropped, EventKind::kDrop, result.text());
}

// Returns the stored rollout that represents the request, which may be an existing one.
const Rollout& EnqueueRollout(DatasetUpdate& dataset, const Rollout& rollout) {
  std::optional<Rollout>& active = dataset.rollouts.active;
  std::optional<Rollout>& waiting = dataset.rollouts.waiting;
  const bool is_running =
      active && !FindStopCause(dataset) && FindNodesWithNewerEpoch(dataset).empty();
  if (is_running && active->version == rollout.version && (active->rollback || !rollout.rollback)) {
    if (waiting && rollout.rollback) DropWaitingRollout(dataset, rollout);
    active->CopyLimitsFrom(rollout);
    if (rollout.min_capacity) RequireFeasible(dataset, *active);
    return *active;
  }
  if (waiting && waiting->version == rollout.version && waiting->rollback == rollout.rollback) {
    waiting->CopyLimitsFrom(rollout);
    waiting->epoch = std::max(waiting->epoch, rollout.epoch);
    waiting->preempt = waiting->preempt || rollout.preempt;
    return *waiting;
  }
  if (is_running && !rollout.rollback && !rollout.preempt) {
    RequireFeasible(AssumeAllServing(dataset, active->version), rollout);
  } else {
    RequireFeasible(dataset, rollout);
  }
  if (waiting) DropWaitingRollout(dataset, rollout);
  return waiting.emplace(rollout);
}

std::string FormatRequestEvent(const Rollout& rollout) {
  std::string text = "asked for " + rollout.title();
  if (rollout.preempt) text += ", at once";
  if (rollout.min_capacity) text += ", with a floor of " + FormatPercent(*rollout.min_capacity);
  if (rollout.max_parallel) text += fmt::format(", {} at a time", rollout.max_parallel->text());
  return rollout.rollback ? text + ", and pinned the dataset" : text;
}

bool WasLastFinishAutomaticRollback(const Rollouts& rollouts) {
  const auto newest_first = std::views::reverse(rollouts.results);
  const auto last = std::ranges::find(newest_first, Outcome::kFinished, &RolloutResult::outcome);
  return !rollouts.pinned && last != newest_first.end() && last->id.ends_with(MakeRollbackId(""));
}

}  // namespace

bool IsNonEmptyArtifactDigest(const std::string& digest) {
  static const std::string empty_digest = MakeEmptyManifest().Summarize().digest;
  return !digest.empty() && digest != empty_digest;
}

Release MakeReleaseWithSameData(const Spec& spec, const std::optional<Release>& current) {
  Release release;
  for (const auto& [service, service_spec] : spec.services) {
    const bool is_reused = service_spec.has_data && current && current->artifacts.contains(service);
    release.artifacts[service] =
        is_reused ? current->artifacts.at(service) : MakeEmptyManifest().Summarize();
  }
  return release;
}

void RejectEmptiedArtifact(const Dataset& dataset, const std::string& service,
                           const Artifact& artifact, const Artifact& previous) {
  if (artifact.file_count > 0) return;
  const auto has_files = [&](const auto& node) {
    const std::string& digest = node.second.digest;
    return IsNonEmptyArtifactDigest(digest) && digest != artifact.digest &&
           digest != previous.digest;
  };
  if (previous.file_count == 0 && std::ranges::none_of(dataset.service(service).nodes, has_files))
    return;
  ThrowInvalidInput(
      "--from: {} has no files, as if it were not mounted or not yet built, while {} now has {}. "
      "To roll out no data on purpose, put an empty file there",
      artifact.location(), service,
      previous.file_count > 0 ? std::to_string(previous.file_count) : "some");
}

void RequireAgentsSupportSources(const Dataset& dataset, const Release& release) {
  for (const auto& [service, artifact] : release.artifacts) {
    if (!artifact.subdirectory.contains('/') && !artifact.follow_symlinks) continue;
    const auto agents = FindAgentsLacking(dataset, Capability::kSourceOptions);
    if (agents.empty()) return;
    ThrowInvalidInput(
        "--from: {} needs the capability source_options; first upgrade lockstep-agent on {}",
        artifact.location(), FormatTruncatedList(agents));
  }
}

void AddRelease(Dataset& dataset, const std::string& version, const Release& release) {
  if (dataset.releases.contains(version))
    return RequireSameContent(version, dataset.releases.at(version), release);
  Release release_with_node_digests = release;
  for (auto& [service, artifact] : release_with_node_digests.artifacts) {
    for (const auto& [node, record] : dataset.service(service).nodes) {
      if (record.version == version && !record.dirty) artifact.digest = record.digest;
    }
  }
  RequireSameContent(version, release_with_node_digests, release);
  dataset.releases[version] = release;

  // Nodes use `duplicates` to retain the version that a rollback would skip to.
  Rollouts& rollouts = dataset.rollouts;
  rollouts.duplicates.erase(version);
  for (const std::string& other : {rollouts.target(), rollouts.stable()}) {
    if (!HaveSameContent(dataset, version, other)) continue;
    rollouts.duplicates[version] = rollouts.GetCanonicalVersion(other);
    return;
  }
}

std::vector<std::string> FindUnusedReleases(const Dataset& dataset,
                                            const std::set<std::string>& published) {
  constexpr size_t kMaxReleaseDeletions = 500;
  const Rollouts& rollouts = dataset.rollouts;
  std::set<std::string> used{rollouts.updated_version};
  used.insert_range(rollouts.good_versions);
  used.insert_range(rollouts.bad_versions);
  used.insert_range(std::views::keys(rollouts.missing_artifacts));
  for (const RolloutResult& result : rollouts.results) used.insert(result.version);
  for (const auto* rollout : {&rollouts.active, &rollouts.waiting}) {
    if (*rollout) used.insert({(*rollout)->version, (*rollout)->inherited_version});
  }
  // A label that a node may have on disk must not be reused, however long the node has been absent.
  for (const auto& [name, service] : dataset.services) {
    for (const NodeRecord& node : std::views::values(service.nodes)) {
      used.insert({node.version, node.staged, node.allowed_version, node.fallback_version,
                   node.fetch_permit, node.standby.version});
      if (node.slot) used.insert(node.slot->version);
      if (node.failure) used.insert(node.failure->version);
    }
  }
  std::vector<std::string> unused;
  std::ranges::set_difference(published, used, std::back_inserter(unused));
  unused.resize(std::min(unused.size(), kMaxReleaseDeletions));
  return unused;
}

Rollout ParseRolloutLimits(const LimitArgs& limits) {
  const auto parse_flag = [](const char* flag, const std::optional<std::string>& text, auto parse) {
    return WithErrorContext(flag, [&] { return text.transform(parse); });
  };
  return {.min_capacity = parse_flag("--min-capacity", limits.min_capacity, ParsePercent),
          .max_parallel = parse_flag("--max-parallel", limits.max_parallel, ParseNodeCount)};
}

std::string ChooseRollbackTarget(const Dataset& dataset, bool can_waiting_rollout_start) {
  const Rollouts& rollouts = dataset.rollouts;
  // A repeated request must not roll back two versions.
  if (rollouts.waiting && rollouts.waiting->rollback) return rollouts.waiting->version;
  if (rollouts.is_rolling_back()) return rollouts.active->version;

  const auto changes_version = [&](const std::optional<Rollout>& rollout) {
    return rollout && rollout->version != rollouts.GetFallbackVersion();
  };
  const bool is_changing_version = changes_version(rollouts.active) ||
                                   (can_waiting_rollout_start && changes_version(rollouts.waiting));
  const bool has_stable = !rollouts.good_versions.empty();
  // Directly after an automatic rollback, `lockstep rollback` returns the stable version instead of
  // going back a second version.
  if (!is_changing_version && has_stable && WasLastFinishAutomaticRollback(rollouts))
    return rollouts.stable();

  std::string current = rollouts.stable();
  if (is_changing_version)
    current = (changes_version(rollouts.active) ? rollouts.active : rollouts.waiting)->version;
  std::string fallback = rollouts.GetFallbackVersion();
  const auto is_not_fallback = [&](const std::string& version) { return version != fallback; };
  for (const std::string& version :
       std::views::reverse(rollouts.good_versions) | std::views::drop_while(is_not_fallback)) {
    if (version != current && !HaveSameContent(dataset, version, current)) return version;
  }
  if (is_changing_version && has_stable) return fallback;
  ThrowInvalidInput(
      "{} has no earlier version that finished{}; name one with --to, or roll out another",
      dataset.spec->dataset, rollouts.good_versions.size() > 1 ? " and has other content" : "");
}

std::string SubmitRollout(DatasetUpdate& dataset, Rollout rollout, const Release& release,
                          DataOrigin data_origin) {
  dataset.author = rollout.requested;
  RequireRolloutAllowed(dataset, rollout);
  RequireValidEpochs(dataset);
  if (data_origin == DataOrigin::kExplicit || !FindNodesWithNewerEpoch(dataset).empty()) {
    rollout.epoch = ComputeNextEpoch(dataset, rollout.requested.time);
  }
  Rollouts& rollouts = dataset.rollouts;
  rollouts.missing_artifacts.erase(rollout.version);
  for (const auto& [service, unused] : dataset.spec->services) {
    if (!release.artifacts.contains(service))
      rollouts.missing_artifacts[rollout.version].insert(service);
  }

  const Rollout& enqueued = EnqueueRollout(dataset, rollout);
  if (rollout.rollback) {
    if (!rollouts.pinned) rollouts.pinned = rollout.requested;
    rollouts.paused.reset();
  }
  dataset.AddEvent(enqueued, EventKind::kRequest, FormatRequestEvent(rollout));
  return enqueued.id;
}

}  // namespace lockstep
