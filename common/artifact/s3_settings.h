// S3 settings as values: their validation and precedence, and the URL that they give a location.
// Pure. Invalid settings throw an Error whose message contains none of their values.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "common/base/units.h"

namespace lockstep {

struct S3Settings {
  std::string endpoint;  // If empty, Amazon's endpoint for `region` is used.
  std::string region;
  std::string access_key_id;  // If empty, requests are not signed.
  std::string secret_access_key;
  std::string session_token;
  std::optional<WallTime> expiration;  // Of the credentials.

  [[nodiscard]] bool HasCredentials() const { return !access_key_id.empty(); }
  [[nodiscard]] bool HasAddress() const { return !endpoint.empty() || !region.empty(); }
  [[nodiscard]] std::string GetSigningRegion() const {
    return region.empty() ? "us-east-1" : region;
  }
  bool operator==(const S3Settings&) const = default;
};

// Accepts settings without an address, which a profile may still supply.
void ValidateS3Settings(const S3Settings& settings);

// Returns `primary`, with `fallback` supplying what it lacks. All credential fields come from the
// same argument.
S3Settings MergeS3Settings(const S3Settings& primary, const S3Settings& fallback);

// In these two, `location` is s3://BUCKET/KEY. Amazon's endpoint gets the bucket in the host name
// if it is a valid DNS label. Any other bucket or endpoint gets it in the path.
std::string GetBucketName(std::string_view location);
std::string MakeS3Url(const S3Settings& settings, std::string_view location);

// Whether `region`, which a server has named, may replace `settings.region`. For Amazon's endpoint
// it becomes part of the host name, so it must have the form of "eu-west-1".
bool IsValidRedirectRegion(const S3Settings& settings, const std::string& region);

}  // namespace lockstep
