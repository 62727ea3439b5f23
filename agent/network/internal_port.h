// The loopback port on which an agent serves its endpoints while HAProxy has the --http port.
#pragma once

#include <sys/socket.h>

#include <boost/asio/ip/tcp.hpp>

#include "agent/haproxy/settings.h"
#include "common/base/files.h"
#include "common/runtime/resolve.h"

namespace lockstep {

struct InternalPort {
  EndpointSettings settings;
  Fd reservation;  // Keeps the port bound. A listener with SO_REUSEADDR can still take it.
};

// `address` is the value of --http. Throws if its host does not resolve.
inline InternalPort ReserveInternalPort(const Address& address) {
  namespace ip = boost::asio::ip;
  const std::optional<std::string> resolved = ResolveHost(address.host);
  if (!resolved) ThrowInvalidInput("cannot resolve {}", address.host);
  const ip::address public_ip = ip::make_address(*resolved);
  const bool is_loopback = public_ip.is_loopback();
  ip::tcp::endpoint endpoint(is_loopback ? public_ip : ip::address_v4::loopback(), 0);
  Fd socket(::socket(endpoint.protocol().family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
  auto size = static_cast<socklen_t>(endpoint.size());
  const int enabled = 1;
  if (!socket || ::bind(socket.get(), endpoint.data(), size) != 0 ||
      ::getsockname(socket.get(), endpoint.data(), &size) != 0 ||
      ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &enabled, sizeof(enabled)) != 0)
    ThrowFileError("reserve a port on", endpoint.address().to_string());
  // A loopback host keeps its name, which the server accepts in the Host header.
  const Address agent{is_loopback ? address.host : endpoint.address().to_string(), endpoint.port()};
  return {{address, agent, is_loopback}, std::move(socket)};
}

}  // namespace lockstep
