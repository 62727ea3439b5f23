// VersionedData, with tickets from a real Gate.
#include "sdk/routing/versioned_data.h"

#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <stdexcept>
#include <thread>
#include <vector>

#include "tests/support/test_utils.h"

namespace lockstep {
namespace {

// The data of each version is its label.
class VersionedDataTest : public testing::Test {
 protected:
  VersionedDataTest() { OpenGate("T1", "T2"); }

  // An empty `standby_version` means no standby.
  void OpenGate(const std::string& version, const std::string& standby_version) {
    GateState state{.open = true, .versions = {{"index", version}}, .standby_share = 0.5};
    if (!standby_version.empty()) state.standby_versions = {{"index", standby_version}};
    gate_.Apply(state);
  }

  void LoadVersion(const std::string& version) {
    data_.Load(version, [&] { return version; });
  }

  std::string GetData(std::string_view version_header) {
    const std::shared_ptr<const std::string> data = data_.Get(gate_.Enter(version_header));
    return data ? *data : "null";
  }

  Gate gate_;
  VersionedData<std::string> data_{"index"};
};

TEST_F(VersionedDataTest, ReturnsOnlyTheVersionOfTheTicket) {
  LoadVersion("T1");
  EXPECT_EQ(GetData("index=T1"), "T1");
  EXPECT_EQ(GetData("index=T2"), "null");
  LoadVersion("T2");
  LoadVersion("T3");
  EXPECT_EQ(GetData("index=T2"), "T2");
  EXPECT_EQ(GetData("index=T3"), "null") << "the gate refuses T3";
  data_.UnloadAll();
  EXPECT_EQ(GetData("index=T1"), "null");
  EXPECT_EQ(GetData("index=T2"), "null");
}

TEST_F(VersionedDataTest, LoadAndUnloadAreIdempotent) {
  LoadVersion("T1");
  data_.Load("T1", [] { return std::string("second copy"); });
  data_.Unload("T2");
  EXPECT_EQ(GetData("index=T1"), "T1");
  data_.Unload("T1");
  data_.Unload("T1");
  EXPECT_EQ(data_.Find("T1"), nullptr);
}

TEST_F(VersionedDataTest, AFailedLoadCanBeRepeated) {
  const auto fail_to_load = []() -> std::string { throw std::runtime_error("corrupt data"); };
  EXPECT_THROW(data_.Load("T1", fail_to_load), std::runtime_error);
  EXPECT_EQ(GetData("index=T1"), "null");
  data_.Load("T1", [] { return std::make_unique<std::string>("T1"); });
  EXPECT_EQ(GetData("index=T1"), "T1");
}

TEST_F(VersionedDataTest, KeepsUnloadedDataUntilItsRequestEnds) {
  LoadVersion("T1");
  std::shared_ptr<const std::string> data = data_.Get(gate_.Enter("index=T1"));
  const std::weak_ptr<const std::string> weak_data = data;
  data_.Unload("T1");
  EXPECT_EQ(*data, "T1");
  data.reset();
  EXPECT_TRUE(weak_data.expired());
}

TEST_F(VersionedDataTest, ALoadBlocksNoRequestAndALaterUnloadFreesIt) {
  LoadVersion("T1");
  std::latch load_started(1);
  std::latch load_may_finish(1);
  std::jthread load_thread([&] {
    data_.Load("T2", [&] {
      load_started.count_down();
      load_may_finish.wait();
      return std::string("T2");
    });
  });
  load_started.wait();
  std::jthread unload_thread([&] { data_.Unload("T2"); });
  EXPECT_EQ(GetData("index=T1"), "T1");
  EXPECT_EQ(GetData("index=T2"), "null");
  load_may_finish.count_down();
  load_thread.join();
  unload_thread.join();
  EXPECT_EQ(data_.Find("T2"), nullptr);
}

TEST_F(VersionedDataTest, NoConcurrentRequestGetsMissingDataOrAnotherVersion) {
  LoadVersion("0");
  OpenGate("0", "");
  std::atomic<int> answered_round = -1;
  std::atomic<int> violation_count = 0;
  std::vector<std::jthread> request_threads(4);
  for (std::jthread& thread : request_threads) {
    thread = std::jthread([&](const std::stop_token& stop_token) {
      while (!stop_token.stop_requested()) {
        const Ticket ticket = gate_.Enter("");
        std::this_thread::yield();
        const std::shared_ptr<const std::string> data = data_.Get(ticket);
        if (!data || *data != ticket.version("index")) {
          ++violation_count;
        } else if (const int round = std::stoi(*data); round > answered_round) {
          answered_round = round;
        }
      }
    });
  }
  // Each round is one blue-green swap: load, open, promote, close, drain and unload.
  for (int round = 1; round <= 50; ++round) {
    const std::string previous = std::to_string(round - 1);
    const std::string target = std::to_string(round);
    LoadVersion(target);
    OpenGate(previous, target);
    ASSERT_TRUE(test::WaitUntil([&] { return answered_round == round; }));
    OpenGate(target, previous);
    OpenGate(target, "");
    ASSERT_TRUE(test::WaitUntil([&] { return gate_.ReleaseUnusedRoutesFileLocks(); }));
    data_.Unload(previous);
  }
  request_threads.clear();
  EXPECT_EQ(violation_count, 0);
}

}  // namespace
}  // namespace lockstep
