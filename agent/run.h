// Runs the Agent with the real disk, network, hooks and ZooKeeper session, and serves its --http
// port.
#pragma once

#include "agent/config.h"

namespace lockstep {

// Returns after SIGTERM or SIGINT.
void RunAgent(const AgentConfig& config);

}  // namespace lockstep
