#include "common/zookeeper/connection.h"

#include <sys/socket.h>
#include <zookeeper/zookeeper.h>

#include <algorithm>
#include <array>
#include <deque>
#include <list>
#include <mutex>
#include <optional>
#include <stop_token>

#include "common/zookeeper/connect_hook.h"
#include "common/zookeeper/server_selector.h"

namespace lockstep::zk {
namespace {

constexpr size_t kSequenceSuffixBytes = 16;

Code ToCode(int code) {
  if (code == ZOK) return Code::kOk;
  if (code == ZNONODE) return Code::kNoNode;
  if (code == ZNODEEXISTS) return Code::kNodeExists;
  if (code == ZBADVERSION) return Code::kBadVersion;
  if (code == ZNOTEMPTY) return Code::kNotEmpty;
  if (code == ZNOAUTH || code == ZAUTHFAILED) return Code::kDenied;
  constexpr std::array kConnectionErrors{ZCONNECTIONLOSS, ZOPERATIONTIMEOUT, ZSESSIONEXPIRED,
                                         ZSESSIONMOVED,   ZINVALIDSTATE,     ZCLOSING};
  return std::ranges::contains(kConnectionErrors, code) ? Code::kDisconnected : Code::kRejected;
}

int ToFlags(Op::Mode mode) {
  if (mode == Op::Mode::kPersistent) return 0;
  return mode == Op::Mode::kEphemeral ? ZOO_EPHEMERAL : ZOO_EPHEMERAL | ZOO_SEQUENCE;
}

Reply ToReply(int code, const Stat* stat = nullptr) {
  Reply reply{.code = ToCode(code)};
  if (reply.ok() && stat != nullptr) {
    reply.znode = {{}, stat->version, stat->czxid, stat->mzxid, stat->ephemeralOwner, stat->pzxid};
  }
  return reply;
}

// An Acl in the C client's representation. It points into the original Acl.
struct EncodedAcl {
  explicit EncodedAcl(Acl& acl) {
    for (AclEntry& entry : acl)
      entries.push_back({entry.permissions, {entry.scheme.data(), entry.id.data()}});
    list = {static_cast<int32_t>(entries.size()), entries.data()};
  }

  std::vector<ACL> entries;
  ACL_vector list{};
};

}  // namespace

// State shared with the C client's threads. It lives until zookeeper_close has returned.
struct Connection::State {
  // On the I/O thread.
  int OpenSocket() {
    std::unique_lock lock(mutex);
    ServerSocket previous_socket = std::exchange(socket, {});
    lock.unlock();
    previous_socket = {};  // May join a thread, so `mutex` is not held.
    const std::optional<SelectedServer> server = selector->SelectServer(closing.get_token());
    if (!server) return -1;
    lock.lock();
    connect_time = std::chrono::steady_clock::now();
    socket = selector->Connect(server->endpoint);
    loop.Post(std::bind_front(on_attempt, ++attempt, server->handshake_timeout));
    return socket.fd.get();
  }

  // On the completion thread.
  static void OnEvent(zhandle_t* handle, int type, int state, const char* path, void* context) {
    State& self = *static_cast<State*>(context);
    SessionInfo session;
    if (type == ZOO_SESSION_EVENT && state == ZOO_CONNECTED_STATE) {
      const std::scoped_lock lock(self.mutex);
      session = {zoo_client_id(handle)->client_id, Duration(zoo_recv_timeout(handle)),
                 self.connect_time};
      self.selector->RecordConnection(session.timeout);
      ++self.attempt;  // Disarms the handshake timer.
    }
    self.loop.Post(
        std::bind_front(self.on_event, type, state, std::string(path ? path : ""), session));
  }

  Loop& loop;
  const std::shared_ptr<ServerSelector> selector;
  // These three are posted to the loop, and do nothing once the Connection has been destroyed.
  const std::function<void(int type, int state, const std::string& path, SessionInfo)> on_event;
  const std::function<void(uint64_t attempt, Duration timeout)> on_attempt;
  const std::function<void(Request&, Reply)> on_reply;
  std::deque<std::unique_ptr<Request>> pending{};  // Oldest first. Modified only on the loop.
  const ConnectHook hook{[this] { return OpenSocket(); }};
  std::stop_source closing = std::stop_source();
  zhandle_t* handle = nullptr;

  std::mutex mutex;     // Guards the members below.
  ServerSocket socket;  // The client has a duplicate of its descriptor.
  uint64_t attempt = 0;
  Instant connect_time;
};

struct Connection::Request {
  static Request& FromContext(const void* context) {
    return *static_cast<Request*>(const_cast<void*>(context));
  }

  // The loop may free the request as soon as this has posted.
  void Finish(Reply reply) {
    state.loop.Post([on_reply = state.on_reply, this, result = std::move(reply)]() mutable {
      on_reply(*this, std::move(result));
    });
  }

  // The C client makes no callback for a request that it rejects synchronously with `code`.
  void FinishIfRejected(int code) {
    // A transaction on an expired handle is reported as a marshalling error.
    if (code != ZOK) Finish(ToReply(is_unrecoverable(state.handle) == ZOK ? code : ZINVALIDSTATE));
  }

