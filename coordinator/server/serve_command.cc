#include <sys/stat.h>
#include <unistd.h>

#include "common/base/identity.h"
#include "common/runtime/asio_loop.h"
#include "common/runtime/hook_runner.h"
#include "common/runtime/log.h"
#include "common/runtime/program.h"
#include "common/storage/session_observers.h"
#include "common/storage/zookeeper_options.h"
#include "common/zookeeper/private_server.h"
#include "coordinator/acl/acl_updater.h"
#include "coordinator/cli/commands.h"
#include "coordinator/server/hook_supervisor.h"
#include "coordinator/server/monitor_server.h"

namespace lockstep {
namespace {

// A directory with mode 0700 that is removed on destruction.
class PrivateTempDirectory {
 public:
  explicit PrivateTempDirectory(const std::string& prefix)
      : path_(fs::temp_directory_path() / (prefix + GenerateRandomId())) {
    if (::mkdir(path_.c_str(), 0700) != 0) ThrowFileError("create", path_);
  }
  PrivateTempDirectory(const PrivateTempDirectory&) = delete;
  PrivateTempDirectory& operator=(const PrivateTempDirectory&) = delete;
  ~PrivateTempDirectory() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

LeaderHookSettings ParseLeaderHookSettings(const ServeArgs& args) {
  LeaderHookSettings settings;
  const auto parse_flag = [](const char* flag, const auto& text, auto& field, auto parse) {
    if (text) field = WithErrorContext(flag, [&] { return parse(*text); });
  };
  parse_flag("--check", args.check, settings.check, ValidateHook);
  parse_flag("--check-interval", args.check_interval, settings.check_interval,
             ParsePositiveDuration);
  parse_flag("--notify", args.notify, settings.notify, ValidateHook);
  parse_flag("--hook-timeout", args.hook_timeout, settings.hook_timeout, ParsePositiveDuration);
  return settings;
}

// A private ZooKeeper. Its data directory is removed on destruction unless the user specified it.
class DevServer {
 public:
  DevServer(const std::string& address, const std::string& data_directory) {
    const zk::Ensemble ensemble =
        WithErrorContext("--zk", [&] { return zk::ParseEnsemble(address); });
    if (ensemble.servers.size() != 1)
      ThrowInvalidInput("--dev runs one ZooKeeper; give --zk one address");
    if (data_directory.empty()) temp_directory_.emplace("lockstep-dev-");
    server_.emplace(zk::PrivateServer::Options{
        ParseAddress(ensemble.servers.front()),
        temp_directory_ ? temp_directory_->path() : fs::path(data_directory)});
    log::Info("started a private ZooKeeper at {}; {}", ensemble.servers.front(),
              data_directory.empty() ? "its data is deleted on exit"
                                     : "its data is in " + data_directory);
  }

  // Polls every second, and throws from `loop` if the server has exited.
  void PollProcess(Loop& loop) {
    if (server_->process().Poll()) ThrowFailure("the private ZooKeeper has exited");
    timer_ = loop.RunAfter(std::chrono::seconds(1), [this, &loop] { PollProcess(loop); });
  }

 private:
  std::optional<PrivateTempDirectory> temp_directory_;
  std::optional<zk::PrivateServer> server_;
  Subscription timer_;
};

}  // namespace

ExitCode RunServe(const zk::SessionOptions& zookeeper, const ServeArgs& args) {
  RequireRole(zookeeper, {zk::Role::kOperator});
  if (args.dev && zookeeper.tls_context) {
    ThrowInvalidInput(
        "the ZooKeeper of --dev has no TLS port; omit the --zk-tls-* flags, and unset the "
        "LOCKSTEP_ZK_TLS_* variables");
  }
  LeaderHookSettings hook_settings = ParseLeaderHookSettings(args);
  hook_settings.secrets = GetPasswords(zookeeper);
  std::optional<Address> http;
  if (args.http) http = WithErrorContext("--http", [&] { return ParseLocalAddress(*args.http); });
  std::optional<PrivateTempDirectory> log_directory;
  if (args.check || args.notify)
    hook_settings.log_directory = log_directory.emplace("lockstep-hooks-").path();
  AsioLoop loop;
  loop.CatchInterrupts();
  std::optional<DevServer> dev_server;
  if (args.dev) dev_server.emplace(zookeeper.address, ExpandHome(args.dev_dir)).PollProcess(loop);

  zk::Session session(loop, zookeeper);
  LoginCheck login_check(loop, session, LoginCheck::Until::kStopped);
  AdoptionAclRevoker acl_revoker(session);
  const ConnectionLog connection_log(loop, session);
  const std::string name = fmt::format("{} (pid {})", GetHostName(), ::getpid());
  log::Info("standing for election as {}", name);
  ElectionOptions election_options{GenerateRandomId(), name};
  if (args.check) election_options.check_mode = CheckMode::kEnabled;
  if (args.no_check) election_options.check_mode = CheckMode::kDisabled;
  const Leader leader(loop, session, election_options,
                      MakeHookSupervisorFactory(loop, hook_settings));
  std::optional<Heartbeat> heartbeat;
  Subscription monitor_server;
  if (http) {
    heartbeat.emplace(loop, [&] { return HealthStatus{leader.is_leader(), session.connected()}; });
    monitor_server = WithErrorContext(
        "--http", [&] { return StartMonitorServer(*http, zookeeper, name, *heartbeat); });
    log::Info("the dashboard is at http://{}/", FormatAddress(*http));
  }
  NotifyReady();
  loop.RunUntil([&] { return loop.interrupted(); });
  log::Info("stopping");
  return ExitCode::kSuccess;
}

}  // namespace lockstep
