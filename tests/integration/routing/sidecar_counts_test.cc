// The request counts of the sidecar's gate.
#include <gmock/gmock.h>

#include "tests/integration/routing/sidecar_fixture.h"

namespace lockstep::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::StartsWith;

class SidecarCounts : public SidecarFixture {
 protected:
  // Returns "VERSIONS: REQUEST_COUNT/ERROR_COUNT" for each key.
  std::vector<std::string> TakeSummary() {
    std::vector<std::string> summary;
    for (const auto& [versions, counts] : TakeCounts()) {
      summary.push_back(
          fmt::format("{}: {}/{}", versions, counts.request_count(), counts.error_count));
    }
    return summary;
  }

  RequestCountsByVersions TakeCounts() {
    bool is_refreshed = false;
    EXPECT_TRUE(sidecar->RefreshRequestCounts([&] { is_refreshed = true; }));
    WaitUntil([&] { return is_refreshed; });
    return sidecar->TakeRequestCounts();
  }

  static void SendResponse(const Exchange& exchange, int status, std::string_view headers = "") {
    exchange.service.Write(fmt::format(
        "HTTP/1.1 {} X\r\nConnection: close\r\nContent-Length: 0\r\n{}\r\n", status, headers));
    EXPECT_THAT(exchange.client.ReadUntil("\r\n\r\n"),
                StartsWith(fmt::format("HTTP/1.1 {}", status)));
  }

  std::string SendRefusedRequest(std::string_view version_header) const {
    const Connection client(gate_port);
    client.Write(
        fmt::format("GET / HTTP/1.1\r\nHost: a\r\nLockstep-Version: {}\r\n\r\n", version_header));
    return client.ReadUntil("\r\n\r\n");
  }

  void SetVersion(const std::string& version) {
    routing_config.gate.versions["index"] = version;
    sidecar->Apply(routing_config);
    WaitUntil([&] { return sidecar->IsApplied(sidecar->sequence()); });
  }
};

TEST_F(SidecarCounts, CountsEachErrorResponseOnce) {
  EXPECT_TRUE(sidecar->CountsRequests());
  for (const char* headers : {"", "Lockstep-Version: index=T1\r\n"}) {
    SendResponse(StartRequest(headers), 200);
    SendResponse(StartRequest(headers), 404);
    SendResponse(StartRequest(headers), 200, "Grpc-Status: 5\r\n");
    EXPECT_THAT(TakeSummary(), ElementsAre("index=T1: 3/0"));
    SendResponse(StartRequest(headers), 502);
    SendResponse(StartRequest(headers), 200, "Lockstep-Result: error\r\n");
    SendResponse(StartRequest(headers), 500, "Lockstep-Result: error\r\n");
    SendResponse(StartRequest(headers), 200, "Grpc-Status: 13\r\n");
    EXPECT_THAT(TakeSummary(), ElementsAre("index=T1: 4/4"));
  }
}

TEST_F(SidecarCounts, AMissingResponseIsAnError) {
  Exchange reset = StartRequest();
  reset.service.Reset();
  EXPECT_THAT(reset.client.ReadUntil("\r\n\r\n"), StartsWith("HTTP/1.1 502"));
  EXPECT_THAT(TakeSummary(), ElementsAre("index=T1: 1/1"));

  Exchange reused = StartRequest();
  CompleteRequest(reused);
  reused.client.Write("GET / HTTP/1.1\r\nHost: a\r\n\r\n");
  reused.service.ReadUntil("\r\n\r\n");
  reused.service.Close();
  EXPECT_TRUE(reused.client.WaitForPeerClose());
  EXPECT_THAT(TakeSummary(), ElementsAre("index=T1: 2/1"));
}

TEST_F(SidecarCounts, RefusalsAndAbandonedRequestsAreNotCounted) {
  EXPECT_THAT(SendRefusedRequest("index=T9"), StartsWith("HTTP/1.1 425"));
  Exchange upload = StartRequest("Content-Length: 9\r\n");
  upload.client.Close();
  EXPECT_TRUE(upload.service.WaitForPeerClose());
  listener = Fd();
  EXPECT_THAT(SendRefusedRequest("index=T1"), StartsWith("HTTP/1.1 425"));
  EXPECT_THAT(TakeSummary(), IsEmpty());
}

TEST_F(SidecarCounts, LatencyIsTheTimeToTheResponseHeaders) {
  const Instant start = loop->Now();
  const Exchange exchange = StartRequest();
  WaitUntil([&, end = loop->Now() + Duration(20)] { return loop->Now() >= end; });
  exchange.service.Write("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n");
  exchange.client.ReadUntil("\r\n\r\n");
  const auto elapsed = std::chrono::ceil<std::chrono::microseconds>(loop->Now() - start);
  const RequestCounts counts = TakeCounts().at("index=T1");
  const auto bucket = static_cast<size_t>(std::ranges::find(counts.latency_buckets, 1U) -
                                          counts.latency_buckets.begin());
  EXPECT_GE(bucket, GetLatencyBucket(Duration(20)));
  EXPECT_LE(bucket, GetLatencyBucket(elapsed));
}

TEST_F(SidecarCounts, ARequestCountsForTheVersionThatAdmittedItAcrossAHotSwap) {
  const Exchange earlier = StartRequest();
  SetVersion("");
  SendResponse(StartRequest(), 200);
  SetVersion("T2");
  SendResponse(StartRequest(), 200);
  SendResponse(earlier, 500);
  EXPECT_THAT(TakeSummary(), ElementsAre(": 1/0", "index=T1: 1/1", "index=T2: 1/0"));
}

TEST_F(SidecarCounts, NoRestartCountsARequestTwice) {
  SendResponse(StartRequest(), 500);
  EXPECT_THAT(TakeSummary(), ElementsAre("index=T1: 1/1"));
  StartSidecar();
  EXPECT_THAT(TakeSummary(), IsEmpty());
  SendResponse(StartRequest(), 200);
  EXPECT_THAT(TakeSummary(), ElementsAre("index=T1: 1/0"));

  KillHaproxy();
  SetVersion("T2");
  SendResponse(StartRequest(), 200);
  EXPECT_THAT(TakeSummary(), ElementsAre("index=T2: 1/0"));
}

}  // namespace
}  // namespace lockstep::test
