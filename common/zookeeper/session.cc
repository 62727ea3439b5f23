#include "common/zookeeper/session.h"

#include <algorithm>
#include <array>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/routing/names.h"
#include "common/zookeeper/server_selector.h"

namespace lockstep::zk {
namespace {

size_t GetWatchBytes(const std::string& path) { return path.size() + 4; }

size_t GetAclBytes(const Acl& acl) {
  size_t bytes = 0;
  for (const AclEntry& entry : acl) bytes += entry.scheme.size() + entry.id.size() + 12;
  return bytes;
}

// The C client's validation is insufficient: after a chroot prefix, "" and "a" name other znodes, a
// NUL truncates a path, and a transaction that it rejects leaks memory.
bool IsValidPath(const std::string& path) {
  if (path == "/") return true;
  const auto is_control = [](unsigned char c) { return c < ' '; };
  if (!path.starts_with('/') || std::ranges::any_of(path, is_control)) return false;
  const std::string terminated = path + '/';
  return std::ranges::none_of(std::array{"//", "/./", "/../"}, [&](const char* invalid_component) {
    return terminated.contains(invalid_component);
  });
}

// The chroot and its ancestors become "/".
std::string StripChroot(const std::string& full_path, size_t chroot_length) {
  return full_path.size() > chroot_length ? full_path.substr(chroot_length) : "/";
}

}  // namespace

std::string_view DescribeCode(Code code) {
  return std::array{"done",
                    "no such znode",
                    "the znode exists",
                    "the znode has changed",
                    "the znode has children",
                    "the connection was lost",
                    "the request is above ZooKeeper's limit of 1 MB",
                    "ZooKeeper denied access",
                    "ZooKeeper rejected the request"}
      .at(static_cast<size_t>(code));
}

Ensemble ParseEnsemble(const std::string& address) {
  Ensemble ensemble;
  const std::vector<std::string> parts = Split(address, '/');
  for (std::string server : Split(parts.front(), ',')) {
    std::erase(server, ' ');
    if (server.ends_with(']') || !server.contains(':')) server += ":2181";
    ParseAddress(server);
    ensemble.servers.push_back(std::move(server));
  }
  for (size_t i = 1; i < parts.size(); ++i) {
    if (parts[i].empty() && i + 1 == parts.size()) break;
    ensemble.chroot += "/" + CheckName("chroot", parts[i]);
  }
  return ensemble;
}

Session::Session(AsioLoop& loop, const SessionOptions& options)
    : loop_(loop),
      options_(options),
      ensemble_(WithErrorContext("the ZooKeeper address",
                                 [&] { return ParseEnsemble(options.address); })),
      selector_(std::make_shared<ServerSelector>(ensemble_.servers, options.timeout,
                                                 options.tls_context)),
      timeout_(options.timeout) {
  OpenConnection();
}

Subscription Session::Subscribe(std::function<void(Event)> listener) {
  std::erase_if(listeners_, [](const auto& subscriber) { return subscriber.expired(); });
  auto shared_listener = std::make_shared<const std::function<void(Event)>>(std::move(listener));
  listeners_.push_back(shared_listener);
  return shared_listener;
}

void Session::OpenConnection() {
  connection_ = std::make_unique<Connection>(
      loop_, selector_, options_.timeout,
      options_.login ? options_.login->credentials : std::vector<std::string>(),
      Connection::Listener{std::bind_front(&Session::OnConnectionEvent, this),
                           std::bind_front(&Session::FireWatches, this)});
  expiry_timer_ = nullptr;
}

void Session::OnConnectionEvent(Event event) {
  if (event == Event::kExpired) return ExpireSession();
  if (event == Event::kConnected) {
    expiry_timer_ = nullptr;
    session_id_ = connection_->session().id;
    timeout_ = connection_->session().timeout;
    if (!std::exchange(connected_, true)) NotifyListeners(Event::kConnected);
    return;
  }
  // A reconnection sends all watched paths in one request, and never succeeds if that is too large.
  if (watch_bytes_ > kMaxRequestBytes) return ExpireSession();
  // The C client never reports expiry by itself, and neither does a server that lost its data.
  if (!expiry_timer_) expiry_timer_ = loop_.RunAfter(timeout_, [this] { ExpireSession(); });
  if (std::exchange(connected_, false)) NotifyListeners(Event::kDisconnected);
}

void Session::ExpireSession() {
  const bool was_connected = std::exchange(connected_, false);
  const bool had_session = std::exchange(session_id_, 0) != 0;
  watches_.clear();
  watch_bytes_ = 0;
  OpenConnection();
  const auto notify = lifetime_.Guard([this](Event event) { NotifyListeners(event); });
  if (was_connected) notify(Event::kDisconnected);
  if (had_session) notify(Event::kExpired);
}

void Session::NotifyListeners(Event event) {
  for (const auto& subscriber : std::vector(listeners_)) {
    if (const auto listener = subscriber.lock()) (*listener)(event);
  }
}

void Session::FireWatches(WatchKind kind, const std::string& path) {
  const auto fired = watches_.extract({kind, path});
  if (!fired) return;
  watch_bytes_ -= GetWatchBytes(path);
  for (const Task& watch : fired.mapped()) watch();
}

void Session::SubmitRead(ReadKind kind, const std::string& path, Task watch, ReplyCallback done) {
  const std::string full_path = PrependChroot(path);
  if (FailIfUnsendable(IsValidPath(path), full_path.size(), done)) return;
  if (!watch) return connection_->Read(kind, full_path, false, std::move(done));

  const WatchKind watch_kind =
      kind == ReadKind::kChildren ? WatchKind::kChildren : WatchKind::kData;
  auto register_watch =
      lifetime_.Guard([this, key = WatchKey(watch_kind, full_path), task = std::move(watch)] {
        std::vector<Task>& tasks = watches_[key];
        if (tasks.empty()) watch_bytes_ += GetWatchBytes(key.second);
        tasks.push_back(task);
      });
  auto on_reply = [kind, on_watch_set = std::move(register_watch),
                   callback = std::move(done)](Reply reply) {
    if (reply.ok() || (reply.code == Code::kNoNode && kind == ReadKind::kExistence)) on_watch_set();
    callback(std::move(reply));
  };
  connection_->Read(kind, full_path, true, std::move(on_reply));
}

void Session::Commit(std::vector<Op> ops, ReplyCallback done) {
  size_t bytes = 0;
  bool has_valid_paths = true;
  std::vector<Acl> acls;
  for (Op& op : ops) {
    has_valid_paths &= IsValidPath(op.path);
    if (op.kind == Op::Kind::kCreate) {
      acls.push_back(GetAclForNewZnode(op.path));
      // Op::max_encoded_bytes already includes the open ACL.
      if (options_.get_acl) bytes += GetAclBytes(acls.back());
    }
    op.path = PrependChroot(op.path);
    bytes += op.max_encoded_bytes();
  }
  if (FailIfUnsendable(has_valid_paths, bytes, done)) return;
  connection_->Commit(
      std::move(ops), std::move(acls),
      [chroot_length = ensemble_.chroot.size(), callback = std::move(done)](Reply reply) {
        if (!reply.path.empty()) reply.path = StripChroot(reply.path, chroot_length);
        callback(std::move(reply));
      });
}

void Session::CreatePath(const std::string& path, ReplyCallback done) {
  const std::string full_path = PrependChroot(path);
  if (FailIfUnsendable(IsValidPath(path), full_path.size(), done)) return;

  // Report why an ancestor could not be created, rather than the resulting kNoNode.
  const auto parent_error = std::make_shared<Code>(Code::kNoNode);
  const auto create = [&](size_t length, ReplyCallback callback) {
    const std::string prefix = full_path.substr(0, length);
    connection_->Commit({Op::Create(prefix)},
                        {GetAclForNewZnode(StripChroot(prefix, ensemble_.chroot.size()))},
                        std::move(callback));
  };
  for (size_t slash = 0; (slash = full_path.find('/', slash + 1)) != std::string::npos;) {
    create(slash, [parent_error](const Reply& reply) {
      if (reply.code == Code::kNoNode) return;
      *parent_error = reply.ok() || reply.code == Code::kNodeExists ? Code::kNoNode : reply.code;
    });
  }
  create(full_path.size(), [parent_error, callback = std::move(done)](const Reply& reply) {
    const Code code = reply.code == Code::kNoNode ? *parent_error : reply.code;
    callback({.code = code == Code::kNodeExists ? Code::kOk : code});
  });
}

void Session::Sync(ReplyCallback done) {
  if (!connected_) return connection_->FailRequest(Code::kDisconnected, std::move(done));
  connection_->Sync(std::move(done));
}

void Session::SetAcl(const std::string& path, Acl acl, ReplyCallback done) {
  if (FailIfUnsendable(IsValidPath(path), PrependChroot(path).size(), done)) return;
  connection_->SetAcl(PrependChroot(path), std::move(acl), std::move(done));
}

Acl Session::GetAclForNewZnode(const std::string& path) const {
  return options_.get_acl ? options_.get_acl(path) : MakeOpenAcl();
}

bool Session::FailIfUnsendable(bool has_valid_paths, size_t bytes, ReplyCallback& done) {
  Code code = connected_ ? Code::kOk : Code::kDisconnected;
  if (bytes > kMaxRequestBytes) code = Code::kTooLarge;
  if (!has_valid_paths) code = Code::kRejected;
  if (code != Code::kOk) connection_->FailRequest(code, std::move(done));
  return code != Code::kOk;
}

std::string Session::PrependChroot(const std::string& path) const {
  return path == "/" && !ensemble_.chroot.empty() ? ensemble_.chroot : ensemble_.chroot + path;
}

}  // namespace lockstep::zk
