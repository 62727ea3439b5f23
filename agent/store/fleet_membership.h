// Distinguishes a data directory that came from another fleet from one whose ZooKeeper was
// restored from a backup. Pure.
#pragma once

#include <string>

#include "agent/store/store.h"
#include "common/model/dataset.h"

namespace lockstep {

enum class Membership {
  kMember,
  kForeignWithMatchingData,  // From another fleet, but its content matches this fleet's.
  kForeignData,              // Its data must not be served under its version label.
};

// Returns null unless `dataset.releases` has an artifact of `service` in `version`.
const Artifact* FindArtifact(const Dataset& dataset, const std::string& version,
                             const std::string& service);

// `dataset.releases` must contain the release of `local.version`, if that exists.
// `data_directory_id` identifies the data directory. `record` is null if the node has none.
Membership GetMembership(const Dataset& dataset, const std::string& service,
                         const NodeRecord* record, const std::string& data_directory_id,
                         const LocalState& local);

}  // namespace lockstep
