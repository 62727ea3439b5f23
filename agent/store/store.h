// The interface to one dataset's versions and persistent state on a node. DiskStore implements it;
// the simulator substitutes its own. Use it on the agent's loop only.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "agent/peers/peer_exchange.h"
#include "common/base/unknown_fields.h"
#include "common/model/records.h"
#include "common/runtime/loop.h"

namespace lockstep {

enum class GatePhase {
  kClosed,   // Drained.
  kOpening,  // The gate is open; `undrain` has not returned.
  kServing,
  kDraining,  // The gate is closed; requests may remain, or `drain` has not returned.
};

// The node's persistent state. It is saved before it takes effect, so a restarted agent can restore
// the gate from it without ZooKeeper.
struct LocalState {
  std::string version;  // Loaded and healthy. Empty before the first swap.
  std::string digest;
  std::string previous_version;  // What the service had loaded before the latest swap.
  GatePhase gate_phase = GatePhase::kClosed;
  bool dirty = false;  // A swap has begun and not ended. Unless it is hot, the gate stays closed.
  std::optional<Artifact> adopted_artifact;  // Set while `version` is data that predates Lockstep.
  int64_t epoch = 0;              // The rollouts' epoch at the last swap or finished rollout.
  bool down_before_swap = false;  // As in NodeRecord.
  bool reopenable = false;  // It was serving when its swap began, and has not finished draining.
  std::string fleet_id;     // As in `Rollouts`: the fleet that `epoch` belongs to.
  bool is_foreign = false;  // Its versions are another fleet's, so their labels are not comparable.
  Standby standby;
  std::string standby_digest;
  UnknownFields unknown;

  // Its swap failed during the drain, so it reopens on the version that it served.
  [[nodiscard]] bool is_reopening() const { return reopenable && !dirty; }
  [[nodiscard]] bool is_open() const {
    return gate_phase == GatePhase::kOpening || gate_phase == GatePhase::kServing;
  }
  [[nodiscard]] bool HasLoaded(const std::string& expected_version) const {
    return !dirty && version == expected_version;
  }
  // The same, but also true if it is the standby.
  [[nodiscard]] bool Holds(const std::string& expected_version) const {
    return HasLoaded(expected_version) || standby.HasLoaded(expected_version);
  }
  bool operator==(const LocalState&) const = default;
};

enum class StageOperation {
  kFindLocal,          // Looks for the version, or identical content, on this disk.
  kFetch,              // Fetches from the source.
  kPrepareHookOutput,  // Creates an empty directory for the fetch hook.
  kInstallHookOutput,  // Verifies and installs what the fetch hook wrote.
  kPrepareSwap,        // Checks a staged version again. kNotFound means that it is corrupt.
};

struct StageResult {
  enum class Outcome { kDone, kNotFound, kDiskFull, kFailed };

  Outcome outcome = Outcome::kFailed;
  std::string error_message;
  uint64_t bytes = 0;         // Fetched or, with kDiskFull, required to be free.
  bool is_unchanged = false;  // The version was on the disk already, and intact.
};

// "the disk is full: 3.2 GiB is needed and 1.1 GiB is free"
inline std::string DescribeDiskFull(const StageResult& result, uint64_t free_bytes) {
  return "the disk is full: " + FormatBytes(result.bytes) + " is needed and " +
         FormatBytes(free_bytes) + " is free" +
         (result.error_message.empty() ? "" : " (" + result.error_message + ")");
}

// Except for Stage() and RemoveOldVersions(), changes are durable on return, or the call throws.
class Store {
 public:
  virtual ~Store() = default;

  virtual LocalState Load() = 0;
  virtual void Save(const LocalState& state) = 0;

  // Calls `done` later on the loop, even after CancelStage(). With kDone, the version is on disk,
  // complete and verified. At most one Stage() or RemoveOldVersions() may be in progress.
  virtual void Stage(const std::string& version, const Artifact& artifact, StageOperation operation,
                     std::function<void(const StageResult&)> done) = 0;
  virtual void CancelStage() = 0;
  [[nodiscard]] virtual FetchProgress GetProgress() const = 0;
  [[nodiscard]] virtual uint64_t GetFreeBytes() const = 0;

  // The total since the agent started.
  [[nodiscard]] virtual FetchedBytes GetFetchedBytes() const { return {}; }

  // Null if the agent has no peers.
  virtual PeerExchange* peer_exchange() { return nullptr; }

  // The versions on disk, newest first.
  [[nodiscard]] virtual std::vector<std::string> ListVersions() const = 0;

  // Removes `versions`, except the current one, and files left by a crash. With `clear_staging`,
  // also removes the data of an unfinished fetch.
  virtual void RemoveOldVersions(std::vector<std::string> versions, bool clear_staging,
                                 Task done) = 0;

  // The version that the `current` symlink points to, or empty if there is none.
  virtual std::string GetCurrentVersion() = 0;
  virtual void SwitchSymlink(const std::string& version) = 0;

  [[nodiscard]] virtual std::string GetVersionPath(const std::string& version) const = 0;
  [[nodiscard]] virtual std::string GetHookOutputPath() const = 0;
};

}  // namespace lockstep
