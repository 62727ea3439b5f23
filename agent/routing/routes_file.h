// The DataPlane for services that read <data-dir>/routes.json, with the SDK or by themselves.
//
// A reader holds a shared flock on the copy that it uses. Each copy keeps a hard link in
// .lockstep/views until it is unlocked, so even a restarted agent can wait for its readers.
#pragma once

#include <optional>
#include <set>

#include "agent/routing/data_plane.h"
#include "agent/routing/report_receiver.h"
#include "common/base/files.h"
#include "common/runtime/loop.h"

namespace lockstep {

class RoutesFile final : public DataPlane {
 public:
  // `receives_reports` is false if another gate counts the service's requests.
  RoutesFile(Loop& loop, const fs::path& data_dir, Task on_progress, bool receives_reports = true);

  [[nodiscard]] const RoutingConfig& routing_config() const override { return routing_config_; }
  void Apply(const RoutingConfig& config) override;
  [[nodiscard]] uint64_t sequence() const override { return sequence_; }
  bool HasConverged(uint64_t sequence) override;
  bool DetectDeletion() override;
  [[nodiscard]] bool IsApplied(uint64_t sequence) const override;
  [[nodiscard]] std::string DescribeFailure() const override;
  // True from the first valid report, which may be empty, until the agent exits.
  [[nodiscard]] bool CountsRequests() const override;
  RequestCountsByVersions TakeRequestCounts() override;

  // Whether a reader holds a lock on any copy. True if that cannot be determined.
  [[nodiscard]] bool HasReaders() const;

 private:
  [[nodiscard]] fs::path GetCopyPath(uint64_t sequence) const;
  void WriteConfig(const RoutingConfig& config);
  void RemoveUnlockedCopies();
  void ReserveSpace();

  Loop& loop_;
  const fs::path path_;
  const fs::path copies_directory_;
  const fs::path reserve_path_;  // Reserves disk space, which is released when the disk is full.
  const Task on_progress_;

  RoutingConfig routing_config_;
  bool is_published_ = false;  // The file exists and contains `routing_config_`.
  bool write_failed_ = false;
  size_t config_bytes_ = 0;
  size_t reserved_bytes_ = 0;
  uint64_t sequence_ = 0;
  std::set<uint64_t> replaced_sequences_;  // Replaced copies that a reader may still have locked.
  int drain_poll_count_ = 0;               // Since the last write.
  Subscription poll_timer_;
  std::optional<ReportReceiver> report_receiver_;
};

}  // namespace lockstep
