// Checks the invariants after every event: against the simulated hosts where possible, and against
// the ZooKeeper tree for invariants about stored state. The rules that SimulatedFleet also has are
// in tests/simulation/invariants.h and grants.h.
#pragma once

#include <map>
#include <set>
#include <string>

#include "tests/simulation/loops/simulated_cluster.h"

namespace lockstep::sim {

class InvariantChecker {
 public:
  // Records the first violation in `cluster.violation`.
  explicit InvariantChecker(SimulatedCluster& cluster);

  void AfterEvent();

  // If nothing has changed for 3 s, each caller's routes must match the node records.
  void CheckCallerRoutes();

  // After a restore, no node may return to an older version until OnRolloutRequested() reports that
  // an operator has requested one. The checks that depend on stored state are disabled for the rest
  // of the run.
  void OnRestore();
  void OnRolloutRequested() { awaits_rollout_after_restore_ = false; }

  // While `forbidden`, every gate must be open, no route withdrawn, and no node drained.
  void ForbidDowntime(bool forbidden) { is_downtime_forbidden_ = forbidden; }

  // While `forbidden`, every request that a gate admits must find a node in each callee.
  void ForbidFailedRequests(bool forbidden) { are_failed_requests_forbidden_ = forbidden; }

  // From now on no load hook may run. If no node has to drain, each gate must also stop giving
  // `bad_version` unpinned requests within a second, and permanently. An empty version ends this.
  void ExpectRollbackWithoutLoad(const std::string& bad_version);

  // The dataset as stored in ZooKeeper, without its releases.
  [[nodiscard]] const Dataset& stored() const { return stored_; }

 private:
  struct HostObservation {
    std::set<std::string> open_versions;
    std::string current;
    uint64_t sequence = 0;
    bool may_finish_earlier_swap = false;
    int load_hook_count_before_rollback = 0;
    bool has_applied_rollback = false;
    // When each routing configuration that is open with no version was applied, by sequence number.
    std::map<uint64_t, Duration> unversioned_gate_times;
  };

  void Require(bool condition, const std::string& violation);
  void ReportViolation(const std::string& violation);  // Ignores an empty `violation`.
  void OnTransaction(const ServerTransaction& transaction,
                     const std::vector<ZnodeTree::Change>& changes);
  void ApplyZnodeChange(const std::string& path);
  void CheckWriterIsLeader(const ServerTransaction& transaction);
  void CheckStoredRoutes();
  void CheckUpdatedVersion();
  void CheckSymlinkAndLoadedVersion(const Host& host, const HostObservation& observed);
  void CheckNoDowntime(const Host& host);
  void CheckRollback(const Host& host, HostObservation& observed);
  bool ObserveGate(const Program& program, HostObservation& observed);
  void CheckClosing(const Program& program, const std::string& version);
  void CheckPairing();
  void CheckRequests();
  void CheckStableVersion();

  // Whether a hot swap has waited as long as it must for the requests that were admitted under the
  // routing configuration `sequence`.
  [[nodiscard]] bool HasHotSwapWaitExpired(const HostObservation& observed,
                                           uint64_t sequence) const;

  // Whether `program` has been connected and running long enough to have applied all updates.
  [[nodiscard]] bool IsResponsive(const Program& program) const;
  [[nodiscard]] const NodeRecord* FindNodeRecord(const Host& host) const;

  SimulatedCluster& cluster_;
  Dataset stored_;
  Duration last_change_time_{};
  int64_t last_change_zxid_ = 0;  // The last transaction that changed `stored_`.
  int64_t epoch_before_transaction_ = 0;
  std::map<const Host*, HostObservation> observations_;
  // Service and version of the nodes that have closed with no slot, as on a failure or to leave.
  std::set<std::pair<std::string, std::string>> unplanned_closures_;
  // The target of the latest rollback, to which an absent node may swap late. Restoring a backup of
  // another epoch clears it.
  std::string rolled_back_to_;
  std::set<std::string> finished_versions_;  // The versions whose rollout or rollback has finished.
  bool restored_ = false;
  bool awaits_rollout_after_restore_ = false;
  bool is_downtime_forbidden_ = false;
  bool are_failed_requests_forbidden_ = false;
  std::string bad_version_;  // See ExpectRollbackWithoutLoad().
  Duration rollback_time_{};
  uint64_t checked_change_count_ = 0;  // See CheckRequests().
};

}  // namespace lockstep::sim
