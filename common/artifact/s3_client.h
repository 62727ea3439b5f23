// Chooses the region and credentials of each S3 request, and repeats a request that S3 redirects or
// refuses. The caller does the HTTP. Thread-safe: all of a program's readers share one instance,
// which reads no file and runs no process before the first Send().
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "common/artifact/aws_profile.h"
#include "common/artifact/credential_provider.h"

namespace lockstep {

// A response that another region or other credentials may resolve: 3xx, 400, 401 or 403.
struct S3Rejection {
  long status = 0;
  std::string error_code;     // Such as "ExpiredToken". May be empty.
  std::string bucket_region;  // As the server names it. May be empty.
};

// Returns text such as "status 403 (AccessDenied)".
std::string FormatHttpStatus(long status, const std::string& error_code);

class S3Client {
 public:
  // Sends one request to `url`, signed if `settings` has credentials, and follows no redirect.
  // Returns nullopt only on success, and throws for a failure that is not a rejection.
  using Sender =
      std::function<std::optional<S3Rejection>(const std::string& url, const S3Settings& settings)>;

  explicit S3Client(AwsProfileSource source = {}, CredentialProvider::WallClock clock = GetWallTime)
      : source_(std::move(source)), provider_(std::move(clock)) {}

  // Calls `send` until it returns no rejection. `configured` takes precedence over the profile.
  // Unless it has credentials, a refusal causes a refresh, and then an unsigned request in case the
  // bucket is public. Throws for the final rejection: NotFoundError or a subclass for a refusal.
  void Send(const S3Settings& configured, const std::string& location, const std::stop_token& stop,
            const Sender& send);

  // Returns the secrets that have been loaded from the profile.
  [[nodiscard]] std::vector<std::string> GetSecrets() const { return provider_.GetSecrets(); }

 private:
  struct BucketState {
    std::map<std::string, std::string> region_by_endpoint;  // From redirects.
    // Set if the bucket was readable only without the profile's credentials.
    std::optional<S3Settings> unsigned_settings;
  };

  // Follows at most one redirect.
  std::optional<S3Rejection> SendToBucketRegion(S3Settings settings, const std::string& location,
                                                const Sender& send);
  BucketState GetBucketState(const std::string& location);
  void SetUnsignedSettings(const std::string& location, std::optional<S3Settings> settings);

  const AwsProfileSource source_;
  CredentialProvider provider_;
  std::mutex mutex_;  // Guards `buckets_`.
  std::map<std::string, BucketState> buckets_;
};

}  // namespace lockstep
