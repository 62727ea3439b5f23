#include "common/storage/session_observers.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/runtime/log.h"
#include "common/storage/paths.h"
#include "common/storage/protect_command.h"
#include "common/storage/zookeeper_options.h"
#include "common/zookeeper/server_selector.h"

namespace lockstep {

constexpr Duration kConnectionWarningInterval = std::chrono::minutes(1);

constexpr Duration kTlsFailurePollInterval{500};

// Polls, because no watch fires for a changed ACL or for a new znode that is unreadable.
constexpr Duration kLoginCheckInterval = std::chrono::seconds(2);

ConnectionLog::ConnectionLog(Loop& loop, zk::Session& session)
    : loop_(loop),
      session_(session),
      session_subscription_(session.Subscribe([this](zk::Event event) { OnEvent(event); })) {
  ScheduleWarning(Duration(500));
  LogTlsFailures();
}

void ConnectionLog::OnEvent(zk::Event event) {
  const std::string& address = session_.options().address;
  switch (event) {
    case zk::Event::kConnected:
      warning_timer_ = nullptr;
      LogTlsFailures();
      return log::Info("connected to ZooKeeper at {}", address);
    case zk::Event::kDisconnected:
      ScheduleWarning(kConnectionWarningInterval);
      LogTlsFailures();
      return log::Warn("lost ZooKeeper at {}; services keep serving as they are", address);
    case zk::Event::kExpired:
      return log::Warn("the ZooKeeper session has ended; starting a new one");
  }
}

void ConnectionLog::ScheduleWarning(Duration delay) {
  warning_timer_ = loop_.RunAfter(delay, [this] {
    log::Warn("waiting for ZooKeeper at {}", session_.options().address);
    const auto is_server_closing_connections = std::make_shared<bool>();
    loop_.Offload(
        [is_server_closing_connections, selector = session_.selector()] {
          *is_server_closing_connections = selector->IsAnyServerClosingConnections();
        },
        lifetime_.Guard([is_server_closing_connections] {
          if (*is_server_closing_connections) log::Warn("{}", zk::kConnectionLimitAdvice);
        }));
    ScheduleWarning(kConnectionWarningInterval);
  });
}

void ConnectionLog::LogTlsFailures() {
  if (!session_.options().tls_context) return;
  std::vector<std::string> failures = session_.selector()->ListTlsFailures();
  for (const std::string& failure : failures) {
    if (!std::ranges::contains(logged_tls_failures_, failure)) log::Warn("{}", failure);
  }
  logged_tls_failures_ = std::move(failures);
  tls_timer_ = session_.connected()
                   ? nullptr
                   : loop_.RunAfter(kTlsFailurePollInterval, [this] { LogTlsFailures(); });
}

LoginCheck::LoginCheck(Loop& loop, zk::Session& session, Until until)
    : loop_(loop),
      session_(session),
      until_(until),
      session_subscription_(session.Subscribe([this](zk::Event event) {
        if (event == zk::Event::kConnected) RequestAcl();
      })) {}

void LoginCheck::RequestAcl() {
  if (finished_) return;
  session_.GetAcl(std::string(paths::kRecordsRoot), lifetime_.Guard([this](const zk::Reply& reply) {
    OnAclReply(reply.code, reply.acl);
  }));
}

void LoginCheck::OnAclReply(zk::Code code, const zk::Acl& acl) {
  if (code == zk::Code::kDisconnected || finished_) return;
  const zk::SessionOptions& options = session_.options();
  if (code == zk::Code::kDenied && !options.login) {
    ThrowInvalidInput(
        "the znodes at {} are protected, and no password was given; set --zk-auth-file or "
        "LOCKSTEP_ZK_AUTH_FILE",
        options.address);
  }
  if (code == zk::Code::kDenied) {
    ThrowInvalidInput(
        "ZooKeeper at {} does not accept the {}'s password in {}; the file is out of date, or is "
        "for another fleet",
        options.address, ToString(options.login->role), options.login->file);
  }
  if (options.login && !is_unprotected_tree_allowed_ &&
      std::ranges::contains(acl, std::string_view("world"), &zk::AclEntry::scheme)) {
    const std::string operator_file =
        options.login->role == zk::Role::kOperator ? options.login->file : "OPERATOR_FILE";
    ThrowInvalidInput("{} was given, but the znodes at {} are open to all; run `{}` first",
                      options.login->file, options.address,
                      FormatProtectCommand(options, operator_file));
  }

  finished_ = until_ == Until::kFirstReply ||
              (until_ == Until::kAuthenticated && code != zk::Code::kNoNode);
  if (!finished_) timer_ = loop_.RunAfter(kLoginCheckInterval, [this] { RequestAcl(); });
}

}  // namespace lockstep
