// Simulates an operator's commands. Each runs the real command's decision code on ZooKeeper's
// current contents, and commits the result immediately.
#pragma once

#include <functional>
#include <string>

#include "common/storage/fleet_mirror.h"
#include "tests/simulation/loops/simulated_cluster.h"

namespace lockstep::sim {

// A mirror of the ensemble's tree, read synchronously with no session or watches.
class TreeSnapshot {
 public:
  explicit TreeSnapshot(const ZnodeTree& tree);
  ~TreeSnapshot();
  [[nodiscard]] const FleetMirror& mirror() const { return *mirror_; }
  [[nodiscard]] const Dataset& dataset() const { return mirror_->dataset(kDataset); }

 private:
  class Reader;
  std::unique_ptr<Reader> reader_;
  std::unique_ptr<FleetMirror> mirror_;
};

class SimulatedOperator {
 public:
  explicit SimulatedOperator(SimulatedCluster& cluster) : cluster_(cluster) {}

  // These return false if the command was rejected or ZooKeeper is down.
  bool ApplySpec();
  bool RollOut(const std::string& version, bool preempt,
               std::optional<double> min_capacity = std::nullopt);
  bool RollBack(const std::string& version = "");  // Empty is the same as omitting --to.
  bool UpdateDataset(const std::string& command, const std::function<void(DatasetUpdate&)>& decide);

  [[nodiscard]] std::string MakeNextVersion() { return "T" + std::to_string(++version_count_); }

 private:
  bool RunCommand(
      const std::string& text,
      const std::function<std::vector<zk::Op>(const TreeSnapshot&, const Attribution&)>& decide);
  bool SubmitRolloutRequest(const std::string& text, Rollout rollout);

  SimulatedCluster& cluster_;
  int version_count_ = 0;
  int request_count_ = 0;
};

}  // namespace lockstep::sim
