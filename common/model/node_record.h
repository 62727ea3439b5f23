// The stored record of one node, and the states that are derived from it. Plain value types.
//
// The agent and the leader both write the record with compare-and-set, so a grant is based on the
// node's current state, and a commit on the current slot. Each sets the fields of its own section,
// except when a swap starts, fails or times out, and after a restore of ZooKeeper. The changes to a
// slot are in slot_transitions.h.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "common/base/unknown_fields.h"
#include "common/model/fetched_bytes.h"
#include "common/model/history.h"
#include "common/model/peers.h"
#include "common/model/rollouts.h"

namespace lockstep {

enum class Phase {
  kClosed,    // No request is in flight.
  kServing,   // Its gate is open and `undrain` has returned.
  kDraining,  // The node is closing, and requests may still be in flight.
};
std::string_view ToString(Phase phase);

// A blue-green node can hold a second version, its standby. That is the target from its load until
// it has all traffic. The agent then promotes it, and the previous version becomes the standby.
enum class StandbyPhase { kNone, kLoading, kClosed, kOpening, kOpen, kDraining, kUnloading };
std::string_view ToString(StandbyPhase phase);

struct Standby {
  std::string version;  // Empty if and only if `phase` is kNone.
  StandbyPhase phase = StandbyPhase::kNone;

