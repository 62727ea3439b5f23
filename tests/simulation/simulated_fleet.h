// An in-memory fleet that runs the real decision functions of the coordinator and the agents in a
// seeded random order. Agents act on what they last read, and stale writes are rejected.
#pragma once

#include <functional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "agent/swap/swap_decisions.h"
#include "common/controller/reconcile.h"

namespace lockstep::test {

struct SimulatedNode {
  std::string service;
  std::string name;
  double speed = 1;  // Relative probability of running the next event.
  bool alive = true;
  std::string reload_failure_version;  // The reload hook fails for this version.
  std::string verify_failure_version;  // The verify hook fails for this version.
  bool has_failed_reload = false;

  LocalState local;
  SwapProgress progress;
  Assignment assignment;
  std::set<std::string> routed_callees;  // Callees, as of the routes that it last read.
  std::map<std::string, int64_t> seen_rounds;

  [[nodiscard]] std::string id() const { return MakeNodeId(service, name); }
};

class SimulatedFleet {
 public:
  // A random connected DAG, with random sizes, zones, budgets and speeds, all serving T1.
  SimulatedFleet(unsigned seed, int min_size, int max_size, int max_service_count = 5);

  // Assigns each node one of `versions`, such that its callees also serve that version.
  void AssignVersions(const std::vector<std::string>& versions);

  // Returns false once no event can change the state.
  bool RunNextEvent();

  // Throws an Error if the request is rejected.
  void RequestRollout(const std::string& version, bool rollback = false);
  void RequestRollout(const Rollout& rollout);
  void RunCommand(const std::function<void(DatasetUpdate&)>& decide);

  void StartDeparture(SimulatedNode& node);
  void KillNode(SimulatedNode& node);
  void JoinNode(const std::string& service);
  void AdvanceTime(Duration duration);

  // Returns false if the coordinator has no deadline.
  bool AdvanceToNextDeadline();

  // Both bounds are inclusive.
  int RandomInt(int min_value, int max_value);
  SimulatedNode& PickRandomNode() {
    return nodes[RandomInt(0, static_cast<int>(nodes.size()) - 1)];
  }
  [[nodiscard]] int GetMinServiceSize() const;

  Dataset stored;  // The contents of ZooKeeper.
  std::vector<SimulatedNode> nodes;

 private:
  bool RunCoordinatorPass();
  bool ReadAssignment(SimulatedNode& node);
  static bool RunAgentStep(SimulatedNode& node);
  bool WriteNodeReport(SimulatedNode& node);
  void CommitDataset(Dataset next);
  void EnableAllEvents();

  std::mt19937 random_;
  double coordinator_speed_;
  LeaderMemory memory_;
  std::optional<Instant> next_deadline_;
  std::map<std::string, std::set<std::string>> routed_ids_;  // As last published, by service.
  Instant now_;
  WallTime wall_time_;
  // Three per node (read, act, write), then one for the coordinator. Zero for an event that had no
  // effect when last run.
  std::vector<double> event_weights_;
  int joined_count_ = 0;
};

}  // namespace lockstep::test
