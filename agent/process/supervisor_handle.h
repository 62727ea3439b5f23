// The agent's side of one instance's supervisor, which an earlier agent may have started. No method
// waits, so the caller polls. Use it on one thread only. Destruction leaves the supervisor running.
#pragma once

#include <optional>
#include <string>

#include "agent/process/instance_files.h"
#include "agent/process/process_table.h"
#include "common/base/units.h"
#include "common/runtime/process.h"

namespace lockstep {

class SupervisorHandle {
 public:
  SupervisorHandle(fs::path table_directory, size_t index)
      : table_directory_(std::move(table_directory)),
        index_(index),
        files_(table_directory_, index) {}

  // Whether a supervisor is running or starting. Throws once if the last Start() has failed.
  bool IsRunning();

  // Requires that PollStop() has returned true, and that the table on disk has `launch_id`.
  void Start(const std::string& launch_id);

  // Stops the supervisor, and kills a process group that has none. True once both have gone.
  bool PollStop();

  void NotifyTableChange() const;

  // Discards the exit code and rotates the output, so that both describe the next process.
  void ResetResults() const;

  // nullopt unless the service has exited by itself since ResetResults().
  [[nodiscard]] std::optional<int> ReadExitCode() const;

  [[nodiscard]] const InstanceFiles& files() const { return files_; }

 private:
  const fs::path table_directory_;
  const size_t index_;
  const InstanceFiles files_;
  std::optional<Process> launcher_;
  std::optional<ProcessRecord> supervisor_;  // Cached, since its pid file may be deleted.
  std::optional<Instant> kill_time_;         // Set while the supervisor is stopping.
};

// Returns the table that an earlier agent left, or an empty one. After a reboot, and in a copy of
// the data directory, it discards the ports and the pid files. Throws if the table is corrupt.
ProcessTable RecoverProcessTable(const fs::path& table_directory);

// Stops the --exec processes of `data_dir`, if there are any. Blocks until they have gone.
void StopServiceProcesses(const fs::path& data_dir);

}  // namespace lockstep
