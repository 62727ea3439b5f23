#include "agent/process/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <experimental/scope>
#include <fstream>

#include "agent/process/instance_files.h"
#include "agent/process/ports.h"
#include "agent/process/process_table.h"
#include "common/runtime/process.h"

namespace lockstep {
namespace {

using SupervisorClock = std::chrono::steady_clock;

constexpr Duration kTableReadInterval = std::chrono::seconds(1);
constexpr Duration kGroupPollInterval{10};
constexpr Duration kMinRestartDelay{100};
// A run that lasts this long also resets the delay.
constexpr Duration kMaxRestartDelay = std::chrono::seconds(10);
constexpr size_t kPipeCapacityBytes = 1 << 16;
constexpr int kStandbyOomScore = 1000;  // The kernel's maximum.

// The agent's credentials, and its channel to systemd.
constexpr std::array kAgentOnlyVariables{
    "AWS_ACCESS_KEY_ID",    "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "LOCKSTEP_ZK_AUTH_FILE",
    "LOCKSTEP_ZK_TLS_CERT", "LOCKSTEP_ZK_TLS_KEY",   "NOTIFY_SOCKET"};

// Needs no privilege for a score at or above the inherited one. Ignores a process that has exited.
void SetOomScore(pid_t pid, int score) {
  std::ofstream(fmt::format("/proc/{}/oom_score_adj", pid)) << score;
}

Fd OpenSignalFd() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2})
    sigaddset(&signals, signal);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  Fd file(::signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!file) ThrowFileError("create", "a signalfd");
  return file;
}

// Once the constructor has returned, no file error ends it: the service must survive a full disk.
class Supervisor {
 public:
  Supervisor(fs::path table_directory, size_t index, std::string launch_id)
      : table_directory_(std::move(table_directory)),
        index_(index),
        launch_id_(std::move(launch_id)),
        files_(table_directory_, index) {
    // In this order, an agent that stops the instance finds the pid or has changed the table.
    WritePidFile(files_.supervisor_pid, ::getpid());
    table_ = ReadProcessTable(table_directory_).value_or(ProcessTable());
    is_stopping_ = entry().launch_id != launch_id_;
    port_lock_ = LockPort(entry().port, PortHolder::kSupervisor);
  }

  void Run() {
    Duration delay = kMinRestartDelay;
    while (!is_stopping_) {
      const Instant start_time = SupervisorClock::now();
      RunService();
      if (SupervisorClock::now() - start_time >= kMaxRestartDelay) delay = kMinRestartDelay;
      const Instant restart_time = SupervisorClock::now() + delay;
      while (!is_stopping_ && SupervisorClock::now() < restart_time)
        HandleEvents(std::chrono::ceil<Duration>(restart_time - SupervisorClock::now()));
      delay = std::min(2 * delay, kMaxRestartDelay);
    }
  }

 private:
  [[nodiscard]] const ProcessEntry& entry() const { return table_.entries[index_]; }
  [[nodiscard]] int GetOomScore() const {
    return entry().is_standby ? kStandbyOomScore : own_oom_score_;
  }

  // Returns once the service's whole group has gone.
  void RunService() {
    try {
      StartService();
    } catch (const std::exception& error) {
      return AppendOutput(fmt::format("lockstep-agent: {}\n", error.what()));
    }
    while (!is_stopping_ && !service_->Poll()) HandleEvents(kTableReadInterval);
    const std::optional<int> exit_code = service_->Poll();
    if (!exit_code) service_->SignalGroup(SIGTERM);
    // After a crash, the rest of the group may hold the port that the next process needs.
    const Instant kill_time = SupervisorClock::now() + (exit_code ? Duration() : kStopGracePeriod);
    while (!service_->Poll() || !ListServicePids().empty()) {
      if (SupervisorClock::now() >= kill_time) service_->SignalGroup(SIGKILL);
      HandleEvents(kGroupPollInterval);
    }
    service_.reset();
    CopyOutput();
    if (!exit_code || is_stopping_) return;
    AppendOutput(fmt::format("lockstep-agent: the service exited with {}\n", *exit_code));
    std::ofstream(files_.exit_code) << *exit_code;
  }

  void StartService() {
    // The service inherits the score, so it has it before it allocates memory.
    SetOomScore(::getpid(), GetOomScore());
    const std::experimental::scope_exit restore([&] { SetOomScore(::getpid(), own_oom_score_); });
    const std::string script = fmt::format(R"({}; exec /bin/sh -c "$2")", kWritePidFileScript);
    // Opening the pipe by its path gives the service a blocking descriptor.
    service_.emplace(
        std::vector<std::string>{"/bin/sh", "-c", script, "sh", files_.service_pid, table_.command},
        fmt::format("/proc/self/fd/{}", output_pipe_.writer.get()), entry().environment);
  }

