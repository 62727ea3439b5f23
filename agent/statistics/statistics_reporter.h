// Writes a node's request counts to ZooKeeper while the leader samples the node. Owned by a
// NodeAgent; use it on its loop only. A failed write is replaced by the next report.
#pragma once

#include <string>

#include "agent/statistics/request_monitor.h"
#include "agent/swap/node_hooks.h"
#include "common/model/node_statistics.h"
#include "common/zookeeper/client.h"

namespace lockstep {

class StatisticsReporter {
 public:
  StatisticsReporter(Loop& loop, zk::Client& client, RequestMonitor& monitor, NodeName name);

  // Reports on `version` for `rollout`. An empty `rollout` ends the reports and deletes the znode.
  void SetReportedVersion(const std::string& rollout, const std::string& version, Duration warm_up);

 private:
  Coroutine<> SendReports(NodeStatistics report, Duration warm_up);
  Coroutine<bool> WriteReport(std::string text);
  [[nodiscard]] RequestCounts GetCounts(const std::string& version) const;

  Loop& loop_;
  zk::Client& client_;
  RequestMonitor& monitor_;
  const NodeName name_;
  const std::string path_;
  std::string rollout_;
  std::string version_;
  bool znode_exists_ = false;  // As far as the last reply shows.
  Coroutine<> reports_;
};

}  // namespace lockstep
