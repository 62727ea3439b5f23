#include "common/zookeeper/server_selector.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <random>
#include <system_error>
#include <thread>

#include "common/routing/names.h"
#include "common/runtime/resolve.h"

namespace lockstep::zk {
namespace {

using Clock = std::chrono::steady_clock;

// Between the starts of two probes, so that a healthy ensemble usually gets only one.
constexpr Duration kProbeStagger{20};
constexpr Duration kProbeRetryInterval{250};
constexpr Duration kLookupPollInterval{2};
constexpr Duration kMinHandshakeTimeout{250};
constexpr Duration kMaxFirstHandshakeTimeout{1000};
constexpr int kMaxFailureCount = 8;

std::vector<Endpoint> ResolveEndpoints(const Address& address, const std::string& tls_server,
                                       int flags) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* results = nullptr;
  std::vector<Endpoint> endpoints;
  if (::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &results))
    return endpoints;
  for (const addrinfo* result = results; result != nullptr; result = result->ai_next) {
    endpoints.emplace_back(
        std::string(reinterpret_cast<const char*>(result->ai_addr), result->ai_addrlen),
        tls_server);
  }
  ::freeaddrinfo(results);
  return endpoints;
}

// Uses TLS unless `tls_connector` is null. The socket is invalid if the connection fails at once.
ServerSocket StartConnection(const Endpoint& endpoint, TlsConnector* tls_connector) {
  sockaddr_storage address{};
  endpoint.socket_address.copy(reinterpret_cast<char*>(&address), sizeof address);
  Fd socket(::socket(address.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket) return {};
  const int enabled = 1;
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &enabled, sizeof enabled);
  const int result = ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address),
                               static_cast<socklen_t>(endpoint.socket_address.size()));
  if (result != 0 && errno != EINPROGRESS) return {};
  if (tls_connector == nullptr) return {.fd = std::move(socket)};
  return tls_connector->StartRelay(std::move(socket), endpoint.tls_server);
}

// Sends `srvr` to one endpoint, again after each failure, until the server reports that it serves.
struct Probe {
  void Start() {
    started = true;
    socket = StartConnection(endpoint, tls_connector);
    if (!socket.fd) ScheduleRetry();
  }

  // Call when `socket` is ready. Returns true if the server is serving.
  bool HandleReadySocket() {
    if (!sent) {
      sent = ::send(socket.fd.get(), "srvr", 4, MSG_NOSIGNAL) == 4;
      if (!sent) {
        was_closed = errno == ECONNRESET || errno == EPIPE;
        ScheduleRetry();
      }
      return false;
    }
    std::array<char, 1024> response{};
    const ssize_t size = ::recv(socket.fd.get(), response.data(), response.size(), 0);
    // A server whose whitelist lacks `srvr` returns an error message, which shows it is reachable.
    if (size > 0 && !std::string_view(response.data(), size).contains("not currently serving"))
      return true;
    was_closed = size <= 0;
    ScheduleRetry();
    return false;
  }

  void ScheduleRetry() {
    socket = {};
    sent = false;
    failed = true;
    start_time = Clock::now() + kProbeRetryInterval;
  }

  Endpoint endpoint;
  Instant start_time;
  TlsConnector* tls_connector = nullptr;
  ServerSocket socket;
  bool started = false;
  bool sent = false;
  bool failed = false;      // At least once.
  bool was_closed = false;  // The server accepted the last connection, and sent nothing.
};

// If every probe so far has failed, the next one does not wait for its `start_time`.
void StartDueProbes(std::vector<Probe>& probes) {
  bool all_failed = true;
  for (Probe& probe : probes) {
    const bool due = Clock::now() >= probe.start_time || (all_failed && !probe.started);
    if (!probe.socket.fd && due) probe.Start();
    all_failed = all_failed && probe.failed;
  }
}

// Waits up to `timeout`, and returns the first probe that has found its server serving, or null.
const Probe* PollProbes(std::vector<Probe>& probes, Duration timeout) {
  std::vector<pollfd> requests;
  requests.reserve(probes.size());
  for (const Probe& probe : probes)
    requests.push_back(
        {probe.socket.fd.get(), static_cast<int16_t>(probe.sent ? POLLIN : POLLOUT)});
  ::poll(requests.data(), requests.size(), static_cast<int>(timeout.count()));
  for (size_t index = 0; index < probes.size(); ++index) {
    if (requests[index].revents != 0 && probes[index].HandleReadySocket()) return &probes[index];
  }
  return nullptr;
}

}  // namespace

// One configured server. Its last known endpoints stay in use while a lookup hangs or fails.
struct ServerSelector::Host : std::enable_shared_from_this<Host> {
  Host(const std::string& server, bool uses_tls)
      : address(ParseAddress(server)), tls_server(uses_tls ? server : "") {
    if (IsIpAddress(address.host))
      endpoints = ResolveEndpoints(address, tls_server, AI_NUMERICHOST);
    is_numeric = !endpoints.empty();
  }

  // getaddrinfo cannot be cancelled, so it runs on a detached thread, one at a time.
  void StartLookup() try {
    if (is_numeric || is_resolving.exchange(true)) return;
    std::thread([this, self = shared_from_this()] {
      if (std::vector<Endpoint> resolved = ResolveEndpoints(address, tls_server, 0);
          !resolved.empty()) {
        const std::scoped_lock lock(mutex);
        endpoints = std::move(resolved);
      }
      is_resolving = false;
    }).detach();
  } catch (const std::system_error&) {
    is_resolving = false;
  }

