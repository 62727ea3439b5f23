// Fetches and verifies the target version while the node still serves, and removes old versions.
// Runs one Store operation at a time. Owned by the Swapper; use it on its loop only.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "agent/swap/node_hooks.h"
#include "agent/swap/swap_decisions.h"

namespace lockstep {

class Stager {
 public:
  // Receives the version, and the failure if staging failed.
  using OnStaged = std::function<void(const std::string& version, std::optional<Failure>)>;
  Stager(Loop& loop, Store& store, NodeHooks& hooks, Task wake, OnStaged on_staged);

  // `needs_staging` requires `assignment.artifact`. Unless `may_clean_up`, old versions are removed
  // only to free space for staging.
  void Advance(const Assignment& assignment, const LocalState& local, bool needs_staging,
               bool may_clean_up);

  // Starts a check of the slot's staged version, unless a recent check has passed. Returns whether
  // the swap must wait. `is_imminent` means that the slot would start, or `current` would be
  // switched, now. Calls `on_corrupt` if the check fails; the version is then no longer staged.
  bool CheckIntegrityBeforeSwap(const Assignment& assignment, bool is_imminent,
                                const Task& on_corrupt);
  void InvalidateIntegrityCheck();

  // Schedules retries, with backoff, of a fetch that failed outside a rollout. Returns whether a
  // retry is due or under way.
  bool UpdateRetry(const Assignment& assignment);

  // Whether the last staging found the version intact on the disk.
  [[nodiscard]] bool was_unchanged() const { return was_unchanged_; }

  // Keeps the fetched data for the next attempt.
  void Cancel();

  [[nodiscard]] bool is_idle() const { return state_ == State::kIdle; }

  // For the history; empty if idle.
  [[nodiscard]] std::string_view phase() const;

  // The version for which it holds or needs a fetch permit under max_fetching, or empty.
  [[nodiscard]] std::string fetching_version() const;

  [[nodiscard]] bool has_peer_transfer() const { return peer_transfer_.has_value(); }

  // Returns what the last staging fetched, and zero if it is called again.
  FetchedBytes TakeFetchedBytes();

  // nullopt for a fetch without peers that ends within a second, which therefore causes no
  // ZooKeeper write.
  [[nodiscard]] const std::optional<FetchProgress>& fetch_status() const { return fetch_status_; }

 private:
  // kChecking looks for a local copy, or installs the fetch hook's output.
  enum class State { kIdle, kChecking, kQueued, kFetching, kRunningHook, kDiskFull, kVerifying };

  // A fetch through peers, from when it is queued until its transfer ends.
  struct PeerTransfer {
    Subscription fetch;
    Subscription plan_timer;  // Null once the fetch may start without a plan.
    bool has_upstreams = false;
  };

  // Returns whether a queued fetch may start.
  bool ApplyPeerPlan(const NodeRecord& record, bool has_permit);
  void BeginPeerTransfer();
  void SetFetchStatus(FetchProgress status, bool needs_origin = false);
  void KeepVersionsInUse(std::vector<std::string>& removable);
  bool StartCleanup(const Assignment& assignment, const LocalState& local, bool needs_staging);
  Coroutine<> StageVersion(bool may_use_local_copy, Duration fetch_timeout);
  Coroutine<> WaitForFreeSpace(StageResult result);
  Coroutine<> ReportProgress();
  Coroutine<> CheckStagedVersion(Artifact artifact, Task on_corrupt);
  AwaitCallback<StageResult> RunOperation(StageOperation operation, const Artifact& artifact);
  void EnterState(State state);
  void Finish(std::optional<Failure> failure);
  [[nodiscard]] FetchedBytes GetFetchedBytes() const {
    return store_.GetFetchedBytes() - earlier_fetched_bytes_;
  }
  [[nodiscard]] bool is_fetching() const {
    return state_ == State::kFetching || state_ == State::kRunningHook;
  }
  [[nodiscard]] log::Subject log_subject() const { return hooks_.name().MakeLogSubject(version_); }

  Loop& loop_;
  Store& store_;
  NodeHooks& hooks_;
  const Task wake_;
  const OnStaged on_staged_;

  State state_ = State::kIdle;
  bool store_busy_ = false;
  std::string version_;
  std::string loaded_version_;
  Artifact artifact_;
  Instant start_time_;
  int disk_full_count_ = 0;
  bool was_unchanged_ = false;
  std::optional<Instant> integrity_check_expiry_;  // Set once a check has passed.
  int corruption_count_ = 0;  // Of `version_`, since its last check that passed.
  std::optional<FetchProgress> fetch_status_;
  std::optional<std::pair<RetentionPolicy, std::string>> last_cleanup_inputs_;
  Subscription cleanup_timer_;
  std::optional<PeerTransfer> peer_transfer_;
  FetchedBytes earlier_fetched_bytes_;
  Duration retry_delay_{};
  std::optional<Instant> retry_start_time_;
  Subscription retry_timer_;
  Task start_fetch_;  // Resumes `staging_` in State::kQueued.
  Coroutine<> staging_;
  Coroutine<> progress_reports_;
  Coroutine<> check_;
};

}  // namespace lockstep
