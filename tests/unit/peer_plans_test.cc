// The leader's plans for peer transfer, and a simulation of the schedule that results from them.
#include "common/controller/peer_plans.h"

#include <gmock/gmock.h>

#include <print>
#include <random>
#include <ranges>

#include "common/base/text.h"
#include "common/controller/fetch_limiter.h"
#include "common/controller/snapshot_reduction.h"
#include "common/scheduler/transfer_forest.h"
#include "tests/unit/dataset_builders.h"

namespace lockstep::test {
namespace {

constexpr uint64_t kGibibyte = uint64_t{1} << 30;

// Service a fetches T2. A node's token is its name.
class PeerPlans : public testing::Test {
 protected:
  void CreateFleet(int node_count, int zone_count = 1, uint64_t part_bytes = kGibibyte) {
    dataset_ = MakeTwoServiceDataset(node_count, 1);
    dataset_.rollouts.active = Rollout{.id = "1", .version = "T2"};
    artifact_ = {.digest = "part", .file_count = 4, .total_bytes = part_bytes};
    names_ = GetKeys(service().nodes);
    for (int index = 0; const std::string& name : names_) {
      service().nodes.at(name).zone = std::to_string(index++ % zone_count);
      service().present.at(name).peer_offer = PeerOffer{{name + ":1", name}};
    }
    std::ranges::shuffle(names_, random_);
  }

  ServiceState& service() { return dataset_.services.at("a"); }

  void RequestPart(const std::string& name) {
    service().present.at(name).fetch = {
        .version = "T2",
        .stage = FetchStage::kQueued,
        .peer_request = PeerRequest{artifact_.digest, GetMaxChainLength(artifact_)}};
  }

  void FinishFetch(const std::string& name) {
    service().present.at(name).fetch.reset();
    service().present.at(name).peer_offer.value().part_ids.insert(artifact_.digest);
    service().nodes.at(name).peer_plan.reset();
    service().nodes.at(name).staged = "T2";
  }

  void RunPass() {
    const auto nodes_before = service().nodes;
    GrantFetchPermits(dataset_);
    AssignPeerPlans(dataset_);
    for (const auto& [name, record] : service().nodes)
      write_count_ += record == nodes_before.at(name) ? 0 : 1;
  }

  // The requests arrive in random order, over `pass_count` passes.
  void RequestOnAllNodes(size_t pass_count) {
    for (const auto batch : names_ | std::views::chunk(names_.size() / pass_count)) {
      for (const std::string& name : batch) RequestPart(name);
      RunPass();
    }
  }

  // Returns "" for a node that reads the origin or has the part.
  std::string GetParent(const std::string& name) {
    if (!service().present.at(name).fetch) return "";
    const auto& upstreams = service().nodes.at(name).peer_plan.value().upstreams;
    return upstreams.empty() ? "" : upstreams.front().token;
  }

  struct Schedule {
    double copy_times = 0;  // When the last node has the part, relative to one copy.
    int depth = 0;
    int root_count = 0;
    int cross_zone_count = 0;
  };

  // All links have the same rate. A node divides its uplink equally among its children, none of
  // which can be faster than its parent, and each hop adds the time of 256 KiB.
  Schedule SimulateTransfer() {
    Schedule schedule;
    std::map<std::string, std::vector<std::string>> children;
    for (const auto& [name, presence] : service().present)
      children[GetParent(name)].push_back(name);
    schedule.root_count = static_cast<int>(children[""].size());
    size_t reached_count = 0;
    const double hop_time = (256 << 10) / static_cast<double>(artifact_.total_bytes);
    const auto visit = [&](this const auto& self, ServiceState& state, const std::string& parent,
                           double slowdown, int depth) -> void {
      for (const std::string& child : children[parent]) {
        const double child_slowdown =
            parent.empty() ? 1 : std::max(slowdown, static_cast<double>(children[parent].size()));
        schedule.copy_times = std::max(schedule.copy_times, child_slowdown + depth * hop_time);
        schedule.depth = std::max(schedule.depth, depth);
        if (!parent.empty() && state.nodes.at(parent).zone != state.nodes.at(child).zone)
          ++schedule.cross_zone_count;
        ++reached_count;
        self(state, child, child_slowdown, depth + 1);
      }
    };
    visit(service(), "", 1, 0);
    EXPECT_EQ(reached_count, service().present.size()) << "a node has no path to a root";
    return schedule;
  }

  // Whether the nodes could wait for each other if they replaced their upstreams.
  bool HasCycleOfUpstreams() {
    std::set<std::string> pending(std::from_range, GetKeys(service().present));
    const auto is_independent = [&](const std::string& name) {
      const std::optional<PeerPlan>& plan = service().nodes.at(name).peer_plan;
      return !plan || std::ranges::none_of(plan->upstreams, [&](const PeerEndpoint& upstream) {
        return pending.contains(upstream.token);
      });
    };
    while (std::erase_if(pending, is_independent) > 0) {
    }
    return !pending.empty();
  }

