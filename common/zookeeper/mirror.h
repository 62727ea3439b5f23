// A local cache of ZooKeeper subtrees, kept current by watches across disconnections and new
// sessions. Call it only on the client's loop.
#pragma once

#include <deque>
#include <functional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/zookeeper/client.h"

namespace lockstep::zk {

// Runs tasks in batches at most once per interval, unless flushed. A task that arrives after an
// idle interval runs immediately.
class Batcher {
 public:
  Batcher(Loop& loop, Duration interval) : loop_(loop), interval_(interval) {}

  void Enqueue(Task task) {
    pending_.push_back(std::move(task));
    if (!interval_timer_) Flush();
  }

  // Runs the pending tasks now.
  void Flush() {
    interval_timer_ = is_idle() ? nullptr : loop_.RunAfter(interval_, [this] { Flush(); });
    for (const Task& task : std::exchange(pending_, {})) task();
  }

  [[nodiscard]] bool is_idle() const { return pending_.empty(); }

 private:
  Loop& loop_;
  const Duration interval_;
  std::vector<Task> pending_;
  Subscription interval_timer_;
};

class Mirror {
 public:
  struct Listener {
    // A znode was created, modified or, if `znode` is null, deleted. Related changes may still be
    // pending. It may call Subscribe and Unsubscribe, but must not destroy the mirror.
    std::function<void(const std::string& path, const Znode* znode)> on_change;
    // is_synchronized() has become true.
    Task on_synchronized;
    // Optional. A read of `path` has completed. Unlike `on_change`, this also covers changes to
    // GetChildren(path) and to its readability. It must not call the mirror.
    std::function<void(const std::string& path)> on_read = nullptr;
  };

  Mirror(Client& client, Listener listener);

  // Whether GetChildren() also works on the deepest subscribed level. Find() returns nothing below
  // that level in either mode.
  enum class LeafMode { kDataOnly, kChildNames };

  // Mirrors `root`, which need not exist, and `depth` levels below it. Subtrees must not overlap.
  // Subscribing to a root twice does nothing. With a `batcher`, changes are read in batches, so the
  // subtree may be stale while the batcher is not idle, even if is_synchronized().
  void Subscribe(const std::string& root, int depth, LeafMode leaf_mode = LeafMode::kDataOnly,
                 Batcher* batcher = nullptr);
  void Unsubscribe(const std::string& root);

  // Call it right after sending a write to `path`. It sends the read that the watch would trigger
  // immediately, which saves a round trip.
  void Prefetch(const std::string& path);

  // True when connected with no read pending. The cache then reflects each transaction entirely or
  // not at all, and includes every acknowledged write of this client.
  [[nodiscard]] bool is_synchronized() const;

  [[nodiscard]] const Znode* Find(const std::string& path) const;
  [[nodiscard]] const std::set<std::string>& GetChildren(const std::string& path) const;

  // Paths that cannot be read, as when access is denied. Find() treats them as missing, but
  // GetChildren() lists them.
  [[nodiscard]] const std::set<std::string>& unreadable() const { return unreadable_; }

 private:
  struct Entry {
    int depth = 0;
    LeafMode leaf_mode = LeafMode::kDataOnly;
    Batcher* batcher = nullptr;
    bool is_root = false;
    bool exists = false;
    // A read is pending or its watch is set, so another read would duplicate the watch.
    bool data_watched = false;
    bool children_watched = false;
    Znode znode;
    std::set<std::string> children;
    Lifetime data_watch_lifetime;
    Lifetime children_watch_lifetime;
    Lifetime lifetime;
  };

  void OnEvent(Event event);
  void Read(const std::string& path, WatchKind kind);
  void ReadSubtree(const std::string& path, int depth, LeafMode leaf_mode, Batcher* batcher);
  void OnData(const std::string& path, Reply reply);
  void OnChildren(const std::string& path, const Reply& reply);
  void WatchForCreation(const std::string& path);
  Task MakeWatch(const std::string& path, WatchKind kind);
  ReplyCallback TrackRead(const std::string& path, ReplyCallback handler);
  void MarkMissing(const std::string& path);
  void RemoveEntry(const std::string& path);
  void NotifyChanges();

  Client& client_;
  Listener listener_;
  std::unordered_map<std::string, Entry> entries_;
  std::set<std::string> unreadable_;
  // Changed paths, reported to the listener only once `entries_` is consistent.
  std::deque<std::string> pending_changes_;
  int pending_read_count_ = 0;
  bool has_all_replies_;  // False from a lost reply until the next connection re-reads all paths.
  Subscription session_subscription_;
  Lifetime lifetime_;
};

// Joins "/a" and "b" into "/a/b".
std::string MakeChildPath(const std::string& parent, const std::string& name);

}  // namespace lockstep::zk
