// The Gate's request counts, and their delivery from an AgentLink to the agent's RoutesFile.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <optional>
#include <stdexcept>
#include <thread>

#include "agent/routing/routes_file.h"
#include "common/routing/request_report.h"
#include "common/runtime/asio_loop.h"
#include "sdk/routing/agent_link.h"
#include "sdk/routing/request_counters.h"
#include "tests/support/test_utils.h"

namespace lockstep {
namespace {

using internal::RequestCounters;
using std::chrono::milliseconds;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Key;
using Clock = std::chrono::steady_clock;

GateState MakeGateState(const std::string& version) { return {true, {{"index", version}}}; }

void SendRequest(Gate& gate, bool is_error = false) {
  Ticket ticket = gate.Enter("");
  EXPECT_TRUE(ticket);
  if (is_error) ticket.MarkError();
}

class GateCounts : public testing::Test {
 protected:
  GateCounts() { gate_.Apply(MakeGateState("T1")); }
  RequestCounts TakeCounts() { return gate_.TakeRequestCounts()["index=T1"]; }

  Gate gate_;
};

TEST_F(GateCounts, IncludeMarkedErrorsAndExceptionsButNoRefusals) {
  SendRequest(gate_);
  SendRequest(gate_, true);
  gate_.Enter("index=T2").MarkError();
  const auto throw_in_handler = [&] {
    const Ticket ticket = gate_.Enter("index=T1, model=M1");
    throw std::runtime_error("handler failed");
  };
  EXPECT_THROW(throw_in_handler(), std::runtime_error);

  const RequestCounts counts = TakeCounts();
  EXPECT_EQ(counts.request_count(), 3);
  EXPECT_EQ(counts.error_count, 2);
  EXPECT_THAT(gate_.TakeRequestCounts(), IsEmpty());
}

TEST_F(GateCounts, IncludeAMovedTicketOnce) {
  std::optional<Ticket> ticket = gate_.Enter("");
  ticket->MarkError();
  *ticket = gate_.Enter("");
  EXPECT_EQ(TakeCounts().error_count, 1);
  std::thread([moved_ticket = std::move(*ticket)] {}).join();
  ticket.reset();
  const RequestCounts counts = TakeCounts();
  EXPECT_EQ(counts.request_count(), 1);
  EXPECT_EQ(counts.error_count, 0);
}

TEST_F(GateCounts, HaveTheLifetimeAndVersionsOfTheTicket) {
  std::optional<Ticket> ticket = gate_.Enter("");
  const Clock::time_point end_time = Clock::now() + milliseconds(5);
  gate_.Apply(MakeGateState("T2"));
  SendRequest(gate_);
  EXPECT_THAT(gate_.TakeRequestCounts(), ElementsAre(Key("index=T2")));
  ASSERT_TRUE(test::WaitUntil([&] { return Clock::now() > end_time; }));
  ticket.reset();
  EXPECT_TRUE(gate_.ReleaseUnusedRoutesFileLocks());

  const RequestCounts counts = TakeCounts();
  EXPECT_EQ(counts.request_count(), 1);
  for (size_t index = 0; index < GetLatencyBucket(milliseconds(5)); ++index)
    EXPECT_EQ(counts.latency_buckets[index], 0);
}

TEST_F(GateCounts, KeepTheirTotalsAtAHighRate) {
  constexpr int kThreadCount = 20;
  constexpr int kRequestsPerThread = 10'000;
  std::vector<std::jthread> threads(kThreadCount);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < kRequestsPerThread; ++i) SendRequest(gate_, i % 10 == 0);
    });
  }
  threads.clear();
  const RequestCounts counts = TakeCounts();
  constexpr uint64_t kRequestCount = uint64_t{kThreadCount} * kRequestsPerThread;
  EXPECT_EQ(counts.error_count, kRequestCount / 10);
  EXPECT_GE(counts.request_count(), kRequestCount);
  EXPECT_LT(counts.request_count(),
            kRequestCount + (internal::kStripeCount * RequestCounters::kMaxSampleWeight));
}

