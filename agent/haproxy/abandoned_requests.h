// Finds requests whose client has closed its socket.
//
// HAProxy cannot tell a closed socket from a half-closed one that still awaits its response:
// `option abortonclose` fails both, and without it both stay counted. The kernel can tell. A
// closed socket on this host has no inode, and one on another host resets a keep-alive probe.
#pragma once

#include <set>
#include <string>

#include "agent/haproxy/proxy_plan.h"

namespace lockstep {

// Returns the concatenated content of /proc/net/tcp and /proc/net/tcp6.
std::string ReadSocketTable();

// Returns the servers that have requests, all of them abandoned. `sessions` is the output of
// `show sess`, and must be older than `socket_table`. `frontend_ports` are HAProxy's TCP ports.
std::set<ServerId> FindAbandonedServers(const std::string& sessions,
                                        const std::string& socket_table,
                                        const std::set<int>& frontend_ports);

}  // namespace lockstep
