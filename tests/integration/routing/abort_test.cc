// What the sidecar reports and does when a request loses its connection.
#include "tests/integration/routing/sidecar_fixture.h"

namespace lockstep::test {
namespace {

using namespace std::string_literals;

// HTTP/2 frames, on stream 1 where they have one. The header blocks use HPACK's static table.
const std::string kHttp2Preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const std::string kSettingsFrame = "\0\0\0\4\0\0\0\0\0"s;
const std::string kRequestFrame = "\0\0\6\1\5\0\0\0\1\x83\x86\x84\1\1a"s;
const std::string kHeadersFrameSuffix = "\1\5\0\0\0\1"s;  // With END_STREAM.
const std::string kResponseFrame = "\0\0\1\1\5\0\0\0\1\x88"s;
const std::string kRstStreamFrame = "\0\0\4\3\0\0\0\0\1\0\0\0\x08"s;

class SidecarAbort : public SidecarFixture {
 protected:
  Exchange StartGrpcCall() {
    routing_config.protocol = Protocol::kGrpc;
    ApplyRoutingConfig();
    Connection client(gate_port);
    client.Write(kHttp2Preface + kSettingsFrame + kRequestFrame);
    Connection service = AcceptConnection();
    service.Write(kSettingsFrame);
    service.ReadUntil(kHeadersFrameSuffix);
    return {std::move(client), std::move(service)};
  }

  void DrainGate() {
    CloseGate();
    WaitUntilConverged();
  }

  void ExpectAbortSince(Instant earliest_time) {
    EXPECT_GE(sidecar->GetLastAbortTime(), earliest_time);
    EXPECT_EQ(reported_abort_time, sidecar->GetLastAbortTime());
  }

  void SendCall(std::string_view headers) {
    const Connection client(call_port);
    client.Write(fmt::format("GET / HTTP/1.1\r\nHost: b\r\n{}\r\n", headers));
    client.ReadUntil("\r\n\r\n");
  }

