// Withdraws nodes from the routes, and lets them close only once their callers have acknowledged
// that. Pure.
#pragma once

#include "common/controller/condition_timers.h"
#include "common/model/dataset.h"

namespace lockstep {

// A service has one open AckRound at a time. Slots granted meanwhile share the next round, so the
// busier a rollout is, the more slots each acknowledgement covers. A withdrawn node stores the
// acknowledgements in one write; only a caller that cannot reach it writes its own.
void ReconcileWithdrawals(DatasetUpdate& dataset, ConditionTimers& timers);

}  // namespace lockstep
