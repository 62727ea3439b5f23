#include "tests/simulation/loops/znode_tree.h"

#include <fmt/core.h>

#include <ranges>

namespace lockstep::sim {

using zk::Code;
using zk::Op;

std::string GetParentPath(const std::string& path) {
  return path.substr(0, std::max<size_t>(1, path.rfind('/')));
}

const ZnodeTree::Node* ZnodeTree::Find(const std::string& path) const {
  const auto found = nodes_.find(path);
  return found == nodes_.end() ? nullptr : &found->second;
}

zk::Reply ZnodeTree::Apply(const ServerTransaction& transaction, std::vector<Change>& changes) {
  zk::Reply reply;
  std::vector<Task> undo_log;
  const size_t initial_size = changes.size();
  for (const Op& op : transaction.ops) {
    std::string path = op.path;
    if (const Code code = ApplyOne(op, transaction, path, undo_log); code != Code::kOk) {
      for (const Task& step : std::views::reverse(undo_log)) step();
      changes.resize(initial_size);
      return {.code = code, .path = op.path};
    }
    if (op.kind == Op::Kind::kCreate) reply.path = path;
    if (op.kind != Op::Kind::kCheck) changes.push_back({op.kind, std::move(path)});
  }
  return reply;
}

Code ZnodeTree::ApplyOne(const Op& op, const ServerTransaction& transaction, std::string& path,
                         std::vector<Task>& undo_log) {
  const auto update_parent = [&](bool is_create) {
    const std::string name = path.substr(path.rfind('/') + 1);
    Node& parent = nodes_.at(GetParentPath(path));
    undo_log.emplace_back([this, is_create, name, parent_path = GetParentPath(path),
                           sequence = parent.sequence,
                           old_children_zxid = parent.znode.children_zxid] {
      Node& node = nodes_.at(parent_path);
      is_create ? void(node.children.erase(name)) : void(node.children.insert(name));
      node.sequence = sequence;
      node.znode.children_zxid = old_children_zxid;
    });
    is_create ? void(parent.children.insert(name)) : void(parent.children.erase(name));
    parent.sequence += is_create ? 1 : 0;
    parent.znode.children_zxid = transaction.zxid;
  };

  if (op.kind == Op::Kind::kCreate) {
    const Node* const parent = Find(GetParentPath(path));
    if (!parent) return Code::kNoNode;
    if (op.mode == Op::Mode::kEphemeralSequential) path += fmt::format("{:010}", parent->sequence);
    if (nodes_.contains(path)) return Code::kNodeExists;
    if (parent->znode.ephemeral_owner != 0) return Code::kRejected;
    update_parent(true);
    const int64_t owner = op.mode == Op::Mode::kPersistent ? 0 : transaction.session;
    nodes_[path].znode = {op.data, 0, transaction.zxid, transaction.zxid, owner, transaction.zxid};
    undo_log.emplace_back([this, path] { nodes_.erase(path); });
    return Code::kOk;
  }

  const auto found = nodes_.find(path);
  if (found == nodes_.end()) return Code::kNoNode;
  Node& node = found->second;
  if (op.version != zk::kAnyVersion && op.version != node.znode.version) return Code::kBadVersion;
  if (op.kind == Op::Kind::kSet) {
    undo_log.emplace_back([this, path, old = node.znode] { nodes_.at(path).znode = old; });
    node.znode.data = op.data;
    ++node.znode.version;
    node.znode.modify_zxid = transaction.zxid;
  } else if (op.kind == Op::Kind::kDelete) {
    if (!node.children.empty()) return Code::kNotEmpty;
    update_parent(false);
    undo_log.emplace_back([this, path, old = std::move(node)] { nodes_[path] = old; });
    nodes_.erase(found);
  }
  return Code::kOk;
}

}  // namespace lockstep::sim
