#include "common/controller/leader.h"

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "common/controller/changes.h"
#include "common/controller/snapshot_reduction.h"
#include "common/runtime/log.h"
#include "common/storage/paths.h"

namespace lockstep {
namespace {

constexpr Duration kSlotBatchInterval = std::chrono::seconds(1);
constexpr Duration kLockBatchInterval(100);

// The prefix of the election znode's name for a coordinator that has --check.
constexpr const char* kCheckerPrefix = "check.";

std::string GetElectionOwner(const ElectionOptions& options) {
  return (options.check_mode == CheckMode::kEnabled ? kCheckerPrefix : "") + options.id;
}

}  // namespace

Leader::Leader(Loop& loop, zk::Client& client, ElectionOptions options,
               LeaderExtensionFactory make_extension)
    : loop_(loop),
      client_(client),
      options_(std::move(options)),
      make_extension_(std::move(make_extension)),
      wakeup_(loop, [this] { RunPass(); }),
      slot_batcher_(loop, kSlotBatchInterval),
      lock_batcher_(loop, kLockBatchInterval),
      mirror_(client, [this] { wakeup_.Schedule(); }),
      election_(loop, client, paths::GetElectionPath(options_.dataset), GetElectionOwner(options_),
                options_.name, [this](bool is_leader) { OnElection(is_leader); }) {
  // A standby coordinator keeps its mirror current, so that it can take over a large fleet at once.
  // A standby embedded leader does not, since every agent is one.
  if (options_.dataset.empty()) SubscribeToDatasets();
}

void Leader::OnElection(bool elected) {
  log::Info({.dataset = options_.dataset}, "{}{}", elected ? "" : "no longer ",
            options_.dataset.empty() ? "leading" : "steward of " + options_.dataset);
  datasets_.clear();
  if (!elected) return;
  SubscribeToDatasets();
  EnqueueAllDatasets();
  wakeup_.Schedule();
}

void Leader::SubscribeToDatasets() {
  using LeafMode = zk::Mirror::LeafMode;
  zk::Mirror& znodes = mirror_.znodes();
  const auto subscribe = [&](std::string_view root, int depth,
                             LeafMode leaf_mode = LeafMode::kDataOnly,
                             zk::Batcher* batcher = nullptr) {
    if (options_.dataset.empty())
      return znodes.Subscribe(std::string(root), depth + 1, leaf_mode, batcher);
    znodes.Subscribe(paths::BuildPath(root, options_.dataset), depth, leaf_mode, batcher);
  };
  for (const auto root :
       {paths::kSplits, paths::kSlotQuotas, paths::kUpdated, paths::kHistory, paths::kNotified}) {
    subscribe(root, 0);
  }
  for (const auto root : {paths::kNodes, paths::kPresence, paths::kRoutes}) subscribe(root, 2);
  subscribe(paths::kUpdating, 2, LeafMode::kDataOnly, &slot_batcher_);
  subscribe(paths::kGateways, 1);
  subscribe(paths::kVersionLabels, 1, LeafMode::kChildNames);
  subscribe(paths::kTimings, 0, LeafMode::kChildNames);
  if (options_.dataset.empty())
    znodes.Subscribe(paths::GetElectionPath(""), 0, LeafMode::kChildNames);
  znodes.Subscribe(std::string(paths::kSpecs), 1);
  znodes.Subscribe(std::string(paths::kRollouts), 1);
}

// Subscribes to the locks and node records that affect the budgets of `name`, if we lead it.
void Leader::SubscribeToOverlappingDatasets(const std::string& name) {
  const Dataset& dataset = mirror_.dataset(name);
  if (!IsResponsibleFor(name, dataset)) return;
  for (const auto& [service, unused] : dataset.spec->services) {
    mirror_.znodes().Subscribe(paths::BuildPath(paths::kLocks, service), 0,
                               zk::Mirror::LeafMode::kChildNames, &lock_batcher_);
    if (!dataset.spec->queue_order) continue;
    for (const std::string& other : mirror_.ListOverlappingDatasets(name)) {
      mirror_.znodes().Subscribe(paths::BuildPath(paths::kNodes, other, service), 1);
    }
  }
}

bool Leader::IsResponsibleFor(const std::string& name, const Dataset& dataset) const {
  return dataset.spec && options_.dataset == (dataset.spec->queue_order ? name : "");
}

void Leader::EnqueueDataset(const std::string& name) {
  work_queue_.insert(name);
  wakeup_.Schedule();
}

void Leader::EnqueueAllDatasets() { work_queue_.insert_range(std::views::keys(mirror_.fleet())); }

void Leader::EnqueueChangedDatasets() {
  work_queue_.insert_range(mirror_.TakeChangedDatasets());
  if (slot_batcher_.is_idle()) work_queue_.insert_range(std::exchange(stale_slot_datasets_, {}));
  const bool has_check = std::ranges::any_of(
      mirror_.znodes().GetChildren(paths::GetElectionPath("")),
      [](const std::string& owner) { return owner.starts_with(kCheckerPrefix); });
  if (std::exchange(standby_has_check_, has_check) != has_check) EnqueueAllDatasets();
}

// Each early return keeps the queue. An election, a write's reply or a synchronization follows it
// and schedules another pass.
void Leader::RunPass() {
  if (!election_.is_leader() || !pending_writes_.empty() || !mirror_.znodes().is_synchronized())
    return;
  EnqueueChangedDatasets();
  for (const std::string& name : work_queue_) SubscribeToOverlappingDatasets(name);
  if (!mirror_.znodes().is_synchronized()) return;

  std::vector<std::string> names(std::from_range, std::exchange(work_queue_, {}));
  std::ranges::rotate(names, std::ranges::upper_bound(names, last_written_dataset_));
  for (const std::string& name : names) {
    try {
      ReconcileDataset(name, mirror_.dataset(name));
    } catch (const std::exception& error) {
      // Inconsistent records in one dataset must not stop the others. The next pass retries it.
      WarnOnce(name, fmt::format("cannot reconcile the dataset: {}", error.what()));
      work_queue_.insert(name);
    }
  }
}

void Leader::ReconcileDataset(const std::string& name, const Dataset& dataset) {
  if (!options_.dataset.empty() && name != options_.dataset) return;
  if (!dataset.corrupt_znodes.empty()) {
    const auto& [path, reason] = *dataset.corrupt_znodes.begin();
    WarnOnce(name, fmt::format("cannot reconcile the dataset, because of {}: {}", path, reason));
    return;
  }
  DatasetContext& context = datasets_[name];
  if (!dataset.spec || context.backoff.is_delaying()) return;

  if (make_extension_ && !context.extension) {
    context.extension =
        make_extension_({name, mirror_, election_, [this, name] { EnqueueDataset(name); }});
  }
  CheckState checks{.standby_has_check = standby_has_check_,
                    .leader_has_no_check_flag = options_.check_mode == CheckMode::kDisabled};
  // Called before the check below, so that --notify also covers datasets in queue order.
  if (context.extension) context.extension->BeforeDecision(dataset, checks);
  if (context.analysis && !context.analysis->AppliesTo(dataset)) context.analysis = nullptr;
  if (!IsResponsibleFor(name, dataset)) {
    context.memory.timer_start_times.clear();
    return;
  }

  // A pending write of an overlapping dataset may use up the shared budget.
  const OverlappingDatasets overlapping = mirror_.GetOverlappingDatasets(name);
  if (std::ranges::any_of(overlapping.names,
                          [&](const auto& other) { return pending_writes_.contains(other); })) {
    work_queue_.insert(name);
    return;
  }

  if (!context.analysis && dataset.IsBeingAnalyzed()) {
    context.analysis = std::make_unique<AnalysisMonitor>(loop_, client_, dataset,
                                                         [this, name] { EnqueueDataset(name); });
  }
  const Instant now = loop_.Now();
  auto [desired, memory, deadline] =
      ReconcileReduced({dataset,
                        overlapping,
                        {now, loop_.WallTimeNow()},
                        context.memory,
                        checks,
                        context.analysis ? context.analysis->Update(dataset) : Assessment()});
  context.memory = std::move(memory);
  if (context.extension) context.extension->AfterDecision(desired);
  context.timer = nullptr;
  if (deadline) {
    context.timer = loop_.RunAfter(std::chrono::ceil<Duration>(*deadline - now),
                                   [this, name] { EnqueueDataset(name); });
  }

  const SlotMirrorState slot_mirror =
      slot_batcher_.is_idle() ? SlotMirrorState::kCurrent : SlotMirrorState::kStale;
  if (slot_mirror == SlotMirrorState::kStale) stale_slot_datasets_.insert(name);
  Changes changes = ComputeChanges(mirror_, slot_mirror, name, desired);
  if (changes.ops.empty()) return;
  if (pending_writes_.empty()) last_written_dataset_ = name;
  pending_writes_.insert(name);
  election_.Commit(
      std::move(changes.ops),
      lifetime_.Guard([this, name, lines = std::move(changes.lines)](const zk::Reply& reply) {
        if (reply.ok()) {
          for (const LogLine& line : lines) log::Info(line.subject, "{}", line.text);
        }
        OnWritten(name, reply);
      }));
}

void Leader::OnWritten(const std::string& name, const zk::Reply& reply) {
  pending_writes_.erase(name);
  // A slot's znode was edited manually, so it no longer matches the node record.
  if (!reply.ok() && reply.path.starts_with(paths::kUpdating)) slot_batcher_.Flush();
  EnqueueDataset(name);
  DatasetContext& context = datasets_[name];
  if (reply.ok()) context.last_warning.clear();
  if (context.backoff.RecordResult(loop_, !reply.ok(), [this, name] { EnqueueDataset(name); }))
    WarnOnce(name, fmt::format("cannot write {}: {}", reply.path, zk::DescribeCode(reply.code)));
}

void Leader::WarnOnce(const std::string& name, const std::string& message) {
  if (std::exchange(datasets_[name].last_warning, message) != message) {
    log::Warn({.dataset = name}, "{}", message);
  }
}

}  // namespace lockstep
