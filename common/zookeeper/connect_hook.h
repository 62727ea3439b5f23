// Lets Lockstep supply the socket for each connection attempt of the ZooKeeper C client.
//
// The client has no callback for this, and zoo_set_servers has a use-after-free (ZOOKEEPER-4699).
// So the client is given a placeholder address, and this file defines connect(2) for the program:
// a call for a placeholder runs that handle's hook, and any other goes to the C library unchanged.
// The client then uses the supplied socket: the server's own, or with TLS one end of a socket pair.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>

namespace lockstep::zk {

class ConnectHook {
 public:
  // Runs on the client's I/O thread, and may block. Returns a connecting socket, which is
  // duplicated for the client, or -1 to fail the attempt.
  using Callback = std::function<int()>;

  // Destroy it only after the handle that uses its address has been closed.
  explicit ConnectHook(Callback callback);
  ~ConnectHook();
  ConnectHook(const ConnectHook&) = delete;
  ConnectHook& operator=(const ConnectHook&) = delete;

  // The placeholder as HOST:PORT, in its IPv4 form and then as an IPv4-mapped IPv6 address. The
  // client rejects an address of a family that the machine has only on loopback.
  [[nodiscard]] std::array<std::string, 2> GetAddresses() const;

 private:
  const Callback callback_;
  uint32_t id_ = 0;
};

}  // namespace lockstep::zk
