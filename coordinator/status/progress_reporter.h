// Converts successive statuses of a rollout into log lines and progress bars. No I/O.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/status/status.h"

namespace lockstep {

class ProgressReporter {
 public:
  // With `is_rollback`, nodes that start out on the target are not reported.
  explicit ProgressReporter(bool is_rollback) : is_rollback_(is_rollback) {}

  // Returns the changes since the last call: a line per changed node on a small fleet, one summary
  // per second on a large one, and the blockers once no node has changed for kBlockerReportDelay.
  // For a blue-green dataset, also the traffic shares once the target has one.
  std::vector<std::string> CollectNewLines(const DatasetStatus& status, Instant now);

  // nullopt if the initial capacity was zero, as in a first rollout.
  [[nodiscard]] std::optional<double> lowest_capacity() const { return lowest_capacity_; }

 private:
  std::vector<std::string> CollectNodeChanges(const DatasetStatus& status);
  void AddTrafficChange(const DatasetStatus& status, Instant now, std::vector<std::string>& lines);

  bool is_rollback_;
  std::map<std::string, std::string> last_node_texts_;  // By node id.
  std::string summary_;
  std::string traffic_line_;
  std::vector<std::string> blocker_lines_;
  std::vector<std::string> fetch_lines_;
  Instant last_fetch_report_time_;
  Instant last_summary_time_;
  Instant last_traffic_report_time_;
  Instant last_change_time_;
  std::optional<double> lowest_capacity_;
};

// Returns one line per service, each at most `width` characters.
std::vector<std::string> FormatProgressBars(const DatasetStatus& status, size_t width);

}  // namespace lockstep
