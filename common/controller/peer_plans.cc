#include "common/controller/peer_plans.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <unordered_map>

#include "common/scheduler/transfer_forest.h"

namespace lockstep {
namespace {

// A plan lists the ancestors at these distances. The far ones bypass a slow or dead rack.
constexpr std::array kAncestorDistances{1, 2, 3, 4, 5, 8, 16, 32};

// A plan whose ancestors end before the last distance also lists this many other holders.
constexpr size_t kMaxFallbackHolders = 2;

struct SwarmMember {
  const std::string* service;
  const std::string* node;
  const NodeRecord* record;
  const PeerEndpoint* endpoint;
  const FetchProgress* fetch;  // Null for a holder, which has the complete part.
};

// The present nodes that have or fetch one part. Points into a Dataset.
class Swarm {
 public:
  Swarm(std::string part_id, std::vector<SwarmMember> members)
      : part_id_(std::move(part_id)), members_(std::move(members)) {
    for (const SwarmMember& member : members_) {
      if (member.fetch)
        bypassed_addresses_.insert_range(member.fetch->peer_request.value().bypassed_addresses);
    }
    // Holders first. The next one is the best choice to read the origin.
    std::ranges::stable_sort(members_, std::greater(), [&](const SwarmMember& member) {
      if (!member.fetch) return std::tuple(true, true, true, true, uint64_t{0});
      return std::tuple(false, !IsBypassed(member), !member.record->fetch_permit.empty(),
                        member.fetch->is_awaiting_permit(), member.fetch->done_bytes);
    });
    for (int index = 0; const SwarmMember& member : members_) {
      if (!member.fetch) holders_by_zone_[member.record->zone].push_back(index);
      holder_count_ += member.fetch ? 0 : 1;
      indexes_by_token_[member.endpoint->token] = index++;
    }
    for (const SwarmMember& member : members_)
      nodes_.push_back({member.record->zone, FindParent(member), IsBypassed(member)});
    for (TransferNode& node : nodes_) {
      if (node.parent >= 0 && nodes_[node.parent].is_bypassed)
        node.parent = TransferNode::kUnattached;
    }
  }

  [[nodiscard]] bool NeedsPlans() const {
    return std::ranges::contains(nodes_, TransferNode::kUnattached, &TransferNode::parent) ||
           !std::ranges::contains(nodes_, TransferNode::kRoot, &TransferNode::parent);
  }

  void AssignPlans(Dataset& dataset) {
    const auto set_plan = [&](const SwarmMember& member, std::vector<PeerEndpoint> upstreams) {
      dataset.services.at(*member.service).nodes.at(*member.node).peer_plan = {
          part_id_, std::move(upstreams)};
    };
    // Otherwise a bypassed node would share its parent's uplink with its former child.
    for (TransferNode& node : nodes_) {
      if (node.is_bypassed) node.parent = TransferNode::kUnattached;
    }
    auto root = std::ranges::find(nodes_, TransferNode::kRoot, &TransferNode::parent);
    if (root == nodes_.end()) {
      // The first unattached node, if there is one.
      root = std::ranges::min_element(nodes_, {}, &TransferNode::parent);
      root->parent = TransferNode::kRoot;
      set_plan(members_[root - nodes_.begin()], {});
    }
    // The others stay queued, outside fetch_timeout, for as long as the reader of the origin does.
    const SwarmMember& root_member = members_[root - nodes_.begin()];
    if (root_member.fetch && dataset.spec->max_fetching && root_member.record->fetch_permit.empty())
      return;

    DetachIdleZoneEntries();
    AttachNodes(nodes_, ShouldBranch(dataset));
    for (int index = holder_count_; index < std::ssize(nodes_); ++index) {
      if (nodes_[index].parent != TransferNode::kRoot && !IsPlanCurrent(index))
        set_plan(members_[index], ListUpstreams(index));
    }
  }

 private:
  [[nodiscard]] bool IsBypassed(const SwarmMember& member) const {
    return member.fetch && bypassed_addresses_.contains(member.endpoint->address);
  }

  [[nodiscard]] int FindIndex(const PeerEndpoint& endpoint) const {
    const auto found = indexes_by_token_.find(endpoint.token);
    return found == indexes_by_token_.end() ? TransferNode::kUnattached : found->second;
  }

  [[nodiscard]] int FindParent(const SwarmMember& member) const {
    if (!member.fetch) return TransferNode::kRoot;
    const PeerPlan* const plan = member.record->FindPeerPlan(part_id_);
    if (!plan) return TransferNode::kUnattached;
    if (!plan->upstreams.empty()) return FindIndex(plan->upstreams.front());
    return holder_count_ == 0 ? TransferNode::kRoot : TransferNode::kUnattached;
  }

  // Requests arrive over several passes. Until it has reported progress, the first node of a zone
  // moves to the current end of the preceding zone's chain, so that the chain does not branch.
  void DetachIdleZoneEntries() {
    for (const auto& [node, member] : std::views::zip(nodes_, members_)) {
      if (node.parent >= 0 && nodes_[node.parent].zone != node.zone &&
          member.fetch->done_bytes == 0)
        node.parent = TransferNode::kUnattached;
    }
  }

