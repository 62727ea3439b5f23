// The zk::Client for a simulated Ensemble, with injectable network faults. It stands in for
// zk::Session, and runs its callbacks on the SimLoop.
#pragma once

#include <map>
#include <optional>

#include "tests/simulation/loops/ensemble.h"

namespace lockstep::sim {

class SimClient final : public zk::Client {
 public:
  SimClient(Scheduler& scheduler, SimLoop& loop, Ensemble& ensemble);

  // Does not close the session, which lasts until it expires, as after a crash.
  ~SimClient() override;

  [[nodiscard]] bool connected() const override { return connected_; }
  [[nodiscard]] int64_t session_id() const override { return session_; }
  [[nodiscard]] Subscription Subscribe(std::function<void(zk::Event)> listener) override;
  void Get(const std::string& path, Task watch, zk::ReplyCallback done) override;
  void Exists(const std::string& path, Task watch, zk::ReplyCallback done) override;
  void GetChildren(const std::string& path, Task watch, zk::ReplyCallback done) override;
  void Commit(std::vector<zk::Op> ops, zk::ReplyCallback done) override;
  void CreatePath(const std::string& path, zk::ReplyCallback done) override;
  void Sync(zk::ReplyCallback done) override;

  // Partitions the client until Heal(). If `silent`, it notices only after its pings time out.
  void Disconnect(bool silent);
  void Heal() { partition_count_ = 0; }
  void DisconnectFor(Duration duration, bool silent);

  // The next transaction is applied, but reported as kDisconnected.
  void LoseNextReply() { lose_reply_ = true; }

  // The last zxid that this client had seen when it sent its latest transaction.
  [[nodiscard]] int64_t zxid_at_last_commit() const { return zxid_at_last_commit_; }

 private:
  enum class ReadKind { kGet, kExists, kChildren };
  using WatchKey = std::pair<zk::WatchKind, std::string>;
  struct Watches {
    std::vector<Task> tasks;
    bool awaits_znode_creation = false;
  };
  struct Request {
    zk::ReplyCallback done;
    std::optional<zk::Reply> reply;
  };

  void Connect();
  void RestoreWatches();
  void OnDisconnected(const LinkPtr& link);
  void ExpireSession();
  void NotifyListeners(zk::Event event);
  void FireWatches(const WatchKey& key);
  void SubmitRead(ReadKind read_kind, const std::string& path, Task watch, zk::ReplyCallback done);
  void SendRequest(std::function<zk::Reply(Link&)> serve, zk::ReplyCallback done,
                   bool lose_reply = false);
  void CompleteRequest(uint64_t id, zk::Reply reply);

  Scheduler& scheduler_;
  SimLoop& loop_;
  Ensemble& ensemble_;
  LinkPtr link_;
  bool connected_ = false;
  int64_t session_ = 0;
  int64_t last_seen_zxid_ = 0;
  int64_t zxid_at_last_commit_ = 0;
  int partition_count_ = 0;
  bool lose_reply_ = false;
  uint64_t next_request_id_ = 0;
  std::map<uint64_t, Request> requests_;
  std::map<WatchKey, Watches> watches_;
  std::vector<std::weak_ptr<const std::function<void(zk::Event)>>> listeners_;
  Subscription reconnect_timer_;
  Subscription session_expiry_timer_;
  Lifetime lifetime_;
};

}  // namespace lockstep::sim