TEST_F(GateCounts, NotifyOnlyOnceAndOnlyOnRequest) {
  const Fd event(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  eventfd_t notification_count = 0;
  gate_.NotifyOnNextCount(event.get());
  EXPECT_NE(::eventfd_read(event.get(), &notification_count), 0);
  SendRequest(gate_);
  SendRequest(gate_);
  EXPECT_EQ(::eventfd_read(event.get(), &notification_count), 0);
  EXPECT_EQ(notification_count, 1);
}

TEST(LatencySample, IsNotBiasedByPeriodicTraffic) {
  constexpr int kRequestCount = 4'000'000;
  for (const int period : {2, 10, 32, 63}) {
    RequestCounters counters("index=T1", nullptr);
    double total_weight = 0;
    int timed_count = 0;
    for (int i = 0; i < kRequestCount; ++i) {
      const uint32_t weight = counters.DrawSampleWeight();
      if (weight > 0) ++timed_count;
      if (i % period == 0) total_weight += weight;
    }
    EXPECT_NEAR(total_weight * period / kRequestCount, 1, 0.1) << period;
    EXPECT_LT(timed_count, kRequestCount / 25);
  }
}

TEST(RequestReportFormat, PreservesEveryBucket) {
  RequestReport report{.versions = "index=T1, model=M1", .counts = {.error_count = 7}};
  for (size_t index = 0; index < kLatencyBucketCount; ++index)
    report.counts.latency_buckets[index] = index + 1;
  EXPECT_EQ(DecodeRequestReport(EncodeRequestReport(report)), report);
}

TEST(RequestReportFormat, NormalizesVersionsAndIgnoresUnknownFields) {
  EXPECT_EQ(DecodeRequestReport(R"({"errors": 1, "new": {}, "versions": "model=M1,index=T1",
                                    "latencies": [[0, 2], [1000, 3], [1001, 4]]})"),
            (RequestReport{"index=T1, model=M1", {.latency_buckets = {5, 4}, .error_count = 1}}));
}

TEST(RequestReportFormat, NamesTheInvalidField) {
  const std::map<std::string, std::string> errors_by_text = {
      {"", "not a JSON object"},
      {"[]", "not a JSON object"},
      {std::string(kMaxRequestReportBytes + 1, ' '), "longer than"},
      {R"({"versions":"a=\n","latencies":[],"errors":0})", "versions:"},
      {R"({"versions":"a=1","errors":0})", "latencies:"},
      {R"({"versions":"a=1","latencies":[5],"errors":0})", "latencies:"},
      {R"({"versions":"a=1","latencies":[[-1,1]],"errors":0})", "latencies:"},
      {R"({"versions":"a=1","latencies":[[1,1000000001]],"errors":0})", "latencies:"},
      {R"({"versions":"a=1","latencies":[[1,1]],"errors":2})", "errors:"}};
  for (const auto& [text, expected_error] : errors_by_text) {
    EXPECT_THAT([&] { DecodeRequestReport(text); },
                testing::ThrowsMessage<Error>(HasSubstr(expected_error)));
  }
}

class CountDelivery : public testing::Test {
 protected:
  CountDelivery() { StartAgent(); }

  void StartAgent() {
    routes_file_.emplace(loop_, data_dir_, [this] { ++progress_callback_count_; });
    routes_file_->Apply({.gate = MakeGateState("T1")});
  }

  bool WaitUntilCounting() {
    return test::WaitUntil([&] { return routes_file_->CountsRequests(); });
  }

  RequestCounts WaitForRequests(uint64_t expected_count) {
    RequestCounts counts;
    EXPECT_TRUE(test::WaitUntil([&] {
      counts += routes_file_->TakeRequestCounts()["index=T1"];
      return counts.request_count() >= expected_count;
    }));
    EXPECT_EQ(counts.request_count(), expected_count);
    return counts;
  }

  // Waits while the agent's queue is full.
  void SendDatagram(const std::string& text) {
    const Fd socket = ConnectDatagramSocket(socket_path_);
    ASSERT_TRUE(test::WaitUntil(
        [&] { return ::send(socket.get(), text.data(), text.size(), 0) == std::ssize(text); }));
  }

