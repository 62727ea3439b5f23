#include "agent/membership/admission.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/base/text.h"
#include "common/storage/paths.h"

namespace lockstep {

std::string DescribeJoinBlocker(const Dataset& dataset, const std::string& name,
                                const AgentRole& role) {
  for (const auto& [path, reason] : dataset.corrupt_znodes) {
    // An unreadable release fails its own rollout, and must not block the next.
    if (!path.starts_with(paths::kReleases)) return fmt::format("waiting: {}: {}", path, reason);
  }
  if (!dataset.spec) {
    return fmt::format("waiting for the dataset {}; `lockstep apply` creates it", name);
  }
  const Spec& spec = *dataset.spec;
  if (role.service.empty() || spec.services.contains(role.service)) return "";
  if (ListShards(spec, role.service).empty()) {
    return "waiting for the spec to have this service: " +
           DescribeUnknownName("service", role.service, GetKeys(spec.services));
  }
  if (role.is_gateway) return "";
  return fmt::format("waiting: the service {} has shards, so this agent needs --shard",
                     role.service);
}

std::vector<std::string> ListCallees(const Dataset& dataset, const AgentRole& role,
                                     const std::vector<std::string>& previous_callees) {
  if (!role.is_gateway) return dataset.spec->services.at(role.service).calls;
  if (!role.service.empty()) return ListShards(*dataset.spec, role.service);
  std::vector<std::string> callees = GetKeys(dataset.spec->services);
  std::erase_if(callees, [&](const std::string& name) {
    if (!role.calls.empty()) return !std::ranges::contains(role.calls, name);
    // A former entry service keeps its routes: the gateway's clients may still be calling it.
    return dataset.HasCallers(name) && !std::ranges::contains(previous_callees, name);
  });
  return callees;
}

}  // namespace lockstep
