#include "agent/peers/peer_fetch.h"

#include "agent/peers/peer_client.h"

namespace lockstep {

PeerFetch::PeerFetch(std::string part_id, std::shared_ptr<SharedPart> part, Duration stall_timeout,
                     log::Subject log_subject)
    : part_id_(std::move(part_id)),
      part_(std::move(part)),
      log_subject_(std::move(log_subject)),
      stall_timeout_(stall_timeout) {}

void PeerFetch::PublishUpstream() {
  const std::optional<PeerEndpoint> peer = selector_.GetCurrent();
  const bool is_awaiting_permit = !peer && !may_read_origin_;
  if (peer == current_peer_ && is_awaiting_permit == is_awaiting_permit_) return;
  if (peer) log::Info(log_subject_, "reading from the peer at {}", peer->address);
  if (!peer && current_peer_) log::Info(log_subject_, "changing to the origin");
  current_peer_ = peer;
  is_awaiting_permit_ = is_awaiting_permit;
  std::exchange(replacement_, std::stop_source()).request_stop();
  upstream_changed_.notify_all();
}

void PeerFetch::SetPlan(const PeerPlan* plan, bool may_read_origin) {
  const std::lock_guard lock(mutex_);
  if (plan && !ignores_plans_) selector_.SetUpstreams(plan->upstreams);
  may_read_origin_ = may_read_origin;
  PublishUpstream();
}

void PeerFetch::IgnorePlans() {
  const std::lock_guard lock(mutex_);
  ignores_plans_ = true;
  selector_.SetUpstreams({});
  PublishUpstream();
}

std::vector<PeerEndpoint> PeerFetch::ListUsablePeers() const {
  const std::lock_guard lock(mutex_);
  return selector_.ListUsablePeers();
}

std::set<std::string> PeerFetch::ListBypassedAddresses() const {
  const std::lock_guard lock(mutex_);
  return selector_.ListBypassedAddresses();
}

bool PeerFetch::IsAwaitingPermit() const {
  const std::lock_guard lock(mutex_);
  return is_awaiting_permit_;
}

PeerFetch::Upstream PeerFetch::WaitForUpstream(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  upstream_changed_.wait(lock, stop, [this] { return !is_awaiting_permit_; });
  ThrowIfStopped(stop);
  return {current_peer_, replacement_.get_token()};
}

void PeerFetch::ExcludePeer(const PeerEndpoint& peer, PeerExclusion exclusion,
                            std::string_view reason) {
  const std::lock_guard lock(mutex_);
  if (peer == current_peer_ || exclusion == PeerExclusion::kFaulty)
    log::Warn(log_subject_, "the peer at {} {}", peer.address, reason);
  selector_.ExcludePeer(peer, exclusion);
  PublishUpstream();
}

bool PeerFetch::HandleOriginFailure() {
  const std::lock_guard lock(mutex_);
  const bool has_peer = selector_.HandleOriginFailure();
  PublishUpstream();
  return has_peer;
}

Subscription PeerFetch::TrackRead() {
  ++read_count_;
  return {this, [](PeerFetch* self) { --self->read_count_; }};
}

std::jthread PeerFetch::StartMonitor(const ProgressCounter& progress) {
  return std::jthread([this, &progress](const std::stop_token& stop) {
    try {
      RunMonitor(progress, stop);
    } catch (const Error&) {
      // A stop was requested.
    }
  });
}

void PeerFetch::RunMonitor(const ProgressCounter& progress, const std::stop_token& stop) {
  PeerClient client;
  Duration failing_time{};
  for (Instant last_sample_time = std::chrono::steady_clock::now();;) {
    SleepUntil(last_sample_time + kTransferWindow, stop);
    std::unique_lock lock(mutex_);
    const std::vector<PeerEndpoint> targets = selector_.ListProbeTargets();
    lock.unlock();
    TransferSample sample;
    for (const PeerEndpoint& peer : targets)
      sample.probes[peer] = client.GetRemainingBytes(peer, part_id_, stop);
    ThrowIfStopped(stop);
    const Instant now = std::chrono::steady_clock::now();
    sample.elapsed = std::chrono::ceil<Duration>(now - std::exchange(last_sample_time, now));
    sample.remaining_bytes = part_->GetRemainingBytes();
    sample.received_bytes = received_bytes_.exchange(0);
    sample.is_reading = read_count_ > 0;
    const bool is_failing =
        sample.received_bytes == 0 && !progress.GetSnapshot().last_error.empty();
    failing_time = is_failing ? failing_time + sample.elapsed : Duration();
    part_->SetStalled(failing_time >= stall_timeout_);

    lock.lock();
    sample.may_read_origin = may_read_origin_;
    selector_.AddSample(sample);
    if (current_peer_ && !sample.probes.try_emplace(*current_peer_, 0).first->second)
      log::Warn(log_subject_, "the peer at {} is unavailable", current_peer_->address);
    PublishUpstream();
  }
}

}  // namespace lockstep
