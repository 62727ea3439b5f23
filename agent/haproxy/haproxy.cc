#include "agent/haproxy/haproxy.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <utility>

#include "agent/haproxy/haproxy_config.h"
#include "agent/haproxy/layout.h"
#include "common/base/error.h"
#include "common/base/files.h"
#include "common/base/text.h"
#include "common/runtime/log.h"
#include "common/runtime/process.h"

namespace lockstep {
namespace {

constexpr timeval kAdminResponseTimeout{.tv_sec = 5};
constexpr int kStopTimeoutMs = 10'000;
constexpr size_t kMaxCommandLineBytes = 8000;  // Half of HAProxy's buffer.
constexpr size_t kMaxAdminResponseBytes = size_t{256} << 20;

// Holds a hard link to each predecessor's admin socket, named by its process id.
constexpr const char* kPredecessorsDirectory = "predecessors";

// The running daemon's configuration, and the new one, which is renamed once its daemon starts.
constexpr const char* kConfigFile = "haproxy.cfg";
constexpr const char* kNewConfigFile = "haproxy.cfg.new";

// This long after the replacement, a predecessor closes its idle connections.
constexpr std::chrono::seconds kPredecessorIdleTimeout{2};

// A predecessor that is still running this long after SIGUSR1 is assumed to have a request.
constexpr std::chrono::milliseconds kIdleExitTimeout{100};

// Whether `alerts` report a bind conflict with a listener of `config`, as between 127.0.0.1:80 and
// 0.0.0.0:80.
bool IsPortConflict(const std::string& alerts, const std::string& config) {
  constexpr std::string_view kBind = "  bind ";
  const auto is_conflict = [&](const std::string& line) {
    const size_t colon = line.rfind(':');
    if (!line.starts_with(kBind) || colon == std::string::npos) return false;
    const std::string host = line.substr(kBind.size(), colon - kBind.size());
    const std::string port = line.substr(colon) + "]";
    if (host == "0.0.0.0" || host == "::") return alerts.contains(port);
    return std::ranges::any_of(
        std::array{host, std::string("0.0.0.0"), std::string("::")},
        [&](const std::string& other) { return alerts.contains("[" + other + port); });
  };
  return alerts.contains(std::generic_category().message(EADDRINUSE)) &&
         std::ranges::any_of(Split(config, '\n'), is_conflict);
}

// Whether an agent runs on the data directory that has `proxy_directory`.
bool HasAgent(const fs::path& proxy_directory) {
  const Fd lock(::open((proxy_directory / "../lock").c_str(), O_RDONLY | O_CLOEXEC));
  return lock && ::flock(lock.get(), LOCK_SH | LOCK_NB) != 0;
}

// From `show stat`: a line of column names, then a line of CSV for each server and backend.
// Those end with a comma, unlike the responses that follow them.
void ReadStatistics(const std::vector<std::string>& lines, ProxyState& state) {
  const std::vector<std::string> columns = Split(lines.front(), ',');
  const auto find_column = [&](const char* name) {
    const auto found = std::ranges::find(columns, name);
    if (found == columns.end()) ThrowFailure("HAProxy's statistics have no column {}", name);
    return found - columns.begin();
  };
  const auto [queued_column, current_column, status_column, weight_column, changed_column] =
      std::array{find_column("qcur"), find_column("scur"), find_column("status"),
                 find_column("uweight"), find_column("lastchg")};
  // These count a client's abort, a broken or late response, and the end of a tunnel, whose final
  // status is 101. A backend's counters, unlike a server's, survive `del server`.
  const std::array abort_columns{find_column("cli_abrt"), find_column("srv_abrt"),
                                 find_column("eresp"), find_column("hrsp_1xx")};
  for (auto line = lines.begin() + 1; line != lines.end() && line->ends_with(','); ++line) {
    const std::vector<std::string> cells = Split(*line, ',');
    if (cells.at(0).starts_with(layout::kRetryBackendPrefix)) continue;
    if (cells.at(1) == "BACKEND" || cells.at(1) == layout::kRefusalServer) {
      if (!layout::IsGateBackend(cells.at(0))) continue;
      // The backend's totals include refused requests, which the service has not seen.
      const int sign = cells.at(1) == "BACKEND" ? 1 : -1;
      state.gate.request_count += sign * std::stoi(cells.at(current_column));
      for (const auto index : abort_columns)
        state.gate.abort_count += sign * std::atoll(cells.at(index).c_str());
      continue;
    }
    state.servers[{cells.at(0), cells.at(1)}] = {
        .enabled = !cells.at(status_column).starts_with("MAINT"),
        .weight = std::stoi(cells.at(weight_column)),
        .request_count = std::stoi(cells.at(queued_column)) + std::stoi(cells.at(current_column)),
        .seconds_unchanged = std::atoll(cells.at(changed_column).c_str())};
  }
}

Fd OpenPidfd(int pid) { return Fd(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0))); }

