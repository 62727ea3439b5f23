#include <algorithm>
#include <ranges>

#include "common/base/text.h"
#include "common/base/user_json.h"
#include "common/scheduler/forecast.h"
#include "common/storage/schema.h"
#include "coordinator/acl/acl_updater.h"
#include "coordinator/acl/protection_check.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/dataset_writes.h"
#include "coordinator/client/console.h"

namespace lockstep {
namespace {

// Returns why `spec` would break the active rollout or prevent it from finishing, if it would.
std::optional<std::string> FindUnsafeChange(const Dataset& dataset, const Spec& spec) {
  const Spec& old_spec = *dataset.spec;
  if (spec.queue_order != old_spec.queue_order)
    return "order: its nodes are taking their turns in the other way";
  if (spec.exclusive_lock != old_spec.exclusive_lock)
    return "lock: its nodes are waiting for the other kind";
  if (spec.swap_mode != old_spec.swap_mode)
    return "swap: its slots were granted for the other kind of swap";
  for (const auto& [name, service] : spec.services) {
    const auto old_service = old_spec.services.find(name);
    if (old_service == old_spec.services.end()) continue;
    if (GetSwapMode(spec, name) != GetSwapMode(old_spec, name)) {
      return fmt::format("services.{}.swap: its slots were granted for the other kind of swap",
                         name);
    }
    for (const std::string& callee : service.calls) {
      if (!old_spec.services.contains(callee) ||
          std::ranges::contains(old_service->second.calls, callee)) {
        continue;
      }
      return fmt::format("services.{0}.calls: {1} may not serve the versions that {0} is on", name,
                         callee);
    }
  }
  if (dataset.current_step() &&
      !std::ranges::equal(old_spec.steps, spec.steps, {}, &CanaryStep::to, &CanaryStep::to)) {
    return R"(steps: it is still taking them, so only each "hold" and "traffic" can change)";
  }
  if (spec.min_capacity <= old_spec.min_capacity) return std::nullopt;
  Dataset changed = dataset;
  changed.spec.value().min_capacity = spec.min_capacity;
  const Rollout& active = dataset.rollouts.active.value();
  if (ExplainInfeasibility(dataset, active) || !ExplainInfeasibility(changed, active))
    return std::nullopt;
  return "min_capacity: it could not finish above " + FormatPercent(spec.min_capacity);
}

// Returns the rollouts with each new service marked as having no artifact in the existing versions,
// so that it does not block them.
Rollouts CopyRolloutsWithMissingArtifacts(const Dataset& dataset, const Spec& spec) {
  Rollouts rollouts = dataset.rollouts;
  std::set<std::string> versions(rollouts.good_versions.begin(), rollouts.good_versions.end());
  if (rollouts.active) versions.insert(rollouts.active->version);
  if (rollouts.waiting) versions.insert(rollouts.waiting->version);
  for (const auto& [name, service] : dataset.services) {
    for (const auto& [node, record] : service.nodes)
      versions.insert({record.version, record.standby.version});
  }
  versions.erase("");
  for (const auto& [service, unused] : spec.services) {
    if (!dataset.spec || dataset.spec->services.contains(service)) continue;
    for (const std::string& version : versions) rollouts.missing_artifacts[version].insert(service);
  }
  return rollouts;
}

void CreateMissingZnodes(Transaction& writes, const Spec& spec) {
  const std::vector<std::string> services = GetKeys(spec.services);
  for (const ZnodeKind& kind : GetZnodeKinds()) {
    const std::string path = paths::BuildPath(kind.root, spec.dataset);
    if (kind.precreated >= Precreated::kDataset) writes.CreateIfMissing(path);
    if (kind.precreated != Precreated::kServices) continue;
    for (const std::string& service : services)
      writes.CreateIfMissing(paths::BuildPath(path, service), kind.encode_initial_value());
  }
  for (const std::string& service : services)
    writes.CreateIfMissing(paths::BuildPath(paths::kLocks, service));
}

// Adds the first kMaxBatchSize missing znodes to `writes`, since those of many shards do not fit in
// one transaction with the spec. Adds nothing if at most kMaxBatchSize are missing.
void CreateZnodeBatch(Transaction& writes, const Spec& spec) {
  constexpr size_t kMaxBatchSize = 1000;
  Transaction missing(writes.mirror());
  CreateMissingZnodes(missing, spec);
  const std::vector<zk::Op> ops = std::move(missing).TakeOps();
  if (ops.size() <= kMaxBatchSize) return;
  for (const zk::Op& op : std::views::take(ops, kMaxBatchSize)) writes.Add(op);
}

void DeleteService(Transaction& writes, const std::string& dataset, const std::string& service) {
  if (const auto& agents = writes.mirror().dataset(dataset).service(service).present;
      !agents.empty()) {
    ThrowInvalidInput("this spec drops the service {}, whose agents still run; stop them first: {}",
                      service, FormatTruncatedList(GetKeys(agents)));
  }
  for (const ZnodeKind& kind : GetZnodeKinds()) {
    if (kind.precreated != Precreated::kServices) continue;
    const std::string path = paths::BuildPath(kind.root, dataset, service);
    for (const std::string& child : writes.mirror().znodes().GetChildren(path))
      writes.Add(zk::Op::Delete(paths::BuildPath(path, child)));
    writes.DeleteIfExists(path);
  }
}

}  // namespace

void AddApplyWrites(Transaction& writes, const Spec& spec, const Attribution& attribution) {
  const Dataset& dataset = writes.mirror().dataset(spec.dataset);
  RequireNotCorrupt(dataset);
  CreateMissingZnodes(writes, spec);
  if (dataset.spec == spec) return;

  if (const auto setting = FindUnsupportedSetting(dataset, spec)) {
    ThrowInvalidInput("{}; first upgrade lockstep-agent on {}", setting->reason,
                      FormatTruncatedList(setting->agents));
  }
  if (dataset.spec) {
    const std::optional<Rollout>& active = dataset.rollouts.active;
    if (const auto reason = active ? FindUnsafeChange(dataset, spec) : std::nullopt)
      ThrowInvalidInput("this change must wait until {} has ended; {}", active->title(), *reason);
    for (const auto& [service, unused] : dataset.spec->services) {
      if (!spec.services.contains(service)) DeleteService(writes, spec.dataset, service);
    }
  }
  writes.Put(paths::BuildPath(paths::kSpecs, spec.dataset), Encode(spec));
  writes.Put(paths::BuildPath(paths::kRollouts, spec.dataset),
             Encode(CopyRolloutsWithMissingArtifacts(dataset, spec)));
  const char* const text = dataset.spec ? "changed the spec" : "created the dataset";
  writes.RecordEvents(spec.dataset, {{EventKind::kApply, attribution, text}});
}

ExitCode RunApply(const zk::SessionOptions& zookeeper, const std::string& spec_file,
                  bool insecure) {
  const Spec spec = ReadSpec(UserJson::Load(spec_file));
  BlockingClient client(zookeeper);
  client.SetPendingSpec(spec);
  client.Subscribe(paths::kLocks, 1);
  for (const ZnodeKind& kind : GetZnodeKinds()) {
    if (kind.precreated == Precreated::kNothing || kind.root == paths::kLocks) continue;
    const bool needs_children =
        kind.precreated == Precreated::kServices || kind.root == paths::kGateways;
    client.Subscribe(paths::BuildPath(kind.root, spec.dataset),
                     needs_children ? kind.depth - 1 : 0);
  }

  // The dry run rejects an invalid change before any znode is created.
  Transaction dry_run(client.Synchronize());
  AddApplyWrites(dry_run, spec, {});
  const bool existed = dry_run.Find(paths::BuildPath(paths::kSpecs, spec.dataset));
  if (!dry_run.empty()) {
    if (!existed && !insecure) RequireProtectionForFirstDataset(client);
    for (const ZnodeKind& kind : GetZnodeKinds()) {
      if (kind.precreated != Precreated::kNothing) client.CreatePath(kind.root);
    }
    while (client.CommitWithRetry([&](Transaction& writes) { CreateZnodeBatch(writes, spec); })) {
    }
  }
  CreateEmbeddedLeaderZnodes(client, spec);
  const bool changed = client.CommitWithRetry(
      [&](Transaction& writes) { AddApplyWrites(writes, spec, MakeUserAttribution()); });
  UpdateDatasetAcls(client, spec);
  RevokeAdoptionAclIfDue(client, spec.dataset);
  const char* const outcome = changed ? "changed" : "unchanged";
  Print(fmt::format("{}: {}, with {} ({})\n", spec.dataset, existed ? outcome : "created",
                    FormatCount(spec.services.size(), "service"),
                    FormatTruncatedList(SortCallersFirst(spec))));
  return ExitCode::kSuccess;
}

}  // namespace lockstep
