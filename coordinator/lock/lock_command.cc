#include "coordinator/lock/lock_command.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>

#include "common/base/identity.h"
#include "common/base/text.h"
#include "common/model/records.h"
#include "common/routing/names.h"
#include "common/runtime/asio_loop.h"
#include "common/storage/lock_owners.h"
#include "common/storage/paths.h"
#include "common/storage/session_observers.h"
#include "common/storage/zookeeper_options.h"
#include "common/zookeeper/lock.h"
#include "coordinator/client/blocking_client.h"
#include "coordinator/lock/command_guard.h"
#include "coordinator/lock/lease_keeper.h"
#include "coordinator/lock/lock_rules.h"
#include "coordinator/status/lock_status.h"

namespace lockstep {
namespace {

using Descriptor = boost::asio::posix::stream_descriptor;
using ReadMethod = void (zk::Client::*)(const std::string&, Task, zk::ReplyCallback);

constexpr size_t kMaxListedContenders = 3;
constexpr Duration kMinConnectTimeout = std::chrono::seconds(3);

struct ParsedLockArgs {
  std::string name;
  LockRequest requested;
  std::optional<Duration> timeout;
  std::vector<std::string> command;
};

ParsedLockArgs ParseLockArgs(const LockArgs& args) {
  const auto parse_flag = [](const char* flag, const std::optional<std::string>& text, auto parse) {
    return WithErrorContext(flag, [&] { return text.transform(parse); });
  };
  const auto parse_permits = [](const std::string& text) {
    return ParseInteger(text, 1, kMaxNodes);
  };
  return {args.name.contains('@') ? CheckServiceName(args.name) : CheckName("lock", args.name),
          {parse_flag("--permits", args.permits, parse_permits),
           parse_flag("--kind", args.kind, ParseLockKind)},
          parse_flag("--timeout", args.timeout, ParseDuration),
          args.command};
}

// The signals to forward to the command. The constructor blocks them, also in threads started
// later, so that they arrive through `descriptor`. An ignored signal stays ignored.
struct BlockedSignals {
  BlockedSignals() {
    sigset_t blocked;
    sigemptyset(&blocked);
    for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
      struct sigaction action{};
      ::sigaction(signal, nullptr, &action);
      if (action.sa_handler != SIG_IGN) sigaddset(&blocked, signal);
    }
    ::sigprocmask(SIG_BLOCK, &blocked, &previous_mask);
    descriptor = Fd(::signalfd(-1, &blocked, SFD_CLOEXEC));
    if (!descriptor) ThrowFileError("catch", "signals");
  }

  sigset_t previous_mask{};
  Fd descriptor;
};

// A shell aborts its script on Ctrl-C only if the running program is terminated by SIGINT.
void TerminateWithSigint() {
  sigset_t interrupt;
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  ::pthread_sigmask(SIG_UNBLOCK, &interrupt, nullptr);
  std::raise(SIGINT);
}

class LockCommandRunner {
 public:
  // `interrupted` is set by a SIGINT.
  LockCommandRunner(const zk::SessionOptions& zookeeper, ParsedLockArgs parsed_args,
                    bool& interrupted)
      : args_(std::move(parsed_args)),
        interrupted_(interrupted),
        guard_(args_.command, signals_.previous_mask),
        signal_descriptor_(loop_.context(), ::dup(signals_.descriptor.get())),
        guard_channel_(loop_.context(), ::dup(guard_.channel().get())),
        session_(loop_, zookeeper) {
    StartSignalWatch();
    guard_channel_.async_wait(Descriptor::wait_read,
                              [this](auto /*error*/) { command_ended_ = true; });
  }

  // Closing the session releases the lock, so the command must be killed first.
  ~LockCommandRunner() { guard_.Kill(); }

