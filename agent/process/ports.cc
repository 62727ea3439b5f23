#include "agent/process/ports.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <random>
#include <ranges>
#include <sstream>

namespace lockstep {
namespace {

// Most registered ports of other software are lower.
constexpr int kMinCandidatePort = 20000;
constexpr int kMaxCandidatePort = 65535;
constexpr size_t kMinCandidatePortCount = 1000;

Fd OpenStreamSocket(int family) {
  Fd socket(::socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!socket) ThrowFileError("create", "a socket");
  return socket;
}

sockaddr_in MakeSocketAddress(in_addr_t host, int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(host)}};
}

// Tests every local address, without SO_REUSEADDR, because a service may bind it that way.
bool CanBindPort(int port) {
  const sockaddr_in address = MakeSocketAddress(INADDR_ANY, port);
  return ::bind(OpenStreamSocket(AF_INET).get(), reinterpret_cast<const sockaddr*>(&address),
                sizeof(address)) == 0;
}

}  // namespace

Fd LockPort(int port, PortHolder holder) {
  const std::string name = fmt::format("lockstep/port/{}/{}", port,
                                       holder == PortHolder::kAgent ? "agent" : "supervisor");
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, name.size());  // The leading null byte makes it abstract.
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  Fd socket = OpenStreamSocket(AF_UNIX);
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), size) != 0) return Fd();
  return socket;
}

std::vector<int> ListCandidatePorts(const std::string& ephemeral_range) {
  int first = 0;
  int last = 0;
  std::istringstream(ephemeral_range) >> first >> last;
  const std::vector<int> all_ports(std::from_range,
                                   std::views::iota(kMinCandidatePort, kMaxCandidatePort + 1));
  std::vector<int> ports = all_ports;
  std::erase_if(ports, [&](int port) { return port >= first && port <= last; });
  return ports.size() < kMinCandidatePortCount ? all_ports : ports;
}

std::optional<bool> IsPortListening(int port) try {
  const Fd socket = OpenStreamSocket(AF_INET);
  const timeval timeout{.tv_sec = 1};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
  const sockaddr_in address = MakeSocketAddress(INADDR_LOOPBACK, port);
  return ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
} catch (const Error&) {
  return std::nullopt;
}

void PortAllocator::AssignPorts(const std::vector<int*>& ports) {
  std::erase_if(locks_, [&](const auto& lock) {
    return std::ranges::none_of(ports, [&](const int* port) { return *port == lock.first; });
  });
  for (int* port : ports) {
    if (*port == 0 || locks_.contains(*port)) continue;
    if (Fd lock = LockPort(*port, PortHolder::kAgent)) {
      locks_[*port] = std::move(lock);
    } else {
      *port = 0;
    }
  }
  for (int* port : ports) {
    if (*port == 0) *port = AllocatePort();
  }
}

int PortAllocator::AllocatePort() {
  std::vector<int> ports =
      ListCandidatePorts(ReadFileOrEmpty("/proc/sys/net/ipv4/ip_local_port_range"));
  std::ranges::shuffle(ports, std::minstd_rand(std::random_device()()));
  for (const int port : ports) {
    Fd lock = LockPort(port, PortHolder::kAgent);
    if (!lock || !LockPort(port, PortHolder::kSupervisor) || !CanBindPort(port)) continue;
    locks_[port] = std::move(lock);
    return port;
  }
  ThrowFailure("no port from {} to {} is free", kMinCandidatePort, kMaxCandidatePort);
}

}  // namespace lockstep
