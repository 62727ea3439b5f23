// A Sidecar with a real HAProxy and no ZooKeeper. The test is both the client and the service.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <string_view>

#include "agent/haproxy/sidecar.h"
#include "common/runtime/asio_loop.h"
#include "tests/support/test_utils.h"

namespace lockstep::test {

// A blocking loopback connection. Reads throw after `kWaitTimeout`.
class Connection {
 public:
  explicit Connection(Fd socket);
  explicit Connection(const ReservedPort& port);

  void Write(std::string_view bytes) const;
  // Returns the bytes up to and including `delimiter`, or up to the end of the stream.
  std::string ReadUntil(std::string_view delimiter) const;
  [[nodiscard]] bool WaitForPeerClose() const;
  void CloseWriteSide() const;
  void Close() { socket_ = Fd(); }
  void Reset();

 private:
  Fd socket_;
};

// The two ends of a request that has reached the service.
struct Exchange {
  Connection client;
  Connection service;
};

class SidecarFixture : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  // Destroys any earlier Sidecar, as an agent's restart does, and waits for the new one to start.
  void StartSidecar();
  // Applies routing_config, and waits until HAProxy has it in effect.
  void ApplyRoutingConfig();
  // Applies a closed gate, and waits until HAProxy refuses requests.
  void CloseGate();
  void WaitUntilConverged();
  void WaitUntil(const std::function<bool()>& condition);

  Exchange StartRequest(std::string_view headers = "");
  Exchange StartStream();
  Exchange StartTunnel();
  static void CompleteRequest(const Exchange& exchange);
  Connection AcceptConnection();
  void Listen();

  [[nodiscard]] int GetHaproxyPid() const;
  void KillHaproxy() const;

  TempDirectory directory;
  ReservedPort gate_port;
  ReservedPort backend_port;
  ReservedPort call_port;
  Fd listener;
  ProxySettings settings{.gate = ParseAddress(gate_port.address()),
                         .backend = ParseAddress(backend_port.address()),
                         .calls = {{"b", ParseAddress(call_port.address())}},
                         .datasets = {"index"}};
  RoutingConfig routing_config{.gate = {.open = true, .versions = {{"index", "T1"}}},
                               .outbound_versions = {{"index", "T1"}}};
  std::optional<AsioLoop> loop;
  std::optional<Sidecar> sidecar;
  std::optional<Instant> reported_abort_time;  // Read in the Sidecar's last progress callback.
};

}  // namespace lockstep::test
