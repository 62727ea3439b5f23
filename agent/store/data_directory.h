// Holds an exclusive flock on the data directory for the life of the object, and provides the
// directory's identity.
#pragma once

#include <string>

#include "common/base/files.h"

namespace lockstep {

// The agent's own subdirectory of the data directory. It is not a valid dataset name.
inline constexpr const char* kPrivateDirectory = ".lockstep";

class DataDirectory {
 public:
  // Creates the directory if needed. Throws if a running agent has locked it, or if it belongs to
  // another service.
  DataDirectory(const fs::path& path, const std::string& service);

  // Stable across restarts, and different for a copy of the directory or a clone of the machine.
  [[nodiscard]] const std::string& identity() const { return identity_; }

  // Creates and locks the directory again if it has been deleted. Returns whether it had been.
  bool RestoreIfDeleted();

  // Another agent has locked the directory since it was deleted.
  [[nodiscard]] bool is_locked_by_other() const { return is_locked_by_other_; }

 private:
  void AcquireLock();

  const fs::path path_;
  const std::string service_;
  std::string random_id_;
  Fd lock_;
  bool is_locked_by_other_ = false;
  std::string identity_;
};

}  // namespace lockstep
