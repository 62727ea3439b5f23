#include "tests/integration/routing/sidecar_fixture.h"

#include <sys/socket.h>

#include <stdexcept>

namespace lockstep::test {
namespace {

void SetReadTimeout(const Fd& socket) {
  const timeval timeout{.tv_sec = std::chrono::ceil<std::chrono::seconds>(kWaitTimeout).count()};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
}

}  // namespace

Connection::Connection(Fd socket) : socket_(std::move(socket)) { SetReadTimeout(socket_); }

Connection::Connection(const ReservedPort& port) : Connection(ConnectToLoopback(port.number())) {}

void Connection::Write(std::string_view bytes) const {
  if (::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) < 0)
    ThrowFileError("write to", "the socket");
}

std::string Connection::ReadUntil(std::string_view delimiter) const {
  std::string bytes;
  char byte = 0;
  while (!bytes.ends_with(delimiter)) {
    const ssize_t size = ::recv(socket_.get(), &byte, 1, 0);
    if (size < 0 && errno != ECONNRESET) ThrowFileError("read from", "the socket");
    if (size <= 0) break;
    bytes += byte;
  }
  return bytes;
}

bool Connection::WaitForPeerClose() const {
  return !ReadUntil("never sent").ends_with("never sent");
}

void Connection::CloseWriteSide() const { ::shutdown(socket_.get(), SHUT_WR); }

void Connection::Reset() {
  const linger no_linger{.l_onoff = 1, .l_linger = 0};
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &no_linger, sizeof(no_linger));
  Close();
}

void SidecarFixture::SetUp() {
  Listen();
  StartSidecar();
}

void SidecarFixture::TearDown() {
  sidecar.reset();
  loop.reset();
  Haproxy haproxy(directory / ".lockstep/haproxy");
  const bool is_running = haproxy.Attach();
  haproxy.KillPredecessors();
  if (is_running) haproxy.Kill();
}

void SidecarFixture::Listen() {
  listener = ListenOnLoopback(backend_port);
  SetReadTimeout(listener);
}

void SidecarFixture::StartSidecar() {
  sidecar.reset();
  sidecar.emplace(loop.emplace(), directory.path(), settings,
                  [this] { reported_abort_time = sidecar->GetLastAbortTime(); });
  sidecar->Apply(routing_config);
  WaitUntil([&] { return sidecar->HasConverged(0); });
}

void SidecarFixture::ApplyRoutingConfig() {
  sidecar->Apply(routing_config);
  WaitUntilConverged();
}

void SidecarFixture::CloseGate() {
  routing_config.gate.open = false;
  // The unversioned request count that this config enables shows that HAProxy has applied it.
  routing_config.gate.observed = {"index"};
  sidecar->Apply(routing_config);
  WaitUntil([&] { return sidecar->unversioned_request_count().has_value(); });
}

void SidecarFixture::WaitUntilConverged() {
  WaitUntil([&] { return sidecar->HasConverged(sidecar->sequence()); });
}

void SidecarFixture::WaitUntil(const std::function<bool()>& condition) {
  if (!loop->RunUntil(condition, kWaitTimeout)) throw std::runtime_error("WaitUntil timed out");
}

Connection SidecarFixture::AcceptConnection() {
  for (;;) {
    Fd socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!socket) ThrowFileError("accept on", backend_port.address());
    // The sidecar's probe connections have no data.
    char byte = 0;
    if (::recv(socket.get(), &byte, 1, MSG_PEEK) > 0) return Connection(std::move(socket));
  }
}

Exchange SidecarFixture::StartRequest(std::string_view headers) {
  Connection client(gate_port);
  client.Write(fmt::format("GET / HTTP/1.1\r\nHost: a\r\n{}\r\n", headers));
  Connection service = AcceptConnection();
  service.ReadUntil("\r\n\r\n");
  return {std::move(client), std::move(service)};
}

Exchange SidecarFixture::StartStream() {
  Exchange exchange = StartRequest();
  exchange.service.Write("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n");
  exchange.client.ReadUntil("first\r\n");
  return exchange;
}

Exchange SidecarFixture::StartTunnel() {
  constexpr std::string_view kUpgrade = "Connection: upgrade\r\nUpgrade: echo\r\n";
  Exchange exchange = StartRequest(kUpgrade);
  exchange.service.Write(fmt::format("HTTP/1.1 101 Switching Protocols\r\n{}\r\n", kUpgrade));
  EXPECT_TRUE(exchange.client.ReadUntil("\r\n\r\n").starts_with("HTTP/1.1 101"));
  return exchange;
}

void SidecarFixture::CompleteRequest(const Exchange& exchange) {
  exchange.service.Write("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndone");
  EXPECT_TRUE(exchange.client.ReadUntil("done").ends_with("done"));
}

int SidecarFixture::GetHaproxyPid() const { return ReadHaproxyPid(directory.path()); }

void SidecarFixture::KillHaproxy() const {
  Haproxy haproxy(directory / ".lockstep/haproxy");
  ASSERT_TRUE(haproxy.Attach());
  haproxy.Kill();
}

}  // namespace lockstep::test
