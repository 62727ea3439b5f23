#include "common/model/fetch_progress.h"

#include <fmt/core.h>

#include <algorithm>

namespace lockstep {

std::optional<Duration> FetchProgress::remaining_time() const {
  constexpr uint64_t kMaxSeconds = 1'000'000'000;
  if (bytes_per_second == 0 || done_bytes > total_bytes) return std::nullopt;
  return std::chrono::seconds(
      std::min((total_bytes - done_bytes + bytes_per_second - 1) / bytes_per_second, kMaxSeconds));
}

std::string FetchProgress::text() const {
  if (is_awaiting_peer_plan()) return "waiting to be assigned a peer";
  if (stage == FetchStage::kQueued) return "queued behind max_fetching";
  if (stage == FetchStage::kHook) return "running the fetch hook";
  if (stage == FetchStage::kNoSpace) return last_error;
  const bool checking = stage == FetchStage::kChecking;
  std::string text = checking && total_bytes == 0
                         ? "preparing"
                         : fmt::format("{} {} of {}", checking ? "checked" : "fetched",
                                       FormatBytes(done_bytes), FormatBytes(total_bytes));
  if (const auto remaining = remaining_time()) {
    text +=
        fmt::format(" at {}/s, {} left", FormatBytes(bytes_per_second), FormatElapsed(*remaining));
  }
  if (fetched.from_peers > 0) text += " (" + fetched.text() + ")";
  return last_error.empty() ? text : text + "; trying again: " + last_error;
}

}  // namespace lockstep
