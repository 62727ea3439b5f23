#include "agent/swap/stager.h"

#include <algorithm>

#include "common/artifact/location.h"
#include "common/base/text.h"
#include "common/runtime/log.h"
#include "common/scheduler/transfer_forest.h"

namespace lockstep {
namespace {

// Each report costs a write and a leader pass, so the interval grows with the fetch's duration.
constexpr Duration kMinReportInterval = std::chrono::seconds(1);
constexpr Duration kMaxReportInterval = std::chrono::seconds(10);

constexpr Duration kFreeSpacePollInterval(500);

constexpr Duration kMinIntegrityCheckValidity = std::chrono::seconds(1);

// The reported free space may be inaccurate, as under a quota, so retry after this time anyway.
constexpr Duration kMaxFreeSpaceWait = std::chrono::minutes(1);

constexpr Duration kFirstRetryDelay = std::chrono::seconds(2);
constexpr Duration kMaxRetryDelay = std::chrono::minutes(1);

// Without a leader that assigns peers, a fetch reads the origin after this time.
constexpr Duration kPeerPlanTimeout = std::chrono::seconds(10);

// Well within the time after which an alert reports that a rollout makes no progress.
constexpr Duration kMaxPeerReportInterval = std::chrono::minutes(5);

// Between attempts to remove a version that peers are fetching.
constexpr Duration kCleanupRetryInterval = std::chrono::seconds(2);

// Nodes that read from peers advance together, so each reports only what is significant. Its number
// of ZooKeeper writes then does not depend on the size of the data.
bool IsSignificantChange(const FetchProgress& reported, const FetchProgress& status) {
  constexpr uint64_t kReportsPerStage = 4;
  const auto get_step = [](const FetchProgress& fetch) {
    return fetch.done_bytes / (fetch.total_bytes / kReportsPerStage + 1);
  };
  const auto [low_rate, high_rate] =
      std::minmax(reported.bytes_per_second, status.bytes_per_second);
  return reported.stage != status.stage || reported.last_error != status.last_error ||
         reported.peer_request != status.peer_request || get_step(reported) != get_step(status) ||
         high_rate > 2 * low_rate;
}

}  // namespace

Stager::Stager(Loop& loop, Store& store, NodeHooks& hooks, Task wake, OnStaged on_staged)
    : loop_(loop),
      store_(store),
      hooks_(hooks),
      wake_(std::move(wake)),
      on_staged_(std::move(on_staged)) {}

void Stager::Advance(const Assignment& assignment, const LocalState& local, bool needs_staging,
                     bool may_clean_up) {
  const bool is_waiting = state_ == State::kQueued || state_ == State::kDiskFull;
  const bool has_permit = !assignment.needs_fetch_permit ||
                          assignment.record.fetch_permit == version_ ||
                          (artifact_.source.empty() && !hooks_.HasHook(Hook::kFetch));
  // A version may be published again with another source, typically because the first is gone.
  const bool has_artifact_changed =
      (is_waiting || is_fetching()) && assignment.artifact && *assignment.artifact != artifact_;
  // A fetch through peers continues without a permit, but does not read the origin.
  const bool has_lost_permit = is_fetching() && !has_permit && !peer_transfer_;
  if ((is_waiting && !needs_staging) || has_lost_permit || has_artifact_changed) Cancel();
  const bool may_start = ApplyPeerPlan(assignment.record, has_permit);
  if (store_busy_ || ((is_idle() || is_waiting) && (needs_staging || may_clean_up) &&
                      StartCleanup(assignment, local, needs_staging)))
    return;

  loaded_version_ = local.version;
  if (is_idle() && needs_staging) {
    if (std::exchange(version_, assignment.target) != assignment.target) corruption_count_ = 0;
    artifact_ = assignment.artifact.value();
    start_time_ = loop_.Now();
    earlier_fetched_bytes_ = store_.GetFetchedBytes();
    disk_full_count_ = 0;
    log::Info(log_subject(), "fetching {} ({}, {})", version_,
              FormatCount(artifact_.file_count, "file"), FormatBytes(artifact_.total_bytes));
    // Without a digest, the fetch hook's earlier output is trusted only if its rollout finished.
    const bool may_use_local_copy = !artifact_.source.empty() || !hooks_.HasHook(Hook::kFetch) ||
                                    (assignment.retention.required.contains(version_) &&
                                     !local.is_foreign && corruption_count_ == 0);
    staging_.Start(StageVersion(may_use_local_copy, assignment.fetch_timeout));
  } else if (state_ == State::kQueued && may_start) {
    std::exchange(start_fetch_, nullptr)();
  } else if (state_ == State::kQueued) {
    SetFetchStatus(
        {.stage = FetchStage::kQueued,
         .last_error = disk_full_count_ > 0 ? "the disk was full" : ""},
        /*needs_origin=*/assignment.record.FindPeerPlan(MakePartId(artifact_)) != nullptr);
  }
}

void Stager::BeginPeerTransfer() {
  PeerExchange* const exchange = store_.peer_exchange();
  if (!exchange || artifact_.source.empty() || hooks_.HasHook(Hook::kFetch)) return;
  PeerTransfer& transfer = peer_transfer_.emplace(PeerTransfer());
  transfer.fetch = exchange->BeginFetch(version_, artifact_);
  transfer.plan_timer = loop_.RunAfter(kPeerPlanTimeout, [this, &transfer] {
    transfer.plan_timer = nullptr;
    wake_();
  });
}

bool Stager::ApplyPeerPlan(const NodeRecord& record, bool has_permit) {
  if (!peer_transfer_) return has_permit;
  const PeerPlan* const plan = record.FindPeerPlan(MakePartId(artifact_));
  store_.peer_exchange()->SetPlan(plan, has_permit);
  // Otherwise the leader would grant a permit, and this node release it, until the next report.
  if (state_ == State::kFetching && fetch_status_ && fetch_status_->is_awaiting_permit() &&
      store_.peer_exchange()->HasUsablePeer())
    SetFetchStatus(store_.GetProgress());
  if (plan) {
    peer_transfer_->plan_timer = nullptr;
    peer_transfer_->has_upstreams = !plan->upstreams.empty();
  }
  return peer_transfer_->has_upstreams || (has_permit && !peer_transfer_->plan_timer);
}

void Stager::SetFetchStatus(FetchProgress status, bool needs_origin) {
  status.version = version_;
  status.fetched = GetFetchedBytes();
  if (peer_transfer_)
    status.peer_request = {MakePartId(artifact_), GetMaxChainLength(artifact_), needs_origin,
                           store_.peer_exchange()->ListBypassedAddresses()};
  fetch_status_ = std::move(status);
}

bool Stager::CheckIntegrityBeforeSwap(const Assignment& assignment, bool is_imminent,
                                      const Task& on_corrupt) {
  if (integrity_check_expiry_ && (!is_imminent || loop_.Now() < *integrity_check_expiry_))
    return false;
  if (store_busy_ || !assignment.artifact) return true;
  check_.Start(CheckStagedVersion(*assignment.artifact, on_corrupt));
  return true;
}

Coroutine<> Stager::CheckStagedVersion(Artifact artifact, Task on_corrupt) {
  const Instant start = loop_.Now();
  const StageResult result = co_await RunOperation(StageOperation::kPrepareSwap, artifact);
  const Instant now = loop_.Now();
  if (result.outcome == StageResult::Outcome::kDone) {
    corruption_count_ = 0;
    // Limits the cost of repeated checks to 5% of the elapsed time.
    integrity_check_expiry_ =
        now + std::max<Instant::duration>(kMinIntegrityCheckValidity, 20 * (now - start));
    co_return;
  }
  integrity_check_expiry_.reset();
  log::Warn(log_subject(), "{} has changed since it was verified", version_);
  on_corrupt();
  if (++corruption_count_ < 2) co_return;
  corruption_count_ = 0;
  Finish(Failure{.message = fmt::format(
                     "{} was changed twice after it had been verified; the verify hook and other "
                     "programs must not alter its files",
                     store_.GetVersionPath(version_))});
}

void Stager::InvalidateIntegrityCheck() {
  integrity_check_expiry_.reset();
  check_ = {};
}

bool Stager::UpdateRetry(const Assignment& assignment) {
  const std::optional<Failure>& failure = assignment.record.failure;
  if (!failure || !failure->retryable || failure->version != assignment.target ||
      !assignment.rollout_id.empty()) {
    retry_delay_ = kFirstRetryDelay;
    retry_start_time_.reset();
    retry_timer_ = nullptr;
  } else if (!retry_start_time_ && !retry_timer_) {
    retry_timer_ = loop_.RunAfter(std::max(retry_delay_, kFirstRetryDelay), [this] {
      retry_timer_ = nullptr;
      retry_start_time_ = loop_.Now();
      wake_();
    });
  }
  return retry_start_time_.has_value();
}

// Returns true if it has started a Store operation.
bool Stager::StartCleanup(const Assignment& assignment, const LocalState& local,
                          bool needs_staging) {
  // Freeing many blocks slows each flush that a swap waits for.
  if (assignment.record.slot && !needs_staging) return false;
  const std::pair cleanup_inputs(assignment.retention, local.version + " " + local.standby.version +
                                                           (local.dirty ? " dirty" : ""));
  // The previous agent process may have left files.
  const bool is_first_cleanup = !last_cleanup_inputs_;
  if (std::exchange(last_cleanup_inputs_, cleanup_inputs) == cleanup_inputs) return false;
  std::vector<std::string> removable =
      SelectVersionsToRemove(store_.ListVersions(), assignment.retention, local);
  KeepVersionsInUse(removable);
  if (needs_staging && removable.empty() && !is_first_cleanup) return false;
  if (!removable.empty())
    log::Info(hooks_.name().MakeLogSubject(local.version), "removing {}",
              FormatTruncatedList(removable));
  store_busy_ = true;
  store_.RemoveOldVersions(std::move(removable), local.Holds(assignment.target), [this] {
    store_busy_ = false;
    wake_();
  });
  return true;
}

void Stager::KeepVersionsInUse(std::vector<std::string>& removable) {
  PeerExchange* const exchange = store_.peer_exchange();
  if (!exchange) return;
  const auto is_in_use = [&](const std::string& version) {
    return !exchange->ReleaseVersion(version);
  };
  std::erase(removable, store_.GetCurrentVersion());
  if (std::erase_if(removable, is_in_use) == 0) return;
  cleanup_timer_ = loop_.RunAfter(kCleanupRetryInterval, [this] {
    last_cleanup_inputs_.emplace();
    wake_();
  });
}

FetchedBytes Stager::TakeFetchedBytes() {
  const FetchedBytes fetched = GetFetchedBytes();
  earlier_fetched_bytes_ += fetched;
  return fetched;
}

void Stager::Cancel() {
  store_.CancelStage();
  EnterState(State::kIdle);
}

std::string_view Stager::phase() const {
  return is_idle() ? "" : state_ == State::kVerifying ? "verify" : "fetch";
}

std::string Stager::fetching_version() const {
  if (peer_transfer_ && store_.peer_exchange()->HasUsablePeer()) return "";
  return state_ == State::kQueued || is_fetching() ? version_ : "";
}

// State::kIdle cancels the staging.
void Stager::EnterState(State state) {
  state_ = state;
  progress_reports_ = {};
  if (state != State::kQueued && state != State::kFetching) peer_transfer_.reset();
  if (state == State::kIdle) staging_ = {};
  if (state == State::kIdle || state == State::kVerifying) return fetch_status_.reset();
  if (state == State::kQueued || state == State::kDiskFull) return;
  if (fetch_status_ || peer_transfer_)
    SetFetchStatus(
        {.stage = state == State::kRunningHook ? FetchStage::kHook : FetchStage::kChecking});
  progress_reports_.Start(ReportProgress());
}

Coroutine<> Stager::ReportProgress() {
  FetchProgress previous;
  Instant last_change_time = loop_.Now();
  for (Duration interval = kMinReportInterval;;) {
    const Instant last_report_time = loop_.Now();
    co_await Sleep(loop_, interval);
    FetchProgress status = state_ == State::kRunningHook ? FetchProgress{.stage = FetchStage::kHook}
                                                         : store_.GetProgress();
    const bool same_stage =
        previous.stage == status.stage && previous.done_bytes <= status.done_bytes;
    const std::chrono::duration<double> elapsed = loop_.Now() - last_report_time;
    status.bytes_per_second = static_cast<uint64_t>(
        static_cast<double>(status.done_bytes - (same_stage ? previous.done_bytes : 0)) /
        elapsed.count());
    if (!status.last_error.empty() && previous.last_error.empty())
      log::Warn(log_subject(), "{}; trying again", status.last_error);
    previous = status;
    const std::optional<FetchProgress> reported = fetch_status_;
    SetFetchStatus(status, /*needs_origin=*/status.stage == FetchStage::kQueued);
    if (reported && peer_transfer_ && peer_transfer_->has_upstreams &&
        loop_.Now() < last_change_time + kMaxPeerReportInterval &&
        !IsSignificantChange(*reported, fetch_status_.value())) {
      fetch_status_ = reported;
    } else {
      last_change_time = loop_.Now();
    }
    interval = std::clamp(std::chrono::floor<Duration>(loop_.Now() - start_time_) / 10,
                          kMinReportInterval, kMaxReportInterval);
    wake_();
  }
}

// The Store stays busy until the operation ends, even if the awaiting coroutine is cancelled.
AwaitCallback<StageResult> Stager::RunOperation(StageOperation operation,
                                                const Artifact& artifact) {
  return AwaitCallback<StageResult>([this, operation, &artifact](const auto& resume) {
    store_busy_ = true;
    store_.Stage(version_, artifact, operation, [this, resume](const StageResult& result) {
      store_busy_ = false;
      resume(result);
      wake_();
    });
    return nullptr;
  });
}

Coroutine<> Stager::StageVersion(bool may_use_local_copy, Duration fetch_timeout) {
  using enum StageResult::Outcome;
  using enum StageOperation;
  StageResult result;
  do {
    result = {.outcome = kNotFound};
    if (may_use_local_copy) {
      EnterState(State::kChecking);
      result = co_await RunOperation(kFindLocal, artifact_);
    }
    if (result.outcome == kNotFound) {
      BeginPeerTransfer();
      EnterState(State::kQueued);
      wake_();
      co_await AwaitCallback<>([this](Task resume) {
        start_fetch_ = std::move(resume);
        return nullptr;
      });
      EnterState(State::kFetching);
      const StageOperation operation = hooks_.HasHook(Hook::kFetch) ? kPrepareHookOutput : kFetch;
      result = co_await RunOperation(operation, artifact_);
    }
    while (result.outcome == kNotFound) {
      EnterState(State::kRunningHook);
      NodeHooks::HookContext context{version_, loaded_version_, store_.GetHookOutputPath(),
                                     artifact_.source};
      if (artifact_.source_type != SourceType::kArchive && !artifact_.source.empty())
        context.source = JoinLocation(artifact_.source, artifact_.subdirectory);
      const HookResult hook = co_await hooks_.CallHook(Hook::kFetch, context, fetch_timeout);
      if (!hook.error_message.empty()) {
        co_return Finish(Failure{.message = "the fetch hook " + hook.error_message,
                                 .output = hook.output,
                                 .retryable = true});
      }
      EnterState(State::kChecking);
      result = co_await RunOperation(kInstallHookOutput, artifact_);
    }
    if (result.outcome == kDiskFull) co_await WaitForFreeSpace(result);
  } while (result.outcome == kDiskFull);

  if (result.outcome == kFailed) {
    co_return Finish(Failure{
        .message = fmt::format("cannot fetch {0}: {1}. If its data is elsewhere now, run "
                               "`lockstep rollout {2} --version {0} --from SOURCE`, or for a "
                               "rollback `lockstep rollback {2} --to {0} --from SOURCE`",
                               version_, result.error_message, hooks_.name().dataset),
        .retryable = true});
  }
  was_unchanged_ = result.is_unchanged;
  if (result.bytes > 0) {
    const FetchedBytes fetched = GetFetchedBytes();
    log::Info(
        log_subject(), "has {} after {}, with {}", version_,
        FormatElapsed(std::chrono::floor<Duration>(loop_.Now() - start_time_)),
        fetched.from_peers > 0 ? fetched.text() : FormatBytes(result.bytes) + " from the source");
  }
  EnterState(State::kVerifying);
  const NodeHooks::HookContext context{version_, loaded_version_, store_.GetVersionPath(version_)};
  const HookResult hook =
      co_await hooks_.CallHook(Hook::kVerify, context, hooks_.settings().timeout);
  if (hook.error_message.empty()) co_return Finish(std::nullopt);
  Finish(Failure{.message = "the verify hook " + hook.error_message, .output = hook.output});
}

Coroutine<> Stager::WaitForFreeSpace(StageResult result) {
  if (disk_full_count_++ == 0) {
    log::Warn(log_subject(), "{}; waiting for free space",
              DescribeDiskFull(result, store_.GetFreeBytes()));
  }
  EnterState(State::kDiskFull);
  const Duration min_wait = std::min(
      kFreeSpacePollInterval * (1 << std::min(disk_full_count_ - 1, 10)), kMaxFreeSpaceWait);
  const Instant start = loop_.Now();
  for (Instant next_report_time = start;;) {
    const uint64_t free_bytes = store_.GetFreeBytes();
    const Duration wait = free_bytes >= result.bytes ? min_wait : kMaxFreeSpaceWait;
    // A cleanup may be in progress, and the Store runs only one operation at a time.
    if (loop_.Now() - start >= wait && !store_busy_) co_return;
    if (loop_.Now() >= next_report_time) {
      next_report_time = loop_.Now() + kMaxReportInterval;
      SetFetchStatus(
          {.stage = FetchStage::kNoSpace, .last_error = DescribeDiskFull(result, free_bytes)});
    }
    co_await Sleep(loop_, kFreeSpacePollInterval);
    wake_();
  }
}

void Stager::Finish(std::optional<Failure> failure) {
  EnterState(State::kIdle);
  if (failure) failure->version = version_;
  if (failure && failure->retryable && retry_start_time_) {
    // `retry_delay_` is at least the failed attempt's duration, so that retries read the source at
    // most half of the time.
    const auto duration = std::chrono::ceil<Duration>(loop_.Now() - *retry_start_time_);
    retry_delay_ =
        std::max(std::clamp(2 * retry_delay_, kFirstRetryDelay, kMaxRetryDelay), duration);
    retry_start_time_.reset();
  }
  on_staged_(version_, std::move(failure));
}

}  // namespace lockstep
