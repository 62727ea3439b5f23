#include <gmock/gmock.h>

#include <algorithm>

#include "agent/haproxy/abandoned_requests.h"
#include "agent/haproxy/gate_counts.h"
#include "agent/haproxy/gate_instances.h"
#include "agent/haproxy/haproxy_config.h"
#include "agent/haproxy/hook_filter.h"
#include "agent/haproxy/layout.h"
#include "agent/haproxy/proxy_plan.h"

namespace lockstep {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Key;
using testing::Pair;

using Commands = std::vector<std::string>;

Route MakeRoute(int port, const std::string& version, RouteState state = RouteState::kServing) {
  return {"n" + std::to_string(port), "host:" + std::to_string(port), {{"index", version}}, state};
}

class SidecarPlan : public testing::Test {
 protected:
  void ConfigureAsGateway() {
    settings = {.calls = settings.calls, .is_gateway = true, .datasets = settings.datasets};
  }

  [[nodiscard]] ProxyPlan MakePlan() const {
    return PlanProxy(settings, routing_config, {{"host", "10.0.0.1"}}, state.variables);
  }

  // Applies the plan to `state`, as HAProxy would. Returns the commands that the plan needed.
  Commands ApplyPlan() {
    const ProxyPlan plan = MakePlan();
    Commands commands = ComputeProxyCommands(plan, state);
    for (auto& [id, server] : state.servers) server.enabled = false;
    for (const ProxyPlan::Stage& stage : plan.stages) {
      for (const auto& [name, value] : stage.variables) state.variables[name] = value;
      for (const auto& [id, weight] : stage.servers) {
        state.servers[id].enabled = true;
        state.servers[id].weight = weight;
      }
    }
    return commands;
  }

  // Weights by port.
  std::map<int, int> GetPoolWeights(int pool_index = layout::kMainPool) {
    std::map<int, int> weights;
    for (const auto& [id, server] : state.servers) {
      const bool is_in_pool =
          pool_index == layout::kMainPool
              ? id.backend.starts_with("call0_lane0")
              : id.backend == state.variables[layout::GetPoolBackendVariable(0, pool_index)];
      if (server.enabled && is_in_pool) {
        weights[ParseAddress(id.address()).port] = server.weight;
      }
    }
    return weights;
  }

  std::string GetPoolVersion(int pool_index) {
    return state.variables[layout::GetPoolEntryVariable(0, pool_index)];
  }

  static void ExpectOrder(const Commands& commands, const Commands& prefixes) {
    auto next = commands.begin();
    for (const std::string& prefix : prefixes) {
      next = std::find_if(next, commands.end(),
                          [&](const std::string& command) { return command.starts_with(prefix); });
      ASSERT_NE(next, commands.end()) << prefix << " in " << testing::PrintToString(commands);
    }
  }

