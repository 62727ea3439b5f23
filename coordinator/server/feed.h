// The ZooKeeper mirrors behind the --http port. Each owns a session, so its reads never
// queue ahead of the leader's, and its watches end with it. Runs on the MonitorServer thread.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/storage/fleet_mirror.h"
#include "common/zookeeper/session.h"
#include "coordinator/dashboard/panels.h"

namespace lockstep {

enum class ConnectionState { kLive, kLoading, kDisconnected };
std::string_view ToString(ConnectionState state);

class Feed {
 public:
  virtual ~Feed() = default;

  // Runs `task`, possibly before returning, once the mirror is synchronized. Runs it earlier on a
  // disconnection, after kSynchronizeTimeout, or if kMaxPendingTasks are already waiting.
  void RunWhenSynchronized(Task task);

  [[nodiscard]] ConnectionState connection_state() const;
  [[nodiscard]] virtual const zk::Mirror& znodes() const = 0;

 protected:
  Feed(AsioLoop& loop, const zk::SessionOptions& options);

  // The mirror's listener must call it.
  void OnSynchronized();

  AsioLoop& loop_;
  zk::Session session_;

 private:
  void RunPendingTasks();

  bool loaded_ = false;        // Synchronized since the last connection.
  bool disconnected_ = false;  // A connection was established and then lost.
  std::vector<Task> pending_tasks_;
  Subscription timeout_timer_;
  Subscription session_subscription_;
};

// The fleet's status at one time. The panels rendered from it are shared by all requests.
struct StatusSnapshot {
  FleetStatus status;
  Instant confirmed_at;     // When it was last known to be current.
  bool is_current = false;  // As of the last GetSnapshot().
  std::optional<Panel> fleet_panel;
  std::map<std::string, std::map<std::string, Panel>> panels_by_dataset;
};

// Mirrors what `status` and `history` read, for every dataset, and caches the results.
class StatusFeed final : public Feed {
 public:
  StatusFeed(AsioLoop& loop, const zk::SessionOptions& options);

  // Null unless the connection state is kLive. Recomputed at most twice per second.
  StatusSnapshot* GetSnapshot();

  const Panel& GetHistoryPanel(const std::string& dataset);
  [[nodiscard]] const zk::Mirror& znodes() const override { return mirror_.znodes(); }

 private:
  FleetMirror mirror_;
  bool changed_ = false;
  Instant snapshot_time_;
  std::optional<StatusSnapshot> snapshot_;
  // By dataset, with the znode value that each panel was rendered from.
  std::map<std::string, std::pair<std::string, Panel>> history_panels_;
};

// Mirrors all of Lockstep's znodes, so that browsing them sends no requests to ZooKeeper.
class TreeFeed final : public Feed {
 public:
  TreeFeed(AsioLoop& loop, const zk::SessionOptions& options);

  [[nodiscard]] const zk::Mirror& znodes() const override { return mirror_; }

 private:
  void SubscribeToRecordKinds();

  int records_depth_ = 0;  // The number of levels below /lockstep.
  zk::Batcher statistics_batcher_;
  zk::Mirror mirror_;
};

// Creates a feed on first use, and destroys it after `idle_timeout` without use.
template <typename FeedType>
class OnDemandFeed {
 public:
  OnDemandFeed(AsioLoop& loop, const zk::SessionOptions& options, Duration idle_timeout)
      : loop_(loop), options_(options), idle_timeout_(idle_timeout) {}

  FeedType& GetOrCreate() {
    if (!feed_) feed_.emplace(loop_, options_);
    idle_timer_ = loop_.RunAfter(idle_timeout_, [this] { feed_.reset(); });
    return *feed_;
  }

 private:
  AsioLoop& loop_;
  const zk::SessionOptions& options_;
  const Duration idle_timeout_;
  std::optional<FeedType> feed_;
  Subscription idle_timer_;
};

// Records each dataset's capacity and traffic continuously, so that the dashboard's charts have a
// history when it is opened. Reads the shares that the leader publishes for gateways and the
// reports of the sampled nodes, so its cost does not depend on the number of nodes.
class TraceRecorder {
 public:
  TraceRecorder(AsioLoop& loop, const zk::SessionOptions& options);

  // The published shares are stale without a leader, and include absent nodes if no others serve.
  // So where `status` reports zero capacity, it overrides them.
  void OverrideStaleShares(const FleetStatus& status);

  [[nodiscard]] const CapacityTrace& GetCapacityTrace(const std::string& dataset) const;

  // Cached until the trace changes.
  const Panel& GetTrafficPanel(const std::string& dataset);

 private:
  struct RecordedTraffic {
    TrafficTrace trace;
    std::optional<Panel> panel;
  };

  void RecordSamples();
  void RecordReport(const std::string& path, const zk::Znode* znode);

  AsioLoop& loop_;
  zk::Session session_;
  FleetMirror mirror_;
  zk::Mirror reports_;  // Not in `mirror_`, so that a report does not call RecordSamples.
  WallTime connected_at_;
  std::map<std::string, CapacityTrace> capacity_traces_;
  std::map<std::string, RecordedTraffic> traffic_by_dataset_;
  // By dataset: published shares that a status has shown to be wrong.
  std::map<std::string, VersionShares> stale_shares_;
  std::set<std::string> changed_datasets_;  // Those that RecordSamples must visit.
  Subscription session_subscription_;
};

}  // namespace lockstep
