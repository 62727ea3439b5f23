#include "sdk/cache/net/socket.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <climits>
#include <memory>
#include <system_error>

#include "sdk/cache/failure.h"

namespace lockstep::cache::internal {
namespace {

constexpr std::string_view kTimeoutMessage = "no answer in time";

Duration GetRemainingTime(Instant deadline) {
  return std::chrono::ceil<Duration>(deadline - Clock::now());
}

std::string DescribeErrno(int error) { return std::system_category().message(error); }

// Returns 0 or an errno.
int Connect(const Fd& fd, const addrinfo& address, Instant deadline) {
  if (::connect(fd.get(), address.ai_addr, address.ai_addrlen) == 0) return 0;
  if (errno != EINPROGRESS) return errno;
  if (AwaitEvents(fd.get(), POLLOUT, deadline) == 0) return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof(error);
  ::getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  return error;
}

}  // namespace

int AwaitEvents(int fd, int events, Instant deadline) {
  pollfd poll_fd{.fd = fd, .events = static_cast<short>(events)};
  for (;;) {
    const auto timeout_ms =
        std::clamp<Duration::rep>(GetRemainingTime(deadline).count(), 0, INT_MAX);
    if (::poll(&poll_fd, 1, static_cast<int>(timeout_ms)) > 0) return poll_fd.revents;
    if (timeout_ms == 0) return 0;
  }
}

Socket::Socket(std::string_view server_type, const Address& address, Instant deadline)
    : server_description_(fmt::format("{} at {}", server_type, address.ToString())) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* addresses = nullptr;
  const int lookup_status =
      ::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &addresses);
  if (lookup_status != 0) ThrowUnavailable(::gai_strerror(lookup_status));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> addresses_owner(addresses, freeaddrinfo);

  int error = 0;
  for (const addrinfo* candidate = addresses; candidate; candidate = candidate->ai_next) {
    fd_ = Fd(::socket(candidate->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    error = fd_ ? Connect(fd_, *candidate, deadline) : errno;
    if (error == 0) break;
  }
  if (error != 0) ThrowUnavailable("cannot connect: " + DescribeErrno(error));
  const int enabled = 1;
  ::setsockopt(fd(), IPPROTO_TCP, TCP_NODELAY, &enabled, sizeof(enabled));
  ::fcntl(fd(), F_SETFL, 0);
}

void Socket::Send(std::string_view bytes, Instant deadline) {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent >= 0) {
      bytes.remove_prefix(sent);
    } else if (errno != EAGAIN) {
      ThrowUnavailable(DescribeErrno(errno));
    } else if (AwaitEvents(fd(), POLLOUT, deadline) == 0) {
      ThrowUnavailable(kTimeoutMessage);
    }
  }
}

// A blocking recv avoids the poll system call for each request. SO_RCVTIMEO seldom needs updating,
// since most requests have the same remaining time in milliseconds.
std::string_view Socket::Receive(std::span<char> buffer, Instant deadline) {
  for (;;) {
    const Duration remaining = GetRemainingTime(deadline);
    const bool is_expired = remaining <= Duration::zero();
    if (!is_expired && remaining != receive_timeout_) {
      const timeval timeout{remaining.count() / 1000, remaining.count() % 1000 * 1000};
      ::setsockopt(fd(), SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
      receive_timeout_ = remaining;
    }
    const ssize_t received =
        ::recv(fd(), buffer.data(), buffer.size(), is_expired ? MSG_DONTWAIT : 0);
    if (received > 0) return {buffer.data(), static_cast<size_t>(received)};
    if (received == 0) ThrowUnavailable("the connection was closed");
    if (errno != EAGAIN && errno != EINTR) ThrowUnavailable(DescribeErrno(errno));
    if (is_expired) ThrowUnavailable(kTimeoutMessage);
  }
}

void Socket::ThrowUnavailable(std::string_view cause) const {
  ThrowCacheFailure(Fault::kUnavailable, "{}: {}", server_description_, cause);
}

}  // namespace lockstep::cache::internal
