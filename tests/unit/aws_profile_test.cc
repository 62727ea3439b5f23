// The AWS shared files, and running and parsing a credential_process.
#include "common/artifact/aws_profile.h"

#include <gmock/gmock.h>

#include <csignal>
#include <thread>

#include "common/artifact/credential_process.h"
#include "common/runtime/process.h"
#include "tests/support/test_utils.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

// Every secret in this file starts with "hush".
auto ThrowsWithoutSecret(const std::string& expected_text) {
  return testing::ThrowsMessage<Error>(AllOf(HasSubstr(expected_text), Not(HasSubstr("hush"))));
}

AwsProfile SelectTestProfile(const std::string& name, std::string_view config,
                             std::string_view credentials = "") {
  return SelectAwsProfile({name, "config", "credentials"}, ParseAwsFile(config, "config"),
                          ParseAwsFile(credentials, "credentials"));
}

TEST(AwsFile, AcceptsByteOrderMarkCrlfCommentsAndIndentation) {
  const AwsFile file = ParseAwsFile(
      "\xEF\xBB\xBF# it's a comment\r\n"
      "[ profile \t \"build farm\" ] ; comment\r\n"
      "  Region=eu-west-1   # comment\r\n"
      "\r\n"
      "  ; comment\r\n"
      "  aws_session_token = a#b;c==\r\n"
      "[default]\r\n"
      "region = first\r\n"
      "output: json\r\n"
      "[default]\r\n"
      "region = second",
      "config");
  const AwsFile expected{
      {"profile build farm", {{"region", "eu-west-1"}, {"aws_session_token", "a#b;c=="}}},
      {"default", {{"region", "second"}, {"output", "json"}}}};
  EXPECT_EQ(file, expected);
}

TEST(AwsFile, NestedSettingsDoNotOverrideTheProfile) {
  const AwsProfile profile = SelectTestProfile("default", R"([default]
region = eu-west-1
s3 =
  region = nested
  endpoint_url = http://nested
credential_process = get-keys
)");
  EXPECT_EQ(profile.settings, S3Settings{.region = "eu-west-1"});
  EXPECT_EQ(profile.credential_process, "get-keys");
}

TEST(AwsFile, ACommandKeepsQuotedCommentCharactersAndMayContinue) {
  const AwsProfile profile = SelectTestProfile("default", R"([default]
credential_process = sh -c "echo \"a\" ; b" 'c # d'
    --role reader # comment
)");
  EXPECT_EQ(profile.credential_process, R"(sh -c "echo \"a\" ; b" 'c # d' --role reader)");
}

TEST(AwsFile, AnErrorNamesTheLineButNotItsContent) {
  for (const char* text : {"[default]\nhush\n", "\nkey = hush\n", "\n[hush\n", "[a]\n= hush"})
    EXPECT_THAT([&] { ParseAwsFile(text, "config"); }, ThrowsWithoutSecret("config:2: expected"));
  EXPECT_THAT([] { ParseAwsFile({"\xFF\xFE[\0", 4}, "config"); }, ThrowsWithoutSecret("UTF-8"));
}

TEST(AwsProfile, OnlyTheConfigFileHasTheProfilePrefix) {
  EXPECT_EQ(SelectTestProfile("x", "[profile x]\nregion=a\n[x]\nregion=b").settings.region, "a");
  EXPECT_EQ(SelectTestProfile("x", "[profile x]\nregion=a", "[x]\nregion=b").settings.region, "b");
  EXPECT_EQ(SelectTestProfile("x", "[default]\nregion=a", "[x]").settings.region, "");
  EXPECT_EQ(SelectTestProfile("default", "[profile default]\nregion=a\n[default]\nregion=b")
                .settings.region,
            "a");
  EXPECT_EQ(SelectTestProfile("default", "").settings, S3Settings());
  EXPECT_THAT([] { SelectTestProfile("x", "[x]", "[profile x]"); },
              ThrowsWithoutSecret("no [profile x] in config, and no [x] in credentials"));
}

TEST(AwsProfile, CredentialSourcesHaveAFixedOrder) {
  const std::string sso = "[default]\nsso_session = company\n";
  const std::string keys =
      sso + "aws_access_key_id=C\naws_secret_access_key=c\naws_session_token=t\n";
  const std::string process = keys + "credential_process = get-keys\n";
  const std::string credentials = "[default]\naws_access_key_id=F\naws_secret_access_key=f\n";
  EXPECT_EQ(SelectTestProfile("default", sso).unsupported_setting, "sso_session");
  EXPECT_EQ(SelectTestProfile("default", keys).settings, (S3Settings{"", "", "C", "c", "t"}));
  EXPECT_EQ(SelectTestProfile("default", process).credential_process, "get-keys");
  EXPECT_EQ(SelectTestProfile("default", process, credentials).settings,
            (S3Settings{"", "", "F", "f"}));
  const AwsProfile role = SelectTestProfile("default", process + "role_arn = arn", credentials);
  EXPECT_EQ(role.unsupported_setting, "role_arn");
  EXPECT_FALSE(role.settings.HasCredentials());
}

TEST(AwsProfile, TheS3ServiceEndpointOverridesTheGeneralOne) {
  const std::string config = R"([services local]
dynamodb =
  endpoint_url = http://dynamodb
s3 =
  endpoint_url = http://s3
[services other]
[default]
endpoint_url = http://general
)";
  const auto get_endpoint = [&](const std::string& line) {
    return SelectTestProfile("default", config + line).settings.endpoint;
  };
  EXPECT_EQ(get_endpoint(""), "http://general");
  EXPECT_EQ(get_endpoint("services = local"), "http://s3");
  EXPECT_EQ(get_endpoint("services = other"), "http://general");
  EXPECT_EQ(get_endpoint("ignore_configured_endpoint_urls = true"), "");
  EXPECT_THAT([&] { get_endpoint("services = typo"); }, ThrowsWithoutSecret("`services`"));
}

