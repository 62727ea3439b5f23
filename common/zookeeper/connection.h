// Owns one handle of libzookeeper_mt, and so at most one session. Connects it to the servers that a
// ServerSelector chooses, translates requests into C API calls, and posts the results to the loop.
//
// Call it only on its loop. The library's own two threads send, receive and ping, so a busy loop
// does not cause session expiry.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "common/zookeeper/client.h"

namespace lockstep::zk {

class ServerSelector;

enum class ReadKind { kData, kExistence, kChildren, kAcl };

// The session parameters negotiated when the handle connected.
struct SessionInfo {
  int64_t id = 0;
  Duration timeout{};
  Instant connect_time;  // Taken before the handshake, which involves the ensemble's leader.
};

class Connection {
 public:
  struct Listener {
    std::function<void(Event)> on_state;
    std::function<void(WatchKind, const std::string& path)> on_watch;
  };

  // Connects in the background. `credentials` are sent before any request. If no handle can be
  // created, `listener` gets kExpired after 1 second.
  Connection(Loop& loop, std::shared_ptr<ServerSelector> selector, Duration timeout,
             const std::vector<std::string>& credentials, Listener listener);

  // Closes in the background, which may take seconds in a partition. Pending requests get
  // kDisconnected. The listener is not called.
  ~Connection();

  // Valid once kConnected has been reported.
  [[nodiscard]] const SessionInfo& session() const { return session_; }

  // Closes the socket. The client reconnects with the same session, to another server if it can.
  void CloseSocket();

  // As in Client, but require a previous kConnected event, and paths that include any chroot.
  void Read(ReadKind kind, const std::string& path, bool watch, ReplyCallback done);
  void Sync(ReplyCallback done);
  void SetAcl(const std::string& path, Acl acl, ReplyCallback done);

  // `acls` has one element for each create operation in `ops`, in order.
  void Commit(std::vector<Op> ops, std::vector<Acl> acls, ReplyCallback done);

  // Sends nothing, and calls `done` with `code` after all earlier replies. Valid in any state.
  void FailRequest(Code code, ReplyCallback done);

 private:
  struct Request;
  struct State;

  Request& AddRequest(ReplyCallback done);
  void StartHandshakeTimer(uint64_t attempt, Duration timeout);
  void CompleteRequest(Request& request, Reply reply);
  void OnWatcherEvent(int type, int state, const std::string& path, const SessionInfo& session);

  Loop& loop_;
  Listener listener_;
  SessionInfo session_;
  Lifetime lifetime_;
  std::shared_ptr<State> state_;
  Subscription timer_;
};

}  // namespace lockstep::zk