  [[nodiscard]] std::vector<pid_t> ListServicePids() const {
    const std::optional<ProcessRecord> leader =
        service_ ? ReadProcessRecord(service_->pid()) : std::nullopt;
    return leader ? ListGroupMembers(*leader) : std::vector<pid_t>();
  }

  // Waits up to `timeout` for output or a signal.
  void HandleEvents(Duration timeout) {
    std::array sources{pollfd{signals_.get(), POLLIN}, pollfd{output_pipe_.reader.get(), POLLIN}};
    ::poll(sources.data(), sources.size(),
           static_cast<int>(std::clamp(timeout, Duration(), kTableReadInterval).count()));
    CopyOutput();
    for (signalfd_siginfo info{}; ::read(signals_.get(), &info, sizeof(info)) > 0;) {
      if (info.ssi_signo == SIGTERM || info.ssi_signo == SIGINT) is_stopping_ = true;
      if (info.ssi_signo == SIGUSR1) next_table_read_time_ = {};
    }
    if (is_stopping_ || SupervisorClock::now() < next_table_read_time_) return;
    next_table_read_time_ = SupervisorClock::now() + kTableReadInterval;
    try {
      ApplyTable();
    } catch (const std::exception&) {
      // The last table that was read stays in effect.
    }
  }

  void ApplyTable() {
    std::optional<ProcessTable> table = ReadProcessTable(table_directory_);
    if (!table) return;
    is_stopping_ = table->entries[index_].launch_id != launch_id_;
    if (is_stopping_) return;
    const int previous_score = GetOomScore();
    table_ = *std::move(table);
    if (GetOomScore() != previous_score) {
      for (const pid_t pid : ListServicePids()) SetOomScore(pid, GetOomScore());
    }
    if (fs::exists(files_.supervisor_pid)) return;
    // The data directory was deleted, and the agent has written the table again.
    fs::create_directory(files_.directory);
    WritePidFile(files_.supervisor_pid, ::getpid());
    if (service_) WritePidFile(files_.service_pid, service_->pid());
  }

  void CopyOutput() {
    std::array<char, kPipeCapacityBytes> buffer;
    const ssize_t count = ::read(output_pipe_.reader.get(), buffer.data(), buffer.size());
    if (count > 0) AppendOutput({buffer.data(), static_cast<size_t>(count)});
  }

  // Opens the file each time, since it may have been deleted. Discards what it cannot write.
  void AppendOutput(std::string_view bytes) const {
    std::error_code error;
    const uintmax_t size = fs::file_size(files_.output, error);
    if (!error && size + bytes.size() > kMaxOutputFileBytes) files_.RotateOutput();
    std::ofstream(files_.output, std::ios::app) << bytes;
  }

  const fs::path table_directory_;
  const size_t index_;
  const std::string launch_id_;
  const InstanceFiles files_;
  const int own_oom_score_ = std::atoi(ReadFileOrEmpty("/proc/self/oom_score_adj").c_str());
  const Fd signals_ = OpenSignalFd();
  const Pipe output_pipe_{O_NONBLOCK};
  ProcessTable table_;
  Fd port_lock_;
  std::optional<Process> service_;
  Instant next_table_read_time_;
  bool is_stopping_ = false;
};

}  // namespace

ExitCode RunSupervisor(std::span<char* const> arguments) {
  if (arguments.size() != 3) ThrowInvalidInput("{} is only for the agent's use", kSupervisorFlag);
  const fs::path table_directory = arguments[0];
  const auto index = static_cast<size_t>(ParseInteger(arguments[1], 0, kInstanceCount - 1));
  const Fd lock = OpenFile(InstanceFiles(table_directory, index).lock, O_RDWR | O_CREAT, 0600);
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) return ExitCode::kSuccess;
    ThrowFileError("lock an instance in", table_directory);
  }

  Pipe startup_pipe(0);  // The child closes it once it has started, or writes its error.
  const pid_t child = ::fork();
  if (child < 0) ThrowFileError("fork", "the supervisor");
  if (child > 0) {
    startup_pipe.writer = Fd();
    const std::string error_message = ReadAll(startup_pipe.reader, "a pipe", kPipeCapacityBytes);
    if (!error_message.empty()) ThrowFailure("{}", error_message);
    return ExitCode::kSuccess;
  }
  ::setsid();
  ::prctl(PR_SET_NAME, "lockstep-exec");
  for (const char* variable : kAgentOnlyVariables) ::unsetenv(variable);
  std::optional<Supervisor> supervisor;
  try {
    supervisor.emplace(table_directory, index, arguments[2]);
  } catch (const std::exception& error) {
    WriteAll(startup_pipe.writer, "a pipe", error.what());
    return ExitCode::kFailed;
  }
  startup_pipe.writer = Fd();
  supervisor->Run();
  return ExitCode::kSuccess;
}

}  // namespace lockstep
