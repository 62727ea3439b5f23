#include <algorithm>

#include "common/scheduler/fleet_counts.h"
#include "coordinator/status/render.h"

namespace lockstep {

PlanReport MakePlanReport(const Dataset& dataset, const Rollout& rollout,
                          const std::map<std::string, MeanDurations>& mean_durations) {
  const Spec& spec = *dataset.spec;
  PlanReport report{.dataset = spec.dataset,
                    .forecast = SimulateRollout(dataset, rollout),
                    .floor = GetCapacityFloor(spec, rollout.min_capacity),
                    .is_blue_green = HasBlueGreenService(spec),
                    .rollout = rollout};
  report.duration = EstimateDuration(report.forecast, mean_durations);
  for (const ServiceCounts& counts : CountNodes(dataset).services) {
    for (auto [node, record] : dataset.service(counts.service).nodes) {
      record.failure.reset();  // The forecast assumes that failed nodes are retried.
      if (counts.WillLoadStandby(record))
        report.loading_nodes.insert(MakeNodeId(counts.service, node));
    }
  }
  const auto has_draining_swap = [&](const Forecast::Wave& wave) {
    return !report.SelectNodes(wave, /*loads=*/false).empty();
  };
  if (spec.services.size() > 1 &&
      (!report.is_blue_green || std::ranges::any_of(report.forecast.waves, has_draining_swap)))
    report.abort_grace = GetAbortGrace(spec, rollout.rollback);
  return report;
}

}  // namespace lockstep
