#include "agent/peers/upstream_selector.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace lockstep {
namespace {

// A candidate is pulling ahead if it is this many times as fast, and leads by this many seconds at
// this node's rate. A trial succeeds if it raises the rate by the same factor.
constexpr double kSignificantSpeedup = 2;
constexpr double kMinLeadSeconds = 2;

// A candidate must pull ahead for this many windows, and longer for each peer in between, so that
// the node nearest to a slow one acts first.
constexpr int kMinLeadingWindows = 2;
constexpr int kLeadingWindowsPerSkippedPeer = 6;

constexpr int kMaxTrialWindows = 2;
constexpr int kFirstBackoffWindows = 32;
constexpr int kMaxBackoffDoublings = 4;

// If the origin has delivered nothing for this long, excluded peers are probed again.
constexpr Duration kOriginStallTime = std::chrono::seconds(2);

double ComputeRate(uint64_t previous_bytes, uint64_t remaining_bytes, Duration elapsed) {
  if (previous_bytes == kUnknownRemainingBytes) return 0;
  return static_cast<double>(std::saturating_sub(previous_bytes, remaining_bytes)) /
         std::chrono::duration<double>(elapsed).count();
}

}  // namespace

void UpstreamSelector::ExcludePeer(const PeerEndpoint& peer, PeerExclusion exclusion) {
  PeerExclusion& stored = exclusions_[peer];
  stored = std::max(stored, exclusion);
}

bool UpstreamSelector::HandleOriginFailure() {
  has_origin_failed_ = true;
  trial_.reset();
  std::erase_if(exclusions_, [](const auto& peer) { return peer.second == PeerExclusion::kSlow; });
  return GetCurrent().has_value();
}

std::vector<PeerEndpoint> UpstreamSelector::ListUsablePeers() const {
  return upstreams_ |
         std::views::filter([&](const PeerEndpoint& peer) { return !exclusions_.contains(peer); }) |
         std::ranges::to<std::vector>();
}

std::set<std::string> UpstreamSelector::ListBypassedAddresses() const {
  std::set<std::string> addresses;
  for (const auto& [peer, exclusion] : exclusions_) {
    if (exclusion == PeerExclusion::kFaulty || (exclusion == PeerExclusion::kSlow && !trial_))
      addresses.insert(peer.address);
  }
  return addresses;
}

std::optional<PeerEndpoint> UpstreamSelector::GetCurrent() const {
  const std::vector<PeerEndpoint> usable = ListUsablePeers();
  return usable.empty() ? std::nullopt : std::optional(usable.front());
}

// The candidates after the nearest one take turns. Returns 0 if there are none.
size_t UpstreamSelector::GetFarCandidateIndex(size_t usable_count) const {
  return usable_count > 2 ? 2 + far_candidate_offset_ % (usable_count - 2) : 0;
}

std::vector<PeerEndpoint> UpstreamSelector::ListProbeTargets() const {
  std::vector<PeerEndpoint> targets;
  const std::vector<PeerEndpoint> usable = ListUsablePeers();
  if (usable.empty() && stalled_time_ >= kOriginStallTime) {
    std::ranges::copy_if(upstreams_, std::back_inserter(targets), [&](const PeerEndpoint& peer) {
      return exclusions_.at(peer) != PeerExclusion::kFaulty;
    });
  }
  if (!usable.empty() && recent_rates_.front() == 0) targets.push_back(usable.front());
  if (usable.size() > 1) targets.push_back(usable[1]);
  if (usable.size() > 2) targets.push_back(usable[GetFarCandidateIndex(usable.size())]);
  return targets;
}

void UpstreamSelector::AddSample(const TransferSample& sample) {
  const double rate = std::max(ComputeRate(std::exchange(remaining_bytes_, sample.remaining_bytes),
                                           sample.remaining_bytes, sample.elapsed),
                               ComputeRate(sample.received_bytes, 0, sample.elapsed));
  std::ranges::shift_right(recent_rates_, 1);
  recent_rates_.front() = rate;
  // A busy machine can stall for a window or two, so a trial is compared with the best recent one.
  const double recent_rate = std::ranges::max(recent_rates_);
  stalled_time_ = rate == 0 && sample.is_reading ? stalled_time_ + sample.elapsed : Duration();
  if (trial_) {
    if (AdvanceTrial(*trial_, rate)) trial_.reset();
    return ApplyProbes(sample);
  }
  ApplyProbes(sample);
  backoff_window_count_ = recent_rate < backoff_rate_ / kSignificantSpeedup
                              ? 0
                              : std::max(backoff_window_count_ - 1, 0);
  ConsiderTrial(sample, recent_rate);
}

