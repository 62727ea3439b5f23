// The control loop of a coordinator, and of the embedded leader (an agent) of a dataset in queue
// order. It joins the election and, while it leads, mirrors, reconciles and writes. All durable
// state is in ZooKeeper, so a new leader resumes where the last one stopped. Runs on the thread of
// its Loop. A failed write is decided again from fresh state, with backoff if it keeps failing.
//
// A pass reconciles only the datasets in the work queue, so every input of ReconcileDataset must
// enqueue the dataset when it changes:
//   its znodes, overlapping datasets, locks   FleetMirror::TakeChangedDatasets
//   the clock                                 DatasetContext::timer
//   an extension's state                      LeaderContext::request_pass
//   the assessment of live traffic            AnalysisMonitor
//   the result of a write, the backoff        OnWritten
//   the slot mirror becoming current          stale_slot_datasets_
//   an election win, a standby with --check   EnqueueAllDatasets
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "common/controller/analysis_monitor.h"
#include "common/controller/reconcile.h"
#include "common/storage/fleet_mirror.h"
#include "common/storage/write_backoff.h"
#include "common/zookeeper/election.h"

namespace lockstep {

// The dependencies of a LeaderExtension. They remain valid for the extension's lifetime.
struct LeaderContext {
  std::string dataset;
  const FleetMirror& mirror;
  zk::Election& election;
  Task request_pass;  // Enqueues `dataset`.
};

// Runs hooks and timers for one dataset. Owned by Leader, and destroyed when leadership changes.
class LeaderExtension {
 public:
  virtual ~LeaderExtension() = default;

  virtual void BeforeDecision(const Dataset& stored, CheckState& checks) = 0;
  virtual void AfterDecision(DatasetUpdate& desired) = 0;
};

using LeaderExtensionFactory =
    std::function<std::unique_ptr<LeaderExtension>(const LeaderContext&)>;

// Whether a coordinator has --check, --no-check or neither.
enum class CheckMode { kUnset, kEnabled, kDisabled };

struct ElectionOptions {
  std::string id;       // The owner name in the election znode.
  std::string name;     // The name that `lockstep status` shows.
  std::string dataset;  // Empty for a coordinator, which leads every dataset not in queue order.
  CheckMode check_mode = CheckMode::kUnset;
};

class Leader {
 public:
  Leader(Loop& loop, zk::Client& client, ElectionOptions options,
         LeaderExtensionFactory make_extension = nullptr);

  [[nodiscard]] bool is_leader() const { return election_.is_leader(); }

 private:
  struct DatasetContext {
    LeaderMemory memory;
    std::unique_ptr<LeaderExtension> extension;
    std::unique_ptr<AnalysisMonitor> analysis;
    WriteBackoff backoff;
    std::string last_warning;
    Subscription timer;
  };

  void OnElection(bool elected);
  void SubscribeToDatasets();
  void SubscribeToOverlappingDatasets(const std::string& name);
  [[nodiscard]] bool IsResponsibleFor(const std::string& name, const Dataset& dataset) const;
  void EnqueueDataset(const std::string& name);
  void EnqueueAllDatasets();
  void EnqueueChangedDatasets();
  void RunPass();
  void ReconcileDataset(const std::string& name, const Dataset& dataset);
  void OnWritten(const std::string& name, const zk::Reply& reply);
  void WarnOnce(const std::string& name, const std::string& message);

  Loop& loop_;
  zk::Client& client_;
  const ElectionOptions options_;
  const LeaderExtensionFactory make_extension_;
  CoalescedTask wakeup_;
  // These batch the reads of /updating and /locks. Each swap changes both twice, and the node
  // record already has the slot's state.
  zk::Batcher slot_batcher_;
  zk::Batcher lock_batcher_;
  FleetMirror mirror_;
  zk::Election election_;
  std::map<std::string, DatasetContext> datasets_;
  std::set<std::string> work_queue_;
  std::set<std::string> stale_slot_datasets_;  // Reconciled with SlotMirrorState::kStale.
  bool standby_has_check_ = false;
  std::string
      last_written_dataset_;  // The next pass starts after this dataset, for round-robin order.
  std::set<std::string> pending_writes_;  // By dataset. The next pass waits for them.
  Lifetime lifetime_;
};

}  // namespace lockstep
