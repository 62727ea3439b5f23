#include "common/zookeeper/lock_queue.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <ranges>

namespace lockstep::zk {
namespace {

constexpr std::string_view kLockMarker = "-lock-";
constexpr std::string_view kKazooMarker = "__lock__";
constexpr std::string_view kExclusiveMarker = "-exclusive-lock-";

std::optional<int32_t> ParseSequence(std::string_view name) {
  for (const std::string_view marker : {kLockMarker, kKazooMarker}) {
    const size_t index = name.rfind(marker);
    if (index == std::string_view::npos) continue;
    int32_t sequence = 0;
    const char* const end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + index + marker.size(), end, sequence);
    if (parsed.ec == std::errc() && parsed.ptr == end) return sequence;
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::string> SortContenders(const std::vector<std::string>& names) {
  std::vector<std::pair<int32_t, std::string_view>> positions;
  uint32_t base_sequence = 0;
  for (const std::string& name : names) {
    const std::optional<int32_t> sequence = ParseSequence(name);
    if (!sequence) continue;
    if (positions.empty()) base_sequence = *sequence;
    positions.emplace_back(static_cast<int32_t>(static_cast<uint32_t>(*sequence) - base_sequence),
                           name);
  }
  std::ranges::sort(positions);
  return positions | std::views::values | std::ranges::to<std::vector<std::string>>();
}

std::string MakeContenderPrefix(LockKind kind, std::string_view owner, int64_t session) {
  return fmt::format("{}@{:x}{}", owner, static_cast<uint64_t>(session),
                     kind == LockKind::kExclusive ? kExclusiveMarker : kLockMarker);
}

std::string_view GetContenderOwner(std::string_view name) {
  const size_t index = name.rfind('@');
  return name.substr(0, index == std::string_view::npos ? 0 : index);
}

bool IsExclusiveContender(std::string_view name) {
  const size_t index = name.rfind('@');
  return index == std::string_view::npos ||
         name.find(kExclusiveMarker, index) != std::string_view::npos;
}

}  // namespace lockstep::zk
