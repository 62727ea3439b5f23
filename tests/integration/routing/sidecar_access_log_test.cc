// The access log of a gate and of a gateway's call port.
#include <gmock/gmock.h>

#include "common/base/text.h"
#include "tests/integration/routing/sidecar_fixture.h"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::MatchesRegex;
using testing::Not;

class SidecarAccessLog : public SidecarFixture {
 protected:
  SidecarAccessLog() {
    settings.access_log = log_path;
    settings.node_name = "a/a1";
  }

  std::vector<std::string> WaitForLines(size_t line_count) {
    std::vector<std::string> lines;
    WaitUntil([&] {
      lines = Split(ReadFileOrEmpty(log_path), '\n');
      lines.pop_back();
      return lines.size() >= line_count;
    });
    return lines;
  }

  // Returns the headers that the service received, followed by those that the client received.
  std::string SendRequest(const ReservedPort& port, std::string_view target,
                          std::string_view headers = "") {
    const Connection client(port);
    client.Write(fmt::format("GET {} HTTP/1.1\r\nHost: a\r\n{}\r\n", target, headers));
    const Connection service = AcceptConnection();
    const std::string request = service.ReadUntil("\r\n\r\n");
    service.Write("HTTP/1.1 204 OK\r\nConnection: close\r\nLockstep-Version: index=T1\r\n\r\n");
    return request + client.ReadUntil("\r\n\r\n");
  }

  const fs::path log_path = directory / "access.log";
};

TEST_F(SidecarAccessLog, ALineHasTheGeneratedRequestIdAndNoQuery) {
  const std::string request = SendRequest(gate_port, "/search?secret=1");
  constexpr std::string_view kHeader = "x-request-id: ";
  ASSERT_THAT(request, HasSubstr(kHeader));
  const std::string request_id = request.substr(request.find(kHeader) + kHeader.size(), 36);
  EXPECT_THAT(WaitForLines(1),
              ElementsAre(MatchesRegex(
                  R"(\{"time":"[-0-9]+T[:0-9]+\.[0-9]{3}Z","client":"127.0.0.1","request_id":")" +
                  request_id +
                  R"(","version":"index=T1","node":"a/a1","method":"GET","path":"/search",)"
                  R"("status":204,"duration_ms":[0-9]+\})")));
}

TEST_F(SidecarAccessLog, ClientTextStaysInItsField) {
  const std::string header = "x-request-id: a\",\"node\":\"b \t\xff\r\n";
  EXPECT_THAT(SendRequest(gate_port, "/", header), HasSubstr(header));
  EXPECT_THAT(WaitForLines(1),
              ElementsAre(HasSubstr(R"("request_id":"a\",\"node\":\"b \t\ufffd","version")")));
}

TEST_F(SidecarAccessLog, FollowsARotationAndAnAgentRestart) {
  SendRequest(gate_port, "/first");
  WaitForLines(1);
  fs::rename(log_path, directory / "access.log.1");
  SendRequest(gate_port, "/second");
  WaitForLines(1);
  sidecar.reset();
  SendRequest(gate_port, "/third");
  StartSidecar();
  EXPECT_THAT(WaitForLines(2), ElementsAre(HasSubstr("/second"), HasSubstr("/third")));
}

TEST_F(SidecarAccessLog, RequestsPassWhileTheFileIsUnwritable) {
  fs::remove(log_path);
  fs::create_directory(log_path);
  EXPECT_THAT(SendRequest(gate_port, "/dropped"), HasSubstr("HTTP/1.1 204"));
  WaitUntil([&] { return fs::exists(directory / ".lockstep/haproxy/access-log.cursor"); });
  fs::remove(log_path);
  SendRequest(gate_port, "/written");
  EXPECT_THAT(WaitForLines(1), ElementsAre(HasSubstr("/written")));
}

TEST_F(SidecarAccessLog, AMissingDirectoryIsRejected) {
  settings.access_log = directory / "missing/access.log";
  EXPECT_THAT([&] { StartSidecar(); }, testing::ThrowsMessage<Error>(HasSubstr("--access-log")));
}

TEST_F(SidecarAccessLog, AGatewayNamesTheServingNode) {
  settings.gate = settings.backend = std::nullopt;
  settings.is_gateway = true;
  routing_config.routes["b"] = {
      {"b1", backend_port.address(), {{"index", "T1"}}, RouteState::kServing}};
  StartSidecar();
  WaitUntilConverged();
  SendRequest(call_port, "/");
  // With a withdrawn node, requests pass through the retry backend.
  routing_config.routes["b"].push_back(
      {"b2", gate_port.address(), {{"index", "T1"}}, RouteState::kWithdrawn});
  ApplyRoutingConfig();
  EXPECT_THAT(SendRequest(call_port, "/"),
              AllOf(HasSubstr("x-request-id: "), Not(HasSubstr("lockstep-server"))));
  const auto node_field_matcher = HasSubstr(R"("version":"index=T1","node":"b/b1")");
  EXPECT_THAT(WaitForLines(2), ElementsAre(node_field_matcher, node_field_matcher));
}

}  // namespace
}  // namespace lockstep::test
