// Gate, Router, and the AgentLink that updates them from routes.json.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/file.h>

#include <atomic>
#include <map>
#include <optional>
#include <thread>

#include "sdk/routing/agent_link.h"
#include "tests/support/test_utils.h"

namespace lockstep {
namespace {

using enum RouteState;
using test::WaitUntil;
using testing::ElementsAre;
using testing::HasSubstr;
using SampleCounts = std::map<std::string, int>;

GateState MakeOpenGate(const std::string& version) {
  return {true, {{"index", version}}, {"index"}};
}

Route MakeRoute(const std::string& name, const std::string& version, RouteState state = kServing) {
  return {name, name + ":80", {{"index", version}}, state};
}

GateState MakeBlueGreenGate(const std::string& version, const std::string& standby_version,
                            double standby_share = 0) {
  return {.open = true,
          .versions = {{"index", version}},
          .standby_versions = {{"index", standby_version}},
          .standby_share = standby_share};
}

Route MakeBlueGreenRoute(const std::string& name, const std::string& version,
                         const std::string& standby_version, RouteState state = kServing) {
  Route route = MakeRoute(name, version, state);
  route.standby_versions = {{"index", standby_version}};
  return route;
}

RoutingConfig MakeConfig(std::vector<Route> nodes, GateState gate = {}) {
  return {.gate = std::move(gate), .routes = {{"b", std::move(nodes)}}};
}

RoutingConfig MakeGatewayConfig(std::vector<Route> nodes, VersionShares shares) {
  return {.routes = {{"b", std::move(nodes)}}, .shares = {{"index", std::move(shares)}}};
}

// Applies `state` with a new keep-alive object. The result expires when `target` releases it.
template <typename Target, typename State>
std::weak_ptr<int> ApplyWithRoutesFileLock(Target& target, const State& state) {
  const auto routes_file_lock = std::make_shared<int>();
  target.Apply(state, routes_file_lock);
  return routes_file_lock;
}

// Returns a call to service b whose first attempt is in flight.
Call StartCall(Router& router, std::string_view version_header) {
  Call call = router.Start("b", version_header);
  EXPECT_NE(call.Next(), nullptr);
  return call;
}

// Runs `call` against gates with `served_versions`, keyed by node. An unlisted node is unreachable,
// and an empty value is a closed gate. Returns each attempt as "<node> <version header>".
std::vector<std::string> SimulateCall(
    Call call, const std::map<std::string, std::string>& served_versions = {}) {
  std::vector<std::string> attempts;
  while (const Route* route = call.Next()) {
    attempts.push_back(route->node + " " + std::string(call.stamp()));
    const auto gate = served_versions.find(route->node);
    if (gate == served_versions.end()) continue;
    if (!gate->second.empty() && MatchesVersions(call.stamp(), ParseVersionHeader(gate->second)))
      break;
    call.Refused(gate->second);
  }
  return attempts;
}

// The margin is over seven standard deviations for any share.
constexpr int kSampleCount = 20000;
void ExpectShares(const std::function<std::string()>& sample, const VersionShares& expected) {
  SampleCounts counts;
  for (int i = 0; i < kSampleCount; ++i) ++counts[sample()];
  EXPECT_EQ(counts.size(), expected.size());
  for (const auto& [key, share] : expected) {
    EXPECT_NEAR(counts[key], share * kSampleCount, 0.025 * kSampleCount) << key;
  }
}

void ExpectNodeShares(Router& router, std::string_view version_header,
                      const VersionShares& expected) {
  ExpectShares([&] { return router.Start("b", version_header).Next()->node; }, expected);
}

TEST(VersionHeader, AcceptsOnlyWellFormedHeaders) {
  for (const char* valid_header :
       {"", "index=T2", "a=1,b=2", " a=1 , b=2025-01-01T00:00:00+01", "a=1,a=1"}) {
    EXPECT_TRUE(IsValidVersionHeader(valid_header)) << valid_header;
  }
  for (const char* invalid_header :
       {" ", "a", "a=", "=1", "a=1,", ",a=1", "a=1,a=2", "a==1", "a=1\r\nb: c"}) {
    EXPECT_FALSE(IsValidVersionHeader(invalid_header)) << invalid_header;
  }
  std::string oversized_header = "a=1";
  while (oversized_header.size() <= 4096) oversized_header += ",a=1";
  EXPECT_FALSE(IsValidVersionHeader(oversized_header));
}

TEST(VersionHeader, MatchesWholeNamesAndNeverOverwrites) {
  std::string version_header = "index2=T9, index=T1";
  AddVersionIfMissing(version_header, "index", "T2");
  AddVersionIfMissing(version_header, "model", "M1");
  EXPECT_EQ(version_header, "index2=T9, index=T1, model=M1");
  EXPECT_TRUE(MatchesVersions(version_header, {{"index", "T1"}, {"rules", "R1"}}));
  EXPECT_FALSE(MatchesVersions(version_header, {{"index", "T11"}}));
}

TEST(Gate, ADatasetWithNoVersionYetRefusesOnlyTheRequestsThatNameIt) {
  Gate gate;
  gate.Apply({true, {{"index", "T1"}, {"model", ""}}, {"index"}});
  EXPECT_EQ(gate.Enter("index=T1").stamp(), "index=T1");
  EXPECT_FALSE(gate.Enter("index=T1, model=M1"));
}

TEST(Gate, RefusesWithNoVersionHeaderWhileClosed) {
  Gate gate;
  EXPECT_FALSE(gate.Enter(""));
  gate.Apply({.open = false, .versions = {{"index", "T1"}}});
  const Ticket ticket = gate.Enter("index=T1");
  EXPECT_FALSE(ticket);
  EXPECT_EQ(ticket.stamp(), "");
}

TEST(Gate, AdmitsOnlyItsVersionAndReportsItInARefusal) {
  Gate gate;
  gate.Apply(MakeOpenGate("T1"));
  EXPECT_EQ(gate.Enter("index=T1").version("index"), "T1");
  for (const char* version_header : {"index=T2", "", "model=M1", "index", "index=T1, index=T2"}) {
    const Ticket ticket = gate.Enter(version_header);
    EXPECT_FALSE(ticket) << version_header;
    EXPECT_EQ(ticket.stamp(), "index=T1");
    EXPECT_EQ(ticket.version("index"), "");
  }
}

TEST(Gate, AddsTheVersionHeaderWhereNoVersionIsRequired) {
  Gate gate;
  gate.Apply({.open = true, .versions = {{"index", "T1"}}});
  EXPECT_EQ(gate.Enter("").stamp(), "index=T1");
  EXPECT_FALSE(gate.Enter("index=T2"));
}

TEST(Gate, ChecksEachDatasetAndForwardsThoseItDoesNotHold) {
  Gate gate;
  gate.Apply({true, {{"index", "T1"}, {"model", "M1"}}, {"index"}});
  EXPECT_FALSE(gate.Enter("index=T1, model=M2"));
  EXPECT_FALSE(gate.Enter("model=M1"));
  const Ticket ticket = gate.Enter("rules=R7,index=T1");
  ASSERT_TRUE(ticket);
  EXPECT_EQ(ticket.stamp(), "rules=R7,index=T1, model=M1");
  EXPECT_EQ(ticket.version("rules"), "R7");
}

TEST(Gate, HoldsTheRoutesFileLockUntilItsTicketsAreDestroyed) {
  Gate gate;
  const auto first_routes_file_lock = ApplyWithRoutesFileLock(gate, MakeOpenGate("T1"));
  std::optional<Ticket> ticket = gate.Enter("index=T1");
  const auto second_routes_file_lock = ApplyWithRoutesFileLock(gate, MakeOpenGate("T1"));
  EXPECT_TRUE(first_routes_file_lock.expired())
      << "a config that does not change the gate waits for no ticket";

  gate.Apply(MakeOpenGate("T2"));
  const Ticket newer_ticket = gate.Enter("index=T2");
  const Ticket refusal = gate.Enter("index=T1");
  EXPECT_FALSE(gate.ReleaseUnusedRoutesFileLocks());
  EXPECT_FALSE(second_routes_file_lock.expired());
  EXPECT_EQ(ticket->stamp(), "index=T1");

  ticket.reset();
  EXPECT_TRUE(gate.ReleaseUnusedRoutesFileLocks());
  EXPECT_TRUE(second_routes_file_lock.expired());
}

TEST(BlueGreenGate, AdmitsBothVersionsWhateverTheShare) {
  for (const double standby_share : {0.0, 1.0}) {
    GateState state = MakeBlueGreenGate("T1", "T2", standby_share);
    state.required = {"index"};
    Gate gate;
    gate.Apply(state);
    EXPECT_EQ(gate.Enter("index=T1").version("index"), "T1");
    EXPECT_EQ(gate.Enter("index=T2").version("index"), "T2");
    EXPECT_EQ(gate.Enter("model=M1, index=T2").version("index"), "T2");
    for (const char* version_header : {"index=T3", "", "index=T1, index=T2", "index="})
      EXPECT_FALSE(gate.Enter(version_header)) << version_header;
    EXPECT_EQ(gate.Enter("index=T3").stamp(), standby_share == 0 ? "index=T1" : "index=T2");

    state.open = false;
    gate.Apply(state);
    EXPECT_FALSE(gate.Enter("index=T2"));
  }
}

TEST(BlueGreenGate, SplitsRequestsThatDoNotNameTheDatasetByShare) {
  Gate gate;
  for (const std::string_view version_header : {"", "*", "model=M1"}) {
    const auto get_version = [&] {
      return std::string(gate.Enter(version_header).version("index"));
    };
    gate.Apply(MakeBlueGreenGate("T1", "T2", 0));
    ExpectShares(get_version, {{"T1", 1}});
    gate.Apply(MakeBlueGreenGate("T1", "T2", 0.1));
    ExpectShares(get_version, {{"T1", 0.9}, {"T2", 0.1}});
    gate.Apply(MakeBlueGreenGate("T1", "T2", 1));
    ExpectShares(get_version, {{"T2", 1}});
  }
}

TEST(BlueGreenGate, NamesTheRequestedSetInARefusalForAnotherDataset) {
  Gate gate;
  gate.Apply({.open = true,
              .versions = {{"index", "T1"}, {"model", "M1"}},
              .standby_versions = {{"index", "T1"}, {"model", "M2"}},
              .standby_share = 0.5});
  for (const std::string model_entry : {"model=M1", "model=M2"}) {
    ExpectShares([&] { return std::string(gate.Enter("index=T0, " + model_entry).stamp()); },
                 {{"index=T1, " + model_entry, 1}});
  }
}

TEST(BlueGreenGate, HoldsTheRoutesFileLockOnlyForTicketsOfAClosedVersion) {
  Gate gate;
  gate.Apply({.open = true, .versions = {{"index", "T1"}}});
  std::optional<Ticket> old_version_ticket = gate.Enter("index=T1");
  const auto expect_no_wait = [&](const GateState& state) {
    gate.Apply(state);
    EXPECT_TRUE(gate.ReleaseUnusedRoutesFileLocks());
  };
  expect_no_wait(MakeBlueGreenGate("T1", "T2"));
  expect_no_wait({.open = true, .versions = {{"index", "T1"}}});
  expect_no_wait(MakeBlueGreenGate("T1", "T2", 0.1));
  const Ticket new_version_ticket = gate.Enter("index=T2");
  ASSERT_TRUE(new_version_ticket);
  expect_no_wait(MakeBlueGreenGate("T1", "T2", 1));
  expect_no_wait(MakeBlueGreenGate("T2", "T1"));

  const auto routes_file_lock = ApplyWithRoutesFileLock(gate, MakeBlueGreenGate("T2", "T1"));
  gate.Apply({.open = true, .versions = {{"index", "T2"}}});
  EXPECT_FALSE(gate.Enter("index=T1"));
  EXPECT_FALSE(gate.ReleaseUnusedRoutesFileLocks());
  EXPECT_FALSE(routes_file_lock.expired());
  old_version_ticket.reset();
  EXPECT_TRUE(gate.ReleaseUnusedRoutesFileLocks());
  EXPECT_TRUE(routes_file_lock.expired());
}

TEST(BlueGreenGate, CountsEachVersionAcrossAPromotion) {
  Gate gate;
  gate.Apply(MakeBlueGreenGate("T1", "T2", 1));
  gate.Enter("").MarkError();
  EXPECT_TRUE(gate.Enter("index=T1"));
  gate.Apply(MakeBlueGreenGate("T2", "T1"));
  EXPECT_TRUE(gate.Enter(""));
  RequestCountsByVersions counts = gate.TakeRequestCounts();
  EXPECT_EQ(counts["index=T1"].request_count(), 1);
  EXPECT_EQ(counts["index=T1"].error_count, 0);
  EXPECT_EQ(counts["index=T2"].request_count(), 2);
  EXPECT_EQ(counts["index=T2"].error_count, 1);
}

TEST(BlueGreenGate, ClosesOnlyTheVersionThatItsCalleesRefused) {
  using VersionPair = std::pair<std::string, std::string>;
  for (const auto& [refused, served] :
       {VersionPair{"index=T1", "index=T2"}, VersionPair{"index=T2", "index=T1"}}) {
    Gate gate;
    Router router(&gate);
    gate.Apply(MakeBlueGreenGate("T1", "T2", 0.5));
    router.Apply(MakeConfig({MakeBlueGreenRoute("b1", "T1", "T2")}));
    SimulateCall(router.Start("b", refused), {{"b1", served}});
    EXPECT_FALSE(gate.Enter(refused));
    EXPECT_TRUE(gate.Enter(served));
    for (int i = 0; i < 20; ++i) EXPECT_EQ(gate.Enter("").stamp(), served);
    gate.Apply(MakeBlueGreenGate("T1", "T2", 0.5));
    EXPECT_TRUE(gate.Enter(refused));
  }
}

TEST(BlueGreenGate, IgnoresTheRefusalOfAVersionThatItHasClosed) {
  Gate gate;
  gate.Apply(MakeBlueGreenGate("T1", "T2"));
  gate.CloseOnCalleeMismatch("index=T0", {"index=T2"});
  EXPECT_TRUE(gate.Enter("index=T1"));
  EXPECT_TRUE(gate.Enter("index=T2"));
}

TEST(Router, FindsNothingWithoutRoutes) {
  Router router;
  EXPECT_EQ(router.Start("b", "index=T1").Next(), nullptr);
  router.Apply(MakeConfig({}));
  EXPECT_EQ(router.StartAtFrontDoor("b").Next(), nullptr);
}

TEST(Router, TriesEachNodeOnceBestFirstAndKeepsTheVersionHeader) {
  Router router;
  router.Apply(
      MakeConfig({MakeRoute("gone", "T2", kWithdrawn), MakeRoute("leaving", "T1", kWithdrawn),
                  MakeRoute("stale-absent", "T2", kAbsent), MakeRoute("stale", "T2"),
                  MakeRoute("absent", "T1", kAbsent), MakeRoute("serving", "T1")}));
  for (int i = 0; i < 20; ++i) {
    ASSERT_THAT(SimulateCall(router.Start("b", "index=T1"), {{"stale", "index=T2"}}),
                ElementsAre("serving index=T1", "absent index=T1", "stale index=T1",
                            "stale-absent index=T1", "leaving index=T1", "gone index=T1"));
  }
}

TEST(Router, SpreadsEvenlyOverTheNodesOnTheRequestedVersion) {
  for (const RouteState state : {kServing, kAbsent}) {
    Router router;
    router.Apply(MakeConfig({MakeRoute("b1", "T1", state), MakeRoute("b2", "T1", state),
                             MakeRoute("b3", "T2", state), MakeRoute("b4", "T2", state),
                             MakeRoute("b5", "T1", kWithdrawn)}));
    ExpectNodeShares(router, "index=T1", {{"b1", 0.5}, {"b2", 0.5}});
    ExpectNodeShares(router, "model=M1, index=T2", {{"b3", 0.5}, {"b4", 0.5}});
    ExpectNodeShares(router, "", {{"b1", 0.25}, {"b2", 0.25}, {"b3", 0.25}, {"b4", 0.25}});
  }
}

TEST(Router, SpreadsOverNodesThatHoldDifferentDatasets) {
  Route two_dataset_route = MakeRoute("b2", "T1");
  two_dataset_route.versions["model"] = "M1";
  Router router;
  router.Apply(MakeConfig({MakeRoute("b1", "T1"), two_dataset_route}));
  ExpectNodeShares(router, "index=T1", {{"b1", 0.5}, {"b2", 0.5}});
  ExpectNodeShares(router, "index=T1, model=M2", {{"b1", 1}});
}

TEST(Router, SpreadsOverTheNodesThatHaveTheVersionInEitherSet) {
  for (const RouteState state : {kServing, kAbsent}) {
    Router router;
    router.Apply(
        MakeConfig({MakeRoute("b1", "T1", state), MakeBlueGreenRoute("b2", "T1", "T2", state),
                    MakeBlueGreenRoute("b3", "T2", "T1", state),
                    MakeBlueGreenRoute("b4", "T1", "T3", state)}));
    ExpectNodeShares(router, "index=T1", {{"b1", 0.25}, {"b2", 0.25}, {"b3", 0.25}, {"b4", 0.25}});
    ExpectNodeShares(router, "index=T2", {{"b2", 0.5}, {"b3", 0.5}});
    ExpectNodeShares(router, "model=M1, index=T2", {{"b2", 0.5}, {"b3", 0.5}});
    ExpectNodeShares(router, "index=T3", {{"b4", 1}});
    ExpectShares([&] { return StartCall(router, "index=T2").Next()->node; },
                 {{"b2", 0.5}, {"b3", 0.5}});
  }
}

TEST(Router, SpreadsRetriesEvenly) {
  Router router;
  router.Apply(MakeConfig({MakeRoute("b1", "T1"), MakeRoute("b2", "T2"), MakeRoute("b3", "T2")}));
  ExpectShares([&] { return StartCall(router, "index=T1").Next()->node; },
               {{"b2", 0.5}, {"b3", 0.5}});
}

TEST(Router, KeepsARouteValidAcrossConfigsAndRetriesOnTheNewest) {
  Router router;
  router.Apply(MakeConfig({MakeRoute("b1", "T1")}));
  Call call = router.Start("b", "index=T1");
  const Route* route = call.Next();
  const auto routes_file_lock =
      ApplyWithRoutesFileLock(router, MakeConfig({MakeRoute("b1", "T1")}));
  router.Apply(MakeConfig({MakeRoute("b2", "T1")}));
  EXPECT_EQ(route->address, "b1:80");
  EXPECT_FALSE(router.ReleaseUnusedRoutesFileLocks());
  EXPECT_FALSE(routes_file_lock.expired()) << "a node that is no longer listed counts as withdrawn";

  EXPECT_EQ(call.Next()->node, "b2");
  EXPECT_TRUE(router.ReleaseUnusedRoutesFileLocks());
  EXPECT_TRUE(routes_file_lock.expired());
}

TEST(Router, WaitsOnlyForCallsMadeBeforeTheWithdrawal) {
  Router router;
  const auto routes_file_lock =
      ApplyWithRoutesFileLock(router, MakeConfig({MakeRoute("b1", "T1")}));
  std::optional<Call> call_before_withdrawal = StartCall(router, "index=T1");
  router.Apply(MakeConfig({MakeRoute("b1", "T1", kWithdrawn)}));
  const Call fallback_call = StartCall(router, "index=T1");
  router.Apply(MakeConfig({MakeRoute("b1", "T2")}));
  const Call call_after_return = StartCall(router, "index=T2");
  EXPECT_FALSE(router.ReleaseUnusedRoutesFileLocks());

  call_before_withdrawal.reset();
  EXPECT_TRUE(router.ReleaseUnusedRoutesFileLocks());
  EXPECT_TRUE(routes_file_lock.expired());
}

TEST(GatewayRouter, SplitsByShares) {
  Router router;
  router.Apply(
      MakeGatewayConfig({MakeRoute("b1", "T1"), MakeRoute("b2", "T2"), MakeRoute("b3", "T3")},
                        {{"T1", 0.6}, {"T2", 0.2}, {"T3", 0}}));
  ExpectShares([&] { return SimulateCall(router.StartAtFrontDoor("b")).front(); },
               {{"b1 index=T1", 0.75}, {"b2 index=T2", 0.25}});
}

TEST(GatewayRouter, NeverChangesAVersionThatTheClientRequested) {
  Router router;
  router.Apply(MakeGatewayConfig({MakeRoute("b1", "T1"), MakeRoute("b2", "T2")}, {{"T2", 1}}));
  EXPECT_THAT(SimulateCall(router.StartAtFrontDoor("b", "index=T1"),
                           {{"b1", "index=T2"}, {"b2", "index=T2"}}),
              ElementsAre("b1 index=T1", "b2 index=T1"));
  EXPECT_EQ(router.StartAtFrontDoor("b", "index=T1\r\n").Next(), nullptr);
}

TEST(GatewayRouter, RetriesARefusingNodeWithTheVersionItReported) {
  Router router;
  router.Apply(MakeGatewayConfig(
      {MakeRoute("b1", "T1"), MakeRoute("b2", "T0"), MakeRoute("b3", "T0")}, {{"T1", 1}}));
  for (int i = 0; i < 20; ++i) {
    ASSERT_THAT(SimulateCall(router.StartAtFrontDoor("b"), {{"b1", "index=T2"}}),
                ElementsAre("b1 index=T1", "b1 index=T2"));
  }
}

TEST(GatewayRouter, KeepsTheOtherDatasetsOnARestart) {
  RoutingConfig config = MakeGatewayConfig({MakeRoute("b1", "T1")}, {{"T1", 1}});
  config.shares["model"] = {{"M1", 1}};
  Router router;
  router.Apply(config);
  EXPECT_THAT(SimulateCall(router.StartAtFrontDoor("b", "rules=R1"), {{"b1", "index=T2"}}),
              ElementsAre("b1 rules=R1, index=T1, model=M1", "b1 rules=R1, index=T2, model=M1"));
}

TEST(GatewayRouter, ReturnsToTheFirstVersionIfTheOtherIsUnavailable) {
  Router router;
  router.Apply(
      MakeGatewayConfig({MakeRoute("b1", "T1"), MakeRoute("b2", "T1", kAbsent)}, {{"T1", 1}}));
  Call call = router.StartAtFrontDoor("b");
  ASSERT_EQ(call.Next()->node, "b1");
  call.Refused("index=T2");
  EXPECT_THAT(SimulateCall(std::move(call), {{"b1", ""}, {"b2", "index=T1"}}),
              ElementsAre("b1 index=T2", "b2 index=T2", "b2 index=T1"));
}

TEST(GatewayRouter, BoundsRetriesWhenGatesKeepReportingTheOtherVersion) {
  Router router;
  router.Apply(MakeGatewayConfig({MakeRoute("b1", "T1"), MakeRoute("b2", "T1")}, {{"T1", 1}}));
  Call call = router.StartAtFrontDoor("b");
  int attempt_count = 0;
  while (call.Next() && ++attempt_count < 100) {
    call.Refused(call.stamp() == "index=T1" ? "index=T2" : "index=T1");
  }
  EXPECT_LE(attempt_count, 4);
}

TEST(GatewayRouter, RestartsOnTheVersionThatABlueGreenGatePrefers) {
  Gate gate;
  gate.Apply(MakeBlueGreenGate("T1", "T2", 1));
  Router router;
  router.Apply(MakeGatewayConfig({MakeBlueGreenRoute("b1", "T0", "T1")}, {{"T0", 1}}));
  Call call = router.StartAtFrontDoor("b");
  ASSERT_NE(call.Next(), nullptr);
  call.Refused(gate.Enter(call.stamp()).stamp());
  ASSERT_NE(call.Next(), nullptr);
  EXPECT_EQ(gate.Enter(call.stamp()).version("index"), "T2");
}

TEST(GatewayRouter, KeepsTheClientsStandbyVersionIfARefusalNamesTheOtherSet) {
  RoutingConfig config = MakeGatewayConfig({MakeBlueGreenRoute("b1", "T1", "T2")}, {{"T1", 1}});
  config.shares["model"] = {{"M0", 1}};
  Router router;
  router.Apply(config);
  EXPECT_THAT(
      SimulateCall(router.StartAtFrontDoor("b", "index=T2"), {{"b1", "index=T1, model=M1"}}),
      ElementsAre("b1 index=T2, model=M0", "b1 index=T2, model=M1"));
}

TEST(GatewayRouter, IgnoresAMalformedRefusal) {
  Router router;
  router.Apply(MakeGatewayConfig({MakeRoute("b1", "T1")}, {{"T1", 1}}));
  Call call = router.StartAtFrontDoor("b");
  call.Next();
  call.Refused("index=T 2");
  EXPECT_EQ(call.stamp(), "index=T1");
  EXPECT_EQ(call.Next(), nullptr);
}

// A node on T1 whose agent is disconnected, so that its routes still show both callees on T1.
class PartitionedNodeTest : public testing::Test {
 protected:
  PartitionedNodeTest() {
    gate_.Apply(MakeOpenGate("T1"));
    router_.Apply(MakeConfig({MakeRoute("b1", "T1"), MakeRoute("b2", "T1", kAbsent)}));
  }

