#include "sdk/routing/gate.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "sdk/routing/random.h"
#include "sdk/routing/request_counters.h"

namespace lockstep {
namespace {

constexpr size_t kMaxUnreportedGateStates = 16;

bool HasAllDatasets(std::string_view stamp, const std::vector<std::string>& datasets) {
  return std::ranges::all_of(datasets, [&](const std::string& dataset) {
    return FindVersion(stamp, dataset).has_value();
  });
}

}  // namespace

struct alignas(internal::kCacheLineBytes) internal::OpenGateState {
  OpenGateState(GateState gate_state, std::shared_ptr<CountNotification> notification)
      : state(std::move(gate_state)),
        stamp(FormatVersionHeader(state.versions)),
        counters(std::make_shared<RequestCounters>(stamp, std::move(notification))) {}
  ~OpenGateState() { counters->MarkFinished(); }

  GateState state;  // Has one set of versions, and no standby.
  std::string stamp;
  std::shared_ptr<RequestCounters> counters;
};

Ticket& Ticket::operator=(Ticket&& other) noexcept {
  if (this == &other) return *this;
  RecordRequest();
  open_state_ = std::move(other.open_state_);
  stamp_ = std::move(other.stamp_);
  start_time_ = other.start_time_;
  sample_weight_ = other.sample_weight_;
  is_error_ = other.is_error_;
  return *this;
}

void Ticket::RecordRequest() const {
  if (!open_state_) return;
  const bool is_error = is_error_ || std::uncaught_exceptions() > 0;
  if (sample_weight_ > 0 || is_error)
    open_state_->counters->RecordRequest(start_time_, sample_weight_, is_error);
}

std::string_view Ticket::stamp() const {
  return open_state_ && stamp_.empty() ? open_state_->stamp : stamp_;
}

std::string_view Ticket::version(std::string_view dataset) const {
  return open_state_ ? FindVersion(stamp(), dataset).value_or("") : "";
}

Gate::Gate() : count_notification_(std::make_shared<internal::CountNotification>()) {}

inline bool Gate::VersionSet::CheckOpen() {
  if (callee_mismatch_until != Clock::time_point()) [[unlikely]] {
    if (Clock::now() < callee_mismatch_until) return false;
    callee_mismatch_until = {};
  }
  return open_state != nullptr;
}

inline Gate::VersionSet* Gate::Stripe::SelectVersionSet(std::string_view stamp) {
  const bool is_primary_open = primary.CheckOpen();
  if (!standby.open_state || !standby.CheckOpen()) return is_primary_open ? &primary : nullptr;
  const std::optional<std::string_view> version = FindVersion(stamp, standby_choice.dataset);
  if (!is_primary_open || version == standby_choice.standby_version) return &standby;
  if (version == standby_choice.version) return &primary;
  // The refusal of a third version also follows the share, as a gateway restarts on its versions.
  return internal::GenerateRandomFraction() < standby_choice.standby_share ? &standby : &primary;
}

Ticket Gate::Enter(std::string_view stamp) {
  OpenStatePointer open_state;
  uint32_t sample_weight = 0;
  {
    Stripe& stripe = stripes_[internal::GetThreadStripeIndex()];
    const std::lock_guard lock(stripe.mutex);
    const VersionSet* version_set = stripe.SelectVersionSet(stamp);
    if (!version_set) return {nullptr, {}};
    open_state = version_set->open_state;
    sample_weight = open_state->counters->DrawSampleWeight();
  }
  const GateState& state = open_state->state;
  if (stamp == open_state->stamp || stamp == kAnyVersion ||
      (stamp.empty() && state.required.empty() && state.observed.empty())) {
    return {std::move(open_state), {}, sample_weight};
  }
  if (!IsValidVersionHeader(stamp) || !MatchesVersions(stamp, state.versions) ||
      !HasAllDatasets(stamp, state.required)) {
    return {nullptr, open_state->stamp};
  }
  if (!HasAllDatasets(stamp, state.observed))
    unversioned_request_count_.fetch_add(1, std::memory_order_relaxed);

  std::string merged_stamp(stamp);
  for (const auto& [dataset, version] : state.versions) {
    if (!version.empty()) AddVersionIfMissing(merged_stamp, dataset, version);
  }
  return {std::move(open_state), std::move(merged_stamp), sample_weight};
}

void Gate::Apply(const GateState& state, RoutesFileLockHandle routes_file_lock) {
  const std::lock_guard update_lock(update_mutex_);
  // Without an AgentLink, nothing takes the counts.
  if (request_counters_.size() > kMaxUnreportedGateStates * stripes_.size())
    std::erase_if(request_counters_, [](const auto& counters) { return counters->is_finished(); });
  const StandbyChoice standby_choice = MakeStandbyChoice(state);
  for (Stripe& stripe : stripes_) {
    OpenStatePointer primary = GetOrCreateOpenState(stripe, state, state.versions);
    OpenStatePointer standby = standby_choice.dataset.empty()
                                   ? nullptr
                                   : GetOrCreateOpenState(stripe, state, state.standby_versions);
    const std::array previous_states{stripe.primary.open_state, stripe.standby.open_state};
    for (const OpenStatePointer& previous : previous_states) {
      if (previous && previous != primary && previous != standby)
        draining_states_.push_back({previous, routes_file_lock_});
    }
    const std::lock_guard lock(stripe.mutex);
    stripe.primary = {.open_state = std::move(primary)};
    stripe.standby = {.open_state = std::move(standby)};
    stripe.standby_choice = standby_choice;
  }
  routes_file_lock_ = std::move(routes_file_lock);
}

Gate::StandbyChoice Gate::MakeStandbyChoice(const GateState& state) {
  for (const auto& [dataset, standby_version] : state.standby_versions) {
    const auto found = state.versions.find(dataset);
    if (found != state.versions.end() && found->second != standby_version)
      return {dataset, found->second, standby_version, state.standby_share};
  }
  return {};
}

// Returns null if `state` is closed.
Gate::OpenStatePointer Gate::GetOrCreateOpenState(const Stripe& stripe, const GateState& state,
                                                  const Versions& versions) {
  if (!state.open) return nullptr;
  GateState set_state{true, versions, state.required, state.observed};
  for (const VersionSet* version_set : {&stripe.primary, &stripe.standby}) {
    if (version_set->open_state && version_set->open_state->state == set_state)
      return version_set->open_state;
  }
  auto open_state =
      std::make_shared<const internal::OpenGateState>(std::move(set_state), count_notification_);
  request_counters_.push_back(open_state->counters);
  return open_state;
}

bool Gate::ReleaseUnusedRoutesFileLocks() {
  const std::lock_guard update_lock(update_mutex_);
  std::erase_if(draining_states_, [](const DrainingState& draining_state) {
    return draining_state.open_state.expired();
  });
  return draining_states_.empty();
}

void Gate::CloseOnCalleeMismatch(std::string_view call_stamp,
                                 const std::set<std::string>& callee_stamps) {
  if (callee_stamps.empty()) return;
  const std::lock_guard update_lock(update_mutex_);
  const auto matches_set = [&](std::string_view stamp, VersionSet Stripe::* member) {
    const OpenStatePointer& open_state = (stripes_.front().*member).open_state;
    return open_state && MatchesVersions(stamp, open_state->state.versions);
  };
  const bool matches_primary = matches_set(call_stamp, &Stripe::primary);
  if (matches_primary == matches_set(call_stamp, &Stripe::standby)) return;
  const auto used_set = matches_primary ? &Stripe::primary : &Stripe::standby;
  // A callee that matches the set refused because of some other dataset.
  for (const std::string& callee_stamp : callee_stamps) {
    if (matches_set(callee_stamp, used_set)) return;
  }
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(1);
  for (Stripe& stripe : stripes_) {
    const std::lock_guard lock(stripe.mutex);
    (stripe.*used_set).callee_mismatch_until = deadline;
  }
}

RequestCountsByVersions Gate::TakeRequestCounts() {
  const std::lock_guard update_lock(update_mutex_);
  RequestCountsByVersions counts_by_versions;
  std::erase_if(request_counters_, [&](const auto& counters) {
    const bool is_finished = counters->is_finished();  // Read first, so that no request is lost.
    if (const RequestCounts counts = counters->TakeCounts(); counts.request_count() > 0)
      counts_by_versions[counters->versions()] += counts;
    return is_finished;
  });
  return counts_by_versions;
}

void Gate::NotifyOnNextCount(int event_fd) {
  const std::lock_guard lock(count_notification_->mutex);
  count_notification_->event_fd = event_fd;
}

}  // namespace lockstep