  // Counts the nodes that have yet to ask too, so that the first ones do not form a long chain.
  [[nodiscard]] bool ShouldBranch(const Dataset& dataset) const {
    std::map<std::string_view, int> node_counts;
    for (const SwarmMember& member : members_)
      node_counts[*member.service] = dataset.service(*member.service).size();
    const int node_count = std::ranges::fold_left(node_counts | std::views::values, 0, std::plus());
    const int max_chain_length = members_.back().fetch->peer_request.value().max_chain_length;
    return node_count - holder_count_ > max_chain_length;
  }

  // Every listed node must be nearer to a root, so that replacing an upstream cannot form a cycle.
  [[nodiscard]] bool IsPlanCurrent(int index) const {
    if (FindParent(members_[index]) != nodes_[index].parent) return false;
    return std::ranges::all_of(members_[index].record->FindPeerPlan(part_id_)->upstreams,
                               [&](const auto& upstream) {
                                 const int other = FindIndex(upstream);
                                 return other < 0 || nodes_[other].depth < nodes_[index].depth;
                               });
  }

  [[nodiscard]] std::vector<PeerEndpoint> ListUpstreams(int index) const {
    std::vector<PeerEndpoint> upstreams;
    int ancestor = index;
    for (int distance = 1; nodes_[ancestor].parent >= 0; ++distance) {
      if (distance > kAncestorDistances.back()) return upstreams;
      ancestor = nodes_[ancestor].parent;
      if (std::ranges::contains(kAncestorDistances, distance) || nodes_[ancestor].parent < 0)
        upstreams.push_back(*members_[ancestor].endpoint);
    }
    // Starting at `index` spreads the nodes over the holders.
    const size_t max_size = upstreams.size() + kMaxFallbackHolders;
    const auto add_holders = [&](const auto& holders) {
      for (size_t i = 0; i < holders.size() && upstreams.size() < max_size; ++i) {
        const PeerEndpoint& endpoint = *members_[holders[(index + i) % holders.size()]].endpoint;
        if (!std::ranges::contains(upstreams, endpoint)) upstreams.push_back(endpoint);
      }
    };
    if (const auto in_zone = holders_by_zone_.find(nodes_[index].zone);
        in_zone != holders_by_zone_.end())
      add_holders(in_zone->second);
    add_holders(std::views::iota(size_t{0}, static_cast<size_t>(holder_count_)));
    return upstreams;
  }

  std::string part_id_;
  std::vector<SwarmMember> members_;
  std::vector<TransferNode> nodes_;  // One for each member.
  std::set<std::string> bypassed_addresses_;
  int holder_count_ = 0;
  std::map<std::string_view, std::vector<size_t>> holders_by_zone_;
  std::unordered_map<std::string_view, int> indexes_by_token_;
};

// Returns a swarm for each part that a node is fetching.
std::vector<Swarm> ListSwarms(const Dataset& dataset) {
  std::map<std::string, std::vector<SwarmMember>> members_by_part_id;
  const auto for_each_peer = [&](const auto& visit) {
    for (const auto& [name, service] : dataset.services) {
      service.ForEachNode(
          [&](const std::string& node, const NodeRecord& record, const Presence* presence) {
            if (!presence || !presence->peer_offer) return;
            const FetchProgress* const fetch = presence->fetch ? &*presence->fetch : nullptr;
            const bool has_request = fetch && fetch->peer_request;
            visit(SwarmMember{&name, &node, &record, &presence->peer_offer->endpoint, fetch},
                  has_request ? std::string_view(fetch->peer_request->part_id) : "",
                  presence->peer_offer->part_ids);
          });
    }
  };
  for_each_peer([&](const SwarmMember& member, std::string_view requested_part_id, const auto&) {
    if (!requested_part_id.empty())
      members_by_part_id[std::string(requested_part_id)].push_back(member);
  });
  if (members_by_part_id.empty()) return {};
  for_each_peer([&](SwarmMember member, std::string_view requested_part_id, const auto& part_ids) {
    member.fetch = nullptr;
    std::set<std::string> satisfied_ids = part_ids;
    satisfied_ids.insert_range(part_ids | std::views::transform(StripModesFromPartId));
    for (const std::string& part_id : satisfied_ids) {
      const auto members = members_by_part_id.find(part_id);
      if (part_id != requested_part_id && members != members_by_part_id.end())
        members->second.push_back(member);
    }
  });
  std::vector<Swarm> swarms;
  swarms.reserve(members_by_part_id.size());
  for (auto& [part_id, members] : members_by_part_id)
    swarms.emplace_back(part_id, std::move(members));
  return swarms;
}

}  // namespace

bool NeedsPeerPlans(const Dataset& dataset) {
  return std::ranges::any_of(ListSwarms(dataset), &Swarm::NeedsPlans);
}

void AssignPeerPlans(Dataset& dataset) {
  for (const ServiceState& service : dataset.services | std::views::values) {
    if (!service.omitted_counts.empty()) return;
  }
  for (Swarm& swarm : ListSwarms(dataset)) {
    if (swarm.NeedsPlans()) swarm.AssignPlans(dataset);
  }
}

}  // namespace lockstep