  bool IsAdmittedAfterCall(const std::map<std::string, std::string>& served_versions,
                           std::string_view version_header = "index=T1") {
    SimulateCall(router_.Start("b", version_header), served_versions);
    return static_cast<bool>(gate_.Enter("index=T1"));
  }

  Gate gate_;
  Router router_{&gate_};
};

TEST_F(PartitionedNodeTest, ClosesUntilTheNextConfigWhenNoCalleeServesItsVersion) {
  EXPECT_FALSE(IsAdmittedAfterCall({{"b1", "index=T2"}, {"b2", ""}}));
  gate_.Apply(MakeOpenGate("T1"));
  EXPECT_TRUE(gate_.Enter("index=T1"));
}

TEST_F(PartitionedNodeTest, ReopensWithoutANewConfig) {
  EXPECT_FALSE(IsAdmittedAfterCall({{"b1", "index=T2"}, {"b2", "index=T2"}}));
  EXPECT_TRUE(WaitUntil([&] { return static_cast<bool>(gate_.Enter("index=T1")); }));
}

TEST_F(PartitionedNodeTest, StaysOpenWhileACalleeMayStillServeItsVersion) {
  EXPECT_TRUE(IsAdmittedAfterCall({{"b1", "index=T2"}, {"b2", "index=T1"}}));
  EXPECT_TRUE(IsAdmittedAfterCall({{"b1", "index=T2"}}));
  EXPECT_TRUE(IsAdmittedAfterCall({{"b1", ""}, {"b2", ""}}));
}

TEST_F(PartitionedNodeTest, StaysOpenWhenTheRequestWasRefusedForAnotherDataset) {
  EXPECT_TRUE(IsAdmittedAfterCall({{"b1", "index=T1, model=M1"}, {"b2", "index=T2, model=M1"}},
                                  "index=T1, model=M0"));
}

// An open routes.json that the test has replaced, as an agent does. The SDK acknowledges the
// replacement by releasing its lock on this file.
class ReplacedRoutesFile {
 public:
  explicit ReplacedRoutesFile(const fs::path& path) : file_(OpenFile(path, O_RDONLY)) {}
  [[nodiscard]] bool IsAcknowledged() const {
    return ::flock(file_.get(), LOCK_EX | LOCK_NB) == 0 && ::flock(file_.get(), LOCK_UN) == 0;
  }
  [[nodiscard]] bool WaitUntilAcknowledged() const {
    return WaitUntil([&] { return IsAcknowledged(); });
  }

