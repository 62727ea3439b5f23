// One connection to one Redis process, for one thread at a time. hiredis encodes and parses the
// protocol. I/O uses Socket, since hiredis's own has no deadlines and can raise SIGPIPE.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>

#include "sdk/cache/failure.h"
#include "sdk/cache/net/socket.h"
#include "sdk/cache/net/url.h"

struct redisReader;

namespace lockstep::cache::internal {

// Thrown when a cluster node did not run a command because another node has the key.
struct Redirect {
  Address target;
  bool is_ask = false;  // ASK: the slot is migrating, so redirect this request only.
};

// Thrown when the server did not run a command because it has become a replica.
struct ReadOnlyReplicaFailure : Failure {
  explicit ReadOnlyReplicaFailure(const std::string& message)
      : Failure(Fault::kUnavailable, message) {}
};

class RedisConnection {
 public:
  using Command = std::initializer_list<std::string_view>;

  struct Reply {
    std::optional<std::string> text;  // Set for a string or status reply.
    int64_t integer = 0;
  };

  // Authenticates and selects the database given in `url`. Throws an Error for a wrong password.
  RedisConnection(const Address& address, const Url& url, Instant deadline);

  // Both throw on an error reply.
  Reply RunCommand(Command command, Instant deadline);
  std::string RunTextCommand(Command command, Instant deadline);

  [[nodiscard]] const std::string& run_id() const { return run_id_; }
  [[nodiscard]] bool is_clustered() const { return is_clustered_; }
  [[nodiscard]] int fd() const { return socket_.fd(); }
  [[nodiscard]] bool reusable() const { return reusable_; }

  // The server's term (see redis.cc), as last read on this connection.
  std::string term;

 private:
  [[noreturn]] void ThrowErrorReply(std::string_view error, std::string_view command) const;

  const std::string host_;
  Socket socket_;
  std::unique_ptr<redisReader, void (*)(redisReader*)> reader_;
  bool reusable_ = true;
  std::string run_id_;
  bool is_clustered_ = false;
};

}  // namespace lockstep::cache::internal
