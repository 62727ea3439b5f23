#include "common/controller/changes.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "common/storage/transaction.h"

namespace lockstep {
namespace {

void WriteHistory(const FleetMirror& mirror, const std::string& name, const DatasetUpdate& desired,
                  Transaction& writes) {
  const History history = writes.RecordEvents(name, desired.new_events);
  if (history.events.empty()) return;
  const std::vector<std::string> kept = ListTimedRollouts(history);
  const std::string timings_path = paths::BuildPath(paths::kTimings, name);
  if (!mirror.znodes().Find(timings_path)) return;
  const std::set<std::string>& stored = mirror.znodes().GetChildren(timings_path);
  for (const std::string& id : stored) {
    if (!std::ranges::contains(kept, id))
      writes.Add(zk::Op::Delete(paths::BuildPath(timings_path, id)));
  }
  for (const auto& [id, timings] : desired.timings) {
    if (!stored.contains(id))
      writes.Add(zk::Op::Create(paths::BuildPath(timings_path, id), Encode(timings)));
  }
}

void LogNodeChanges(const std::string& dataset, const std::string& id, const NodeRecord& before,
                    const NodeRecord& after, std::vector<LogLine>& lines) {
  const auto add_log_line = [&](const std::string& version, std::string text) {
    lines.push_back({{dataset, id, version}, std::move(text)});
  };
  if (after.lost && !before.lost)
    add_log_line(after.version, "has been absent for longer than absent_grace; it counts as down");
  if (after.slot && (!before.slot || before.slot->version != after.slot->version)) {
    add_log_line(after.slot->version, "has a slot for " + after.slot->version);
  }
  if (before.slot && !after.slot) add_log_line(before.slot->version, "has lost its slot");
  if (before.is_allowed_to_serve() && !after.has_in_place_slot() && !after.is_allowed_to_serve() &&
      !after.drained) {
    add_log_line(after.version, "must close: the fleet no longer serves " + after.version);
  }
}

void LogNewEvents(const std::string& name, const Dataset& before, const DatasetUpdate& after,
                  std::vector<LogLine>& lines) {
  if (before.rollouts.target().empty() && !after.rollouts.good_versions.empty()) {
    lines.push_back({{name, "", after.rollouts.stable()}, "adopted " + after.rollouts.stable()});
  }
  for (const Event& event : after.new_events) {
    const std::string node = event.nodes.size() == 1 ? event.nodes.front() : "";
    lines.push_back({{name, node, event.version}, event.text});
  }
}

// Assumes that the slot's znode matches the node record, since both are written together.
void WriteSlotChange(const std::string& path, const Slot* before, const Slot* after,
                     Transaction& writes) {
  if (before && !after) writes.Add(zk::Op::Delete(path));
  if (after && !before) writes.Add(zk::Op::Create(path, after->version));
  if (after && before && after->version != before->version)
    writes.Add(zk::Op::Set(path, after->version));
}

void WriteNodes(const FleetMirror& mirror, SlotMirrorState slot_mirror, const std::string& name,
                const std::string& service, const ServiceState& stored, const ServiceState& desired,
                Transaction& writes, std::vector<LogLine>& lines) {
  const std::string slots_path = paths::BuildPath(paths::kUpdating, name, service);
  const std::set<std::string>& slot_znodes = mirror.znodes().GetChildren(slots_path);
  auto next = desired.nodes.begin();
  for (const auto& [node, before] : stored.nodes) {
    if (writes.is_full()) return;
    // Reconcile adds no nodes.
    const NodeRecord* record =
        next != desired.nodes.end() && next->first == node ? &(next++)->second : nullptr;
    if (!record && desired.IsOmitted(node)) continue;
    if (!record) {
      writes.RemoveNode(name, service, node);
    } else if (*record != before) {
      writes.Put(paths::BuildPath(paths::kNodes, name, service, node), Encode(*record));
      LogNodeChanges(name, MakeNodeId(service, node), before, *record, lines);
    }
    const Slot* slot = record && record->slot ? &*record->slot : nullptr;
    if (slot_mirror == SlotMirrorState::kStale) {
      if (slot || before.slot)
        WriteSlotChange(paths::BuildPath(slots_path, node), before.slot ? &*before.slot : nullptr,
                        slot, writes);
    } else if (slot) {
      writes.PutIfDifferent(paths::BuildPath(slots_path, node), slot->version);
    } else if (slot_znodes.contains(node)) {
      writes.DeleteIfExists(paths::BuildPath(slots_path, node));
    }
  }
  if (slot_mirror == SlotMirrorState::kStale) return;
  // Deletes slot znodes that were created manually for an idle or unknown node.
  for (const std::string& node : slot_znodes) {
    if (!writes.is_full() && (!stored.nodes.contains(node) || desired.IsOmitted(node)))
      writes.DeleteIfExists(paths::BuildPath(slots_path, node));
  }
}

void WriteRoutes(const FleetMirror& mirror, const std::string& name, const std::string& service,
                 const Dataset& desired, Transaction& writes) {
  const std::string path = paths::BuildPath(paths::kRoutes, name, service);
  const ServiceState& stored = mirror.dataset(name).service(service);
  const AckRound& round = desired.service(service).round;
  // The znode was deleted manually. The next pass writes its pages.
  if (!mirror.znodes().Find(path)) return writes.Put(path, Encode(RoutesHeader{{round.number}}));
  const RouteCodec& codec = mirror.GetRoutes(name, service);
  const auto [pages, overlay] = codec.PlanWrites(BuildRouteTable(stored, desired.service(service)),
                                                 round.paging, desired.rollouts.active.has_value());
  for (const auto& [page_name, page] : pages) {
    if (writes.is_full()) return;
    // Skips the pages that an earlier transaction has already written.
    page ? writes.PutIfDifferent(paths::BuildPath(path, page_name), Encode(*page))
         : writes.DeleteIfExists(paths::BuildPath(path, page_name));
  }
  // Written last, because a reader that sees a round must already see the pages that it refers to.
  if (!writes.is_full() && (round != stored.round || overlay != codec.overlay())) {
    writes.Put(path, Encode(RoutesHeader{round, overlay}));
  }
}

}  // namespace

Changes ComputeChanges(const FleetMirror& mirror, SlotMirrorState slot_mirror,
                       const std::string& name, const DatasetUpdate& desired) {
  const Dataset& stored = mirror.dataset(name);
  Transaction writes(mirror);
  std::vector<LogLine> lines;
  LogNewEvents(name, stored, desired, lines);
  const std::string rollouts_path = paths::BuildPath(paths::kRollouts, name);
  if (stored.rollouts != desired.rollouts) writes.Put(rollouts_path, Encode(desired.rollouts));
  if (!desired.new_events.empty()) WriteHistory(mirror, name, desired, writes);
  writes.PutIfDifferent(paths::BuildPath(paths::kUpdated, name), desired.rollouts.updated_version);
  writes.PutIfDifferent(paths::BuildPath(paths::kVersionLabels, name), desired.rollouts.target());
  for (const auto& [service, state] : desired.services) {
    writes.PutIfDifferent(paths::BuildPath(paths::kVersionLabels, name, service),
                          desired.GetTarget(service));
  }
  if (stored.split != desired.split) {
    writes.Put(paths::BuildPath(paths::kSplits, name), Encode(desired.split));
  }
  for (const auto& [service, state] : desired.services) {
    WriteNodes(mirror, slot_mirror, name, service, stored.service(service), state, writes, lines);
  }
  for (const auto& [service, state] : desired.services) {
    WriteRoutes(mirror, name, service, desired, writes);
  }
  // Written after the nodes' `lock_permits`, which it depends on.
  if (stored.slot_quota != desired.slot_quota) {
    SlotQuota quota = desired.slot_quota;
    if (writes.is_full()) quota.remaining_count = 0;
    writes.Put(paths::BuildPath(paths::kSlotQuotas, name), Encode(quota));
  }
  // Another leader may be starting a rollout on a shared service.
  if (desired.rollouts.active && !stored.rollouts.active) {
    for (const std::string& other : mirror.ListOverlappingDatasets(name)) {
      writes.RequireUnchanged(paths::BuildPath(paths::kRollouts, other));
    }
  }
  // Every command writes this record, so the check rejects a decision made before a command.
  if (!writes.empty() && stored.rollouts == desired.rollouts)
    writes.RequireUnchanged(rollouts_path);
  return {std::move(writes).TakeOps(), std::move(lines)};
}

}  // namespace lockstep
