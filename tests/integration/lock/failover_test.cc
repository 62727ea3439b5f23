// Lock holders survive the loss of all servers but one, with the default session timeout. Relays to
// one real server simulate the ensemble.
#include <array>
#include <csignal>
#include <optional>

#include "common/base/text.h"
#include "tests/integration/lock/fixture.h"
#include "tests/support/relay.h"

namespace lockstep::test {
namespace {

enum class ServerFault { kNotListening, kUnresponsive };

class LockFailover : public LockCommand, public testing::WithParamInterface<ServerFault> {
 protected:
  static constexpr size_t kServerCount = 6;

  LockFailover() {
    for (auto& relay : relays_) addresses_.push_back(relay.emplace(zookeeper.port()).address());
  }

  // Starts a holder that knows the first `server_count` servers.
  void StartHolder(int server_count) {
    const std::string servers = Join({addresses_.begin(), addresses_.begin() + server_count}, ",");
    holders_.push_back(&StartLockstep({"lock", fmt::format("lock{}", holders_.size()), "--zk",
                                       servers, "--", "sh", "-c", "echo holding; exec sleep 600"}));
    ASSERT_TRUE(holders_.back()->WaitForOutput("holding"));
  }

  void FailServer(size_t index) {
    if (GetParam() == ServerFault::kUnresponsive) return relays_.at(index)->Partition();
    relays_.at(index)->StopListening();
  }

  std::array<std::optional<Relay>, kServerCount> relays_;
  StringList addresses_;
  std::vector<ChildProcess*> holders_;
};

TEST_P(LockFailover, EveryHolderKeepsItsLock) {
  for (const int server_count : {2, 3, 4, 6}) {
    for (int holder = 0; holder < 20; ++holder) ASSERT_NO_FATAL_FAILURE(StartHolder(server_count));
  }
  // Its session has no other server, so its expiry shows that a whole session timeout has passed.
  ChildProcess& single_server_holder =
      StartJob("single_server", {"x", "--zk", addresses_[1], "--session-timeout", "12s"});
  ASSERT_TRUE(WaitForJobStart("single_server"));
  ASSERT_TRUE(StartJob("successor", {"x"}).WaitForOutput("waiting"));

  for (size_t index = 1; index < kServerCount; ++index) FailServer(index);
  for (const int server_count : {2, 3, 4, 6}) ASSERT_NO_FATAL_FAILURE(StartHolder(server_count));
  ASSERT_TRUE(WaitForJobStart("successor"));
  EXPECT_TRUE(single_server_holder.WaitForExit(3, "lost the lock x"));

  for (const ChildProcess* holder : holders_) {
    ::kill(holder->pid(), SIGTERM);
    EXPECT_TRUE(holder->WaitForExit(128 + SIGTERM));
  }
}

INSTANTIATE_TEST_SUITE_P(ServerFaults, LockFailover,
                         testing::Values(ServerFault::kNotListening, ServerFault::kUnresponsive),
                         [](const auto& test) {
                           return test.param == ServerFault::kNotListening ? "Dead" : "Silent";
                         });

}  // namespace
}  // namespace lockstep::test
