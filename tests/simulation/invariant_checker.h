// Runs a SimulatedFleet and checks the invariants against the nodes' local state after each event.
// The rules are in invariants.h and grants.h.
#pragma once

#include <set>
#include <string>

#include "tests/simulation/simulated_fleet.h"

namespace lockstep::test {

class InvariantChecker {
 public:
  explicit InvariantChecker(SimulatedFleet& fleet) : fleet_(fleet) {}

  // Runs `max_event_count` events, or until the fleet is idle. Returns the first invariant
  // violation, or an empty string. With the default `max_event_count`, a fleet that never becomes
  // idle is a violation.
  std::string Run(int max_event_count = 1'000'000);

  // The minimum so far, counting the nodes that were serving.
  [[nodiscard]] double lowest_capacity() const { return lowest_capacity_; }

 private:
  // Each applies a rule of invariants.h to the nodes that are not exempt, and returns its result.
  [[nodiscard]] std::string FindPairingViolation() const;
  [[nodiscard]] std::string FindWithdrawalViolation(
      const std::set<std::string>& were_serving) const;
  [[nodiscard]] std::string FindUpdatedVersionViolation(const Dataset& before) const;

  SimulatedFleet& fleet_;
  std::set<std::string> routed_nodes_;  // Nodes that have been in service since they last opened.
  // Service and version; includes removed nodes.
  std::set<std::pair<std::string, std::string>> versions_of_dead_nodes_;
  double lowest_capacity_ = 1;
};

}  // namespace lockstep::test