void SignalPidfd(const Fd& process, int signal) {
  ::syscall(SYS_pidfd_send_signal, process.get(), signal, nullptr, 0);
}

// Returns whether `process` has exited within `timeout_ms`. True if it is not a valid descriptor.
bool WaitForPidfd(const Fd& process, int timeout_ms) {
  pollfd exited{process.get(), POLLIN, 0};
  return !process || TEMP_FAILURE_RETRY(::poll(&exited, 1, timeout_ms)) > 0;
}

void KillPidfd(const Fd& process, const fs::path& location) {
  SignalPidfd(process, SIGKILL);
  if (!WaitForPidfd(process, kStopTimeoutMs))
    ThrowFailure("the HAProxy at {} did not exit after SIGKILL", location.string());
}

// Returns an invalid descriptor if nothing listens or nothing accepts; errno distinguishes them.
Fd ConnectAdminSocket(const fs::path& path) {
  // Connects through a directory descriptor, because a socket path is limited to 107 bytes.
  const Fd directory(::open(path.parent_path().c_str(), O_PATH | O_CLOEXEC));
  if (!directory && errno != ENOENT) ThrowFileError("reach HAProxy at", path);
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format_to(address.sun_path, "/proc/self/fd/{}/{}", directory.get(),
                 path.filename().string());
  Fd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!socket) ThrowFileError("reach HAProxy at", path);
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    ::setsockopt(socket.get(), SOL_SOCKET, option, &kAdminResponseTimeout,
                 sizeof(kAdminResponseTimeout));
  }
  if (::connect(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0)
    return socket;
  if (errno != ENOENT && errno != ECONNREFUSED && errno != EAGAIN)
    ThrowFileError("reach HAProxy at", path);
  return Fd();
}

Fd SendAdminCommand(const fs::path& path, const std::string& line) {
  Fd socket = ConnectAdminSocket(path);
  if (!socket) ThrowFileError("reach HAProxy at", path);
  WriteAll(socket, path, line + "\n");
  return socket;
}

// Sends `commands` to the admin socket at `path`, and returns the concatenated responses.
std::string RunAdminCommands(const fs::path& path, const std::vector<std::string>& commands) {
  std::string responses;
  for (auto next = commands.begin(); next != commands.end();) {
    // In 2.6, `set var` needs this mode.
    std::string line = "experimental-mode on;" + *next++;
    while (next != commands.end() && line.size() + next->size() < kMaxCommandLineBytes)
      line += ";" + *next++;
    const Fd socket = SendAdminCommand(path, line);
    responses += WithErrorContext("HAProxy does not respond",
                                  [&] { return ReadAll(socket, path, kMaxAdminResponseBytes); });
  }
  return responses;
}

ProxyState ReadProcessState(const fs::path& socket_path,
                            const std::vector<std::string>& variables) {
  std::vector<std::string> commands{"show stat -1 6 -1",
                                    fmt::format("get var {}", layout::kMissedDeadlineVariable)};
  for (const std::string& name : variables) commands.push_back("get var " + name);
  std::vector<std::string> lines = Split(RunAdminCommands(socket_path, commands), '\n');
  std::erase(lines, "");
  if (lines.empty()) ThrowFailure("HAProxy returned an empty response");
  ProxyState state;
  ReadStatistics(lines, state);
  // From `get var`: "proc.open: type=str value=<yes>".
  for (const std::string& line : lines) {
    const size_t value_start = line.find('<');
    if (!line.starts_with("proc.") || value_start == std::string::npos) continue;
    state.variables[line.substr(0, line.find(':'))] =
        line.substr(value_start + 1, line.size() - value_start - 2);
  }
  // Adds the time of the last missed gRPC deadline, so that a new one changes `abort_count`.
  // Callers only compare it for equality.
  if (const auto deadline = state.variables.extract(layout::kMissedDeadlineVariable))
    state.gate.abort_count += std::stoll(deadline.mapped());
  return state;
}

}  // namespace

// SIGUSR1 alone is not a graceful stop. It closes keep-alive connections that are between two
// requests, and the configuration of release 0.1.0 answers 503 to every request that is routed
// after it. So the public frontends are shut down first. That leaves the backends working, and
// ends each connection at its next response, with `Connection: close` or GOAWAY.
class Haproxy::Predecessor {
 public:
  // Sets `aborted` whenever the gate may have had an abort.
  Predecessor(fs::path socket_path, Fd process, bool& aborted)
      : socket_path_(std::move(socket_path)), process_(std::move(process)), aborted_(aborted) {}

