#include "common/controller/withdrawal.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/base/text.h"
#include "common/model/routes.h"

namespace lockstep {
namespace {

// True if closing the node now would leave callers on its version without a callee.
bool IsLastCallee(const Dataset& dataset, const std::string& service, const NodeRecord& record) {
  const auto any_node = [&](const std::string& name, auto predicate) {
    return std::ranges::any_of(dataset.service(name).nodes, [&](const auto& node) {
      return !node.second.lost && predicate(node.second);
    });
  };
  const auto is_replacement = [&](const NodeRecord& peer) {
    return peer.is_in_service() && peer.version == record.version;
  };
  const auto uses_version = [&](const NodeRecord& caller) {
    return caller.MayHaveRequestsOn(record.version);
  };
  return record.phase == Phase::kServing && !record.unavailable && !record.slot && !record.lost &&
         !any_node(service, is_replacement) &&
         std::ranges::any_of(ListCallers(*dataset.spec, service),
                             [&](const std::string& name) { return any_node(name, uses_version); });
}

TimerKey MakeWithdrawalTimerKey(const std::string& service, const std::string& node,
                                const NodeRecord& record) {
  return {TimerKind::kWithdrawal,
          fmt::format("{} {}", MakeNodeId(service, node), record.withdrawal->round)};
}

// Starts or cancels the node's withdrawal as necessary. Returns true if the node is withdrawn.
bool UpdateWithdrawal(const Dataset& dataset, const std::string& service, const std::string& node,
                      NodeRecord& record, ConditionTimers& timers) {
  if (record.is_in_service() || (!record.slot && !IsDeparting(record))) {
    record.withdrawal.reset();
    return false;
  }
  if (record.withdrawal) return true;
  // The planner protects a version's last callee from a swap; this protects it from a departure.
  if (IsLastCallee(dataset, service, record) &&
      !timers.HasElapsed({TimerKind::kLastCallee, MakeNodeId(service, node)},
                         GetCallerWaitTimeout(*dataset.spec))) {
    return false;
  }
  record.withdrawal = {dataset.service(service).round.number + 1};
  timers.Reset(MakeWithdrawalTimerKey(service, node, record));
  return true;
}

// The nodes of a service that still wait for their callers.
struct PendingWithdrawals {
  // By version and round, the callers that have not acknowledged. Many nodes share an entry.
  std::map<std::pair<std::string, int64_t>, UnackedCallers> unacked_callers;
  std::vector<std::string> nodes;
};

PendingWithdrawals CompleteWithdrawals(DatasetUpdate& dataset, const std::string& service,
                                       ConditionTimers& timers) {
  const Spec& spec = *dataset.spec;
  PendingWithdrawals pending;
  std::vector<std::string> unacknowledged_nodes;
  std::set<std::string> timed_out_callers;
  for (auto& [node, record] : dataset.services.at(service).nodes) {
    if (!UpdateWithdrawal(dataset, service, node, record, timers) ||
        record.is_withdrawal_complete())
      continue;
    if (!IsReachable(record)) {
      record.withdrawal->complete = true;
      continue;
    }
    const int64_t round = record.withdrawal->round;
    const auto [entry, inserted] = pending.unacked_callers.try_emplace({record.version, round});
    UnackedCallers& callers = entry->second;
    if (inserted) callers = FindUnackedCallers(dataset, service, record.version, round);
    // A connected caller acknowledges within withdraw_timeout of receiving the withdrawal. So one
    // that has not acknowledged may still be sending.
    const TimerKey key = MakeWithdrawalTimerKey(service, node, record);
    if (!callers.ids.empty() &&
        (!timers.HasElapsed(key, spec.withdraw_timeout) ||
         (callers.any_connected && !timers.HasElapsed(key, spec.drain_timeout)))) {
      pending.nodes.push_back(node);
      continue;
    }
    record.withdrawal->complete = true;
    if (!callers.ids.empty()) unacknowledged_nodes.push_back(MakeNodeId(service, node));
    timed_out_callers.insert_range(callers.ids);
  }
  if (!unacknowledged_nodes.empty()) {
    dataset.AddEvent(EventKind::kNode,
                     fmt::format("closing {} without an acknowledgement from {}",
                                 FormatTruncatedList(unacknowledged_nodes),
                                 FormatTruncatedList({std::from_range, timed_out_callers})),
                     unacknowledged_nodes);
  }
  return pending;
}

// Returns nullopt while the previous round is still open, or if no round is needed.
std::optional<AckRound> PlanNextAckRound(const Dataset& dataset, const ServiceState& service,
                                         const PendingWithdrawals& pending) {
  AckRound next{.number = service.round.number + 1};
  for (const std::string& node : pending.nodes) {
    const NodeRecord& record = service.nodes.at(node);
    if (record.withdrawal->round < next.number) return std::nullopt;
    next.versions.insert(record.version);
    const auto presence = service.present.find(node);
    if (presence != service.present.end() && !presence->second.ack_endpoint.address.empty())
      next.collector = node;
  }
  if (pending.nodes.empty()) return std::nullopt;

  std::set<std::string_view> callers;
  for (const std::string& version : next.versions)
    callers.insert_range(pending.unacked_callers.at({version, next.number}).ids);
  next.expected_ack_count = static_cast<int>(callers.size());
  int slot_holder_count = 0;
  for (const auto& [name, other] : dataset.services) {
    for (const auto& [node, record] : other.nodes) {
      if (!callers.contains(MakeNodeId(name, node))) continue;
      next.expected_ack_count += other.GetRepresentedNodeCount(node) - 1;
      slot_holder_count += record.slot ? 1 : 0;
    }
  }
  if (next.expected_ack_count == 1) next.collector.clear();
  if (!next.collector.empty()) next.ack_endpoint = service.present.at(next.collector).ack_endpoint;
  // A caller with a slot may close before it sees the round, so the collector must not wait for it.
  next.expected_ack_count -= slot_holder_count;
  return next;
}

}  // namespace

void ReconcileWithdrawals(DatasetUpdate& dataset, ConditionTimers& timers) {
  for (auto& [name, service] : dataset.services) {
    // After a ZooKeeper wipe, acknowledgements of earlier rounds must not count for new rounds.
    if (service.round.number == 0)
      service.round.number = dataset.author.time.time_since_epoch().count();
    const PendingWithdrawals pending = CompleteWithdrawals(dataset, name, timers);
    if (auto next = PlanNextAckRound(dataset, service, pending)) service.round = std::move(*next);
    service.round.paging = ComputePaging(dataset, name);
  }
}

}  // namespace lockstep
