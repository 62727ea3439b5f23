// What nodes and gateways share in one dataset: the mirror, the presence znode, the routes and the
// write loop. Owned by a DatasetAgent; use it on its loop only. Failed writes are retried.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "agent/membership/ack_collector.h"
#include "agent/membership/admission.h"
#include "agent/membership/route_subscriber.h"
#include "agent/statistics/request_monitor.h"
#include "agent/swap/node_hooks.h"
#include "common/storage/write_backoff.h"

namespace lockstep {

struct AgentIdentity {
  NodeName name;  // A gateway's service may be empty.
  std::string address;
  std::string data_directory_id;   // As in `Presence`.
  std::string location;            // "HOST:DATA_DIR".
  std::string token;               // As in AckEndpoint.
  std::vector<std::string> calls;  // The services of its --call ports.
  bool has_load_balancer = false;  // An external load balancer may poll /ready.
  std::string zone;
  bool has_multiple_datasets = false;
};

// The referenced objects must outlive the Registration.
struct AgentContext {
  Loop& loop;
  zk::Client& client;
  RoutingPublisher& publisher;
  DatagramTransport& transport;
  RequestMonitor& request_monitor;
  Task wake;  // Requests another pass.
};

// Returns the log message for a failed write, or "" if `reply` is a success.
std::string DescribeWriteFailure(const zk::Reply& reply);

class Registration {
 public:
  struct Options {
    AgentRole role;
    std::string presence_path;
    std::string caller_id;  // This and `needs_all_pages` are as in RouteCaller.
    bool needs_all_pages = false;
    std::function<std::string()> get_logged_version = [] { return std::string(); };
  };

  Registration(const AgentContext& context, AgentIdentity identity, Options options);

  // A pass calls these three in order, and stops reading at the first that returns false. `record`
  // is null if the agent has no node record. CheckNameOwnership() throws if another agent has
  // the name.
  bool ReadSpec();
  bool SubscribeToRoutePages(const NodeRecord* record);
  bool CheckNameOwnership();

  // Call it in each pass once the agent has joined. Logs `status` unless writes are failing.
  void UpdateLocalRoutes(const NodeRecord* record, const std::string& status);

  // Completes `presence` with the shared fields, and appends its write if the znode differs.
  void AddPresenceOps(Presence presence, std::vector<zk::Op>& ops);

  // Requires can_write(). Commits `ops`, if any, in one asynchronous transaction. `on_reply`
  // returns the message to log if the failure persists, or "" if the reply does not count as a
  // failure.
  using ReplyHandler = std::function<std::string(const zk::Reply&)>;
  void Commit(std::vector<zk::Op> ops, ReplyHandler on_reply);

  [[nodiscard]] bool OwnsPresenceZnode() const;  // The current session owns the presence znode.
  [[nodiscard]] bool can_write() const { return can_write_ && !backoff_.is_delaying(); }
  [[nodiscard]] bool has_ever_joined() const { return joined_session_ != 0; }
  [[nodiscard]] const AgentIdentity& identity() const { return identity_; }
  [[nodiscard]] const Spec& spec() const { return spec_; }
  [[nodiscard]] const Dataset& dataset() const { return mirror_.dataset(identity_.name.dataset); }
  [[nodiscard]] const std::vector<std::string>& callees() const {
    return route_subscriber_.callees();
  }
  FleetMirror& mirror() { return mirror_; }

 private:
  void SubscribeToCallees();
  void LogIfChanged(const std::string& message);

  const AgentContext context_;
  const AgentIdentity identity_;
  const Options options_;

  FleetMirror mirror_;
  RouteSubscriber route_subscriber_;
  AckCollector collector_;
  Spec spec_;                         // The last one read, or the defaults.
  std::optional<Presence> presence_;  // The last one encoded, without its acknowledgement batch.
  uint64_t batch_revision_ = 0;       // The collector's revision at that time.
  std::string presence_text_;
  int64_t joined_session_ = 0;
  bool can_write_ = false;  // In this pass the mirror is synchronized and nothing blocks joining.
  bool is_writing_ = false;
  bool is_session_wait_expired_ =
      false;  // Another session still has this node name after the wait.
  bool is_rollout_active_ = false;
  std::string last_message_;
  WriteBackoff backoff_;
  Subscription old_session_timer_;
  Subscription events_;
  Lifetime lifetime_;
};

}  // namespace lockstep
