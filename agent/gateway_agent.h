// A gateway in one dataset: it has routes and a presence znode, but no data and no node record.
// Ownership, threading and errors are as in DatasetAgent.
#pragma once

#include "agent/dataset_agent.h"

namespace lockstep {

class GatewayAgent final : public DatasetAgent {
 public:
  GatewayAgent(const AgentContext& context, const AgentIdentity& identity);

  void ReadFromMirror() override;
  void WriteChanges() override;
  void Leave() override;
  [[nodiscard]] bool is_closed() const override { return has_drain_delay_elapsed_; }
  [[nodiscard]] bool is_deregistered() const override { return is_deregistered_; }
  [[nodiscard]] Readiness GetReadiness() const override;
  [[nodiscard]] const Registration& registration() const override { return registration_; }

 private:
  const AgentContext context_;
  Registration registration_;
  bool has_drain_delay_elapsed_ = false;  // It is leaving, and has failed /ready for drain_delay.
  bool is_deregistered_ = false;
  bool is_leaving_ = false;
  Subscription leave_timer_;
};

}  // namespace lockstep
