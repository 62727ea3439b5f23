// Reports about rollouts: `history`, the estimate of `plan`, and `serve --notify`.
#include <fmt/core.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "tests/integration/programs/operator_fixture.h"

namespace lockstep::test {
namespace {

using nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::SizeIs;

using HistoryCommand = OperatorTest;

// Returns a line for each event, such as "start T2" or "finish T2 rolled back".
StringList SummarizeEvents(const json& events) {
  StringList lines;
  for (const json& event : events) {
    std::string& line = lines.emplace_back(event.at("event").get<std::string>());
    for (const char* key : {"version", "outcome"}) {
      if (event.value(key, json()).is_string()) line += " " + event.at(key).get<std::string>();
    }
  }
  return lines;
}

TEST_F(HistoryCommand, RecordsTheUserActionAndTimeOfEachEvent) {
  const std::string start_time = FormatTime(GetWallTime());
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(4));
  WriteTestFile(CreateSource("T2") / "a/bad-reload", "");
  ASSERT_TRUE(StartRollout("T2").WaitForExit(1));
  for (const StringList& command :
       {StringList{"pause", "index"}, {"resume", "index"}, {"node", "drain", "a/a1"}}) {
    ASSERT_TRUE(StartLockstep(command).WaitForExit(0));
  }

  const json events = RunJsonCommand({"history", "index"}).at("events");
  ASSERT_THAT(SummarizeEvents(events),
              ElementsAre("apply", "request T1", "start T1", "finish T1 finished", "request T2",
                          "start T2", "failure T2", "finish T2 rolled back", "start T1",
                          "finish T1 finished", "pause", "resume", "node"));
  const std::string user = events[0].at("by");
  EXPECT_THAT(user, HasSubstr("@"));
  for (const size_t index : {4, 5, 10, 11, 12}) EXPECT_EQ(events[index].at("by"), user);
  EXPECT_EQ(events[8].at("by"), "lockstep");
  for (const json& event : events) {
    EXPECT_GE(event.at("at").get<std::string>(), start_time);
    EXPECT_LE(event.at("at").get<std::string>(), FormatTime(GetWallTime()));
  }
  EXPECT_EQ(events[6].at("nodes"),
            json::array({"a/" + ListNodesThatRanHook("reload", "T2").at(0)}));
  EXPECT_EQ(events[6].at("output"), "reload failed on T2");
  EXPECT_EQ(events[7].at("lowest_capacity"), 0.75);
  EXPECT_TRUE(StartLockstep({"history", "index"}).WaitForExit(0, "lowest capacity 75%"));
}

TEST_F(HistoryCommand, RecordsThePhaseDurationsThatPlanUsesForItsEstimate) {
  for (const char* id : {"a/a1", "a/a2"}) StartAgent(id, {"--reload", "sleep 0.2"});
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  const fs::path spec_path = WriteSpec(kSingleService);
  EXPECT_TRUE(
      RunJsonCommand({"plan", spec_path, "--nodes", "a=2"}).at("duration_seconds").is_null());
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));

  const json finish_event = ListEvents("finish").back();
  EXPECT_EQ(finish_event.at("lowest_capacity"), 0.5);
  double staging_seconds = 0;
  double swap_seconds = 0;
  for (const char* id : {"a/a1", "a/a2"}) {
    const json& phases = finish_event.at("node_seconds").at(id);
    for (const char* phase : {"fetch", "verify", "drain", "reload", "health", "undrain"}) {
      EXPECT_TRUE(phases.contains(phase)) << phase << " is not in " << phases;
    }
    EXPECT_GE(phases.at("reload").get<double>(), 0.2);
    for (const auto& phase : phases.items()) {
      const bool is_staging = phase.key() == "fetch" || phase.key() == "verify";
      (is_staging ? staging_seconds : swap_seconds) += phase.value().get<double>();
    }
  }

  // The nodes fetch in parallel and swap sequentially.
  const auto get_estimate = [&] {
    return RunJsonCommand({"plan", "index"}).at("duration_seconds").get<double>();
  };
  EXPECT_NEAR(get_estimate(), staging_seconds / 2 + swap_seconds, 0.01);
  ASSERT_TRUE(ApplySpec(kSingleService, R"("steps": [{"to": 1, "hold": "1h"}])").WaitForExit(0));
  EXPECT_NEAR(get_estimate(), staging_seconds / 2 + swap_seconds + 3600, 0.01);
}

TEST_F(HistoryCommand, KeepsABoundedNumberOfEventsAndTimings) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(1, R"("min_capacity": "0%")"));
  const std::vector<Event> old_events(kMaxEvents, {.kind = EventKind::kPause, .text = "paused"});
  CommitOp(zk::Op::Set("/lockstep/history/index", Encode(AppendEvents({}, old_events))));
  for (size_t number = 0; number <= kMaxTimedRollouts; ++number) {
    ASSERT_TRUE(StartLockstep({"rollout", "index", "--version", fmt::format("V{}", number)})
                    .WaitForExit(0));
  }
  const StringList lines = SummarizeEvents(RunJsonCommand({"history", "index"}).at("events"));
  ASSERT_THAT(lines, SizeIs(kMaxEvents));
  EXPECT_EQ(lines.back(), fmt::format("finish V{} finished", kMaxTimedRollouts));
  EXPECT_THAT(ListChildren("/lockstep/timings/index"), SizeIs(kMaxTimedRollouts));
}