  // For a daemon that stays in use, before its first Drain().
  Fd Release() && { return std::move(process_); }

  [[nodiscard]] int GetRequestCount() const { return gate_.request_count; }

  // Advances the shutdown. Returns true once the process has exited.
  bool Drain(std::optional<Duration> timeout) {
    if (WaitForExit(0)) return true;
    const auto elapsed = std::chrono::steady_clock::now() - replaced_at_;
    // A request can begin until the idle connections close, and gets all of `timeout`.
    if (timeout && elapsed >= kPredecessorIdleTimeout + *timeout) {
      log::Warn("killing the replaced HAProxy: it still has connections after drain_timeout ({})",
                FormatDuration(*timeout));
      Kill();
      return true;
    }
    if (signalled_at_) {
      // SIGUSR1 has closed the admin socket, and a connection may yet have sent its first request.
      if (has_gate_connections_ &&
          std::chrono::steady_clock::now() - *signalled_at_ >= kIdleExitTimeout)
        is_gate_idle_ = false;
      return false;
    }
    try {
      if (std::exchange(accepting_, false)) ShutDownFrontends();
      std::map<std::string, int> connection_counts = CountConnections();
      has_gate_connections_ = connection_counts["gate"] > 0;
      const GateCounters gate = ReadProcessState(socket_path_, {}).gate;
      if (std::exchange(gate_, gate).abort_count != gate.abort_count) aborted_ = true;
      const bool has_connections = std::ranges::any_of(
          connection_counts, [](const auto& entry) { return entry.second > 0; });
      if (has_connections && (elapsed < kPredecessorIdleTimeout || HasUnroutedRequest()))
        return false;
      is_gate_idle_ = gate.request_count == 0;
    } catch (const Error& error) {
      // Expected if an earlier agent sent SIGUSR1, which closes the admin socket.
      log::Info("cannot drain the replaced HAProxy, sending SIGUSR1: {}", error.what());
    }
    RequestExit();
    return false;
  }

  void RequestExit() {
    if (signalled_at_) return;
    signalled_at_ = std::chrono::steady_clock::now();
    SignalPidfd(process_, SIGUSR1);
  }

  void Kill() {
    KillPidfd(process_, socket_path_);
    WaitForExit(0);
  }

  // Returns whether the process has exited within `timeout_ms`, and if so removes its socket.
  bool WaitForExit(int timeout_ms) {
    if (!WaitForPidfd(process_, timeout_ms)) return false;
    if (!is_gate_idle_) aborted_ = true;
    fs::remove(socket_path_);
    return true;
  }

 private:
  // Returns the number of client connections of each public frontend, by name.
  [[nodiscard]] std::map<std::string, int> CountConnections() const {
    constexpr size_t kConnectionsColumn = 4;  // "scur"
    std::map<std::string, int> counts;
    for (const std::string& line :
         Split(RunAdminCommands(socket_path_, {"show stat -1 1 -1"}), '\n')) {
      const std::vector<std::string> cells = Split(line, ',');
      if (cells.size() > kConnectionsColumn && layout::IsPublicFrontend(cells[0]))
        counts[cells[0]] = std::stoi(cells[kConnectionsColumn]);
    }
    return counts;
  }

  void ShutDownFrontends() const {
    std::vector<std::string> commands;
    for (const auto& [frontend, count] : CountConnections())
      commands.push_back("shutdown frontend " + frontend);
    RunAdminCommands(socket_path_, commands);
  }

  // Whether a request has no backend yet, as when its body is still arriving.
  [[nodiscard]] bool HasUnroutedRequest() const {
    return std::ranges::any_of(
        Split(RunAdminCommands(socket_path_, {"show sess"}), '\n'), [](const std::string& line) {
          return line.contains(" be=<NONE> ") && !line.contains(" fe=GLOBAL ");
        });
  }

  const fs::path socket_path_;
  Fd process_;
  bool& aborted_;
  const std::chrono::steady_clock::time_point replaced_at_ = std::chrono::steady_clock::now();
  bool accepting_ = true;
  std::optional<std::chrono::steady_clock::time_point> signalled_at_;
  GateCounters gate_;
  bool has_gate_connections_ = false;
  bool is_gate_idle_ = false;  // Known to have no request since SIGUSR1.
};

Haproxy::Haproxy(fs::path directory) : directory_(std::move(directory)) {}

Haproxy::~Haproxy() {
  for (const auto& [pid, predecessor] : predecessors_) predecessor->RequestExit();
}

