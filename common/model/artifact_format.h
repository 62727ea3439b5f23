// The stored form of `Artifact`, which releases and data directories both contain.
#pragma once

#include <array>

#include "common/base/stored_format.h"
#include "common/model/artifact.h"

namespace lockstep {

constexpr auto GetStoredNames(SourceType /*value*/) {
  return std::array{"folder", "file", "archive"};
}

void MapFields(auto& fields, Artifact& artifact) {
  fields.Required("source", artifact.source);
  fields.Required("digest", artifact.digest);
  fields.Required("files", artifact.file_count);
  fields.Required("bytes", artifact.total_bytes);
  fields.Required("modes", artifact.modes_digest);
  fields.Required("shape", artifact.source_type);
  fields.Required("within", artifact.subdirectory);
  fields.Required("packed", artifact.has_manifest);
  fields.Required("archive_bytes", artifact.archive_bytes);
  fields.Required("modified", artifact.modified_ns);
  fields.Optional("entry_modes", artifact.entry_modes_digest, "");
  fields.Optional("follow_symlinks", artifact.follow_symlinks, false);
  fields.Optional("skip_apple_metadata", artifact.skip_apple_metadata, false);
}

}  // namespace lockstep
