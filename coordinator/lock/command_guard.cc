#include "coordinator/lock/command_guard.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <optional>
#include <sstream>
#include <thread>

#include "common/base/error.h"
#include "common/base/text.h"

namespace lockstep {
namespace {

struct GuardMessage {
  enum class Kind { kRenew, kStart, kSignal, kKill };
  Kind kind;
  Lease lease;
  int64_t argument = 0;  // The token, or the signal.
};

template <typename Message>
void SendToPeer(const Fd& channel, const Message& message) {
  // Non-blocking, in case the peer has stopped reading.
  ::send(channel.get(), &message, sizeof message, MSG_NOSIGNAL | MSG_DONTWAIT);
}

// Returns nullopt once the peer has closed the socket.
template <typename Message>
std::optional<Message> ReceiveFromPeer(const Fd& channel) {
  Message message{};
  ssize_t size = 0;
  // A peer that closed with unread messages causes one ECONNRESET before its own messages arrive.
  do {
    size = ::recv(channel.get(), &message, sizeof message, 0);
  } while (size < 0 && (errno == EINTR || errno == ECONNRESET));
  return size == sizeof message ? std::optional(message) : std::nullopt;
}

Instant ReadSteadyClock() { return std::chrono::steady_clock::now(); }

// Returns the children of each process.
std::multimap<pid_t, pid_t> ReadProcessTree() {
  std::multimap<pid_t, pid_t> children;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator("/proc", error)) {
    const std::string id = entry.path().filename();
    if (id.find_first_not_of("0123456789") != std::string::npos) continue;
    // "PID (NAME) STATE PARENT ...", where NAME may contain any character.
    const std::string stat = ReadFileOrEmpty(entry.path() / "stat");
    char state = 0;
    pid_t parent = 0;
    std::istringstream fields(stat.substr(stat.rfind(')') + 1));
    if (fields >> state >> parent) children.emplace(parent, std::stoi(id));
  }
  return children;
}

// From now on, orphaned descendants are reparented to this process instead of init.
void BecomeSubreaper() { ::prctl(PR_SET_CHILD_SUBREAPER, 1); }

// Includes those that left the process group or session. SIGCONT lets stopped ones get `signal`.
void SignalDescendants(int signal) {
  std::multimap<pid_t, pid_t> children = ReadProcessTree();
  for (std::vector<pid_t> parents{::getpid()}; !parents.empty();) {
    const pid_t parent = parents.back();
    parents.pop_back();
    while (const auto child = children.extract(parent)) {
      ::kill(child.mapped(), signal);
      ::kill(child.mapped(), SIGCONT);
      parents.push_back(child.mapped());
    }
  }
}

// Blocks until no descendant remains, including any that this process may not signal.
void KillDescendants() {
  // Repeat, since a process may fork between the scan of /proc and the signal.
  for (pid_t reaped = 0; (reaped = ::waitpid(-1, nullptr, WNOHANG)) >= 0;) {
    if (reaped > 0) continue;
    SignalDescendants(SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

// Runs in the forked guard process.
class GuardProcess {
 public:
  GuardProcess(Fd channel, std::vector<std::string> command, const sigset_t& signal_mask)
      : channel_(std::move(channel)), command_(std::move(command)), signal_mask_(signal_mask) {
    sigset_t signals;
    sigfillset(&signals);
    ::sigprocmask(SIG_SETMASK, &signals, nullptr);
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigchld_fd_ = Fd(::signalfd(-1, &signals, SFD_CLOEXEC));
    BecomeSubreaper();
    // Avoid Ctrl-Z, signals to the parent's process group, and `killall lockstep`.
    ::setpgid(0, 0);
    ::prctl(PR_SET_NAME, "lock-guard");
  }

  void Run() {
    while (!exit_code_ && !lease_expired_ && HandleNextEvent()) {
    }
    if (child_pid_ != 0 && !exited_normally_) {
      SignalDescendants(SIGTERM);
      const Instant deadline =
          std::min(lease_.kill_at, ReadSteadyClock() + (lease_.kill_at - lease_.terminate_at));
      while (ReapChildren() && ReadSteadyClock() < deadline)
        WaitForEvent(deadline, /*poll_channel=*/false);
      KillDescendants();
    }
    SendToPeer(channel_, CommandResult{exit_code_.value_or(128 + SIGKILL), lease_expired_});
  }

 private:
  // Returns false once the parent has exited or has sent kKill.
  bool HandleNextEvent() {
    const bool has_message =
        WaitForEvent(child_pid_ == 0 ? Instant::max() : lease_.terminate_at, true);
    ReapChildren();
    if (!has_message) {
      lease_expired_ = child_pid_ != 0 && !exit_code_ && ReadSteadyClock() >= lease_.terminate_at;
      return true;
    }
    const std::optional<GuardMessage> message = ReceiveFromPeer<GuardMessage>(channel_);
    if (!message) return false;
    if (message->kind == GuardMessage::Kind::kKill) lease_ = {};
    if (message->kind == GuardMessage::Kind::kRenew) lease_ = message->lease;
    if (message->kind == GuardMessage::Kind::kStart) StartCommand(message->argument);
    if (message->kind == GuardMessage::Kind::kSignal && child_pid_ != 0 && !exit_code_) {
      ::kill(child_pid_, static_cast<int>(message->argument));
    }
    return message->kind != GuardMessage::Kind::kKill;
  }

  // Waits for SIGCHLD, a message or `deadline`. Returns true if the channel is readable.
  bool WaitForEvent(Instant deadline, bool poll_channel) {
    const Duration timeout = std::clamp(std::chrono::ceil<Duration>(deadline - ReadSteadyClock()),
                                        Duration::zero(), Duration(std::chrono::hours(1)));
    std::array<pollfd, 2> poll_fds{{{sigchld_fd_.get(), POLLIN}, {channel_.get(), POLLIN}}};
    ::poll(poll_fds.data(), poll_channel ? 2 : 1, static_cast<int>(timeout.count()));
    signalfd_siginfo signal_info{};
    if (poll_fds[0].revents != 0)
      std::ignore = ::read(sigchld_fd_.get(), &signal_info, sizeof signal_info);
    return poll_fds[1].revents != 0;
  }

  // Returns true while any descendant remains.
  bool ReapChildren() {
    int status = 0;
    pid_t pid = 0;
    while ((pid = ::waitpid(-1, &status, WNOHANG)) > 0) {
      if (pid != child_pid_) continue;
      exited_normally_ = WIFEXITED(status);
      exit_code_ = exited_normally_ ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
    return pid == 0;
  }

  void StartCommand(int64_t token) {
    lease_expired_ = ReadSteadyClock() >= lease_.terminate_at;
    if (lease_expired_) return;
    const pid_t guard_pid = ::getpid();
    const pid_t child = ::fork();
    if (child < 0) ThrowFileError("run", command_.front());
    child_pid_ = child;
    if (child_pid_ != 0) return;

    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    // In the caller's process group, the command can use the terminal as if it were run directly.
    if (::getppid() != guard_pid || ::setpgid(0, process_group_) != 0) ::_exit(126);
    ::setenv("LOCKSTEP_LOCK_TOKEN", std::to_string(token).c_str(), 1);
    std::signal(SIGPIPE, SIG_DFL);
    ::sigprocmask(SIG_SETMASK, &signal_mask_, nullptr);
    std::vector<char*> argv;
    argv.reserve(command_.size() + 1);
    for (std::string& argument : command_) argv.push_back(argument.data());
    argv.push_back(nullptr);
    ::execvp(argv.front(), argv.data());
    const int error = errno;
    fmt::print(stderr, "lockstep: cannot run {}: {}\n", Quote(command_.front()),
               std::strerror(error));
    ::_exit(error == ENOENT ? 127 : 126);
  }

  const Fd channel_;
  std::vector<std::string> command_;
  const sigset_t signal_mask_;
  const pid_t process_group_ = ::getpgrp();
  Fd sigchld_fd_;
  Lease lease_;
  pid_t child_pid_ = 0;
  std::optional<int> exit_code_;
  bool exited_normally_ = false;  // Not killed by a signal.
  bool lease_expired_ = false;
};

}  // namespace

CommandGuard::CommandGuard(const std::vector<std::string>& command, const sigset_t& signal_mask) {
  std::array<int, 2> sockets{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets.data()) != 0) {
    ThrowFileError("run", command.front());
  }
  channel_ = Fd(sockets[0]);
  Fd guard_socket(sockets[1]);
  BecomeSubreaper();  // In case the guard dies first.
  guard_pid_ = ::fork();
  if (guard_pid_ < 0) ThrowFileError("run", command.front());
  if (guard_pid_ != 0) return;

  channel_ = Fd();
  try {
    GuardProcess(std::move(guard_socket), command, signal_mask).Run();
  } catch (const std::exception& error) {
    fmt::print(stderr, "lockstep: {}\n", error.what());
  }
  ::_exit(0);
}

void CommandGuard::RenewLease(const Lease& lease) const {
  SendToPeer(channel_, GuardMessage{GuardMessage::Kind::kRenew, lease});
}

void CommandGuard::StartCommand(int64_t token) const {
  SendToPeer(channel_, GuardMessage{GuardMessage::Kind::kStart, {}, token});
}

void CommandGuard::ForwardSignal(int signal) const {
  SendToPeer(channel_, GuardMessage{GuardMessage::Kind::kSignal, {}, signal});
}

CommandResult CommandGuard::WaitForResult() {
  const std::optional<CommandResult> result = ReceiveFromPeer<CommandResult>(channel_);
  if (!result)
    ThrowFailure("the process that guards the command has died, so the command was killed");
  ::waitpid(std::exchange(guard_pid_, 0), nullptr, 0);
  return *result;
}

void CommandGuard::Kill() {
  if (guard_pid_ == 0) return;
  SendToPeer(channel_, GuardMessage{GuardMessage::Kind::kKill});
  // Only if the guard has died, since this process may have unrelated children, as with `> >(tee)`.
  if (!ReceiveFromPeer<CommandResult>(channel_)) KillDescendants();
  ::waitpid(std::exchange(guard_pid_, 0), nullptr, 0);
}

}  // namespace lockstep