 private:
  Fd file_;
};

class AgentLinkTest : public testing::Test {
 protected:
  void WriteRoutesFile(std::string_view text) {
    test::WriteTestFile(data_dir_ / "routes.tmp", text);
    fs::rename(data_dir_ / "routes.tmp", data_dir_ / kRoutingConfigFileName);
  }

  ReplacedRoutesFile ReplaceRoutesFile(const RoutingConfig& config) {
    ReplacedRoutesFile replaced_file(data_dir_ / kRoutingConfigFileName);
    WriteRoutesFile(EncodeRoutingConfig(config));
    return replaced_file;
  }

  // Returns once `link` has applied `config` and released its unused keep-alives, so a file that is
  // still locked is still in use. Detects that by writing `config` twice, each time with a new
  // marker route.
  ReplacedRoutesFile ReplaceAndWait(AgentLink& link, RoutingConfig config) {
    std::optional<ReplacedRoutesFile> first_replaced_file;
    for (int i = 0; i < 2; ++i) {
      const std::string marker = "marker" + std::to_string(++marker_count_);
      config.routes[marker] = {MakeRoute("m", "T1")};
      ReplacedRoutesFile replaced_file = ReplaceRoutesFile(config);
      if (!first_replaced_file) first_replaced_file = std::move(replaced_file);
      EXPECT_TRUE(WaitUntil([&] { return link.router().Start(marker, "").Next() != nullptr; }));
    }
    return std::move(*first_replaced_file);
  }

