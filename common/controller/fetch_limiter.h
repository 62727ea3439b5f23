// Enforces max_fetching, the number of nodes that may fetch from a dataset's source at once. Pure.
#pragma once

#include "common/model/dataset.h"

namespace lockstep {

// Grants free fetch permits to queued nodes. The service with the least progress goes first, since
// no node swaps until every service has a node with the data. An agent releases its own permit.
// A node that fetches from peers needs none.
void GrantFetchPermits(Dataset& dataset);

}  // namespace lockstep
