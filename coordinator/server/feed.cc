#include "coordinator/server/feed.h"

#include <array>
#include <ranges>

#include "common/base/error.h"
#include "common/storage/paths.h"
#include "common/storage/schema.h"
#include "coordinator/status/status_reader.h"

namespace lockstep {
namespace {

// Well below the request timeouts of the dashboard and of Prometheus.
constexpr Duration kSynchronizeTimeout = std::chrono::seconds(3);
constexpr size_t kMaxPendingTasks = 256;
constexpr Duration kMinSnapshotInterval = Duration(500);
// A rollout's time window can open without any znode change.
constexpr Duration kMaxSnapshotInterval = std::chrono::seconds(10);
// Each report changes every kReportInterval, and the tree need not show every value.
constexpr Duration kTreeStatisticsInterval = std::chrono::seconds(5);

}  // namespace

std::string_view ToString(ConnectionState state) {
  return std::array{"live", "loading", "lost"}.at(static_cast<size_t>(state));
}

Feed::Feed(AsioLoop& loop, const zk::SessionOptions& options)
    : loop_(loop),
      session_(loop, options),
      session_subscription_(session_.Subscribe([this](zk::Event event) {
        loaded_ = false;
        disconnected_ = event != zk::Event::kConnected;
        if (disconnected_) RunPendingTasks();
      })) {}

void Feed::RunWhenSynchronized(Task task) {
  if (znodes().is_synchronized() || disconnected_ || pending_tasks_.size() == kMaxPendingTasks)
    return task();
  if (pending_tasks_.empty())
    timeout_timer_ = loop_.RunAfter(kSynchronizeTimeout, [this] { RunPendingTasks(); });
  pending_tasks_.push_back(std::move(task));
}

ConnectionState Feed::connection_state() const {
  if (!session_.connected()) return ConnectionState::kDisconnected;
  return loaded_ ? ConnectionState::kLive : ConnectionState::kLoading;
}

void Feed::OnSynchronized() {
  loaded_ = true;
  RunPendingTasks();
}

void Feed::RunPendingTasks() {
  timeout_timer_ = nullptr;
  for (const Task& task : std::exchange(pending_tasks_, {})) task();
}

StatusFeed::StatusFeed(AsioLoop& loop, const zk::SessionOptions& options)
    : Feed(loop, options), mirror_(session_, [this] {
        changed_ = true;
        OnSynchronized();
      }) {
  SubscribeToStatus(mirror_, std::nullopt, ReadPurpose::kDisplay);
  mirror_.znodes().Subscribe(std::string(paths::kHistory), 1);
}

StatusSnapshot* StatusFeed::GetSnapshot() {
  if (connection_state() != ConnectionState::kLive) snapshot_.reset();
  const Instant now = loop_.Now();
  if (znodes().is_synchronized() &&
      (!snapshot_ ||
       now - snapshot_time_ >= (changed_ ? kMinSnapshotInterval : kMaxSnapshotInterval))) {
    snapshot_ = StatusSnapshot{ReadFleetStatus(mirror_, std::nullopt, loop_.WallTimeNow())};
    snapshot_time_ = loop_.Now();
    changed_ = false;
  }
  if (!snapshot_) return nullptr;
  snapshot_->is_current = znodes().is_synchronized() && !changed_;
  if (snapshot_->is_current) snapshot_->confirmed_at = now;
  return &*snapshot_;
}

const Panel& StatusFeed::GetHistoryPanel(const std::string& dataset) {
  auto& [cached_text, panel] = history_panels_[dataset];
  std::string stored_text = mirror_.GetText(paths::BuildPath(paths::kHistory, dataset));
  if (!panel.json.empty() && stored_text == cached_text) return panel;
  cached_text = std::move(stored_text);
  try {
    panel = BuildHistoryPanel(mirror_.DecodeHistory(dataset));
  } catch (const std::exception& error) {
    panel = BuildHistoryPanel({}, error.what());
  }
  return panel;
}

TreeFeed::TreeFeed(AsioLoop& loop, const zk::SessionOptions& options)
    : Feed(loop, options),
      statistics_batcher_(loop, kTreeStatisticsInterval),
      mirror_(session_, {[](const auto& /*path*/, auto* /*znode*/) {},
                         [this] {
                           SubscribeToRecordKinds();
                           if (mirror_.is_synchronized()) OnSynchronized();
                         }}) {
  for (const auto& [path, depth] : GetTopLevelZnodeDepths()) {
    if (path == paths::kRecordsRoot) {
      records_depth_ = depth;
      mirror_.Subscribe(path, 0, zk::Mirror::LeafMode::kChildNames);
    } else {
      mirror_.Subscribe(path, depth);
    }
  }
}

// A batcher applies to a whole subscription, so each child of /lockstep has its own.
void TreeFeed::SubscribeToRecordKinds() {
  for (const std::string& name : mirror_.GetChildren(std::string(paths::kRecordsRoot))) {
    const std::string path = paths::BuildPath(paths::kRecordsRoot, name);
    mirror_.Subscribe(path, records_depth_ - 1, zk::Mirror::LeafMode::kDataOnly,
                      path == paths::kStatistics ? &statistics_batcher_ : nullptr);
  }
}

TraceRecorder::TraceRecorder(AsioLoop& loop, const zk::SessionOptions& options)
    : loop_(loop),
      session_(loop, options),
      mirror_(session_, [this] { RecordSamples(); }),
      reports_(session_, {std::bind_front(&TraceRecorder::RecordReport, this), [] {}}),
      session_subscription_(session_.Subscribe([this](zk::Event event) {
        if (event == zk::Event::kConnected) connected_at_ = loop_.WallTimeNow();
        if (event != zk::Event::kDisconnected) return;
        for (auto& [name, trace] : capacity_traces_) trace.Add({.at = loop_.WallTimeNow()});
      })) {
  for (const auto root : {paths::kSpecs, paths::kRollouts, paths::kSplits}) {
    mirror_.znodes().Subscribe(std::string(root), 1);
  }
  reports_.Subscribe(std::string(paths::kStatistics), 2);
}

void TraceRecorder::OverrideStaleShares(const FleetStatus& status) {
  changed_datasets_.insert_range(std::views::keys(stale_shares_));
  stale_shares_.clear();
  for (const DatasetStatus& dataset : status.datasets) {
    if (dataset.capacity == 0 && dataset.state != DatasetState::kCorrupt) {
      stale_shares_[dataset.name] = mirror_.dataset(dataset.name).split.GetCapacityShares();
      changed_datasets_.insert(dataset.name);
    }
  }
  if (mirror_.znodes().is_synchronized()) RecordSamples();
}

const CapacityTrace& TraceRecorder::GetCapacityTrace(const std::string& dataset) const {
  static const CapacityTrace empty_trace;
  const auto found = capacity_traces_.find(dataset);
  return found == capacity_traces_.end() ? empty_trace : found->second;
}

const Panel& TraceRecorder::GetTrafficPanel(const std::string& dataset) {
  auto& [trace, panel] = traffic_by_dataset_[dataset];
  if (!panel) panel = BuildTrafficPanel(trace);
  return *panel;
}

void TraceRecorder::RecordReport(const std::string& path, const zk::Znode* znode) {
  const auto found = traffic_by_dataset_.find(GetDatasetName(path));
  // The parent of the reports has no data.
  if (!znode || znode->data.empty() || found == traffic_by_dataset_.end()) return;
  auto& [trace, panel] = found->second;
  try {
    trace.AddReport(path.substr(path.rfind('/') + 1), Decode<NodeStatistics>(znode->data),
                    loop_.WallTimeNow(), connected_at_);
    panel.reset();
  } catch (const Error&) {
    return;  // The analysis also ignores a report that it cannot decode.
  }
}

void TraceRecorder::RecordSamples() {
  changed_datasets_.insert_range(mirror_.TakeChangedDatasets());
  for (const std::string& name : std::exchange(changed_datasets_, {})) {
    const Dataset& dataset = mirror_.dataset(name);
    if (dataset.spec) {
      auto& [trace, panel] = traffic_by_dataset_[name];
      trace.UpdateRollout(dataset);
      panel.reset();
    } else {
      capacity_traces_.erase(name);
      traffic_by_dataset_.erase(name);
    }
    const auto stale = stale_shares_.find(name);
    if (stale != stale_shares_.end() && stale->second != dataset.split.GetCapacityShares())
      stale_shares_.erase(stale);
    // Zero capacity is not an outage until the first rollout has finished.
    if (!dataset.spec || dataset.rollouts.stable().empty()) continue;
    capacity_traces_[name].Add(
        {loop_.WallTimeNow(),
         stale_shares_.contains(name) ? VersionShares() : dataset.split.GetCapacityShares(),
         dataset.GetCapacityFloor()});
  }
}

}  // namespace lockstep
