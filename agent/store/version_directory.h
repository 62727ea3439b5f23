// The on-disk layout of one dataset's versions. Holds only a path, so copies may be used on worker
// threads. Every operation blocks.
//
//   <root>/versions/T1, T2    created and removed atomically, by a rename
//   <root>/manifests/T1, T2   each version's expected content; only a hint for what to read
//   <root>/staging            the fetch in progress, which survives a crash, and its digest
//   <root>/trash              versions that are being deleted
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/artifact/manifest.h"

namespace lockstep {

inline constexpr const char* kVersionsDirectory = "versions";

struct FreeSpace {
  uint64_t bytes = 0;
  uint64_t inode_count = 0;
  // The part of `bytes` left for the agent's state and the service's logs.
  uint64_t reserved_bytes = 0;
};

class VersionDirectory {
 public:
  explicit VersionDirectory(fs::path root) : root_(std::move(root)) {}

  [[nodiscard]] fs::path GetVersionPath(const std::string& version) const;
  [[nodiscard]] fs::path staging_data_path() const { return staging_path() / "data"; }
  [[nodiscard]] fs::path download_path() const { return staging_path() / "download"; }

  // The most recently fetched or verified version is first.
  [[nodiscard]] std::vector<std::string> ListVersions() const;
  [[nodiscard]] std::optional<Manifest> ReadManifest(const std::string& version) const;
  void WriteManifest(const std::string& version, Manifest manifest) const;
  [[nodiscard]] FreeSpace GetFreeSpace() const;

  // When WriteManifest() or RecordVerification() was last called, by the file system's clock, in
  // Unix nanoseconds. 0 if unknown.
  [[nodiscard]] int64_t GetVerificationTime(const std::string& version) const;
  void RecordVerification(const std::string& version) const;

  // The directories may be deleted while the agent runs.
  void CreateDirectories() const { CreateDirectoryDurably(root_ / kVersionsDirectory); }

  // Keeps staged data if it is for `artifact.digest`, and returns whether there is any.
  bool ResumeOrResetStaging(const Artifact& artifact) const;

  // Keeps the directory and its digest file, to avoid creating them again for each version.
  void ClearStaging() const;

  // Flushes the staged data and renames it to `version`. An existing copy, which `current` may
  // point to, is exchanged atomically.
  void Install(const std::string& version, Manifest manifest) const;

  // Also completes a removal that a crash interrupted. Files that cannot be deleted, such as
  // another user's, stay in the trash.
  void RemoveVersions(const std::vector<std::string>& versions) const;

 private:
  [[nodiscard]] fs::path staging_path() const { return root_ / "staging"; }
  [[nodiscard]] fs::path digest_path() const { return staging_path() / "digest"; }
  [[nodiscard]] fs::path manifests_path() const { return root_ / "manifests"; }
  [[nodiscard]] fs::path trash_path() const { return root_ / "trash"; }

  void MoveToTrash(const fs::path& path) const;

  fs::path root_;
};

}  // namespace lockstep
