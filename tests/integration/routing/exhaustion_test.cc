// The data planes when the disk is full or unwritable.
#include <fcntl.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/mount.h>

#include <fstream>

#include "tests/integration/routing/sidecar_fixture.h"

namespace lockstep::test {
namespace {

class SidecarWithUnwritableDisk : public SidecarFixture {
 protected:
  // A directory at the temporary file's path makes writes fail even for root, unlike a mode.
  void BreakWrites() const { WriteTestFile(directory / ".lockstep/routes.new/file", ""); }
  void RepairWrites() const { RemoveTree(directory / ".lockstep/routes.new"); }

  [[nodiscard]] RoutingConfig ReadRoutesFile() const {
    return DecodeRoutingConfig(ReadFileOrEmpty(directory / kRoutingConfigFileName));
  }
};

TEST_F(SidecarWithUnwritableDisk, FollowsTheRoutesAndWritesThemLater) {
  BreakWrites();
  routing_config.routes["b"] = {
      {"b1", backend_port.address(), {{"index", "T1"}}, RouteState::kServing}};
  ApplyRoutingConfig();
  EXPECT_EQ(sidecar->DescribeFailure(), "");
  EXPECT_EQ(sidecar->routing_config(), routing_config);
  Connection client(call_port);
  client.Write("GET / HTTP/1.1\r\nHost: b\r\n\r\n");
  CompleteRequest({std::move(client), AcceptConnection()});

  RepairWrites();
  WaitUntil([&] { return ReadRoutesFile().routes == routing_config.routes; });
}

TEST_F(SidecarWithUnwritableDisk, WaitsForAReaderOfTheStaleFile) {
  Fd reader_fd = OpenFile(directory / kRoutingConfigFileName, O_RDONLY);
  ASSERT_EQ(::flock(reader_fd.get(), LOCK_SH), 0);
  BreakWrites();
  CloseGate();
  EXPECT_FALSE(sidecar->HasConverged(sidecar->sequence()));
  EXPECT_EQ(sidecar->DescribeFailure(), "as it cannot write routes.json");
  reader_fd = Fd();
  WaitUntilConverged();
  EXPECT_EQ(sidecar->DescribeFailure(), "");
}

// On a private tmpfs.
class RoutesFileOnSmallDisk : public testing::Test {
 protected:
  void SetUp() override {
    if (::unshare(CLONE_NEWNS) != 0 || ::mount("", "/", "", MS_REC | MS_PRIVATE, nullptr) != 0 ||
        ::mount("tmpfs", directory.path().c_str(), "tmpfs", 0, "size=1m") != 0)
      GTEST_SKIP() << "mounting a tmpfs needs CAP_SYS_ADMIN";
    routes_file.emplace(loop, directory.path(), [] {});
    routes_file->Apply({});
  }

  void TearDown() override { ::umount2(directory.path().c_str(), MNT_DETACH); }

  void Remount(int flags) const {
    ASSERT_EQ(::mount("", directory.path().c_str(), "", MS_REMOUNT | flags, nullptr), 0);
  }

  TempDirectory directory;
  AsioLoop loop;
  std::optional<RoutesFile> routes_file;
};

TEST_F(RoutesFileOnSmallDisk, IsWrittenWhileAnotherWriterKeepsTheDiskFull) {
  for (int round = 0; round < 20; ++round) {
    std::ofstream(directory / "other.log", std::ios::app) << std::string(1 << 20, 'x');
    ASSERT_EQ(fs::space(directory.path()).available, 0);
    const RoutingConfig routing_config{
        .gate = {.open = true, .versions = {{"index", fmt::format("T{}", round)}}}};
    routes_file->Apply(routing_config);
    EXPECT_EQ(DecodeRoutingConfig(ReadFileOrEmpty(directory / kRoutingConfigFileName)).gate,
              routing_config.gate);
    EXPECT_TRUE(routes_file->HasConverged(routes_file->sequence()));
  }
}

TEST_F(RoutesFileOnSmallDisk, ReportsAnErrorWhileTheDiskIsReadOnly) {
  const RoutingConfig routing_config{.gate = {.open = true}};
  Remount(MS_RDONLY);
  EXPECT_ANY_THROW(routes_file->Apply(routing_config));
  EXPECT_EQ(routes_file->DescribeFailure(), "as it cannot write routes.json");
  EXPECT_FALSE(routes_file->HasReaders());
  Remount(0);
  routes_file->Apply(routing_config);
  EXPECT_EQ(routes_file->DescribeFailure(), "");
}

}  // namespace
}  // namespace lockstep::test
