// Validates a rollout or rollback request and its release, and adds them to a Dataset. No I/O. An
// invalid request throws kInvalidInput.
#pragma once

#include "common/model/dataset.h"
#include "coordinator/cli/commands.h"

namespace lockstep {

// False if `digest` is empty, or is that of an artifact without files.
bool IsNonEmptyArtifactDigest(const std::string& digest);

// Returns a release for a new label that reuses the artifacts of `current`.
Release MakeReleaseWithSameData(const Spec& spec, const std::optional<Release>& current);

// Throws if `artifact` has no files while the service has some, in `previous` or on its nodes.
void RejectEmptiedArtifact(const Dataset& dataset, const std::string& service,
                           const Artifact& artifact, const Artifact& previous);

// Throws if a connected agent is too old to fetch `release`.
void RequireAgentsSupportSources(const Dataset& dataset, const Release& release);

// Adds `release` to `dataset` unless `version` is published. A label identifies exactly one
// content, so this throws if the published release or a node record has other content under it. The
// releases of `version` and of the target must be in `dataset.releases` if they exist.
void AddRelease(Dataset& dataset, const std::string& version, const Release& release);

// Returns the versions in `published` that neither the rollouts nor any node record references,
// limited to as many as one transaction can delete.
std::vector<std::string> FindUnusedReleases(const Dataset& dataset,
                                            const std::set<std::string>& published);

// Returns a Rollout with only `limits` set. Throws if they are malformed.
Rollout ParseRolloutLimits(const LimitArgs& limits);

// Returns the stable version during a rollout and just after an automatic rollback; otherwise the
// good version before it. With `can_waiting_rollout_start`, the waiting rollout counts as active.
// Skips versions that have the current version's content, according to `dataset.releases`.
std::string ChooseRollbackTarget(const Dataset& dataset, bool can_waiting_rollout_start = true);

// Whether the operator specified the data, or it was inferred from ZooKeeper's state. Inferred data
// must not replace that of nodes which are ahead of ZooKeeper and have not reported so yet.
enum class DataOrigin { kExplicit, kInferred };

// Makes `rollout` the waiting one, and pins the dataset if it is a rollback. Throws if it could not
// keep its floor. Returns the id to follow: that of the active or waiting rollout, if equivalent.
// The request is the last of `dataset.new_events`.
std::string SubmitRollout(DatasetUpdate& dataset, Rollout rollout, const Release& release,
                          DataOrigin data_origin = DataOrigin::kExplicit);

}  // namespace lockstep
