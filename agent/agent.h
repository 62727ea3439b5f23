// The agent's control loop. For each dataset of the node, a pass reads the ZooKeeper mirror, runs
// the swap steps that are due, publishes the routing config and writes the node's report.
// Single-threaded: use it on its loop only.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "agent/config.h"
#include "agent/dataset_agent.h"
#include "agent/routing/data_plane.h"
#include "agent/store/store.h"
#include "agent/swap/swapper.h"
#include "common/runtime/hook_runner.h"

namespace lockstep {

// The agent's interface to the operating system. No other code in the loop accesses a disk or
// starts a process.
struct Platform {
  std::string data_directory_id;
  std::string location;          // "HOST:DATA_DIR".
  std::string ack_token_prefix;  // Random, and new with each start.
  DatagramTransport* transport = nullptr;
  std::function<std::unique_ptr<DataPlane>(Task on_progress)> make_data_plane;
  std::function<std::unique_ptr<Store>(const std::string& dataset)> make_store;
  std::function<std::unique_ptr<HookRunner>(const std::string& dataset)> make_runner;
};

class Agent {
 public:
  // A fatal error, such as a node name that is in use, propagates from the loop as an exception.
  Agent(Loop& loop, zk::Client& client, const AgentConfig& config, const Platform& platform);

  // Whether an external load balancer should send requests here.
  [[nodiscard]] bool is_ready() const;

  // Whether any dataset has joined since the agent started.
  [[nodiscard]] bool HasJoined() const;
  [[nodiscard]] bool HasStableVersion(const std::string& dataset) {
    return publisher_.GetDatasetRoutes(dataset).has_stable_version;
  }

  // The routes file has been written or HAProxy is running. Does not depend on ZooKeeper.
  [[nodiscard]] bool has_started() const { return has_started_; }

  // One for each dataset. A gateway has none.
  [[nodiscard]] std::vector<const Swapper*> swappers() const {
    return {swappers_.begin(), swappers_.end()};
  }

  RequestMonitor& request_monitor() { return request_monitor_; }

  // The maximum over its datasets' specs, as last read.
  [[nodiscard]] Duration GetDrainTimeout() const;

  // Call it periodically. Restores the routes and the data if their files have been deleted.
  void DetectDeletion();

  // Withdraws and closes the node, then removes it from ZooKeeper if that is reachable.
  void Leave();
  [[nodiscard]] bool is_closed() const;
  [[nodiscard]] bool is_deregistered() const;

 private:
  void RunReconcilePass();
  void UpdateDrainTimeout();

  Loop& loop_;
  zk::Client& client_;
  CoalescedTask wakeup_;
  std::unique_ptr<DataPlane> data_plane_;
  RoutingPublisher publisher_;
  RequestMonitor request_monitor_;
  std::vector<std::unique_ptr<DatasetAgent>> agents_;
  std::vector<Swapper*> swappers_;            // Owned by `agents_`.
  std::unique_ptr<FleetMirror> spec_mirror_;  // Set only while the data plane needs drain_timeout.
  bool has_started_ = false;
  std::string last_error_;
  Subscription retry_timer_;
};

}  // namespace lockstep
