#include "common/zookeeper/connect_hook.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <mutex>

namespace lockstep::zk {
namespace {

// A placeholder is 127.255.X.Y, where X and Y are the hook's id, on this port.
constexpr uint32_t kPlaceholderNetwork = 0x7fff0000;
constexpr uint32_t kHookIdMask = 0xffff;
constexpr uint16_t kPlaceholderPort = 1;

struct HookRegistry {
  std::mutex mutex;
  std::map<uint32_t, const ConnectHook::Callback*> callbacks;
  uint32_t last_id = 0;
};

// Never destroyed, because a thread may call connect() while the program exits.
HookRegistry& GetHookRegistry() {
  static auto* const registry = new HookRegistry;
  return *registry;
}

// Returns the IPv4 address in `address`, or 0 if it has none or is not on kPlaceholderPort.
uint32_t GetHostOnPlaceholderPort(const sockaddr* address, socklen_t length) {
  if (address == nullptr || length < sizeof(sockaddr_in)) return 0;
  if (address->sa_family == AF_INET) {
    const auto* ipv4 = reinterpret_cast<const sockaddr_in*>(address);
    return ntohs(ipv4->sin_port) == kPlaceholderPort ? ntohl(ipv4->sin_addr.s_addr) : 0;
  }
  if (address->sa_family != AF_INET6 || length < sizeof(sockaddr_in6)) return 0;
  const auto* ipv6 = reinterpret_cast<const sockaddr_in6*>(address);
  const bool matches =
      ntohs(ipv6->sin6_port) == kPlaceholderPort && IN6_IS_ADDR_V4MAPPED(&ipv6->sin6_addr);
  return matches ? ntohl(ipv6->sin6_addr.s6_addr32[3]) : 0;
}

// Returns null unless `address` is the placeholder of a registered hook.
const ConnectHook::Callback* FindHook(const sockaddr* address, socklen_t length) {
  const uint32_t host = GetHostOnPlaceholderPort(address, length);
  if ((host & ~kHookIdMask) != kPlaceholderNetwork) return nullptr;
  HookRegistry& registry = GetHookRegistry();
  const std::scoped_lock lock(registry.mutex);
  const auto entry = registry.callbacks.find(host & kHookIdMask);
  return entry == registry.callbacks.end() ? nullptr : entry->second;
}

}  // namespace

ConnectHook::ConnectHook(Callback callback) : callback_(std::move(callback)) {
  HookRegistry& registry = GetHookRegistry();
  const std::scoped_lock lock(registry.mutex);
  do {
    id_ = ++registry.last_id & kHookIdMask;
  } while (!registry.callbacks.emplace(id_, &callback_).second);
}

ConnectHook::~ConnectHook() {
  HookRegistry& registry = GetHookRegistry();
  const std::scoped_lock lock(registry.mutex);
  registry.callbacks.erase(id_);
}

std::array<std::string, 2> ConnectHook::GetAddresses() const {
  const std::string ipv4 = fmt::format("127.255.{}.{}:{}", id_ >> 8, id_ & 0xff, kPlaceholderPort);
  return {ipv4, "::ffff:" + ipv4};
}

}  // namespace lockstep::zk

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int connect(int socket, const sockaddr* address, socklen_t length) {
  if (const auto* callback = lockstep::zk::FindHook(address, length)) {
    const int replacement = (*callback)();
    const bool replaced = replacement >= 0 && ::dup3(replacement, socket, O_CLOEXEC) >= 0;
    errno = replaced ? EINPROGRESS : ECONNREFUSED;
    return -1;
  }
  static const auto next = reinterpret_cast<decltype(&connect)>(::dlsym(RTLD_NEXT, "connect"));
  return next(socket, address, length);
}
