// Lists, hashes and finalizes the directory tree that a Manifest describes. Calls block, and throw
// Error on failure or when a stop is requested.
#pragma once

#include <sys/stat.h>

#include <span>
#include <string>
#include <vector>

#include "common/artifact/manifest.h"
#include "common/artifact/parallel_work.h"

namespace lockstep {

// Returns a manifest with unset hashes. Throws for a missing directory, a device, pipe or socket,
// and a symlink that may escape `root`. With `follow_symlinks`, each symlink is listed as its
// target.
Manifest ListTree(const fs::path& root, const std::stop_token& stop = {},
                  bool follow_symlinks = false);

// These return the manifest of a directory that contains only the given file.
Manifest MakeSingleFileManifest(std::string_view name, mode_t mode, uint64_t bytes);
Manifest MakeSingleFileManifest(const fs::path& file);

// Calls `visit` in parallel with each index into `pieces`, and reports their bytes as progress.
void ForEachPiece(const Manifest& manifest, std::span<const PieceId> pieces,
                  const WorkContext& context, const std::function<void(size_t, PieceId)>& visit);

// Reads every file and sets its hashes. With `chunk_table`, also splits larger files into chunks.
// For a manifest from MakeSingleFileManifest, `source` is that file, which may have any name or be
// a symlink.
void HashFiles(const fs::path& source, Manifest& manifest, const WorkContext& context,
               std::string* chunk_table = nullptr, bool follow_symlinks = false);

Manifest ListAndHashTree(const fs::path& root, const WorkContext& context,
                         bool follow_symlinks = false);

inline constexpr int64_t kNanosecondsPerSecond = 1'000'000'000;
inline int64_t ToNanoseconds(const timespec& time) {
  return time.tv_sec * kNanosecondsPerSecond + time.tv_nsec;
}

// Cheaper than fs::path's operator/, which parses each path.
inline std::string GetEntryPath(const fs::path& root, const ManifestEntry& entry) {
  return fmt::format("{}/{}", root.native(), entry.path);
}

// Does not follow a symlink. Returns nullopt on any error.
inline std::optional<struct stat> ReadFileStat(const std::string& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0 ? std::optional(status) : std::nullopt;
}

// Returns each entry's mtime in Unix nanoseconds, or 0 for a missing entry.
std::vector<int64_t> GetModificationTimes(const fs::path& root, const Manifest& manifest);

// Creates a directory with mode 0700, or sets an existing one to it. ApplySymlinksAndModes sets the
// final mode.
void CreateWritableDirectory(const fs::path& path);

// Creates the symlinks and sets the final modes. Requires that the directories exist, and that the
// files exist with their GetStagingMode.
void ApplySymlinksAndModes(const fs::path& root, const Manifest& manifest);

// The mode that `entry` gets on a node. Any user may enter the root, whose mode in the source is
// often an accident of `mktemp -d`.
mode_t GetInstalledMode(const ManifestEntry& entry);

// Flushes all files and directories of `manifest` to disk.
void FlushTree(const fs::path& root, const Manifest& manifest);

}  // namespace lockstep
