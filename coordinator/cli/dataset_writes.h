// Adds the changes that commands make to a dataset to a Transaction. Commits nothing.
#pragma once

#include "common/base/identity.h"
#include "common/storage/transaction.h"

namespace lockstep {

// Returns the current user name and time.
inline Attribution MakeUserAttribution() { return {GetUserAtHost(), GetWallTime()}; }

// The writes of `apply`, defined in apply_command.cc. Adds none if the znodes already match `spec`.
// The root znodes must exist. Throws kInvalidInput for an unsafe change.
void AddApplyWrites(Transaction& writes, const Spec& spec, const Attribution& attribution);

// Adds writes for the rollouts record, the changed node records and the new events. The rollouts
// record is always written, so that a coordinator's transaction based on older state fails.
inline void AddDatasetWrites(Transaction& writes, const std::string& name,
                             const DatasetUpdate& desired) {
  writes.Put(paths::BuildPath(paths::kRollouts, name), Encode(desired.rollouts));
  writes.RecordEvents(name, desired.new_events);
  for (const auto& [service, state] : desired.services) {
    for (const auto& [node, record] : state.nodes) {
      if (record != writes.mirror().dataset(name).service(service).nodes.at(node))
        writes.Put(paths::BuildPath(paths::kNodes, name, service, node), Encode(record));
    }
  }
}

}  // namespace lockstep
