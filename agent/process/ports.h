// Loopback ports for --exec. A port is unbound while its process starts or restarts, so it is also
// locked, with abstract Unix sockets, against every other agent in the network namespace. The
// kernel releases a lock when its holder exits. Use an allocator on one thread only.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "common/base/files.h"

namespace lockstep {

// An agent and its supervisor each have their own lock, since either may outlive the other.
enum class PortHolder { kAgent, kSupervisor };

// Returns an empty Fd if the lock is taken. Throws if it cannot create a socket.
Fd LockPort(int port, PortHolder holder);

// `ephemeral_range` is the content of ip_local_port_range. Returns ports outside it, which no
// outgoing connection can take, unless it leaves too few.
std::vector<int> ListCandidatePorts(const std::string& ephemeral_range);

// Blocks for up to a second. Returns nullopt if it cannot create a socket.
std::optional<bool> IsPortListening(int port);

class PortAllocator {
 public:
  // Locks each of `ports`, and unlocks all others. Replaces one that is 0, or that another agent
  // has locked, with a free port. Throws if there is none.
  void AssignPorts(const std::vector<int*>& ports);

 private:
  int AllocatePort();

  std::map<int, Fd> locks_;
};

}  // namespace lockstep
