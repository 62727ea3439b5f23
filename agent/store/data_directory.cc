#include "agent/store/data_directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "agent/store/formats.h"
#include "common/base/error.h"
#include "common/base/files.h"
#include "common/base/identity.h"

namespace lockstep {
namespace {

std::string DescribeOwner(const std::string& service) {
  return service.empty() ? "a gateway" : "the service " + service;
}

}  // namespace

DataDirectory::DataDirectory(const fs::path& path, const std::string& service)
    : path_(path), service_(service), random_id_(GenerateRandomId()) {
  AcquireLock();
}

bool DataDirectory::RestoreIfDeleted() {
  std::error_code error;
  if (fs::exists(path_ / kPrivateDirectory / "lock", error) || error) return false;
  AcquireLock();
  return true;
}

void DataDirectory::AcquireLock() {
  const fs::path lock_path = path_ / kPrivateDirectory / "lock";
  try {
    CreatePrivateDirectory(lock_path.parent_path());
    lock_ = OpenFile(lock_path, O_RDWR | O_CREAT, 0600);
  } catch (const Error& error) {
    ThrowInvalidInput("--data-dir: {}", error.what());
  }
  if (::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) ThrowFileError("lock", lock_path);
    is_locked_by_other_ = true;
    ThrowInvalidInput("another agent (pid {}) is using the data directory {}; each needs its own",
                      ReadFile(lock_path, 100), path_.string());
  }
  struct stat status{};
  if (::ftruncate(lock_.get(), 0) != 0 || ::fstat(lock_.get(), &status) != 0)
    ThrowFileError("write", lock_path);
  WriteAll(lock_, lock_path, std::to_string(::getpid()));

  const fs::path identity_path = lock_path.parent_path() / "identity.json";
  if (!fs::exists(identity_path)) WriteIdentity(identity_path, {random_id_, service_});
  const DirectoryIdentity stored_identity = ReadIdentity(identity_path);
  if (stored_identity.service != service_) {
    ThrowInvalidInput("the data directory {} belongs to {}, not to {}; choose another --data-dir",
                      path_.string(), DescribeOwner(stored_identity.service),
                      DescribeOwner(service_));
  }
  random_id_ = stored_identity.id;
  identity_ = fmt::format("{}:{}:{}", stored_identity.id, GetHostName(), status.st_ino);
}

}  // namespace lockstep
