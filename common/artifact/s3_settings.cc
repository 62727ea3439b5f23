#include "common/artifact/s3_settings.h"

#include <regex>

#include "common/artifact/location.h"
#include "common/base/error.h"

namespace lockstep {
namespace {

constexpr std::string_view kS3Prefix = "s3://";

// Amazon's wildcard certificate does not match a bucket name with dots, and a host name does not
// preserve the upper case of a legacy bucket name.
bool SupportsVirtualHost(const std::string& bucket) {
  static const std::regex kDnsLabel("[a-z0-9][a-z0-9-]{1,61}[a-z0-9]");
  return std::regex_match(bucket, kDnsLabel);
}

std::string MakeAmazonHost(const std::string& region) {
  if (region.starts_with("cn-")) return fmt::format("s3.{}.amazonaws.com.cn", region);
  if (region.starts_with("eusc-")) return fmt::format("s3.{}.amazonaws.eu", region);
  return fmt::format("s3.{}.amazonaws.com", region);
}

std::string ValidateS3Endpoint(const std::string& endpoint) {
  if (GetScheme(endpoint) != Scheme::kHttp) {
    ThrowInvalidInput("the S3 endpoint must start with http:// or https://");
  }
  return WithErrorContext("the S3 endpoint", [&] { return ValidateSourceUrl(endpoint); });
}

}  // namespace

void ValidateS3Settings(const S3Settings& settings) {
  if (settings.access_key_id.empty() != settings.secret_access_key.empty()) {
    ThrowInvalidInput("S3 needs both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither");
  }
  for (const std::string* const text : {&settings.region, &settings.access_key_id,
                                        &settings.secret_access_key, &settings.session_token}) {
    if (text->find_first_of("\r\n") == std::string::npos) continue;
    ThrowInvalidInput("an S3 key or the region has a line break in it");
  }
  if (!settings.endpoint.empty()) {
    ValidateS3Endpoint(settings.endpoint);
  } else if (settings.region.find_first_of(" \t\"'/\\:@?#") != std::string::npos) {
    ThrowInvalidInput("the S3 region must be a name such as eu-west-1, without quotes");
  }
}

S3Settings MergeS3Settings(const S3Settings& primary, const S3Settings& fallback) {
  S3Settings merged = primary.HasCredentials() ? primary : fallback;
  merged.endpoint = primary.endpoint.empty() ? fallback.endpoint : primary.endpoint;
  merged.region = primary.region.empty() ? fallback.region : primary.region;
  return merged;
}

std::string GetBucketName(std::string_view location) {
  location.remove_prefix(kS3Prefix.size());
  return std::string(location.substr(0, location.find('/')));
}

std::string MakeS3Url(const S3Settings& settings, std::string_view location) {
  if (!settings.HasAddress()) {
    ThrowInvalidInput(
        "S3 is not set up here; set AWS_ENDPOINT_URL, or AWS_REGION for Amazon's own, or "
        "endpoint_url or region in the AWS profile");
  }
  ValidateS3Settings(settings);
  const std::string_view path = location.substr(kS3Prefix.size());
  if (!settings.endpoint.empty()) return JoinLocation(ValidateS3Endpoint(settings.endpoint), path);
  const std::string host = MakeAmazonHost(settings.region);
  const std::string bucket = GetBucketName(location);
  if (!SupportsVirtualHost(bucket)) return JoinLocation("https://" + host, path);
  return JoinLocation(fmt::format("https://{}.{}", bucket, host),
                      path.substr(std::min(bucket.size() + 1, path.size())));
}

bool IsValidRedirectRegion(const S3Settings& settings, const std::string& region) {
  static const std::regex kAmazonRegion("[a-z]{2,4}(-[a-z]{2,16}){1,2}-[0-9]{1,2}");
  static const std::regex kCustomRegion("[A-Za-z0-9-]{1,63}");
  return std::regex_match(region, settings.endpoint.empty() ? kAmazonRegion : kCustomRegion);
}

}  // namespace lockstep
