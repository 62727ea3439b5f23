// S3 addressing, credential refresh and redirects. A function replaces the server, so no test here
// opens a socket.
#include "common/artifact/s3_client.h"

#include <gmock/gmock.h>

#include <atomic>
#include <future>
#include <latch>

#include "common/artifact/parallel_work.h"
#include "common/artifact/source_errors.h"
#include "tests/support/input_error.h"
#include "tests/support/test_utils.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using test::CaptureInputError;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(S3Url, AmazonUsesAVirtualHostIfTheBucketIsADnsLabel) {
  const S3Settings settings{.region = "eu-west-1"};
  EXPECT_EQ(MakeS3Url(settings, "s3://my-data/a b/c"),
            "https://my-data.s3.eu-west-1.amazonaws.com/a%20b/c");
  EXPECT_EQ(MakeS3Url(settings, "s3://my-data"), "https://my-data.s3.eu-west-1.amazonaws.com");
  for (const std::string& bucket : std::vector<std::string>{"my.data", "MyData", "my_data", "ab",
                                                            "data-", std::string(64, 'a')}) {
    EXPECT_EQ(MakeS3Url(settings, "s3://" + bucket + "/k"),
              "https://s3.eu-west-1.amazonaws.com/" + bucket + "/k");
  }
  EXPECT_EQ(MakeS3Url({.region = "cn-north-1"}, "s3://data/k"),
            "https://data.s3.cn-north-1.amazonaws.com.cn/k");
}

TEST(S3Url, ACustomEndpointUsesThePath) {
  EXPECT_EQ(MakeS3Url({"http://127.0.0.1:1/base", "eu-west-1"}, "s3://data/k"),
            "http://127.0.0.1:1/base/data/k");
}

TEST(S3Url, ARegionMustBePartOfAHostName) {
  EXPECT_THAT(CaptureInputError([] { MakeS3Url({.region = "\"eu-west-1\""}, "s3://data/k"); }),
              HasSubstr("without quotes"));
  for (const char* region : {"eu-west-1", "us-gov-east-1", "ap-southeast-2", "eusc-de-east-1"})
    EXPECT_TRUE(IsValidRedirectRegion({}, region)) << region;
  for (const char* region : {"", "s3", "s3-us-west-2", "eu-west-1.example", "example/", "EU"})
    EXPECT_FALSE(IsValidRedirectRegion({}, region)) << region;
  EXPECT_TRUE(IsValidRedirectRegion({.endpoint = "http://127.0.0.1:1"}, "garage"));
}

TEST(S3Settings, CredentialsAreNotCombinedFromTwoSources) {
  const S3Settings profile{"http://profile", "profile", "P", "p", "token"};
  EXPECT_EQ(MergeS3Settings({"", "region", "E", "e"}, profile),
            (S3Settings{"http://profile", "region", "E", "e"}));
  EXPECT_EQ(MergeS3Settings({.endpoint = "http://own", .session_token = "other"}, profile),
            (S3Settings{"http://own", "profile", "P", "p", "token"}));
}

class CredentialRefresh : public testing::Test {
 protected:
  std::string GetKeyId() { return provider.GetState(load, {}).settings.access_key_id; }

  std::string RefuseCurrentKey() {
    return provider.RefreshState(provider.GetState(load, {}), load, {}).settings.access_key_id;
  }

  WallTime now{1000h};
  std::optional<Duration> lifetime = 1h;
  std::string load_error;
  std::atomic<int> load_count = 0;
  CredentialProvider::Loader load = [this]() -> ProfileState {
    const std::string number = std::to_string(++load_count);
    if (!load_error.empty()) return {.error = load_error};
    return {{.access_key_id = "K" + number,
             .secret_access_key = "secret" + number,
             .expiration = lifetime.transform([this](Duration value) { return now + value; })}};
  };
  CredentialProvider provider{[this] { return now; }};
};

TEST_F(CredentialRefresh, PrecedesExpiration) {
  EXPECT_EQ(GetKeyId(), "K1");
  now += 1h - kCredentialRefreshMargin - 1ms;
  EXPECT_EQ(GetKeyId(), "K1");
  now += 1ms;
  lifetime = 2min;
  EXPECT_EQ(GetKeyId(), "K2");
  now += 59s;
  EXPECT_EQ(GetKeyId(), "K2");
  now += 1s;
  lifetime = 1s;
  EXPECT_EQ(GetKeyId(), "K3");
  now += 1s;
  lifetime.reset();
  EXPECT_EQ(GetKeyId(), "K4");
  now += 1000h;
  EXPECT_EQ(GetKeyId(), "K4");
  EXPECT_THAT(provider.GetSecrets(), ElementsAre("secret1", "secret2", "secret3", "secret4"));
}

TEST_F(CredentialRefresh, NewTokensDoNotEvictTheCurrentSecretKey) {
  load = [this]() -> ProfileState {
    return {{.access_key_id = "K",
             .secret_access_key = "secret",
             .session_token = std::to_string(++load_count)}};
  };
  for (int refresh = 0; refresh < 100; ++refresh) {
    now += kMinCredentialRefreshInterval;
    RefuseCurrentKey();
    ASSERT_THAT(provider.GetSecrets(), testing::Contains("secret")) << refresh;
  }
}

