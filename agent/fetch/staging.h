// Runs one StageOperation: finds, fetches or verifies a version, and installs it in the
// VersionDirectory. Blocks, so DiskStore calls it on a worker thread.
#pragma once

#include <string>

#include "agent/store/store.h"
#include "agent/store/version_directory.h"
#include "common/artifact/parallel_work.h"
#include "common/artifact/source_access.h"

namespace lockstep {

class PeerFetch;

struct StagingJob {
  VersionDirectory version_directory;
  std::string version;
  Artifact artifact;
  std::string current_version;  // Its files are searched for reusable chunks.
  SourceAccess access;
  std::shared_ptr<PeerFetch> peer_fetch;  // If set, StageOperation::kFetch goes through peers.
};

// Never throws: errors are reported in the result.
StageResult RunStaging(const StagingJob& job, StageOperation operation, const WorkContext& context);

}  // namespace lockstep
