#include "agent/store/version_directory.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "common/artifact/file_tree.h"
#include "common/artifact/manifest_file.h"
#include "common/base/files.h"
#include "common/base/identity.h"
#include "common/routing/names.h"
#include "common/runtime/log.h"

namespace lockstep {
namespace {

constexpr uint64_t kMaxReservedBytes = uint64_t{256} << 20;

// For files whose loss in a power failure costs only time. Truncating first would free the file's
// block, and make ext4 flush it immediately.
void WriteUnflushed(const fs::path& path, std::string_view bytes) {
  const Fd file = OpenFile(path, O_WRONLY | O_CREAT, 0600);
  WriteAll(file, path, bytes);
  if (::ftruncate(file.get(), static_cast<off_t>(bytes.size())) != 0) ThrowFileError("write", path);
}

}  // namespace

fs::path VersionDirectory::GetVersionPath(const std::string& version) const {
  return root_ / kVersionsDirectory / CheckVersion(version);
}

std::vector<std::string> VersionDirectory::ListVersions() const {
  std::vector<std::pair<fs::file_time_type, std::string>> versions_by_time;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(root_ / kVersionsDirectory, ignored)) {
    const std::string name = entry.path().filename();
    if (IsValidVersion(name))
      versions_by_time.emplace_back(fs::last_write_time(manifests_path() / name, ignored), name);
  }
  std::ranges::sort(versions_by_time, std::greater());
  return versions_by_time | std::views::values | std::ranges::to<std::vector>();
}

std::optional<Manifest> VersionDirectory::ReadManifest(const std::string& version) const {
  try {
    return DecodeManifestFile(
               ReadFile(manifests_path() / version, kManifestHeaderBytes + kMaxManifestBytes))
        .manifest;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void VersionDirectory::WriteManifest(const std::string& version, Manifest manifest) const {
  try {
    CreatePrivateDirectory(manifests_path());
    WriteUnflushed(manifests_path() / version,
                   EncodeManifestFile({.manifest = std::move(manifest)}));
  } catch (const DiskFullError&) {
    // A stale manifest would make the version look corrupt.
    std::error_code ignored;
    fs::remove(manifests_path() / version, ignored);
    // A full disk must not block a rollback. The next fetch will reuse less data.
  }
}

int64_t VersionDirectory::GetVerificationTime(const std::string& version) const {
  struct stat status{};
  if (::stat((manifests_path() / version).c_str(), &status) != 0) return 0;
  return ToNanoseconds(status.st_mtim);
}

void VersionDirectory::RecordVerification(const std::string& version) const {
  ::utimensat(AT_FDCWD, (manifests_path() / version).c_str(), nullptr, 0);
}

FreeSpace VersionDirectory::GetFreeSpace() const {
  struct statvfs disk{};
  if (::statvfs(root_.c_str(), &disk) != 0) ThrowFileError("measure", root_);
  return {disk.f_bavail * disk.f_frsize, disk.f_files == 0 ? UINT64_MAX : disk.f_favail,
          std::min(kMaxReservedBytes, disk.f_blocks * disk.f_frsize / 100)};
}

bool VersionDirectory::ResumeOrResetStaging(const Artifact& artifact) const {
  std::error_code ignored;
  if (fs::file_size(digest_path(), ignored) == artifact.digest.size() &&
      ReadFile(digest_path(), artifact.digest.size()) == artifact.digest) {
    return fs::exists(staging_data_path()) || fs::exists(download_path());
  }
  ClearStaging();
  CreateWritableDirectory(staging_path());
  WriteUnflushed(digest_path(), artifact.digest);
  return false;
}

void VersionDirectory::ClearStaging() const {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(staging_path(), ignored)) {
    if (entry.path() != digest_path() && !TryRemoveTree(entry.path())) MoveToTrash(entry.path());
  }
}

void VersionDirectory::Install(const std::string& version, Manifest manifest) const {
  try {
    FlushTree(staging_data_path(), manifest);
  } catch (const Error&) {
    // After a failed flush, the page cache may differ from the disk.
    ClearStaging();
    throw;
  }
  const fs::path destination = GetVersionPath(version);
  WriteManifest(version, std::move(manifest));
  if (::renameat2(AT_FDCWD, staging_data_path().c_str(), AT_FDCWD, destination.c_str(),
                  fs::exists(fs::symlink_status(destination)) ? RENAME_EXCHANGE : 0) != 0) {
    ThrowFileError("install", destination);
  }
  SyncPath(destination.parent_path());
  ClearStaging();
}

void VersionDirectory::MoveToTrash(const fs::path& path) const {
  // Creating the directory would need free space, so an absent one is made by the rename.
  RenameDurably(path, fs::exists(trash_path()) ? trash_path() / GenerateRandomId() : trash_path());
}

void VersionDirectory::RemoveVersions(const std::vector<std::string>& versions) const {
  bool is_trash_empty = TryRemoveTree(trash_path());
  for (const std::string& version : versions) {
    MoveToTrash(GetVersionPath(version));
    is_trash_empty = TryRemoveTree(trash_path());
  }
  if (!is_trash_empty && !versions.empty()) {
    log::Warn({.dataset = root_.filename()},
              "{} has files that this user may not remove; delete it to free their space",
              trash_path().string());
  }
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(manifests_path(), ignored)) {
    if (!fs::exists(root_ / kVersionsDirectory / entry.path().filename())) RemoveTree(entry.path());
  }
}

}  // namespace lockstep
