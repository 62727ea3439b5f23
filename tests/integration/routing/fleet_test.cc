// Fleet configurations: readiness, hot swaps, shards, adoption, observing gates, acknowledgements.
#include <fmt/core.h>

#include <csignal>

#include "tests/integration/routing/mesh.h"

namespace lockstep::test {
namespace {

using testing::Contains;
using testing::EndsWith;
using testing::IsEmpty;
using testing::MatchesRegex;
using testing::Not;

constexpr const char* kOnlyServiceB = R"("b": {})";

using Fleet = MeshTest;

TEST_F(Fleet, ReadyFailsBeforeTheNodeCloses) {
  const ReservedPort http_port;
  const auto get_ready_status = [&] { return SendPost(http_port.address(), "/ready").status; };
  StartMeshAgent("b/b1", {"--http", http_port.address()});
  ASSERT_NO_FATAL_FAILURE(StartNodes(kOnlyServiceB, {"b/b1", "b/b2"}));
  EXPECT_EQ(get_ready_status(), 503);
  ASSERT_NO_FATAL_FAILURE(Deploy(kOnlyServiceB, {"b/b1", "b/b2"}));
  EXPECT_EQ(get_ready_status(), 200);

  // The delay ends only when the test removes it from the spec.
  ASSERT_NO_FATAL_FAILURE(ApplySpec(kOnlyServiceB, R"("drain_delay": "1h", "swap_timeout": "2h")"));
  const ChildProcess& rollout = StartRolloutOnFirstNodes();
  ASSERT_TRUE(
      WaitUntil([&] { return ReadNodeRecord("b/b1").activity.starts_with("failing /ready"); }));
  EXPECT_EQ(get_ready_status(), 503);
  EXPECT_EQ(SendToNode("b/b1", "/data").body, "b1 has b T1");
  EXPECT_THAT(ReadJournal(), Not(Contains("b1 drain T2")));
  ASSERT_NO_FATAL_FAILURE(ApplySpec(kOnlyServiceB));
  FinishRollout(rollout);
  EXPECT_EQ(get_ready_status(), 200);
}

TEST_F(Fleet, AHotSwapKeepsTheGateOpenUnlessItsReloadFails) {
  ASSERT_NO_FATAL_FAILURE(
      Deploy(kOnlyServiceB, {"b/b1"}, R"("swap": "hot", "on_failure": "pause")"));
  const auto request = SendBlockedRequest("b/b1", "/slow", "b/b1");
  BlockHook("b/b1", "reload");
  const ChildProcess& rollout = StartRollout("T2");
  ASSERT_TRUE(WaitForHook("b/b1", "reload", "T2"));
  // It is not certain which version the service has, so none is named or admitted.
  ASSERT_TRUE(
      WaitUntil([&] { return SendToNode("b/b1", "/data", "index=T1") == kClosedResponse; }));
  EXPECT_EQ(SendToNode("b/b1", "/data", "index=T2"), kClosedResponse);
  EXPECT_EQ(SendToNode("b/b1", "/data"), (TestResponse{200, "", "b1 has b T2"}));
  ResetHook("b/b1", "reload");
  FinishRollout(rollout);
  EXPECT_EQ(ReadJournal(), (StringList{"b1 verify T2", "b1 reload T2", "b1 health T2"}));
  service("b/b1").blocks_slow_requests = false;
  EXPECT_EQ(request.get().status, 200);

  MakeHookFail("b/b1", "reload");
  ASSERT_TRUE(StartRollout("T3").WaitForOutput("the reload hook"));
  EXPECT_TRUE(WaitUntilClosed("b/b1"));
}

TEST_F(Fleet, AServiceWithNoDataIsStillPaired) {
  ASSERT_NO_FATAL_FAILURE(Deploy(R"("a": {"calls": ["b"], "data": false}, "b": {})", kPairNodes));
  const fs::path source = directory / "only-b";
  WriteTestFile(source / "b/content", "b T2");
  for (const char* id : {"a/a2", "b/b2"}) BlockHook(id, "verify");
  const ChildProcess& rollout =
      StartLockstep({"rollout", "index", "--version", "T2", "--from", source});
  ASSERT_TRUE(WaitUntilServing("a/a1", "index=T2"));
  EXPECT_EQ(SendToNode("a/a1", "/to/b/data"),
            (TestResponse{200, "index=T2", "a1 has , b1 has b T2"}));
  EXPECT_EQ(SendToNode("a/a2", "/to/b/data"),
            (TestResponse{200, "index=T1", "a2 has , b2 has b T1"}));
  FinishRollout(rollout);
}

TEST_F(Fleet, EveryShardIsReachableOnEveryServedVersion) {
  for (const std::string version : {"T1", "T2"}) {
    for (const std::string shard : {"b@0", "b@1"}) {
      WriteTestFile(CreateSource(version) / shard / "content",
                    fmt::format("{} {}", shard, version));
    }
  }
  callees = {"b@0", "b@1"};
  service("a/a1");
  data_plane_kind = DataPlaneKind::kSdk;
  Router& router = service("a/a2").agent_link->router();
  data_plane_kind = DataPlaneKind::kSidecar;
  ASSERT_NO_FATAL_FAILURE(Deploy(R"("a": {"calls": ["b"]}, "b": {"shards": 2})",
                                 {"a/a1", "a/a2", "b@0/x1", "b@0/x2", "b@1/y1", "b@1/y2"}));
  EXPECT_EQ(router.Shards("b"), 2);
  EXPECT_EQ(router.Shards("a"), 0);

  const auto query_all_shards = [&] {
    int served_count = 0;
    for (const char* id : {"a/a1", "a/a2"}) {
      for (const std::string& shard : callees) {
        const TestResponse response = SendToNode(id, "/to/" + shard + "/data");
        if (response == kClosedResponse) continue;
        ++served_count;
        EXPECT_THAT(response.body, MatchesRegex(fmt::format(
                                       "a. has a (T1, .. has {0} T1|T2, .. has {0} T2)", shard)));
      }
    }
    return served_count;
  };
  const ChildProcess& rollout = StartRolloutOnFirstNodes();
  ASSERT_TRUE(WaitUntil([&] {
    return query_all_shards() == 4 && SendToNode("a/a1", "/data").version_header == "index=T2";
  }));
  EXPECT_EQ(query_all_shards(), 4);
  for (const char* id : {"a/a2", "b@0/x2", "b@1/y2"}) ResetHook(id, "verify");
  ASSERT_TRUE(WaitUntil([&] { return query_all_shards() == 4 && !rollout.is_running(); }));
  FinishRollout(rollout);
}

TEST_F(Fleet, AdoptedDataIsServedWithNoHookAndCanBeRolledBackTo) {
  const fs::path adopted_source = CreateSource("T0");
  WriteTestFile(directory / "divergent/content", "b divergent");
  for (const char* id : {"a/a1", "a/a2"})
    StartMeshAgent(id, {"--adopt", "T0=" + (adopted_source / "a").string()});
  StartMeshAgent("b/b1", {"--adopt", "T0=" + (adopted_source / "b").string()});
  ASSERT_NO_FATAL_FAILURE(StartNodes(kPairServices, {"a/a1", "a/a2", "b/b1"}));
  ASSERT_TRUE(WaitForZnodeData("/updated/index", "T0"));
  ASSERT_TRUE(StartMeshAgent("b/b2", {"--adopt", "T0=" + (directory / "divergent").string()})
                  .WaitForOutput("differs"));
  ASSERT_TRUE(
      WaitUntil([&] { return SendToNode("a/a1", "/to/b/data").body.ends_with("b divergent"); }));
  EXPECT_EQ(SendToNode("b/b1", "/data", "index=T0"),
            (TestResponse{200, "index=T0", "b1 has b T0"}));
  EXPECT_THAT(ReadJournal(), IsEmpty());

  ASSERT_TRUE(StartRollout("T1").WaitForExit(0));
  ASSERT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(0));
  EXPECT_EQ(ReadZnodeData("/updated/index"), "T0");
  for (const std::string& id : kPairNodes) {
    EXPECT_THAT(SendToNode(id, "/data", "index=T0").body, EndsWith(id.substr(0, 1) + " T0"));
  }
}

TEST_F(Fleet, AnObservingGateAdmitsAndCountsUntilItEnforces) {
  service("b/b1");
  data_plane_kind = DataPlaneKind::kSdk;
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("gate": "observe")"));
  for (const char* id : {"b/b1", "b/b2"}) {
    for (const char* version_header : {"", "", "model=M1", "index=T1", "*"}) {
      EXPECT_EQ(SendToNode(id, "/data", version_header).status, 200) << id << version_header;
    }
    EXPECT_EQ(SendToNode(id, "/data", "index=T0").status, kRefusalStatus);
  }
  EXPECT_EQ(service("b/b2").agent_link->gate().unstamped(), 3);
  ASSERT_TRUE(WaitUntil([&] {
    return Decode<Presence>(ReadZnodeData("/lockstep/presence/index/b/b1"))
               .unversioned_request_count == 3;
  }));
  EXPECT_TRUE(StartLockstep({"status"}).WaitForExit(0, "3 unstamped requests"));

  ASSERT_NO_FATAL_FAILURE(ApplySpec(kPairServices));
  for (const char* id : {"b/b1", "b/b2"}) {
    EXPECT_TRUE(WaitUntil(
        [&] { return SendToNode(id, "/data") == TestResponse{kRefusalStatus, "index=T1"}; }));
  }
}

class Acknowledgements : public MeshTest {
 protected:
  // Without an acknowledgement from each caller, a rollout would wait for an hour.
  void DeployEightCallers() {
    data_plane_kind = DataPlaneKind::kSdk;
    StringList ids{"b/b1", "b/b2"};
    for (int number = 1; number <= 8; ++number) ids.push_back(fmt::format("a/a{}", number));
    Deploy(R"("a": {"calls": ["b"], "max_parallel": 4}, "b": {})", ids,
           R"("withdraw_timeout": "1h")");
  }

