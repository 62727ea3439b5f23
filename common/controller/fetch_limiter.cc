#include "common/controller/fetch_limiter.h"

#include <algorithm>

namespace lockstep {
namespace {

struct FetchRequest {
  NodeRecord* record;
  std::string version;
};

struct FetchQueue {
  int node_count = 0;
  int fetched_or_permitted_count = 0;  // Nodes that have the data or a fetch permit.
  std::vector<FetchRequest> requests;  // The last element is granted next.

  // Returns 2, above any fraction, if `requests` is empty, so that this queue sorts last.
  [[nodiscard]] double fetched_or_permitted_fraction() const {
    return requests.empty() ? 2 : 1.0 * fetched_or_permitted_count / node_count;
  }
};

}  // namespace

void GrantFetchPermits(Dataset& dataset) {
  int total_node_count = 0;
  int fetching_count = 0;
  std::vector<FetchQueue> queues;
  for (auto& [name, service] : dataset.services) {
    FetchQueue& queue = queues.emplace_back(FetchQueue{.node_count = service.size()});
    for (auto& [node, record] : service.nodes) {
      // A node that is absent but not lost may still be fetching.
      if (record.lost) record.fetch_permit.clear();
      if (!dataset.spec->max_fetching) continue;
      const std::string target = dataset.GetTarget(name, record);
      const bool failed = record.failure && (dataset.rollouts.active || !record.failure->retryable);
      // A node may also fetch to repair its loaded version.
      const auto is_needed = [&](const std::string& version) {
        return version == target || record.HasLoaded(version);
      };
      if (failed || !is_needed(record.fetch_permit)) record.fetch_permit.clear();
      const bool has_permit = !record.fetch_permit.empty();
      const FetchProgress* const fetch = service.FindFetchProgress(node);
      fetching_count += has_permit ? 1 : 0;
      if (has_permit || record.staged == target || record.HasLoaded(target)) {
        queue.fetched_or_permitted_count += service.GetRepresentedNodeCount(node);
      }
      if (!has_permit && !failed && fetch && fetch->is_awaiting_permit() &&
          is_needed(fetch->version)) {
        queue.requests.push_back({&record, fetch->version});
      }
    }
    total_node_count += queue.node_count;
    // Nodes that are out of service until they have the data go first.
    std::ranges::reverse(queue.requests);
    std::ranges::stable_partition(queue.requests, [](const FetchRequest& request) {
      return request.record->is_in_service();
    });
  }
  if (!dataset.spec->max_fetching) return;
  for (int free_permit_count =
           dataset.spec->max_fetching->Resolve(total_node_count) - fetching_count;
       free_permit_count > 0; --free_permit_count) {
    FetchQueue& queue =
        *std::ranges::min_element(queues, {}, &FetchQueue::fetched_or_permitted_fraction);
    if (queue.requests.empty()) return;
    queue.requests.back().record->fetch_permit = queue.requests.back().version;
    queue.requests.pop_back();
    ++queue.fetched_or_permitted_count;
  }
}

}  // namespace lockstep
