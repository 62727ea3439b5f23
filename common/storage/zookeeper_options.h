// Builds the ZooKeeper session options of both programs from flags, the environment and an auth
// file, which has one role's password and the digests of the other two. Invalid values throw.
#pragma once

#include <optional>
#include <string>

#include "common/zookeeper/session.h"

namespace lockstep {

// The address is $LOCKSTEP_ZK, if that is set.
zk::SessionOptions GetDefaultSessionOptions();

Duration ParseSessionTimeout(std::string_view text);

std::string_view ToString(zk::Role role);

// Throws if the file is malformed or accessible to other users. Errors never include its values.
zk::Login ReadAuthFile(const std::string& path);

// Returns the content of each role's file, with new random passwords.
std::map<zk::Role, std::string> GenerateAuthFiles();

// Reads `auth_file`, by default $LOCKSTEP_ZK_AUTH_FILE, and sets the login and the ACLs of new
// znodes in `options`. Does nothing if neither is set.
void ConfigureLogin(zk::SessionOptions& options, const std::optional<std::string>& auth_file);

// The values of --zk-tls-ca, --zk-tls-cert and --zk-tls-key.
struct ZooKeeperTlsFlags {
  std::optional<std::string> ca;
  std::optional<std::string> certificate;
  std::optional<std::string> key;
};

// Validates the files in `flags`, by default those in $LOCKSTEP_ZK_TLS_CA, $LOCKSTEP_ZK_TLS_CERT
// and $LOCKSTEP_ZK_TLS_KEY, and enables TLS in `options`. Does nothing if none is set.
void ConfigureTls(zk::SessionOptions& options, const ZooKeeperTlsFlags& flags);

// Returns the passwords to redact from stored hook output.
std::vector<std::string> GetPasswords(const zk::SessionOptions& options);

// Throws if the login's role is not in `roles`. Without a login, only ZooKeeper checks access.
void RequireRole(const zk::SessionOptions& options, const std::vector<zk::Role>& roles);

}  // namespace lockstep
