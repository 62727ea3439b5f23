// Predicts a rollout's feasibility, waves and duration by running the planner on a copy of the
// dataset. Pure.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/model/dataset.h"

namespace lockstep {

// Returns `dataset` as it would be once every node that is not lost or drained serves `version`.
Dataset AssumeAllServing(Dataset dataset, const std::string& version);

// Returns why `rollout` cannot keep its floor or take its canary steps from the current state, with
// a suggested action. Returns nullopt if it is feasible.
std::optional<std::string> ExplainInfeasibility(const Dataset& dataset, const Rollout& rollout);

// True if `rollout` could start once the fleet has returned to the fallback version.
bool IsFeasibleAfterRollback(const Dataset& dataset, const Rollout& rollout);

// Returns comma-separated actions that compensate for the `absent` nodes. Suggests removing them
// only if the active rollout could then finish.
std::string SuggestActionForAbsentNodes(const Dataset& dataset,
                                        const std::vector<std::string>& absent);

struct Forecast {
  struct Wave {
    std::vector<std::string> nodes;  // Nodes that swap concurrently, in grant order.
    double capacity = 0;             // The capacity during the wave.
    std::vector<CanaryStep> holds;   // The holds that follow the wave.
    std::set<std::string> services;
  };
  std::vector<Wave> waves;
  double lowest_capacity = 0;
};

// Assumes that all swaps take equally long, and that absent nodes that are not lost return.
Forecast SimulateRollout(const Dataset& dataset, const Rollout& rollout);

// Includes timed holds but not manual ones. Returns nullopt if `mean_durations` lacks a service
// that swaps.
std::optional<Duration> EstimateDuration(
    const Forecast& forecast, const std::map<std::string, MeanDurations>& mean_durations);

// Returns a healthy dataset with `sizes` nodes by service, named 1, 2, 3..., all serving `version`.
Dataset MakeSyntheticDataset(const Spec& spec, const std::map<std::string, int>& sizes,
                             const std::string& version);

}  // namespace lockstep
