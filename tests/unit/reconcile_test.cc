#include <gmock/gmock.h>

#include "common/model/restore_detection.h"
#include "common/model/routes.h"
#include "tests/support/input_error.h"
#include "tests/unit/reconcile_fixture.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using test::StartStagedRollout;
using testing::ElementsAre;
using testing::HasSubstr;

using Reconciler = test::ReconcileTest;

TEST_F(Reconciler, CompletesAWithdrawalOnlyOnceEveryCallerHasAcknowledged) {
  AssignAddresses();
  dataset.gateways["front"].calls = {"a"};
  StartStagedRollout(dataset, "T2");
  RunPass();
  EXPECT_THAT(FindPendingCallers(dataset, "a", GetNode("a", "1")), ElementsAre("gateway front"));
  EXPECT_EQ(dataset.service("b").round,
            (AckRound{.number = 1, .versions = {"T1"}, .expected_ack_count = 1}));

  dataset.services["a"].present["1"].acks["b"] = 1;
  RunPass();
  EXPECT_FALSE(GetNode("b", "1").is_withdrawal_complete());
  dataset.services["a"].present["2"].acks["b"] = 1;
  RunPass();
  EXPECT_TRUE(GetNode("b", "1").is_withdrawal_complete());
  EXPECT_FALSE(GetNode("a", "1").is_withdrawal_complete());
}

TEST_F(Reconciler, AcceptsAcknowledgementsFromTheCollectorOrFromEachCaller) {
  AssignAddresses();
  dataset.services["b"].present["1"].ack_endpoint = {"10.0.0.1:9", "token"};
  StartStagedRollout(dataset, "T2");
  RunPass();
  // a/1 has a slot and may close without acknowledging, so only one acknowledgement is expected.
  EXPECT_EQ(dataset.service("b").round, (AckRound{1, {"T1"}, "1", {"10.0.0.1:9", "token"}, 1}));

  dataset.services["b"].present["1"].ack_batch = {0, {"a/1", "a/2"}};
  EXPECT_THAT(FindPendingCallers(dataset, "b", GetNode("b", "1")), ElementsAre("a/1", "a/2"));
  dataset.services["b"].present["1"].ack_batch = {1, {"a/2"}};
  EXPECT_THAT(FindPendingCallers(dataset, "b", GetNode("b", "1")), ElementsAre("a/1"));
  dataset.services["a"].present["1"].acks["b"] = 1;
  RunPass();
  EXPECT_TRUE(GetNode("b", "1").is_withdrawal_complete());
}

TEST_F(Reconciler, IgnoresAcknowledgementsFromBeforeZooKeeperLostItsData) {
  AssignAddresses();
  StartStagedRollout(dataset, "T2");
  // Round numbers from a previous leader whose clock was ahead, and from one whose clock was not.
  for (const int64_t stale_round : {int64_t{1} << 40, int64_t{1}}) {
    for (auto& [node, presence] : dataset.services["a"].present) presence.acks["b"] = stale_round;
    dataset.services["b"].round = {};
    GetNode("b", "1").withdrawal.reset();
    RunPass(1s);
    RunPass();
    EXPECT_THAT(FindPendingCallers(dataset, "b", GetNode("b", "1")), ElementsAre("a/1", "a/2"))
        << stale_round;
  }
}

TEST_F(Reconciler, RefusesARolloutIfANodeEpochIsOutOfRange) {
  GetNode("a", "1").epoch = int64_t{1} << 53;
  EXPECT_THAT([&] { RequestRollout("T2"); },
              testing::ThrowsMessage<Error>(HasSubstr("a/1 has a serial")));
}

TEST_F(Reconciler, RefusesPreemptionThatNeedsARollbackBelowTheFloor) {
  dataset = {test::MakeTwoServiceDataset(2, 3)};
  GetNode("a", "1") = GetNode("b", "1") = MakeServingNode("T2");
  GetNode("a", "2") = GetNode("b", "2") = MakeServingNode("T3");
  GetNode("b", "3") = {{.version = "T2", .dirty = true}};
  dataset.rollouts.active = Rollout{.id = "3", .version = "T3"};
  const Rollout next{.id = "4", .version = "T4", .preempt = true};
  const Release release{{{"a", {}}, {"b", {}}}};
  EXPECT_THAT([&] { SubmitRollout(dataset, next, release); },
              testing::ThrowsMessage<Error>(HasSubstr("below the floor")));
}

