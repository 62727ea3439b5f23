// The manifest file that `lockstep pack` writes for a source: a header, the entries, and the chunk
// table, of which a node fetches only the ranges it needs. Failures throw Error.
#pragma once

#include <string>

#include "common/artifact/manifest.h"
#include "common/artifact/parallel_work.h"

namespace lockstep {

inline constexpr size_t kManifestHeaderBytes = 69;

struct ManifestFile {
  SourceType source_type = SourceType::kDirectory;
  uint64_t archive_bytes = 0;
  Manifest manifest;
  uint64_t chunk_table_offset = 0;  // Set by DecodeManifestFile.
};

// Returns DIRECTORY/lockstep.manifest or FILE.lockstep. `source` is a path or a URL.
std::string GetManifestLocation(const std::string& source, SourceType source_type);

// Throws unless `source` is a directory or a regular file.
SourceType DetectSourceType(const fs::path& source);

// Reads and hashes a whole directory, file or archive.
ManifestFile BuildManifestFile(const fs::path& source, const WorkContext& context,
                               std::string* chunk_table = nullptr, bool follow_symlinks = false);

// Encodes the header and the entries, but not the chunk table.
std::string EncodeManifestFile(const ManifestFile& manifest_file);

// From the file's first bytes, returns how many bytes DecodeManifestFile needs. Both throw if the
// file is corrupt, is not a manifest, or has an unsupported format.
size_t GetChunkTableOffset(std::string_view header);
ManifestFile DecodeManifestFile(std::string bytes);

}  // namespace lockstep