  Dataset dataset_;
  Artifact artifact_;
  std::vector<std::string> names_;
  std::mt19937 random_{1};
  int write_count_ = 0;
};

TEST_F(PeerPlans, OneChainPassesThroughEachZoneOnce) {
  CreateFleet(48, 3);
  RequestOnAllNodes(8);
  const Schedule schedule = SimulateTransfer();
  EXPECT_EQ(schedule.depth, 47);
  EXPECT_EQ(schedule.root_count, 1);
  EXPECT_EQ(schedule.cross_zone_count, 2);
  EXPECT_FALSE(NeedsPeerPlans(dataset_));
}

TEST_F(PeerPlans, ScheduleOfLargeFleets) {
  std::println("nodes  zones  part     copy times  depth  plans written per node");
  for (const auto& [node_count, zone_count, part_bytes, max_copy_times] :
       {std::tuple(1000, 3, 10 * kGibibyte, 1.05), std::tuple(10'000, 3, 10 * kGibibyte, 2.05),
        std::tuple(10'000, 250, 10 * kGibibyte, 2.05),
        std::tuple(10'000, 3, kGibibyte / 16, 2.7)}) {
    write_count_ = 0;
    CreateFleet(node_count, zone_count, part_bytes);
    RequestOnAllNodes(10);
    const Schedule schedule = SimulateTransfer();
    std::println("{:<6} {:<6} {:<8} {:<11.2f} {:<6} {:.2f}", node_count, zone_count,
                 FormatBytes(part_bytes), schedule.copy_times, schedule.depth,
                 1.0 * write_count_ / node_count);
    EXPECT_LT(schedule.copy_times, max_copy_times);
    EXPECT_EQ(schedule.root_count, 1);
    EXPECT_EQ(schedule.cross_zone_count, zone_count - 1);
    EXPECT_LT(write_count_, (zone_count > 3 ? 2.5 : 1.1) * node_count);
  }
}

TEST_F(PeerPlans, StayAcyclicAndConnectedUnderChurn) {
  for (int round = 0; round < 60; ++round) {
    CreateFleet(30, 1 + round % 4, round % 2 == 0 ? kGibibyte : 1);
    RequestOnAllNodes(3);
    for (const std::string& name : names_ | std::views::take(20)) {
      const auto action = random_() % 4;
      if (action == 0) FinishFetch(name);
      if (action == 1) service().present.at(name).fetch.value().done_bytes = random_();
      if (action > 1) service().present.erase(name);
      RunPass();
      SimulateTransfer();
      ASSERT_FALSE(HasCycleOfUpstreams()) << "round " << round;
      ASSERT_FALSE(NeedsPeerPlans(dataset_)) << "round " << round;
    }
  }
}

TEST_F(PeerPlans, ABypassedNodeMovesToTheEndOfTheChain) {
  for (const auto& [faulty, reporter] : {std::pair("1", "2"), std::pair("3", "4")}) {
    CreateFleet(6);
    RequestOnAllNodes(1);
    ASSERT_EQ(GetParent(reporter), faulty);
    service().present.at(reporter).fetch.value().peer_request.value().bypassed_addresses = {
        std::string(faulty) + ":1"};
    RunPass();
    EXPECT_EQ(GetParent(faulty), "6");
    EXPECT_EQ(SimulateTransfer().depth, 5);
    EXPECT_FALSE(NeedsPeerPlans(dataset_));
  }
}

TEST_F(PeerPlans, SeveralBypassedNodesBranchOffAtTheEnd) {
  CreateFleet(6);
  RequestOnAllNodes(1);
  service().present.at("4").fetch.value().peer_request.value().bypassed_addresses = {"2:1", "3:1"};
  RunPass();
  EXPECT_EQ(GetParent("2"), "6");
  EXPECT_EQ(GetParent("3"), "6");
}

TEST_F(PeerPlans, TheNodeThatAwaitsThePermitReplacesALostRoot) {
  CreateFleet(5);
  RequestOnAllNodes(1);
  service().present.erase("1");
  service().present.erase("3");
  service().present.at("2").fetch.value().peer_request.value().needs_origin = true;
  service().present.at("4").fetch.value().done_bytes = 1;
  RunPass();
  EXPECT_EQ(GetParent("2"), "");
  EXPECT_EQ(GetParent("4"), "2");
}

TEST_F(PeerPlans, OnlyTheReaderOfTheOriginTakesAPermit) {
  CreateFleet(4);
  dataset_.spec->max_fetching = NodeCount{2};
  RequestOnAllNodes(1);
  const auto has_plan = [](const NodeRecord& record, bool) { return record.peer_plan.has_value(); };
  ASSERT_THAT(dataset_.FindNodes(has_plan), testing::ElementsAre("a/1"));
  service().present.at("1").fetch.value().peer_request.value().needs_origin = true;
  RunPass();
  RunPass();
  EXPECT_EQ(SimulateTransfer().depth, 3);
  const auto has_permit = [](const NodeRecord& record, bool) {
    return !record.fetch_permit.empty();
  };
  EXPECT_THAT(dataset_.FindNodes(has_permit), testing::ElementsAre("a/1"));
}

TEST_F(PeerPlans, AJoinerGetsAHolderInItsZoneThatReductionWouldOmit) {
  CreateFleet(40, 2);
  StartStagedRollout(dataset_, "T2");
  // The last two nodes by name are in different zones.
  FinishFetch("39");
  FinishFetch("40");
  service().nodes.at("01").staged.clear();
  RequestPart("01");
  for (int pass = 0; pass < 3; ++pass) {
    const Decision decision = ReconcileReduced({dataset_});
    for (const auto& [name, record] : decision.desired.service("a").nodes)
      service().nodes.at(name) = record;
    ASSERT_THAT(GetParent("01"), testing::AnyOf("39", "40"));
    EXPECT_EQ(service().nodes.at(GetParent("01")).zone, service().nodes.at("01").zone);
  }
}

}  // namespace
}  // namespace lockstep::test
