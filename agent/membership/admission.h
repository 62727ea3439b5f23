// Decides whether an agent can join a dataset, and which services it needs routes to. Pure.
#pragma once

#include <string>
#include <vector>

#include "common/model/dataset.h"

namespace lockstep {

struct AgentRole {
  bool is_gateway = false;
  std::string service;             // A gateway's may be empty.
  std::vector<std::string> calls;  // The services of its --call ports.
};

// Returns a log message that says why the agent cannot join yet, or "" if it can.
// `dataset.spec` may be absent.
std::string DescribeJoinBlocker(const Dataset& dataset, const std::string& name,
                                const AgentRole& role);

// `previous_callees` are the services that the agent already had routes to.
std::vector<std::string> ListCallees(const Dataset& dataset, const AgentRole& role,
                                     const std::vector<std::string>& previous_callees);

}  // namespace lockstep
