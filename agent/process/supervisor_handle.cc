#include "agent/process/supervisor_handle.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "agent/process/supervisor.h"
#include "common/runtime/log.h"

namespace lockstep {
namespace {

// A supervisor that outlasts this is itself stopped or hung.
constexpr Duration kSupervisorStopTimeout = kStopGracePeriod + std::chrono::seconds(2);
constexpr Duration kBlockingStopPollInterval{10};

}  // namespace

bool SupervisorHandle::IsRunning() {
  if (launcher_) {
    const std::optional<int> exit_code = launcher_->Poll();
    if (!exit_code) return true;
    launcher_.reset();
    if (*exit_code != 0) {
      std::string output = ReadFileOrEmpty(files_.supervisor_errors);
      if (output.ends_with('\n')) output.pop_back();
      ThrowFailure("the supervisor exited with {}: {}", *exit_code, output);
    }
  }
  if (supervisor_ && IsProcessRunning(*supervisor_)) return true;
  supervisor_ = ReadPidFile(files_.supervisor_pid);
  return supervisor_ && IsProcessRunning(*supervisor_);
}

void SupervisorHandle::Start(const std::string& launch_id) {
  CreateDirectoryDurably(files_.directory);
  fs::remove(files_.supervisor_errors);
  // This path works even after an upgrade has replaced the program's file.
  launcher_.emplace(std::vector<std::string>{"/proc/self/exe", std::string(kSupervisorFlag),
                                             table_directory_, std::to_string(index_), launch_id},
                    files_.supervisor_errors);
}

bool SupervisorHandle::PollStop() {
  if (IsRunning()) {
    if (launcher_) return false;
    const Instant now = std::chrono::steady_clock::now();
    if (!kill_time_) kill_time_ = now + kSupervisorStopTimeout;
    ::kill(supervisor_->pid, now < *kill_time_ ? SIGTERM : SIGKILL);
    return false;
  }
  kill_time_.reset();
  const std::optional<ProcessRecord> service = ReadPidFile(files_.service_pid);
  if (!service || ListGroupMembers(*service).empty()) return true;
  ::kill(-service->pid, SIGKILL);
  return false;
}

void SupervisorHandle::NotifyTableChange() const {
  if (supervisor_ && IsProcessRunning(*supervisor_)) ::kill(supervisor_->pid, SIGUSR1);
}

void SupervisorHandle::ResetResults() const {
  fs::remove(files_.exit_code);
  files_.RotateOutput();
}

std::optional<int> SupervisorHandle::ReadExitCode() const {
  const std::string text = ReadFileOrEmpty(files_.exit_code);
  return text.empty() ? std::nullopt : std::optional(std::atoi(text.c_str()));
}

ProcessTable RecoverProcessTable(const fs::path& table_directory) {
  ProcessTable table = ReadProcessTable(table_directory).value_or(ProcessTable());
  if (table.directory_id.empty() || table.directory_id == GetProcessDirectoryId(table_directory))
    return table;
  for (size_t index = 0; index < kInstanceCount; ++index) {
    const InstanceFiles files(table_directory, index);
    fs::remove(files.supervisor_pid);
    fs::remove(files.service_pid);
    table.entries[index].port = 0;
    for (auto& [callee, port] : table.entries[index].call_ports) port = 0;
  }
  return table;
}

void StopServiceProcesses(const fs::path& data_dir) {
  const fs::path directory = GetProcessDirectory(data_dir);
  if (std::ranges::none_of(RecoverProcessTable(directory).entries, &ProcessEntry::has_process))
    return;
  log::Info("stopping the service's processes");
  SupervisorHandle first(directory, 0);
  SupervisorHandle second(directory, 1);
  for (;; std::this_thread::sleep_for(kBlockingStopPollInterval)) {
    const bool has_first_stopped = first.PollStop();
    if (second.PollStop() && has_first_stopped) break;
  }
  WriteProcessTable(directory, {});
}

}  // namespace lockstep