void UpstreamSelector::ApplyProbes(const TransferSample& sample) {
  const std::optional<PeerEndpoint> current = GetCurrent();
  for (const auto& [peer, remaining_bytes] : sample.probes) {
    const bool is_ahead = remaining_bytes && *remaining_bytes < sample.remaining_bytes;
    const auto exclusion = exclusions_.find(peer);
    if (peer == current && !is_ahead) stalled_time_ = {};
    if (!remaining_bytes || (is_ahead && peer == current && stalled_time_ >= stall_timeout_)) {
      ExcludePeer(peer, PeerExclusion::kUnavailable);
    } else if (is_ahead && !current && stalled_time_ >= kOriginStallTime &&
               exclusion != exclusions_.end() && exclusion->second != PeerExclusion::kFaulty) {
      exclusions_.erase(exclusion);
    }
  }
  if (GetCurrent() != current) stalled_time_ = {};
  if (std::vector<PeerEndpoint> usable = ListUsablePeers(); usable != observed_peers_) {
    observed_peers_ = std::move(usable);
    histories_.clear();
    far_candidate_offset_ = 0;
  }
}

bool UpstreamSelector::AdvanceTrial(Trial& trial, double rate) {
  if (rate > kSignificantSpeedup * trial.previous_rate) return true;
  if (++trial.window_count < kMaxTrialWindows) return false;
  std::erase_if(exclusions_, [&](const auto& peer) {
    return peer.second == PeerExclusion::kSlow &&
           std::ranges::contains(trial.skipped_peers, peer.first);
  });
  backoff_rate_ = trial.previous_rate;
  backoff_window_count_ = kFirstBackoffWindows
                          << std::min(failed_trial_count_++, kMaxBackoffDoublings);
  return true;
}

bool UpstreamSelector::HasGrowingLead(size_t index, uint64_t remaining_bytes,
                                      const TransferSample& sample, double rate) {
  CandidateHistory& history = histories_[index];
  const uint64_t previous_bytes = std::exchange(history.remaining_bytes, remaining_bytes);
  ++history.probe_count;
  // A complete candidate has no rate. That justifies a trial only by the nearest node, or the nodes
  // below a holder would all try it in turn.
  const bool is_faster = remaining_bytes == 0
                             ? index == 1 || history.leading_window_count > 0
                             : ComputeRate(previous_bytes, remaining_bytes, sample.elapsed) >
                                   kSignificantSpeedup * rate;
  const auto lead_bytes =
      static_cast<double>(std::saturating_sub(sample.remaining_bytes, remaining_bytes));
  const bool is_leading = is_faster && lead_bytes > kMinLeadSeconds * rate && sample.is_reading &&
                          sample.remaining_bytes != kUnknownRemainingBytes;
  history.leading_window_count = is_leading ? history.leading_window_count + 1 : 0;
  return history.leading_window_count >=
         kMinLeadingWindows + kLeadingWindowsPerSkippedPeer * static_cast<int>(index - 1);
}

void UpstreamSelector::ConsiderTrial(const TransferSample& sample, double rate) {
  const std::vector<PeerEndpoint>& usable = observed_peers_;
  const size_t far_index = GetFarCandidateIndex(usable.size());
  for (const size_t index : {size_t{1}, far_index}) {
    if (index == 0 || index > usable.size()) continue;
    std::optional<uint64_t> remaining_bytes;
    if (index == usable.size()) {
      // Any rate would beat zero. A peer that is stalled for long makes itself unavailable.
      if (sample.may_read_origin && !has_origin_failed_ && rate > 0) remaining_bytes = 0;
    } else if (const auto probe = sample.probes.find(usable[index]); probe != sample.probes.end()) {
      remaining_bytes = probe->second;
    }
    if (!remaining_bytes || !HasGrowingLead(index, *remaining_bytes, sample, rate) ||
        backoff_window_count_ > 0)
      continue;
    const Trial& trial = trial_.emplace(
        std::vector(usable.begin(), usable.begin() + static_cast<ptrdiff_t>(index)), rate);
    for (const PeerEndpoint& peer : trial.skipped_peers) ExcludePeer(peer, PeerExclusion::kSlow);
    stalled_time_ = {};
    return;
  }
  // A rate takes two probes.
  const auto far = histories_.find(far_index);
  if (far == histories_.end() || far->second.probe_count < 2 ||
      far->second.leading_window_count > 0)
    return;
  histories_.erase(far);
  ++far_candidate_offset_;
}

}  // namespace lockstep
