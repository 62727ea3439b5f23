// The backend and variable names shared by HAProxy's configuration and its run-time commands.
//
// Each --call has a main pool of servers. On a gateway or a blue-green node it also has version
// pools, each for the requests that name one version. HAProxy 2.6 fixes `retries` per backend, so
// each pool has one backend per size class, and a variable names the one in use. Except in a
// stopping HAProxy, the main pool's backend is found faster, as the one that has servers.
//
// A running HAProxy outlives an upgrade of its agent, so the strings are fixed. In them, a pool is
// a "lane", the version header is the "stamp", and the retry backend is the "detour".
#pragma once

#include <fmt/core.h>

#include <array>
#include <cstddef>
#include <string>

namespace lockstep::layout {

// Whether `frontend` listens on a TCP port. An agent also applies this to the HAProxy of an earlier
// release, so these names must not change.
inline bool IsPublicFrontend(const std::string& frontend) {
  return frontend == "gate" || frontend == "http" || frontend.starts_with("call");
}

// Returns the name that a per-instance frontend, backend or variable has in `instance`.
inline std::string GetInstanceName(const std::string& name, size_t instance) {
  return instance == 0 ? name : fmt::format("{}_{}", name, instance);
}

// Per instance. A request whose version header equals the instance's goes to the first, and skips
// the checks that the second applies to all other requests.
inline constexpr const char* kExactVersionBackend = "exact";
inline constexpr const char* kVersionCheckBackend = "checked";

inline bool IsGateBackend(const std::string& backend) {
  return backend.starts_with(kExactVersionBackend) || backend.starts_with(kVersionCheckBackend);
}

inline std::array<std::string, 2> GetGateBackends(size_t instance) {
  return {GetInstanceName(kExactVersionBackend, instance),
          GetInstanceName(kVersionCheckBackend, instance)};
}

// A fixed server in each gate backend, which leads back into HAProxy and refuses every request.
inline constexpr const char* kRefusalServer = "refusal";

// Each gate backend has a stick table, whose key is server id * kCountKeysPerServer + latency
// bucket. HAProxy reuses the ids of deleted servers, so the table does not grow with each version.
inline constexpr int kCountKeysPerServer = 64;

// The ring buffer with the records of the access log, and the server that a gate's records name.
inline constexpr const char* kAccessLogRing = "access";
inline constexpr const char* kLocalServer = "local";

// Both lead to the agent's endpoints. If the agent does not respond, the first answers 200.
inline constexpr const char* kReadyBackend = "agent_ready";
inline constexpr const char* kAgentBackend = "agent";

inline constexpr int kMainPool = 0;
inline constexpr int kVersionPoolCount = 4;  // Numbered from 1.

// The pool of all nodes, including withdrawn ones. It gets the requests that the main pool has
// refused, because routes that stopped updating during a rollout may omit the only open node.
inline constexpr int kFallbackPool = kVersionPoolCount + 1;

// Tags the name of a server in the fallback pool if the routes list it as serving.
inline constexpr const char* kServingTag = "trusted";

struct SizeClass {
  size_t max_server_count;
  int retries;
  int connect_timeout_seconds;
};
// Under load a retry goes to any server except the previous one, so r retries miss the only good
// server of n with probability ((n - 2) / (n - 1))^r: at most about 2 in a million in the first
// three classes. A single server gets few retries, because each retry of a failed connection to it
// waits a second. It has no peer, so its connect timeout outlasts the retransmission of a SYN.
inline constexpr std::array<SizeClass, 4> kSizeClasses{
    {{1, 3, 4}, {4, 32, 1}, {16, 192, 1}, {SIZE_MAX, 1024, 1}}};

inline std::string GetBackendName(size_t call_index, int pool_index, size_t size_class) {
  return fmt::format("call{}_lane{}_size{}", call_index, pool_index, size_class);
}

// A retry cannot change backends. So this backend has two fixed servers that lead back into
// HAProxy: the first to the main pool, and the second to the fallback pool.
inline constexpr const char* kRetryBackendPrefix = "detour";

// Process variables. None is ever empty: kEmptyValue is stored instead.
inline constexpr const char* kEmptyValue = "none";
inline constexpr const char* kReadyVariable = "proc.ready";  // "yes" or kEmptyValue.
inline constexpr const char* kUnversionedRequestCountVariable = "proc.unstamped";

// Per instance.
inline constexpr const char* kGateOpenVariable = "proc.open";        // "yes" or kEmptyValue.
inline constexpr const char* kVersionHeaderVariable = "proc.stamp";  // The instance's versions.
// The Unix time until which the gate refuses requests, because callees serve another version.
inline constexpr const char* kMismatchUntilVariable = "proc.stranded";
// Part of the name of the gate's servers. A new server has no idle connections.
inline constexpr const char* kGenerationVariable = "proc.generation";

// Per instance, and absent with InstanceMode::kSingle. The gate selects an open instance by its
// whole version header, or else by the entry that the other open instance lacks.
inline constexpr const char* kSelectorHeaderVariable = "proc.selector_header";
inline constexpr const char* kSelectorEntryVariable = "proc.selector_entry";
// The header that the instance's call ports add. With kEmptyValue they refuse a call without one.
inline constexpr const char* kCallHeaderVariable = "proc.call_header";

// How many of kFullShare requests that match no selector go to instance 1. Variables are set in
// name order, so the selectors are set before the share.
inline constexpr const char* kShareVariable = "proc.share";
inline constexpr int kFullShare = 1'000'000;

// The stored AbortRecord. The time is in milliseconds of the monotonic clock, or 0 for none.
inline constexpr const char* kAbortCountVariable = "proc.abort_count";
inline constexpr const char* kAbortTimeVariable = "proc.abort_time";
inline constexpr int kUnknownAbortCount = -1;

// Set by HAProxy to the latest deadline that a gRPC call has reached, in Unix milliseconds.
inline constexpr const char* kMissedDeadlineVariable = "proc.missed_deadline";

// Set to 1 by HAProxy at the first call with, or without, Lockstep-Version.
inline constexpr const char* kCallWithHeaderVariable = "proc.call_with_header";
inline constexpr const char* kCallWithoutHeaderVariable = "proc.call_without_header";

// One dataset's entry in the version header, such as "index=T2".
inline std::string GetVersionEntryVariable(size_t dataset_index, size_t instance) {
  return GetInstanceName(fmt::format("proc.entry{}", dataset_index), instance);
}
inline std::string GetHeaderRequiredVariable(size_t dataset_index) {
  return fmt::format("proc.required{}", dataset_index);
}
inline std::string GetObserveOnlyVariable(size_t dataset_index) {
  return fmt::format("proc.observed{}", dataset_index);
}
inline std::string GetHasCallersVariable(size_t call_index) {
  return fmt::format("proc.call{}_inner", call_index);
}
// "yes" while the main pool, or a node's version pool, lacks some of the nodes.
inline std::string GetPartialPoolVariable(size_t call_index) {
  return fmt::format("proc.call{}_partial", call_index);
}
// Set by HAProxy while the fallback pool is in use.
inline std::string GetRoutesStaleVariable(size_t call_index) {
  return fmt::format("proc.call{}_doubted", call_index);
}

// Variables are set in name order, so a pool's backend is set before the entry that selects it.
inline std::string GetPoolBackendVariable(size_t call_index, int pool_index) {
  return fmt::format("proc.call{}_lane{}_backend", call_index, pool_index);
}
inline std::string GetPoolEntryVariable(size_t call_index, int pool_index) {
  return fmt::format("proc.call{}_lane{}_entry", call_index, pool_index);
}

}  // namespace lockstep::layout
