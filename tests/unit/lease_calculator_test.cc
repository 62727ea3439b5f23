#include "coordinator/lock/lease_calculator.h"

#include <gtest/gtest.h>

#include <random>

namespace lockstep {
namespace {

// Models a ZooKeeper follower that is partitioned just after it has forwarded a write. ZooKeeper's
// leader then knows only of the requests that reached the follower before the leader's last ping.
TEST(LeaseCalculator, ALeaseEndsBeforeTheLeaderCanExpireTheSession) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const auto pick_duration = [&](Duration min, Duration max) {
      return Duration(std::uniform_int_distribution(min.count(), max.count())(random));
    };
    const Duration zookeeper_tick_time = pick_duration(Duration(100), Duration(3000));
    const Duration timeout =
        pick_duration(2 * zookeeper_tick_time,
                      seed % 2 == 0 ? 3 * zookeeper_tick_time : 20 * zookeeper_tick_time);
    const Instant connect_time{std::chrono::hours(1)};
    LeaseCalculator calculator(connect_time, timeout);

    Instant session_renewal_time = connect_time;
    Instant next_ping_time = connect_time + pick_duration({}, zookeeper_tick_time / 2);
    Instant now = connect_time;
    bool has_unreported_request = false;
    for (int request = 0; request < 100; ++request) {
      const Instant send_time = now + pick_duration({}, random() % 8 ? timeout / 20 : timeout / 2);
      const Instant arrival_time = send_time + pick_duration({}, timeout / 50);
      for (; next_ping_time < arrival_time; next_ping_time += zookeeper_tick_time / 2) {
        if (std::exchange(has_unreported_request, false)) session_renewal_time = next_ping_time;
      }
      has_unreported_request = true;
      now = arrival_time + pick_duration({}, timeout / 50);
      calculator.RecordReply(send_time, now);
      ASSERT_LE(calculator.ComputeLease(send_time).kill_at, session_renewal_time + timeout * 9 / 10)
          << "seed " << seed << ", request " << request;
    }
  }
}

TEST(LeaseCalculator, SteadyRenewalsLeaveHalfOfTheDefaultSessionForAFailover) {
  constexpr Duration kTimeout = std::chrono::seconds(10);
  Instant now{std::chrono::hours(1)};
  LeaseCalculator calculator(now, kTimeout);
  for (int renewal = 0; renewal < 100; ++renewal, now += kTimeout / 20) {
    calculator.RecordReply(now, now + Duration(5));
    EXPECT_GE(calculator.ComputeLease(now).terminate_at, now + kTimeout / 2);
  }
}

}  // namespace
}  // namespace lockstep
