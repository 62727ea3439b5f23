// A node in one dataset: passes its assignment to the Swapper, contends for the service lock and
// writes the node record. Owns the store and the hook runner; otherwise as in DatasetAgent.
#pragma once

#include <memory>

#include "agent/dataset_agent.h"
#include "agent/membership/service_lock.h"
#include "agent/statistics/statistics_reporter.h"
#include "agent/swap/swapper.h"
#include "common/controller/leader.h"

namespace lockstep {

class NodeAgent final : public DatasetAgent {
 public:
  NodeAgent(const AgentContext& context, const AgentIdentity& identity,
            std::unique_ptr<Store> store, std::unique_ptr<HookRunner> runner,
            const HookSettings& hooks);

  void ReadFromMirror() override;
  void Advance() override;
  void WriteChanges() override;
  void Leave() override;
  [[nodiscard]] bool is_closed() const override { return swapper_.has_left(); }
  [[nodiscard]] bool is_deregistered() const override { return is_deregistered_; }
  [[nodiscard]] Readiness GetReadiness() const override;
  [[nodiscard]] const Registration& registration() const override { return registration_; }
  Swapper& swapper() { return swapper_; }

 private:
  void SubscribeToRelease();
  bool CheckMembership();
  void ForwardAssignment();
  void UpdateStatisticsReporter();
  void AddReportOps(std::vector<zk::Op>& ops);
  void AddAdoptedArtifactOp(std::vector<zk::Op>& ops) const;
  void AddSlotRemovalOp(std::vector<zk::Op>& ops) const;
  void AddDeregistrationOps(std::vector<zk::Op>& ops);
  std::string HandleWriteReply(const zk::Reply& reply);
  [[nodiscard]] const NodeRecord* FindRecord() const;
  [[nodiscard]] bool HasJoined() const { return registration_.OwnsPresenceZnode() && FindRecord(); }
  [[nodiscard]] bool IsAheadOfZooKeeper() const;  // By its epoch. See restore_detection.h.
  [[nodiscard]] std::string GetNodePath(std::string_view root) const;

  const AgentContext context_;
  const NodeName name_;
  const std::unique_ptr<Store> store_;
  const std::unique_ptr<HookRunner> runner_;
  Swapper swapper_;
  Registration registration_;
  FleetMirror& mirror_;  // Owned by `registration_`.
  ServiceLock lock_;
  StatisticsReporter statistics_;
  std::unique_ptr<Leader> embedded_leader_;  // In queue order, one elected agent is the leader.
  std::string target_;
  std::string subscribed_release_;
  bool is_membership_checked_ = false;
  bool is_release_write_denied_ = false;
  bool is_slot_znode_missing_ = false;  // The slot's znode under /updating was deleted externally.
  bool has_reported_failure_ = false;
  bool is_deregistered_ = false;
};

}  // namespace lockstep
