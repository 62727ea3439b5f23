// The table of znode kinds, and the ACLs and lists of roots that derive from it. Pure.
// docs/reference.md describes each znode, and docs/install.md the resulting permissions.
#pragma once

#include <array>
#include <map>
#include <span>

#include "common/storage/paths.h"
#include "common/zookeeper/session.h"

namespace lockstep {

// The deepest level that `apply` creates. Writers create the znodes below it.
enum class Precreated { kNothing, kRoot, kDataset, kServices };

// The znodes under one root. The operator may write all of them.
struct ZnodeKind {
  std::string_view root;
  int depth;  // The number of levels below `root`.
  Precreated precreated;
  // By level below `root`: what any agent may change, and what else an embedded leader may.
  std::array<int, 3> agent_permissions{};
  std::array<int, 3> leader_permissions{};
  // Returns the initial value of a znode that a command creates for its writer.
  std::string (*encode_initial_value)() = [] { return std::string(); };
  // An embedded leader needs <root>/<dataset>, but may not create it under the shared root.
  bool is_precreated_for_queue_order = false;
};

std::span<const ZnodeKind> GetZnodeKinds();

// Returns each child of "/" that belongs to Lockstep, with the number of levels below it. Other
// applications' znodes in the same ensemble may be private or large.
std::map<std::string, int> GetTopLevelZnodeDepths();

// What a dataset's agents may do besides reporting on their own nodes.
struct AgentPrivileges {
  bool embedded_leader = false;  // The dataset is in queue order.
  std::string adopted_version;   // The version whose release they may write, if any.
};

// Returns the dataset that `path` belongs to, or "" for shared parents, locks and the election.
std::string GetDatasetName(const std::string& path);

// The operator has all permissions, and the reader may read. An agent may read, and has the further
// permissions that its work needs. `login` must not be a reader's.
zk::Acl MakeAcl(const zk::Login& login, const std::string& path,
                const AgentPrivileges& privileges = {});

}  // namespace lockstep
