// Admits a request only if its stamp (the Lockstep-Version header) matches the node's versions,
// and counts the admitted requests. In a blue-green swap, it admits two sets of versions.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/routing/request_counts.h"
#include "common/routing/routing_config.h"
#include "sdk/routing/stripes.h"

namespace lockstep {

// An object that is kept alive while requests use one routing configuration. AgentLink passes its
// lock on routes.json.
using RoutesFileLockHandle = std::shared_ptr<const void>;

namespace internal {
struct CountNotification;
struct OpenGateState;
class RequestCounters;
}  // namespace internal

// The result of Gate::Enter. While an admitting ticket exists, the agent does not swap or unload
// the data of its version. Its lifetime counts as the request's latency. The request counts as an
// error if the ticket is destroyed during stack unwinding, or after MarkError().
class Ticket {
 public:
  Ticket(Ticket&&) noexcept = default;
  // Ends the request that this ticket had.
  Ticket& operator=(Ticket&& other) noexcept;
  ~Ticket() { RecordRequest(); }

  // False if the request was refused: reply with kRefusalStatus and do no work.
  explicit operator bool() const { return open_state_ != nullptr; }

  // The Lockstep-Version for the reply and for onward calls. On a refusal it has one set of the
  // gate's own versions, or is empty if the gate is closed.
  [[nodiscard]] std::string_view stamp() const;

  // Empty if the ticket is a refusal or the request has no version of that dataset.
  [[nodiscard]] std::string_view version(std::string_view dataset) const;

  // Counts the request as an error, as for a response with status 5xx. No effect on a refusal.
  void MarkError() { is_error_ = true; }

 private:
  friend class Gate;
  Ticket(std::shared_ptr<const internal::OpenGateState> open_state, std::string stamp,
         uint32_t sample_weight = 0)
      : open_state_(std::move(open_state)),
        stamp_(std::move(stamp)),
        sample_weight_(sample_weight) {
    if (sample_weight > 0) start_time_ = std::chrono::steady_clock::now();
  }

  void RecordRequest() const;

  std::shared_ptr<const internal::OpenGateState> open_state_;
  std::string stamp_;  // Empty if equal to open_state_->stamp.
  std::chrono::steady_clock::time_point start_time_;
  uint32_t sample_weight_;  // How many requests this one represents. 0 if it is not timed.
  bool is_error_ = false;
};

// Thread-safe. Starts closed.
class Gate {
 public:
  Gate();

  // `stamp` is the request's Lockstep-Version header, or empty if it has none. If the gate has a
  // standby and `stamp` does not select a set of versions, `standby_share` chooses at random.
  [[nodiscard]] Ticket Enter(std::string_view stamp);

  // How many requests were admitted only because the spec says "gate": "observe".
  [[nodiscard]] uint64_t unstamped() const {
    return unversioned_request_count_.load(std::memory_order_relaxed);
  }

  // The remaining methods are called by AgentLink and Router, not by request handlers.

  // Takes effect before it returns. If `state` closes a set of versions or changes the required or
  // observed datasets, the previous `routes_file_lock` is retained until the affected tickets are
  // destroyed. A promotion, or a change of `standby_share`, waits for no ticket.
  void Apply(const GateState& state, RoutesFileLockHandle routes_file_lock = nullptr);

  // Releases each `routes_file_lock` that is no longer needed. Returns true if no ticket from an
  // earlier state remains.
  bool ReleaseUnusedRoutesFileLocks();

  // Called when every callee has refused a call with `call_stamp`. If none of `callee_stamps`
  // matches the set of versions that the call used, that set is stale: the gate does not admit it
  // for one second or until Apply.
  void CloseOnCalleeMismatch(std::string_view call_stamp,
                             const std::set<std::string>& callee_stamps);

  // Returns the admitted requests that have ended since the previous call. Once a stripe has had
  // 1,024 requests since then, the latencies of its further ones are estimated from a sample.
  RequestCountsByVersions TakeRequestCounts();

  // Makes the next request that is counted signal the eventfd `event_fd`. -1 cancels that.
  void NotifyOnNextCount(int event_fd);

 private:
  using Clock = std::chrono::steady_clock;

  using OpenStatePointer = std::shared_ptr<const internal::OpenGateState>;

  // One set of versions in one stripe.
  struct VersionSet {
    // Clears `callee_mismatch_until` once it has passed.
    bool CheckOpen();

    // Null if closed. Each stripe has its own, whose reference count counts its tickets.
    OpenStatePointer open_state;
    Clock::time_point callee_mismatch_until;
  };

  // The dataset in which the two sets differ. Empty if the gate has no standby.
  struct StandbyChoice {
    std::string dataset;
    std::string version;
    std::string standby_version;
    double standby_share = 0;
  };

  struct alignas(internal::kCacheLineBytes) Stripe {
    // Returns the open set that admits or refuses `stamp`, or null if none is open.
    VersionSet* SelectVersionSet(std::string_view stamp);

    internal::SpinLock mutex;  // Guards the rest. `update_mutex_` suffices to read `open_state`.
    VersionSet primary;
    VersionSet standby;
    StandbyChoice standby_choice;
  };

  struct DrainingState {
    std::weak_ptr<const internal::OpenGateState> open_state;
    RoutesFileLockHandle routes_file_lock;
  };

  static StandbyChoice MakeStandbyChoice(const GateState& state);
  OpenStatePointer GetOrCreateOpenState(const Stripe& stripe, const GateState& state,
                                        const Versions& versions);

  std::array<Stripe, internal::kStripeCount> stripes_;

  alignas(internal::kCacheLineBytes) std::atomic<uint64_t> unversioned_request_count_{0};

  const std::shared_ptr<internal::CountNotification> count_notification_;

  std::mutex update_mutex_;  // Guards everything below.
  RoutesFileLockHandle routes_file_lock_;
  std::vector<DrainingState> draining_states_;
  std::vector<std::shared_ptr<internal::RequestCounters>> request_counters_;
};

}  // namespace lockstep
