// Owns a child process, which has its own process group and inherits no file descriptors, signal
// mask or signal dispositions. The constructor throws Error if the child cannot be started.
// Also identifies the processes that an earlier run started, by their pid files. Those functions
// throw if this process has no descriptor left.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/base/files.h"

namespace lockstep {

// Both ends have O_CLOEXEC and `flags`. The constructor throws Error on failure.
struct Pipe {
  explicit Pipe(int flags);
  Fd reader;
  Fd writer;
};

class Process {
 public:
  // Searches PATH for argv[0]. Appends standard output and error to `output_path`. `environment`
  // adds to and overrides this process's environment.
  Process(const std::vector<std::string>& argv, const fs::path& output_path,
          const std::map<std::string, std::string>& environment = {});
  Process(const std::vector<std::string>& argv, const Fd& output_file,
          const std::map<std::string, std::string>& environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  // Kills the process group if the child is still running. Otherwise its descendants keep running.
  ~Process();

  // Both return the exit code, or 128 plus the terminating signal. Only the destructor reaps the
  // child, so its pid cannot be reused, and one thread may wait while another signals.
  [[nodiscard]] int Wait() const;
  [[nodiscard]] std::optional<int> Poll() const;

  void SignalGroup(int signal) const;
  [[nodiscard]] pid_t pid() const { return pid_; }

 private:
  [[nodiscard]] std::optional<int> GetExitCode(int flags) const;

  pid_t pid_ = 0;
};

// From /proc/PID/stat. The start time and boot id distinguish a later process with the same pid.
struct ProcessRecord {
  pid_t pid = 0;
  pid_t session = 0;
  uint64_t start_ticks = 0;
  bool has_exited = false;  // It is a zombie, and has no thread left.
  std::string boot_id;
};

// Shell commands that write the shell's own pid file to $1. A script that runs them before its exec
// can be found after any crash of its parent.
inline constexpr const char* kWritePidFileScript =
    R"(read -r stat </proc/$$/stat; read -r boot </proc/sys/kernel/random/boot_id; )"
    R"(printf '%s\n%s\n' "$stat" "$boot" >"$1")";

std::string ReadBootId();
void WritePidFile(const fs::path& path, pid_t pid);

// Returns nullopt if the file is missing or malformed.
std::optional<ProcessRecord> ReadPidFile(const fs::path& path);

// Returns nullopt if there is no such process.
std::optional<ProcessRecord> ReadProcessRecord(pid_t pid);
bool IsProcessRunning(const ProcessRecord& process);

// Returns the running members of the group that `leader` created, even if `leader` has exited.
std::vector<pid_t> ListGroupMembers(const ProcessRecord& leader);

}  // namespace lockstep
