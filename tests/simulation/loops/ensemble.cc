#include "tests/simulation/loops/ensemble.h"

#include <algorithm>

namespace lockstep::sim {

using zk::Op;
using zk::WatchKind;

LinkPtr Ensemble::Connect(int64_t session, int64_t last_seen_zxid) {
  if (session == 0) sessions_[session = ++last_session_];
  const auto session_entry = sessions_.find(session);
  if (session_entry == sessions_.end()) return nullptr;
  if (session_entry->second)
    session_entry->second->can_reach_server = session_entry->second->can_reach_client = false;
  const int server = max_follower_lag_ms > 0 ? scheduler_.RandomInt(0, 1) : 0;
  CatchUp(server, last_seen_zxid);
  return session_entry->second = std::make_shared<Link>(Link{session, server});
}

void Ensemble::DropLink(const LinkPtr& link) {
  if (!std::exchange(link->can_reach_client, false)) return;
  // Requests in flight may still be applied.
  link->can_reach_server = link->can_reach_server && scheduler_.OneIn(2);
  ScheduleExpiry(link->session);
}

void Ensemble::ScheduleExpiry(int64_t session) {
  const auto session_entry = sessions_.find(session);
  if (session_entry == sessions_.end()) return;
  scheduler_.ScheduleAt(std::max(scheduler_.now(), down_until_) + session_timeout_,
                        [this, session, link_when_scheduled = session_entry->second,
                         down_until_when_scheduled = down_until_] {
                          const auto found = sessions_.find(session);
                          if (found == sessions_.end() || found->second != link_when_scheduled)
                            return;
                          down_until_when_scheduled == down_until_ ? ExpireSession(session)
                                                                   : ScheduleExpiry(session);
                        });
}

void Ensemble::ExpireSession(int64_t session) {
  if (const LinkPtr link = sessions_.extract(session).mapped()) ResetLink(link);
  std::vector<Op> ops;
  for (const auto& [path, node] : tree().nodes()) {
    if (node.znode.ephemeral_owner == session) ops.push_back(Op::Delete(path));
  }
  if (!ops.empty()) CommitWithoutSession(std::move(ops));
}

void Ensemble::ResetLink(const LinkPtr& link) {
  const bool was_open = link->can_reach_client;
  DropLink(link);
  link->can_reach_server = false;
  if (was_open && link->on_reset)
    scheduler_.ScheduleAfter(scheduler_.RandomMilliseconds(0, 20), link->on_reset);
}

void Ensemble::SendToServer(const LinkPtr& link, Task request) {
  if (!link->can_reach_client) return;
  link->last_request_delivery_time =
      std::max(link->last_request_delivery_time,
               scheduler_.now() + scheduler_.RandomMilliseconds(0, max_latency_ms));
  scheduler_.ScheduleAt(link->last_request_delivery_time, [link, deliver = std::move(request)] {
    if (link->can_reach_server) deliver();
  });
}

void Ensemble::SendToClient(const LinkPtr& link, Task reply) {
  link->last_reply_delivery_time =
      std::max(link->last_reply_delivery_time,
               scheduler_.now() + scheduler_.RandomMilliseconds(0, max_latency_ms));
  scheduler_.ScheduleAt(link->last_reply_delivery_time, [link, deliver = std::move(reply)] {
    if (link->can_reach_client) deliver();
  });
}

zk::Reply Ensemble::Commit(const Link& link, std::vector<Op> ops) {
  ServerTransaction transaction{std::move(ops), link.session, last_zxid_ + 1};
  std::vector<ZnodeTree::Change> changes;
  zk::Reply reply = servers_[0].tree.Apply(transaction, changes);
  if (reply.ok()) {
    servers_[0].applied_zxid = ++last_zxid_;
    if (observer) observer(transaction, changes);
    TriggerWatches(0, changes);
    if (max_follower_lag_ms > 0) {
      backlog_.push_back(std::move(transaction));
      scheduler_.ScheduleAfter(scheduler_.RandomMilliseconds(0, max_follower_lag_ms),
                               [this, zxid = last_zxid_] { CatchUp(1, zxid); });
    }
  }
  Sync(link);
  return reply;
}

void Ensemble::CatchUp(int server, int64_t zxid) {
  for (; server != 0 && !backlog_.empty() && backlog_.front().zxid <= zxid; backlog_.pop_front()) {
    std::vector<ZnodeTree::Change> changes;
    servers_[server].tree.Apply(backlog_.front(), changes);
    servers_[server].applied_zxid = backlog_.front().zxid;
    TriggerWatches(server, changes);
  }
}

void Ensemble::TriggerWatches(int server, const std::vector<ZnodeTree::Change>& changes) {
  for (const ZnodeTree::Change& change : changes) {
    const bool deleted = change.kind == Op::Kind::kDelete;
    const std::pair data(WatchKind::kData, change.path);
    const std::pair children(WatchKind::kChildren, change.path);
    const std::pair parent_children_watch(WatchKind::kChildren, GetParentPath(change.path));
    for (const auto& session : sessions_) {
      const LinkPtr& link = session.second;
      if (!link || !link->can_reach_client || link->server != server) continue;
      const auto send_event = [&](const auto& watch, bool is_deleted) {
        SendToClient(link, [link, watch, is_deleted] {
          link->on_watch(watch.first, watch.second, is_deleted);
        });
      };
      if (link->watches.erase(data) + (deleted ? link->watches.erase(children) : 0) > 0) {
        send_event(data, deleted);
      }
      if (change.kind != Op::Kind::kSet && link->watches.erase(parent_children_watch) > 0)
        send_event(parent_children_watch, false);
    }
  }
}

void Ensemble::StopFor(Duration duration) {
  down_until_ = std::max(down_until_, scheduler_.now() + duration);
  for (const auto& [session, link] : sessions_) {
    if (link) ResetLink(link);
  }
}

void Ensemble::ExpireAllSessions() {
  while (serving() && !sessions_.empty()) ExpireSession(sessions_.begin()->first);
}

void Ensemble::Restore(const ZnodeTree& backup) {
  StopFor(3 * session_timeout_);
  backlog_.clear();
  servers_.fill({backup, last_zxid_});
  sessions_.clear();
  for (const auto& [path, node] : backup.nodes()) {
    const int64_t owner = node.znode.ephemeral_owner;
    if (owner != 0 && sessions_.emplace(owner, nullptr).second) ScheduleExpiry(owner);
  }
}

}  // namespace lockstep::sim
