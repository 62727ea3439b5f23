// Terminates TLS for the ZooKeeper C client, which supports only clear text.
//
// Each connection has a socket pair and a relay thread. The caller uses one end of the pair in
// place of the TCP socket, and the thread copies between the other end and the server, through one
// fixed-size buffer in each direction. The pair has no address, so no other process can connect to
// it. Nothing is sent to a server before its certificate has been verified.
//
// Thread-safe. Any failure ends the caller's stream, and ListFailures() has the cause.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "common/base/files.h"

namespace lockstep::tls {
class ClientContext;
}  // namespace lockstep::tls

namespace lockstep::zk {

// A non-blocking clear-text stream to one server.
struct ServerSocket {
  Fd fd{-1};  // Invalid if the connection could not be started.
  // Null without TLS. Its destructor sends what was written to `fd`, as far as that is possible
  // without waiting for the server, and joins the relay thread.
  std::shared_ptr<void> relay;
};

class TlsConnector {
 public:
  explicit TlsConnector(std::shared_ptr<tls::ClientContext> context)
      : context_(std::move(context)) {}

  // Starts TLS on `tcp_socket`, which may still be connecting. The certificate must name the host
  // of `server`, which is HOST:PORT. Does not block. Destroy the result before this object.
  [[nodiscard]] ServerSocket StartRelay(Fd tcp_socket, const std::string& server);

  // Returns a message with the server and the cause, for each server whose last handshake failed.
  [[nodiscard]] std::vector<std::string> ListFailures() const;

 private:
  class Relay;

  // An empty `cause` clears the failure of `server`.
  void SetFailure(const std::string& server, const std::string& cause);

  const std::shared_ptr<tls::ClientContext> context_;
  mutable std::mutex mutex_;  // Guards `failure_causes_`.
  std::map<std::string, std::string> failure_causes_;
};

}  // namespace lockstep::zk
