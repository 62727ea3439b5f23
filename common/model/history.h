// A dataset's event history and per-node rollout timings. Both are bounded in size. Pure.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/unknown_fields.h"
#include "common/model/rollouts.h"

namespace lockstep {

enum class EventKind {
  // Rollout lifecycle events, which are sent to `serve --notify`.
  kStart,
  kHold,
  kFailure,
  kFinish,
  // Other events.
  kApply,
  kRequest,
  kDrop,  // A waiting rollout was dropped.
  kStep,  // A canary step was passed.
  kPause,
  kResume,
  kNode,
};
std::string_view ToString(EventKind kind);

struct RolloutSummary {
  Outcome outcome = Outcome::kFinished;
  Duration duration{};
  double lowest_capacity = 0;
  UnknownFields unknown;
  bool operator==(const RolloutSummary&) const = default;
};

struct Event {
  EventKind kind = EventKind::kStart;
  Attribution attribution;
  std::string text;  // For display.
  std::vector<std::string> nodes;
  std::string output;   // The output of a failed hook.
  std::string rollout;  // The id of the related rollout, if any.
  std::string version;
  std::string rule;                      // For kHold: the rule's name, as in `status`.
  std::optional<RolloutSummary> result;  // For kFinish.
  int64_t number = 0;                    // Assigned by AppendEvents.
  UnknownFields unknown;
  bool operator==(const Event&) const = default;
};

struct History {
  std::vector<Event> events;  // Oldest first.
  UnknownFields unknown;

  [[nodiscard]] int64_t last_number() const { return events.empty() ? 0 : events.back().number; }
  bool operator==(const History&) const = default;
};

inline constexpr size_t kMaxEvents = 300;
inline constexpr size_t kMaxTimedRollouts = 20;
inline constexpr size_t kMaxTimedNodes = 1000;

// Numbers and appends `new_events`. Drops the oldest events beyond kMaxEvents or a text size limit.
History AppendEvents(History history, const std::vector<Event>& new_events);

// Returns the ids of the rollouts whose timings are kept, newest first.
std::vector<std::string> ListTimedRollouts(const History& history);

// In execution order. The first two precede the node's slot.
inline constexpr std::array<std::string_view, 8> kPhaseNames{
    "fetch", "verify", "withdraw", "lock", "drain", "reload", "health", "undrain"};

using PhaseTimes = std::map<std::string, Duration>;  // Keyed by an element of kPhaseNames.

Duration GetStagingTime(const PhaseTimes& times);
Duration GetSwapTime(const PhaseTimes& times);
inline Duration GetTotalTime(const PhaseTimes& times) {
  return GetStagingTime(times) + GetSwapTime(times);
}

// Averages over the nodes of a service that swapped.
struct MeanDurations {
  Duration staging{};
  Duration swap{};
  bool operator==(const MeanDurations&) const = default;
};

// The timings of one rollout.
struct Timings {
  std::map<std::string, PhaseTimes> nodes;  // By id. At most the kMaxTimedNodes slowest.
  std::map<std::string, MeanDurations> services;
  bool operator==(const Timings&) const = default;
};

}  // namespace lockstep
