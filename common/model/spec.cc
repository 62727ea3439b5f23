#include "common/model/spec.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <ranges>
#include <set>
#include <utility>

#include "common/base/settings.h"
#include "common/model/time_windows.h"
#include "common/routing/names.h"

namespace lockstep {
namespace {

constexpr int kMaxAnalysisRatio = 1000;
constexpr int kMaxMinRequests = 1'000'000;
constexpr int kMaxGrowthPercent = 100'000;

// A service and a spec as the user wrote them, before ExpandShards.
struct UnexpandedService : ServiceSpec {
  std::optional<int> shard_count;
};
struct UnexpandedSpec : Spec {
  std::map<std::string, int> shard_counts;  // Only for the services that have shards.
};

std::vector<std::string> ReadCallees(const UserJson& list) {
  std::set<std::string> callees;
  for (const UserJson& callee : list.GetItems()) callees.insert(callee.GetText());
  return {callees.begin(), callees.end()};
}

void ReadServices(const UserJson& object, Settings<UnexpandedService> settings,
                  UnexpandedSpec& spec) {
  const auto defaults = WithDefaults<UnexpandedService>(settings);
  for (const auto& [name, entry] : object.GetMembers()) {
    WithErrorContext(object.GetLocation(), [&] { return CheckName("service", name); });
    const UnexpandedService service = ReadObject(entry, settings, defaults);
    spec.services[name] = service;
    if (service.shard_count) spec.shard_counts[name] = *service.shard_count;
  }
}

// Returns nullopt for `keyword`.
std::optional<Duration> ParseDurationOrKeyword(std::string_view text, std::string_view keyword) {
  if (text == keyword) return std::nullopt;
  try {
    return ParseDuration(text);
  } catch (const Error& error) {
    ThrowInvalidInput(R"({}; or write "{}")", error.what(), keyword);
  }
}

NodeCount ParseMaxFailures(const std::string& text) {
  if (!text.ends_with('%')) return {.nodes = ParseInteger(text, 0, kMaxNodes)};
  return {.nodes = 0, .fraction = ParsePercent(text)};
}

Ratio RoundToRatio(double value) { return {static_cast<int>(std::lround(value * 1000))}; }

Ratio ParseRatio(std::string_view text, int min_value, int max_value) {
  return RoundToRatio(ParseDecimal(text, min_value, max_value));
}

Ratio ParsePercentAsRatio(std::string_view text, int max_percent) {
  return RoundToRatio(ParsePercentUpTo(text, max_percent));
}

std::vector<CanaryStep> ReadSteps(const UserJson& list, Settings<CanaryStep> settings,
                                  size_t max_count) {
  std::vector<CanaryStep> steps;
  for (const UserJson& entry : list.GetItems()) {
    const CanaryStep step = ReadObject(entry, settings, WithDefaults<CanaryStep>(settings));
    const NodeCount& to = step.to;
    for (const CanaryStep& earlier : steps) {
      const bool shrinks = to.fraction > 0
                               ? to.fraction < earlier.to.fraction
                               : earlier.is_full_rollout() || to.nodes < earlier.to.nodes;
      if (!shrinks) continue;
      ThrowInvalidInput(R"({}: {} comes after {}, but "to" counts every node so far)",
                        entry.GetLocation(), to.text(), earlier.to.text());
    }
    steps.push_back(step);
    if (steps.size() > max_count)
      ThrowInvalidInput("{}: {} is the limit", list.GetLocation(), max_count);
  }
  return steps;
}

std::vector<std::string> ReadWindows(const UserJson& list, size_t max_count) {
  std::vector<std::string> windows;
  for (const UserJson& entry : list.GetItems()) {
    windows.push_back(entry.ParseWith(CheckWindow));
    if (windows.size() > max_count)
      ThrowInvalidInput("{}: {} is the limit", list.GetLocation(), max_count);
  }
  if (windows.empty()) {
    ThrowInvalidInput("{}: an empty list could mean always or never; leave the key out for always",
                      list.GetLocation());
  }
  return windows;
}

#include "common/model/spec_settings.inc"

// Replaces each sharded service with its shards. A caller calls every shard.
void ExpandShards(UnexpandedSpec& spec) {
  // Checked before the callee lists are built, since their total size is quadratic in this count.
  size_t service_count = spec.services.size();
  for (const auto& [name, shard_count] : spec.shard_counts) service_count += shard_count - 1;
  if (service_count > kMaxServices) {
    ThrowInvalidInput(
        "services: there are {}, counting each shard, and the limit is {}; use fewer shards, or "
        "split the dataset",
        service_count, kMaxServices);
  }
  const auto get_shard_names = [&](const std::string& service) {
    if (!spec.shard_counts.contains(service)) return std::vector{service};
    return std::views::iota(0, spec.shard_counts.at(service)) |
           std::views::transform(std::bind_front(ShardName, service)) |
           std::ranges::to<std::vector>();
  };
  for (auto& [name, service] : std::exchange(spec.services, {})) {
    for (const std::string& callee : std::exchange(service.calls, {})) {
      service.calls.append_range(get_shard_names(callee));
    }
    for (const std::string& shard : get_shard_names(name)) spec.services[shard] = service;
  }
}

void RequireConnected(const Spec& spec) {
  std::set<std::string> reached{StripShardSuffix(spec.services.begin()->first)};
  std::set<std::pair<std::string, std::string>> calls;
  for (const auto& [name, service] : spec.services) {
    for (const std::string& callee : service.calls)
      calls.emplace(StripShardSuffix(name), StripShardSuffix(callee));
  }
  for (size_t previous_count = 0; previous_count != reached.size();) {
    previous_count = reached.size();
    for (const auto& [caller, callee] : calls) {
      if (reached.contains(caller) || reached.contains(callee)) reached.insert({caller, callee});
    }
  }
  std::vector<std::string> disconnected = GetKeys(spec.services);
  std::erase_if(disconnected,
                [&](const std::string& name) { return reached.contains(StripShardSuffix(name)); });
  if (!disconnected.empty()) {
    ThrowInvalidInput(
        "services: no call connects {} with {}; add the missing \"calls\", or give them a dataset "
        "of their own",
        FormatTruncatedList(disconnected), FormatTruncatedList({reached.begin(), reached.end()}));
  }
}

// The parser has the same limits, so these fail only for a stored spec.
void ValidateRanges(const Spec& spec) {
  const auto require_range = [](std::string_view key, double value, int min_value, int max_value,
                                std::string_view unit = "") {
    if (value >= min_value && value <= max_value) return;
    ThrowInvalidInput("{0}: {1:g}{4} is not from {2}{4} to {3}{4}", key, value, min_value,
                      max_value, unit);
  };
  const auto require_duration = [&](std::string_view key, Duration duration) {
    require_range(key, std::chrono::duration<double>(duration).count(), 0,
                  kMaxDuration / std::chrono::seconds(1), "s");
  };
  if (const auto& analysis = spec.analysis) {
    require_range("analysis.max_error_ratio", analysis->max_error_ratio.value(), 1,
                  kMaxAnalysisRatio);
    require_range("analysis.max_latency_ratio", analysis->max_latency_ratio.value(), 1,
                  kMaxAnalysisRatio);
    require_range("analysis.min_requests", analysis->min_requests, 1, kMaxMinRequests);
    require_duration("analysis.max_wait", analysis->max_wait);
    require_duration("analysis.warm_up", analysis->warm_up);
  }
  if (const auto& limits = spec.max_size_change) {
    require_range("max_size_change.shrink", limits->shrink.value() * 100, 0, 100, "%");
    require_range("max_size_change.growth", limits->growth.value() * 100, 0, kMaxGrowthPercent,
                  "%");
  }
  for (const auto& [index, step] : std::views::enumerate(spec.steps))
    require_range(fmt::format("steps[{}].traffic", index), step.traffic.value_or(0) * 100, 0, 100,
                  "%");
}

[[noreturn]] void ThrowAnalysisInQueueOrder() {
  ThrowInvalidInput(
      R"(analysis: with "order": "queue", there is no coordinator to compare the versions' )"
      R"(traffic; remove "analysis" or "order")");
}

void ValidateQueueOrder(const Spec& spec) {
  const auto reject_if = [](bool is_invalid, const char* key, const char* rule) {
    if (!is_invalid) return;
    ThrowInvalidInput(
        R"({}: with "order": "queue", {}; anything more needs a coordinator, so drop "order")", key,
        rule);
  };
  if (spec.analysis && *spec.analysis != AnalysisSettings()) ThrowAnalysisInQueueOrder();
  reject_if(spec.services.size() > 1, "services", "there is one service, with no shards");
  reject_if(!spec.steps.empty(), "steps", "every node swaps without a canary hold");
  reject_if(!spec.windows.empty(), "windows", "nodes swap at any time");
  reject_if(!spec.pause_on_failure, "on_failure", "a failure stops the queue");
  reject_if(spec.max_failures != NodeCount{0}, "max_failures", "the first failure stops the queue");
  const auto& [name, service] = *spec.services.begin();
  if (spec.exclusive_lock && service.max_parallel != NodeCount{1}) {
    ThrowInvalidInput(
        R"(services.{}.max_parallel: an exclusive lock has one permit; for more, use "lock": "sequential")",
        name);
  }
}

}  // namespace

int NodeCount::Resolve(int service_size) const {
  return fraction > 0 ? std::max(1, static_cast<int>(fraction * service_size + 1e-9)) : nodes;
}

std::string NodeCount::text() const {
  return fraction > 0 ? fmt::format("{:g}%", fraction * 100) : FormatCount(nodes, "node");
}

NodeCount ParseNodeCount(std::string_view text) {
  if (!text.ends_with('%')) return {.nodes = ParseInteger(text, 1, kMaxNodes)};
  const double fraction = ParsePercent(text);
  if (fraction == 0) ThrowInvalidInput("{} selects no nodes; write more than 0%", Quote(text));
  return {.fraction = fraction};
}

Spec ReadSpec(const UserJson& file) {
  UnexpandedSpec spec =
      ReadObject(file, kSpecSettings, WithDefaults<UnexpandedSpec>(kSpecSettings));
  if (!file.Find("on_failure")) spec.pause_on_failure = spec.queue_order;
  WithErrorContext(file.GetLocation(), [&] {
    // ValidateSpec cannot distinguish explicit default settings from an omitted key.
    if (spec.queue_order && spec.analysis && file.Find("analysis")) ThrowAnalysisInQueueOrder();
    // Validate before expansion too, so that an error names the service as the user wrote it.
    ValidateSpec(spec);
    ExpandShards(spec);
    ValidateSpec(spec);
  });
  return spec;
}

void ValidateSpec(const Spec& spec) {
  if (spec.services.empty() || spec.services.size() > kMaxServices) {
    ThrowInvalidInput("services: a dataset has from 1 to {} services, counting each shard",
                      kMaxServices);
  }
  if (spec.swap_mode == SwapMode::kHot && spec.services.size() > 1) {
    ThrowInvalidInput(
        "swap: \"hot\" is for one service with no shards, because a node that does not drain "
        "cannot be paired");
  }
  if (spec.swap_mode == SwapMode::kHot &&
      std::ranges::any_of(spec.steps,
                          [](const CanaryStep& step) { return step.traffic.has_value(); })) {
    ThrowInvalidInput(
        R"(steps: "traffic" needs "swap": "drain", because a node gets requests throughout a hot swap)");
  }
  if (spec.kept_version_count < 1) ThrowInvalidInput("keep: must be at least 1");
  if (spec.subset_size < 1) ThrowInvalidInput("subset: must be at least 1");
  ValidateRanges(spec);
  if (spec.queue_order) ValidateQueueOrder(spec);
  if (spec.exclusive_lock && !spec.queue_order)
    ThrowInvalidInput(R"(lock: "exclusive" is for "order": "queue")");
  if (spec.drain_delay >= spec.swap_timeout) {
    ThrowInvalidInput("drain_delay: it is part of a swap, so it must be shorter than swap_timeout");
  }
  for (const auto& entry : spec.services) {
    WithErrorContext("services", [&] { return CheckServiceName(entry.first); });
    for (const std::string& callee : entry.second.calls) {
      if (spec.services.contains(callee)) continue;
      ThrowInvalidInput("services.{}.calls: {}", entry.first,
                        DescribeUnknownName("service", callee, GetKeys(spec.services)));
    }
  }
  SortCallersFirst(spec);
  RequireConnected(spec);
}

Duration GetCallerWaitTimeout(const Spec& spec) {
  return std::max(spec.withdraw_timeout, spec.drain_timeout);
}

Duration GetAbortGrace(const Spec& spec, bool rollback) {
  const Duration grace = spec.abort_grace.value_or(kDefaultAbortGrace);
  return rollback ? std::min(grace, kMaxRollbackAbortGrace) : grace;
}

std::vector<std::string> SortCallersFirst(const Spec& spec) {
  std::vector<std::string> call_path;
  std::vector<std::string> order;
  std::set<std::string> seen;
  // Appends `service` to `order` after everything that it calls.
  const auto visit = [&](this const auto& self, const std::string& service) -> void {
    if (const auto cycle_start = std::ranges::find(call_path, service);
        cycle_start != call_path.end()) {
      ThrowInvalidInput("services: the calls form a cycle: {} -> {}",
                        Join({cycle_start, call_path.end()}, " -> "), service);
    }
    if (!seen.insert(service).second) return;
    call_path.push_back(service);
    for (const auto& callee : std::views::reverse(spec.services.at(service).calls)) self(callee);
    call_path.pop_back();
    order.push_back(service);
  };
  for (const auto& [name, service] : std::views::reverse(spec.services)) visit(name);
  std::ranges::reverse(order);
  return order;
}

std::vector<std::string> ListShards(const Spec& spec, const std::string& service) {
  std::vector<std::string> names = GetKeys(spec.services);
  std::erase_if(names, [&](const auto& name) {
    return name != service && StripShardSuffix(name) != service;
  });
  return names;
}

std::vector<std::string> ListCallers(const Spec& spec, const std::string& service) {
  std::vector<std::string> callers;
  for (const auto& [name, caller] : spec.services) {
    if (std::ranges::contains(caller.calls, service)) callers.push_back(name);
  }
  return callers;
}

}  // namespace lockstep
