// One simulated ZooKeeper server's copy of the znodes.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "common/zookeeper/client.h"

namespace lockstep::sim {

struct ServerTransaction {
  std::vector<zk::Op> ops;
  int64_t session = 0;
  int64_t zxid = 0;
};

class ZnodeTree {
 public:
  struct Node {
    zk::Znode znode;
    std::set<std::string> children;
    int sequence = 0;
  };

  struct Change {
    zk::Op::Kind kind;
    std::string path;
  };

  ZnodeTree() { nodes_["/"]; }

  // Atomic. On success it appends to `changes`.
  zk::Reply Apply(const ServerTransaction& transaction, std::vector<Change>& changes);

  [[nodiscard]] const Node* Find(const std::string& path) const;
  [[nodiscard]] const std::map<std::string, Node>& nodes() const { return nodes_; }

 private:
  zk::Code ApplyOne(const zk::Op& op, const ServerTransaction& transaction, std::string& path,
                    std::vector<Task>& undo_log);

  std::map<std::string, Node> nodes_;
};

std::string GetParentPath(const std::string& path);

}  // namespace lockstep::sim
