#include "common/storage/zookeeper_options.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <ranges>

#include "common/base/text.h"
#include "common/base/user_json.h"
#include "common/storage/schema.h"
#include "common/tls/client_context.h"

namespace lockstep {
namespace {

using zk::Role;

constexpr std::array kRoles{Role::kOperator, Role::kAgent, Role::kReader};
constexpr std::string_view kAuthFileFormat = "1";
constexpr std::string_view kAuthFileTemplate = R"({{
  "format": {},
  "role": "{}",
  "password": "{}",
  "digests": {{{}}}
}}
)";
constexpr size_t kMaxAuthFileBytes = size_t{64} << 10;
constexpr size_t kDigestLength = 28;

// Agents have the other roles' digests, so a password must resist offline guessing.
constexpr size_t kPasswordBytes = 24;

template <size_t size>
std::string EncodeBase64(const std::array<unsigned char, size>& bytes) {
  std::array<unsigned char, size * 2> text{};
  return {text.begin(), text.begin() + EVP_EncodeBlock(text.data(), bytes.data(), size)};
}

std::string PrefixWithRole(Role role, const std::string& text) {
  return fmt::format("{}:{}", ToString(role), text);
}

// As ZooKeeper's digest scheme computes it.
std::string ComputePasswordDigest(Role role, const std::string& password) {
  const std::string credential = PrefixWithRole(role, password);
  std::array<unsigned char, SHA_DIGEST_LENGTH> hash{};
  if (!EVP_Digest(credential.data(), credential.size(), hash.data(), nullptr, EVP_sha1(), nullptr))
    ThrowFailure("cannot compute a ZooKeeper digest: OpenSSL does not provide SHA-1");
  return EncodeBase64(hash);
}

std::string GeneratePassword() {
  std::array<unsigned char, kPasswordBytes> bytes{};
  if (RAND_bytes(bytes.data(), bytes.size()) != 1)
    ThrowFailure("cannot generate a password: OpenSSL's RAND_bytes failed");
  return EncodeBase64(bytes);
}

// A reader creates no znodes, so it writes no ACLs and needs no digests.
bool NeedsDigestOf(Role holder, Role other) { return holder != Role::kReader && holder != other; }

Role ParseRole(const std::string& text) {
  for (const Role role : kRoles) {
    if (ToString(role) == text) return role;
  }
  ThrowInvalidInput(R"(expected "operator", "agent" or "reader")");
}

std::string CheckDigest(const std::string& text) {
  const auto in_base64 = [](unsigned char c) { return std::isalnum(c) || c == '+' || c == '/'; };
  if (text.size() != kDigestLength || !text.ends_with('=') ||
      !std::all_of(text.begin(), text.end() - 1, in_base64)) {
    ThrowInvalidInput("this is not a digest as `lockstep access create` writes it");
  }
  return text;
}

std::string ReadPrivateFile(const std::string& path) {
  try {
    const Fd file = OpenFile(path, O_RDONLY);
    std::string text = ReadAll(file, path, kMaxAuthFileBytes);
    struct stat file_status{};
    if (::fstat(file.get(), &file_status) != 0) ThrowFileError("read", path);
    if ((file_status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
      ThrowFailure(
          "{0} holds a password, but is open to other users (mode {1:03o}); run `chmod 600 {0}`",
          path, file_status.st_mode & ACCESSPERMS);
    }
    return text;
  } catch (const Error& error) {
    ThrowInvalidInput("{}", error.what());
  }
}

// Returns `flag_value`, or else `variable` unless that is unset or empty. An empty `flag_value`
// throws, so that an unset shell variable in a command line cannot disable TLS.
std::optional<std::string> GetTlsPath(const char* flag,
                                      const std::optional<std::string>& flag_value,
                                      const char* variable) {
  if (flag_value) {
    if (flag_value->empty()) ThrowInvalidInput("{}: the path is empty", flag);
    return ExpandHome(*flag_value);
  }
  const char* const env_path = std::getenv(variable);
  if (env_path == nullptr || *env_path == '\0') return std::nullopt;
  return ExpandHome(env_path);
}

}  // namespace

std::string_view ToString(Role role) {
  return std::array{"operator", "agent", "reader"}.at(static_cast<size_t>(role));
}

