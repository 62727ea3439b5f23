#include "common/model/node_record.h"

#include <array>

namespace lockstep {

NodeRecord MakeServingNode(const std::string& version) {
  return {{.version = version, .phase = Phase::kServing}, {.allowed_version = version}};
}

Availability GetAvailability(const NodeRecord& record, bool present) {
  if (record.is_unhealthy()) return Availability::kUnhealthy;
  if (!record.is_in_service()) return Availability::kOutOfService;
  if (present) return Availability::kServing;
  return record.lost ? Availability::kLost : Availability::kAbsent;
}

std::string_view ToString(NodeState state) {
  return std::array{"serving", "fetching", "withdrawing", "queued", "swapping", "opening",
                    "leaving", "closed",   "drained",     "failed", "absent",   "lost"}
      .at(static_cast<size_t>(state));
}

NodeState GetNodeState(const NodeRecord& record, bool present, const std::string& target) {
  if (record.failure) return NodeState::kFailed;
  if (!present) return record.lost ? NodeState::kLost : NodeState::kAbsent;
  if (record.leaving) return NodeState::kLeaving;
  if (record.has_started_slot()) return NodeState::kSwapping;
  if (record.slot)
    return record.slot_state() == SlotState::kReady ? NodeState::kQueued : NodeState::kWithdrawing;
  if (record.drained) return NodeState::kDrained;
  if (record.is_opening()) return NodeState::kOpening;
  if (!target.empty() && !record.HasLoaded(target) && record.staged != target)
    return NodeState::kFetching;
  return record.is_in_service() ? NodeState::kServing : NodeState::kClosed;
}

}  // namespace lockstep
