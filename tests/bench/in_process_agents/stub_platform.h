// An agent platform with an in-memory store and no service, to measure only Lockstep's own work.
#pragma once

#include <map>
#include <string>

#include "agent/agent.h"

namespace lockstep::bench {

// By version, the number of gates that give it a share of the requests without a version header.
using GateCounts = std::map<std::string, int>;

// Each hook succeeds after `hook_duration`. The data plane updates `gate_counts`, and prints a line
// when a count falls to zero. `loop`, `transport` and `gate_counts` must outlive the result.
Platform MakeStubPlatform(Loop& loop, DatagramTransport& transport, GateCounts& gate_counts,
                          const std::string& node_id, Duration hook_duration);

}  // namespace lockstep::bench