TEST(AwsProfile, AMissingFileIsEmptyButAnUnreadableOneIsAnError) {
  const test::TempDirectory directory;
  EXPECT_EQ(ReadAwsProfile({.config_path = directory / "missing"}).settings, S3Settings());
  EXPECT_THAT([&] { ReadAwsProfile({.config_path = directory.path()}); },
              ThrowsWithoutSecret("cannot read " + directory.path().string()));
}

constexpr WallTime kNewYear2030 = std::chrono::sys_days(2030y / 1 / 1);

S3Settings ParseOutputWithFields(const std::string& fields) {
  return ParseProcessCredentials(
      R"({"Version": 1, "AccessKeyId": "ID", "SecretAccessKey": "hush")" + fields + "}\r\n",
      kNewYear2030);
}

TEST(CredentialProcess, TheTokenAndExpirationAreOptional) {
  const S3Settings expected{.access_key_id = "ID", .secret_access_key = "hush"};
  EXPECT_EQ(ParseOutputWithFields(""), expected);
  EXPECT_EQ(ParseOutputWithFields(R"(, "SessionToken": null, "Expiration": null, "A": 1)"),
            expected);
  EXPECT_EQ(ParseOutputWithFields(R"(, "SessionToken": "t")").session_token, "t");
}

TEST(CredentialProcess, AcceptsTheCommonTimeFormats) {
  for (const char* time : {"01:00:00Z", "01:00:00+00:00", "03:00:00+02:00", "00:00:00-0100",
                           "01:00:00.000000123Z", "01:00:00"}) {
    EXPECT_EQ(
        ParseOutputWithFields(fmt::format(R"(, "Expiration": "2030-01-01T{}")", time)).expiration,
        kNewYear2030 + 1h)
        << time;
  }
}

TEST(CredentialProcess, InvalidOutputIsDescribedWithoutItsContent) {
  for (const auto& [output, expected] : std::map<std::string, std::string>{
           {"", "not a JSON object"},
           {R"({"SecretAccessKey": hush})", "not a JSON object"},
           {R"({"SecretAccessKey": "hush"})", R"("Version": 1)"},
           {R"({"Version": 2})", R"("Version": 1)"},
           {R"({"Version": 1, "SecretAccessKey": "hush"})", "must have AccessKeyId"}}) {
    EXPECT_THAT([&] { ParseProcessCredentials(output, kNewYear2030); },
                ThrowsWithoutSecret(expected));
  }
  for (const auto& [fields, expected] : std::map<std::string, std::string>{
           {R"(, "SessionToken": ["hush"])", "SessionToken"},
           {R"(, "SessionToken": "hush\r\nHost: a")", "line break"},
           {R"(, "Expiration": "hush")", "not a time"},
           {R"(, "Expiration": "2029-12-31T23:00:00Z")", "expired at 2029-12-31T23:00:00Z"}}) {
    EXPECT_THAT([&] { ParseOutputWithFields(fields); }, ThrowsWithoutSecret(expected));
  }
}

TEST(CredentialProcess, ReturnsOnlyStandardOutput) {
  EXPECT_EQ(RunCredentialProcess(R"(echo noise >&2; printf %s "a  b")", test::kWaitTimeout, {}),
            "a  b");
}

TEST(CredentialProcess, DoesNotWaitForADaemonThatInheritsItsOutput) {
  const int pid = std::stoi(RunCredentialProcess("sleep 100 & echo $!", test::kWaitTimeout, {}));
  EXPECT_EQ(::kill(pid, SIGKILL), 0);
}

TEST(CredentialProcess, AFailureOmitsTheCommandAndItsOutput) {
  for (const auto& [command, expected] :
       std::map<std::string, std::string>{{"echo hush; echo hush >&2; exit 3", "exited with 3"},
                                          {"/missing/hush", "not found"},
                                          {"yes hush", "wrote more than 64"}}) {
    EXPECT_THAT([&] { RunCredentialProcess(command, test::kWaitTimeout, {}); },
                ThrowsWithoutSecret(expected));
  }
  EXPECT_THAT([] { RunCredentialProcess("sleep 100", 50ms, {}); },
              ThrowsWithoutSecret("timed out after 50ms"));
}

TEST(CredentialProcess, AStopRequestKillsItsProcessGroup) {
  const test::TempDirectory directory;
  const fs::path pid_path = directory / "pid";
  std::jthread runner([&](const std::stop_token& stop) {
    const std::string command = fmt::format("sleep 100 & echo $! >'{}'; wait", pid_path.string());
    EXPECT_THAT([&] { RunCredentialProcess(command, test::kWaitTimeout, stop); },
                ThrowsWithoutSecret("stopped"));
  });
  ASSERT_TRUE(test::WaitUntil([&] { return ReadFileOrEmpty(pid_path).ends_with('\n'); }));
  const std::optional<ProcessRecord> child =
      ReadProcessRecord(std::stoi(ReadFileOrEmpty(pid_path)));
  ASSERT_TRUE(child);
  runner.request_stop();
  EXPECT_TRUE(test::WaitUntil([&] { return !IsProcessRunning(*child); }));
}

}  // namespace
}  // namespace lockstep
