#include "common/storage/schema.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/model/records.h"

namespace lockstep {
namespace {

template <typename Record>
std::string EncodeDefault() {
  return Encode(Record());
}

// Returns 0 unless `path` is below `root`.
int GetDepthBelow(std::string_view root, std::string_view path) {
  if (!path.starts_with(root) || !path.substr(root.size()).starts_with('/')) return 0;
  return static_cast<int>(std::ranges::count(path.substr(root.size()), '/'));
}

int GetAgentPermissions(const std::string& path, const AgentPrivileges& privileges) {
  if (path == paths::BuildPath(paths::kReleases, GetDatasetName(path), privileges.adopted_version))
    return zk::kPermissionWrite;
  for (const ZnodeKind& kind : GetZnodeKinds()) {
    const int depth = GetDepthBelow(kind.root, path);
    if (depth == 0 || depth > kind.depth) continue;
    return kind.agent_permissions[depth - 1] |
           (privileges.embedded_leader ? kind.leader_permissions[depth - 1] : 0);
  }
  return 0;
}

}  // namespace

std::span<const ZnodeKind> GetZnodeKinds() {
  using enum Precreated;
  constexpr int kSet = zk::kPermissionWrite;
  constexpr int kCreate = zk::kPermissionCreate;
  constexpr int kDelete = zk::kPermissionDelete;
  constexpr int kCreateAndDelete = kCreate | kDelete;
  static constexpr ZnodeKind kKinds[] = {
      {paths::kVersionLabels, 3, kServices, {0, kCreateAndDelete, kSet}, {kSet, kSet}},
      {paths::kUpdating, 3, kServices, {0, kDelete}, {0, kCreate, kSet}},
      {paths::kUpdated, 1, kDataset, {}, {kSet}},
      {paths::kLocks, 2, kRoot, {kCreateAndDelete, kSet}},
      {paths::kElection, 1, kNothing},
      // Granted to every agent, since agents stay in the election after the spec's "order" changes
      // from "queue".
      {.root = paths::kEmbeddedElections,
       .depth = 2,
       .precreated = kNothing,
       .agent_permissions = {kCreateAndDelete},
       .is_precreated_for_queue_order = true},
      {paths::kNotified, 1, kRoot},
      {paths::kSpecs, 1, kRoot},
      {paths::kRollouts, 1, kRoot, {}, {kSet}},
      {paths::kReleases, 2, kDataset},
      {paths::kNodes, 3, kServices, {0, kCreateAndDelete, kSet}},
      {paths::kPresence, 3, kServices, {0, kCreateAndDelete, kSet}},
      {paths::kGateways, 2, kDataset, {kCreateAndDelete, kSet}},
      {paths::kStatistics, 2, kDataset, {kCreateAndDelete, kSet}},
      {paths::kRoutes,
       3,
       kServices,
       {},
       {0, kSet | kCreateAndDelete, kSet},
       EncodeDefault<RoutesHeader>},
      {paths::kSplits, 1, kRoot, {}, {kSet}, EncodeDefault<TrafficSplit>, true},
      {paths::kSlotQuotas, 1, kRoot, {}, {kSet}, EncodeDefault<SlotQuota>, true},
      {paths::kHistory, 1, kRoot, {}, {kSet}, EncodeDefault<History>, true},
      {paths::kTimings, 2, kDataset, {}, {kCreateAndDelete}},
  };
  return kKinds;
}

std::map<std::string, int> GetTopLevelZnodeDepths() {
  std::map<std::string, int> depths;
  for (const ZnodeKind& kind : GetZnodeKinds()) {
    const std::string_view top = kind.root.substr(0, kind.root.find('/', 1));
    int& depth = depths[std::string(top)];
    depth = std::max(depth, GetDepthBelow(top, kind.root) + kind.depth);
  }
  return depths;
}

std::string GetDatasetName(const std::string& path) {
  if (GetDepthBelow(paths::kLocks, path) > 0 || GetDepthBelow(paths::kElection, path) > 0)
    return "";
  const std::vector<std::string> names = Split(path, '/');
  const size_t index = GetDepthBelow(paths::kRecordsRoot, path) > 0 ? 3 : 2;
  return index < names.size() ? names[index] : "";
}

zk::Acl MakeAcl(const zk::Login& login, const std::string& path,
                const AgentPrivileges& privileges) {
  return {{"digest", login.ids.at(zk::Role::kOperator), zk::kPermissionAll},
          {"digest", login.ids.at(zk::Role::kAgent),
           zk::kPermissionRead | GetAgentPermissions(path, privileges)},
          {"digest", login.ids.at(zk::Role::kReader), zk::kPermissionRead}};
}

}  // namespace lockstep
