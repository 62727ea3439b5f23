#include "common/runtime/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>

#include "common/base/text.h"

namespace lockstep {
namespace {

std::vector<char*> ToCStringArray(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> MergeEnvironment(const std::map<std::string, std::string>& overrides) {
  std::vector<std::string> merged;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!overrides.contains(text.substr(0, text.find('=')))) merged.push_back(text);
  }
  for (const auto& [name, value] : overrides) merged.emplace_back(name).append("=").append(value);
  return merged;
}

// Returns "" if the file is missing or forbidden, but not for lack of a descriptor: a running
// process would then appear to have exited.
std::string ReadProcessFile(const fs::path& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && (errno == EMFILE || errno == ENFILE)) ThrowFileError("open", path);
  try {
    return file ? ReadAll(file, path, SIZE_MAX) : "";
  } catch (const Error&) {
    return "";
  }
}

std::string ReadProcessStat(pid_t pid) {
  return ReadProcessFile(fmt::format("/proc/{}/stat", pid));
}

// `text` is the content of /proc/PID/stat, optionally followed by a line with the boot id.
std::optional<ProcessRecord> ParseProcessRecord(const std::string& text) {
  // Counted from the end of the program's name, which may contain any character.
  enum Field { kState = 1, kSession = 4, kThreadCount = 18, kStartTime = 20 };
  const std::vector<std::string> lines = Split(text.substr(text.rfind(')') + 1), '\n');
  if (lines.size() < 2) return std::nullopt;
  const std::vector<std::string> fields = Split(lines[0], ' ');
  const pid_t pid = std::atoi(text.c_str());
  if (pid <= 1 || fields.size() <= kStartTime) return std::nullopt;
  return ProcessRecord{.pid = pid,
                       .session = std::atoi(fields[kSession].c_str()),
                       .start_ticks = std::strtoull(fields[kStartTime].c_str(), nullptr, 10),
                       .has_exited = (fields[kState] == "Z" || fields[kState] == "X") &&
                                     std::atoi(fields[kThreadCount].c_str()) <= 1,
                       .boot_id = lines[1]};
}

}  // namespace

Pipe::Pipe(int flags) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), flags | O_CLOEXEC) != 0) ThrowFileError("create", "a pipe");
  reader = Fd(ends[0]);
  writer = Fd(ends[1]);
}

Process::Process(const std::vector<std::string>& argv, const fs::path& output_path,
                 const std::map<std::string, std::string>& environment)
    : Process(argv, OpenFile(output_path, O_WRONLY | O_CREAT | O_APPEND, 0600), environment) {}

Process::Process(const std::vector<std::string>& argv, const Fd& output_file,
                 const std::map<std::string, std::string>& environment) {
  const std::vector<std::string> variables = MergeEnvironment(environment);

  posix_spawn_file_actions_t file_actions;
  posix_spawn_file_actions_init(&file_actions);
  posix_spawn_file_actions_adddup2(&file_actions, output_file.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&file_actions, output_file.get(), STDERR_FILENO);
  posix_spawn_file_actions_addopen(&file_actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  // The ZooKeeper client opens its socket without close-on-exec.
  posix_spawn_file_actions_addclosefrom_np(&file_actions, STDERR_FILENO + 1);

  sigset_t all_signals;
  sigset_t no_signals;
  sigfillset(&all_signals);
  sigemptyset(&no_signals);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all_signals);
  posix_spawnattr_setsigmask(&attributes, &no_signals);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);

  const int error = posix_spawnp(&pid_, argv.front().c_str(), &file_actions, &attributes,
                                 ToCStringArray(argv).data(), ToCStringArray(variables).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&file_actions);
  if (error != 0) {
    errno = error;
    ThrowFileError("run", argv.front());
  }
}

Process::~Process() {
  if (!Poll()) SignalGroup(SIGKILL);
  TEMP_FAILURE_RETRY(::waitpid(pid_, nullptr, 0));
}

int Process::Wait() const { return GetExitCode(0).value_or(-1); }

std::optional<int> Process::Poll() const { return GetExitCode(WNOHANG); }

void Process::SignalGroup(int signal) const { ::kill(-pid_, signal); }

std::optional<int> Process::GetExitCode(int flags) const {
  siginfo_t info{};
  TEMP_FAILURE_RETRY(::waitid(P_PID, pid_, &info, WEXITED | WNOWAIT | flags));
  if (info.si_pid == 0) return std::nullopt;
  return info.si_code == CLD_EXITED ? info.si_status : 128 + info.si_status;
}

std::string ReadBootId() {
  const std::string text = ReadProcessFile("/proc/sys/kernel/random/boot_id");
  return text.substr(0, text.find('\n'));
}

void WritePidFile(const fs::path& path, pid_t pid) {
  WriteAll(OpenFile(path, O_WRONLY | O_CREAT | O_TRUNC), path,
           ReadProcessStat(pid) + ReadBootId() + "\n");
}

std::optional<ProcessRecord> ReadPidFile(const fs::path& path) {
  return ParseProcessRecord(ReadProcessFile(path));
}

std::optional<ProcessRecord> ReadProcessRecord(pid_t pid) {
  return ParseProcessRecord(ReadProcessStat(pid) + ReadBootId());
}

bool IsProcessRunning(const ProcessRecord& process) {
  const std::optional<ProcessRecord> current = ReadProcessRecord(process.pid);
  return current && !current->has_exited && current->start_ticks == process.start_ticks &&
         current->boot_id == process.boot_id;
}

std::vector<pid_t> ListGroupMembers(const ProcessRecord& leader) {
  // A pid is reused only after its group has emptied. A later group of that number has another
  // leader or, once that has exited too, is in another session.
  const std::optional<ProcessRecord> current = ReadProcessRecord(leader.pid);
  if (leader.boot_id != ReadBootId() || (current && current->start_ticks != leader.start_ticks) ||
      ::kill(-leader.pid, 0) != 0)
    return {};
  std::vector<pid_t> members;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc")) {
    const pid_t pid = std::atoi(entry.path().filename().c_str());
    if (pid <= 1 || ::getpgid(pid) != leader.pid) continue;
    const std::optional<ProcessRecord> member = ReadProcessRecord(pid);
    if (member && member->session == leader.session && !member->has_exited) members.push_back(pid);
  }
  return members;
}

}  // namespace lockstep
