// A dataset's history, together with the timings of its rollouts.
#pragma once

#include <map>
#include <ranges>
#include <string>

#include "common/model/history.h"

namespace lockstep {

struct HistoryReport {
  History history;
  std::map<std::string, Timings> timings;  // By rollout id.

  // Returns null unless `event` ends a rollout whose timings are kept.
  [[nodiscard]] const Timings* FindTimings(const Event& event) const {
    const auto found = timings.find(event.rollout);
    return event.result && found != timings.end() ? &found->second : nullptr;
  }

  // By service, from the last finished rollout that swapped any of the service's nodes.
  [[nodiscard]] std::map<std::string, MeanDurations> GetLatestMeanDurations() const {
    std::map<std::string, MeanDurations> durations;
    for (const Event& event : history.events | std::views::reverse) {
      const Timings* found = FindTimings(event);
      if (found && event.result->outcome == Outcome::kFinished)
        durations.insert_range(found->services);
    }
    return durations;
  }
};

}  // namespace lockstep