bool Haproxy::is_alive() const { return !WaitForPidfd(process_, 0); }

bool Haproxy::HasPidFile() const { return fs::exists(directory_ / "haproxy.pid"); }

bool Haproxy::Attach() {
  process_ = Fd();
  pid_ = 0;
  // The pid file is trusted only while a process listens on the admin socket.
  if (ConnectAdminSocket(directory_ / kAdminSocket) || errno == EAGAIN) {
    pid_ = std::atoi(ReadFile(directory_ / "haproxy.pid", 100).c_str());
    process_ = OpenPidfd(pid_);
    if (!process_) ThrowFileError("open a pidfd for the HAProxy of", directory_);
  }
  AttachPredecessors();
  if (pid_ == 0) {
    std::error_code error;
    const std::string deleted = fs::weakly_canonical(directory_, error).native() + " (deleted)";
    AttachOrphans(
        [&](const fs::path& directory) { return fs::read_symlink(directory, error) == deleted; });
  }
  return pid_ != 0;
}

// A daemon whose directory was deleted or moved has lost its admin socket, but holds its ports.
bool Haproxy::AttachOrphans(const std::function<bool(const fs::path&)>& is_orphaned) {
  const size_t predecessor_count = predecessors_.size();
  const std::string arguments = fmt::format("{0}-C{0}{1}{0}", '\0', directory_.native());
  std::error_code error;
  for (const auto& entry : fs::directory_iterator("/proc", error)) {
    const int pid = std::atoi(entry.path().filename().c_str());
    const auto is_orphan = [&] {
      return is_orphaned(entry.path() / "cwd") &&
             ReadFileOrEmpty(entry.path() / "cmdline").contains(arguments);
    };
    if (pid == 0 || predecessors_.contains(pid) || !is_orphan()) continue;
    // Checked again, since the id may have been reused before the descriptor was opened.
    if (Fd process = OpenPidfd(pid); process && is_orphan()) {
      log::Warn("stopping the HAProxy (pid {}) whose directory was deleted or moved", pid);
      predecessors_[pid] =
          std::make_unique<Predecessor>(directory_ / kPredecessorsDirectory / std::to_string(pid),
                                        std::move(process), predecessor_aborted_);
    }
  }
  return predecessors_.size() > predecessor_count;
}

void Haproxy::AttachPredecessors() {
  if (!fs::exists(directory_ / kPredecessorsDirectory)) return;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(directory_ / kPredecessorsDirectory)) {
    const int pid = std::atoi(entry.path().filename().c_str());
    if (predecessors_.contains(pid)) continue;
    Fd process = OpenPidfd(pid);
    if (!process && (errno == EMFILE || errno == ENFILE))
      ThrowFileError("open a pidfd for", entry.path());
    // `pid` may have been reused, or the agent may have died before it started the successor.
    if (process && pid != pid_ &&
        fs::equivalent(fmt::format("/proc/{}/cwd", pid), directory_, ignored)) {
      predecessors_[pid] =
          std::make_unique<Predecessor>(entry.path(), std::move(process), predecessor_aborted_);
    } else {
      fs::remove(entry.path());
    }
  }
}

std::string Haproxy::GetConfigHash() const {
  constexpr std::string_view kField = "description: ";
  for (const std::string& line : Split(RunCommands({"show info"}), '\n')) {
    if (line.starts_with(kField)) return line.substr(kField.size());
  }
  return "";
}

void Haproxy::Start(const std::string& program, const std::string& config,
                    const std::string& config_hash) {
  if (::access(program.c_str(), X_OK) != 0) {
    ThrowInvalidInput(
        "cannot run {}; install it with `apt-get install haproxy`, or give its full path with "
        "--haproxy",
        program);
  }
  // Whoever can reach the admin socket can open the gate.
  CreatePrivateDirectory(directory_);
  // Only a running process needs its internal sockets.
  if (!is_alive() && !has_replaced_processes()) RemoveTree(directory_ / kSocketsDirectory);
  CreateDirectoryDurably(directory_ / GetSocketDirectory(config_hash));
  if (is_alive() && Replace(program, config)) return;
  // A predecessor keeps its ports bound until it exits, even with its frontends shut down.
  StopPredecessors();
  try {
    Launch(program, config, /*inherit_ports=*/false);
  } catch (const Error& error) {
    // A moved directory may now be another node's, so stop its daemon only on a port conflict.
    const auto has_port_conflict = [&](const fs::path& directory) {
      return IsPortConflict(error.what(), ReadFileOrEmpty(directory / kConfigFile)) &&
             !HasAgent(directory);
    };
    if (!AttachOrphans(has_port_conflict)) throw;
    StopPredecessors();
    Launch(program, config, /*inherit_ports=*/false);
  }
}

