// Reads the sampled nodes' reports during one rollout, and takes a look at them after each
// kReportInterval. It has its own mirror, so a report causes no leader pass. Owned by the Leader;
// use it on its loop only. A corrupt report is ignored.
#pragma once

#include <string>

#include "common/controller/traffic_comparison.h"
#include "common/model/dataset.h"
#include "common/runtime/coroutine.h"
#include "common/zookeeper/mirror.h"

namespace lockstep {

class AnalysisMonitor {
 public:
  // Requires dataset.IsBeingAnalyzed(). `request_pass` is called when the assessment has changed in
  // a way that may affect the rollout.
  AnalysisMonitor(Loop& loop, zk::Client& client, const Dataset& dataset, Task request_pass);

  // False if `dataset` has another rollout, other settings or no analysis by now.
  [[nodiscard]] bool AppliesTo(const Dataset& dataset) const;

  // Call it in each pass, with a dataset to which the monitor applies.
  const Assessment& Update(const Dataset& dataset);

 private:
  void ReadReport(const std::string& path, const zk::Znode* znode);
  void Reassess();
  void UpdateRecentCounts(bool is_evaluation);
  Coroutine<> RunEvaluationLoop();

  Loop& loop_;
  zk::Client& client_;
  const Spec spec_;
  const std::string rollout_id_;
  const std::string stable_;
  const std::string path_;
  const Task request_pass_;
  TrafficComparison comparison_;
  TrafficComparison::Reports reports_;
  Assessment assessment_;
  std::optional<size_t> step_;  // A step that was no worse is no evidence for the next.
  bool is_verdict_pending_ = true;
  std::map<std::string, int> target_node_counts_;   // By service.
  std::map<std::string, Instant> last_open_times_;  // When each of those counts last rose.
  zk::Mirror mirror_;
  Coroutine<> evaluation_loop_;
};

}  // namespace lockstep
