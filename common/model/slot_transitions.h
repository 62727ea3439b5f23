// Every change to a node's slot. Pure: the caller writes the record with compare-and-set.
//
//   kNone --GrantSlot--> kWithdrawing --acknowledged--> kReady --StartSlot--> kStarted --EndSlot
//
// The leader may revoke a slot until it has started, and afterwards only retarget it or time it
// out.
#pragma once

#include <string>

#include "common/model/node_record.h"

namespace lockstep {

// By the leader, or by a lock holder in queue order. A node that is out of service has nothing to
// keep serving, so it drains in every `mode`, as does one that cannot load a standby.
inline Slot& GrantSlot(NodeRecord& record, const std::string& version, int lock_permits,
                       SwapMode mode) {
  if (!record.is_in_service() || record.needs_drain) mode = SwapMode::kDrain;
  return record.slot.emplace(Slot{.version = version, .lock_permits = lock_permits, .mode = mode});
}

// Called by the agent. Sets `dirty`, and kDraining if `will_close`, before the node closes. This
// saves a write, and is safe because it only underestimates capacity.
inline void StartSlot(NodeRecord& record, bool will_close) {
  record.slot.value().started = true;
  if (!record.has_in_place_slot()) return;
  record.dirty = true;
  if (will_close) record.phase = Phase::kDraining;
}

// Keeps the withdrawal. For a slot that has no version left, or is from a restored backup.
inline void DropSlot(NodeRecord& record) { record.slot.reset(); }

// By the leader, when the target changes during a swap. An empty `version` drops the slot.
inline void RetargetSlot(NodeRecord& record, const std::string& version) {
  record.slot.value().version = version;
  if (version.empty()) DropSlot(record);
}

// By the agent, once it has loaded the slot's version (the commit) or has failed.
inline void EndSlot(NodeRecord& record) {
  if (record.has_in_place_slot()) record.withdrawal.reset();
  record.slot.reset();
}

// By the leader. If the slot had not started, the node resumes serving its loaded version.
inline void RevokeSlot(NodeRecord& record) {
  if (record.has_in_place_slot())
    record.allowed_version = record.phase == Phase::kServing && !record.dirty ? record.version : "";
  EndSlot(record);
}

}  // namespace lockstep