  test::TempDirectory temp_directory_;
  // Longer than a socket address.
  const fs::path data_dir_ = temp_directory_ / std::string(120, 'd');
  const fs::path socket_path_ = data_dir_ / kRequestSocketName;
  AsioLoop loop_;
  int progress_callback_count_ = 0;
  std::optional<RoutesFile> routes_file_;
};

TEST_F(CountDelivery, SumsTheCountsOfSeveralLinks) {
  EXPECT_FALSE(routes_file_->CountsRequests());
  AgentLink link(data_dir_);
  ASSERT_TRUE(loop_.RunUntil([&] { return progress_callback_count_ == 1; }, test::kWaitTimeout));
  EXPECT_TRUE(routes_file_->CountsRequests());
  EXPECT_THAT(routes_file_->TakeRequestCounts(), IsEmpty());

  SendRequest(link.gate());
  {
    AgentLink exiting_link(data_dir_);
    SendRequest(exiting_link.gate(), true);
  }
  EXPECT_EQ(WaitForRequests(2).error_count, 1);
}

TEST_F(CountDelivery, ResumesAfterAnAgentRestart) {
  AgentLink link(data_dir_);
  ASSERT_TRUE(WaitUntilCounting());
  routes_file_.reset();
  StartAgent();
  ASSERT_TRUE(WaitUntilCounting());
  SendRequest(link.gate());
  WaitForRequests(1);
}

TEST_F(CountDelivery, ResumesAfterTheDataDirectoryIsDeleted) {
  AgentLink link(data_dir_);
  fs::remove_all(data_dir_);
  fs::create_directories(data_dir_ / ".lockstep");
  EXPECT_TRUE(routes_file_->DetectDeletion());
  SendRequest(link.gate());
  WaitForRequests(1);
}

TEST_F(CountDelivery, DoesNotWaitForAnAgentThatDoesNotRead) {
  routes_file_.reset();
  fs::remove(socket_path_);
  const Fd unread_socket = BindDatagramSocket(socket_path_);
  ASSERT_TRUE(unread_socket);
  // A new socket for each datagram reaches the receiver's limit instead of the sender's.
  while (::send(ConnectDatagramSocket(socket_path_).get(), "x", 1, 0) == 1) {
  }
  AgentLink link(data_dir_);
  SendRequest(link.gate());
  ReplaceFile(data_dir_ / kRoutingConfigFileName,
              EncodeRoutingConfig({.gate = MakeGateState("T2")}));
  EXPECT_TRUE(test::WaitUntil([&] { return static_cast<bool>(link.gate().Enter("index=T2")); }));
}

TEST_F(CountDelivery, IgnoresInvalidReportsAndLimitsTheVersionCount) {
  SendDatagram("");
  SendDatagram(std::string(2 * kMaxRequestReportBytes, '['));
  const RequestCounts one_request{.latency_buckets = {1}};
  for (size_t i = 0; i < 2 * ReportReceiver::kMaxVersionCount; ++i)
    SendDatagram(EncodeRequestReport({fmt::format("index=V{}", i), one_request}));
  // Datagrams are processed in order, and the queue holds at most this many.
  const int queue_length = std::stoi(ReadFileOrEmpty("/proc/sys/net/unix/max_dgram_qlen"));
  for (int i = 0; i < queue_length + 2; ++i) SendDatagram(EncodeRequestReport({}));
  EXPECT_EQ(routes_file_->TakeRequestCounts().size(), ReportReceiver::kMaxVersionCount);
}

TEST_F(CountDelivery, IsPermittedOnlyToTheAgentsUserAndGroup) {
  for (const auto& [mask, expected_mode] : {std::pair{022, 0660}, {027, 0660}, {077, 0600}}) {
    const mode_t previous_mask = ::umask(mask);
    StartAgent();
    ::umask(previous_mask);
    EXPECT_EQ(fs::status(socket_path_).permissions(), fs::perms(expected_mode));
  }
}

}  // namespace
}  // namespace lockstep
