#include "agent/store/fleet_membership.h"

namespace lockstep {

const Artifact* FindArtifact(const Dataset& dataset, const std::string& version,
                             const std::string& service) {
  const auto release = dataset.releases.find(version);
  if (release == dataset.releases.end()) return nullptr;
  const auto artifact = release->second.artifacts.find(service);
  return artifact == release->second.artifacts.end() ? nullptr : &artifact->second;
}

Membership GetMembership(const Dataset& dataset, const std::string& service,
                         const NodeRecord* record, const std::string& data_directory_id,
                         const LocalState& local) {
  const Rollouts& rollouts = dataset.rollouts;
  const bool is_member = (!local.fleet_id.empty() && local.fleet_id == rollouts.fleet_id) ||
                         (record && record->data_directory_id == data_directory_id);
  if (is_member && local.epoch > rollouts.epoch) return Membership::kMember;

  // After ZooKeeper is wiped, the fleet id is new to every node, but there is no stable version.
  const bool is_foreign = !is_member && !local.fleet_id.empty() && !rollouts.fleet_id.empty() &&
                          !rollouts.stable().empty();
  const Artifact* const artifact = FindArtifact(dataset, local.version, service);
  const bool has_other_content =
      artifact && !local.digest.empty() && artifact->digest != local.digest;
  if (is_foreign) {
    // Without a source there is no digest to compare.
    const bool is_verified = artifact && !artifact->source.empty() && !has_other_content;
    return is_verified ? Membership::kForeignWithMatchingData : Membership::kForeignData;
  }
  return has_other_content && !local.adopted_artifact ? Membership::kForeignData
                                                      : Membership::kMember;
}

}  // namespace lockstep
