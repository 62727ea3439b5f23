// Reads from ZooKeeper the version that `rollback` and `plan --rollback` use by default. Blocks the
// thread of the client, which the caller owns. Throws Error if there is no such version.
#pragma once

#include <string>

#include "coordinator/client/blocking_client.h"

namespace lockstep {

// `client` stays subscribed to the release of the returned version.
std::string ReadRollbackTarget(BlockingClient& client, const std::string& dataset_name,
                               WallTime now);

}  // namespace lockstep
