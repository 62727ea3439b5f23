// Tracks when a request last lost its connection at the gate. HAProxy only counts aborts, so the
// time is that of the observation. It is stored in HAProxy's variables for the next agent. Pure.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "agent/haproxy/layout.h"
#include "agent/haproxy/proxy_plan.h"
#include "common/base/units.h"

namespace lockstep {

struct AbortRecord {
  std::optional<int64_t> count;  // HAProxy's count that `time` covers. nullopt before a takeover.
  std::optional<Instant> time;
};

// `now` must be later than the observation of `state`.
inline AbortRecord UpdateAbortRecord(AbortRecord record, const ProxyState& state, Instant now) {
  if (!record.count) {
    record.count = state.GetInteger(layout::kAbortCountVariable);
    // The monotonic clock is system-wide, and no HAProxy outlives a boot.
    if (const int64_t stored_ms = state.GetInteger(layout::kAbortTimeVariable); stored_ms > 0) {
      const Instant stored = std::min(Instant(std::chrono::milliseconds(stored_ms)), now);
      record.time = std::max(record.time.value_or(stored), stored);
    }
  }
  if (record.count != state.gate.abort_count) return {state.gate.abort_count, now};
  return record;
}

// Returns the commands that store `record`. With `has_replaced_processes`, the count is stored as
// unknown, because a predecessor's aborts go unobserved while no agent runs.
inline std::vector<std::string> GetAbortRecordCommands(const AbortRecord& record,
                                                       const ProxyState& state,
                                                       bool has_replaced_processes) {
  std::vector<std::string> commands;
  const auto set_variable = [&](const char* name, int64_t value) {
    if (state.GetInteger(name) != value)
      commands.push_back(fmt::format("set var {} int({})", name, value));
  };
  const auto time = record.time.value_or(Instant()).time_since_epoch();
  // The time is first, so that a stored count is always covered by the stored time.
  set_variable(layout::kAbortTimeVariable,
               std::chrono::ceil<std::chrono::milliseconds>(time).count());
  set_variable(layout::kAbortCountVariable,
               has_replaced_processes ? layout::kUnknownAbortCount
                                      : record.count.value_or(layout::kUnknownAbortCount));
  return commands;
}

// Whether the call ports have had calls with Lockstep-Version, and none without.
inline bool IsVersionHeaderForwarded(const ProxyState& state) {
  return state.GetInteger(layout::kCallWithHeaderVariable) != 0 &&
         state.GetInteger(layout::kCallWithoutHeaderVariable) == 0;
}

}  // namespace lockstep
