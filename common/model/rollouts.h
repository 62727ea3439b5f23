// The stored records of a dataset's versions and rollouts, as plain value types.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/unknown_fields.h"
#include "common/model/artifact.h"
#include "common/model/spec.h"

namespace lockstep {

struct Release {
  std::map<std::string, Artifact> artifacts;  // By service.
  UnknownFields unknown;
  bool operator==(const Release&) const = default;
};

// Who performed an action, and when.
struct Attribution {
  std::string actor;
  WallTime time;
  UnknownFields unknown;

  // "ops@host at 2030-01-31T03:00:00Z"
  [[nodiscard]] std::string text() const { return actor + " at " + FormatTime(time); }
  bool operator==(const Attribution&) const = default;
};

// Attribution::actor for automatic actions.
inline constexpr const char* kSystemActor = "lockstep";

struct Failure {
  std::string version;  // The target at the time of the failure.
  std::string message;
  std::string output;     // The tail of the hook's output.
  bool ignored = false;   // The node was drained or its service down: not caused by the data.
  bool recorded = false;  // Already added to the history.
  // The fetch failed. Outside a rollout, the agent retries it automatically.
  bool retryable = false;
  UnknownFields unknown;
  bool operator==(const Failure&) const = default;
};

// The wait after all nodes of a canary step serve the target.
struct CanaryHold {
  WallTime since;
  bool expired = false;  // Timed out, or ended by `resume`. One more check must pass.
  Duration elapsed{};    // Of a timed hold, as leaders have measured it on their monotonic clocks.
  UnknownFields unknown;
  bool operator==(const CanaryHold&) const = default;
};

enum class Verdict { kPending, kNoWorse, kInconclusive, kWorse };
std::string_view ToString(Verdict verdict);

// The name of the rule that holds a rollout for its analysis, in `status` and in the history.
inline constexpr std::string_view kAnalysisRule = "analysis";

// The result of comparing the target's live traffic with the stable version's.
struct Analysis {
  Verdict verdict = Verdict::kPending;
  std::string evidence;  // For display.
  bool is_accepted =
      false;  // An inconclusive verdict does not hold the rollout, as after `resume`.
  UnknownFields unknown;

  // "the analysis found T2 no worse: at a, 0 of 312 requests (0%) failed on T2, and ..."
  [[nodiscard]] std::string Describe(const std::string& version) const;
  bool operator==(const Analysis&) const = default;
};

struct Rollout {
  std::string id;
  std::string version;
  bool rollback = false;
  Attribution requested;
  // These replace the spec's limits for this rollout only.
  std::optional<double> min_capacity;
  std::optional<NodeCount> max_parallel;
  bool preempt = false;           // Replaces the active rollout instead of waiting (--now).
  std::string inherited_version;  // The version whose data it reuses, if it names no source.
  int64_t epoch = 0;              // See restore_detection.h.

  // Set once the rollout is active.
  WallTime started;
  int64_t previous_epoch = 0;  // Rollouts::epoch just before this rollout started.
  std::optional<size_t> step;  // Index into Spec::steps; nullopt once passed or skipped.
  std::optional<CanaryHold> hold;
  std::optional<Failure> check_failure;       // Of the --check hook or of the analysis.
  std::optional<Analysis> analysis;           // nullopt if the rollout is not analysed.
  std::set<std::string> already_dirty_nodes;  // Dirty when a rollback started. They may fail again.
  // By service: nodes that left or were lost after attempting the version, minus those that did so
  // without attempting it. An autoscaler or a network partition removes both kinds.
  std::map<std::string, int> nodes_lost_after_swap;
  bool stalled = false;           // The rollout cannot continue without its failed nodes.
  bool awaiting_check = false;    // Its hold needs a check, and the leader has no --check.
  bool preempted_active = false;  // It ended the previously active rollout.
  // The version of a rollback that this rollout preempted before that version became stable.
  std::string fallback_version;
  UnknownFields unknown;

  // Copies only the limits that `other` sets.
  void CopyLimitsFrom(const Rollout& other) {
    if (other.min_capacity) min_capacity = other.min_capacity;
    if (other.max_parallel) max_parallel = other.max_parallel;
  }

  // True if `check_failure` is the verdict of the analysis.
  [[nodiscard]] bool HasFailedAnalysis() const {
    return analysis && check_failure && check_failure->message == analysis->Describe(version);
  }

  // "the rollout of T2", "the rollback to T1"
  [[nodiscard]] std::string title() const;
  bool operator==(const Rollout&) const = default;
};

// Returns the id of the automatic rollback of rollout `id`.
std::string MakeRollbackId(const std::string& id);

enum class Outcome { kFinished, kFailed, kRolledBack, kReplaced, kRefused };
std::string_view ToString(Outcome outcome);

struct RolloutResult {
  std::string id;
  std::string version;
  Outcome outcome = Outcome::kFinished;
  std::string reason;
  bool rollback = false;
  std::string output;  // The failed hook's output. Only the newest result with output keeps it.
  std::optional<Analysis> analysis;  // Dropped when another rollout, except a rollback, ends.
  UnknownFields unknown;

  // "T2 was rolled back: b/b1 failed: ..."
  [[nodiscard]] std::string text() const;
  bool operator==(const RolloutResult&) const = default;
};

struct Rollouts {
  std::optional<Rollout> active;
  std::optional<Rollout> waiting;  // Commands store requests here; the coordinator starts them.
  std::vector<std::string> good_versions;  // Finished and not rolled back, oldest first.
  std::vector<RolloutResult> results;      // The most recent, oldest first.
  // By version: the services added after it was published. Its rollout skips them.
  std::map<std::string, std::set<std::string>> missing_artifacts;
  std::vector<std::string> bad_versions;  // Versions whose last rollout failed, oldest first.
  // The value of /updated. It lags stable() while a failed or drained node is excluded.
  std::string updated_version;
  std::optional<Attribution> paused;
  std::optional<Attribution> pinned;  // Set by a manual rollback. Rollout requests are rejected.
  int64_t epoch = 0;                  // Increases when a rollout starts or finishes.
  // The id of the first rollout. Nodes store it to distinguish another fleet's epochs.
  std::string fleet_id;
  bool check_required = false;  // A coordinator has had --check, and none --no-check since.
  // Maps a version published with its predecessor's content to the first label of that content.
  std::map<std::string, std::string> duplicates;
  UnknownFields unknown;

  // Both are empty before the first rollout.
  [[nodiscard]] std::string stable() const {
    return good_versions.empty() ? "" : good_versions.back();
  }
  [[nodiscard]] std::string target() const { return active ? active->version : stable(); }
  [[nodiscard]] bool is_rolling_back() const { return active && active->rollback; }

  // Returns the version that a failed rollout returns to, and that nodes load instead of a paused
  // target: the stable version, unless a requested rollback is leaving it and has not failed.
  [[nodiscard]] std::string GetFallbackVersion() const;

  // Returns the same label for versions that have the same content according to `duplicates`.
  [[nodiscard]] std::string GetCanonicalVersion(const std::string& version) const;

  [[nodiscard]] bool LacksArtifact(const std::string& version, const std::string& service) const;
  [[nodiscard]] bool HasRollout(const std::string& id) const;
  [[nodiscard]] const RolloutResult* FindResult(const std::string& id) const;

  // Appends the result of `rollout`, which must be `active` or `waiting`, and resets `rollout`.
  const RolloutResult& EndRollout(std::optional<Rollout>& rollout, Outcome outcome,
                                  std::string reason = {}, std::string output = {});
  bool operator==(const Rollouts&) const = default;
};

}  // namespace lockstep
