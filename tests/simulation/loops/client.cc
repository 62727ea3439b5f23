#include "tests/simulation/loops/client.h"

namespace lockstep::sim {

using zk::Code;
using zk::Event;
using zk::Reply;
using zk::WatchKind;

SimClient::SimClient(Scheduler& scheduler, SimLoop& loop, Ensemble& ensemble)
    : scheduler_(scheduler), loop_(loop), ensemble_(ensemble) {
  reconnect_timer_ = loop_.RunAfter(scheduler_.RandomMilliseconds(1, 20), [this] { Connect(); });
}

SimClient::~SimClient() {
  if (link_) ensemble_.DropLink(link_);
}

Subscription SimClient::Subscribe(std::function<void(Event)> listener) {
  auto shared_listener = std::make_shared<const std::function<void(Event)>>(std::move(listener));
  listeners_.push_back(shared_listener);
  return shared_listener;
}

void SimClient::Connect() {
  if (partition_count_ > 0 || !ensemble_.serving()) {
    reconnect_timer_ =
        loop_.RunAfter(scheduler_.RandomMilliseconds(50, 500), [this] { Connect(); });
    return;
  }
  link_ = ensemble_.Connect(session_, last_seen_zxid_);
  if (!link_) {
    ExpireSession();
    return Connect();
  }
  link_->on_reset = lifetime_.Guard([this, link = std::weak_ptr(link_)] {
    loop_.Post(lifetime_.Guard([this, link] { OnDisconnected(link.lock()); }));
  });
  link_->on_watch = lifetime_.Guard([this](WatchKind kind, const std::string& path, bool deleted) {
    loop_.Post(lifetime_.Guard([this, kind, path, deleted] {
      FireWatches({kind, path});
      if (deleted) FireWatches({WatchKind::kChildren, path});
    }));
  });
  session_ = link_->session;
  connected_ = true;
  session_expiry_timer_ = nullptr;
  RestoreWatches();
  NotifyListeners(Event::kConnected);
}

// As in ZooKeeper, a missed event is detected only by comparing with the client's last seen zxid.
void SimClient::RestoreWatches() {
  for (const auto& [key, watch] : watches_) {
    const ZnodeTree::Node* const node = ensemble_.GetServerTree(*link_).Find(key.second);
    const bool is_data_watch = key.first == WatchKind::kData;
    const bool missed =
        watch.awaits_znode_creation
            ? node != nullptr
            : !node || (is_data_watch ? node->znode.modify_zxid : node->znode.children_zxid) >
                           last_seen_zxid_;
    if (missed) {
      ensemble_.SendToClient(link_, [link = link_, watch_key = key, is_deleted = !node] {
        link->on_watch(watch_key.first, watch_key.second, is_deleted);
      });
    } else {
      link_->watches.insert(key);
    }
  }
}

void SimClient::Disconnect(bool silent) {
  ++partition_count_;
  if (!link_ || !link_->can_reach_client) return;
  ensemble_.DropLink(link_);
  scheduler_.ScheduleAfter(silent ? ensemble_.session_timeout() * 2 / 3 : Duration(),
                           link_->on_reset);
}

void SimClient::DisconnectFor(Duration duration, bool silent) {
  Disconnect(silent);
  scheduler_.ScheduleAfter(
      duration, lifetime_.Guard([this] { partition_count_ = std::max(0, partition_count_ - 1); }));
}

void SimClient::OnDisconnected(const LinkPtr& link) {
  if (!link || link != link_ || !std::exchange(connected_, false)) return;
  session_expiry_timer_ = loop_.RunAfter(ensemble_.session_timeout(), [this] { ExpireSession(); });
  reconnect_timer_ = loop_.RunAfter(scheduler_.RandomMilliseconds(1, 100), [this] { Connect(); });
  for (const auto& request : requests_) {
    loop_.Post(lifetime_.Guard(
        [this, id = request.first] { CompleteRequest(id, {Code::kDisconnected}); }));
  }
  NotifyListeners(Event::kDisconnected);
}

void SimClient::ExpireSession() {
  session_expiry_timer_ = nullptr;
  session_ = 0;
  last_seen_zxid_ = 0;
  watches_.clear();
  NotifyListeners(Event::kExpired);
}

void SimClient::NotifyListeners(Event event) {
  for (const auto& subscriber : std::vector(listeners_)) {
    if (const auto listener = subscriber.lock()) (*listener)(event);
  }
}

void SimClient::FireWatches(const WatchKey& key) {
  const auto fired = watches_.extract(key);
  if (!fired) return;
  for (const Task& task : fired.mapped().tasks) task();
}

void SimClient::Get(const std::string& path, Task watch, zk::ReplyCallback done) {
  SubmitRead(ReadKind::kGet, path, std::move(watch), std::move(done));
}

void SimClient::Exists(const std::string& path, Task watch, zk::ReplyCallback done) {
  SubmitRead(ReadKind::kExists, path, std::move(watch), std::move(done));
}

void SimClient::GetChildren(const std::string& path, Task watch, zk::ReplyCallback done) {
  SubmitRead(ReadKind::kChildren, path, std::move(watch), std::move(done));
}

void SimClient::SubmitRead(ReadKind read_kind, const std::string& path, Task watch,
                           zk::ReplyCallback done) {
  WatchKey key(read_kind == ReadKind::kChildren ? WatchKind::kChildren : WatchKind::kData, path);
  const auto sets_watch = [read_kind, has_watch = watch != nullptr](const Reply& reply) {
    return has_watch &&
           (reply.ok() || (read_kind == ReadKind::kExists && reply.code == Code::kNoNode));
  };
  const auto serve = [&ensemble = ensemble_, read_kind, key, sets_watch](Link& link) {
    Reply reply{Code::kNoNode};
    if (const ZnodeTree::Node* const node = ensemble.GetServerTree(link).Find(key.second)) {
      reply = {Code::kOk, node->znode};
      if (read_kind != ReadKind::kGet) reply.znode.data.clear();
      if (read_kind == ReadKind::kChildren)
        reply.children.assign(node->children.rbegin(), node->children.rend());
    }
    if (sets_watch(reply)) link.watches.insert(key);
    return reply;
  };
  SendRequest(serve, [this, key, sets_watch, task = std::move(watch),
                      callback = std::move(done)](Reply reply) {
    if (sets_watch(reply)) {
      watches_[key].tasks.push_back(task);
      watches_[key].awaits_znode_creation = !reply.ok();
    }
    callback(std::move(reply));
  });
}

void SimClient::Commit(std::vector<zk::Op> ops, zk::ReplyCallback done) {
  zxid_at_last_commit_ = last_seen_zxid_;
  SendRequest([&ensemble = ensemble_,
               writes = std::move(ops)](Link& link) { return ensemble.Commit(link, writes); },
              std::move(done), std::exchange(lose_reply_, false));
}

void SimClient::CreatePath(const std::string& path, zk::ReplyCallback done) {
  for (size_t slash = 0; (slash = path.find('/', slash + 1)) != std::string::npos;) {
    Commit({zk::Op::Create(path.substr(0, slash))}, [](const Reply&) {});
  }
  Commit({zk::Op::Create(path)}, [callback = std::move(done)](const Reply& reply) {
    callback({reply.code == Code::kNodeExists ? Code::kOk : reply.code});
  });
}

void SimClient::Sync(zk::ReplyCallback done) {
  SendRequest(
      [&ensemble = ensemble_](Link& link) {
        ensemble.Sync(link);
        return Reply();
      },
      std::move(done));
}

// `serve` may run after this client has been destroyed.
void SimClient::SendRequest(std::function<Reply(Link&)> serve, zk::ReplyCallback done,
                            bool lose_reply) {
  const uint64_t id = next_request_id_++;
  requests_[id].done = std::move(done);
  if (!connected_) {
    return loop_.Post(lifetime_.Guard([this, id] { CompleteRequest(id, {Code::kDisconnected}); }));
  }
  const auto receive = lifetime_.Guard([this, id](const Reply& reply, int64_t applied_zxid) {
    loop_.Post(lifetime_.Guard([this, id, reply, applied_zxid] {
      last_seen_zxid_ = std::max(last_seen_zxid_, applied_zxid);
      CompleteRequest(id, reply);
    }));
  });
  const auto disconnect =
      lifetime_.Guard([this] { DisconnectFor(scheduler_.RandomMilliseconds(1, 200), false); });
  ensemble_.SendToServer(link_, [&ensemble = ensemble_, link = link_, handler = std::move(serve),
                                 receive, disconnect, lose_reply] {
    Reply reply = handler(*link);
    if (lose_reply) disconnect();
    ensemble.SendToClient(
        link, [receive, answer = std::move(reply), applied_zxid = ensemble.GetAppliedZxid(*link)] {
          receive(answer, applied_zxid);
        });
  });
}

void SimClient::CompleteRequest(uint64_t id, Reply reply) {
  const auto request = requests_.find(id);
  if (request == requests_.end() || request->second.reply) return;
  request->second.reply = std::move(reply);
  while (!requests_.empty() && requests_.begin()->second.reply) {
    const auto oldest = requests_.extract(requests_.begin());
    oldest.mapped().done(std::move(*oldest.mapped().reply));
  }
}

}  // namespace lockstep::sim
