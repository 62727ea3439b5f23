// SourceReader with an AWS profile, against a mock S3 server on loopback.
#include <gmock/gmock.h>
#include <httplib.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "common/artifact/source_reader.h"
#include "tests/integration/data/origin.h"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

// Answers each request with "content", unless the handler changes the response.
class MockS3Server {
 public:
  MockS3Server() {
    // An idle connection would keep one of the server's few threads.
    server_.set_keep_alive_max_count(1);
    server_.Get(".*", [this](const httplib::Request& request, httplib::Response& response) {
      const std::scoped_lock lock(mutex_);
      authorizations_.push_back(request.get_header_value("Authorization"));
      response.body = "content";
      if (handler_) handler_(request, response);
    });
    url_ = fmt::format("http://127.0.0.1:{}", server_.bind_to_any_port("127.0.0.1"));
    thread_ = std::jthread([this] { server_.listen_after_bind(); });
    // stop() has no effect until the server is running.
    EXPECT_TRUE(WaitUntil([&] { return server_.is_running(); }));
  }
  ~MockS3Server() { server_.stop(); }

  [[nodiscard]] const std::string& url() const { return url_; }

  void SetHandler(httplib::Server::Handler handler) {
    const std::scoped_lock lock(mutex_);
    handler_ = std::move(handler);
  }

  // Refuses a request whose session token is not `token`.
  void RequireToken(const std::string& token, int status, const std::string& error_code) {
    SetHandler([=](const httplib::Request& request, httplib::Response& response) {
      const std::string actual = request.get_header_value("x-amz-security-token");
      if (actual == token) return;
      response.status = status;
      response.body = fmt::format("<Code>{}</Code><Token-0>{}</Token-0>", error_code, actual);
    });
  }

  // Returns the Authorization header of each request since the last call.
  std::vector<std::string> TakeAuthorizations() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(authorizations_, {});
  }

 private:
  std::mutex mutex_;
  httplib::Server::Handler handler_;
  std::vector<std::string> authorizations_;
  std::string url_;
  httplib::Server server_;
  std::jthread thread_;
};

class S3Profile : public testing::Test {
 protected:
  // Run number N of the credential_process returns the key id KEYN and the token hush-N.
  S3Profile() {
    SetSourceEnvironment({{"HOME", home.path()}, {"no_proxy", "*"}});
    WriteTestFile(home / "get keys", R"(echo >>"$HOME/runs"; run=$(wc -l <"$HOME/runs")
      printf '{"Version": 1, "AccessKeyId": "KEY%s", "SecretAccessKey": "hush-secret",
               "SessionToken": "hush-%s", "Expiration": "9999-01-01T00:00:00Z"}' $run $run)");
    WriteTestFile(home / ".aws/config", fmt::format("[default]\nendpoint_url = {}\nregion = north\n"
                                                    "credential_process = sh \"{}/get keys\"\n",
                                                    server.url(), home.path().string()));
    access = GetAccessFromEnvironment();
  }

  // Returns the content, or the error message.
  static std::string ReadObject(SourceReader& source_reader,
                                const std::string& location = "s3://data/k") {
    std::string content;
    try {
      source_reader.Read(location, {}, [&](std::string_view bytes) { content += bytes; });
    } catch (const Error& error) {
      return error.what();
    }
    return content;
  }

  // Each stream has a copy of `access`, as each fetch of an agent has.
  std::vector<std::string> ReadOnEightStreams() {
    std::vector<std::string> results(8);
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (std::string& result : results) {
      threads.emplace_back([this, &result, stream_access = access] {
        SourceReader stream_reader(stream_access, {{}, progress});
        result = ReadObject(stream_reader);
      });
    }
    threads.clear();
    return results;
  }

  [[nodiscard]] size_t CountProcessRuns() const { return ReadFileOrEmpty(home / "runs").size(); }

  const TempDirectory home;
  MockS3Server server;
  SourceAccess access;
  ProgressCounter progress;
  SourceReader reader{access, {{}, progress}};
};

TEST_F(S3Profile, AllStreamsShareOneProcessRunForEachRefresh) {
  server.RequireToken("hush-1", 400, "ExpiredToken");
  EXPECT_THAT(ReadOnEightStreams(), Each("content"));
  EXPECT_EQ(CountProcessRuns(), 1);
  EXPECT_THAT(server.TakeAuthorizations(),
              Each(AllOf(HasSubstr("Credential=KEY1/"), HasSubstr("/north/s3/"))));

  server.RequireToken("hush-2", 400, "ExpiredToken");
  EXPECT_THAT(ReadOnEightStreams(), Each("content"));
  EXPECT_EQ(CountProcessRuns(), 2);
  EXPECT_THAT(access.GetSecrets(), ElementsAre("hush-1", "hush-secret", "hush-2"));
}

TEST_F(S3Profile, APersistentRefusalDoesNotRepeatTheProcess) {
  server.RequireToken("other", 403, "AccessDenied");
  access.missing_timeout = Duration(300);
  EXPECT_THAT(ReadOnEightStreams(),
              Each("s3://data/k is missing or forbidden: status 403 (AccessDenied)"));
  EXPECT_EQ(CountProcessRuns(), 2);
}

