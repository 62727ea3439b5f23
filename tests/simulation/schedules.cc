#include "tests/simulation/schedules.h"

#include <algorithm>

namespace lockstep::test {
namespace {

// The number of serving nodes, by version and then by service.
using Counts = std::map<std::string, std::map<std::string, int>>;

class ScheduleSearch {
 public:
  ScheduleSearch(const Dataset& dataset, std::string target)
      : dataset_(dataset), target_(std::move(target)) {}

  bool CanFinish(const Counts& counts) {
    if (!visited_.insert(counts).second) return false;
    const double min_capacity =
        std::min(dataset_.spec->min_capacity, ComputeServingCapacity(counts)) - 1e-9;
    bool has_outdated_nodes = false;
    for (const auto& [version, services] : counts) {
      for (const auto& [service, count] : services) {
        if (version == target_ || count == 0) continue;
        has_outdated_nodes = true;
        Counts next = counts;
        if (--next[version][service] == 0 && HasServingCaller(next[version], service)) continue;
        if (ComputeServingCapacity(next) < min_capacity) continue;
        ++next[target_][service];
        if (CanFinish(next)) return true;
      }
    }
    return !has_outdated_nodes;
  }

 private:
  [[nodiscard]] bool HasServingCaller(std::map<std::string, int> serving,
                                      const std::string& service) const {
    return std::ranges::any_of(ListCallers(*dataset_.spec, service),
                               [&](const std::string& caller) { return serving[caller] > 0; });
  }

  [[nodiscard]] double ComputeServingCapacity(Counts counts) const {
    double capacity = 0;
    for (auto& version : counts) {
      auto& serving = version.second;
      double min_fraction = 1;
      for (const auto& [name, service] : dataset_.services) {
        min_fraction =
            std::min(min_fraction, serving[name] / static_cast<double>(service.nodes.size()));
      }
      capacity += min_fraction;
    }
    return capacity;
  }

  const Dataset& dataset_;
  const std::string target_;
  std::set<Counts> visited_;
};

}  // namespace

bool ScheduleExists(const SimulatedFleet& fleet, const std::string& version) {
  Counts counts;
  for (const auto& [service, unused] : fleet.stored.services) counts[version][service] = 0;
  for (const SimulatedNode& node : fleet.nodes) {
    // A closed node can swap without reducing capacity, so it counts as already on `version`.
    if (node.alive) ++counts[node.local.is_open() ? node.local.version : version][node.service];
  }
  return ScheduleSearch(fleet.stored, version).CanFinish(counts);
}

}  // namespace lockstep::test
