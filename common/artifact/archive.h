// Recognizes, reads and extracts tar and zip archives, treating their content as untrusted.
// Functions with a path parameter do blocking I/O, and throw Error on failure. The others are pure.
#pragma once

#include <cstdint>
#include <string>

#include "common/artifact/manifest.h"
#include "common/artifact/parallel_work.h"

namespace lockstep {

// These ignore case.
bool HasAnySuffix(std::string_view name, std::initializer_list<std::string_view> suffixes);
bool IsArchiveName(std::string_view name);

// A `._` file, in which macOS's tar and zip store extended attributes, or anything in `__MACOSX`.
bool IsAppleMetadata(const ManifestEntry& entry);

// The path of the only entry in `directory`, apart from macOS's files, if that is a directory.
std::optional<std::string> FindOnlySubdirectory(const Manifest& manifest,
                                                const std::string& directory);

// For a file that would be delivered without extraction: throws if `name` and the content at `path`
// show it to be an archive. If `path` is empty, only `name` is checked.
void RequireNoArchive(std::string_view name, const fs::path& path);

struct UnpackOptions {
  std::string name;           // The archive's file name, whose suffix selects the format.
  std::string subdirectory;   // If set, only this directory of the archive is read.
  fs::path output_directory;  // A new directory. If empty, nothing is written.
  uint64_t max_bytes = UINT64_MAX;
  uint64_t max_file_count = UINT64_MAX;
  bool skip_apple_metadata = false;
};

// Returns the manifest of the content, with hashes. Writes directories and files;
// ApplySymlinksAndModes creates the symlinks and sets the final modes. Throws for a corrupt
// archive, a path or link that escapes the root, a special file, or expansion beyond the limits.
Manifest UnpackArchive(const fs::path& archive, const UnpackOptions& options,
                       const WorkContext& context);

}  // namespace lockstep
