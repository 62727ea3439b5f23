#include "common/zookeeper/private_server.h"

#include <gtest/gtest.h>

#include "common/base/error.h"
#include "common/runtime/asio_loop.h"
#include "common/zookeeper/session.h"
#include "tests/support/zookeeper.h"

namespace lockstep::zk {
namespace {

void ExpectRefusal(const Address& address, const std::string& expected_error) {
  const test::TempDirectory temp_directory;
  try {
    const PrivateServer server({.address = address, .directory = temp_directory / "zk"});
    ADD_FAILURE() << "started on " << address.host;
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ExitCode::kInvalidInput);
    EXPECT_NE(std::string(error.what()).find(expected_error), std::string::npos) << error.what();
  }
  EXPECT_FALSE(fs::exists(temp_directory / "zk"));
}

TEST(PrivateServerTest, RefusesAnAddressThatIsNotLoopback) {
  const test::ReservedPort port;
  for (const char* host : {"0.0.0.0", "::", "not-an-address"}) {
    ExpectRefusal({host, port.number()}, "loopback only");
  }
}

TEST(PrivateServerTest, RefusesAPortInUse) {
  const test::ZooKeeper running_server;
  ExpectRefusal({"localhost", running_server.port()}, "choose another port");
}

TEST(PrivateServerTest, IsReachedOverIpv6) {
  if (test::ReadFileOrEmpty("/proc/net/if_inet6").find(" lo\n") == std::string::npos) {
    GTEST_SKIP() << "no IPv6 loopback here";
  }
  const test::TempDirectory temp_directory;
  const test::ReservedPort port;
  const PrivateServer server(
      {.address = {"::1", port.number()}, .directory = temp_directory.path()});
  AsioLoop loop;
  const Session session(loop, {"[::1]:" + std::to_string(port.number())});
  EXPECT_TRUE(loop.RunUntil([&] { return session.connected(); }, test::kWaitTimeout));
}

}  // namespace
}  // namespace lockstep::zk