TEST_F(Reconciler, CountsWithdrawTimeoutOnlyFromAWriteThatSucceeded) {
  AssignAddresses();
  StartStagedRollout(dataset, "T2");
  const Dataset before = dataset;
  RunPass();
  dataset = {before};
  RunPass(1min);
  EXPECT_FALSE(GetNode("b", "1").is_withdrawal_complete());
  RunPass(dataset.spec->drain_timeout);
  EXPECT_TRUE(GetNode("b", "1").is_withdrawal_complete());
}

TEST_F(Reconciler, WaitsPastWithdrawTimeoutOnlyForACallerThatIsConnected) {
  AssignAddresses();
  StartStagedRollout(dataset, "T2");
  dataset.gateways["front"].calls = {"a"};
  RunPass();
  RunPass(dataset.spec->withdraw_timeout);
  EXPECT_FALSE(GetNode("a", "1").is_withdrawal_complete());
  dataset.gateways.clear();
  dataset.new_events.clear();
  RunPass();
  EXPECT_TRUE(GetNode("a", "1").is_withdrawal_complete());
  EXPECT_THAT(dataset.new_events,
              testing::Contains(testing::Field(
                  &Event::text, "closing a/1 without an acknowledgement from gateway front")));
}

TEST_F(Reconciler, PrefersANodeThatNeedNotWaitForAbortGrace) {
  StartStagedRollout(dataset, "T2");
  GetNode("a", "1").recent_abort = true;
  RunPass();
  EXPECT_FALSE(GetNode("a", "1").slot);
  EXPECT_TRUE(GetNode("a", "2").slot);
}

TEST_F(Reconciler, DoesNotFinishWhileAServiceIsDownOnTheTarget) {
  StartStagedRollout(dataset, "T2");
  for (auto& [name, service] : dataset.services) {
    for (auto& [node, record] : service.nodes) record.version = record.allowed_version = "T2";
  }
  GetNode("b", "2").unavailable = GetNode("b", "2").service_down = true;
  RunPass();
  EXPECT_TRUE(dataset.rollouts.active);
  GetNode("b", "2").down_before_swap = true;
  RunPass();
  EXPECT_EQ(dataset.rollouts.stable(), "T2");
}

TEST_F(Reconciler, ListsTheAvailableServicesWhenCapacityIsZero) {
  GetNode("a", "1").unavailable = GetNode("a", "2").unavailable = true;
  RunPass();
  EXPECT_THAT(dataset.split.available_services, testing::ElementsAre("b"));
  GetNode("a", "1").unavailable = GetNode("a", "2").unavailable = false;
  GetNode("b", "1").unavailable = GetNode("b", "2").unavailable = true;
  RunPass();
  EXPECT_THAT(dataset.split.available_services, testing::IsEmpty());
}

TEST_F(Reconciler, AdoptsAVersionOnlyOnceEveryServiceAgreesOnIt) {
  dataset.rollouts = {};
  GetNode("a", "1").adopted = GetNode("a", "2").adopted = GetNode("b", "1").adopted = true;
  GetNode("b", "2") = {{.version = "T0", .adopted = true}};
  RunPass();
  EXPECT_EQ(dataset.rollouts.stable(), "");
  GetNode("b", "2") = {};
  RunPass();
  EXPECT_EQ(dataset.rollouts.stable(), "T1");
  EXPECT_TRUE(GetNode("a", "1").is_serving());
}

