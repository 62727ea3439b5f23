// A temporary directory of data sources, served on loopback by a real nginx and a real S3 server.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "common/runtime/process.h"
#include "tests/support/test_utils.h"

namespace lockstep::test {

inline constexpr size_t kMiB = size_t{1} << 20;

// The secrets share the prefix "hush", for which the leak tests search.
inline constexpr const char* kS3Key = "TESTKEYID";
inline constexpr const char* kS3Secret = "hush-s3-secret";
inline constexpr const char* kS3Token = "hush-session-token";
inline constexpr const char* kWebPassword = "hush-web-password";
inline constexpr const char* kNoS3ServerMessage =
    "rclone is not installed; scripts/test needs micromamba";

// Unsets NETRC and every AWS_* variable, and then sets `variables`.
void SetSourceEnvironment(const std::map<std::string, std::string>& variables);

// The same seed gives the same bytes, which do not compress.
std::string MakeRandomBytes(size_t byte_count, uint64_t seed);

// Maps each path below `root` to its type, mode and content hash. Uses no product code.
std::map<std::string, std::string> DescribeTree(const fs::path& root);

// The constructor also sets HOME, which has a .netrc, and the S3 and certificate variables, so that
// this process and its children use only these servers.
class Origin {
 public:
  Origin();
  Origin(const Origin&) = delete;
  Origin& operator=(const Origin&) = delete;
  ~Origin();

  [[nodiscard]] fs::path root() const { return directory_ / "www"; }
  [[nodiscard]] fs::path home() const { return directory_.path(); }
  fs::path operator/(const fs::path& name) const { return root() / name; }

  // Runs `script` in root(), with the built programs in PATH. Throws if the script fails.
  void RunShell(const std::string& script) const;

  // URLs of root().
  [[nodiscard]] std::string http_url() const { return "http://" + http_port_.address(); }
  [[nodiscard]] std::string https_url() const { return "https://" + https_port_.address(); }
  [[nodiscard]] std::string no_ranges_url() const { return http_url() + "/no-ranges"; }
  [[nodiscard]] std::string basic_auth_url() const { return http_url() + "/private"; }
  static std::string s3_url() { return "s3://www"; }

  // A path to append to http_url() or https_url() that redirects to the loopback `address`.
  static std::string MakeRedirectPath(const std::string& address) { return "/to/" + address; }
  [[nodiscard]] int port() const { return http_port_.number(); }

  // Returns false if rclone is not installed.
  [[nodiscard]] bool StartS3();

  // FailRequests() makes nginx answer 503. StallResponses() limits a response to one byte per
  // second after 1 MiB. Both apply to requests that begin after the call, until ClearFaults().
  void FailRequests() const { WriteTestFile(directory_ / "failing", ""); }
  void StallResponses() const { WriteTestFile(directory_ / "stalling", ""); }
  void ClearFaults() const;

  // Returns the bytes that nginx has logged since the last call, with headers. Counts only requests
  // that have ended.
  uint64_t TakeBytesSent();

 private:
  TempDirectory directory_;
  ReservedPort http_port_;
  ReservedPort https_port_;
  ReservedPort s3_port_;
  std::optional<Process> nginx_;
  std::optional<Process> rclone_;
  uint64_t reported_bytes_ = 0;
};

}  // namespace lockstep::test
