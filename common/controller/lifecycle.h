// Starts, finishes and rolls back rollouts. Pure.
#pragma once

#include "common/model/dataset.h"

namespace lockstep {

// If the dataset has no version and all of its nodes have adopted the same one, makes that stable.
void AdoptVersion(Dataset& dataset);

// Ends the active rollout once its steps are passed, every service has a node that serves its
// version, and every other node is lost or excluded. Returns true if it ended the rollout.
bool FinishRollout(DatasetUpdate& dataset);

// Moves /updated to the stable version once every node that is not lost serves it.
void AdvanceUpdatedVersion(Dataset& dataset);

// Starts the automatic rollback of a rollout that has failed.
void RollBackFailedRollout(DatasetUpdate& dataset);

// Starts or rejects the waiting rollout once nothing blocks it. It preempts an active rollout only
// if it is a rollback or has --now, or the active one has stopped. If it has canary steps, or could
// not keep the floor with three versions, the active rollout is rolled back first.
void StartRollout(DatasetUpdate& dataset, const OverlappingDatasets& overlapping);

// For use while node epochs exceed ZooKeeper's. Starts the waiting rollout if its epoch is at least
// that of every node, and otherwise rejects it. Returns true if it started the rollout.
bool StartRolloutAfterRestore(DatasetUpdate& dataset);

// Makes the active rollback's version stable as soon as the nodes have it, so that no later failure
// returns to the rolled-back versions, even if the rollback does not finish.
void MarkRollbackVersionStable(Dataset& dataset);

}  // namespace lockstep
