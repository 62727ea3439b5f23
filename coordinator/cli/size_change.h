// Enforces the spec's max_size_change on a rollout request, from the sizes in the releases. Pure
// functions that `lockstep rollout` calls on its main thread. A refusal throws kInvalidInput.
#pragma once

#include <string>

#include "common/model/dataset.h"

namespace lockstep {

// Returns the version that the fleet would serve without `rollout`, or "" if sizes are not checked.
std::string GetSizeBaselineVersion(const Dataset& dataset, const Rollout& rollout);

// Throws if the size of an artifact in `release` differs too much from the baseline version's. Call
// it before SubmitRollout. The baseline's release must be in `dataset.releases` if it exists.
void RequireSizeChangeWithinLimits(const Dataset& dataset, const Rollout& rollout,
                                   const Release& release);

}  // namespace lockstep
