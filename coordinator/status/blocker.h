// One reason why a rollout or a node makes no progress. FindBlockers selects the reasons, and the
// table in blocker.cc gives each its rule name, severity and text. Pure.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/units.h"

namespace lockstep {

struct Dataset;
struct DatasetStatus;
struct GrantResult;

enum class BlockerReason {
  kNoCoordinator,
  kNoAgents,
  kCorruptZnode,
  kInconsistentRecords,
  kZooKeeperBehind,
  kUnsupportedSetting,
  // Failures.
  kRollbackDue,
  kCheckFailed,
  kAnalysisFailed,
  kNodesLostAfterSwap,
  kHalted,
  kRollbackHalted,
  kFailuresPreventCompletion,
  kRollbackUnavailable,
  kFailedWhileDraining,
  kFailureTolerated,
  kFailedOutsideRollout,
  kServiceDownBeforeSwap,
  kServiceDownAfterSwap,
  // Waits of a whole rollout.
  kPaused,
  kPausedBeforeRollback,
  kCheckHookMissing,
  kExpiredHold,
  kTimedHold,
  kManualHold,
  kAnalysisPending,
  kAnalysisInconclusive,
  kOutsideWindows,
  kActiveRollout,
  kActiveRolloutPreemptible,
  kSharedService,
  kSharedServiceBlocked,
  // Waits of individual nodes.
  kWithdrawing,
  kQueuedForLock,
  kSwapping,
  kAbsentWithSlot,
  kAbsent,
  kDrained,
  kNoDiskSpace,
  kSourceFailing,
  kMaxFetching,
  kFetchQueued,
  kFetching,
  kOpening,
  // Waits of blue-green nodes.
  kQueuedForStandby,
  kStandbyLoading,
  kStandbyAwaitingCallees,
  kStandbyOpening,
  kStandbyAwaitingPromotion,
  kStandbyAwaitingClose,
  kStandbyDraining,
  kStandbyDrainingWithoutTimeout,
  kStandbyUnloading,
  // Why a service gets no slot.
  kNoArtifact,
  kNoLiveNode,
  kServiceDrained,
  kLockUnclaimed,
  kLockHeldExternally,
  kNoData,
  kStepQuotaReached,
  kStepDeadlocked,
  kRepairPending,
  kZone,
  kMaxParallel,
  kPairing,
  kTooFarAhead,
  kAwaitingBlueGreenLoads,
  kCapacityFloorReached,
  kFloorDeadlocked,
  kFloorPreventsDrain,
  kCount,
};

enum class Severity {
  kInfo,      // Clears without operator action.
  kWarning,   // An intended wait that an operator can end: a pause, a window, a manual canary hold,
              // or the queue behind another dataset's blocked rollout.
  kCritical,  // A fault that needs an operator. Can make the RolloutCondition kBlocked.
};

// For alerting. In order of increasing urgency.
enum class RolloutCondition {
  kIdle,
  kWaiting,      // For a timed canary hold, a window or another dataset's rollout.
  kProgressing,  // No known blocker prevents progress.
  kSuspended,    // By an operator: a pause, or a manual canary hold.
  kBlocked,      // Unintentionally; needs operator action.
};

struct Blocker {
  BlockerReason reason;
  Severity severity;
  std::vector<std::string> nodes;
  // For display only.
  std::string message;
  std::string suggested_action;  // Set if is_actionable().
  // Takes precedence over the severities of all the dataset's blockers.
  std::optional<RolloutCondition> forced_condition;

  // The name in text, JSON, metrics and stored events. Several reasons may share one.
  [[nodiscard]] std::string_view rule() const;
  // Actionable blockers are listed first, are shown as "held", and raise the blocked alert.
  [[nodiscard]] bool is_actionable() const { return severity != Severity::kInfo; }
  bool operator==(const Blocker&) const = default;
};

// The values of {0}, {1} and {2} in a reason's text.
using BlockerArguments = std::array<std::string, 3>;

Blocker MakeBlocker(BlockerReason reason, const DatasetStatus& status,
                    std::vector<std::string> nodes = {}, const BlockerArguments& arguments = {});

// These return text to pass in BlockerArguments.
std::string FormatAgentFlags(std::string service);
std::string DescribeWindows(const std::vector<std::string>& windows, WallTime wall_time);
std::string DescribeFloorConflict(const std::string& service, const GrantResult& result,
                                  double floor);
std::string SuggestRollback(const Dataset& dataset);
std::string SuggestFloorAction(const Dataset& dataset, const DatasetStatus& status,
                               double reachable_floor);

}  // namespace lockstep