  [[nodiscard]] bool is_admitting() const {
    return phase == StandbyPhase::kOpening || phase == StandbyPhase::kOpen;
  }
  [[nodiscard]] bool may_have_requests() const {
    return is_admitting() || phase == StandbyPhase::kDraining;
  }
  [[nodiscard]] bool is_loaded() const {
    return may_have_requests() || phase == StandbyPhase::kClosed;
  }
  [[nodiscard]] bool HasLoaded(const std::string& label) const {
    return is_loaded() && version == label;
  }
  bool operator==(const Standby&) const = default;
};

// Permission for one node to swap to `version`.
struct Slot {
  std::string version;
  int lock_permits = 1;  // The permit count of the service's lock.
  bool started = false;  // Set by the agent before it closes. Until then revoking is safe.
  SwapMode mode = SwapMode::kDrain;
  bool self_granted = false;  // Claimed by the node in queue order; it no longer needs the lock.
  UnknownFields unknown;
  bool operator==(const Slot&) const = default;
};

enum class SlotState {
  kNone,
  kWithdrawing,  // Callers may still send requests to the node.
  kReady,        // The agent starts once it holds the lock and has the data.
  kStarted,
};

// A node's removal from the routes, for a swap or permanently.
struct Withdrawal {
  int64_t round = 0;      // The AckRound that its callers must acknowledge.
  bool complete = false;  // They have acknowledged it or timed out, so the node may close.
  UnknownFields unknown;
  bool operator==(const Withdrawal&) const = default;
};

// A node's phase durations in one rollout, the waits that were cut short, and what it fetched.
struct NodeTimes {
  std::string rollout;
  PhaseTimes phases;
  int cut_request_count = 0;        // Closed at drain_timeout.
  bool abort_grace_capped = false;  // A rollback ended its wait for abort_grace early.
  FetchedBytes fetched;
  UnknownFields unknown;
  bool operator==(const NodeTimes&) const = default;
};

// The node's state, as its agent reports it.
struct AgentFields {
  std::string version;  // The loaded version. Empty before the first load.
  std::string staged;   // A version that is on its disk, verified.
  Phase phase = Phase::kClosed;
  bool dirty = false;  // A swap began and did not finish: only another swap can reopen the node.
  // Open for this dataset, but the gate is closed for another dataset or the service is down.
  bool unavailable = false;
  bool service_down = false;  // `unavailable` is set because the service is down.
  bool data_missing = false;  // `unavailable` is set because its data was deleted.
  // The service was down before the swap and has not recovered, so the data is not the cause.
  bool down_before_swap = false;
  bool recent_abort = false;     // During a rollout: its swap would have to wait for abort_grace.
  bool leaving = false;          // The agent is stopping, and will remove the node.
  bool adopted = false;          // `version` is the data that the node had before Lockstep.
  bool counts_requests = false;  // Its gate reports its requests to the agent.
  std::string zone;
  int64_t epoch = 0;  // See restore_detection.h.
  Standby standby;
  bool needs_drain = false;  // In a blue-green service: it cannot load a standby.
  bool operator==(const AgentFields&) const = default;
};

// The leader's instructions to the node.
struct LeaderFields {
  std::string allowed_version;  // The version that it may serve. With a slot: after the swap.
  // The version to load instead of the target while the rollout is paused or in its canary steps.
  std::string fallback_version;
  int lock_permits = 0;  // In queue order, the lock's permit count if the node may queue, else 0.
  bool lost = false;     // Absent for longer than absent_grace.
  bool sampled = false;  // It reports its requests for the analysis of the active rollout.
  std::string allowed_standby;  // The standby's version, if the gate may admit it.
  std::string unload_version;   // The standby's version, if the agent must unload it.
  bool operator==(const LeaderFields&) const = default;
};

// Fields that one writer sets and another clears.
struct SharedFields {
  std::optional<Slot> slot;
  std::optional<Withdrawal> withdrawal;
  std::optional<Failure> failure;
  std::string fetch_permit;            // Under max_fetching, the version that it may fetch.
  std::optional<PeerPlan> peer_plan;   // The agent clears it when its fetch ends.
  std::optional<Attribution> drained;  // Set by `node drain`.
  // The time of a `node retry`, in Unix milliseconds. The agent clears it as it starts to verify.
  int64_t verify_request = 0;
  bool operator==(const SharedFields&) const = default;
};

// Also written by the agent. The choice of the next node must not depend on these fields, because
// snapshot reduction treats idle nodes that differ only in them as interchangeable.
struct NodeMetadata {
  std::string address;
  std::string digest;    // The digest of `version`.
  std::string activity;  // The current swap step, if it is slow.
  std::string
      data_directory_id;  // Equals Presence::data_directory_id. Used to detect a renamed node.
  NodeTimes times;
  std::string drain_reason;  // Why `needs_drain` was last set for the target.
  UnknownFields unknown;
  bool operator==(const NodeMetadata&) const = default;
};

struct NodeRecord : AgentFields, LeaderFields, SharedFields, NodeMetadata {
  [[nodiscard]] SlotState slot_state() const {
    if (!slot) return SlotState::kNone;
    if (slot->started) return SlotState::kStarted;
    return is_withdrawal_complete() || slot->mode != SwapMode::kDrain ? SlotState::kReady
                                                                      : SlotState::kWithdrawing;
  }
  [[nodiscard]] bool has_started_slot() const { return slot && slot->started; }
  [[nodiscard]] bool has_unstarted_slot() const { return slot && !slot->started; }
  // True if the slot replaces `version`. A blue-green slot does not affect how that is served.
  [[nodiscard]] bool has_in_place_slot() const {
    return slot && slot->mode != SwapMode::kBlueGreen;
  }
  [[nodiscard]] bool is_withdrawal_complete() const { return withdrawal && withdrawal->complete; }

  [[nodiscard]] const PeerPlan* FindPeerPlan(const std::string& part_id) const {
    return peer_plan && peer_plan->part_id == part_id ? &*peer_plan : nullptr;
  }

  // True if the node may serve its loaded version.
  [[nodiscard]] bool is_allowed_to_serve() const {
    return !has_in_place_slot() && !dirty && !leaving && !allowed_version.empty() &&
           allowed_version == version;
  }
  [[nodiscard]] bool is_serving() const {
    return is_allowed_to_serve() && phase == Phase::kServing;
  }
  [[nodiscard]] bool is_opening() const {
    return is_allowed_to_serve() && phase != Phase::kServing && !failure;
  }

  // True if the node is closing without a slot. False after a failed swap, which does not proceed.
  [[nodiscard]] bool is_closing() const {
    return !has_in_place_slot() && phase != Phase::kClosed && !is_allowed_to_serve() &&
           !(failure && dirty);
  }

