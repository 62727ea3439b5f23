// Keeps `apply` from starting a fleet in a tree that anyone on the network can write. Runs on the
// client's thread, blocks on ZooKeeper and on host name resolution, and writes nothing.
#pragma once

#include "coordinator/client/blocking_client.h"

namespace lockstep {

// Throws kInvalidInput, with the commands that protect the tree, if `client` has no login, the tree
// has no dataset, and a server of the ensemble is not known to be on loopback.
void RequireProtectionForFirstDataset(BlockingClient& client);

}  // namespace lockstep
