// The agent's state machine for one dataset: selects the next swap step, applies a completed step,
// and builds the node record that is reported to the coordinator. Pure.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "agent/store/store.h"
#include "agent/swap/retention.h"
#include "common/model/records.h"

namespace lockstep {

// This node's instructions, as last read from ZooKeeper.
struct Assignment {
  NodeRecord record;
  std::string target;
  std::optional<Artifact> artifact;  // Of the target.
  Duration drain_timeout{};
  Duration drain_delay{};  // Zero if no load balancer polls this agent.
  bool abort_streams = false;
  std::string rollout_id;  // Of the active rollout; empty if there is none.
  Duration fetch_timeout{};
  bool needs_fetch_permit = false;  // The spec sets max_fetching.
  RetentionPolicy retention;
  int64_t epoch = 0;  // Rollouts::epoch.
  Duration abort_grace{};
  Duration abort_grace_reduction{};  // How much a rollback has shortened `abort_grace`.
  std::string fleet_id;              // Rollouts::fleet_id.
  bool is_blue_green = false;
  VersionShares gate_weights;
};

enum class SwapStep {
  kNone,
  kFailReadiness,  // Fail /ready for drain_delay.
  kClose,          // Without a swap: the node, or its version, is leaving the fleet.
  kMarkDirty,      // Persist `dirty`, and close the gate unless the swap is hot.
  kDrain,
  kSwitchSymlink,
  kReload,
  kHealth,
  kCommit,  // Persist the new version, and clear `dirty`.
  kOpen,
  kUndrain,
  kAwaitLoadBalancer,  // Pass /ready for drain_delay, before another node may fail it.

  // The steps of a standby. kHealth follows kLoad. See standby_decisions.h.
  kBeginLoad,
  kLoad,
  kCommitLoad,
  kOpenStandby,
  kConfirmStandby,  // Wait until the service admits it.
  kPromote,         // Exchange the node's version and its standby.
  kCloseStandby,
  kDrainStandby,
  kBeginUnload,
  kUnload,
};

enum class LeaveState {
  kNotLeaving,
  kAnnounced,  // The record says `leaving`, and the node waits for its callers.
  kTimedOut,   // That wait has expired.
};

// In-memory state, which a crash loses. Every step can be repeated.
struct SwapProgress {
  std::string staged_version;
  std::string swapping_to;  // Set once `current` points to it, or it is loaded.
  SwapStep last_completed_step = SwapStep::kNone;  // The last step that succeeded.
  std::optional<Failure> failure;                  // Not yet confirmed to be in the node record.
  std::string activity;
  bool unavailable = false;  // As in NodeRecord.
  LeaveState leave_state = LeaveState::kNotLeaving;
  NodeTimes times;
  std::string fetching_version;  // The version for which it needs a fetch permit.
  bool has_peer_transfer = false;
  bool health_unknown = false;  // The slot does not start until a health check has completed.
  // These three are as in NodeRecord.
  bool service_down = false;
  bool data_missing = false;
  bool recent_abort = false;
  // The staged version must be checked again before the next step.
  bool integrity_check_pending = false;
  bool repairing = false;  // The loaded version is being staged again.
  bool retrying = false;   // It is fetching again, although its record has a retryable failure.
  int64_t accepted_verify_request = 0;
  bool standby_down = false;  // The standby fails its health checks.
  bool is_closed_for_other_dataset = false;
  bool needs_drain = false;  // This and the next are as in NodeRecord.
  std::string drain_reason;
  // The slot does not start until the memory check passes and no other dataset has a standby.
  bool awaits_resources = false;
};

[[nodiscard]] bool NeedsStaging(const LocalState& local, const SwapProgress& progress,
                                const Assignment& assignment);

[[nodiscard]] SwapStep GetNextStep(const LocalState& local, const SwapProgress& progress,
                                   const Assignment& assignment);

// Returns the state after `step` has succeeded.
[[nodiscard]] LocalState ApplyStep(SwapStep step, LocalState local, const Assignment& assignment);
[[nodiscard]] SwapProgress ApplyStep(SwapStep step, SwapProgress progress,
                                     const Assignment& assignment);

// Returns `state` changed so that the node closes until it has swapped again.
[[nodiscard]] LocalState MakeDirtyState(LocalState state);

// For a node without state.json. Returns a state that drains first, if `config` shows that the gate
// admits requests on a version of `dataset` or has yet to drain them.
[[nodiscard]] std::optional<LocalState> RecoverDeletedState(const RoutingConfig& config,
                                                            const std::string& dataset);

// Returns `progress` without the fields that `assignment` invalidates. `is_failure_reported` means
// that `progress.failure` has been written to ZooKeeper.
[[nodiscard]] SwapProgress ReconcileProgress(SwapProgress progress, const std::string& old_target,
                                             const Assignment& assignment,
                                             bool is_failure_reported);

// Returns `record` without the instructions that are stale if ZooKeeper was restored from a backup.
[[nodiscard]] NodeRecord ClearStaleAssignment(NodeRecord record, const LocalState& local);

// Returns `record` updated with this node's state. This also starts a slot (once the withdrawal is
// acknowledged, the data staged and the lock held) and commits it (once its version is loaded).
[[nodiscard]] NodeRecord AdvanceNodeRecord(NodeRecord record, const LocalState& local,
                                           const SwapProgress& progress, bool holds_lock);

struct ReportInput {
  const NodeRecord& stored;  // As last read from ZooKeeper.
  const LocalState& local;
  const SwapProgress& progress;
  std::string_view address, zone, data_directory_id;  // As in NodeRecord.
  bool counts_requests = false;
  bool holds_lock = false;
  bool has_joined = false;
  bool is_ahead_of_zookeeper = false;  // The local epoch exceeds ZooKeeper's.
};

// AdvanceNodeRecord() with the node's identity, and without the instructions that a restore made
// stale.
[[nodiscard]] NodeRecord BuildReport(const ReportInput& input);

// Includes the epoch and the times only in a `report` that must be written anyway.
[[nodiscard]] NodeRecord AddEpochAndTimes(NodeRecord report, const ReportInput& input);

}  // namespace lockstep
