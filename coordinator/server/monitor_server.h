// The HTTP server on a coordinator's --http port: the dashboard, /metrics and /healthz. It owns a
// thread and its ZooKeeper sessions, and only reads the Heartbeat of the leader's loop, so no HTTP
// client can block that loop.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>

#include "common/routing/names.h"
#include "common/zookeeper/session.h"

namespace lockstep {

struct HealthStatus {
  bool leading = false;
  bool connected = false;
};

// Publishes the liveness and state of the leader's loop to other threads. Construct and destroy it
// on that loop's thread.
class Heartbeat {
 public:
  static constexpr Duration kInterval = Duration(500);
  static constexpr Duration kStallTimeout = std::chrono::seconds(10);

  Heartbeat(Loop& loop, std::function<HealthStatus()> get_health)
      : loop_(loop), get_health_(std::move(get_health)) {
    Publish();
  }

  // Thread-safe. Returns nullopt if the loop has not published for kStallTimeout.
  [[nodiscard]] std::optional<HealthStatus> GetHealth(Instant now) const {
    if (now - last_publish_time_.load() > kStallTimeout) return std::nullopt;
    return health_.load();
  }

 private:
  void Publish() {
    health_ = get_health_();
    last_publish_time_ = loop_.Now();
    timer_ = loop_.RunAfter(kInterval, [this] { Publish(); });
  }

  Loop& loop_;
  const std::function<HealthStatus()> get_health_;
  std::atomic<HealthStatus> health_;
  std::atomic<Instant> last_publish_time_;
  Subscription timer_;
};

// Serves until the result is destroyed, which `heartbeat` must outlive. `name` is this
// coordinator's name in the election. Throws if it cannot listen on `address`.
[[nodiscard]] Subscription StartMonitorServer(const Address& address,
                                              const zk::SessionOptions& zookeeper,
                                              const std::string& name, const Heartbeat& heartbeat);

}  // namespace lockstep