  ExitCode Run() {
    const LockOptions options =
        ResolveLockOptions(ReadSnapshot(), args_.requested, GenerateRandomId());
    const std::optional<zk::Login>& login = session_.options().login;
    if (login && login->role == zk::Role::kAgent && !Read(&zk::Client::Exists, lock_path_).ok()) {
      ThrowInvalidInput(
          "there is no lock {} yet, and only the operator can make one, by taking it once",
          args_.name);
    }
    owner_ = MakeCommandOwner(GenerateRandomId(), options.permits);
    lock_ = zk::MakeLock(options.kind, loop_, session_, lock_path_, owner_, [] {});
    RequestLock(options.permits);
    for (;;) {
      const int64_t token = AwaitAdmission();
      // Marks the znode as a holder's, which SequentialLock::MarkAsHolder skips for one permit. A
      // successor with a higher permit count, such as a rollout's agent, waits for this mark.
      session_.Commit({zk::Op::Set(lock_->znode_path(), description_)},
                      [](const zk::Reply& /*reply*/) {});
      lease_keeper_.StartRenewing(lock_->znode_path(), [this, token](const Lease& lease) {
        if (lock_->fencing_token() != token) return;
        guard_.RenewLease(lease);
        if (!std::exchange(command_started_, true)) guard_.StartCommand(token);
      });
      AwaitCondition([&] { return command_started_ || lock_->fencing_token() != token; });
      if (command_started_) return AwaitCommandExit(token);
      lease_keeper_.StopRenewing();
    }
  }

 private:
  void RequestLock(int permits) { lock_->Acquire(permits, description_, GetRemainingTime()); }

  // Returns the fencing token, once the lock is held and the service's budget has a free permit.
  int64_t AwaitAdmission() {
    for (;;) {
      AwaitCondition([&] { return lock_->held() || lock_->waiting() || lock_->timed_out(); });
      while (!lock_->held()) AwaitLockOrSpecChange();
      const int64_t token = lock_->fencing_token();
      is_snapshot_stale_ = false;
      const LockSnapshot snapshot = ReadSnapshot([this] { is_snapshot_stale_ = true; });
      if (lock_->fencing_token() != token) continue;

      const int permits = ResolveLockOptions(snapshot, args_.requested, owner_).permits;
      const QueuePosition position = GetQueuePosition(owner_, snapshot.queue, snapshot.slots);
      if (position.CanAcquire(permits)) return token;
      std::vector<std::string> others = DescribeContenders(snapshot);
      for (const SlotHolder& slot : position.other_slots) {
        others.push_back(
            fmt::format("the slot of {} {}/{}", slot.dataset, snapshot.name, slot.node));
      }
      PrintWaiting(others);
      if (position.blocks_slot_holder) {
        lock_->Release();
        RequestLock(permits);
      } else if (!AwaitWithinTimeout(
                     [&] { return is_snapshot_stale_ || lock_->fencing_token() != token; })) {
        ThrowTimeout();
      }
    }
  }

  void AwaitLockOrSpecChange() {
    is_snapshot_stale_ = false;
    const LockSnapshot snapshot = ReadSnapshot();
    for (const ServiceUsage& usage : snapshot.usages) {
      const std::string path = paths::BuildPath(paths::kSpecs, usage.spec.dataset);
      const zk::Reply spec = Read(&zk::Client::Get, path, [this] { is_snapshot_stale_ = true; });
      if (spec.znode.version != usage.spec_version) is_snapshot_stale_ = true;
    }
    PrintWaiting(DescribeContenders(snapshot));
    if (lock_->timed_out()) ThrowTimeout();
    if (!snapshot.usages.empty())
      RequestLock(ResolveLockOptions(snapshot, args_.requested, owner_).permits);
    if (!AwaitWithinTimeout([&] { return lock_->held() || is_snapshot_stale_; })) ThrowTimeout();
  }

  ExitCode AwaitCommandExit(int64_t token) {
    loop_.RunUntil([&] { return command_ended_ || lock_->fencing_token() != token; });
    if (!command_ended_) {
      throw Error(ExitCode::kUnreachable,
                  fmt::format("lost the lock {}, so the command was killed", args_.name));
    }
    const CommandResult result = guard_.WaitForResult();
    if (!result.lease_expired) return static_cast<ExitCode>(result.exit_code);
    throw Error(ExitCode::kUnreachable,
                fmt::format("lost the lock {}: ZooKeeper did not confirm it in time, so the "
                            "command was ended",
                            args_.name));
  }