  // Returns the time just before the abort.
  Instant AbortRequest() {
    Exchange exchange = StartStream();
    const Instant time_before_abort = loop->Now();
    exchange.service.Reset();
    EXPECT_TRUE(exchange.client.WaitForPeerClose());
    return time_before_abort;
  }
};

TEST_F(SidecarAbort, CompletedRequestsAreNotAborts) {
  for (const char* headers : {"", "Connection: close\r\n", "Lockstep-Version: index=T1\r\n"}) {
    for (const bool client_resets : {false, true}) {
      Exchange exchange = StartRequest(headers);
      exchange.service.Write(
          "HTTP/1.1 100 Continue\r\n\r\n"
          "HTTP/1.1 500 Error\r\nConnection: close\r\nContent-Length: 4\r\n\r\ndone");
      exchange.client.ReadUntil("done");
      if (client_resets) exchange.client.Reset();
    }
  }
  const Exchange call = StartGrpcCall();
  call.service.Write(kResponseFrame);
  call.client.ReadUntil(kHeadersFrameSuffix);
  DrainGate();
  EXPECT_EQ(sidecar->GetLastAbortTime(), std::nullopt);
  StartSidecar();
  EXPECT_EQ(sidecar->GetLastAbortTime(), std::nullopt);
}

TEST_F(SidecarAbort, AbandonedRequestsDoNotBlockADrain) {
  std::array exchanges{StartRequest(), StartStream(), StartRequest()};
  exchanges[0].client.Close();
  exchanges[1].client.Close();
  exchanges[2].client.Reset();
  const Instant time_before_abort = loop->Now();
  DrainGate();
  ExpectAbortSince(time_before_abort);
  EXPECT_EQ(sidecar->GetAbortedRequestCount(), 0);
  for (const Exchange& exchange : exchanges) EXPECT_TRUE(exchange.service.WaitForPeerClose());
}

TEST_F(SidecarAbort, AHalfClosedClientGetsItsResponseDuringADrain) {
  const Exchange half_closed = StartRequest();
  half_closed.client.CloseWriteSide();
  // On the gate's other backend. Its closing shows that the search for abandoned requests has run.
  Exchange abandoned = StartRequest("Lockstep-Version: index=T1\r\n");
  abandoned.client.Close();
  CloseGate();
  WaitUntil([&] { return sidecar->GetLastAbortTime().has_value(); });
  CompleteRequest(half_closed);
  WaitUntilConverged();
}

TEST_F(SidecarAbort, ADisconnectDuringAResponseIsReportedWhileTheGateIsOpen) {
  Exchange exchange = StartStream();
  const Instant time_before_abort = loop->Now();
  exchange.client.Reset();
  exchange.service.Write("4\r\nnext\r\n");
  WaitUntil([&] { return reported_abort_time.has_value(); });
  ExpectAbortSince(time_before_abort);
}

TEST_F(SidecarAbort, ACancelledGrpcCallIsAnAbort) {
  const Exchange call = StartGrpcCall();
  const Instant time_before_abort = loop->Now();
  call.client.Write(kRstStreamFrame);
  DrainGate();
  ExpectAbortSince(time_before_abort);
}

TEST_F(SidecarAbort, AClosedTunnelIsAnAbort) {
  Exchange tunnel = StartTunnel();
  const Instant time_before_abort = loop->Now();
  tunnel.client.Close();
  EXPECT_TRUE(tunnel.service.WaitForPeerClose());
  tunnel.service.Close();
  DrainGate();
  ExpectAbortSince(time_before_abort);
}

TEST_F(SidecarAbort, AbortRequestsClosesAndCountsEachRequestOnce) {
  const std::array exchanges{StartRequest(), StartStream(), StartTunnel(), StartGrpcCall()};
  CloseGate();
  EXPECT_FALSE(sidecar->HasConverged(sidecar->sequence()));
  const Instant time_before_abort = loop->Now();
  sidecar->AbortRequests();
  sidecar->AbortRequests();
  WaitUntilConverged();
  EXPECT_EQ(sidecar->GetAbortedRequestCount(), 4);
  ExpectAbortSince(time_before_abort);
  EXPECT_TRUE(exchanges[2].client.WaitForPeerClose());
  EXPECT_TRUE(exchanges[2].service.WaitForPeerClose());
}

TEST_F(SidecarAbort, TheAbortTimeSurvivesARestartOfTheAgent) {
  AbortRequest();
  DrainGate();
  const Instant first_abort_time = sidecar->GetLastAbortTime().value();
  routing_config.gate.open = true;
  routing_config.gate.observed = {};
  StartSidecar();
  EXPECT_EQ(sidecar->GetLastAbortTime(),
            std::chrono::ceil<std::chrono::milliseconds>(first_abort_time));

  // The loop does not run, so only the next Sidecar can observe this one.
  const Instant time_before_abort = AbortRequest();
  StartSidecar();
  ExpectAbortSince(time_before_abort);
}

TEST_F(SidecarAbort, TheDeathOfHaproxyIsAnAbortUnlessTheGateHadDrained) {
  Instant time_before_abort = loop->Now();
  KillHaproxy();
  DrainGate();
  ExpectAbortSince(time_before_abort);

  const auto first_abort_time = sidecar->GetLastAbortTime();
  KillHaproxy();
  routing_config.routes["b"] = {};
  ApplyRoutingConfig();
  EXPECT_EQ(sidecar->GetLastAbortTime(), first_abort_time);

  // A new agent cannot know which requests the dead process had in flight.
  time_before_abort = loop->Now();
  KillHaproxy();
  StartSidecar();
  ExpectAbortSince(time_before_abort);
}

TEST_F(SidecarAbort, AKilledPredecessorIsAnAbortAndAnIdleOneIsNot) {
  settings.threads = 2;
  StartSidecar();
  WaitUntilConverged();
  EXPECT_EQ(sidecar->GetLastAbortTime(), std::nullopt);

  const Exchange stream = StartStream();
  settings.threads = 1;
  StartSidecar();
  CloseGate();
  const Instant time_before_abort = loop->Now();
  sidecar->AbortRequests();
  WaitUntilConverged();
  ExpectAbortSince(time_before_abort);
  EXPECT_EQ(sidecar->GetAbortedRequestCount(), 1);
}

TEST_F(SidecarAbort, IsUnreportedOnlyWhileEveryCallHasHadTheVersionHeader) {
  AbortRequest();
  WaitUntil([&] { return reported_abort_time.has_value(); });
  SendCall("Lockstep-Version: index=T1\r\n");
  WaitUntil([&] { return !reported_abort_time; });
  SendCall("");
  SendCall("Lockstep-Version: index=T1\r\n");
  DrainGate();
  EXPECT_TRUE(reported_abort_time);
}

TEST_F(SidecarAbort, IsUnreportedOnANodeWithNoCallPort) {
  settings.calls = {};
  StartSidecar();
  AbortRequest();
  DrainGate();
  EXPECT_EQ(sidecar->GetLastAbortTime(), std::nullopt);
}

using SidecarBackend = SidecarFixture;

TEST_F(SidecarBackend, TheBackendErrorClearsWhileTheGateIsClosed) {
  listener = Fd();
  WaitUntil([&] { return !sidecar->DescribeFailure().empty(); });
  CloseGate();
  Listen();
  WaitUntil([&] { return sidecar->DescribeFailure().empty(); });
}

// AcceptConnection() times out if HAProxy reuses an idle one.
TEST_F(SidecarBackend, NoConnectionIsReusedAfterADrainingSwap) {
  const Exchange old_exchange = StartRequest();
  CloseGate();
  CompleteRequest(old_exchange);
  WaitUntilConverged();
  routing_config.gate = {.open = true, .versions = {{"index", "T2"}}};
  ApplyRoutingConfig();
  old_exchange.client.Write("GET / HTTP/1.1\r\nHost: a\r\n\r\n");
  AcceptConnection();
}

TEST_F(SidecarBackend, NoConnectionIsReusedAfterAHotSwap) {
  routing_config.gate.versions["index"] = "";
  ApplyRoutingConfig();
  const Exchange old_exchange = StartRequest();
  CompleteRequest(old_exchange);
  routing_config.gate.versions["index"] = "T2";
  ApplyRoutingConfig();
  old_exchange.client.Write("GET / HTTP/1.1\r\nHost: a\r\n\r\n");
  AcceptConnection();
}

}  // namespace
}  // namespace lockstep::test
