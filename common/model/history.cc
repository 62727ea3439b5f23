#include "common/model/history.h"

#include <algorithm>
#include <ranges>
#include <span>

namespace lockstep {
namespace {

// JSON escaping may expand a byte to six, and the znode must fit in a transaction with others.
constexpr size_t kMaxHistoryTextBytes = 48'000;
constexpr size_t kMaxNodesPerEvent = 20;

size_t CountTextBytes(const Event& event) {
  size_t bytes = event.text.size() + event.output.size() + event.attribution.actor.size();
  for (const std::string& node : event.nodes) bytes += node.size();
  return bytes;
}

template <typename Names>
Duration SumPhaseTimes(const PhaseTimes& times, Names names) {
  Duration sum{};
  for (const std::string_view name : names) {
    if (const auto found = times.find(std::string(name)); found != times.end())
      sum += found->second;
  }
  return sum;
}

}  // namespace

History AppendEvents(History history, const std::vector<Event>& new_events) {
  std::vector<Event>& events = history.events;
  for (Event event : new_events) {
    event.number = history.last_number() + 1;
    event.nodes.resize(std::min(event.nodes.size(), kMaxNodesPerEvent));
    events.push_back(std::move(event));
  }
  size_t kept_count = 0;
  size_t bytes = 0;
  for (const Event& event : std::views::reverse(events)) {
    if (kept_count == kMaxEvents || bytes > kMaxHistoryTextBytes) break;
    bytes += CountTextBytes(event);
    ++kept_count;
  }
  events.erase(events.begin(), events.end() - static_cast<ptrdiff_t>(kept_count));
  return history;
}

std::vector<std::string> ListTimedRollouts(const History& history) {
  std::vector<std::string> ids;
  for (const Event& event : std::views::reverse(history.events)) {
    if (event.result && ids.size() < kMaxTimedRollouts) ids.push_back(event.rollout);
  }
  return ids;
}

Duration GetStagingTime(const PhaseTimes& times) {
  return SumPhaseTimes(times, std::span(kPhaseNames).first(2));
}

Duration GetSwapTime(const PhaseTimes& times) {
  return SumPhaseTimes(times, std::span(kPhaseNames).subspan(2));
}

}  // namespace lockstep