  bool RollOutAndDetectCallerWrites(const std::string& version) {
    const StringList znodes_before = SnapshotZnodes("/lockstep/presence/index/a");
    EXPECT_TRUE(StartRollout(version).WaitForExit(0));
    return SnapshotZnodes("/lockstep/presence/index/a") != znodes_before;
  }
};

TEST_F(Acknowledgements, NeedNoZooKeeperWriteByTheCallers) {
  ASSERT_NO_FATAL_FAILURE(DeployEightCallers());
  // On a busy machine a datagram may be confirmed too late, so its sender writes to ZooKeeper.
  int number = 1;
  EXPECT_TRUE(
      WaitUntil([&] { return !RollOutAndDetectCallerWrites(fmt::format("T{}", ++number)); }));
}

TEST_F(Acknowledgements, GoThroughZooKeeperIfTheAckPortIsOff) {
  data_plane_kind = DataPlaneKind::kSdk;
  for (const char* id : {"b/b1", "b/b2"}) StartMeshAgent(id, {"--ack-port", "off"});
  ASSERT_NO_FATAL_FAILURE(DeployEightCallers());
  EXPECT_TRUE(RollOutAndDetectCallerWrites("T2"));
}

TEST_F(Acknowledgements, AStoppedCallerThatIsStillConnectedDelaysASwapByDrainTimeout) {
  StartMeshAgent("a/a2", {"--session-timeout", "1m"});
  ASSERT_NO_FATAL_FAILURE(DeployPair(R"("withdraw_timeout": "1h")"));
  agent("a/a2").SendSignal(SIGSTOP);
  const ChildProcess& rollout = StartRolloutOnFirstNodes();
  ASSERT_TRUE(rollout.WaitForOutput("b/b1 waits for a/a2 to stop sending"));
  EXPECT_EQ(SendToNode("b/b1", "/data", "index=T1").status, 200);

  ASSERT_NO_FATAL_FAILURE(
      ApplySpec(kPairServices, R"("withdraw_timeout": "100ms", "drain_timeout": "3s")"));
  ASSERT_TRUE(WaitUntilServing("b/b1", "index=T2"));
  EXPECT_TRUE(StartLockstep({"history", "index"})
                  .WaitForExit(0, "closing b/b1 without an acknowledgement from a/a2"));
  for (int i = 0; i < 6; ++i)
    EXPECT_EQ(SendToNode("a/a2", "/to/b/data").body, "a2 has a T1, b2 has b T1");
  agent("a/a2").SendSignal(SIGCONT);
  FinishRollout(rollout);
}

}  // namespace
}  // namespace lockstep::test
