// A TCP connection with a deadline on every operation, for one thread at a time. Errors throw a
// Failure that names the peer, and never raise SIGPIPE.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "common/base/files.h"
#include "sdk/cache/net/address.h"
#include "sdk/cache/row.h"

namespace lockstep::cache::internal {

// Returns the poll() events that are ready, or 0 at the deadline.
int AwaitEvents(int fd, int events, Instant deadline);

class Socket {
 public:
  // Connects. Only host name resolution can exceed `deadline`.
  Socket(std::string_view server_type, const Address& address, Instant deadline);

  void Send(std::string_view bytes, Instant deadline);

  // Returns at least one byte, in `buffer`.
  std::string_view Receive(std::span<char> buffer, Instant deadline);

  // Throws a Failure of kind kUnavailable.
  [[noreturn]] void ThrowUnavailable(std::string_view cause) const;

  [[nodiscard]] int fd() const { return fd_.get(); }
  [[nodiscard]] const std::string& server_description() const { return server_description_; }

 private:
  std::string server_description_;  // As "Redis at host:port".
  Fd fd_;
  Duration receive_timeout_{0};
};

}  // namespace lockstep::cache::internal