  ProxySettings settings{.gate = Address{"host", 80},
                         .backend = Address{"host", 81},
                         .calls = {{"b", {"host", 82}}},
                         .datasets = {"index"}};
  RoutingConfig routing_config{.gate = {.open = true, .versions = {{"index", "T1"}}},
                               .outbound_versions = {{"index", "T1"}}};
  std::vector<Route>& routes = routing_config.routes["b"];
  ProxyState state;
};

TEST_F(SidecarPlan, APoolHasOnlyTheHighestPriorityResolvableRoutes) {
  routes = {MakeRoute(1, "T1"), MakeRoute(2, "T1", RouteState::kAbsent), MakeRoute(3, "T2"),
            MakeRoute(4, "T1", RouteState::kWithdrawn)};
  routes.push_back({"far", "unknown:5", {{"index", "T1"}}, RouteState::kServing});
  for (int port = 1; port <= 4; ++port) {
    ApplyPlan();
    EXPECT_THAT(GetPoolWeights(), ElementsAre(Key(port)));
    EXPECT_THAT(ApplyPlan(), IsEmpty());
    routes.erase(routes.begin());
  }
}

TEST_F(SidecarPlan, AGateReachesItsServiceOnlyOnceItsVersionAndRoutesAreSet) {
  routes = {MakeRoute(1, "T1")};
  ExpectOrder(ApplyPlan(), {"enable server call0", "set var proc.stamp str('index=T1')",
                            "enable server checked", "enable server exact"});
  routing_config.gate.open = false;
  ExpectOrder(ApplyPlan(),
              {"set var proc.open str('none')", "disable server checked", "disable server exact"});
  // Requests that are draining still make calls.
  EXPECT_THAT(GetPoolWeights(), ElementsAre(Key(1)));
}

TEST_F(SidecarPlan, AHotSwapReplacesTheGatesServersBeforeItsVersionHeader) {
  ApplyPlan();
  state.servers.at({"exact", "h1g1_10.0.0.1:81"}).request_count = 1;
  routing_config.gate.versions["index"] = "";
  ApplyPlan();
  EXPECT_THAT(FindDrainingServers(MakePlan(), state),
              ElementsAre(ServerId{"exact", "h1g1_10.0.0.1:81"}));

  routing_config.gate.versions["index"] = "T2";
  ExpectOrder(ApplyPlan(), {"enable server checked/h1g3_", "disable server checked/h1g2_",
                            "set var proc.stamp str('index=T2')"});
  EXPECT_THAT(ApplyPlan(), IsEmpty());
  EXPECT_THAT(FindDrainingServers(MakePlan(), state), IsEmpty());
}

TEST_F(SidecarPlan, APoolThatOutgrowsItsBackendIsNeverEmpty) {
  routes = {MakeRoute(1, "T1")};
  ApplyPlan();
  routes.push_back(MakeRoute(2, "T1"));
  ExpectOrder(ApplyPlan(), {"add server call0_lane0_size1/h1_10.0.0.1:2",
                            "enable server call0_lane0_size1/h1_10.0.0.1:2",
                            "set var proc.call0_lane0_backend str('call0_lane0_size1')",
                            "disable server call0_lane0_size0/h1_10.0.0.1:1"});
}

TEST_F(SidecarPlan, OnlyRequestsToWithdrawnNodesAreWaitedFor) {
  routes = {MakeRoute(1, "T1"), MakeRoute(2, "T1"), MakeRoute(3, "T1")};
  ApplyPlan();
  for (auto& [id, server] : state.servers) server.request_count = 1;
  routes[1].state = RouteState::kAbsent;
  routes[2].state = RouteState::kWithdrawn;
  ApplyPlan();
  EXPECT_THAT(FindDrainingServers(MakePlan(), state),
              ElementsAre(ServerId{"call0_lane0_size1", "h1_10.0.0.1:3"},
                          ServerId{"call0_lane5_size1", "h1_10.0.0.1:3"}));
}

TEST_F(SidecarPlan, AServerIsDeletedOnlyWhenLongIdle) {
  const std::string deletion = "del server call0_lane0_size0/h1_10.0.0.1:1";
  ProxyState::Server& old_server = state.servers[{"call0_lane0_size0", "h1_10.0.0.1:1"}];
  EXPECT_THAT(ComputeProxyCommands(MakePlan(), state), testing::Not(Contains(deletion)));
  old_server = {.request_count = 1, .seconds_unchanged = 3600};
  EXPECT_THAT(ComputeProxyCommands(MakePlan(), state), testing::Not(Contains(deletion)));
  old_server.request_count = 0;
  EXPECT_THAT(ComputeProxyCommands(MakePlan(), state), Contains(deletion));
}

TEST_F(SidecarPlan, TheGatewayWeightsNodesByTheirVersionsCapacity) {
  ConfigureAsGateway();
  routes = {MakeRoute(1, "T2"), MakeRoute(2, "T1"), MakeRoute(3, "T1"), MakeRoute(4, "T3")};
  routing_config.shares["index"] = {{"T1", 0.25}, {"T2", 0.5}};
  ApplyPlan();
  EXPECT_THAT(GetPoolWeights(), ElementsAre(Pair(1, 4), Pair(2, 1), Pair(3, 1)));

  // Large weights lengthen HAProxy's round-robin cycle, and a node that opens gets no request until
  // the next cycle.
  routing_config.shares["index"] = {{"T1", 0.49}, {"T2", 0.25}};
  ApplyPlan();
  EXPECT_THAT(GetPoolWeights(), ElementsAre(Pair(1, 1), Pair(2, 1), Pair(3, 1)));

  routing_config.shares["index"] = {{"T1", 0.9}, {"T2", 0.01}};
  ApplyPlan();
  EXPECT_THAT(GetPoolWeights(), ElementsAre(Pair(1, 1), Pair(2, 43), Pair(3, 43)));

  // If no routed version has a share, all nodes get the same weight.
  routing_config.shares["index"] = {{"T0", 1}};
  ApplyPlan();
  EXPECT_THAT(GetPoolWeights(), ElementsAre(Pair(1, 1), Pair(2, 1), Pair(3, 1), Pair(4, 1)));
}

TEST_F(SidecarPlan, TheGatewaysWeightsExpressASmallShareWithAnyNodeCounts) {
  ConfigureAsGateway();
  for (const double share : {0.01, 0.05}) {
    routing_config.shares["index"] = {{"T1", 1 - share}, {"T2", share}};
    for (const auto& [canary_count, node_count] :
         {std::pair{1, 2}, {1, 3}, {9, 10}, {5, 100}, {50, 100}, {90, 100}, {299, 300}}) {
      routes.clear();
      for (int port = 1; port <= node_count; ++port)
        routes.push_back(MakeRoute(port, port <= canary_count ? "T2" : "T1"));
      ApplyPlan();
      double canary_weight = 0;
      double total_weight = 0;
      for (const auto& [port, weight] : GetPoolWeights()) {
        total_weight += weight;
        canary_weight += port <= canary_count ? weight : 0;
      }
      EXPECT_NEAR(canary_weight / total_weight, share, 0.05 * share)
          << canary_count << " of " << node_count;
      EXPECT_THAT(GetPoolWeights(2), testing::SizeIs(canary_count));
    }
  }
}

TEST_F(SidecarPlan, AVersionWithoutAShareGetsOnlyPinnedRequests) {
  ConfigureAsGateway();
  routes = {MakeRoute(1, "T2"), MakeRoute(2, "T1")};
  routing_config.shares["index"] = {{"T1", 1}};
  ApplyPlan();
  EXPECT_THAT(GetPoolWeights(), ElementsAre(Key(2)));
  EXPECT_EQ(GetPoolVersion(2), "index=T2");
  EXPECT_THAT(GetPoolWeights(2), ElementsAre(Key(1)));
}

TEST_F(SidecarPlan, TheFallbackPoolHasEveryNodeAndIsResetByAnyRouteChange) {
  ConfigureAsGateway();
  routes = {MakeRoute(1, "T1"), MakeRoute(2, "T1")};
  ApplyPlan();
  for (auto& [id, server] : state.servers) server.request_count = 1;
  routes[1].state = RouteState::kWithdrawn;
  EXPECT_THAT(ApplyPlan(), Contains("set var proc.call0_doubted int(0)"));
  EXPECT_THAT(GetPoolWeights(), ElementsAre(Key(1)));
  EXPECT_THAT(GetPoolWeights(layout::kFallbackPool), ElementsAre(Key(1), Key(2)));
  EXPECT_THAT(FindDrainingServers(MakePlan(), state),
              Contains(ServerId{"call0_lane5_size1", "h1trusted_10.0.0.1:2"}));
}

TEST_F(SidecarPlan, AVersionPoolKeepsItsVersionAndIsNotReusedImmediately) {
  ConfigureAsGateway();
  routes = {MakeRoute(1, "T2"), MakeRoute(2, "T3")};
  ExpectOrder(ApplyPlan(), {"enable server call0_lane1", "set var proc.call0_lane1_backend",
                            "set var proc.call0_lane1_entry", "enable server call0_lane0"});
  EXPECT_EQ(GetPoolVersion(1), "index=T2");
  EXPECT_EQ(GetPoolVersion(2), "index=T3");

  routes[0] = MakeRoute(1, "T1");
  ApplyPlan();
  EXPECT_EQ(GetPoolVersion(1), layout::kEmptyValue);
  EXPECT_EQ(GetPoolVersion(2), "index=T3");
  EXPECT_EQ(GetPoolVersion(3), "index=T1");
  EXPECT_THAT(GetPoolWeights(2), ElementsAre(Key(2)));
  EXPECT_THAT(GetPoolWeights(3), ElementsAre(Key(1)));

  routes = {MakeRoute(2, "T3"), MakeRoute(3, "T3")};
  ExpectOrder(ApplyPlan(),
              {"enable server call0_lane0", "set var proc.call0_lane2_entry str('none')",
               "disable server call0_lane2"});
}

Route MakeRouteWithStandby(int port, const std::string& version, const std::string& standby) {
  Route route = MakeRoute(port, version);
  route.standby_versions = {{"index", standby}};
  return route;
}

TEST_F(SidecarPlan, ACallerUsesTheStandbyOfACallee) {
  routes = {MakeRouteWithStandby(1, "T2", "T1"), MakeRoute(2, "T2")};
  ApplyPlan();
  EXPECT_THAT(GetPoolWeights(), ElementsAre(Key(1)));
}

TEST_F(SidecarPlan, TheGatewayWeightsANodeByBothOfItsVersions) {
  ConfigureAsGateway();
  routes = {MakeRouteWithStandby(1, "T1", "T2"), MakeRoute(2, "T1")};
  routing_config.shares["index"] = {{"T1", 0.5}, {"T2", 0.5}};
  ApplyPlan();
  EXPECT_THAT(GetPoolWeights(), ElementsAre(Pair(1, 3), Pair(2, 1)));
  EXPECT_THAT(GetPoolWeights(1), ElementsAre(Key(1), Key(2)));
  EXPECT_EQ(GetPoolVersion(2), "index=T2");
  EXPECT_THAT(GetPoolWeights(2), ElementsAre(Key(1)));
}

// A node on T1, in instance 0, that has loaded T2 as its standby.
class TwoInstancePlan : public SidecarPlan, public testing::WithParamInterface<InstanceMode> {
 protected:
  void SetUp() override {
    settings.instance_mode = GetParam();
    if (settings.has_process_per_instance()) {
      settings.backend.reset();
      settings.calls.clear();
      settings.instances = {{{{{"index", "T1"}}, Address{"host", 81}, {{"b", {"host", 82}}}},
                             {{{"index", "T2"}}, Address{"host", 83}, {{"b", {"host", 84}}}}}};
    }
    routes = {MakeRoute(1, "T1"), MakeRoute(2, "T2")};
    routing_config.standby_outbound_versions = {{"index", "T2"}};
    ApplyPlan();
  }

