// Handles nodes whose agent has no ZooKeeper session: absent, then lost, then removed. Pure.
#pragma once

#include <map>
#include <string>

#include "common/controller/condition_timers.h"
#include "common/model/dataset.h"

namespace lockstep {

// Marks nodes as lost after absent_grace. A lost canary also fails: the data may have crashed it.
void UpdateLostNodes(Dataset& dataset, ConditionTimers& timers);

// Removes the nodes that stopped with --leave-on-exit during a rollout, and counts them in
// `nodes_lost_after_swap`. Outside a rollout, agents remove their own records.
void RemoveDepartedNodes(DatasetUpdate& dataset);

// Removes the nodes that have been absent for forget_after. Keeps drained nodes, nodes that the
// active rollout may have crashed, and all nodes of a service that has no present node.
void RemoveExpiredNodes(DatasetUpdate& dataset, ConditionTimers& timers);

// Keeps a disconnected gateway in `dataset` for absent_grace, since it still sends requests.
// `known_gateways` holds the gateways of the previous pass, and is updated.
void RetainAbsentGateways(Dataset& dataset, ConditionTimers& timers,
                          std::map<std::string, Presence>& known_gateways);

// Maps each absent node to the present node that now has its data directory. A copy of the
// directory, on the same or another machine, does not count.
std::map<std::string, std::string> FindRenamedNodes(const ServiceState& service);

// Removes the record that a node leaves behind when its agent restarts under a new name. A node
// that was drained stays so.
void RemoveRenamedNodes(DatasetUpdate& dataset);

}  // namespace lockstep