// Returns false if the running daemon must first release a port. Any other failure throws, and
// leaves that daemon in place.
bool Haproxy::Replace(const std::string& program, const std::string& config) {
  const int pid = pid_;
  const fs::path link = directory_ / kPredecessorsDirectory / std::to_string(pid);
  CreateDirectoryDurably(link.parent_path());
  fs::create_hard_link(directory_ / kAdminSocket, link);
  const std::string old_config = ReadFile(directory_ / kConfigFile, kMaxAdminResponseBytes);
  predecessors_[pid] =
      std::make_unique<Predecessor>(link, std::exchange(process_, Fd()), predecessor_aborted_);
  try {
    Launch(program, config, /*inherit_ports=*/true);
  } catch (const std::exception& error) {
    if (IsPortConflict(error.what(), old_config)) {
      log::Info("stopping the running HAProxy and retrying: {}", error.what());
      return false;
    }
    process_ = std::move(*predecessors_.extract(pid).mapped()).Release();
    pid_ = pid;
    // The new process may have bound the admin socket before it failed. If both names are still one
    // file, the rename does nothing.
    fs::rename(link, directory_ / kAdminSocket);
    fs::remove(link);
    std::error_code ignored;
    fs::remove(directory_ / kNewConfigFile, ignored);
    throw;
  }
  DrainPredecessors();
  return true;
}

void Haproxy::DrainPredecessors(std::optional<Duration> timeout) {
  std::erase_if(predecessors_, [&](const auto& entry) { return entry.second->Drain(timeout); });
}

void Haproxy::StopPredecessors() {
  for (const auto& [pid, predecessor] : predecessors_) predecessor->RequestExit();
  std::erase_if(predecessors_,
                [](const auto& entry) { return entry.second->WaitForExit(kStopTimeoutMs); });
  KillPredecessors();
}

int Haproxy::KillPredecessors() {
  int request_count = 0;
  for (const auto& [pid, predecessor] : predecessors_) {
    if (predecessor->WaitForExit(0)) continue;
    predecessor->Kill();
    request_count += predecessor->GetRequestCount();
  }
  predecessors_.clear();
  return request_count;
}

void Haproxy::Launch(const std::string& program, const std::string& config, bool inherit_ports) {
  WriteFile(directory_ / kNewConfigFile, config);
  for (const auto& [name, text] : GetAuxiliaryFiles()) WriteFile(directory_ / name, text);
  const fs::path log = directory_ / "haproxy.log";
  fs::remove(log);
  std::vector<std::string> command{program, "-D", "-C", directory_, "-f", kNewConfigFile};
  if (inherit_ports) command.insert(command.end(), {"-x", kAdminSocket});
  // By default glibc returns two free buffers to the kernel, and the next request faults them in.
  const std::map<std::string, std::string> environment{
      {"MALLOC_TRIM_THRESHOLD_", std::to_string(64 << 20)}};
  if (Process(command, log, environment).Wait() != 0) {
    std::vector<std::string> alerts = Split(ReadFile(log, kMaxAdminResponseBytes), '\n');
    std::erase_if(alerts, [](const std::string& line) { return !line.starts_with("[ALERT]"); });
    // Strip the process id, so that a repeated error has the same text.
    for (std::string& alert : alerts) alert.erase(0, alert.find(": ") + 1);
    ThrowInvalidInput("HAProxy did not start:\n{}", Indent(Join(alerts, "\n"), "  "));
  }
  fs::rename(directory_ / kNewConfigFile, directory_ / kConfigFile);
  if (!Attach()) ThrowFailure("HAProxy exited immediately after starting; see {}", log.string());
}

void Haproxy::Stop(Duration timeout) {
  SignalPidfd(process_, SIGUSR1);
  StopPredecessors();
  if (!WaitForPidfd(process_, static_cast<int>(std::min<int64_t>(timeout.count(), INT_MAX))))
    Kill();
}

void Haproxy::Kill() { KillPidfd(process_, directory_); }

ProxyState Haproxy::ReadState(const std::vector<std::string>& variables) const {
  return ReadProcessState(directory_ / kAdminSocket, variables);
}

std::string Haproxy::RunCommands(const std::vector<std::string>& commands) const {
  return RunAdminCommands(directory_ / kAdminSocket, commands);
}

Fd Haproxy::StartCommand(const std::string& command) const {
  return SendAdminCommand(directory_ / kAdminSocket, command);
}

}  // namespace lockstep
