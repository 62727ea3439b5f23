// Chooses which peer of its plan a fetch reads from, or the origin if none is usable. No I/O and no
// clock reads. Not thread-safe.
//
// In a chain, every node below a slow one sees the same low rate. Only the slow node's child sees
// that its grandparent is pulling ahead, so only that child acts. It reads from the grandparent for
// a short time, as a trial, and returns if that is no faster: its own link is then the limit.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "agent/peers/peer_query.h"
#include "common/base/units.h"
#include "common/model/peers.h"

namespace lockstep {

enum class PeerExclusion {
  kSlow,
  kUnavailable,  // Used again if it has more of the part while the origin delivers nothing.
  kFaulty,       // Never used again in this fetch.
};

inline constexpr Duration kTransferWindow{250};

// The observations of one window. Remaining bytes may be kUnknownRemainingBytes.
struct TransferSample {
  Duration elapsed{};
  uint64_t remaining_bytes = 0;
  uint64_t received_bytes = 0;  // In this window, including metadata and pieces that were wrong.
  bool is_reading = false;  // The fetch is waiting for the network, not working on its own disk.
  bool may_read_origin = false;
  // For each probe target: its remaining bytes, or nullopt if it did not respond.
  std::map<PeerEndpoint, std::optional<uint64_t>> probes;
};

class UpstreamSelector {
 public:
  // A peer that is ahead but sends nothing for `stall_timeout` is excluded.
  explicit UpstreamSelector(Duration stall_timeout) : stall_timeout_(stall_timeout) {}

  void SetUpstreams(std::vector<PeerEndpoint> upstreams) { upstreams_ = std::move(upstreams); }
  void ExcludePeer(const PeerEndpoint& peer, PeerExclusion exclusion);

  // Returns to the peers that were excluded as slow, for the rest of the fetch. Returns false if
  // there are none.
  bool HandleOriginFailure();

  // nullopt means the origin.
  [[nodiscard]] std::optional<PeerEndpoint> GetCurrent() const;

  // The usable peers in order. The first is the current one.
  [[nodiscard]] std::vector<PeerEndpoint> ListUsablePeers() const;
  [[nodiscard]] std::set<std::string> ListBypassedAddresses() const;

  // The peers to probe for the next sample: at most three, or all while the origin is stalled.
  [[nodiscard]] std::vector<PeerEndpoint> ListProbeTargets() const;
  void AddSample(const TransferSample& sample);

 private:
  struct CandidateHistory {
    uint64_t remaining_bytes = kUnknownRemainingBytes;
    int probe_count = 0;
    int leading_window_count = 0;  // Consecutive windows in which it pulled ahead of this node.
  };

  struct Trial {
    std::vector<PeerEndpoint> skipped_peers;
    double previous_rate = 0;
    int window_count = 0;
  };

  [[nodiscard]] size_t GetFarCandidateIndex(size_t usable_count) const;

  void ApplyProbes(const TransferSample& sample);
  // Returns whether the trial has ended.
  bool AdvanceTrial(Trial& trial, double rate);
  void ConsiderTrial(const TransferSample& sample, double rate);

  // `index` is into ListUsablePeers(), and equals its size for the origin.
  bool HasGrowingLead(size_t index, uint64_t remaining_bytes, const TransferSample& sample,
                      double rate);

  const Duration stall_timeout_;
  std::vector<PeerEndpoint> upstreams_;
  std::map<PeerEndpoint, PeerExclusion> exclusions_;
  bool has_origin_failed_ = false;

  uint64_t remaining_bytes_ = kUnknownRemainingBytes;
  std::array<double, 4> recent_rates_{};  // In bytes per second, latest first.
  Duration stalled_time_{};  // Without a byte, from the origin or from a peer that is ahead.
  std::optional<Trial> trial_;

  // These are reset when the usable peers change.
  std::vector<PeerEndpoint> observed_peers_;
  std::map<size_t, CandidateHistory> histories_;  // By index, as for HasGrowingLead().
  size_t far_candidate_offset_ = 0;

  // After a trial that failed, there is no other until this many windows have passed, or the rate
  // has fallen below half of `backoff_rate_`.
  int backoff_window_count_ = 0;
  int failed_trial_count_ = 0;
  double backoff_rate_ = 0;
};

}  // namespace lockstep