zk::Login ReadAuthFile(const std::string& path) {
  const UserJson file = UserJson::Parse(ReadPrivateFile(path), path);
  if (file.Require("format").GetText() != kAuthFileFormat) {
    ThrowInvalidInput("{}: format: this program reads only format {}; upgrade it", path,
                      kAuthFileFormat);
  }
  file.RejectUnknownKeys({"format", "role", "password", "digests"});
  const Role role = file.Require("role").ParseWith(ParseRole);
  const std::string password = file.Require("password").GetText();
  if (password.empty()) ThrowInvalidInput("{}: password: it is empty", path);

  zk::Login login{path, role, {PrefixWithRole(role, password)}};
  login.ids[role] = PrefixWithRole(role, ComputePasswordDigest(role, password));
  for (const Role other : kRoles) {
    if (!NeedsDigestOf(role, other)) continue;
    const UserJson digest = file.Require("digests").Require(std::string(ToString(other)));
    login.ids[other] = PrefixWithRole(other, digest.ParseWith(CheckDigest));
  }
  return login;
}

std::map<Role, std::string> GenerateAuthFiles() {
  std::map<Role, std::string> passwords;
  for (const Role role : kRoles) passwords[role] = GeneratePassword();
  std::map<Role, std::string> files;
  for (const Role role : kRoles) {
    std::vector<std::string> digests;
    for (const Role other : kRoles) {
      if (!NeedsDigestOf(role, other)) continue;
      digests.push_back(fmt::format(R"("{}": "{}")", ToString(other),
                                    ComputePasswordDigest(other, passwords[other])));
    }
    files[role] = fmt::format(kAuthFileTemplate, kAuthFileFormat, ToString(role), passwords[role],
                              Join(digests, ", "));
  }
  return files;
}

zk::SessionOptions GetDefaultSessionOptions() {
  zk::SessionOptions options;
  const char* const address = std::getenv("LOCKSTEP_ZK");
  if (address != nullptr && *address != '\0') options.address = address;
  return options;
}

Duration ParseSessionTimeout(std::string_view text) {
  const Duration timeout = ParseDuration(text);
  if (timeout < Duration(100) || timeout > std::chrono::hours(1)) {
    ThrowInvalidInput("{} is not from 100ms to 1h", Quote(text));
  }
  return timeout;
}

void ConfigureLogin(zk::SessionOptions& options, const std::optional<std::string>& auth_file) {
  const char* const env_path = std::getenv("LOCKSTEP_ZK_AUTH_FILE");
  if (!auth_file && (env_path == nullptr || *env_path == '\0')) return;
  options.login = WithErrorContext(auth_file ? "the auth file" : "LOCKSTEP_ZK_AUTH_FILE", [&] {
    return ReadAuthFile(ExpandHome(auth_file ? *auth_file : env_path));
  });
  if (options.login->role == zk::Role::kReader) return;
  // An agent is the leader only of datasets in queue order, and a coordinator only of the others,
  // so the role determines `embedded_leader`.
  options.get_acl = [login = *options.login](const std::string& path) {
    return MakeAcl(login, path, {.embedded_leader = login.role == zk::Role::kAgent});
  };
}

void ConfigureTls(zk::SessionOptions& options, const ZooKeeperTlsFlags& flags) {
  const auto ca = GetTlsPath("--zk-tls-ca", flags.ca, "LOCKSTEP_ZK_TLS_CA");
  const auto certificate = GetTlsPath("--zk-tls-cert", flags.certificate, "LOCKSTEP_ZK_TLS_CERT");
  const auto key = GetTlsPath("--zk-tls-key", flags.key, "LOCKSTEP_ZK_TLS_KEY");
  if (certificate && !key)
    ThrowInvalidInput("the certificate {} needs --zk-tls-key or LOCKSTEP_ZK_TLS_KEY", *certificate);
  if (key && !certificate)
    ThrowInvalidInput("the key {} needs --zk-tls-cert or LOCKSTEP_ZK_TLS_CERT", *key);
  if (certificate && !ca)
    ThrowInvalidInput("the certificate {} needs --zk-tls-ca or LOCKSTEP_ZK_TLS_CA", *certificate);
  if (!ca) return;
  tls::PemPaths paths{.ca = *ca};
  if (certificate && key) paths.identity = {*certificate, *key};
  options.tls_context = WithErrorContext(
      "TLS to ZooKeeper", [&] { return std::make_shared<tls::ClientContext>(paths); });
}

std::vector<std::string> GetPasswords(const zk::SessionOptions& options) {
  std::vector<std::string> passwords = options.login.value_or(zk::Login()).credentials;
  for (std::string& credential : passwords) credential.erase(0, credential.find(':') + 1);
  return passwords;
}

void RequireRole(const zk::SessionOptions& options, const std::vector<zk::Role>& roles) {
  if (!options.login || std::ranges::contains(roles, options.login->role)) return;
  ThrowInvalidInput(
      "this needs the {}'s auth file, but {} is the {}'s",
      fmt::join(roles | std::views::transform([](Role role) { return ToString(role); }),
                "'s or the "),
      options.login->file, ToString(options.login->role));
}

}  // namespace lockstep
