// The progress of a node's fetch of one version, as reported in its presence record.
#pragma once

#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>

#include "common/base/units.h"
#include "common/model/fetched_bytes.h"
#include "common/model/peers.h"

namespace lockstep {

enum class FetchStage {
  kChecking,  // Reading or unpacking bytes on its own disk.
  kQueued,    // Waiting for a fetch permit under max_fetching, or for a PeerPlan.
  kTransferring,
  kHook,
  kNoSpace,
};
std::string_view ToString(FetchStage stage);

struct FetchProgress {
  std::string version;
  FetchStage stage = FetchStage::kChecking;
  uint64_t done_bytes = 0;  // In the current stage.
  uint64_t total_bytes = 0;
  uint64_t bytes_per_second = 0;  // Since the last report.
  std::string last_error;         // The error being retried, or the disk space that is missing.
  FetchedBytes fetched;           // Over all stages.
  std::optional<PeerRequest> peer_request;  // Set if the node fetches through peers.

  [[nodiscard]] bool is_awaiting_peer_plan() const {
    return stage == FetchStage::kQueued && peer_request && !peer_request->needs_origin;
  }
  [[nodiscard]] bool is_awaiting_permit() const {
    return stage == FetchStage::kQueued && !is_awaiting_peer_plan();
  }
  [[nodiscard]] uint64_t remaining_bytes() const {
    return std::saturating_sub(total_bytes, done_bytes);
  }
  [[nodiscard]] std::optional<Duration> remaining_time() const;

  // "fetched 1.2 GiB of 10.0 GiB at 95.0 MiB/s, 1m34s left"
  [[nodiscard]] std::string text() const;
  bool operator==(const FetchProgress&) const = default;
};

}  // namespace lockstep