  // True if callers should send requests to the node.
  [[nodiscard]] bool is_in_service() const {
    const bool is_hot_swapping = slot && slot->mode == SwapMode::kHot && !leaving;
    return !unavailable && phase == Phase::kServing && (is_hot_swapping || is_allowed_to_serve());
  }

  // Its service is down or its data deleted, but it is open: callers try it as a last resort.
  [[nodiscard]] bool is_unhealthy() const { return (service_down || data_missing) && is_serving(); }

  // True if the node has failed or been drained, so that a rollout does not wait for it.
  [[nodiscard]] bool IsExcluded() const {
    return !slot && (drained || failure) && !is_in_service();
  }

  // True if the node has loaded `target` or started a swap to it, successfully or not.
  [[nodiscard]] bool HasAttempted(const std::string& target) const {
    return version == target || standby.version == target ||
           (has_started_slot() && slot->version == target);
  }

  // True if the node needs no swap to serve `target`.
  [[nodiscard]] bool HasLoaded(const std::string& target) const {
    return !slot && ((!dirty && version == target) || standby.HasLoaded(target));
  }

  // The standby's version if callers may send requests for it, and otherwise "".
  [[nodiscard]] std::string GetServedStandby() const {
    return standby.phase == StandbyPhase::kOpen && allowed_standby == standby.version
               ? standby.version
               : "";
  }

  // True if the node is serving `label`, as its version or as its standby.
  [[nodiscard]] bool Serves(const std::string& label) const {
    return is_serving() && (version == label || (!label.empty() && GetServedStandby() == label));
  }

  // True if the agent has yet to open, close or unload the standby.
  [[nodiscard]] bool is_standby_changing() const {
    if (standby.phase == StandbyPhase::kOpen) return allowed_standby.empty();
    if (standby.phase != StandbyPhase::kClosed) return standby.phase != StandbyPhase::kNone;
    return !allowed_standby.empty() || !unload_version.empty();
  }

  // True if the planner decides when the node swaps, provided it is present and lacks the target.
  [[nodiscard]] bool IsAwaitingSlot() const {
    return !slot && !failure && !is_opening() && !leaving && !drained && fallback_version.empty();
  }
  [[nodiscard]] bool CanSwapTo(const std::string& target) const {
    return IsAwaitingSlot() && !is_closing() && staged == target && !HasLoaded(target) &&
           standby.version.empty();
  }

  // True if the node has, or may at any moment admit, a request on version `label`.
  [[nodiscard]] bool MayHaveRequestsOn(const std::string& label) const {
    return allowed_version == label || (phase != Phase::kClosed && version == label) ||
           (!standby.version.empty() && standby.version == label &&
            (allowed_standby == label || standby.may_have_requests()));
  }

  bool operator==(const NodeRecord&) const = default;
};

NodeRecord MakeServingNode(const std::string& version);

// Whether a node can answer requests on its loaded version. The planner's counts, the routes and
// `status` all derive from it.
enum class Availability {
  kServing,
  kUnhealthy,  // See NodeRecord::is_unhealthy.
  kAbsent,     // It was in service when its agent disconnected.
  kLost,       // The same, longer ago than absent_grace.
  kOutOfService,
};
Availability GetAvailability(const NodeRecord& record, bool present);

// A node's position in its life cycle, as `status` names it.
enum class NodeState {
  kServing,
  kFetching,     // Fetches the target. A serving node continues to serve.
  kWithdrawing,  // Has a slot, and waits for its callers to stop sending.
  kQueued,       // Has a slot, and waits for the service's lock.
  kSwapping,
  kOpening,
  kLeaving,
  kClosed,  // Has no data yet, or waits for a slot or for its callees.
  kDrained,
  kFailed,
  kAbsent,
  kLost,
};
std::string_view ToString(NodeState state);
NodeState GetNodeState(const NodeRecord& record, bool present, const std::string& target);

}  // namespace lockstep
