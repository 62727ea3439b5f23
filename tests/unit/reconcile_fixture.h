// Fixture that runs `Reconcile` on an in-memory dataset with a fake clock and simulated agents.
#pragma once

#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "common/controller/reconcile.h"
#include "common/model/slot_transitions.h"
#include "common/scheduler/stop_conditions.h"
#include "coordinator/cli/rollout_request.h"
#include "tests/unit/dataset_builders.h"

namespace lockstep::test {

class ReconcileTest : public testing::Test {
 protected:
  // Advances both clocks by `elapsed`, and reconciles once.
  void RunPass(Duration elapsed = {}) {
    Decision decision = Reconcile({dataset,
                                   overlapping_datasets,
                                   {now += elapsed, wall_time += elapsed},
                                   memory,
                                   checks,
                                   assessment});
    decision.desired.new_events.insert_range(decision.desired.new_events.begin(),
                                             dataset.new_events);
    dataset = std::move(decision.desired);
    memory = std::move(decision.memory);
    next_deadline = decision.next_deadline;
  }

  // Discards the state that a new leader would not have.
  void ChangeLeader() {
    memory = {};
    checks = {};
  }
  NodeRecord& GetNode(const std::string& service, const std::string& node) {
    return test::GetNode(dataset, service, node);
  }
  void AssignAddresses() {
    for (auto& [name, service] : dataset.services) {
      for (auto& [node, record] : service.nodes) record.address = "host:1";
    }
  }
  void StartSwap(const std::string& service, const std::string& node) {
    GetNode(service, node).slot.value().started = GetNode(service, node).dirty = true;
    GetNode(service, node).phase = Phase::kClosed;
  }
  void RequestRollout(const std::string& version, bool rollback = false) {
    SubmitRollout(dataset, {version, version, rollback}, {{{"a", {}}, {"b", {}}}});
  }

  // Alternates reconcile passes and steps of healthy agents until `dataset` stops changing.
  void RunUntilUnchanged() {
    for (DatasetUpdate before; before != dataset || before.new_events != dataset.new_events;) {
      before = dataset;
      RunPass();
      for (auto& [name, service] : dataset.services) {
        for (auto& [node, record] : service.nodes) {
          if (service.present.contains(node))
            SimulateAgent(dataset.GetTarget(name, record), record);
        }
      }
    }
  }

  [[nodiscard]] std::vector<std::string> ListNodesServing(const std::string& version) const {
    return dataset.FindNodes([&](const NodeRecord& record, bool /*present*/) {
      return record.is_serving() && record.version == version;
    });
  }

  DatasetUpdate dataset{MakeTwoServiceDataset(2, 2)};  // `new_events` accumulates over all passes.
  OverlappingDatasets overlapping_datasets;
  Instant now;
  WallTime wall_time;
  LeaderMemory memory;
  CheckState checks;
  Assessment assessment;
  std::optional<Instant> next_deadline;

 private:
  static void SimulateAgent(const std::string& target, NodeRecord& record) {
    if (!record.failure) record.staged = target;
    if (record.slot) {
      record.version = record.slot->version;
      record.dirty = false;
      EndSlot(record);
    }
    record.phase = record.is_allowed_to_serve() ? Phase::kServing : Phase::kClosed;
  }
};

}  // namespace lockstep::test