  static bool WaitUntilOpen(AgentLink& link, const std::string& version) {
    return WaitUntil([&] { return static_cast<bool>(link.gate().Enter("index=" + version)); });
  }

  test::TempDirectory temp_directory_;
  const fs::path data_dir_ = temp_directory_ / "deep/data";
  int marker_count_ = 0;
};

TEST_F(AgentLinkTest, ServesTheStoredConfigImmediatelyWithNoAgent) {
  WriteRoutesFile(EncodeRoutingConfig(MakeConfig({MakeRoute("b1", "T1")}, MakeOpenGate("T1"))));
  std::optional<AgentLink> link(data_dir_);
  EXPECT_TRUE(link->gate().Enter("index=T1"));
  EXPECT_EQ(link->router().Start("b", "index=T1").Next()->node, "b1");

  const ReplacedRoutesFile routes_file(data_dir_ / kRoutingConfigFileName);
  EXPECT_FALSE(routes_file.IsAcknowledged());
  link.reset();
  EXPECT_TRUE(routes_file.IsAcknowledged());
}

TEST_F(AgentLinkTest, WatchesADirectoryThatAppearsLateOrIsReplaced) {
  AgentLink link(data_dir_, [](const std::string& message) { ADD_FAILURE() << message; });
  EXPECT_FALSE(link.gate().Enter(""));
  WriteRoutesFile(EncodeRoutingConfig({.gate = MakeOpenGate("T1")}));
  EXPECT_TRUE(WaitUntilOpen(link, "T1"));

  fs::remove_all(data_dir_);
  EXPECT_TRUE(link.gate().Enter("index=T1"));
  WriteRoutesFile(EncodeRoutingConfig({.gate = MakeOpenGate("T2")}));
  EXPECT_TRUE(WaitUntilOpen(link, "T2"));
}

TEST_F(AgentLinkTest, AcknowledgesAClosedGateOnlyOnceTicketsAreDestroyed) {
  WriteRoutesFile(EncodeRoutingConfig({.gate = MakeOpenGate("T1")}));
  AgentLink link(data_dir_);
  std::optional<Ticket> ticket = link.gate().Enter("index=T1");
  const ReplacedRoutesFile open_gate_file = ReplaceAndWait(link, {});
  EXPECT_FALSE(link.gate().Enter("index=T1"));
  EXPECT_FALSE(open_gate_file.IsAcknowledged());

  ticket.reset();
  EXPECT_TRUE(open_gate_file.WaitUntilAcknowledged());
}

TEST_F(AgentLinkTest, AcknowledgesAWithdrawalOnceCallsToThatNodeHaveEnded) {
  WriteRoutesFile(EncodeRoutingConfig(
      MakeConfig({MakeRoute("b1", "T1"), MakeRoute("b2", "T2")}, MakeOpenGate("T1"))));
  AgentLink link(data_dir_);
  const Ticket ticket = link.gate().Enter("index=T1");
  const Call call_to_other_node = StartCall(link.router(), "index=T2");
  std::optional<Call> call_to_withdrawn_node = StartCall(link.router(), "index=T1");
  const ReplacedRoutesFile replaced_file = ReplaceAndWait(
      link,
      MakeConfig({MakeRoute("b1", "T1", kWithdrawn), MakeRoute("b2", "T2")}, MakeOpenGate("T1")));
  EXPECT_FALSE(replaced_file.IsAcknowledged());

  call_to_withdrawn_node.reset();
  EXPECT_TRUE(replaced_file.WaitUntilAcknowledged());
}

TEST_F(AgentLinkTest, KeepsTheLastValidConfigAndItsLockWhileTheFileIsCorrupt) {
  WriteRoutesFile(EncodeRoutingConfig({.gate = MakeOpenGate("T1")}));
  std::atomic<int> error_count = 0;
  AgentLink link(data_dir_, [&](const std::string& message) {
    EXPECT_THAT(message, HasSubstr("routes.json"));
    ++error_count;
  });
  const ReplacedRoutesFile valid_file(data_dir_ / kRoutingConfigFileName);
  int expected_error_count = 0;
  for (const char* corrupt_text :
       {"", R"({"gate": )", "[]", R"({"format": 1})", R"({"format": 99})"}) {
    WriteRoutesFile(corrupt_text);
    ++expected_error_count;
    ASSERT_TRUE(WaitUntil([&] { return error_count == expected_error_count; })) << corrupt_text;
    EXPECT_TRUE(link.gate().Enter("index=T1"));
    EXPECT_FALSE(valid_file.IsAcknowledged());
  }
  WriteRoutesFile(EncodeRoutingConfig({.gate = MakeOpenGate("T2")}));
  EXPECT_TRUE(WaitUntilOpen(link, "T2"));
  EXPECT_TRUE(valid_file.WaitUntilAcknowledged());
}

// Starts threads that call `work` in a loop until they are destroyed.
std::vector<std::jthread> StartWorkerThreads(const std::function<void()>& work) {
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([work](const std::stop_token& stop_token) {
      while (!stop_token.stop_requested()) work();
    });
  }
  return threads;
}

TEST_F(AgentLinkTest, NeverReleasesAConfigThatConcurrentRequestsStillUse) {
  // Round n serves version n and sends to node n.
  const auto make_round_config = [](int round) {
    const std::string name = std::to_string(round);
    return MakeConfig({MakeRoute(name, name)}, {.open = true, .versions = {{"index", name}}});
  };
  WriteRoutesFile(EncodeRoutingConfig(make_round_config(0)));
  AgentLink link(data_dir_);
  std::atomic<int> loaded_round = 0;
  std::atomic<int> started_round = -1;
  std::atomic<int> violation_count = 0;
  const auto handle_request = [&](std::string_view name) {
    const int round = std::stoi(std::string(name));
    started_round = round;
    std::this_thread::yield();
    if (loaded_round != round) ++violation_count;
  };
  // Rounds alternate tickets and calls, since the lock held for one would hide a bug in the other.
  const auto request_threads = StartWorkerThreads([&] {
    if (loaded_round % 2 == 0) {
      if (const Ticket ticket = link.gate().Enter("")) handle_request(ticket.version("index"));
    } else {
      Call call = link.router().StartAtFrontDoor("b");
      if (const Route* route = call.Next()) handle_request(route->node);
    }
  });
  for (int round = 0; round < 60; ++round) {
    ASSERT_TRUE(WaitUntil([&] { return started_round == round; }));
    const ReplacedRoutesFile replaced_file = ReplaceRoutesFile({});
    while (!replaced_file.IsAcknowledged()) std::this_thread::yield();
    loaded_round = round + 1;
    ReplaceRoutesFile(make_round_config(round + 1));
  }
  EXPECT_EQ(violation_count, 0);
}

}  // namespace
}  // namespace lockstep
