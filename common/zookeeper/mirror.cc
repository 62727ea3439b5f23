#include "common/zookeeper/mirror.h"

#include <utility>

namespace lockstep::zk {

std::string MakeChildPath(const std::string& parent, const std::string& name) {
  return parent == "/" ? "/" + name : parent + "/" + name;
}

Mirror::Mirror(Client& client, Listener listener)
    : client_(client),
      listener_(std::move(listener)),
      has_all_replies_(client.connected()),
      session_subscription_(client.Subscribe([this](Event event) { OnEvent(event); })) {}

void Mirror::Subscribe(const std::string& root, int depth, LeafMode leaf_mode, Batcher* batcher) {
  if (!std::exchange(entries_[root].is_root, true)) ReadSubtree(root, depth, leaf_mode, batcher);
}

void Mirror::Unsubscribe(const std::string& root) {
  const auto found = entries_.find(root);
  if (found == entries_.end() || !found->second.is_root) return;
  RemoveEntry(root);
  NotifyChanges();
}

void Mirror::Prefetch(const std::string& path) {
  if (!Find(path)) return;
  entries_.at(path).data_watched = false;
  Read(path, WatchKind::kData);
}

bool Mirror::is_synchronized() const {
  return has_all_replies_ && pending_read_count_ == 0 && client_.connected();
}

const Znode* Mirror::Find(const std::string& path) const {
  const auto found = entries_.find(path);
  return found != entries_.end() && found->second.exists ? &found->second.znode : nullptr;
}

const std::set<std::string>& Mirror::GetChildren(const std::string& path) const {
  static const std::set<std::string> no_children;
  const auto found = entries_.find(path);
  return found == entries_.end() ? no_children : found->second.children;
}

void Mirror::OnEvent(Event event) {
  has_all_replies_ = event == Event::kConnected;
  // Re-read everything: surviving watches report only later transactions, but a restore from a
  // backup reverts to earlier ones.
  if (event != Event::kDisconnected) {
    for (auto& [path, entry] : entries_) {
      entry.data_watched = entry.children_watched = false;
      entry.lifetime.Reset();
    }
  }
  if (event != Event::kConnected) return;

  // The new server may lag behind the previous one.
  ++pending_read_count_;
  client_.Sync(lifetime_.Guard([this](const Reply& reply) {
    if (reply.code == Code::kDisconnected) has_all_replies_ = false;
    --pending_read_count_;
    if (is_synchronized()) listener_.on_synchronized();
  }));
  for (const auto& [path, entry] : entries_) {
    Read(path, WatchKind::kData);
    Read(path, WatchKind::kChildren);
  }
}

void Mirror::Read(const std::string& path, WatchKind kind) {
  Entry& entry = entries_.at(path);
  const bool needs_children = entry.depth > 0 || entry.leaf_mode == LeafMode::kChildNames;
  if (!client_.connected() || (kind == WatchKind::kChildren && !needs_children)) return;
  if (std::exchange(kind == WatchKind::kData ? entry.data_watched : entry.children_watched, true)) {
    return;
  }
  if (kind == WatchKind::kData) {
    client_.Get(path, MakeWatch(path, kind),
                TrackRead(path, [this, path](Reply reply) { OnData(path, std::move(reply)); }));
  } else {
    client_.GetChildren(
        path, MakeWatch(path, kind),
        TrackRead(path, [this, path](const Reply& reply) { OnChildren(path, reply); }));
  }
}

void Mirror::ReadSubtree(const std::string& path, int depth, LeafMode leaf_mode, Batcher* batcher) {
  Entry& entry = entries_.at(path);
  entry.depth = depth;
  entry.leaf_mode = leaf_mode;
  entry.batcher = batcher;
  Read(path, WatchKind::kData);
  Read(path, WatchKind::kChildren);
}

void Mirror::OnData(const std::string& path, Reply reply) {
  Entry& entry = entries_.at(path);
  if (reply.ok()) {
    const bool changed = !entry.exists || entry.znode.modify_zxid != reply.znode.modify_zxid ||
                         entry.znode.data != reply.znode.data;
    entry.exists = true;
    entry.znode = std::move(reply.znode);
    unreadable_.erase(path);
    Read(path, WatchKind::kChildren);
    if (changed) pending_changes_.push_back(path);
    return;
  }
  entry.data_watched = false;
  if (reply.code == Code::kDisconnected) return;
  MarkMissing(path);
  // A missing child needs no watch of its own: its parent's listing will change.
  if (reply.code != Code::kNoNode) {
    unreadable_.insert(path);
  } else if (entry.is_root) {
    WatchForCreation(path);
  }
}

void Mirror::WatchForCreation(const std::string& path) {
  entries_.at(path).data_watched = true;
  client_.Exists(path, MakeWatch(path, WatchKind::kData),
                 TrackRead(path, [this, path](const Reply& reply) {
                   if (reply.code == Code::kNoNode) return;
                   entries_.at(path).data_watched = false;
                   if (reply.ok()) Read(path, WatchKind::kData);
                 }));
}

void Mirror::OnChildren(const std::string& path, const Reply& reply) {
  Entry& entry = entries_.at(path);
  if (!reply.ok()) {
    entry.children_watched = false;
    return;
  }
  const std::set<std::string> old_names =
      std::exchange(entry.children, {reply.children.begin(), reply.children.end()});
  if (entry.depth == 0) return;
  for (const std::string& name : old_names) {
    if (!entry.children.contains(name)) RemoveEntry(MakeChildPath(path, name));
  }
  for (const std::string& name : entry.children) {
    const std::string child = MakeChildPath(path, name);
    if (!entries_[child].exists)
      ReadSubtree(child, entry.depth - 1, entry.leaf_mode, entry.batcher);
  }
}

Task Mirror::MakeWatch(const std::string& path, WatchKind kind) {
  // Cancel the previous watch. Otherwise both would renew themselves indefinitely.
  Entry& watched_entry = entries_.at(path);
  Lifetime& watch_lifetime = kind == WatchKind::kData ? watched_entry.data_watch_lifetime
                                                      : watched_entry.children_watch_lifetime;
  watch_lifetime.Reset();
  Task read = watch_lifetime.Guard([this, path, kind] {
    Entry& entry = entries_.at(path);
    (kind == WatchKind::kData ? entry.data_watched : entry.children_watched) = false;
    Read(path, kind);
  });
  if (!watched_entry.batcher) return read;
  return watch_lifetime.Guard([batcher = watched_entry.batcher, callback = std::move(read)] {
    batcher->Enqueue(callback);
  });
}

ReplyCallback Mirror::TrackRead(const std::string& path, ReplyCallback handler) {
  ++pending_read_count_;
  return lifetime_.Guard(
      [this, path, callback = entries_.at(path).lifetime.Guard(std::move(handler))](Reply reply) {
        if (reply.code == Code::kDisconnected) has_all_replies_ = false;
        callback(std::move(reply));
        if (listener_.on_read) listener_.on_read(path);
        NotifyChanges();
        --pending_read_count_;
        if (is_synchronized()) listener_.on_synchronized();
      });
}

void Mirror::MarkMissing(const std::string& path) {
  Entry& entry = entries_.at(path);
  for (const std::string& name : std::exchange(entry.children, {})) {
    if (entry.depth > 0) RemoveEntry(MakeChildPath(path, name));
  }
  unreadable_.erase(path);
  if (std::exchange(entry.exists, false)) pending_changes_.push_back(path);
}

void Mirror::RemoveEntry(const std::string& path) {
  MarkMissing(path);
  entries_.erase(path);
}

void Mirror::NotifyChanges() {
  while (!pending_changes_.empty()) {
    const std::string path = std::move(pending_changes_.front());
    pending_changes_.pop_front();
    listener_.on_change(path, Find(path));
  }
}

}  // namespace lockstep::zk
