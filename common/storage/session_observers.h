// Objects that react to the events of a ZooKeeper session. They run on the thread of `loop`, and
// both `loop` and `session` must outlive them.
#pragma once

#include "common/zookeeper/session.h"

namespace lockstep {

// Logs a daemon's connection events, and repeats a warning while it is disconnected.
class ConnectionLog {
 public:
  ConnectionLog(Loop& loop, zk::Session& session);

 private:
  void OnEvent(zk::Event event);
  void ScheduleWarning(Duration delay);
  // Logs each new failure, and repeats while the session is disconnected.
  void LogTlsFailures();

  Loop& loop_;
  const zk::Session& session_;
  Subscription warning_timer_;
  Subscription tls_timer_;
  std::vector<std::string> logged_tls_failures_;
  Subscription session_subscription_;
  Lifetime lifetime_;
};

// Verifies the password against the znodes' ACLs, since ZooKeeper itself accepts any password.
// Throws an invalid-input Error from the loop if the ACLs deny access, or if a password is set and
// the znodes are unprotected. Create it before the session's other users, so that it runs first.
class LoginCheck {
 public:
  enum class Until {
    kFirstReply,     // For a command. An empty tree passes.
    kAuthenticated,  // For an agent, which must survive any later change to the tree.
    kStopped,        // For a coordinator, which must not remain leader once it is denied access.
  };

  LoginCheck(Loop& loop, zk::Session& session, Until until);

  // For the command that protects a tree.
  void AllowUnprotectedTree() { is_unprotected_tree_allowed_ = true; }

 private:
  void RequestAcl();
  void OnAclReply(zk::Code code, const zk::Acl& acl);

  Loop& loop_;
  zk::Session& session_;
  const Until until_;
  bool is_unprotected_tree_allowed_ = false;
  bool finished_ = false;
  Subscription timer_;
  Subscription session_subscription_;
  Lifetime lifetime_;
};

}  // namespace lockstep
