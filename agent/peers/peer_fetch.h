// The state that all threads of one fetch through peers share: the part that it forwards, and the
// upstream that they read from. The agent's loop sets the plan. Thread-safe.
#pragma once

#include <atomic>
#include <condition_variable>
#include <thread>

#include "agent/peers/shared_part.h"
#include "agent/peers/upstream_selector.h"
#include "common/runtime/log.h"

namespace lockstep {

class PeerFetch {
 public:
  struct Upstream {
    std::optional<PeerEndpoint> peer;  // nullopt means the origin.
    std::stop_token replaced;          // Requested when readers must change to another upstream.
  };

  PeerFetch(std::string part_id, std::shared_ptr<SharedPart> part, Duration stall_timeout,
            log::Subject log_subject);

  [[nodiscard]] const std::string& part_id() const { return part_id_; }
  [[nodiscard]] const std::shared_ptr<SharedPart>& part() const { return part_; }

  // A null `plan` keeps the previous one.
  void SetPlan(const PeerPlan* plan, bool may_read_origin);

  // For a fetch that cannot change to a peer. It then keeps its permit.
  void IgnorePlans();

  // Whether no peer is usable, and the fetch may not read the origin.
  [[nodiscard]] bool IsAwaitingPermit() const;

  // As in UpstreamSelector.
  [[nodiscard]] std::vector<PeerEndpoint> ListUsablePeers() const;
  [[nodiscard]] std::set<std::string> ListBypassedAddresses() const;

  // Blocks while IsAwaitingPermit(). Throws if `stop` is requested.
  Upstream WaitForUpstream(const std::stop_token& stop);

  // Logs `reason`, as in "sent wrong bytes".
  void ExcludePeer(const PeerEndpoint& peer, PeerExclusion exclusion, std::string_view reason);

  // As in UpstreamSelector.
  bool HandleOriginFailure();

  // Counts as a read in progress until the result is destroyed.
  [[nodiscard]] Subscription TrackRead();

  void AddReceivedBytes(uint64_t bytes) { received_bytes_ += bytes; }

  // Probes the peers and replaces a slow upstream, until the result is destroyed. `progress` is
  // that of the fetch.
  [[nodiscard]] std::jthread StartMonitor(const ProgressCounter& progress);

 private:
  void RunMonitor(const ProgressCounter& progress, const std::stop_token& stop);

  // Requires `mutex_`. Interrupts the readers if the selector's choice has changed.
  void PublishUpstream();

  const std::string part_id_;
  const std::shared_ptr<SharedPart> part_;
  const log::Subject log_subject_;
  const Duration stall_timeout_;
  std::atomic<int> read_count_ = 0;
  std::atomic<uint64_t> received_bytes_ = 0;  // Since the last sample.
  mutable std::mutex mutex_;
  std::condition_variable_any upstream_changed_;
  UpstreamSelector selector_{stall_timeout_};
  bool ignores_plans_ = false;
  bool may_read_origin_ = false;
  std::optional<PeerEndpoint> current_peer_;
  bool is_awaiting_permit_ = true;
  std::stop_source replacement_;
};

}  // namespace lockstep