  static void OnData(int code, const char* data, int size, const Stat* stat, const void* context) {
    Reply reply = ToReply(code, stat);
    if (reply.ok() && size > 0) reply.znode.data.assign(data, size);
    FromContext(context).Finish(std::move(reply));
  }

  static void OnStat(int code, const Stat* stat, const void* context) {
    FromContext(context).Finish(ToReply(code, stat));
  }

  static void OnChildren(int code, const String_vector* names, const Stat* stat,
                         const void* context) {
    Reply reply = ToReply(code, stat);
    if (reply.ok() && names) reply.children.assign(names->data, names->data + names->count);
    FromContext(context).Finish(std::move(reply));
  }

  static void OnSync(int code, const char* /*path*/, const void* context) { OnDone(code, context); }

  static void OnAclRead(int code, ACL_vector* list, Stat* /*stat*/, const void* context) {
    Reply reply = ToReply(code);
    for (int i = 0; reply.ok() && i < list->count; ++i) {
      const ACL& entry = list->data[i];
      reply.acl.push_back({entry.id.scheme, entry.id.id ? entry.id.id : "", entry.perms});
    }
    FromContext(context).Finish(std::move(reply));
  }

  static void OnDone(int code, const void* context) { FromContext(context).Finish(ToReply(code)); }

  static void OnCommit(int code, const void* context) {
    Request& request = FromContext(context);
    Reply reply = ToReply(code);
    for (size_t i = 0; i < request.ops.size() && reply.code != Code::kDisconnected; ++i) {
      if (reply.ok() && request.ops[i].kind == Op::Kind::kCreate) {
        reply.path = request.created_paths[i].data();
      } else if (!reply.ok() && request.results[i].err == code) {
        reply.path = request.ops[i].path;
        break;
      }
    }
    request.Finish(std::move(reply));
  }

  const State& state;
  // These two are accessed only on the loop.
  ReplyCallback done;
  std::optional<Reply> ready_reply;