class Notifications : public OperatorTest {
 protected:
  // The hook appends its input to a file, unless MakeHookFail() is in effect.
  StringList MakeNotifyFlags() {
    return {"--notify", fmt::format("{} && cat >> '{}'", MakeCoordinatorHook("notify"),
                                    (directory / "notifications").string())};
  }

  json ReadNotifications() {
    StringList lines = Split(ReadFileOrEmpty(directory / "notifications"), '\n');
    lines.pop_back();
    return json::parse("[" + Join(lines, ",") + "]");
  }

  bool WaitForNotification(const std::string& summary) {
    return WaitUntil(
        [&] { return std::ranges::count(SummarizeEvents(ReadNotifications()), summary) > 0; });
  }
};

TEST_F(Notifications, AreSentForEachStartHoldFailureAndFinish) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2, kManualCanary));
  ReplaceCoordinator(SIGTERM, MakeNotifyFlags());
  BlockVerifyHook({"a/a2"});
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForNotification("hold T2"));
  UnblockAndFailVerify("a/a2");
  ASSERT_TRUE(rollout.WaitForExit(1));
  ASSERT_TRUE(WaitForNotification("finish T1 finished"));

  const json notifications = ReadNotifications();
  ASSERT_THAT(SummarizeEvents(notifications),
              ElementsAre("start T2", "hold T2", "failure T2", "finish T2 rolled back", "start T1",
                          "finish T1 finished"));
  for (const json& notification : notifications) EXPECT_EQ(notification.at("dataset"), "index");
  EXPECT_EQ(notifications[1].at("nodes"), json::array({"a/a1"}));
  EXPECT_EQ(notifications[2].at("nodes"), json::array({"a/a2"}));
  EXPECT_EQ(notifications[2].at("output"), "verify failed on T2");
}

TEST_F(Notifications, AreSentForABlockedRolloutWithASuggestedAction) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2, R"("absent_grace": "1h")"));
  ReplaceCoordinator(SIGTERM, MakeNotifyFlags());
  StopAgent("a/a2");
  ASSERT_TRUE(StartRollout("T2", {"--detach"}).WaitForExit(0));
  ASSERT_TRUE(WaitForNotification("hold T2"));
  const json notification = ReadNotifications().back();
  EXPECT_EQ(notification.at("rule"), "min_capacity");
  EXPECT_THAT(notification.at("text").get<std::string>(), HasSubstr("bring back a/a2"));
}

TEST_F(Notifications, ThatFailBlockNothingAndAreRetriedByTheNextLeader) {
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  ReplaceCoordinator(SIGTERM, MakeNotifyFlags());
  MakeHookFail(kCoordinatorId, "notify");
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  ASSERT_TRUE(WaitUntil([&] { return ListNodesThatRanHook("notify", "T2").size() >= 2; }));

  ReplaceCoordinator(SIGTERM, MakeNotifyFlags());
  ResetHook(kCoordinatorId, "notify");
  ASSERT_TRUE(WaitForNotification("finish T2 finished"));
  EXPECT_THAT(SummarizeEvents(ReadNotifications()), ElementsAre("start T2", "finish T2 finished"));
}

// A minimal HTTP server for requests whose bodies are one line of JSON.
class Webhook {
 public:
  [[nodiscard]] std::string url() const { return "http://" + port_.address() + "/hook"; }

  // Answers the next request, and returns it.
  [[nodiscard]] std::string ServeNextRequest() const {
    Fd connection;
    std::string request;
    EXPECT_TRUE(WaitUntil([&] {
      if (!connection) connection = Fd(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      std::array<char, 4096> bytes{};
      const ssize_t size = ::recv(connection.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
      if (size > 0) request.append(bytes.data(), size);
      return request.ends_with("}\n");
    }));
    const std::string_view reply = "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n";
    EXPECT_EQ(::send(connection.get(), reply.data(), reply.size(), MSG_NOSIGNAL),
              std::ssize(reply));
    return request;
  }

 private:
  ReservedPort port_;
  Fd listener_ = ListenOnLoopback(port_, SOCK_NONBLOCK);
};

TEST_F(Notifications, ArePostedToAUrl) {
  const Webhook webhook;
  ASSERT_NO_FATAL_FAILURE(DeploySingleService(2));
  ::setenv("no_proxy", "127.0.0.1", 1);
  ReplaceCoordinator(SIGTERM, {"--notify", webhook.url()});
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  json bodies = json::array();
  for (int count = 0; count < 2; ++count) {
    const std::string request = webhook.ServeNextRequest();
    ASSERT_THAT(request, testing::StartsWith("POST /hook "));
    EXPECT_THAT(request, HasSubstr("application/json"));
    bodies.push_back(json::parse(request.substr(request.find("\r\n\r\n"))));
  }
  EXPECT_THAT(SummarizeEvents(bodies), ElementsAre("start T2", "finish T2 finished"));
}

}  // namespace
}  // namespace lockstep::test
