// Formats and parses the owner names in the contender znodes under /locks. Pure.
#pragma once

#include <fmt/core.h>

#include <charconv>
#include <optional>
#include <string>
#include <string_view>

#include "common/zookeeper/lock_queue.h"

namespace lockstep {

inline std::string MakeAgentOwner(std::string_view node, std::string_view dataset) {
  return fmt::format("{},{}", node, dataset);
}

// A `lockstep lock` owner name ends with this marker and its permit count, for later contenders.
inline constexpr std::string_view kPermitsMarker = ".permits=";
inline std::string MakeCommandOwner(std::string_view id, int permits) {
  return fmt::format("{}{}{}", id, kPermitsMarker, permits);
}

// Returns nullopt unless `contender` was created by `lockstep lock`.
inline std::optional<int> ParsePermitCount(std::string_view contender) {
  const std::string_view owner = zk::GetContenderOwner(contender);
  const size_t marker = owner.rfind(kPermitsMarker);
  if (marker == std::string_view::npos) return std::nullopt;
  int permits = 0;
  std::from_chars(owner.data() + marker + kPermitsMarker.size(), owner.data() + owner.size(),
                  permits);
  return permits;
}

// True if `contender` is not an agent. An agent's use of the budget is counted by its slot instead.
inline bool IsExternalContender(std::string_view contender) { return !contender.contains(','); }

}  // namespace lockstep
