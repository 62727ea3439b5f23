// The production Client. It connects to one ensemble, and opens a new session whenever one expires.
// Call it only on its loop.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/runtime/asio_loop.h"
#include "common/zookeeper/client.h"
#include "common/zookeeper/connection.h"

namespace lockstep::tls {
class ClientContext;
}  // namespace lockstep::tls

namespace lockstep::zk {

enum class Role { kOperator, kAgent, kReader };

struct Login {
  std::string file;  // The source file, for error messages.
  Role role = Role::kReader;
  std::vector<std::string> credentials;  // Each USER:PASSWORD. Never logged or printed.
  std::map<Role, std::string> ids;       // Each USER:DIGEST, as used in an ACL entry.
};

struct SessionOptions {
  std::string address = "127.0.0.1:2181";  // HOST[:PORT][,HOST[:PORT]...][/CHROOT]
  Duration timeout = std::chrono::seconds(10);
  std::optional<Login> login;
  // Returns the ACL of a new znode. If null, znodes are open to everyone. The chroot and its
  // ancestors are passed as "/".
  std::function<Acl(const std::string& path)> get_acl;
  std::shared_ptr<tls::ClientContext> tls_context;  // If null, connections are in clear text.
};

struct Ensemble {
  std::vector<std::string> servers;  // Each HOST:PORT.
  std::string chroot;                // Empty, or a path.
};

// Throws Error if `address` is malformed.
Ensemble ParseEnsemble(const std::string& address);

class Session final : public Client {
 public:
  // Connects in the background, and retries indefinitely. Destroy it before `loop`.
  Session(AsioLoop& loop, const SessionOptions& options);

  [[nodiscard]] bool connected() const override { return connected_; }
  [[nodiscard]] int64_t session_id() const override { return session_id_; }
  [[nodiscard]] Subscription Subscribe(std::function<void(Event)> listener) override;

  // The negotiated session timeout, once connected.
  [[nodiscard]] Duration timeout() const { return timeout_; }

  // When the current connection's handshake began.
  [[nodiscard]] Instant connect_time() const { return connection_->session().connect_time; }

  // Drops the connection but keeps the session, and prefers another server for the next one.
  void Reconnect() { connection_->CloseSocket(); }

  [[nodiscard]] const SessionOptions& options() const { return options_; }
  [[nodiscard]] const std::shared_ptr<ServerSelector>& selector() const { return selector_; }

  void Get(const std::string& path, Task watch, ReplyCallback done) override {
    SubmitRead(ReadKind::kData, path, std::move(watch), std::move(done));
  }
  void Exists(const std::string& path, Task watch, ReplyCallback done) override {
    SubmitRead(ReadKind::kExistence, path, std::move(watch), std::move(done));
  }
  void GetChildren(const std::string& path, Task watch, ReplyCallback done) override {
    SubmitRead(ReadKind::kChildren, path, std::move(watch), std::move(done));
  }
  void Commit(std::vector<Op> ops, ReplyCallback done) override;
  void CreatePath(const std::string& path, ReplyCallback done) override;
  void Sync(ReplyCallback done) override;

  void GetAcl(const std::string& path, ReplyCallback done) {
    SubmitRead(ReadKind::kAcl, path, nullptr, std::move(done));
  }
  void SetAcl(const std::string& path, Acl acl, ReplyCallback done);

 private:
  using WatchKey = std::pair<WatchKind, std::string>;

  void OpenConnection();
  void OnConnectionEvent(Event event);
  void ExpireSession();
  void NotifyListeners(Event event);
  void FireWatches(WatchKind kind, const std::string& path);
  void SubmitRead(ReadKind kind, const std::string& path, Task watch, ReplyCallback done);
  // If the request must not be sent, moves `done` into a failed request and returns true.
  bool FailIfUnsendable(bool has_valid_paths, size_t bytes, ReplyCallback& done);
  [[nodiscard]] std::string PrependChroot(const std::string& path) const;
  [[nodiscard]] Acl GetAclForNewZnode(const std::string& path) const;

  AsioLoop& loop_;
  const SessionOptions options_;
  const Ensemble ensemble_;
  const std::shared_ptr<ServerSelector> selector_;
  Duration timeout_;

  bool connected_ = false;
  int64_t session_id_ = 0;
  Subscription expiry_timer_;
  std::map<WatchKey, std::vector<Task>> watches_;
  size_t watch_bytes_ = 0;  // The size of the watch list that a reconnection sends.
  std::vector<std::weak_ptr<const std::function<void(Event)>>> listeners_;
  std::unique_ptr<Connection> connection_;
  Lifetime lifetime_;
};

}  // namespace lockstep::zk
