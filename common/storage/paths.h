// The paths of all znodes. schema.h has their structure and ACLs.
#pragma once

#include <string>
#include <string_view>

namespace lockstep::paths {

// Plain text.
inline constexpr std::string_view kVersionLabels = "/data";          // /<dataset>/<service>/<node>
inline constexpr std::string_view kUpdating = "/updating";           // /<dataset>/<service>/<node>
inline constexpr std::string_view kUpdated = "/updated";             // /<dataset>
inline constexpr std::string_view kLocks = "/locks";                 // /<service>/<contender>
inline constexpr std::string_view kElection = "/lockstep/election";  // /<contender>
inline constexpr std::string_view kEmbeddedElections =
    "/lockstep/stewards";                                            // /<dataset>/<contender>
inline constexpr std::string_view kNotified = "/lockstep/notified";  // /<dataset>

// Records.
inline constexpr std::string_view kRecordsRoot = "/lockstep";
inline constexpr std::string_view kSpecs = "/lockstep/specs";        // /<dataset>
inline constexpr std::string_view kRollouts = "/lockstep/rollouts";  // /<dataset>
inline constexpr std::string_view kReleases = "/lockstep/releases";  // /<dataset>/<version>
inline constexpr std::string_view kNodes = "/lockstep/nodes";        // /<dataset>/<service>/<node>
inline constexpr std::string_view kPresence = "/lockstep/presence";  // /<dataset>/<service>/<node>
inline constexpr std::string_view kGateways = "/lockstep/gateways";  // /<dataset>/<name>
inline constexpr std::string_view kRoutes = "/lockstep/routes";      // /<dataset>/<service>/<page>
inline constexpr std::string_view kSplits = "/lockstep/splits";      // /<dataset>
inline constexpr std::string_view kSlotQuotas = "/lockstep/turns";   // /<dataset>
inline constexpr std::string_view kHistory = "/lockstep/history";    // /<dataset>
inline constexpr std::string_view kTimings = "/lockstep/timings";    // /<dataset>/<rollout>
inline constexpr std::string_view kStatistics =
    "/lockstep/statistics";  // /<dataset>/<service>,<node>[,target]

// BuildPath(kVersionLabels, "index", "a") returns "/data/index/a".
template <typename... Names>
std::string BuildPath(std::string_view root, const Names&... names) {
  std::string path(root);
  (path.append("/").append(names), ...);
  return path;
}

// Returns the election path for the agents of `dataset` in queue order or, if `dataset` is empty,
// for coordinators.
inline std::string GetElectionPath(const std::string& dataset) {
  return dataset.empty() ? std::string(kElection) : BuildPath(kEmbeddedElections, dataset);
}

}  // namespace lockstep::paths
