// The changes that `pause`, `resume` and `node` make to a dataset. No I/O. Each function records an
// event if it changes anything, and throws kInvalidInput if the request is not allowed.
#pragma once

#include <string>

#include "common/model/dataset.h"

namespace lockstep {

void PauseRollouts(DatasetUpdate& dataset);

// Clears only the first that applies of: a pause, a failure, a wait for the analysis, a manual
// hold, a pin. So ending a pause never also promotes a canary. Throws at a step whose hold is
// timed.
void ResumeRollouts(DatasetUpdate& dataset);

void UnpinDataset(DatasetUpdate& dataset);

// Completes the current canary step immediately, without a check.
void SkipStep(DatasetUpdate& dataset);

struct NodeRef {
  std::string service;
  std::string node;

  [[nodiscard]] std::string id() const { return MakeNodeId(service, node); }
};

// Unless `force` is set, throws if capacity would fall below the floor or to zero.
void DrainNode(DatasetUpdate& dataset, const NodeRef& ref, bool force);
void ResumeNode(DatasetUpdate& dataset, const NodeRef& ref);
void RetryNode(DatasetUpdate& dataset, const NodeRef& ref);

}  // namespace lockstep