  // `on_change`, if given, is called when the result may be out of date. Otherwise no watch is set,
  // so that a long queue causes no thundering herd.
  LockSnapshot ReadSnapshot(const Task& on_change = nullptr) {
    const auto list = [&](const std::string& path) {
      return Read(&zk::Client::GetChildren, path, on_change).children;
    };
    // Read the queue first: an agent that takes a slot and dies between the reads then appears in
    // either the queue or the slots.
    LockSnapshot snapshot{args_.name, zk::SortContenders(list(lock_path_))};
    for (const std::string& dataset : list(std::string(paths::kSpecs))) {
      const std::string path = paths::BuildPath(paths::kSpecs, dataset);
      const zk::Reply stored = Read(&zk::Client::Get, path, on_change);
      if (!stored.ok()) continue;
      Spec spec = WithErrorContext(path, [&] { return Decode<Spec>(stored.znode.data); });
      if (ListShards(spec, args_.name).empty()) continue;
      const auto node_count =
          static_cast<int>(list(paths::BuildPath(paths::kNodes, dataset, args_.name)).size());
      snapshot.usages.push_back({std::move(spec), node_count, stored.znode.version});
      for (const std::string& node : list(paths::BuildPath(paths::kUpdating, dataset, args_.name)))
        snapshot.slots.push_back({snapshot.usages.back().spec.dataset, node});
    }
    return snapshot;
  }

  // Blocks, and retries after a disconnection. A missing znode reads as empty; other errors throw.
  zk::Reply Read(ReadMethod method, const std::string& path, const Task& watch = nullptr) {
    for (;;) {
      AwaitCondition([&] { return session_.connected(); });
      const auto reply = std::make_shared<std::optional<zk::Reply>>();
      (session_.*method)(path, watch,
                         [reply](zk::Reply received) { *reply = std::move(received); });
      AwaitCondition([&] { return reply->has_value(); });
      const zk::Code code = (*reply)->code;
      if (code == zk::Code::kOk || code == zk::Code::kNoNode) return **reply;
      if (code != zk::Code::kDisconnected)
        ThrowInvalidInput("cannot read {}: {}", path, zk::DescribeCode(code));
    }
  }

  // Returns the descriptions of the first kMaxListedContenders contenders ahead of this one.
  std::vector<std::string> DescribeContenders(const LockSnapshot& snapshot) {
    std::vector<std::string> ahead = GetContendersAhead(snapshot, owner_);
    const size_t count = ahead.size();
    ahead.resize(std::min(count, kMaxListedContenders));
    for (std::string& name : ahead) {
      const std::string path = paths::BuildPath(lock_path_, name);
      name = FormatContender(name, Read(&zk::Client::Get, path).znode.data);
    }
    if (count > kMaxListedContenders)
      ahead.push_back(fmt::format("{} more", count - kMaxListedContenders));
    return ahead;
  }

  void PrintWaiting(const std::vector<std::string>& others) {
    const std::string line = MakePrintable(Join(others, "; "));
    if (line.empty() || std::exchange(last_printed_line_, line) == line) return;
    std::fprintf(stderr, "lockstep: waiting for the lock %s, behind %s\n", args_.name.c_str(),
                 line.c_str());
  }

  [[noreturn]] void ThrowTimeout() const {
    ThrowFailure("did not get the lock {} within {}", args_.name, FormatDuration(*args_.timeout));
  }

  [[nodiscard]] std::optional<Duration> GetRemainingTime() const {
    if (!args_.timeout) return std::nullopt;
    return std::max(std::chrono::ceil<Duration>(start_time_ + *args_.timeout - loop_.Now()), {});
  }

  // Returns false if --timeout expires first.
  bool AwaitWithinTimeout(const std::function<bool()>& done) {
    bool timed_out = false;
    const std::optional<Duration> remaining = GetRemainingTime();
    const Subscription deadline =
        remaining ? loop_.RunAfter(*remaining, [&] { timed_out = true; }) : nullptr;
    AwaitCondition([&] { return done() || timed_out; });
    return done();
  }

