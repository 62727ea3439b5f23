// Blocking file system operations, including crash-safe writes and renames. Unless noted, a failure
// throws an exception that names the path.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include "common/base/error.h"

namespace lockstep {

namespace fs = std::filesystem;

// Owns a file descriptor.
class Fd {
 public:
  explicit Fd(int fd = -1) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

// The file system is full or a quota is exceeded (ENOSPC or EDQUOT).
struct DiskFullError : Error {
  using Error::Error;
};

// Throws "cannot <operation> <path>: <errno message>", as a DiskFullError if errno says so.
[[noreturn]] void ThrowFileError(std::string_view operation, const fs::path& path);

// Adds O_CLOEXEC to `flags`.
Fd OpenFile(const fs::path& path, int flags, mode_t mode = 0644);

// `path` is for error messages.
void WriteAll(const Fd& file, const fs::path& path, std::string_view bytes);
std::string ReadAll(const Fd& file, const fs::path& path, size_t max_bytes);
std::string ReadFile(const fs::path& path, size_t max_bytes);

// Empty if `path` cannot be read, as under /proc when its process has exited.
std::string ReadFileOrEmpty(const fs::path& path);

// Calls fsync on a file or directory.
void SyncPath(const fs::path& path);

// Creates a directory and any missing parents, and flushes each new directory entry.
void CreateDirectoryDurably(const fs::path& path);

// Clears the group and other permission bits. Does nothing if `path` does not exist.
void RestrictToOwner(const fs::path& path);

// CreateDirectoryDurably, then RestrictToOwner on `path` (even if it existed) but not its parents.
void CreatePrivateDirectory(const fs::path& path);

// Writes and flushes `bytes`. The file name is durable only after its directory is flushed too.
void WriteFile(const fs::path& path, std::string_view bytes, mode_t mode = 0644);

// Renames atomically, replacing any existing `to`, and flushes the directory of `to`.
void RenameDurably(const fs::path& from, const fs::path& to);

// Removes `path` recursively, including read-only directories. Does not follow symlinks.
void RemoveTree(const fs::path& path);

// Like RemoveTree, but skips entries that it cannot remove, such as another user's files. Returns
// false if anything remains.
bool TryRemoveTree(const fs::path& path);

// Replaces a leading `~` or `~USER` with that home directory, as a shell does.
std::string ExpandHome(const std::string& path);

// Replaces a file atomically and durably.
void ReplaceFile(const fs::path& path, std::string_view bytes, mode_t mode = 0644);

}  // namespace lockstep