  Commands OpenStandby(double share) {
    gate.standby_versions = routing_config.standby_outbound_versions;
    gate.standby_share = share;
    return ApplyPlan();
  }

  Commands Promote() {
    std::swap(gate.versions, gate.standby_versions);
    std::swap(routing_config.outbound_versions, routing_config.standby_outbound_versions);
    gate.standby_share = 1 - gate.standby_share;
    return ApplyPlan();
  }

  Commands CloseStandby() {
    gate.standby_versions.clear();
    gate.standby_share = 0;
    return ApplyPlan();
  }

  GateState& gate = routing_config.gate;
};

INSTANTIATE_TEST_SUITE_P(Modes, TwoInstancePlan,
                         testing::Values(InstanceMode::kSharedProcess,
                                         InstanceMode::kProcessPerInstance));

TEST_P(TwoInstancePlan, AnInstanceHasAShareOnlyWhileItIsOpen) {
  ExpectOrder(
      OpenStandby(0.1),
      {"set var proc.open_1 str('yes')", "enable server checked_1/", "enable server exact_1/",
       "set var proc.selector_entry str('index=T1')",
       "set var proc.selector_entry_1 str('index=T2')", "set var proc.share str('100000')"});
  ExpectOrder(CloseStandby(),
              {"set var proc.share str('0')", "set var proc.open_1 str('none')",
               "set var proc.selector_entry str('none')", "disable server checked_1/"});
}

TEST_P(TwoInstancePlan, APromotionChangesOnlyTheMainPool) {
  OpenStandby(0.25);
  EXPECT_THAT(Promote(), testing::Each(testing::AnyOf(testing::HasSubstr("call0_lane0"),
                                                      testing::HasSubstr("proc.stranded"))));
  EXPECT_THAT(GetPoolWeights(), ElementsAre(Key(2)));
  EXPECT_EQ(GetPoolVersion(1), "index=T1");
  EXPECT_THAT(GetPoolWeights(1), ElementsAre(Key(1)));
}

TEST_P(TwoInstancePlan, OnlyTheRequestsOfAClosedInstanceAreWaitedFor) {
  OpenStandby(1);
  for (auto& [id, server] : state.servers) server.request_count = 1;
  Promote();
  EXPECT_THAT(FindDrainingServers(MakePlan(), state), IsEmpty());
  CloseStandby();
  EXPECT_THAT(
      FindDrainingServers(MakePlan(), state),
      ElementsAre(ServerId{"checked", "h1g1_10.0.0.1:81"}, ServerId{"exact", "h1g1_10.0.0.1:81"}));
}

TEST_P(TwoInstancePlan, AVersionPoolIsReleasedOnlyOnceTheMainPoolHasItsVersion) {
  gate.versions = routing_config.outbound_versions = {{"index", "T2"}};
  routing_config.standby_outbound_versions.clear();
  settings.instances[0].versions.clear();
  settings.instances[0].backend.reset();
  ExpectOrder(ApplyPlan(),
              {"enable server call0_lane0_size0/h1_10.0.0.1:2",
               "disable server call0_lane0_size0/h1_10.0.0.1:1",
               "set var proc.call0_lane2_entry str('none')", "disable server call0_lane2"});
}

TEST_P(TwoInstancePlan, EachServerIsCountedForTheVersionsOfItsInstance) {
  OpenStandby(1);
  Promote();
  GateServers servers;
  UpdateGateServers(state, servers);
  EXPECT_THAT(servers.versions | std::views::values | std::ranges::to<std::vector>(),
              ElementsAre("index=T1", "index=T2", "index=T1", "index=T2"));
}

TEST_P(TwoInstancePlan, OnlyAProcessWithOneVersionMayOmitTheHeader) {
  if (settings.has_process_per_instance()) {
    routing_config = {};
    ApplyPlan();
    EXPECT_EQ(state.variables["proc.call_header_1"], "index=T2");
  } else {
    EXPECT_EQ(state.variables["proc.call_header"], layout::kEmptyValue);
    routing_config.standby_outbound_versions.clear();
    ApplyPlan();
  }
  EXPECT_EQ(state.variables["proc.call_header"], "index=T1");
}

TEST_P(TwoInstancePlan, ThePrimaryProcessFollowsAPromotion) {
  OpenStandby(1);
  EXPECT_EQ(FindPrimaryProcess(settings, routing_config).backend, (Address{"host", 81}));
  Promote();
  EXPECT_EQ(FindPrimaryProcess(settings, routing_config).backend,
            (Address{"host", settings.has_process_per_instance() ? 83 : 81}));
}

TEST_P(TwoInstancePlan, TheConfigurationDoesNotDependOnTheProcesses) {
  const std::string config = FormatHaproxyConfig(settings, {}, "");
  settings.instances[1].versions.clear();
  settings.instances[1].backend.reset();
  EXPECT_EQ(FormatHaproxyConfig(settings, {}, ""), config);
}

TEST_F(SidecarPlan, ASharedProcessKeepsItsInstanceDuringAHotSwap) {
  settings.instance_mode = InstanceMode::kSharedProcess;
  state.variables["proc.entry0_1"] = "index=T1";
  ApplyPlan();
  for (const char* version : {"", "T2"}) {
    routing_config.gate.versions["index"] = version;
    ApplyPlan();
    EXPECT_EQ(state.variables["proc.open_1"], "yes");
    EXPECT_EQ(state.variables["proc.open"], layout::kEmptyValue);
  }
}

TEST(HookFilter, TreatsTheBackendPlaceholderAsTheBackendsAddress) {
  const std::string expected = BuildAllowedTargetPattern({"http://localhost:81/load"}, 81);
  EXPECT_NE(expected, "");
  EXPECT_EQ(BuildAllowedTargetPattern({"http://{backend}/load"}, std::nullopt), expected);
  EXPECT_EQ(BuildAllowedTargetPattern({"http://localhost:82/load?at={backend}"}, 81), "");
}

TEST(AbandonedRequests, NeedEvidenceThatEveryClientOfTheServerHasClosed) {
  // TCP states in /proc/net/tcp: 01 ESTABLISHED, 05 FIN_WAIT2, 08 CLOSE_WAIT, 0A LISTEN.
  const auto format_proc_net_tcp_row = [](const std::string& endpoints, const char* state,
                                          int inode) {
    return fmt::format("0: {} {} 0:0 0:0 0 0 0 {}\n", endpoints, state, inode);
  };
  const auto format_session = [](const char* source, const char* server) {
    return fmt::format("0x1: proto=tcp src={} fe=gate be=exact srv={} ts=00\n", source, server);
  };
  const std::string ipv6 = "00000000000000000000000001000000";
  const std::string listener = format_proc_net_tcp_row("00000000:0050 00000000:0000", "0A", 1);
  const std::string connections =
      format_proc_net_tcp_row("0100007F:0050 0100007F:0001", "08", 2) +
      format_proc_net_tcp_row("0100007F:0001 0100007F:0050", "05", 0) +
      format_proc_net_tcp_row("0100007F:0050 0100007F:0002", "08", 3) +
      format_proc_net_tcp_row("0100007F:0002 0100007F:0050", "05", 4) +
      format_proc_net_tcp_row("0100000A:0050 0200000A:0003", "08", 5) +
      format_proc_net_tcp_row(ipv6 + ":0050 " + ipv6 + ":0004", "01", 6);
  const std::string sessions =
      format_session("127.0.0.1:1", "closed") + format_session("127.0.0.1:2", "half_closed") +
      format_session("10.0.0.2:3", "remote") + format_session("::1:4", "connected") +
      format_session("10.0.0.2:5", "reset") + format_session("10.0.0.2:6", "mixed") +
      format_session("unix:1", "mixed");
  EXPECT_THAT(FindAbandonedServers(sessions, listener + connections, {80}),
              ElementsAre(ServerId{"exact", "closed"}, ServerId{"exact", "reset"}));
  EXPECT_THAT(FindAbandonedServers(sessions, connections, {80}), IsEmpty());
}

}  // namespace
}  // namespace lockstep
