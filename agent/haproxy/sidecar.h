// The DataPlane for unmodified services: applies each config to both HAProxy and routes.json. Use
// it on its loop only. HAProxy is driven by one job at a time on a worker thread. Another job
// reads its request counts, so that neither waits for the other.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "agent/haproxy/abort_record.h"
#include "agent/haproxy/access_log.h"
#include "agent/haproxy/gate_counts.h"
#include "agent/haproxy/haproxy.h"
#include "agent/haproxy/host_cache.h"
#include "agent/routing/routes_file.h"
#include "common/runtime/coroutine.h"

namespace lockstep {

class Sidecar final : public DataPlane {
 public:
  // Starts or takes over HAProxy at the first Apply(), and restarts it if it dies or hangs. If the
  // first start fails, the loop throws. Destruction leaves HAProxy running.
  Sidecar(Loop& loop, const fs::path& data_dir, ProxySettings settings, const Task& on_progress);

  // With --exec: call it before the first Apply(), and whenever a process is added or removed.
  // HAProxy is replaced if the call ports change.
  void SetInstances(ServiceInstances instances);
  // Whether HAProxy has the last SetInstances(). Until then, a new process's call ports may be
  // closed or add other versions. A change triggers the progress callback.
  [[nodiscard]] bool AreInstancesApplied() const {
    return status_.applied_instances == settings_.instances;
  }

  [[nodiscard]] const RoutingConfig& routing_config() const override { return routing_config_; }
  void Apply(const RoutingConfig& config) override;
  [[nodiscard]] uint64_t sequence() const override { return file_.sequence(); }
  bool HasConverged(uint64_t sequence) override;
  [[nodiscard]] bool IsApplied(uint64_t sequence) const override {
    return !status_.has_replaced_processes && status_.applied_sequence >= sequence &&
           AreInstancesApplied() && (is_file_bypassed_ || file_.IsApplied(sequence));
  }
  // Two consecutive connections to the process with the node's version were refused. A slow service
  // is not down: removing it would only move its load to the other nodes.
  [[nodiscard]] bool IsServiceDown() const override { return refused_connection_count_ >= 2; }
  bool DetectDeletion() override { return file_.DetectDeletion(); }
  void AbortRequests() override;
  void SetReady(bool is_ready) override;
  [[nodiscard]] bool NeedsDrainTimeout() const override { return status_.has_replaced_processes; }
  void SetDrainTimeout(Duration timeout) override { drain_timeout_ = timeout; }
  [[nodiscard]] int GetAbortedRequestCount() const override {
    return status_.aborted_request_count;
  }
  [[nodiscard]] std::optional<Instant> GetLastAbortTime() const override;
  [[nodiscard]] std::string DescribeFailure() const override;
  [[nodiscard]] std::optional<uint64_t> unversioned_request_count() const override {
    return status_.unversioned_request_count;
  }
  [[nodiscard]] bool CountsRequests() const override {
    return settings_.gate || file_.CountsRequests();
  }
  RequestCountsByVersions TakeRequestCounts() override {
    return settings_.gate ? count_tracker_.TakeCounts() : file_.TakeRequestCounts();
  }
  bool RefreshRequestCounts(const Task& done) override;

 private:
  // What is known about HAProxy. Each SyncJob updates a copy, which then replaces `status_`.
  struct ProxyStatus {
    std::optional<uint64_t> applied_sequence;  // nullopt until a job has succeeded.
    ServiceInstances applied_instances;
    // Closed servers that still have requests, with the sequence number that closed each.
    std::map<ServerId, uint64_t> draining_servers;
    // A replaced HAProxy is still running. It gets no configs, and `draining_servers` omits it.
    bool has_replaced_processes = false;
    std::set<ServerId> aborted_servers;  // Their requests are in `aborted_request_count`.
    int aborted_request_count = 0;
    AbortRecord abort_record;
    GateServers gate_servers;
    bool is_header_forwarded = false;
    bool has_call_without_header = false;  // Unlike HAProxy's variable, it survives a restart.
    bool is_gate_drained = false;  // Closed with no requests, so an HAProxy crash aborts none.
    std::optional<uint64_t> unversioned_request_count;
    std::string error_message;  // Empty if the last job succeeded.
    bool is_error_fatal = false;
    int failure_count = 0;  // Consecutive.
  };
  struct SyncJob;

  void WriteRoutesFile();
  void UpdateServiceProbe();
  Coroutine<> ProbeService();
  void UpdateHostNames();
  void RequestSync();
  Coroutine<> RunSyncLoop();
  void SetStatus(ProxyStatus status);
  Coroutine<> WaitUntilSyncIsDue();
  Coroutine<> RunCountLoop();

  Loop& loop_;
  ProxySettings settings_;
  const Task on_progress_;
  RoutesFile file_;
  // Newer than the file's while that is unwritable.
  RoutingConfig routing_config_ = file_.routing_config();
  HostCache hosts_;
  const std::shared_ptr<Haproxy> haproxy_;  // Used by a worker while `is_syncing_`.
  std::optional<AccessLog> access_log_;

  bool has_config_ = false;        // Apply() has been called.
  Subscription write_retry_;       // Set while routes.json cannot be written.
  bool is_file_bypassed_ = false;  // routes.json cannot be written, and nothing depends on it.
  bool is_sync_due_ = false;
  bool is_abort_due_ = false;
  bool is_syncing_ = false;
  bool is_ready_ = false;
  std::optional<Duration> drain_timeout_;
  ProxyStatus status_;
  Instant next_disconnect_check_time_;
  int drain_poll_count_ = 0;
  ServiceInstance probed_process_;
  int refused_connection_count_ = 0;  // Consecutive, of the connections that probe the service.
  GateCountTracker count_tracker_;
  std::vector<Task> count_callbacks_;  // Wait for a read of the counts that has not started.
  bool is_reading_counts_ = false;
  Coroutine<> count_loop_;
  Coroutine<> service_probe_;
  Coroutine<> sync_loop_;
};

// Stops the HAProxy of `data_dir`, if there is one. Blocks for up to `timeout` while it has
// requests.
void StopSidecar(const fs::path& data_dir, Duration timeout = std::chrono::seconds(10));

}  // namespace lockstep
