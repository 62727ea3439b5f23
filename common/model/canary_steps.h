// Queries and advances a rollout's position in the spec's canary steps. Pure.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/dataset.h"

namespace lockstep {

// The name of the rule that holds a rollout at a step, in `status` and in the history.
inline constexpr std::string_view kCanaryStepRule = "steps";

// Returns 0, or nullopt if `rollout` skips the steps: it is a rollback, its version is the stable
// one, or the nodes have served no other version.
std::optional<size_t> GetFirstStep(const Dataset& dataset, const Rollout& rollout);

// Returns the ids of the nodes that have loaded the target and are not lost or excluded.
std::vector<std::string> FindCanaries(const Dataset& dataset);

// True if the rollout waits for the analysis, and for no hold.
bool IsHeldByAnalysis(const Dataset& dataset);

// The next two functions require a non-null dataset.current_step().

// "step 1 of 2 (10%)"
std::string DescribeStep(const Dataset& dataset);

// Moves to the next step, and records a history event whose text contains `verb`.
void AdvanceStep(DatasetUpdate& dataset, std::string_view verb);

}  // namespace lockstep
