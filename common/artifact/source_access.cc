#include "common/artifact/source_access.h"

#include <algorithm>
#include <boost/algorithm/string/predicate.hpp>
#include <cstdlib>

#include "common/artifact/parallel_work.h"
#include "common/base/files.h"

namespace lockstep {
namespace {

// The maximum idle time that is credited toward later transfers.
constexpr Duration kMaxBurst(50);

std::string GetFirstSetVariable(std::initializer_list<const char*> variables,
                                const char* default_value = "") {
  for (const char* const name : variables) {
    if (const char* const value = std::getenv(name); value && *value) return value;
  }
  return default_value;
}

S3Settings GetS3SettingsFromEnvironment() {
  return {.endpoint = GetFirstSetVariable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}),
          .region = GetFirstSetVariable({"AWS_REGION", "AWS_DEFAULT_REGION"}),
          .access_key_id = GetFirstSetVariable({"AWS_ACCESS_KEY_ID"}),
          .secret_access_key = GetFirstSetVariable({"AWS_SECRET_ACCESS_KEY"}),
          .session_token = GetFirstSetVariable({"AWS_SESSION_TOKEN"})};
}

// Without HOME, this queries the user database, which may block.
AwsProfileSource GetProfileSourceFromEnvironment() {
  return {.name = GetFirstSetVariable({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"}, "default"),
          .config_path = ExpandHome(GetFirstSetVariable({"AWS_CONFIG_FILE"}, "~/.aws/config")),
          .credentials_path = ExpandHome(
              GetFirstSetVariable({"AWS_SHARED_CREDENTIALS_FILE"}, "~/.aws/credentials")),
          .ignore_endpoint =
              boost::iequals(GetFirstSetVariable({"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"}), "true")};
}

}  // namespace

Instant Throttle::Reserve(size_t bytes) {
  const Instant earliest_start = std::chrono::steady_clock::now() - kMaxBurst;
  const std::lock_guard lock(mutex_);
  return next_available_ = std::max(next_available_, earliest_start) +
                           std::chrono::nanoseconds(bytes * 1'000'000'000 / rate_);
}

void Throttle::Acquire(size_t bytes, const std::stop_token& stop) {
  const Instant ready_time = Reserve(bytes);
  if (ready_time > std::chrono::steady_clock::now()) SleepUntil(ready_time, stop);
}

std::vector<std::string> SourceAccess::GetSecrets() const {
  // Hooks inherit the environment's credentials, even if a configuration file overrides them.
  const S3Settings inherited = GetS3SettingsFromEnvironment();
  std::vector<std::string> values{s3.secret_access_key, s3.session_token,
                                  inherited.secret_access_key, inherited.session_token};
  std::erase(values, "");
  values.append_range(s3_client->GetSecrets());
  return values;
}

SourceAccess GetAccessFromEnvironment() {
  return {.s3 = GetS3SettingsFromEnvironment(),
          .s3_client = std::make_shared<S3Client>(GetProfileSourceFromEnvironment()),
          .ca_file = GetFirstSetVariable({"SSL_CERT_FILE", "AWS_CA_BUNDLE"})};
}

}  // namespace lockstep
