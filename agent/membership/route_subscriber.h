// Subscribes to the routes of a node's callees in one dataset, forwards them to the
// RoutingPublisher, and acknowledges withdrawals once they are in effect. Use it on its loop only.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "agent/network/datagram_transport.h"
#include "agent/routing/routing_publisher.h"
#include "agent/routing/subset.h"
#include "common/storage/fleet_mirror.h"

namespace lockstep {

class RouteSubscriber {
 public:
  using Acks = std::map<std::string, int64_t>;

  // `wake` is called when there are new acknowledgements to write to ZooKeeper. `caller_id` and
  // `needs_all_pages` are as in RouteCaller.
  RouteSubscriber(Loop& loop, FleetMirror& mirror, RoutingPublisher& publisher,
                  DatagramTransport& transport, std::string dataset, std::string caller_id,
                  bool needs_all_pages, Task wake);

  // Both may leave the mirror unsynchronized. `record` is this node's, or null for a gateway.
  void SubscribeToCallees(const std::vector<std::string>& callees);
  void UpdatePageSubscriptions(const NodeRecord* record);

  // Copies the routes from the mirror, which must be synchronized.
  void UpdateRoutes(const NodeRecord* record);

  // Acknowledges the rounds that the data plane has applied. Returns those that no collector has
  // confirmed, which must be written to ZooKeeper. Calls that outlast `withdraw_timeout`, such as
  // streams, are left to the callee's drain.
  const Acks& Acknowledge(Duration withdraw_timeout);

  // Call it for a new session, which may restart the round numbers.
  void ResetAcks();

  [[nodiscard]] const std::vector<std::string>& callees() const { return callees_; }

 private:
  using Rounds = std::map<std::string, AckRound>;

  struct PendingAcks {
    Rounds rounds;
    uint64_t config_sequence = 0;
    Instant publish_time;
    Subscription timer;
  };

  void SetSubscribedPages(const std::string& callee, const std::set<int>& pages);
  void ForwardChangedRoutes();
  void ForwardAllRoutes();
  void SendAck(const std::string& service, const AckRound& round);

  Loop& loop_;
  FleetMirror& mirror_;
  RoutingPublisher& publisher_;
  DatagramTransport& transport_;
  const std::string dataset_;
  const std::string caller_id_;
  const bool needs_all_pages_;
  const Task wake_;
  std::vector<std::string> callees_;
  std::map<std::string, std::set<int>> pages_;                       // Subscribed pages, by callee.
  std::vector<std::pair<std::string, std::string>> changed_routes_;  // Service and node.
  bool is_publisher_current_ = false;  // It matches the mirror, except for `changed_routes_`.
  Rounds requested_rounds_;            // Not yet in `pending_`.
  std::optional<PendingAcks> pending_;
  Acks seen_rounds_;
  Acks zookeeper_acks_;
  std::map<std::string, Subscription> active_sends_;
};

}  // namespace lockstep
