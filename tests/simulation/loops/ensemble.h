// A simulated ZooKeeper: a leader, a lagging follower, sessions and watches. It has no ACLs, chroot
// or size limit. tests/integration/zookeeper/contract_test.cc checks that it behaves like the real
// one.
#pragma once

#include <array>
#include <deque>
#include <memory>

#include "common/zookeeper/connection.h"
#include "tests/simulation/loops/scheduler.h"
#include "tests/simulation/loops/znode_tree.h"

namespace lockstep::sim {

// One TCP connection. Each direction is ordered, and may fail before the other.
struct Link {
  int64_t session = 0;
  int server = 0;
  bool can_reach_server = true;
  bool can_reach_client = true;
  Duration last_request_delivery_time{};
  Duration last_reply_delivery_time{};
  std::set<std::pair<zk::WatchKind, std::string>> watches;
  // Called as scheduler events, when the notification reaches the client.
  std::function<void(zk::WatchKind, const std::string&, bool deleted)> on_watch;
  Task on_reset;
};
using LinkPtr = std::shared_ptr<Link>;

class Ensemble {
 public:
  using Observer =
      std::function<void(const ServerTransaction&, const std::vector<ZnodeTree::Change>&)>;

  Ensemble(Scheduler& scheduler, Duration session_timeout)
      : scheduler_(scheduler), session_timeout_(session_timeout) {}

  [[nodiscard]] Duration session_timeout() const { return session_timeout_; }
  [[nodiscard]] const ZnodeTree& tree() const { return servers_[0].tree; }
  [[nodiscard]] bool serving() const { return scheduler_.now() >= down_until_; }

  // A `session` of zero starts a new one. Returns null if `session` has expired. The chosen server
  // first catches up to `last_seen_zxid`.
  LinkPtr Connect(int64_t session, int64_t last_seen_zxid);

  // The link's session expires unless the client reconnects within the session timeout.
  void DropLink(const LinkPtr& link);

  // Both run the task after the network latency, unless that direction has failed by then.
  void SendToServer(const LinkPtr& link, Task request);
  void SendToClient(const LinkPtr& link, Task reply);

  // Request handling on the server that `link` is connected to.
  [[nodiscard]] const ZnodeTree& GetServerTree(const Link& link) const {
    return servers_[link.server].tree;
  }
  [[nodiscard]] int64_t GetAppliedZxid(const Link& link) const {
    return servers_[link.server].applied_zxid;
  }
  zk::Reply Commit(const Link& link, std::vector<zk::Op> ops);
  void Sync(const Link& link) { CatchUp(link.server, last_zxid_); }

  // Commits `ops` on the leader at once, with no session or network latency.
  zk::Reply CommitWithoutSession(std::vector<zk::Op> ops) { return Commit({}, std::move(ops)); }

  // Sessions survive the outage, since their timeouts restart after it.
  void StopFor(Duration duration);
  void ExpireAllSessions();

  // Replaces the tree with `backup`, during an outage that is longer than the session timeout.
  void Restore(const ZnodeTree& backup);

  int max_latency_ms = 3;
  int max_follower_lag_ms = 0;  // If zero, no client connects to the follower.
  Observer observer;            // Called after each transaction.

 private:
  struct Server {
    ZnodeTree tree;
    int64_t applied_zxid = 0;
  };

  void CatchUp(int server, int64_t zxid);
  void TriggerWatches(int server, const std::vector<ZnodeTree::Change>& changes);
  void ScheduleExpiry(int64_t session);
  void ExpireSession(int64_t session);
  void ResetLink(const LinkPtr& link);

  Scheduler& scheduler_;
  const Duration session_timeout_;
  std::array<Server, 2> servers_;
  std::deque<ServerTransaction> backlog_;  // Not yet applied by the follower.
  int64_t last_zxid_ = 0;
  int64_t last_session_ = 0;
  std::map<int64_t, LinkPtr> sessions_;  // The latest link of each session.
  Duration down_until_{};
};

}  // namespace lockstep::sim
