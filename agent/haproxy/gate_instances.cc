#include "agent/haproxy/gate_instances.h"

#include <algorithm>
#include <cmath>

#include "agent/haproxy/layout.h"

namespace lockstep {
namespace {

const Versions& GetPrimaryVersions(const RoutingConfig& config) {
  return config.gate.open ? config.gate.versions : config.outbound_versions;
}

// Ignores the datasets whose version is empty in `versions`.
bool HasProcessFor(const ServiceInstance& process, const Versions& versions) {
  return process.backend && std::ranges::all_of(versions, [&](const auto& entry) {
           const auto found = process.versions.find(entry.first);
           return entry.second.empty() ||
                  (found != process.versions.end() && found->second == entry.second);
         });
}

bool HasVariableValue(const ProxyVariables& variables, const std::string& name,
                      const std::string& value) {
  const auto found = variables.find(name);
  return found != variables.end() && found->second == value;
}

// Returns how well instance `index` matches `versions`. Higher is better.
int ScoreInstance(const ProxySettings& settings, const ProxyVariables& current_variables,
                  size_t index, const Versions& versions) {
  if (settings.has_process_per_instance())
    return !versions.empty() && HasProcessFor(settings.instances.at(index), versions) ? 1 : 0;
  int score = 0;
  for (const auto& [i, dataset] : std::views::enumerate(settings.datasets)) {
    if (HasVariableValue(current_variables, layout::GetVersionEntryVariable(i, index),
                         FormatVersionEntry(versions, dataset)))
      ++score;
  }
  return score;
}

}  // namespace

InstanceAssignment AssignInstances(const ProxySettings& settings, const RoutingConfig& config,
                                   const ProxyVariables& current_variables) {
  const GateState& gate = config.gate;
  const GateInstance primary{GetPrimaryVersions(config), config.outbound_versions, settings.backend,
                             gate.open};
  if (settings.is_single_instance()) return {.instances = {primary}};
  const bool is_standby_open = gate.open && !gate.standby_versions.empty();
  const GateInstance standby{
      is_standby_open ? gate.standby_versions : config.standby_outbound_versions,
      config.standby_outbound_versions, settings.backend, is_standby_open};

  const auto score_assignment = [&](size_t primary_index) {
    return ScoreInstance(settings, current_variables, primary_index, primary.versions) +
           ScoreInstance(settings, current_variables, 1 - primary_index, standby.versions);
  };
  // On a tie, as during a hot swap, the instance that gets all requests stays the primary.
  const bool has_all_requests = HasVariableValue(current_variables, layout::kShareVariable,
                                                 std::to_string(layout::kFullShare));
  InstanceAssignment assignment{.instances = {primary, standby}};
  if (score_assignment(1) + (has_all_requests ? 1 : 0) > score_assignment(0))
    assignment = {.instances = {standby, primary}, .primary_index = 1};
  if (!settings.has_process_per_instance()) return assignment;

  for (auto&& [instance, process] : std::views::zip(assignment.instances, settings.instances)) {
    instance.is_open = instance.is_open && HasProcessFor(process, instance.versions);
    instance.backend = process.backend;
    if (!instance.is_open) instance.versions = process.versions;
    if (process.backend) instance.outbound_versions = process.versions;
  }
  return assignment;
}

int ComputeInstanceShare(const InstanceAssignment& assignment, double standby_share) {
  const bool is_primary_open = assignment.instances.at(assignment.primary_index).is_open;
  const bool is_standby_open = assignment.instances.at(1 - assignment.primary_index).is_open;
  int share = is_standby_open ? layout::kFullShare : 0;
  if (is_primary_open) share = static_cast<int>(std::lround(share * standby_share));
  return assignment.primary_index == 0 ? share : layout::kFullShare - share;
}

ServiceInstance FindPrimaryProcess(const ProxySettings& settings, const RoutingConfig& config) {
  if (!settings.has_process_per_instance()) return {.backend = settings.backend};
  const ServiceInstance& process =
      settings.instances.at(AssignInstances(settings, config, {}).primary_index);
  return HasProcessFor(process, GetPrimaryVersions(config)) ? process : ServiceInstance();
}

std::array<std::string, 2> FindDifferingEntries(const Versions& first, const Versions& second) {
  for (const std::string& dataset : first | std::views::keys) {
    std::array entries{FormatVersionEntry(first, dataset), FormatVersionEntry(second, dataset)};
    if (!entries[0].empty() && !entries[1].empty() && entries[0] != entries[1]) return entries;
  }
  return {};
}

std::string FormatVersionEntry(const Versions& versions, const std::string& dataset) {
  const auto found = versions.find(dataset);
  return found == versions.end() ? "" : FormatVersionHeader({*found});
}

}  // namespace lockstep
