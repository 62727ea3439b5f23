// One service's data in a version: its location, and the values that a fetched copy must match.
#pragma once

#include <cstdint>
#include <string>

#include "common/base/unknown_fields.h"

namespace lockstep {

enum class SourceType { kDirectory, kFile, kArchive };

struct Artifact {
  std::string source;  // A path or URL without credentials. Empty if there is no data.
  std::string digest;
  uint64_t file_count = 0;
  uint64_t total_bytes = 0;
  // A digest of the permission bits, which `digest` omits. Empty if any permissions are accepted.
  std::string modes_digest;
  SourceType source_type = SourceType::kDirectory;
  std::string subdirectory;  // The artifact's directory in `source`; empty for the whole source.
  bool has_manifest = false;
  uint64_t archive_bytes = 0;
  int64_t modified_ns = 0;  // Unix time of the last change in a directory without a manifest.
  // As `modes_digest`, without the root directory's mode. Empty if published by version 0.1.
  std::string entry_modes_digest;
  bool follow_symlinks = false;  // Each symlink in the source directory is replaced by its target.
  bool skip_apple_metadata = false;  // The archive's `._` and `__MACOSX` entries are not data.
  UnknownFields unknown;

  // For display.
  [[nodiscard]] std::string location() const {
    if (subdirectory.empty()) return source;
    return source_type == SourceType::kArchive ? subdirectory + " in " + source
                                               : source + "/" + subdirectory;
  }
  bool operator==(const Artifact&) const = default;
};

}  // namespace lockstep