TEST_F(CredentialRefresh, AFailureKeepsTheOldCredentialsAndIsRetriedLater) {
  EXPECT_EQ(GetKeyId(), "K1");
  now += 56min;
  load_error = "failed";
  EXPECT_EQ(GetKeyId(), "K1");
  EXPECT_EQ(RefuseCurrentKey(), "K1");
  EXPECT_EQ(load_count, 2);
  now += 1h;
  EXPECT_EQ(provider.GetState(load, {}).error, "failed");
  load_error.clear();
  EXPECT_EQ(GetKeyId(), "K1");
  now += kMinCredentialRefreshInterval;
  EXPECT_EQ(GetKeyId(), "K4");
  EXPECT_EQ(provider.GetState(load, {}).error, "");
}

TEST_F(CredentialRefresh, RefusalsCauseOneLoadInEachInterval) {
  const ProfileState first = provider.GetState(load, {});
  for (int attempt = 0; attempt < 100; ++attempt) EXPECT_EQ(RefuseCurrentKey(), "K2");
  now += kMinCredentialRefreshInterval;
  EXPECT_EQ(provider.RefreshState(first, load, {}).settings.access_key_id, "K2");
  EXPECT_EQ(RefuseCurrentKey(), "K3");
  now -= 24h;
  EXPECT_EQ(RefuseCurrentKey(), "K4");
}

TEST_F(CredentialRefresh, OtherThreadsUseValidCredentialsDuringALoad) {
  EXPECT_EQ(GetKeyId(), "K1");
  now += 56min;
  const auto load_with_concurrent_reader = [&] {
    EXPECT_EQ(std::async(std::launch::async, [&] { return GetKeyId(); }).get(), "K1");
    return load();
  };
  EXPECT_EQ(provider.GetState(load_with_concurrent_reader, {}).settings.access_key_id, "K2");
}

TEST_F(CredentialRefresh, AStopRequestAffectsOnlyItsOwnThread) {
  std::latch load_started(1);
  std::jthread loader([&](const std::stop_token& stop) {
    const auto load_until_stopped = [&] {
      load_started.count_down();
      SleepUntil(std::chrono::steady_clock::now() + test::kWaitTimeout, stop);
      return ProfileState();
    };
    EXPECT_THROW(provider.GetState(load_until_stopped, stop), Error);
  });
  load_started.wait();
  std::stop_source stopped;
  stopped.request_stop();
  EXPECT_THROW(provider.GetState(load, stopped.get_token()), Error);
  auto key_id = std::async(std::launch::async, [&] { return GetKeyId(); });
  loader.request_stop();
  EXPECT_EQ(key_id.get(), "K1");
}

class S3Requests : public testing::Test {
 protected:
  void WriteConfig(const std::string& settings) {
    test::WriteTestFile(directory / "config", "[default]\n" + settings);
  }

  void WriteKeys(const std::string& key_id) {
    test::WriteTestFile(directory / "credentials",
                        "[default]\naws_secret_access_key = s\naws_access_key_id = " + key_id);
  }

  // Returns "URL KEY_ID" for each request.
  std::vector<std::string> Send(const std::string& location = "s3://data/k") {
    std::vector<std::string> requests;
    client.Send(configured, location, {}, [&](const std::string& url, const S3Settings& settings) {
      requests.push_back(url + " " + settings.access_key_id);
      return respond(settings);
    });
    return requests;
  }

  // "" accepts only unsigned requests.
  void AcceptOnlyKey(const std::string& key_id, const S3Rejection& refusal = {403}) {
    respond = [=](const S3Settings& settings) {
      return settings.access_key_id == key_id ? std::nullopt : std::optional(refusal);
    };
  }

  const test::TempDirectory directory;
  WallTime now;
  S3Client client{
      {.config_path = directory / "config", .credentials_path = directory / "credentials"},
      [this] { return now; }};
  S3Settings configured{.endpoint = "http://s3"};
  std::function<std::optional<S3Rejection>(const S3Settings&)> respond = [](const S3Settings&) {
    return std::nullopt;
  };
};

TEST_F(S3Requests, ARedirectIsRememberedForItsBucketOnly) {
  configured = {.region = "us-east-1"};
  WriteKeys("A");
  respond = [](const S3Settings& settings) -> std::optional<S3Rejection> {
    if (settings.region == "eu-west-1") return std::nullopt;
    return S3Rejection{301, "PermanentRedirect", "eu-west-1"};
  };
  const std::string redirected = "https://data.s3.eu-west-1.amazonaws.com/k A";
  EXPECT_THAT(Send(), ElementsAre("https://data.s3.us-east-1.amazonaws.com/k A", redirected));
  EXPECT_THAT(Send(), ElementsAre(redirected));
  EXPECT_THAT(Send("s3://a.b/k"), ElementsAre("https://s3.us-east-1.amazonaws.com/a.b/k A",
                                              "https://s3.eu-west-1.amazonaws.com/a.b/k A"));
}

