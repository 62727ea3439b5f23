#include "common/model/history.h"

#include <gmock/gmock.h>

#include "common/zookeeper/client.h"
#include "tests/unit/reconcile_fixture.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;

TEST(History, KeepsTheNewestEventsAndContinuesNumbering) {
  const History history = AppendEvents({}, std::vector<Event>(kMaxEvents + 5));
  EXPECT_EQ(history.events.size(), kMaxEvents);
  EXPECT_EQ(AppendEvents(history, {{}}).events.front().number, 7);
}

TEST(History, FitsItsZnodeWhateverHooksPrint) {
  const Event large_event{.nodes = std::vector<std::string>(10'000, "a/1"),
                          .output = std::string(2000, '\x01')};
  EXPECT_LT(Encode(AppendEvents({}, std::vector(kMaxEvents, large_event))).size(),
            zk::kMaxRequestBytes / 2);
}

using RolloutTimings = test::ReconcileTest;

TEST_F(RolloutTimings, OfALargeFleetKeepsTheSlowestNodesAndAMeanOfAll) {
  dataset = {test::MakeTwoServiceDataset(1, 2000)};
  test::StartStagedRollout(dataset, "T1");
  for (auto& [node, record] : dataset.services["b"].nodes) {
    record.times = {"to T1", {{"reload", Duration(2 * std::stoi(node))}}};
  }
  RunPass();
  const Timings& timings = dataset.timings.at("to T1");
  EXPECT_EQ(timings.nodes.size(), kMaxTimedNodes);
  EXPECT_EQ(timings.nodes.begin()->first, "b/1001");
  EXPECT_EQ(timings.services.at("b").swap, 2001ms);
}

TEST(Estimate, IsTheSlowestFetchThenEachWavesSlowestSwapAndTheTimedHolds) {
  Dataset dataset = {test::MakeTwoServiceDataset(2, 4)};
  dataset.spec->steps = {{{.nodes = 1}, 1h}, {{.fraction = 0.5}, std::nullopt}};
  const Forecast plan = SimulateRollout(dataset, {.version = "T2"});
  EXPECT_EQ(EstimateDuration(plan, {{"a", {1s, 10s}}, {"b", {5s, 2s}}}),
            5s + 10s + 1h + 2s + 10s + 2s);
  EXPECT_EQ(EstimateDuration(plan, {{"a", {1s, 10s}}}), std::nullopt);
}

}  // namespace
}  // namespace lockstep