TEST_F(S3Profile, Status401AlsoCausesARefresh) {
  server.RequireToken("hush-2", 401, "Unauthorized");
  EXPECT_EQ(ReadObject(reader), "content");
  EXPECT_THAT(server.TakeAuthorizations(), ElementsAre(HasSubstr("KEY1/"), HasSubstr("KEY2/")));
}

TEST_F(S3Profile, TheRequestForAPublicBucketHasNoCredentials) {
  server.RequireToken("", 403, "InvalidAccessKeyId");
  EXPECT_EQ(ReadObject(reader), "content");
  EXPECT_THAT(server.TakeAuthorizations(), ElementsAre(HasSubstr("KEY1/"), HasSubstr("KEY2/"), ""));
}

TEST_F(S3Profile, ATransientErrorDoesNotMarkABucketAsPublic) {
  const auto set_statuses = [&](int signed_status, int unsigned_status) {
    server.SetHandler([=](const httplib::Request& request, httplib::Response& response) {
      response.status = request.has_header("Authorization") ? signed_status : unsigned_status;
    });
  };
  access.max_attempts = 1;
  set_statuses(403, 503);
  EXPECT_EQ(ReadObject(reader), "cannot read s3://data/k: status 503");
  set_statuses(200, 404);
  EXPECT_EQ(ReadObject(reader), "content");
}

TEST_F(S3Profile, OneReaderAlternatesBetweenAPasswordAndASignature) {
  WriteTestFile(home / ".netrc", "machine 127.0.0.1 login node password web\n");
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(ReadObject(reader, server.url() + "/k"), "content");
    EXPECT_EQ(ReadObject(reader), "content");
    EXPECT_THAT(server.TakeAuthorizations(), ElementsAre("Basic bm9kZTp3ZWI=", HasSubstr("KEY1/")));
  }
}

TEST_F(S3Profile, ARedirectChangesTheSignatureButNotTheHost) {
  MockS3Server other_server;
  for (const int status : {301, 307, 400}) {
    const std::string region = fmt::format("south-{}", status);
    server.SetHandler(
        [&, status, region](const httplib::Request& request, httplib::Response& response) {
          if (request.get_header_value("Authorization").contains(region)) return;
          response.status = status;
          response.set_header("Location", other_server.url());
          if (status != 400) response.set_header("x-amz-bucket-region", region);
          response.body = status == 400 ? "<Region>" + region + "</Region>"
                                        : "<Endpoint>" + other_server.url() + "</Endpoint>";
        });
    EXPECT_EQ(ReadObject(reader), "content");
    EXPECT_THAT(server.TakeAuthorizations(),
                ElementsAre(Not(HasSubstr(region)), HasSubstr(region)));
    EXPECT_THAT(ReadOnEightStreams(), Each("content"));
    EXPECT_THAT(server.TakeAuthorizations(), Each(HasSubstr(region)));
  }
  server.SetHandler([&](const httplib::Request&, httplib::Response& response) {
    response.set_redirect(other_server.url(), 307);
  });
  EXPECT_EQ(ReadObject(reader), "cannot read s3://data/k: status 307");
  EXPECT_THAT(other_server.TakeAuthorizations(), IsEmpty());
}

TEST_F(S3Profile, VariablesSelectTheFilesAndOverrideTheProfile) {
  WriteTestFile(home / "config", "[profile build]\nregion = east\nendpoint_url = " + server.url());
  WriteTestFile(home / "keys", "[build]\naws_access_key_id = FILE\naws_secret_access_key = f\n");
  SetSourceEnvironment({{"AWS_PROFILE", "build"},
                        {"AWS_CONFIG_FILE", "~/config"},
                        {"AWS_SHARED_CREDENTIALS_FILE", home / "keys"}});
  access = GetAccessFromEnvironment();
  EXPECT_EQ(ReadObject(reader), "content");
  EXPECT_THAT(server.TakeAuthorizations(),
              ElementsAre(AllOf(HasSubstr("FILE/"), HasSubstr("/east/"))));

  SetSourceEnvironment(
      {{"AWS_REGION", "west"}, {"AWS_ACCESS_KEY_ID", "ENV"}, {"AWS_SECRET_ACCESS_KEY", "e"}});
  access = GetAccessFromEnvironment();
  EXPECT_EQ(ReadObject(reader), "content");
  EXPECT_THAT(server.TakeAuthorizations(),
              ElementsAre(AllOf(HasSubstr("ENV/"), HasSubstr("/west/"))));
  EXPECT_EQ(CountProcessRuns(), 0);
}

TEST_F(S3Profile, OtherSourcesDoNotUseTheProfile) {
  WriteTestFile(home / "file", "content");
  EXPECT_EQ(ReadObject(reader, home / "file"), "content");
  EXPECT_EQ(ReadObject(reader, server.url() + "/k"), "content");
  EXPECT_THAT(server.TakeAuthorizations(), ElementsAre(""));
  EXPECT_EQ(CountProcessRuns(), 0);
}

}  // namespace
}  // namespace lockstep::test
