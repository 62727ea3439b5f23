// The invariants about the requests that a blue-green fleet may have in flight. Pure functions of
// the simulated hosts, which read no node record. Each Check function returns the violation, or an
// empty string.
//
// A host has requests on every version that one of its unfinished routing configurations admits, so
// these cover all possible requests, pinned or not, instead of a sample.
#pragma once

#include <map>
#include <string>

#include "tests/simulation/loops/host.h"

namespace lockstep::sim {

// The host holds at most two versions, and each version with requests has outbound versions of its
// own, which tag the calls of a service that does not forward the version header.
std::string CheckVersionIsolation(const Host& host);

// Each request can reach, in every callee, a node that admits its version. `hosts` is by address.
std::string CheckRequestsSucceed(const Spec& spec, const std::map<std::string, Host>& hosts);

// Returns the fraction of the requests without a version header that `gate` sends to `version`.
double GetUnpinnedShare(const GateState& gate, const std::string& version);

}  // namespace lockstep::sim
