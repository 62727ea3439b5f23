#include "common/base/files.h"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "common/base/error.h"
#include "common/base/units.h"

namespace lockstep {

Fd::~Fd() {
  if (fd_ >= 0) ::close(fd_);
}

void ThrowFileError(std::string_view operation, const fs::path& path) {
  const int error_number = errno;
  const std::string message = fmt::format("cannot {} {}: {}", operation, path.string(),
                                          std::generic_category().message(error_number));
  if (error_number == ENOSPC || error_number == EDQUOT)
    throw DiskFullError(ExitCode::kFailed, message);
  throw Error(ExitCode::kFailed, message);
}

Fd OpenFile(const fs::path& path, int flags, mode_t mode) {
  Fd file(::open(path.c_str(), flags | O_CLOEXEC, mode));
  if (!file) ThrowFileError("open", path);
  return file;
}

void WriteAll(const Fd& file, const fs::path& path, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::write(file.get(), bytes.data(), bytes.size()));
    if (count < 0) ThrowFileError("write", path);
    bytes.remove_prefix(count);
  }
}

std::string ReadAll(const Fd& file, const fs::path& path, size_t max_bytes) {
  std::string bytes;
  if (struct stat status{}; ::fstat(file.get(), &status) == 0) {
    bytes.reserve(std::min<size_t>(status.st_size, max_bytes));
  }
  std::array<char, 16384> buffer;
  while (const ssize_t count =
             TEMP_FAILURE_RETRY(::read(file.get(), buffer.data(), buffer.size()))) {
    if (count < 0) ThrowFileError("read", path);
    bytes.append(buffer.data(), count);
    if (bytes.size() > max_bytes) {
      ThrowFailure("{} is larger than the limit of {}", path.string(), FormatBytes(max_bytes));
    }
  }
  return bytes;
}

std::string ReadFile(const fs::path& path, size_t max_bytes) {
  return ReadAll(OpenFile(path, O_RDONLY), path, max_bytes);
}

std::string ReadFileOrEmpty(const fs::path& path) try {
  return ReadFile(path, SIZE_MAX);
} catch (const Error&) {
  return "";
}

void SyncPath(const fs::path& path) {
  if (::fsync(OpenFile(path, O_RDONLY).get()) != 0) ThrowFileError("flush", path);
}

void CreateDirectoryDurably(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return;
  const fs::path parent = fs::absolute(path).parent_path();
  CreateDirectoryDurably(parent);
  if (::mkdir(path.c_str(), 0755) != 0 && (errno != EEXIST || !fs::is_directory(path))) {
    ThrowFileError("create the directory", path);
  }
  SyncPath(parent);
}

void RestrictToOwner(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || (status.st_mode & (S_IRWXG | S_IRWXO)) == 0) return;
  if (::chmod(path.c_str(), status.st_mode & S_IRWXU) != 0) ThrowFileError("set the mode of", path);
}

void CreatePrivateDirectory(const fs::path& path) {
  CreateDirectoryDurably(path);
  RestrictToOwner(path);
}

void WriteFile(const fs::path& path, std::string_view bytes, mode_t mode) {
  const Fd file = OpenFile(path, O_WRONLY | O_CREAT | O_TRUNC, mode);
  WriteAll(file, path, bytes);
  if (::fdatasync(file.get()) != 0) ThrowFileError("flush", path);
}

void RenameDurably(const fs::path& from, const fs::path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) ThrowFileError("replace", to);
  SyncPath(to.parent_path());
}

void RemoveTree(const fs::path& path) {
  // The second attempt throws an exception with the cause.
  if (!TryRemoveTree(path)) fs::remove_all(path);
}

bool TryRemoveTree(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(fs::symlink_status(path, error))) {
    ::chmod(path.c_str(), S_IRWXU);
    for (fs::directory_iterator iterator(path, error), end; !error && iterator != end;
         iterator.increment(error)) {
      TryRemoveTree(iterator->path());
    }
  }
  fs::remove(path, error);
  return !error;
}

std::string ExpandHome(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, end - 1);
  if (const char* const home = std::getenv("HOME"); user.empty() && home && *home)
    return home + path.substr(end);
  const passwd* const account = user.empty() ? ::getpwuid(::getuid()) : ::getpwnam(user.c_str());
  return account ? account->pw_dir + path.substr(end) : path;
}

void ReplaceFile(const fs::path& path, std::string_view bytes, mode_t mode) {
  const fs::path temporary_path = path.string() + ".new";
  WriteFile(temporary_path, bytes, mode);
  RenameDurably(temporary_path, path);
}

}  // namespace lockstep
