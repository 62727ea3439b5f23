// Runs the real agents and coordinators of one dataset as supervised, simulated processes. Owns the
// scheduler, the ensemble and the hosts.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>

#include "common/controller/leader.h"
#include "tests/simulation/loops/client.h"
#include "tests/simulation/loops/host.h"

namespace lockstep::sim {

// A retain_previous that outlasts the period in which a scenario waits for a fault-free rollout.
inline constexpr Duration kLongRetention = std::chrono::seconds(40);

// The state of one process, from its start until it is killed.
struct ProgramInstance {
  ProgramInstance(Scheduler& scheduler, Ensemble& ensemble, const std::string& name,
                  std::function<void(const std::string&)> on_termination)
      : loop(scheduler, name, std::move(on_termination)), client(scheduler, loop, ensemble) {}

  SimLoop loop;
  SimClient client;
  std::unique_ptr<DatagramTransport> transport;
  std::unique_ptr<Agent> agent;
  std::unique_ptr<Leader> leader;
  bool ever_connected = false;
  Subscription session_subscription;
};

struct Program {
  std::string name;
  Host* host = nullptr;  // Null for a coordinator.
  std::unique_ptr<ProgramInstance> instance;
  int start_count = 0;
  bool leaving = false;

  // The end of its latest downtime, pause or partition. Its state may be stale until then.
  Duration disrupted_until{};
};

class SimulatedCluster {
 public:
  // Generates a spec, the hosts and the network latencies from `seed`.
  SimulatedCluster(uint64_t seed, SwapMode mode);

  // Does nothing if `program` is already running.
  void Start(Program& program);

  // The supervisor restarts `program` after `downtime`.
  void Kill(Program& program, Duration downtime);

  // Leaves the fleet as --leave-on-exit does, and rejoins after `downtime`.
  void Leave(Program& program, Duration downtime);

  void MarkDisrupted(Program& program, Duration duration);
  void AppendLog(const std::string& line);

  [[nodiscard]] bool CanAllNodesLoadStandby() const;

  const bool uses_hot_swaps;
  const bool uses_blue_green_swaps;
  Scheduler scheduler;
  Ensemble ensemble;
  Spec spec;
  FaultSettings fault_settings;
  std::map<std::string, Host> hosts;  // By address.
  std::list<Program> programs;
  std::string violation;  // The first invariant violation, or empty.
  std::vector<std::string> log;

 private:
  void AddHost(Host host);

  // Returns the highest floor at which those hosts can swap.
  double AddServiceHosts(const std::string& service, bool has_zones);
  void StartAgent(Program& program);
  void ScheduleKillAfterDeparture(Program& program, Duration downtime, Duration deadline);

  const SimEnvironment environment_{scheduler, fault_settings, hosts};
};

}  // namespace lockstep::sim
