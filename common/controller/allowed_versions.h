// Computes each node's `allowed_version`. This and the planner's rule 1 implement pairing: a node
// opens only on a version that all of its callees serve, and closes if one of them stops serving
// it. Pure.
#pragma once

#include <set>
#include <string>

#include "common/model/dataset.h"

namespace lockstep {

// Blue-green nodes close `closing_versions`, callers first.
void UpdateAllowedVersions(Dataset& dataset, const std::set<std::string>& closing_versions);

}  // namespace lockstep
