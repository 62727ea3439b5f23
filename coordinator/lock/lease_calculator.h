// Computes how long a ZooKeeper session is certain to last. Pure: it reads no clock.
//
// The ensemble's leader ends a session one timeout T after it last learned of a request from it.
// A follower reports its sessions only in replies to the leader's pings, every half tick, and a
// forwarded write does not count as a report. So an acknowledged write proves only that the leader
// knows of requests that the follower had half a tick before that write.
#pragma once

#include <algorithm>
#include <deque>

#include "common/base/units.h"

namespace lockstep {

struct Lease {
  Instant terminate_at;  // With SIGTERM.
  Instant kill_at;
};

// The answered requests of one connection.
class LeaseCalculator {
 public:
  // The leader itself validates the handshake, which began at `connect_time`.
  LeaseCalculator(Instant connect_time, Duration session_timeout)
      : session_timeout_(session_timeout),
        // A session lasts at least two ticks.
        report_delay_(std::min(session_timeout / 4, kMaxReportDelay)),
        requests_{{connect_time, Instant::min()}} {}

  // Record requests in the order of their replies.
  void RecordReply(Instant send_time, Instant reply_time) {
    while (requests_.size() > 1 && requests_[1].report_deadline <= send_time) requests_.pop_front();
    requests_.push_back({send_time, reply_time + report_delay_});
  }

  // The lease that a write proves, if it was sent at `send_time` and has been acknowledged.
  [[nodiscard]] Lease ComputeLease(Instant send_time) const {
    Instant last_reported_send_time = requests_.front().send_time;
    for (const AnsweredRequest& request : requests_) {
      if (request.report_deadline <= send_time)
        last_reported_send_time = std::max(last_reported_send_time, request.send_time);
    }
    return {.terminate_at = last_reported_send_time + session_timeout_ * 3 / 4,
            .kill_at = last_reported_send_time + session_timeout_ * 9 / 10};
  }

 private:
  // Half of ZooKeeper's default tickTime, which is 3 s. Debian configures 2 s.
  static constexpr Duration kMaxReportDelay{1500};

  struct AnsweredRequest {
    Instant send_time;
    // The leader has heard of the request before any write sent after this.
    Instant report_deadline;
  };

  Duration session_timeout_;
  Duration report_delay_;
  std::deque<AnsweredRequest> requests_;  // Oldest first. Never empty.
};

}  // namespace lockstep
