#include "common/scheduler/transfer_forest.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <tuple>
#include <vector>

namespace lockstep {
namespace {

constexpr int kMaxChildCount = 2;

// In a tree, a node gets a second child only if every leaf is deeper by this many hops. So most
// nodes have one child, and when such a node dies, its parent's load stays the same.
constexpr int kBranchCostInHops = 8;

// Any node can delay all that follow it, for as long as its child takes to replace it.
constexpr uint64_t kMaxChainNodes = 1024;

// The delay of a hop, as the bytes that a link transfers in that time. A manifest is forwarded only
// when it is complete, so the delay grows with the number of files.
constexpr uint64_t kHopDelayBytes = 256 << 10;
constexpr uint64_t kManifestBytesPerFile = 100;

class ForestBuilder {
 public:
  ForestBuilder(std::span<TransferNode> nodes, bool should_branch)
      : nodes_(nodes),
        branch_cost_(should_branch ? kBranchCostInHops : static_cast<int>(nodes.size())),
        children_(nodes.size()) {}

  void Build() {
    std::vector<int> order(std::from_range, std::views::iota(0, static_cast<int>(nodes_.size())));
    for (const int index : order) {
      if (nodes_[index].parent >= 0) children_[nodes_[index].parent].push_back(index);
    }
    for (const int index : order) {
      if (nodes_[index].parent == TransferNode::kRoot) AddSubtree(index, 0);
    }
    // A zone's own nodes extend its chain before another zone is attached to the end of it. A node
    // that has a parent is attached only if it turns out to be in a cycle.
    std::ranges::stable_sort(order, {}, [&](int index) {
      const TransferNode& node = nodes_[index];
      return std::tuple(node.parent >= 0, node.is_bypassed,
                        !candidates_by_zone_.contains(node.zone), node.zone);
    });
    for (const int index : order) {
      if (nodes_[index].depth < 0) AttachNode(index);
    }
  }

 private:
  // Whether the node is bypassed, the cost of a new child, and the index.
  using Candidate = std::tuple<bool, int, int>;
  using Candidates = std::set<Candidate>;

  [[nodiscard]] Candidate MakeCandidate(int index) const {
    return {nodes_[index].is_bypassed,
            nodes_[index].depth + branch_cost_ * static_cast<int>(children_[index].size()), index};
  }

  void AddCandidate(int index) {
    if (children_[index].size() >= kMaxChildCount) return;
    candidates_.insert(MakeCandidate(index));
    candidates_by_zone_[nodes_[index].zone].insert(MakeCandidate(index));
  }

  void AddSubtree(int root, int depth) {
    nodes_[root].depth = depth;
    for (std::vector<int> stack{root}; !stack.empty();) {
      const int index = stack.back();
      stack.pop_back();
      AddCandidate(index);
      for (const int child : children_[index]) {
        nodes_[child].depth = nodes_[index].depth + 1;
        stack.push_back(child);
      }
    }
  }

  void AttachNode(int index) {
    TransferNode& node = nodes_[index];
    if (node.parent >= 0) std::erase(children_[node.parent], index);
    const Candidates& in_zone = candidates_by_zone_[node.zone];
    const bool stays_in_zone =
        !node.is_bypassed && !in_zone.empty() && !std::get<bool>(*in_zone.begin());
    Candidate best = *(stays_in_zone ? in_zone : candidates_).begin();
    // A branch slows every node below it, so a bypassed node branches off as late as possible.
    if (node.is_bypassed && !children_[std::get<2>(best)].empty()) {
      best = std::ranges::max(candidates_, {}, [&](const Candidate& candidate) {
        return std::pair(!std::get<bool>(candidate), nodes_[std::get<2>(candidate)].depth);
      });
    }
    node.parent = std::get<2>(best);
    candidates_.erase(best);
    candidates_by_zone_[nodes_[node.parent].zone].erase(best);
    children_[node.parent].push_back(index);
    AddCandidate(node.parent);
    AddSubtree(index, nodes_[node.parent].depth + 1);
  }

  const std::span<TransferNode> nodes_;
  const int branch_cost_;
  std::vector<std::vector<int>> children_;
  // The nodes that have a path to a root, and may get another child. Every leaf is one.
  Candidates candidates_;
  std::map<std::string_view, Candidates> candidates_by_zone_;
};

}  // namespace

int GetMaxChainLength(const Artifact& artifact) {
  const uint64_t hop_bytes = kHopDelayBytes + artifact.file_count * kManifestBytesPerFile;
  return static_cast<int>(
      std::clamp<uint64_t>(artifact.total_bytes / hop_bytes, kBranchCostInHops, kMaxChainNodes));
}

void AttachNodes(std::span<TransferNode> nodes, bool should_branch) {
  ForestBuilder(nodes, should_branch).Build();
}

}  // namespace lockstep
