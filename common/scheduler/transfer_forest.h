// Decides which node each node fetches a part from. Pure.
//
// A node forwards bytes as they arrive, so a chain of nodes takes the time of one copy plus a short
// delay for each hop. A node with two children sends to each at half its rate, so a tree takes the
// time of two copies, but its depth is logarithmic. No node is given a third child.
#pragma once

#include <span>
#include <string_view>

#include "common/model/artifact.h"

namespace lockstep {

struct TransferNode {
  static constexpr int kUnattached = -1;
  static constexpr int kRoot = -2;  // It has the part, or reads it from the origin.

  std::string_view zone;
  int parent = kUnattached;  // One of these constants, or the index of another node.
  bool is_bypassed = false;  // It becomes a leaf of any zone, unless there is no other parent.
  int depth = -1;            // Set by AttachNodes().
};

// Returns the number of nodes up to which a chain delivers `artifact` sooner than a tree.
int GetMaxChainLength(const Artifact& artifact);

// Gives a parent to each node that has no path to a root, of which `nodes` must have at least one.
// Other nodes keep their parents. A parent is in another zone only if no node of the child's zone
// has a path to a root. Among the nodes of a zone, those with lower indexes are attached first.
// Extends chains, and branches only if `should_branch`.
void AttachNodes(std::span<TransferNode> nodes, bool should_branch);

}  // namespace lockstep
