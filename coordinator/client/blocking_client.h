// Synchronous ZooKeeper access for CLI commands. Owns an event loop, a session and a mirror, and
// runs the loop on the calling thread. Without a connection, every wait throws
// ExitCode::kUnreachable after a connect timeout of a few seconds.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "common/runtime/asio_loop.h"
#include "common/storage/session_observers.h"
#include "common/storage/transaction.h"
#include "coordinator/status/history_report.h"
#include "coordinator/status/status_reader.h"

namespace lockstep {

// Runs `loop` until `is_done` returns true. Throws ExitCode::kUnreachable once `session` has been
// disconnected for `connect_timeout`.
void AwaitZooKeeper(AsioLoop& loop, const zk::Session& session, Duration connect_timeout,
                    const std::function<bool()>& is_done);

// Throws kInvalidInput if `dataset` has a corrupt znode.
void RequireNotCorrupt(const Dataset& dataset);

class BlockingClient {
 public:
  explicit BlockingClient(const zk::SessionOptions& options);

  void Subscribe(std::string_view root, int depth = 0) {
    mirror_.znodes().Subscribe(std::string(root), depth);
  }

  // Waits until the mirror is synchronized.
  const FleetMirror& Synchronize();

  // Synchronizes, and throws if the dataset does not exist. Accepts a corrupt dataset.
  void RequireDatasetExists(const std::string& name);

  // Subscribes to the znodes that `purpose` needs, and synchronizes. Throws if the dataset does not
  // exist or is corrupt. Later calls may take some seconds to detect a corrupt route page.
  const Dataset& RequireDataset(const std::string& name,
                                ReadPurpose purpose = ReadPurpose::kCommand);

  // Synchronizes. Call RequireDataset first.
  DatasetStatus ReadStatus(const std::string& name);

  // Throws if the history is corrupt. Skips corrupt timings.
  HistoryReport ReadHistoryReport(const std::string& name);

  // Synchronizes and calls `write`, which returns its reply, or nullopt if there is nothing to
  // write. Repeats that after a conflict or a lost reply, a limited number of times. Returns true
  // if `write` ever sent a request. Throws "cannot <operation>" on failure, and throws if logged in
  // as an agent or a reader.
  bool WriteWithRetry(const std::function<std::optional<zk::Reply>()>& write,
                      const std::string& operation = "");

  // WriteWithRetry for a transaction. `build` must add no operations once its writes are visible.
  bool CommitWithRetry(const std::function<void(Transaction&)>& build);

  // Creates `path` and any missing ancestors.
  void CreatePath(std::string_view path);

  // Runs the loop until the mirror changes, `timeout` expires or the user interrupts.
  void AwaitChange(Duration timeout);

  // Whether the mirror has changed since the last ConsumeChange or AwaitChange.
  bool ConsumeChange() { return std::exchange(changed_, false); }

  // Catches interrupts, and uses the session timeout as the connect timeout to survive a failover.
  void PrepareForLongWait() {
    loop_.CatchInterrupts();
    connect_timeout_ = session_.options().timeout;
  }

  // The ACL that `path` should have, according to the mirror. Requires the operator's login.
  [[nodiscard]] zk::Acl GetExpectedAcl(const std::string& path) const;

  // Makes GetExpectedAcl use `spec` for its dataset, before `spec` is stored.
  void SetPendingSpec(const Spec& spec) { pending_spec_ = spec; }

  void AllowUnprotectedTree() { login_check_.AllowUnprotectedTree(); }

  void AwaitCondition(const std::function<bool()>& done);
  zk::Reply AwaitReply(const std::function<void(zk::ReplyCallback)>& request);

  AsioLoop& loop() { return loop_; }
  zk::Session& session() { return session_; }
  FleetMirror& mirror() { return mirror_; }

 private:
  zk::SessionOptions InstallAclProvider(zk::SessionOptions options);
  void ValidateRoutePages(const std::string& name);

  Duration connect_timeout_;
  bool changed_ = false;
  std::optional<Spec> pending_spec_;
  std::map<std::string, Instant> next_page_check_times_;  // By dataset.
  AsioLoop loop_;
  zk::Session session_;
  LoginCheck login_check_{loop_, session_, LoginCheck::Until::kFirstReply};
  FleetMirror mirror_;
};

}  // namespace lockstep
