// Chooses the ZooKeeper server for each connection attempt.
//
// The C client's own selection skips every second address, and waits two thirds of the session
// timeout for each unresponsive server. This class probes the servers concurrently with the `srvr`
// command, which needs no session, and returns the first that is serving.
//
// Thread-safe. A Session shares one instance among its successive handles.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/base/units.h"
#include "common/zookeeper/tls_connector.h"

namespace lockstep::zk {

struct Endpoint {
  std::string socket_address;  // A resolved IP address and port, as the bytes of a sockaddr.
  std::string tls_server;      // With TLS, the configured HOST:PORT. Otherwise empty.

  auto operator<=>(const Endpoint&) const = default;
};

// kClosedWithoutResponse: a server accepted the connection and closed it without a response.
enum class ProbeResult { kServing, kClosedWithoutResponse, kUnavailable };

// Sends `srvr` in clear text to each endpoint, and returns the first of the ProbeResult values that
// applies to any of them. Blocks for about 250 ms at most.
ProbeResult ProbeOnce(const std::vector<Endpoint>& endpoints);

inline constexpr const char* kConnectionLimitAdvice =
    "a server closes each connection at once, as ZooKeeper does past maxClientCnxns (60 from one "
    "address by default); raise that in zoo.cfg, or check any proxy in between";

struct SelectedServer {
  Endpoint endpoint;
  Duration handshake_timeout;  // Doubles each time that this endpoint exceeds it.
};

class ServerSelector {
 public:
  // Each of `servers` is HOST:PORT. Probes and connections use TLS unless `tls_context` is null.
  ServerSelector(const std::vector<std::string>& servers, Duration session_timeout,
                 std::shared_ptr<tls::ClientContext> tls_context);

  // Blocks for at most a third of the session timeout. Returns nothing if no server is serving by
  // then, or `stop` is requested. The attempt counts as failed until RecordConnection() is called.
  std::optional<SelectedServer> SelectServer(const std::stop_token& stop);

  // Starts a connection to a selected endpoint, without blocking. Destroy the result before this.
  [[nodiscard]] ServerSocket Connect(const Endpoint& endpoint);

  // The latest attempt has a session. If that connection ends, the other servers are preferred.
  void RecordConnection(Duration negotiated_timeout);

  // The latest attempt's handshake timed out. A refused connection does not count.
  void RecordHandshakeTimeout();

  // For error messages: whether a server accepts a connection and closes it without a response.
  // Blocks for about 250 ms at most. False with TLS, where ListTlsFailures() reports that.
  [[nodiscard]] bool IsAnyServerClosingConnections() const;

  // As TlsConnector::ListFailures. Empty without TLS.
  [[nodiscard]] std::vector<std::string> ListTlsFailures() const;

 private:
  struct Host;

  [[nodiscard]] std::optional<Endpoint> ProbeServers(const std::stop_token& stop);

  const std::unique_ptr<TlsConnector> tls_connector_;  // Null without TLS.
  std::vector<std::shared_ptr<Host>> hosts_;  // Shuffled, to spread clients over the servers.
  std::mutex mutex_;                          // Guards the members below.
  Duration session_timeout_;
  std::map<Endpoint, int> failure_counts_;
  std::map<Endpoint, Duration> handshake_timeouts_;
  Endpoint last_selected_;
};

}  // namespace lockstep::zk
