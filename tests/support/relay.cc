#include "tests/support/relay.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <vector>

#include "common/base/error.h"

namespace lockstep::test {

Relay::Relay(int server_port, Filter filter)
    : server_port_(server_port),
      filter_(std::move(filter)),
      listener_(ListenOnLoopback(port_, SOCK_NONBLOCK)),
      wakeup_event_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wakeup_event_) ThrowFileError("create", "an eventfd");
  thread_ = std::thread([this] { Run(); });
}

Relay::~Relay() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  WakeThread();
  thread_.join();
}

void Relay::SetMode(Mode mode) {
  const std::lock_guard lock(mutex_);
  mode_ = mode;
  connections_.remove_if([mode](const ProxiedConnection& connection) {
    return mode == Mode::kResetting || (mode == Mode::kHealthy && connection.has_lost_bytes);
  });
  WakeThread();
}

void Relay::StopListening() {
  const std::lock_guard lock(mutex_);
  listener_ = Fd();
  connections_.clear();
  WakeThread();
}

void Relay::WakeThread() const { ::eventfd_write(wakeup_event_.get(), 1); }

void Relay::Run() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    std::vector<pollfd> poll_fds{{wakeup_event_.get(), POLLIN}, {listener_.get(), POLLIN}};
    for (const ProxiedConnection& connection : connections_) {
      for (const Peer* peer : {&connection.client, &connection.server}) {
        const int events = peer->unsent_bytes.empty() ? POLLIN : POLLIN | POLLOUT;
        poll_fds.push_back({peer->socket.get(), static_cast<int16_t>(events)});
      }
    }
    lock.unlock();
    ::poll(poll_fds.data(), poll_fds.size(), -1);
    lock.lock();

    // `connections_` may have changed while unlocked, so ignore `poll_fds` and try every socket.
    eventfd_t ignored = 0;
    ::eventfd_read(wakeup_event_.get(), &ignored);
    Accept();
    connections_.remove_if([this](ProxiedConnection& connection) {
      const bool is_partitioned = mode_ == Mode::kPartitioned;
      const bool is_client_open = ForwardBytes(connection, Direction::kToServer, is_partitioned);
      const bool is_server_open =
          ForwardBytes(connection, Direction::kToClient, mode_ != Mode::kHealthy);
      if (is_client_open && is_server_open) return false;
      // A close is propagated only in a direction that is currently forwarded.
      if (mode_ == Mode::kHealthy || (!is_client_open && !is_partitioned)) return true;
      connection.has_lost_bytes = true;
      return !connection.client.socket && !connection.server.socket;
    });
  }
}

void Relay::Accept() {
  while (Fd client{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)}) {
    ++accepted_count_;
    if (mode_ == Mode::kResetting) continue;
    Fd server;
    try {
      server = ConnectToLoopback(server_port_, SOCK_NONBLOCK);
    } catch (const Error&) {
      continue;  // Closes `client`, as the server is down.
    }
    EnableSocketOption(client, IPPROTO_TCP, TCP_NODELAY);
    EnableSocketOption(server, IPPROTO_TCP, TCP_NODELAY);
    connections_.push_back({{std::move(client)}, {std::move(server)}});
  }
}

// Returns false once the sender has closed and all bytes that passed the filter have been sent.
bool Relay::ForwardBytes(ProxiedConnection& connection, Direction direction,
                         bool should_drop) const {
  Peer& from = direction == Direction::kToServer ? connection.client : connection.server;
  Peer& to = direction == Direction::kToServer ? connection.server : connection.client;
  if (from.socket) {
    std::array<char, 65536> buffer;
    const ssize_t received_count = ::recv(from.socket.get(), buffer.data(), buffer.size(), 0);
    if (received_count == 0 || (received_count < 0 && errno != EAGAIN)) {
      from.socket = Fd();
    } else if (received_count > 0 && should_drop) {
      connection.has_lost_bytes = true;
    } else if (received_count > 0) {
      from.withheld_bytes.append(buffer.data(), received_count);
    }
  }
  const size_t passed_count =
      filter_ ? filter_(direction, from.withheld_bytes) : from.withheld_bytes.size();
  to.unsent_bytes.append(from.withheld_bytes, 0, passed_count);
  from.withheld_bytes.erase(0, passed_count);
  if (!to.unsent_bytes.empty()) {
    const ssize_t sent_count =
        ::send(to.socket.get(), to.unsent_bytes.data(), to.unsent_bytes.size(), MSG_NOSIGNAL);
    if (sent_count >= 0 || errno != EAGAIN)
      to.unsent_bytes.erase(0, sent_count < 0 ? std::string::npos : sent_count);
  }
  return from.socket || !to.unsent_bytes.empty();
}

}  // namespace lockstep::test
