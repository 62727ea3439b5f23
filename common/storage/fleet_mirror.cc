#include "common/storage/fleet_mirror.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/routing/names.h"
#include "common/storage/lock_owners.h"
#include "common/storage/paths.h"
#include "common/storage/schema.h"

namespace lockstep {
namespace {

template <typename Record>
void DecodeRecordInto(Record& field, const zk::Znode* node) {
  field = {};
  if (node) field = Decode<Record>(node->data);
}

template <typename Record>
void DecodeRecordInto(std::map<std::string, Record>& records, const std::string& key,
                      const zk::Znode* node) {
  records.erase(key);
  if (node) records.emplace(key, Decode<Record>(node->data));
}

// A znode may have almost any name, and these are used in routes, hooks and suggested commands.
void CheckPathNames(std::string_view root, const std::vector<std::string>& names) {
  const bool by_node = root == paths::kNodes || root == paths::kPresence;
  if (root == paths::kGateways && names.size() == 2) CheckName("node", names[1]);
  if (by_node && names.size() == 3) CheckName("node", names[2]);
}

// `subpath` is the path under <root>/<dataset>.
void DecodeIntoDataset(std::string_view root, const std::vector<std::string>& subpath,
                       const zk::Znode* node, Dataset& dataset) {
  if (subpath.empty()) {
    if (root == paths::kRollouts) DecodeRecordInto(dataset.rollouts, node);
    if (root == paths::kSplits) DecodeRecordInto(dataset.split, node);
    if (root == paths::kSlotQuotas) DecodeRecordInto(dataset.slot_quota, node);
  } else if (subpath.size() == 1) {
    if (root == paths::kReleases) DecodeRecordInto(dataset.releases, subpath[0], node);
    if (root == paths::kGateways) DecodeRecordInto(dataset.gateways, subpath[0], node);
  } else {
    ServiceState& service = dataset.services[subpath[0]];
    if (root == paths::kNodes) DecodeRecordInto(service.nodes, subpath[1], node);
    if (root == paths::kPresence) DecodeRecordInto(service.present, subpath[1], node);
  }
}

}  // namespace

FleetMirror::FleetMirror(zk::Client& client, Task on_synchronized)
    : znodes_(client,
              {[this](const std::string& path, const zk::Znode* node) { OnChange(path, node); },
               [this, callback = std::move(on_synchronized)] {
                 RecordUnreadableZnodes();
                 callback();
               },
               [this](const std::string& path) { MarkChanged(path); }}) {}

const Dataset& FleetMirror::dataset(const std::string& name) const {
  static const Dataset unknown;
  const auto found = fleet_.find(name);
  return found == fleet_.end() ? unknown : found->second;
}

const RouteCodec& FleetMirror::GetRoutes(const std::string& dataset,
                                         const std::string& service) const {
  static const RouteCodec unknown;
  const auto found = routes_.find(dataset);
  return found != routes_.end() && found->second.contains(service) ? found->second.at(service)
                                                                   : unknown;
}

std::set<std::string> FleetMirror::ListOverlappingDatasets(const std::string& name) const {
  std::set<std::string> names;
  for (const auto& [service, unused] : fleet_.at(name).spec->services) {
    names.insert_range(datasets_by_service_.at(service));
  }
  names.erase(name);
  return names;
}

OverlappingDatasets FleetMirror::GetOverlappingDatasets(const std::string& name) const {
  OverlappingDatasets overlapping{.names = ListOverlappingDatasets(name)};
  for (const std::string& other : overlapping.names) {
    const Rollouts& rollouts = fleet_.at(other).rollouts;
    if (rollouts.active) overlapping.active_dataset = other;
    if (rollouts.waiting) overlapping.has_waiting_rollout = true;
  }
  for (const auto& [service, unused] : fleet_.at(name).spec->services) {
    ExternalSlotUsage& slot_usage = overlapping.slot_usage[service];
    for (const std::string& other : datasets_by_service_.at(service)) {
      if (other == name) continue;
      for (const auto& [node, record] : fleet_.at(other).service(service).nodes) {
        if (!record.slot) continue;
        ++slot_usage.slot_count;
        slot_usage.zone = record.zone;
      }
    }
    const std::set<std::string>& queue =
        znodes_.GetChildren(paths::BuildPath(paths::kLocks, service));
    slot_usage.contender_count = static_cast<int>(queue.size());
    slot_usage.external_contender_count =
        static_cast<int>(std::ranges::count_if(queue, IsExternalContender));
  }
  return overlapping;
}

std::set<std::string> FleetMirror::TakeChangedDatasets() {
  std::set<std::string> names = std::exchange(changed_datasets_, {});
  for (const std::string& name : names) {
    if (const std::optional<Spec>& spec = dataset(name).spec)
      changed_services_.insert_range(std::views::keys(spec->services));
  }
  for (const std::string& service : std::exchange(changed_services_, {})) {
    const auto found = datasets_by_service_.find(service);
    if (found != datasets_by_service_.end()) names.insert_range(found->second);
  }
  return names;
}

void FleetMirror::MarkChanged(const std::string& path) {
  if (std::string name = GetDatasetName(path); !name.empty()) {
    changed_datasets_.insert(std::move(name));
  } else if (path.starts_with(paths::BuildPath(paths::kLocks, ""))) {
    changed_services_.insert(Split(path, '/').at(2));
  }
}

void FleetMirror::ReadSpec(const std::string& name, const zk::Znode* node) {
  std::optional<Spec>& spec = fleet_[name].spec;
  for (const auto& [service, unused] :
       std::exchange(spec, std::nullopt).value_or(Spec()).services) {
    datasets_by_service_[service].erase(name);
    changed_services_.insert(service);
  }
  if (!node) return;
  CheckDatasetName(name);
  spec = Decode<Spec>(node->data);
  for (const auto& [service, unused] : spec->services) datasets_by_service_[service].insert(name);
}

History FleetMirror::DecodeHistory(const std::string& name) const {
  const std::string path = paths::BuildPath(paths::kHistory, name);
  const zk::Znode* node = znodes_.Find(path);
  return node ? WithErrorContext(path, [&] { return Decode<History>(node->data); }) : History();
}

std::string FleetMirror::GetText(const std::string& path) const {
  const zk::Znode* node = znodes_.Find(path);
  return node ? node->data : "";
}

zk::Op FleetMirror::MakePutOp(const std::string& path, std::string data) const {
  const zk::Znode* node = znodes_.Find(path);
  return node ? zk::Op::Set(path, std::move(data), node->version)
              : zk::Op::Create(path, std::move(data));
}

// Marks unreadable records as corrupt. Treating one as missing would remove its node's route.
void FleetMirror::RecordUnreadableZnodes() {
  for (const std::string& path : std::exchange(unreadable_, {})) {
    MarkChanged(path);
    if (!znodes_.Find(path)) fleet_[GetDatasetName(path)].corrupt_znodes.erase(path);
  }
  for (const std::string& path : znodes_.unreadable()) {
    if (!path.starts_with(paths::kRecordsRoot) || GetDatasetName(path).empty()) continue;
    fleet_[GetDatasetName(path)].corrupt_znodes[path] = "cannot read znode: permission denied";
    unreadable_.push_back(path);
  }
}

// An empty `page` means the header.
void FleetMirror::ReadRoutes(const std::string& dataset, const std::string& service,
                             const std::string& page, const zk::Znode* node) {
  RouteCodec& routes = routes_[dataset][service];
  const auto on_change = [&](const std::string& node_name) {
    on_route_change_(service, node_name);
  };
  if (!page.empty())
    return routes.ApplyPage(
        page, node ? std::optional(Decode<RoutePage>(node->data)) : std::nullopt, on_change);
  RoutesHeader header = node ? Decode<RoutesHeader>(node->data) : RoutesHeader();
  const std::vector<std::string> stale_pages = routes.ApplyHeader(header, on_change);
  fleet_[dataset].services[service].round = std::move(header.round);
  for (const std::string& stale_page : stale_pages) {
    const std::string path = paths::BuildPath(paths::kRoutes, dataset, service, stale_page);
    if (!fleet_[dataset].corrupt_znodes.contains(path))
      ReadRoutes(dataset, service, stale_page, znodes_.Find(path));
  }
}

void FleetMirror::OnChange(const std::string& path, const zk::Znode* node) {
  if (!node) MarkChanged(path);  // A deletion may be seen only in a read of an ancestor.

  // "", "lockstep", the kind of record, the dataset, and the rest.
  const std::vector<std::string> parts = Split(path, '/');
  if (parts.size() < 4 || parts[1] != "lockstep") return;
  const std::string root = "/lockstep/" + parts[2];
  if (root == paths::kElection) return;

  Dataset& dataset = fleet_[parts[3]];
  dataset.corrupt_znodes.erase(path);
  try {
    if (node) CheckPathNames(root, {parts.begin() + 3, parts.end()});
    if (root == paths::kSpecs && parts.size() == 4) return ReadSpec(parts[3], node);
    if (root == paths::kRoutes && parts.size() > 4)
      return ReadRoutes(parts[3], parts[4], parts.size() > 5 ? parts[5] : "", node);
    DecodeIntoDataset(root, {parts.begin() + 4, parts.end()}, node, dataset);
  } catch (const Error& error) {
    dataset.corrupt_znodes[path] = error.what();
  }
}

}  // namespace lockstep
