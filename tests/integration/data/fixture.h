// Fixture that calls the publishing code of `lockstep rollout --from` and the agent's staging code
// directly, without ZooKeeper.
#pragma once

#include <gmock/gmock.h>

#include <future>
#include <string>

#include "agent/fetch/staging.h"
#include "tests/integration/data/origin.h"

namespace lockstep::test {

// Allowance for HTTP headers and a small manifest.
inline constexpr uint64_t kOverheadBytes = 32 << 10;

class FetchTest : public testing::Test {
 protected:
  FetchTest();
  ~FetchTest() override;

  // Returns the artifact of each service for the --from values in `arguments`. The spec has the
  // service a, which calls the two shards of b.
  static std::map<std::string, Artifact> PublishForAllServices(
      const std::vector<std::string>& arguments);

  // Returns the artifact that `--from a=SOURCE` would publish.
  static Artifact Publish(const std::string& source);
  static std::string GetPublishError(const std::string& source);

  // Stages `version` from the local disk, or else fetches it. Returns the error, or "" on success.
  std::string FetchVersion(const std::string& version, const Artifact& artifact);

  // The asynchronous form of FetchVersion(). One fetch runs at a time.
  void BeginFetch(const std::string& version, const Artifact& artifact);
  std::string EndFetch();
  void CancelFetch();
  [[nodiscard]] bool WaitForFetchError(const std::string& error_text) const;
  [[nodiscard]] bool WaitForFileSize(const std::string& staged_file, uint64_t min_bytes) const;

  void ExpectVersionEquals(const std::string& version, const fs::path& source) const;

  void ClearNodeDirectory();

  Origin origin;
  const VersionDirectory version_directory{origin.home() / "node"};
  SourceAccess access = GetAccessFromEnvironment();
  ProgressCounter progress;

 private:
  std::string current_version_;
  std::stop_source stop_source_;
  std::future<std::string> fetch_result_;
};

}  // namespace lockstep::test
