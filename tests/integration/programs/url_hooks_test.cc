// Health hooks and canary checks that are URLs.
#include <atomic>
#include <csignal>
#include <mutex>
#include <thread>

#include "common/http/server.h"
#include "tests/integration/programs/operator_fixture.h"

namespace lockstep::test {
namespace {

// Runs an HTTP server that answers every request as the last SetResponse() specified.
class UrlHooks : public OperatorTest {
 protected:
  [[nodiscard]] std::string url() const { return "http://" + port_.address() + "/hook"; }

  void SetResponse(int status, const std::string& body) {
    const std::lock_guard lock(mutex_);
    response_ = {status, body};
  }

  std::atomic<int> request_count = 0;

 private:
  const ReservedPort port_;
  std::mutex mutex_;
  HttpResponse response_;
  AsioLoop server_loop_;
  Subscription server_ =
      ServeHttp(server_loop_, {"127.0.0.1", port_.number()},
                [this](const HttpRequest& /*request*/, const RespondCallback& respond) {
                  const std::lock_guard lock(mutex_);
                  ++request_count;
                  respond(response_);
                });
  std::jthread thread_{[this](const std::stop_token& stop) {
    while (!stop.stop_requested()) server_loop_.RunUntil([] { return false; }, Duration(10));
  }};
};

TEST_F(UrlHooks, HealthPassesOnlyOnceTheBodyNamesTheVersion) {
  SetResponse(200, "loaded T1");
  StartAgent("a/a1", {"--health", url(), "--health-expect", "loaded {version}"});
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  const ChildProcess& rollout = StartRollout("T2");
  for (const auto& [status, body] : {std::pair{200, "loaded T22"}, {503, "loaded T2"}}) {
    SetResponse(status, body);
    // A second request shows that the first did not pass.
    const int request_count_before = request_count;
    ASSERT_TRUE(WaitUntil([&] { return request_count >= request_count_before + 2; })) << body;
    EXPECT_FALSE(ReadRoutingConfig("a/a1").gate.open);
  }
  SetResponse(200, "loaded T2");
  ASSERT_TRUE(rollout.WaitForExit(0));
  ExpectAllServe("T2");
}

TEST_F(UrlHooks, ACheckPassesOrRollsBackByItsStatus) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2, R"("steps": [{"to": 1, "hold": "1ms"}])"));
  ReplaceCoordinator(SIGTERM, {"--check", url()});
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  EXPECT_GT(request_count, 0);

  SetResponse(500, "recall fell by half");
  const ChildProcess& rollout = StartRollout("T3");
  ASSERT_TRUE(rollout.WaitForExit(1, "T3 was rolled back"));
  EXPECT_TRUE(rollout.WaitForOutput("recall fell by half"));
  EXPECT_THAT(ListNodesThatRanHook("drain", "T3"), testing::SizeIs(1));
  ExpectAllServe("T2");
}

}  // namespace
}  // namespace lockstep::test
