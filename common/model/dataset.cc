#include "common/model/dataset.h"

#include <algorithm>

namespace lockstep {

int ServiceState::size() const {
  auto size = static_cast<int>(nodes.size());
  for (const auto& [node, omitted_count] : omitted_counts) size += omitted_count;
  return size;
}

int ServiceState::GetRepresentedNodeCount(const std::string& node) const {
  const auto found = omitted_counts.find(node);
  return found == omitted_counts.end() ? 1 : 1 + found->second;
}

const FetchProgress* ServiceState::FindFetchProgress(const std::string& node) const {
  const auto found = present.find(node);
  return found != present.end() && found->second.fetch ? &*found->second.fetch : nullptr;
}

const ServiceState& Dataset::service(const std::string& name) const {
  static const ServiceState unknown;
  const auto found = services.find(name);
  return found == services.end() ? unknown : found->second;
}

double Dataset::GetCapacityFloor() const {
  return lockstep::GetCapacityFloor(*spec, rollouts.active.and_then(&Rollout::min_capacity));
}

int Dataset::GetMaxParallel(const std::string& name) const {
  const NodeCount spec_limit = spec->services.at(name).max_parallel;
  const NodeCount limit =
      rollouts.active ? rollouts.active->max_parallel.value_or(spec_limit) : spec_limit;
  return limit.Resolve(service(name).size());
}

std::string Dataset::GetTarget(const std::string& name) const {
  std::string target = rollouts.target();
  if (rollouts.LacksArtifact(target, name)) target.clear();
  return target;
}

std::string Dataset::GetTarget(const std::string& name, const NodeRecord& node) const {
  return node.fallback_version.empty() ? GetTarget(name) : node.fallback_version;
}

const CanaryStep* Dataset::current_step() const {
  if (!rollouts.active || !rollouts.active->step) return nullptr;
  const size_t index = *rollouts.active->step;
  return index < spec->steps.size() ? &spec->steps[index] : nullptr;
}

bool Dataset::IsBeingAnalyzed() const {
  return spec->analysis && !spec->queue_order && rollouts.active && rollouts.active->analysis &&
         rollouts.active->analysis->verdict != Verdict::kWorse;
}

bool Dataset::AwaitsVerdict() const {
  if (!IsBeingAnalyzed()) return false;
  const Analysis& analysis = rollouts.active.value().analysis.value();
  return analysis.verdict == Verdict::kPending ||
         (analysis.verdict == Verdict::kInconclusive &&
          spec->analysis.value().hold_if_inconclusive && !analysis.is_accepted);
}

std::vector<std::string> Dataset::FindNodes(
    const std::function<bool(const NodeRecord&, bool)>& predicate) const {
  std::vector<std::string> ids;
  for (const auto& [name, unused] : spec->services) {
    service(name).ForEachNode(
        [&](const std::string& node, const NodeRecord& record, const Presence* presence) {
          if (predicate(record, presence != nullptr)) ids.push_back(MakeNodeId(name, node));
        });
  }
  return ids;
}

FetchedBytes Dataset::SumFetchedBytes(const std::string& rollout_id) const {
  const bool is_active = rollouts.active && rollouts.active->id == rollout_id;
  FetchedBytes sum;
  for (const auto& [name, state] : services) {
    state.ForEachNode([&](const std::string&, const NodeRecord& record, const Presence* presence) {
      if (record.times.rollout == rollout_id) sum += record.times.fetched;
      if (is_active && presence && presence->fetch) sum += presence->fetch->fetched;
    });
  }
  return sum;
}

bool Dataset::HasCallers(const std::string& name) const {
  return std::ranges::any_of(ListCallers(*spec, name), [&](const std::string& caller) {
    return !rollouts.LacksArtifact(rollouts.stable(), caller);
  });
}

Event& DatasetUpdate::AddEvent(EventKind kind, std::string text, std::vector<std::string> nodes) {
  return new_events.emplace_back(kind, author, std::move(text), std::move(nodes));
}

Event& DatasetUpdate::AddEvent(const Rollout& rollout, EventKind kind, std::string text,
                               std::vector<std::string> nodes) {
  Event& event = AddEvent(kind, std::move(text), std::move(nodes));
  event.rollout = rollout.id;
  event.version = rollout.version;
  return event;
}

ExternalSlotUsage OverlappingDatasets::GetSlotUsage(const std::string& service) const {
  const auto found = slot_usage.find(service);
  return found == slot_usage.end() ? ExternalSlotUsage() : found->second;
}

std::string MakeNodeId(const std::string& service, const std::string& node) {
  return service + "/" + node;
}

std::string MakeGatewayId(const std::string& name) { return "gateway " + name; }

}  // namespace lockstep