  [[nodiscard]] std::vector<Endpoint> GetEndpoints() {
    const std::scoped_lock lock(mutex);
    return endpoints;
  }

  const Address address;
  const std::string tls_server;
  bool is_numeric = false;
  std::atomic<bool> is_resolving = false;
  std::mutex mutex;  // Guards `endpoints`.
  std::vector<Endpoint> endpoints;
};

ProbeResult ProbeOnce(const std::vector<Endpoint>& endpoints) {
  std::vector<Probe> probes;
  for (const Endpoint& endpoint : endpoints) probes.emplace_back(endpoint).Start();
  const Instant deadline = Clock::now() + kProbeRetryInterval;
  while (Clock::now() < deadline && !std::ranges::all_of(probes, &Probe::failed)) {
    if (PollProbes(probes, kProbeStagger)) return ProbeResult::kServing;
  }
  const bool was_closed = std::ranges::any_of(probes, &Probe::was_closed);
  return was_closed ? ProbeResult::kClosedWithoutResponse : ProbeResult::kUnavailable;
}

ServerSelector::ServerSelector(const std::vector<std::string>& servers, Duration session_timeout,
                               std::shared_ptr<tls::ClientContext> tls_context)
    : tls_connector_(tls_context ? std::make_unique<TlsConnector>(std::move(tls_context))
                                 : nullptr),
      session_timeout_(session_timeout) {
  for (const std::string& server : servers)
    hosts_.push_back(std::make_shared<Host>(server, tls_connector_ != nullptr));
  std::ranges::shuffle(hosts_, std::random_device());
}

std::optional<SelectedServer> ServerSelector::SelectServer(const std::stop_token& stop) {
  const bool is_only_endpoint = hosts_.size() == 1 && hosts_.front()->is_numeric;
  const std::optional<Endpoint> endpoint =
      is_only_endpoint ? hosts_.front()->GetEndpoints().front() : ProbeServers(stop);
  if (!endpoint) return std::nullopt;

  const std::scoped_lock lock(mutex_);
  last_selected_ = *endpoint;
  int& failure_count = failure_counts_[*endpoint];
  failure_count = std::min(failure_count + 1, kMaxFailureCount);
  const Duration first_timeout =
      std::clamp(session_timeout_ / 10, kMinHandshakeTimeout, kMaxFirstHandshakeTimeout);
  return SelectedServer{*endpoint,
                        handshake_timeouts_.try_emplace(*endpoint, first_timeout).first->second};
}

ServerSocket ServerSelector::Connect(const Endpoint& endpoint) {
  return StartConnection(endpoint, tls_connector_.get());
}

void ServerSelector::RecordHandshakeTimeout() {
  const std::scoped_lock lock(mutex_);
  const auto timeout = handshake_timeouts_.find(last_selected_);
  if (timeout != handshake_timeouts_.end() && timeout->second < session_timeout_)
    timeout->second *= 2;
}

void ServerSelector::RecordConnection(Duration negotiated_timeout) {
  const std::scoped_lock lock(mutex_);
  session_timeout_ = negotiated_timeout;
  failure_counts_ = {{last_selected_, 1}};
  handshake_timeouts_.clear();
}

bool ServerSelector::IsAnyServerClosingConnections() const {
  if (tls_connector_) return false;
  std::vector<Endpoint> endpoints;
  for (const auto& host : hosts_) endpoints.append_range(host->GetEndpoints());
  return ProbeOnce(endpoints) == ProbeResult::kClosedWithoutResponse;
}

std::vector<std::string> ServerSelector::ListTlsFailures() const {
  return tls_connector_ ? tls_connector_->ListFailures() : std::vector<std::string>();
}

std::optional<Endpoint> ServerSelector::ProbeServers(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const Duration session_timeout = session_timeout_;
  std::map<Endpoint, int> failure_counts = failure_counts_;
  lock.unlock();

  for (const auto& host : hosts_) host->StartLookup();
  const Instant start_time = Clock::now();
  std::vector<Probe> probes;
  while (!stop.stop_requested() && Clock::now() < start_time + session_timeout / 3) {
    const bool resolving = std::ranges::any_of(hosts_, &Host::is_resolving);
    for (const auto& host : hosts_) {
      for (const Endpoint& endpoint : host->GetEndpoints()) {
        if (std::ranges::contains(probes, endpoint, &Probe::endpoint)) continue;
        // A follower that has lost its leader still answers `srvr`, and may be the nearest server.
        const Duration penalty = session_timeout / 20 * std::min(failure_counts[endpoint], 3);
        probes.push_back({endpoint, start_time + penalty + kProbeStagger * std::ssize(probes),
                          tls_connector_.get()});
      }
    }
    std::ranges::stable_sort(probes, {},
                             [&](const Probe& probe) { return failure_counts[probe.endpoint]; });
    StartDueProbes(probes);

    const Duration interval = resolving && probes.empty() ? kLookupPollInterval : kProbeStagger;
    if (const Probe* const serving = PollProbes(probes, interval)) return serving->endpoint;
  }
  return std::nullopt;
}

}  // namespace lockstep::zk