  // Used for every wait before the command starts. The timeout allows for a server failover.
  void AwaitCondition(const std::function<bool()>& done) {
    const Duration connect_timeout = std::max(
        kMinConnectTimeout,
        std::min(session_.options().timeout, GetRemainingTime().value_or(Duration::max())));
    AwaitZooKeeper(loop_, session_, connect_timeout, done);
  }

  void StartSignalWatch() {
    signal_descriptor_.async_wait(Descriptor::wait_read, [this](auto error) {
      if (error) return;
      signalfd_siginfo info{};
      if (::read(signals_.descriptor.get(), &info, sizeof info) < 0)
        ThrowFileError("read", "a signal");
      const auto signal = static_cast<int>(info.ssi_signo);
      interrupted_ = interrupted_ || signal == SIGINT;
      if (!command_started_) {
        throw Error(static_cast<ExitCode>(128 + signal),
                    fmt::format("stopped waiting for the lock {}", args_.name));
      }
      // The terminal signals the whole process group, including the command. On a hangup, however,
      // only the session leader receives SIGHUP.
      const bool is_leader_hangup = signal == SIGHUP && ::getsid(0) == ::getpid();
      if (info.ssi_code != SI_KERNEL || is_leader_hangup) guard_.ForwardSignal(signal);
      StartSignalWatch();
    });
  }

  const ParsedLockArgs args_;
  const std::string lock_path_ = paths::BuildPath(paths::kLocks, args_.name);
  // Arguments may be secret, so only the program is named.
  const std::string description_ =
      fmt::format("{} on {}, pid {}", Quote(args_.command.front()), GetHostName(), ::getpid());
  bool& interrupted_;
  // These two must be constructed before any member that starts a thread.
  const BlockedSignals signals_;
  CommandGuard guard_;

  AsioLoop loop_;
  const Instant start_time_ = loop_.Now();
  Descriptor signal_descriptor_;
  Descriptor guard_channel_;
  zk::Session session_;
  LoginCheck login_check_{loop_, session_, LoginCheck::Until::kFirstReply};
  LeaseKeeper lease_keeper_{loop_, session_};
  std::string owner_;
  std::unique_ptr<zk::Lock> lock_;
  std::string last_printed_line_;
  bool is_snapshot_stale_ = false;
  bool command_started_ = false;
  bool command_ended_ = false;
};

}  // namespace

void AddLockFlags(CLI::App& command, LockArgs& args) {
  command.add_option("NAME", args.name, "Any name; a service's shares its max_parallel")
      ->required()
      ->type_name("");
  // CLI11 splits an argument such as "[a,b]" in an unbounded list, but not below the minimum count.
  constexpr int kUnreachableArgumentCount = 1 << 24;
  command.add_option("COMMAND", args.command, "After --. It gets LOCKSTEP_LOCK_TOKEN")
      ->take_all()
      ->expected(kUnreachableArgumentCount, -1)
      ->allow_extra_args(false)
      ->required()
      ->type_name("");
  command.add_option("--permits", args.permits, "How many may hold it at once (default 1)")
      ->type_name("N");
  command.add_option("--kind", args.kind, "A fair queue (the default), or a race")
      ->type_name("sequential|exclusive");
  command.add_option("--timeout", args.timeout, "Give up waiting after this; 0s tries once")
      ->type_name("DURATION");
}

ExitCode RunLock(const zk::SessionOptions& zookeeper, const LockArgs& args) {
  RequireRole(zookeeper, {zk::Role::kOperator, zk::Role::kAgent});
  bool interrupted = false;
  try {
    const ExitCode code = LockCommandRunner(zookeeper, ParseLockArgs(args), interrupted).Run();
    if (interrupted && code == ExitCode::kInterrupted) TerminateWithSigint();
    return code;
  } catch (const Error& error) {
    if (interrupted && error.code() == ExitCode::kInterrupted) TerminateWithSigint();
    throw;
  }
}

}  // namespace lockstep
