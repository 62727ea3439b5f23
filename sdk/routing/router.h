// Picks a callee that serves a request's version.
//
//   Call call = router.Start("postings", ticket.stamp());
//   while (const Route* route = call.Next()) {
//     Reply reply = Send(route->address, call.stamp());
//     if (reply.status != kRefusalStatus) return reply;
//     call.Refused(reply.stamp);
//   }
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "common/routing/names.h"
#include "common/routing/routing_config.h"
#include "sdk/routing/gate.h"
#include "sdk/routing/stripes.h"

namespace lockstep {

class Router;

namespace internal {
class RouteTable;
struct Endpoint;
struct InFlightCalls;
}  // namespace internal

// The node selection and retry state of one request. Keep it until the reply has arrived: the node
// last returned waits for it before closing. For one thread at a time; must not outlive its Router.
class Call {
 public:
  Call(Call&& other) noexcept;
  Call& operator=(Call&&) = delete;
  ~Call();

  // Returns the best node not yet tried with this stamp, or null when none is left. The route is
  // valid until the next call of Next(). After a failed connection, call Next() again.
  const Route* Next();

  // The Lockstep-Version to send. Read it after each Next(): a gateway call may change it.
  [[nodiscard]] std::string_view stamp() const { return stamp_; }

  // Records that the last node refused. `gate_stamp` is the Lockstep-Version of its reply, if any.
  void Refused(std::string_view gate_stamp);

 private:
  friend class Router;
  struct RetryState;

  Call(Router& router, std::string_view service, std::string_view stamp);
  const internal::Endpoint* PickEndpoint(const internal::RouteTable& table);
  void RestartOnVersions(const Versions& gate_versions);
  void ReleaseRoute();
  RetryState& GetOrCreateRetryState();

  Router* router_;
  std::string service_;
  std::string stamp_;
  bool is_gateway_call_ = false;
  size_t client_stamp_size_ = 0;  // Length of the prefix of `stamp_` that a gateway's client sent.

  std::shared_ptr<const void> table_;  // Keeps the next two alive.
  const Route* route_ = nullptr;
  std::atomic<uint32_t>* ended_count_ = nullptr;
  std::unique_ptr<RetryState> retry_state_;  // Allocated only if the first node fails or refuses.
};

// Thread-safe. Starts with no routes.
class Router {
 public:
  // `gate` is this node's gate, which is notified if every callee has moved to other versions.
  explicit Router(Gate* gate = nullptr);

  // Starts a call on behalf of an admitted request. The call never changes `stamp`.
  [[nodiscard]] Call Start(std::string_view service, std::string_view stamp);

  // Starts a call from outside the mesh, on a gateway agent's router. It keeps the versions in
  // `client_stamp` and chooses the others at random, weighted by capacity. If a gate refuses those,
  // the call restarts on that gate's versions. A malformed `client_stamp` matches no node.
  [[nodiscard]] Call StartAtFrontDoor(std::string_view service, std::string_view client_stamp = {});

  // How many shards the service has, each called as ShardName(service, k). Zero if it has none, or
  // no routes have come yet.
  [[nodiscard]] int Shards(std::string_view service);

  // The remaining methods are called by AgentLink, not by request handlers.

  // Takes effect before it returns. The previous `routes_file_lock` is retained until the calls to
  // the nodes that `config` withdraws have ended.
  void Apply(const RoutingConfig& config, RoutesFileLockHandle routes_file_lock = nullptr);

  // Releases each `routes_file_lock` that is no longer needed. Returns true if no call to a
  // withdrawn node remains.
  bool ReleaseUnusedRoutesFileLocks();

 private:
  friend class Call;
  using TablePointer = std::shared_ptr<const internal::RouteTable>;

  struct alignas(internal::kCacheLineBytes) Stripe {
    internal::SpinLock mutex;
    TablePointer table;  // The same table in every stripe, under a reference count of its own.
  };

  struct WithdrawnNode {
    std::shared_ptr<internal::InFlightCalls> in_flight_calls;
    RoutesFileLockHandle routes_file_lock;
  };

  Gate* gate_;
  std::array<Stripe, internal::kStripeCount> stripes_;

  std::mutex update_mutex_;  // Guards everything below.
  TablePointer table_;
  RoutesFileLockHandle routes_file_lock_;
  std::vector<WithdrawnNode> withdrawn_nodes_;
};

}  // namespace lockstep
