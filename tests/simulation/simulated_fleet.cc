#include "tests/simulation/simulated_fleet.h"

#include <algorithm>
#include <cmath>

#include "common/controller/snapshot_reduction.h"
#include "common/model/routes.h"
#include "common/scheduler/forecast.h"
#include "coordinator/cli/rollout_request.h"

namespace lockstep::test {

SimulatedFleet::SimulatedFleet(unsigned seed, int min_size, int max_size, int max_service_count)
    : random_(seed), coordinator_speed_(std::pow(4, RandomInt(-1, 3))) {
  Spec spec{.dataset = "index"};
  std::map<std::string, int> sizes;
  // Shuffled, so that the order of names is independent of the order of calls.
  std::vector<std::string> names{"a", "b", "c", "d", "e"};
  std::ranges::shuffle(names, random_);
  names.resize(RandomInt(1, max_service_count));
  std::vector<std::string> call_order;
  for (const std::string& name : names) {
    sizes[name] = RandomInt(min_size, max_size);
    spec.services[name].max_parallel = RandomInt(0, 2) == 0
                                           ? NodeCount{.fraction = RandomInt(1, 10) / 10.0}
                                           : NodeCount{RandomInt(1, 3)};
    // Calls go from earlier to later in `call_order`. One required edge keeps the graph connected.
    const int count = static_cast<int>(call_order.size());
    const int index = RandomInt(0, count);
    const int required_edge = count == 0 ? 0 : RandomInt(0, count - 1);
    for (int other = 0; other < count; ++other) {
      if (other != required_edge && RandomInt(0, 2) != 0) continue;
      if (other < index) spec.services[call_order[other]].calls.push_back(name);
      if (other >= index) spec.services[name].calls.push_back(call_order[other]);
    }
    call_order.insert(call_order.begin() + index, name);
  }
  if (seed % 2 == 0) spec.subset_size = 1;  // So that routes have several pages.
  ValidateSpec(spec);

  stored = MakeSyntheticDataset(spec, sizes, "T1");
  for (auto& [service, state] : stored.services) {
    const double speed = std::pow(4, RandomInt(0, 3));
    const int zone_count = RandomInt(1, 3);
    for (auto& [name, record] : state.nodes) {
      record.address = "host:1";
      record.zone = std::to_string(RandomInt(1, zone_count));
      nodes.push_back({.service = service,
                       .name = name,
                       .speed = speed * RandomInt(1, 4),
                       .local = {.version = "T1", .gate_phase = GatePhase::kServing}});
    }
  }
  RunCoordinatorPass();
  for (SimulatedNode& node : nodes) ReadAssignment(node);
  EnableAllEvents();
}

void SimulatedFleet::AssignVersions(const std::vector<std::string>& versions) {
  // Node i of every service gets version i, so every service serves each version in use.
  const int version_count = std::min(static_cast<int>(versions.size()), GetMinServiceSize());
  std::map<std::string, int> assigned_counts;
  for (SimulatedNode& node : nodes) {
    const int index = assigned_counts[node.service]++;
    NodeRecord& record = stored.services.at(node.service).nodes.at(node.name);
    node.local.version = record.version = record.allowed_version =
        versions.at(index < version_count ? index : RandomInt(0, version_count - 1));
    ReadAssignment(node);
  }
  EnableAllEvents();
}

int SimulatedFleet::RandomInt(int min_value, int max_value) {
  return std::uniform_int_distribution(min_value, max_value)(random_);
}

int SimulatedFleet::GetMinServiceSize() const {
  size_t min_size = nodes.size();
  for (const auto& [name, service] : stored.services)
    min_size = std::min(min_size, service.nodes.size());
  return static_cast<int>(min_size);
}

bool SimulatedFleet::RunNextEvent() {
  while (std::ranges::any_of(event_weights_, [](double weight) { return weight > 0; })) {
    const size_t event =
        std::discrete_distribution<size_t>(event_weights_.begin(), event_weights_.end())(random_);
    const size_t first_node_event_index = event - event % 3;
    SimulatedNode* const node = event + 1 == event_weights_.size() ? nullptr : &nodes[event / 3];
    const bool is_write_event = !node || event % 3 == 2;
    bool changed = false;
    if (is_write_event) {
      changed = node ? WriteNodeReport(*node) : RunCoordinatorPass();
    } else {
      changed = event % 3 == 0 ? ReadAssignment(*node) : RunAgentStep(*node);
    }
    event_weights_[event] = 0;
    if (!changed) continue;
    if (is_write_event) {
      EnableAllEvents();
    } else {
      std::fill_n(event_weights_.begin() + static_cast<ptrdiff_t>(first_node_event_index), 3,
                  node->speed);
    }
    return true;
  }
  return false;
}

// Called after a change that may have enabled any event.
void SimulatedFleet::EnableAllEvents() {
  event_weights_.clear();
  for (const SimulatedNode& node : nodes)
    event_weights_.insert(event_weights_.end(), 3, node.alive ? node.speed : 0);
  event_weights_.push_back(coordinator_speed_);
}

// Returns `decision.desired` with the nodes that it omits, which are as in `stored`.
static Dataset AddOmittedNodes(const Decision& decision, const Dataset& stored) {
  Dataset desired = decision.desired;
  for (auto& [name, service] : desired.services) {
    if (std::exchange(service.omitted_counts, {}).empty()) continue;
    service.nodes.insert_range(stored.service(name).nodes);
    for (const std::string& node : std::exchange(service.removed_nodes, {}))
      service.nodes.erase(node);
    service.present.insert_range(stored.service(name).present);
  }
  return desired;
}

bool SimulatedFleet::RunCoordinatorPass() {
  const Snapshot snapshot{stored, {}, {now_, wall_time_}, memory_};
  Decision decision = Reconcile(snapshot);
  const Decision reduced = ReconcileReduced(snapshot);
  if (AddOmittedNodes(reduced, stored) != decision.desired ||
      reduced.desired.new_events != decision.desired.new_events)
    throw std::logic_error("the reduced snapshot led to a different decision");
  if (reduced.next_deadline != decision.next_deadline)
    throw std::logic_error("the reduced snapshot led to a different deadline");
  memory_ = std::move(decision.memory);
  next_deadline_ = decision.next_deadline;
  std::map<std::string, std::set<std::string>> routed_ids;
  for (const auto& [name, service] : decision.desired.services) {
    const RouteTable routes = BuildRouteTable(service);
    if (BuildRouteTable(stored.service(name), reduced.desired.service(name)) != routes)
      throw std::logic_error("the reduced snapshot led to different routes");
    for (const auto& [node, route] : routes) {
      if (route.state == RouteState::kServing)
        routed_ids[name].insert(MakeNodeId(name, std::string(node)));
    }
  }
  if (decision.desired == stored && decision.desired.new_events.empty() &&
      routed_ids == routed_ids_)
    return false;
  routed_ids_ = std::move(routed_ids);
  CommitDataset(std::move(decision.desired));
  return true;
}

void SimulatedFleet::CommitDataset(Dataset next) {
  stored = std::move(next);
  std::erase_if(nodes, [&](const SimulatedNode& node) {
    return !stored.service(node.service).nodes.contains(node.name);
  });
}

bool SimulatedFleet::ReadAssignment(SimulatedNode& node) {
  const NodeRecord& record = stored.service(node.service).nodes.at(node.name);
  std::set<std::string> routed_callees;
  std::map<std::string, int64_t> rounds = node.seen_rounds;
  for (const std::string& name : stored.spec->services.at(node.service).calls) {
    const ServiceState& callee = stored.service(name);
    if (routed_ids_.contains(name)) routed_callees.insert_range(routed_ids_.at(name));
    if (MustAcknowledge(callee.round, record)) rounds[name] = callee.round.number;
  }
  const std::string target = stored.GetTarget(node.service, record);
  if (record == node.assignment.record && target == node.assignment.target &&
      routed_callees == node.routed_callees && rounds == node.seen_rounds) {
    return false;
  }
  Assignment assignment{.record = record, .target = target};
  node.progress = ReconcileProgress(node.progress, node.assignment.target, assignment, false);
  node.assignment = std::move(assignment);
  node.routed_callees = std::move(routed_callees);
  node.seen_rounds = std::move(rounds);
  return true;
}

bool SimulatedFleet::RunAgentStep(SimulatedNode& node) {
  LocalState& local = node.local;
  SwapProgress& progress = node.progress;
  if (NeedsStaging(local, progress, node.assignment)) {
    if (node.verify_failure_version == node.assignment.target) {
      progress.failure = Failure{node.verify_failure_version, "the verify hook exited with 1"};
    } else {
      progress.staged_version = node.assignment.target;
    }
    return true;
  }
  const auto step = GetNextStep(local, progress, node.assignment);
  if (step == SwapStep::kNone) return false;
  if (step == SwapStep::kReload && progress.swapping_to == node.reload_failure_version) {
    progress.failure = Failure{node.reload_failure_version, "the reload hook exited with 1"};
    node.has_failed_reload = true;
    return true;
  }
  local = ApplyStep(step, local, node.assignment);
  progress = ApplyStep(step, progress, node.assignment);
  return true;
}

bool SimulatedFleet::WriteNodeReport(SimulatedNode& node) {
  ServiceState& service = stored.services.at(node.service);
  NodeRecord& record = service.nodes.at(node.name);
  if (record != node.assignment.record) return false;
  if (record.leaving && !node.local.is_open() && !record.failure &&
      GetNextStep(node.local, node.progress, node.assignment) == SwapStep::kNone) {
    service.present.erase(node.name);
    record = AdvanceNodeRecord(record, node.local, node.progress, /*holds_lock=*/true);
    node.alive = false;
    return true;
  }
  const NodeRecord report =
      AdvanceNodeRecord(record, node.local, node.progress, /*holds_lock=*/true);
  auto& acks = service.present.at(node.name).acks;
  if (report == record && acks == node.seen_rounds) return false;
  record = report;
  acks = node.seen_rounds;
  return true;
}

void SimulatedFleet::RequestRollout(const std::string& version, bool rollback) {
  RequestRollout({version, version, rollback});
}

void SimulatedFleet::RequestRollout(const Rollout& rollout) {
  Release release;
  for (const auto& [name, unused] : stored.spec->services) release.artifacts[name];
  RunCommand([&](DatasetUpdate& dataset) { SubmitRollout(dataset, rollout, release); });
}

void SimulatedFleet::RunCommand(const std::function<void(DatasetUpdate&)>& decide) {
  DatasetUpdate next{stored};
  decide(next);
  CommitDataset(std::move(next));
  EnableAllEvents();
}

void SimulatedFleet::StartDeparture(SimulatedNode& node) {
  node.progress.leave_state = LeaveState::kAnnounced;
  EnableAllEvents();
}

void SimulatedFleet::KillNode(SimulatedNode& node) {
  node.alive = false;
  stored.services.at(node.service).present.erase(node.name);
  EnableAllEvents();
}

void SimulatedFleet::JoinNode(const std::string& service) {
  const std::string name = "new" + std::to_string(++joined_count_);
  nodes.push_back({.service = service, .name = name, .speed = 16});
  stored.services.at(service).nodes[name].address = "host:1";
  stored.services.at(service).present[name];
  EnableAllEvents();
}

void SimulatedFleet::AdvanceTime(Duration duration) {
  now_ += duration;
  wall_time_ += duration;
  EnableAllEvents();
}

bool SimulatedFleet::AdvanceToNextDeadline() {
  const std::optional<Instant> deadline = next_deadline_;
  if (deadline) AdvanceTime(std::chrono::ceil<Duration>(*deadline - now_));
  return deadline.has_value();
}

}  // namespace lockstep::test