TEST_F(Reconciler, WaitsWithdrawTimeoutForAnAbsentCallerAndDrainTimeoutForAConnectedOne) {
  AssignAddresses();
  dataset.gateways["front"].calls = {"a"};
  RunPass();
  dataset.gateways.clear();
  StartStagedRollout(dataset, "T2");
  RunPass();
  dataset.gateways.clear();
  RunPass(9999ms);
  EXPECT_FALSE(GetNode("a", "1").is_withdrawal_complete());
  EXPECT_EQ(next_deadline, now + 1ms);
  RunPass(1ms);
  EXPECT_TRUE(GetNode("a", "1").is_withdrawal_complete());
  RunPass(49999ms);
  EXPECT_FALSE(GetNode("b", "1").is_withdrawal_complete());
  RunPass(1ms);
  EXPECT_TRUE(GetNode("b", "1").is_withdrawal_complete());
}

TEST_F(Reconciler, KeepsADeadHoldersSlotUntilSwapTimeoutThenStops) {
  dataset = {test::MakeTwoServiceDataset(8, 8)};
  dataset.spec->pause_on_failure = true;
  StartStagedRollout(dataset, "T2");
  RunPass();
  StartSwap("b", "1");
  dataset.services["b"].present.erase("1");
  RunPass();
  RunPass(10min - 1ms);
  EXPECT_TRUE(GetNode("b", "1").slot);
  RunPass(1ms);
  EXPECT_FALSE(GetNode("b", "1").slot);
  EXPECT_THAT(GetNode("b", "1").failure.value().message, HasSubstr("swap_timeout"));
  EXPECT_FALSE(GetNode("b", "2").slot);
}

TEST_F(Reconciler, WaitingForTheLockIsOutsideSwapTimeout) {
  overlapping_datasets.slot_usage["a"].contender_count =
      overlapping_datasets.slot_usage["b"].contender_count = 2;
  StartStagedRollout(dataset, "T2");
  RunPass();
  RunPass();
  RunPass(1h);
  EXPECT_TRUE(GetNode("a", "1").slot);
  EXPECT_EQ(dataset.rollouts.target(), "T2");
}

TEST_F(Reconciler, RevokesUnstartedSlotsThatWouldViolateTheFloor) {
  StartStagedRollout(dataset, "T2");
  RunPass();
  dataset.services["b"].present.erase("2");
  RunPass();
  EXPECT_TRUE(GetNode("b", "1").is_serving());
}

TEST_F(Reconciler, RollbackRewritesStartedSlotsAndRevokesTheOthers) {
  StartStagedRollout(dataset, "T2");
  RunPass();
  StartSwap("a", "1");
  RequestRollout("T1", true);
  RunPass();
  EXPECT_EQ(GetNode("a", "1").slot.value().version, "T1");
  EXPECT_EQ(GetNode("a", "1").allowed_version, "T1");
  EXPECT_TRUE(GetNode("b", "1").is_serving());
  EXPECT_EQ(dataset.rollouts.results.back().outcome, Outcome::kRolledBack);
}

TEST_F(Reconciler, ARollbackSkipsANodeThatCannotFetch) {
  dataset = {test::MakeTwoServiceDataset(4, 4)};
  dataset.spec->pause_on_failure = true;
  StartStagedRollout(dataset, "T0");
  GetNode("a", "1").failure = Failure{"T0", "cannot fetch"};
  RunPass();
  EXPECT_FALSE(GetNode("a", "2").slot);
  dataset.rollouts.active->rollback = true;
  RunPass();
  EXPECT_TRUE(GetNode("a", "2").slot);
}

TEST_F(Reconciler, ChangesNothingWhenAllSessionsExpire) {
  AssignAddresses();
  StartStagedRollout(dataset, "T2");
  for (auto& [name, service] : dataset.services) service.present.clear();
  RunPass();
  RunPass(1h);
  for (const auto& [name, service] : dataset.services) {
    for (const auto& [node, record] : service.nodes) EXPECT_TRUE(record.is_serving());
    ASSERT_EQ(BuildRouteTable(service).size(), 2);
    for (const auto& [node, route] : BuildRouteTable(service)) {
      EXPECT_EQ(route.state, RouteState::kAbsent);
    }
  }
  EXPECT_EQ(dataset.rollouts.stable(), "T1");
}