  // Buffers of a transaction. The C client writes the results when the reply arrives.
  std::vector<Op> ops;
  std::vector<zoo_op_result_t> results;
  std::vector<std::vector<char>> created_paths;
};

Connection::Connection(Loop& loop, std::shared_ptr<ServerSelector> selector, Duration timeout,
                       const std::vector<std::string>& credentials, Listener listener)
    : loop_(loop), listener_(std::move(listener)) {
  static std::once_flag log_disabled;
  // The client's log repeats what we report, and its debug level has a use-after-free.
  std::call_once(log_disabled, [] { zoo_set_debug_level(static_cast<ZooLogLevel>(0)); });
  // NOLINTNEXTLINE(modernize-make-shared): State is an immovable aggregate.
  state_.reset(new State{loop, std::move(selector),
                         lifetime_.Guard(std::bind_front(&Connection::OnWatcherEvent, this)),
                         lifetime_.Guard(std::bind_front(&Connection::StartHandshakeTimer, this)),
                         lifetime_.Guard(std::bind_front(&Connection::CompleteRequest, this))});

  // Delays the first attempt, because zoo_add_auth fails between attempts.
  const std::scoped_lock lock(state_->mutex);
  for (const std::string& address : state_->hook.GetAddresses()) {
    state_->handle =
        zookeeper_init2(address.c_str(), &State::OnEvent, static_cast<int>(timeout.count()),
                        nullptr, state_.get(), 0, [](const char* /*message*/) {});
    if (state_->handle != nullptr) break;
  }
  if (state_->handle == nullptr) {
    timer_ = loop_.RunAfter(std::chrono::seconds(1),
                            std::bind_front(state_->on_event, ZOO_SESSION_EVENT,
                                            ZOO_EXPIRED_SESSION_STATE, "", SessionInfo()));
    return;
  }
  // Otherwise the client calls getaddrinfo on every pass of its I/O loop.
  zoo_set_servers_resolution_delay(state_->handle, -1);
  for (const std::string& credential : credentials) {
    zoo_add_auth(state_->handle, "digest", credential.data(), static_cast<int>(credential.size()),
                 nullptr, nullptr);
  }
}

Connection::~Connection() {
  // The C client may skip callbacks when it closes, so fail the pending requests here.
  for (const auto& request : state_->pending) {
    loop_.Post([done = std::move(request->done)] { done({.code = Code::kDisconnected}); });
  }
  if (state_->handle == nullptr) return;
  state_->closing.request_stop();
  loop_.Offload([state = std::move(state_)] { zookeeper_close(state->handle); }, [] {});
}

void Connection::CloseSocket() {
  const std::scoped_lock lock(state_->mutex);
  ::shutdown(state_->socket.fd.get(), SHUT_RDWR);
}

void Connection::StartHandshakeTimer(uint64_t attempt, Duration timeout) {
  timer_ = loop_.RunAfter(timeout, [this, attempt] {
    const std::scoped_lock lock(state_->mutex);
    if (state_->attempt != attempt || !state_->socket.fd ||
        zoo_state(state_->handle) == ZOO_CONNECTED_STATE)
      return;
    state_->selector->RecordHandshakeTimeout();
    ::shutdown(state_->socket.fd.get(), SHUT_RDWR);
  });
}

void Connection::Read(ReadKind kind, const std::string& path, bool watch, ReplyCallback done) {
  Request& request = AddRequest(std::move(done));
  zhandle_t* const handle = state_->handle;
  request.FinishIfRejected([&] {
    if (kind == ReadKind::kData)
      return zoo_aget(handle, path.c_str(), watch, &Request::OnData, &request);
    if (kind == ReadKind::kExistence)
      return zoo_aexists(handle, path.c_str(), watch, &Request::OnStat, &request);
    if (kind == ReadKind::kChildren)
      return zoo_aget_children2(handle, path.c_str(), watch, &Request::OnChildren, &request);
    return zoo_aget_acl(handle, path.c_str(), &Request::OnAclRead, &request);
  }());
}

void Connection::Sync(ReplyCallback done) {
  Request& request = AddRequest(std::move(done));
  request.FinishIfRejected(zoo_async(state_->handle, "/", &Request::OnSync, &request));
}

void Connection::SetAcl(const std::string& path, Acl acl, ReplyCallback done) {
  Request& request = AddRequest(std::move(done));
  EncodedAcl encoded(acl);
  request.FinishIfRejected(zoo_aset_acl(state_->handle, path.c_str(), kAnyVersion, &encoded.list,
                                        &Request::OnDone, &request));
}

void Connection::Commit(std::vector<Op> ops, std::vector<Acl> acls, ReplyCallback done) {
  Request& request = AddRequest(std::move(done));
  const size_t count = ops.size();
  request.ops = std::move(ops);
  request.results.resize(count);
  request.created_paths.resize(count);
  std::vector<zoo_op_t> encoded(count);
  std::list<EncodedAcl> encoded_acls;
  for (size_t i = 0; i < count; ++i) {
    const Op& op = request.ops[i];
    const int size = static_cast<int>(op.data.size());
    std::vector<char>& path_buffer = request.created_paths[i];
    switch (op.kind) {
      case Op::Kind::kCreate:
        path_buffer.resize(op.path.size() + kSequenceSuffixBytes);
        encoded_acls.emplace_back(acls.at(encoded_acls.size()));
        zoo_create_op_init(&encoded[i], op.path.c_str(), op.data.data(), size,
                           &encoded_acls.back().list, ToFlags(op.mode), path_buffer.data(),
                           static_cast<int>(path_buffer.size()));
        break;
      case Op::Kind::kSet:
        zoo_set_op_init(&encoded[i], op.path.c_str(), op.data.data(), size, op.version, nullptr);
        break;
      case Op::Kind::kDelete:
        zoo_delete_op_init(&encoded[i], op.path.c_str(), op.version);
        break;
      case Op::Kind::kCheck:
        zoo_check_op_init(&encoded[i], op.path.c_str(), op.version);
        break;
    }
  }
  request.FinishIfRejected(zoo_amulti(state_->handle, static_cast<int>(count), encoded.data(),
                                      request.results.data(), &Request::OnCommit, &request));
}

void Connection::FailRequest(Code code, ReplyCallback done) {
  AddRequest(std::move(done)).Finish({.code = code});
}

Connection::Request& Connection::AddRequest(ReplyCallback done) {
  return *state_->pending.emplace_back(std::make_unique<Request>(*state_, std::move(done)));
}

void Connection::CompleteRequest(Request& request, Reply reply) {
  request.ready_reply = std::move(reply);
  // Deliver in request order: a locally failed request completes early and waits for earlier ones.
  // Any callback may destroy this object.
  bool delivered = false;
  const auto deliver_oldest = lifetime_.Guard([&] {
    auto& pending = state_->pending;
    if (pending.empty() || !pending.front()->ready_reply) return;
    const std::unique_ptr<Request> oldest = std::move(pending.front());
    pending.pop_front();
    delivered = true;
    oldest->done(std::move(*oldest->ready_reply));
  });
  do {
    deliver_oldest();
  } while (std::exchange(delivered, false));
}

void Connection::OnWatcherEvent(int type, int state, const std::string& path,
                                const SessionInfo& session) {
  if (type == ZOO_SESSION_EVENT) {
    Event event = Event::kDisconnected;
    if (state == ZOO_EXPIRED_SESSION_STATE || state == ZOO_AUTH_FAILED_STATE)
      event = Event::kExpired;
    if (state == ZOO_CONNECTED_STATE) {
      event = Event::kConnected;
      session_ = session;
    }
    // Called through a copy, because the listener may destroy this object.
    return lifetime_.Guard(listener_.on_state)(event);
  }
  const auto notify_watch = lifetime_.Guard(listener_.on_watch);
  if (type != ZOO_CHILD_EVENT) notify_watch(WatchKind::kData, path);
  if (type == ZOO_CHILD_EVENT || type == ZOO_DELETED_EVENT)
    notify_watch(WatchKind::kChildren, path);
}

}  // namespace lockstep::zk
