// Memory admission: whether a second copy of the service fits beside the one that serves. The
// estimate and the parsers are pure. A MemoryCheck blocks, so run it on a worker thread.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/runtime/hook_runner.h"

namespace lockstep {

struct ServingUsage {
  uint64_t memory_bytes = 0;  // Not reclaimable.
  uint64_t data_bytes = 0;
};

// Scales the serving copy's memory by the ratio of the data sizes, and adds 10% and 32 MiB. A copy
// that uses 2 GiB for 1 GiB of data needs about 3.3 GiB for 1.5 GiB. With an empty `serving`, the
// estimate is the data's size and that margin.
uint64_t EstimateCopyBytes(const ServingUsage& serving, uint64_t target_data_bytes);

// The arguments are the contents of /proc/self/cgroup and /proc/self/mountinfo. Returns the
// directories of the process's memory cgroups, v1 and v2, and of their visible ancestors.
std::vector<fs::path> ListCgroupDirectories(const std::string& cgroups, const std::string& mounts);

// The least of MemAvailable and of what each cgroup's limit leaves, with reclaimable cache counted
// as free. `root` is the directory that contains proc and sys. UINT64_MAX if nothing is readable.
uint64_t ReadAvailableMemory(const fs::path& root = "/");

struct MemoryQuery {
  std::vector<fs::path> target_paths;  // The data of the second copy.
  // The data and the pid file of the serving process. Both are empty without --exec.
  std::vector<fs::path> serving_paths;
  fs::path serving_pid_file;
};

// Thread-safe.
class MemoryCheck {
 public:
  // The error message completes "the node must drain, because". Does not throw.
  HookResult Run(const MemoryQuery& query);

 private:
  uint64_t GetDataBytes(const std::vector<fs::path>& paths);

  std::mutex mutex_;
  std::map<fs::path, uint64_t> data_sizes_;
};

}  // namespace lockstep
