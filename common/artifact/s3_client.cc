#include "common/artifact/s3_client.h"

#include "common/artifact/credential_process.h"
#include "common/artifact/parallel_work.h"
#include "common/artifact/source_errors.h"
#include "common/base/text.h"

namespace lockstep {
namespace {

constexpr Duration kCredentialProcessTimeout = std::chrono::minutes(1);

S3Settings RemoveCredentials(const S3Settings& settings) {
  return {.endpoint = settings.endpoint, .region = settings.region};
}

S3Settings LoadProfileCredentials(const AwsProfile& profile, const std::string& profile_name,
                                  const std::stop_token& stop) {
  if (!profile.unsupported_setting.empty()) {
    ThrowInvalidInput(
        "{} is not supported. Set AWS_PROFILE to another profile that has `credential_process = "
        "aws configure export-credentials --profile {} --format process`",
        profile.unsupported_setting, profile_name);
  }
  if (profile.credential_process.empty()) return profile.settings;
  const std::string output =
      RunCredentialProcess(profile.credential_process, kCredentialProcessTimeout, stop);
  return ParseProcessCredentials(output, GetWallTime());
}

// Loads credentials only if `configured` lacks them and the address is valid, so that the provider
// reads the files again until it is.
ProfileState LoadProfileState(const AwsProfileSource& source, const S3Settings& configured,
                              const std::stop_token& stop) {
  ProfileState state;
  try {
    const AwsProfile profile = ReadAwsProfile(source);
    state.settings = RemoveCredentials(profile.settings);
    const S3Settings merged = MergeS3Settings(configured, profile.settings);
    ValidateS3Settings(merged);
    if (merged.HasAddress() && !configured.HasCredentials()) {
      state.settings =
          MergeS3Settings(state.settings, LoadProfileCredentials(profile, source.name, stop));
    }
  } catch (const Error& error) {
    ThrowIfStopped(stop);
    state.error = fmt::format("the AWS profile {}: {}", Quote(source.name), error.what());
  }
  return state;
}

bool IsCredentialRefusal(const S3Rejection& rejection) {
  return rejection.status == 401 || rejection.status == 403 ||
         rejection.error_code == "ExpiredToken" || rejection.error_code == "InvalidToken" ||
         rejection.error_code == "TokenRefreshRequired";
}

// Amazon also names the region in other errors, where it equals the request's.
bool IsRegionRedirect(const S3Rejection& rejection, const S3Settings& settings) {
  return rejection.status <= 400 && rejection.bucket_region != settings.GetSigningRegion() &&
         IsValidRedirectRegion(settings, rejection.bucket_region);
}

[[noreturn]] void ThrowS3Rejection(const std::string& location, const S3Rejection& rejection,
                                   const std::string& profile_error) {
  const std::string status_text = FormatHttpStatus(rejection.status, rejection.error_code);
  const std::string message = fmt::format("cannot read {}: {}{}{}", location, status_text,
                                          profile_error.empty() ? "" : "; ", profile_error);
  if (rejection.status == 403 && profile_error.empty())
    ThrowFailure<NotFoundError>("{} is missing or forbidden: {}", location, status_text);
  if (IsCredentialRefusal(rejection)) ThrowFailure<UnauthorizedError>("{}", message);
  const std::string& region = rejection.bucket_region;
  const bool is_wrong_region =
      rejection.error_code == "PermanentRedirect" ||
      (!region.empty() &&
       (rejection.status < 400 || rejection.error_code == "AuthorizationHeaderMalformed"));
  if (!is_wrong_region) ThrowFailure("{}", message);
  ThrowFailure(
      "cannot read {}: the bucket is in {} (status {}). Set AWS_REGION, or s3.region in the "
      "agent's file, and any endpoint to match",
      location, region.empty() ? "another region" : "the region " + region, rejection.status);
}

}  // namespace

std::string FormatHttpStatus(long status, const std::string& error_code) {
  return fmt::format("status {}{}", status, error_code.empty() ? "" : " (" + error_code + ")");
}

void S3Client::Send(const S3Settings& configured, const std::string& location,
                    const std::stop_token& stop, const Sender& send) {
  ValidateS3Settings(configured);
  if (const std::optional<S3Settings> settings = GetBucketState(location).unsigned_settings) {
    if (!SendToBucketRegion(*settings, location, send)) return;
    SetUnsignedSettings(location, std::nullopt);
  }
  const auto load_profile = [&] { return LoadProfileState(source_, configured, stop); };
  // With keys and an endpoint, the profile could add only a region, which may be another server's.
  const bool needs_profile = !configured.HasCredentials() || configured.endpoint.empty();
  ProfileState profile = needs_profile ? provider_.GetState(load_profile, stop) : ProfileState();
  S3Settings settings = MergeS3Settings(configured, profile.settings);
  // If there is no valid URL, the profile's error is the cause.
  if (!profile.error.empty() && !TryRun(stop, [&] { MakeS3Url(settings, location); }))
    ThrowInvalidInput("{}", profile.error);
  std::optional<S3Rejection> rejection = SendToBucketRegion(settings, location, send);
  if (configured.HasCredentials()) {
    if (rejection) ThrowS3Rejection(location, *rejection, "");
    return;
  }
  if (rejection && IsCredentialRefusal(*rejection)) {
    profile = provider_.RefreshState(profile, load_profile, stop);
    const S3Settings refused =
        std::exchange(settings, MergeS3Settings(configured, profile.settings));
    if (settings != refused) rejection = SendToBucketRegion(settings, location, send);
  }
  if (!rejection) {
    // A public bucket must not wait for a failing credential_process again.
    if (!settings.HasCredentials() && !profile.error.empty())
      SetUnsignedSettings(location, settings);
    return;
  }
  // The profile may be for another account or server, and the bucket public.
  if (!settings.HasCredentials() || SendToBucketRegion(RemoveCredentials(settings), location, send))
    ThrowS3Rejection(location, *rejection, profile.error);
  SetUnsignedSettings(location, RemoveCredentials(settings));
}

std::optional<S3Rejection> S3Client::SendToBucketRegion(S3Settings settings,
                                                        const std::string& location,
                                                        const Sender& send) {
  const auto regions = GetBucketState(location).region_by_endpoint;
  if (regions.contains(settings.endpoint)) settings.region = regions.at(settings.endpoint);
  std::optional<S3Rejection> rejection = send(MakeS3Url(settings, location), settings);
  if (!rejection || !IsRegionRedirect(*rejection, settings)) return rejection;
  settings.region = rejection->bucket_region;
  {
    const std::scoped_lock lock(mutex_);
    buckets_[GetBucketName(location)].region_by_endpoint[settings.endpoint] = settings.region;
  }
  return send(MakeS3Url(settings, location), settings);
}

S3Client::BucketState S3Client::GetBucketState(const std::string& location) {
  const std::scoped_lock lock(mutex_);
  return buckets_[GetBucketName(location)];
}

void S3Client::SetUnsignedSettings(const std::string& location,
                                   std::optional<S3Settings> settings) {
  const std::scoped_lock lock(mutex_);
  buckets_[GetBucketName(location)].unsigned_settings = std::move(settings);
}

}  // namespace lockstep
