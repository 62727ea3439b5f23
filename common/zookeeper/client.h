// The asynchronous interface for all ZooKeeper access. Errors are reported in Reply::code.
//
// Call it only on its loop. Each reply callback runs on the loop exactly once, and never inside the
// call that made the request. Replies arrive in request order, and a watch fires before any reply
// that reflects its change.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/runtime/loop.h"

namespace lockstep::zk {

// The order matters: kTooLarge and later codes are errors that an immediate retry cannot resolve.
enum class Code {
  kOk,
  kNoNode,
  kNodeExists,
  kBadVersion,
  kNotEmpty,
  kDisconnected,  // A write may or may not have been applied: read before retrying.
  kTooLarge,      // Not sent, because the server would close the connection.
  kDenied,
  kRejected,
};

std::string_view DescribeCode(Code code);

inline constexpr int kAnyVersion = -1;

// The server rejects requests of 1 MiB or more by closing the connection.
inline constexpr size_t kMaxRequestBytes = 1'000'000;

// ZooKeeper's permission bits. Creating or deleting a znode requires the permission on its parent.
inline constexpr int kPermissionRead = 1;
inline constexpr int kPermissionWrite = 2;
inline constexpr int kPermissionCreate = 4;
inline constexpr int kPermissionDelete = 8;
inline constexpr int kPermissionAll = 31;  // Includes changing the ACL.

struct AclEntry {
  std::string scheme;
  std::string id;
  int permissions = 0;

  bool operator==(const AclEntry&) const = default;
};

using Acl = std::vector<AclEntry>;

inline Acl MakeOpenAcl() { return {{"world", "anyone", kPermissionAll}}; }

struct Znode {
  std::string data;
  int version = 0;
  int64_t create_zxid = 0;      // The transaction that created the znode.
  int64_t modify_zxid = 0;      // The transaction that last set its data.
  int64_t ephemeral_owner = 0;  // The owning session's id, if the znode is ephemeral.
  int64_t children_zxid = 0;    // The transaction that last added or removed a child.
};

struct Op {
  enum class Kind { kCreate, kSet, kDelete, kCheck };
  enum class Mode { kPersistent, kEphemeral, kEphemeralSequential };

  static Op Create(std::string path, std::string data = {}, Mode mode = Mode::kPersistent) {
    return {Kind::kCreate, std::move(path), std::move(data), kAnyVersion, mode};
  }
  static Op Set(std::string path, std::string data, int version = kAnyVersion) {
    return {Kind::kSet, std::move(path), std::move(data), version};
  }
  static Op Delete(std::string path, int version = kAnyVersion) {
    return {Kind::kDelete, std::move(path), {}, version};
  }
  static Op Check(std::string path, int version = kAnyVersion) {
    return {Kind::kCheck, std::move(path), {}, version};
  }

  // An upper bound on this operation's size in a request, excluding any chroot prefix.
  [[nodiscard]] size_t max_encoded_bytes() const { return path.size() + data.size() + 64; }

  Kind kind;
  std::string path;
  std::string data;
  int version;
  Mode mode = Mode::kPersistent;
};

struct Reply {
  Code code = Code::kOk;
  Znode znode;                        // From Get; without data from Exists and GetChildren.
  std::vector<std::string> children;  // From GetChildren, unordered.
  std::string path;  // From Commit: the last znode that it created, or the one that it failed on.
  Acl acl;           // From Session::GetAcl.

  [[nodiscard]] bool ok() const { return code == Code::kOk; }
};

using ReplyCallback = std::function<void(Reply)>;

// Get and Exists set a data watch, and GetChildren sets a children watch.
enum class WatchKind { kData, kChildren };

enum class Event {
  kConnected,
  kDisconnected,  // The session may survive, with its watches and ephemeral znodes.
  kExpired,       // Always follows kDisconnected. A new session is opened automatically.
};

class Client {
 public:
  virtual ~Client() = default;

  [[nodiscard]] virtual bool connected() const = 0;

  // Zero until the current session has connected.
  [[nodiscard]] virtual int64_t session_id() const = 0;

  [[nodiscard]] virtual Subscription Subscribe(std::function<void(Event)> listener) = 0;

  // A non-null `watch` fires at most once, on the next change. It is set only if the read succeeds
  // (or Exists returns kNoNode). It survives a disconnection, and is discarded on session expiry.
  virtual void Get(const std::string& path, Task watch, ReplyCallback done) = 0;
  virtual void Exists(const std::string& path, Task watch, ReplyCallback done) = 0;
  virtual void GetChildren(const std::string& path, Task watch, ReplyCallback done) = 0;

  // Applies all of the operations or none.
  virtual void Commit(std::vector<Op> ops, ReplyCallback done) = 0;

  // Creates `path` and any missing ancestors, including the chroot.
  virtual void CreatePath(const std::string& path, ReplyCallback done) = 0;

  // Replies once the connected server has caught up with the ensemble's leader.
  virtual void Sync(ReplyCallback done) = 0;
};

}  // namespace lockstep::zk
