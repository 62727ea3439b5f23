// A dataset's spec: its services, their call graph and the rollout limits. Parsing and validation
// throw an invalid-input Error that names the offending key.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/units.h"
#include "common/routing/routing_config.h"

namespace lockstep {

class UserJson;

inline constexpr size_t kMaxServices = 512;  // Each shard counts.
inline constexpr int kMaxNodes = 100'000;
inline constexpr Duration kDefaultAbortGrace = std::chrono::seconds(30);
inline constexpr Duration kMaxRollbackAbortGrace = std::chrono::seconds(5);

// An absolute number of nodes, or a fraction of a service.
struct NodeCount {
  int nodes = 1;
  double fraction = 0;  // Used instead of `nodes` if greater than 0.

  // Returns the count for a service of `service_size` nodes. A fraction rounds down, to at least 1.
  [[nodiscard]] int Resolve(int service_size) const;
  [[nodiscard]] std::string text() const;
  bool operator==(const NodeCount&) const = default;
};

// Parses "3" or "25%".
NodeCount ParseNodeCount(std::string_view text);

struct ServiceSpec {
  std::vector<std::string> calls;
  NodeCount max_parallel;
  Protocol protocol = Protocol::kHttp;
  // A service without data still gets slots, so that it need not forward the version header.
  bool has_data = true;
  bool operator==(const ServiceSpec&) const = default;
};

// A rollout holds when `to` nodes of every service are on the new version.
struct CanaryStep {
  NodeCount to;
  std::optional<Duration> hold;  // nullopt: hold until `resume`.
  // The share of unpinned requests that gateways send to the target. nullopt: its share of
  // capacity.
  std::optional<double> traffic;

  [[nodiscard]] bool is_full_rollout() const { return to.fraction == 1; }
  bool operator==(const CanaryStep&) const = default;
};

// A factor that may exceed 1, in a form that is stored exactly.
struct Ratio {
  int thousandths = 0;

  [[nodiscard]] double value() const { return thousandths / 1000.0; }
  bool operator==(const Ratio&) const = default;
};

// The comparison of the target's live traffic with the stable version's. See analysis.h.
struct AnalysisSettings {
  Ratio max_error_ratio{2000};
  Ratio max_latency_ratio{3000};
  int min_requests = 300;
  Duration max_wait = std::chrono::seconds(15);
  Duration warm_up = std::chrono::seconds(10);
  bool hold_if_inconclusive = false;  // "on_inconclusive": "hold"
  bool operator==(const AnalysisSettings&) const = default;
};

// How much an artifact's size may differ from the stable version's, as a fraction of that.
struct SizeChangeLimits {
  Ratio shrink{500};
  Ratio growth{1000};
  bool operator==(const SizeChangeLimits&) const = default;
};

enum class SwapMode {
  kDrain,  // The node closes, and reloads once it has no request in flight.
  kHot,    // The node reloads while it serves.
};

// packaging/schemas/spec.toml defines the key, default and limits of each member.
struct Spec {
  std::string dataset;
  std::map<std::string, ServiceSpec> services;  // A sharded service has one entry per shard.
  double min_capacity = 0.5;
  Duration withdraw_timeout = std::chrono::seconds(10);
  Duration drain_timeout = std::chrono::minutes(1);
  Duration swap_timeout = std::chrono::minutes(10);
  Duration absent_grace = std::chrono::seconds(30);
  Duration drain_delay{};
  SwapMode swap_mode = SwapMode::kDrain;
  bool observe_only = false;  // "gate": "observe"
  bool cut_streams = true;
  std::vector<CanaryStep> steps;
  NodeCount max_failures{.nodes = 0};  // In one rollout, over all services.
  bool pause_on_failure = false;       // "on_failure": "pause"
  Duration fetch_timeout = std::chrono::hours(1);
  std::optional<Duration> forget_after = std::chrono::hours(1);  // nullopt: never.
  std::vector<std::string> windows;                              // See time_windows.h.
  bool queue_order = false;                                      // "order": "queue"
  bool exclusive_lock = false;                                   // "lock": "exclusive"
  int kept_version_count = 2;             // Finished versions on each node's disk.
  std::optional<NodeCount> max_fetching;  // Over all services.
  int subset_size = 256;  // Approximate number of a larger callee's nodes that each caller knows.
  // nullopt means kDefaultAbortGrace, on agents with Capability::kAbortGrace.
  std::optional<Duration> abort_grace;
  std::optional<AnalysisSettings> analysis = AnalysisSettings();         // nullopt: off.
  std::optional<SizeChangeLimits> max_size_change = SizeChangeLimits();  // nullopt: off.
  bool operator==(const Spec&) const = default;
};

// Reads and validates a spec file.
Spec ReadSpec(const UserJson& file);

// Throws on unsafe names, unknown callees, cycles and services that no call connects.
void ValidateSpec(const Spec& spec);

// A hot swap takes no node out of service, so it has no floor.
inline double GetCapacityFloor(const Spec& spec, std::optional<double> rollout_min_capacity) {
  return spec.swap_mode == SwapMode::kHot ? 0 : rollout_min_capacity.value_or(spec.min_capacity);
}

// How long a closing node waits for connected callers to stop sending, or to drain.
Duration GetCallerWaitTimeout(const Spec& spec);

// How long a node with call ports keeps its version after a request was aborted.
Duration GetAbortGrace(const Spec& spec, bool rollback = false);

// Returns all services in topological order. Requires a valid spec.
std::vector<std::string> SortCallersFirst(const Spec& spec);

// Returns the shards of `service`, or `service` itself if unsharded. Empty if it is unknown.
std::vector<std::string> ListShards(const Spec& spec, const std::string& service);

std::vector<std::string> ListCallers(const Spec& spec, const std::string& service);

}  // namespace lockstep