TEST_F(Reconciler, FinishesOnlyOnceAnAbsentNodeIsLostAndThenClosesIt) {
  GetNode("a", "1") = GetNode("a", "2") = GetNode("b", "1") = MakeServingNode("T2");
  StartStagedRollout(dataset, "T2");
  dataset.services["b"].present.erase("2");
  RunPass();
  RunPass(29s);
  EXPECT_EQ(dataset.rollouts.stable(), "T1");
  RunPass(1s);
  EXPECT_EQ(dataset.rollouts.stable(), "T2");
  EXPECT_FALSE(GetNode("b", "2").is_serving());
}

TEST_F(Reconciler, AnOpenNodeWithoutDataObeysPairingAndAPause) {
  GetNode("a", "1") = GetNode("b", "1") = MakeServingNode("T2");
  StartStagedRollout(dataset, "T1");
  dataset.rollouts.active.value().rollback = true;
  GetNode("b", "1").unavailable = GetNode("b", "1").data_missing = true;
  RunPass();
  EXPECT_FALSE(GetNode("b", "1").slot) << "a/1 may still call it";

  dataset = {test::MakeTwoServiceDataset(2, 2)};
  StartStagedRollout(dataset, "T0");
  dataset.rollouts.active.value().rollback = true;
  dataset.rollouts.paused = Attribution();
  GetNode("b", "1").unavailable = GetNode("b", "1").data_missing = true;
  RunPass();
  EXPECT_FALSE(GetNode("b", "1").slot);
}

TEST_F(Reconciler, ClosesACallerWhoseCalleesHaveLeftItsVersion) {
  GetNode("a", "1") = GetNode("b", "1") = GetNode("b", "2") = MakeServingNode("T2");
  dataset.rollouts.active = Rollout{.version = "T2"};
  RunPass();
  EXPECT_EQ(GetNode("a", "2").allowed_version, "");
  EXPECT_EQ(GetNode("a", "1").allowed_version, "T2");
}

TEST_F(Reconciler, TheLastCalleeOfAVersionLeavesOnlyAfterItsCallersHaveDrained) {
  GetNode("a", "1") = GetNode("b", "1") = MakeServingNode("T2");
  AssignAddresses();
  dataset.rollouts.active = Rollout{.version = "T2"};
  dataset.gateways["front"].calls = {"a"};
  GetNode("b", "2").leaving = true;
  const auto is_routed = [&] {
    return std::ranges::any_of(BuildRouteTable(dataset.service("b")), [](const auto& entry) {
      return entry.first == "2" && entry.second.state == RouteState::kServing;
    });
  };
  RunPass();
  EXPECT_TRUE(is_routed());
  EXPECT_FALSE(GetNode("b", "2").is_withdrawal_complete());
  RunPass(dataset.spec->withdraw_timeout);
  EXPECT_TRUE(is_routed()) << "the caller's requests may take up to drain_timeout";
  // The caller is withdrawn first, like any node that closes.
  EXPECT_THAT(FindPendingCallers(dataset, "a", GetNode("a", "2")), ElementsAre("gateway front"));

  GetNode("a", "2").phase = Phase::kClosed;
  RunPass();
  EXPECT_FALSE(is_routed());
  EXPECT_TRUE(GetNode("b", "2").is_withdrawal_complete());
}

TEST_F(Reconciler, WaitsForADatasetThatSharesAService) {
  overlapping_datasets.active_dataset = "model";
  RequestRollout("T2");
  RunPass();
  EXPECT_EQ(dataset.rollouts.target(), "T1");
  overlapping_datasets.active_dataset.clear();
  RunPass();
  EXPECT_EQ(dataset.rollouts.target(), "T2");
}

TEST_F(Reconciler, KeepsOnlyTheNewestWaitingRollout) {
  RequestRollout("T2");
  RunPass();
  RequestRollout("T3");
  RequestRollout("T4");
  RunPass();
  EXPECT_EQ(dataset.rollouts.target(), "T2");
  EXPECT_EQ(dataset.rollouts.waiting.value().version, "T4");
  RequestRollout("T4");
  EXPECT_EQ(dataset.rollouts.FindResult("T4"), nullptr);
  EXPECT_EQ(dataset.rollouts.FindResult("T3")->outcome, Outcome::kReplaced);
}