TEST_F(S3Requests, AnInvalidRegionOrARedirectLoopIsAnError) {
  configured = {.region = "us-east-1"};
  respond = [](const S3Settings& settings) {
    EXPECT_EQ(settings.region, "us-east-1");
    return S3Rejection{301, "PermanentRedirect", "s3-us-west-2"};
  };
  EXPECT_THAT([&] { Send(); }, ThrowsMessage<Error>(HasSubstr("Set AWS_REGION")));
  respond = [](const S3Settings& settings) {
    return S3Rejection{301, "", settings.region == "eu-west-1" ? "eu-west-2" : "eu-west-1"};
  };
  EXPECT_THAT([&] { Send(); }, ThrowsMessage<Error>(HasSubstr("in the region eu-west-2")));
}

TEST_F(S3Requests, RewrittenKeysAreReadAfterARefusal) {
  WriteKeys("A");
  EXPECT_THAT(Send(), ElementsAre("http://s3/data/k A"));
  WriteKeys("B");
  AcceptOnlyKey("B", {400, "ExpiredToken", "us-east-1"});
  EXPECT_THAT(Send(), ElementsAre("http://s3/data/k A", "http://s3/data/k B"));
}

TEST_F(S3Requests, ConfiguredKeysAreTheOnlyOnesUsed) {
  configured = {.access_key_id = "E", .secret_access_key = "e"};
  WriteConfig("endpoint_url = http://profile\ncredential_process = touch " +
              (directory / "ran").string());
  EXPECT_THAT(Send(), ElementsAre("http://profile/data/k E"));
  AcceptOnlyKey("");
  EXPECT_THAT([&] { Send(); }, ThrowsMessage<NotFoundError>(HasSubstr("missing or forbidden")));
  EXPECT_FALSE(fs::exists(directory / "ran"));
}

TEST_F(S3Requests, AMalformedFileDoesNotAffectConfiguredKeys) {
  configured = {"", "eu-west-1", "E", "e"};
  WriteConfig("malformed");
  EXPECT_THAT(Send(), ElementsAre("https://data.s3.eu-west-1.amazonaws.com/k E"));
}

TEST_F(S3Requests, ConfiguredKeysAndEndpointIgnoreTheProfileRegion) {
  configured = {"http://s3", "", "E", "e"};
  WriteConfig("region = eu-west-1");
  respond = [](const S3Settings& settings) {
    EXPECT_EQ(settings.GetSigningRegion(), "us-east-1");
    return std::nullopt;
  };
  EXPECT_THAT(Send(), ElementsAre("http://s3/data/k E"));
}

TEST_F(S3Requests, APublicBucketIsReadableWithAnotherServersKeys) {
  WriteKeys("A");
  AcceptOnlyKey("");
  EXPECT_THAT(Send(), ElementsAre("http://s3/data/k A", "http://s3/data/k "));
  EXPECT_THAT(Send(), ElementsAre("http://s3/data/k "));
  AcceptOnlyKey("A");
  EXPECT_THAT(Send("s3://other/k"), ElementsAre("http://s3/other/k A"));
  EXPECT_THAT(Send(), ElementsAre("http://s3/data/k ", "http://s3/data/k A"));
  EXPECT_THAT(Send(), ElementsAre("http://s3/data/k A"));
}

TEST_F(S3Requests, AnUnusableProfileFailsOnlyAPrivateBucket) {
  const std::string suggestion =
      "aws configure export-credentials --profile default --format process";
  for (const auto& [settings, expected] :
       std::map<std::string, std::string>{{"sso_session = company", suggestion},
                                          {"role_arn = arn", suggestion},
                                          {"malformed", "config:2: expected"},
                                          {"aws_access_key_id = A", "needs both"},
                                          {"credential_process = exit 3", "exited with 3"}}) {
    WriteConfig(settings);
    now += kMinCredentialRefreshInterval;
    AcceptOnlyKey("");
    EXPECT_THAT(Send(), ElementsAre("http://s3/data/k ")) << settings;
    AcceptOnlyKey("A");
    EXPECT_THAT([&] { Send(); },
                ThrowsMessage<UnauthorizedError>(AllOf(
                    HasSubstr("status 403; the AWS profile \"default\""), HasSubstr(expected))));
  }
}

TEST_F(S3Requests, ACorrectedProfileNeedsNoRestart) {
  configured = {};
  WriteKeys("A");
  EXPECT_THAT(CaptureInputError([&] { Send(); }), HasSubstr("S3 is not set up"));
  for (const auto& [settings, expected] :
       std::map<std::string, std::string>{{"malformed", "config:2: expected"},
                                          {"endpoint_url = s3:9000", "must start with http"}}) {
    WriteConfig(settings);
    now += kMinCredentialRefreshInterval;
    EXPECT_THAT(CaptureInputError([&] { Send(); }), HasSubstr(expected));
  }
  WriteConfig("endpoint_url = http://s3");
  now += kMinCredentialRefreshInterval;
  EXPECT_THAT(Send(), ElementsAre("http://s3/data/k A"));
}

}  // namespace
}  // namespace lockstep
