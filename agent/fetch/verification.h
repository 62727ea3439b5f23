// Verifies fetched data and local copies against the published artifact, and describes a mismatch
// for error messages. All functions but MatchesArtifact() block.
#pragma once

#include "agent/fetch/staging.h"

namespace lockstep {

// Compares the digest, the size and the file modes. `summary` is from Manifest::Summarize().
bool MatchesArtifact(const Artifact& summary, const Artifact& artifact);

// Describes how `actual` differs from `artifact`. Names a file if possible, using a manifest or
// else the files' modification times. `hook_output` is empty if `actual` was read from the source,
// and otherwise the directory that the fetch hook wrote, which may contain its own manifest.
std::string DescribeMismatch(const Manifest& actual, const Artifact& artifact, SourceAccess access,
                             const WorkContext& context, const fs::path& hook_output = {});

// Hashes every file, and restores changed modes. A copy that is not being served must also have no
// files other than the artifact's.
bool VerifyLocalCopy(const StagingJob& job, const WorkContext& context);

// Called just before a swap. Hashes the files that changed since the last verification and, if
// they are intact, updates the modification times. Returns false if the copy is corrupt.
bool ReverifyAndTouchCopy(const StagingJob& job, const WorkContext& context);

}  // namespace lockstep