TEST_F(Reconciler, ASecondRollbackGoesFurtherBackButARepeatedRequestDoesNot) {
  dataset.rollouts.good_versions = {"T0", "T1", "T2"};
  EXPECT_EQ(ChooseRollbackTarget(dataset), "T1");
  RequestRollout("T1", true);
  EXPECT_EQ(ChooseRollbackTarget(dataset), "T1");
  RunPass();
  EXPECT_EQ(ChooseRollbackTarget(dataset), "T1");
  RunPass();
  EXPECT_EQ(ChooseRollbackTarget(dataset), "T0");
  dataset.rollouts.good_versions = {"T1"};
  EXPECT_THAT(test::CaptureInputError([&] { ChooseRollbackTarget(dataset); }),
              HasSubstr("no earlier version"));
}

TEST_F(Reconciler, NeverRollsBackToTheVersionThatARollbackWasReplacing) {
  dataset.rollouts.good_versions = {"T0", "T1"};
  RequestRollout("T0", true);
  RunPass();
  dataset.rollouts.pinned.reset();
  SubmitRollout(dataset, {.id = "T2", .version = "T2", .preempt = true}, {{{"a", {}}, {"b", {}}}});
  RunPass();
  GetNode("a", "1").failure = Failure{"T2"};
  RunPass();
  EXPECT_EQ(dataset.rollouts.target(), "T0");
}

TEST_F(Reconciler, ARollbackAfterAnAutomaticOneKeepsItsTargetDespiteReplacedRollouts) {
  dataset.rollouts.good_versions = {"T0", "T1"};
  dataset.rollouts.results = {{MakeRollbackId("T2"), "T1"}, {"T3", "T3", Outcome::kReplaced}};
  EXPECT_EQ(ChooseRollbackTarget(dataset), "T1");
}

TEST_F(Reconciler, AStoppedRollbackResumesOnceItsFailedNodeIsDrained) {
  dataset = {test::MakeTwoServiceDataset(4, 4)};
  RequestRollout("T0", true);
  RunPass();
  GetNode("b", "1") = {{.version = "T1", .dirty = true}, {}, {.failure = Failure{"T0"}}};
  RunUntilUnchanged();
  EXPECT_TRUE(IsHalted(dataset));
  GetNode("b", "1").drained.emplace();
  RunUntilUnchanged();
  EXPECT_EQ(ListNodesServing("T0").size(), 7);
}

TEST_F(Reconciler, AFailedCallerDoesNotKeepAnUnhealthyCalleeFromItsRollback) {
  dataset = {test::MakeTwoServiceDataset(2, 1)};
  dataset.spec->min_capacity = 0;
  GetNode("b", "1").unavailable = GetNode("b", "1").service_down = true;
  RequestRollout("T0", true);
  RunPass();
  GetNode("a", "2").failure = Failure{"T0"};
  RunUntilUnchanged();
  EXPECT_EQ(GetNode("b", "1").version, "T0");
}

TEST_F(Reconciler, FetchTimeoutAppliesToAQueuedNodeWithAFullDisk) {
  RequestRollout("T2");
  RunPass();
  dataset.services.at("a").present.at("1").fetch = {"T2", FetchStage::kQueued};
  dataset.services.at("a").present.at("2").fetch = {
      .version = "T2", .stage = FetchStage::kQueued, .last_error = "full"};
  dataset.spec->pause_on_failure = true;
  RunPass();
  RunPass(dataset.spec->fetch_timeout);
  EXPECT_FALSE(GetNode("a", "1").failure);
  EXPECT_TRUE(GetNode("a", "2").failure);
}

TEST_F(Reconciler, ANodeWithAHigherEpochBlocksOnlyUntilItIsLost) {
  GetNode("a", "1").epoch = 7;
  EXPECT_EQ(FindNodesWithNewerEpoch(dataset), std::vector<std::string>{"a/1"});
  dataset.services.at("a").present.erase("1");
  RunPass();
  RunPass(dataset.spec->absent_grace);
  EXPECT_TRUE(FindNodesWithNewerEpoch(dataset).empty());
}

}  // namespace
}  // namespace lockstep
