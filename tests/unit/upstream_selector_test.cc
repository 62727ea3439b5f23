// How the nodes of a chain replace slow peers, and the form of their requests.
#include "agent/peers/upstream_selector.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "common/base/text.h"

namespace lockstep::test {
namespace {

// Each node runs a real selector. The origin has index -1.
class ChainSimulation {
 public:
  static constexpr double kLinkRate = 1e7;
  static constexpr double kCopySeconds = 30;

  // `link_speeds` are fractions of kLinkRate.
  explicit ChainSimulation(const std::vector<double>& link_speeds) {
    std::vector<PeerEndpoint> ancestors;
    for (const double speed : link_speeds) {
      nodes_.emplace_back(speed * kLinkRate).selector.SetUpstreams(ancestors);
      ancestors.insert(ancestors.begin(), {"host:1", std::to_string(nodes_.size() - 1)});
      ancestors.resize(std::min<size_t>(ancestors.size(), 5));
    }
  }

  // Returns when the last node with a full-speed link has the part, relative to one copy.
  double Run() {
    int window_count = 0;
    const auto is_done = [](const Node& node) {
      return node.rate < kLinkRate || node.remaining == 0;
    };
    for (; !std::ranges::all_of(nodes_, is_done); ++window_count) {
      TransferForOneWindow();
      for (Node& node : nodes_) SampleNode(node);
    }
    return window_count * kWindowSeconds / kCopySeconds;
  }

  [[nodiscard]] double origin_copies() const { return origin_bytes_ / (kCopySeconds * kLinkRate); }

 private:
  static constexpr double kWindowSeconds = std::chrono::duration<double>(kTransferWindow).count();

  struct Node {
    double rate;
    double remaining = kCopySeconds * kLinkRate;
    UpstreamSelector selector{std::chrono::seconds(30)};

    [[nodiscard]] int GetParent() const {
      const std::optional<PeerEndpoint> peer = selector.GetCurrent();
      return peer ? std::stoi(peer->token) : -1;
    }
  };

  // Shares each uplink among the children with max-min fairness.
  void TransferForOneWindow() {
    for (int parent = -1; parent < std::ssize(nodes_); ++parent) {
      std::multimap<double, Node*> demands;
      for (Node& node : nodes_) {
        const double available = node.remaining - (parent < 0 ? 0 : nodes_[parent].remaining);
        if (node.GetParent() == parent)
          demands.emplace(std::clamp(available, 0.0, node.rate * kWindowSeconds), &node);
      }
      double capacity = (parent < 0 ? kLinkRate : nodes_[parent].rate) * kWindowSeconds;
      for (auto count = static_cast<double>(demands.size()); const auto& [demand, node] : demands) {
        const double bytes = std::min(demand, capacity / count--);
        capacity -= bytes;
        node->remaining -= bytes;
        if (parent < 0) origin_bytes_ += bytes;
      }
    }
  }

  void SampleNode(Node& node) {
    TransferSample sample{kTransferWindow, static_cast<uint64_t>(node.remaining), 0, true, true};
    for (const PeerEndpoint& peer : node.selector.ListProbeTargets())
      sample.probes[peer] = static_cast<uint64_t>(nodes_[std::stoi(peer.token)].remaining);
    node.selector.AddSample(sample);
  }

  std::deque<Node> nodes_;
  double origin_bytes_ = 0;
};

TEST(UpstreamSelection, AHealthyChainStaysAsItIs) {
  ChainSimulation simulation(std::vector(16, 1.0));
  EXPECT_LT(simulation.Run(), 1.05);
  EXPECT_LT(simulation.origin_copies(), 1.05);
}

TEST(UpstreamSelection, BypassesSlowNodesAtAnyPosition) {
  for (const size_t slow_count : {1, 2, 3}) {
    for (size_t position = slow_count == 1 ? 0 : 1; position < 12; ++position) {
      std::vector link_speeds(16, 1.0);
      std::fill_n(&link_speeds[position], slow_count, 0.1);
      ChainSimulation simulation(link_speeds);
      EXPECT_LT(simulation.Run(), slow_count == 1 ? 1.25 : 1.7) << slow_count << " at " << position;
      EXPECT_LT(simulation.origin_copies(), 1.2) << slow_count << " at " << position;
    }
  }
}

TEST(UpstreamSelection, ReturnsFromAStalledOriginExceptToAFaultyPeer) {
  const PeerEndpoint faulty{"host:1", "a"};
  const PeerEndpoint unavailable{"host:2", "b"};
  UpstreamSelector selector(std::chrono::seconds(30));
  selector.SetUpstreams({faulty, unavailable});
  selector.ExcludePeer(faulty, PeerExclusion::kFaulty);
  selector.ExcludePeer(unavailable, PeerExclusion::kUnavailable);
  EXPECT_FALSE(selector.HandleOriginFailure());
  for (int window = 0; window < 10; ++window) {
    TransferSample sample{Duration(500), 100, 0, true, true};
    for (const PeerEndpoint& peer : selector.ListProbeTargets()) sample.probes[peer] = 0;
    selector.AddSample(sample);
  }
  EXPECT_EQ(selector.GetCurrent(), unavailable);
}

TEST(UpstreamSelection, OnlyAPeerThatHasMoreAndSendsNothingIsStalled) {
  const PeerEndpoint peer{"host:1", "a"};
  UpstreamSelector selector(std::chrono::seconds(30));
  selector.SetUpstreams({peer});
  const auto add_samples = [&](int count, uint64_t peer_remaining_bytes, uint64_t received_bytes) {
    for (int window = 0; window < count; ++window) {
      selector.AddSample({Duration(500),
                          kUnknownRemainingBytes,
                          received_bytes,
                          true,
                          true,
                          {{peer, peer_remaining_bytes}}});
    }
  };
  add_samples(100, kUnknownRemainingBytes, 0);
  add_samples(59, 0, 0);
  add_samples(100, 0, 1);
  EXPECT_EQ(selector.GetCurrent(), peer);
  add_samples(60, 0, 0);
  EXPECT_EQ(selector.GetCurrent(), std::nullopt);
}

TEST(PeerQueries, SurviveTheUrl) {
  for (const PeerQuery& query :
       {PeerQuery{"ab12"}, PeerQuery{"ab12", PeerResource::kChunks, "", 12, 24},
        PeerQuery{"ab12", PeerResource::kFile, "a b/%2e%2e/?#&\n\xff", uint64_t{1} << 40, 1}}) {
    const std::string url = FormatPeerUrl("host:1", query);
    EXPECT_EQ(ParsePeerTarget(url.substr(std::string_view("http://host:1").size())), query) << url;
  }
}

TEST(PeerQueries, RejectMalformedTargets) {
  for (const char* target :
       {"", "/", "/d", "/d/other", "/d/status/x", "/d/status?offset=0&bytes=1", "/d/files/a",
        "/d/files/a?offset=0&bytes=0", "/d/files/a?offset=-1&bytes=1", "/d/files?offset=0&bytes=1",
        "/d/files/a?offset=1&bytes=18446744073709551615", "/d/files/a/../b?offset=0&bytes=1"})
    EXPECT_EQ(ParsePeerTarget(target), std::nullopt) << target;
}

}  // namespace
}  // namespace lockstep::test
