#include "coordinator/cli/rollback_target.h"

#include <vector>

#include "common/scheduler/stop_conditions.h"
#include "common/storage/paths.h"
#include "coordinator/cli/rollout_request.h"

namespace lockstep {

std::string ReadRollbackTarget(BlockingClient& client, const std::string& dataset_name,
                               WallTime now) {
  Dataset dataset = client.RequireDataset(dataset_name);
  const bool can_waiting_rollout_start =
      GetWaitingRolloutPauseReason(dataset, now) == PauseReason::kNone &&
      client.Synchronize().GetOverlappingDatasets(dataset_name).active_dataset.empty();
  const Rollouts& rollouts = dataset.rollouts;
  std::vector<std::string> versions = rollouts.good_versions;
  if (rollouts.active) versions.push_back(rollouts.active->version);
  if (rollouts.waiting) versions.push_back(rollouts.waiting->version);
  const std::string releases_path = paths::BuildPath(paths::kReleases, dataset_name);
  for (const auto& version : versions) client.Subscribe(paths::BuildPath(releases_path, version));
  // A corrupt release prevents only a rollback to that version.
  dataset.releases = client.Synchronize().dataset(dataset_name).releases;
  std::string target = ChooseRollbackTarget(dataset, can_waiting_rollout_start);
  for (const auto& version : versions) {
    if (version != target)
      client.mirror().znodes().Unsubscribe(paths::BuildPath(releases_path, version));
  }
  return target;
}

}  // namespace lockstep
