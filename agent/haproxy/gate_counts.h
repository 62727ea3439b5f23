// Converts the cumulative counters of HAProxy's gate into request counts by version. A gate gets
// new servers whenever its versions change, so the server of a request identifies them. Owned by
// the Sidecar. No I/O, and not thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "agent/haproxy/proxy_plan.h"
#include "common/routing/request_counts.h"

namespace lockstep {

// The gate's servers in one HAProxy process.
struct GateServers {
  int pid = 0;
  bool is_inherited = false;                 // An earlier agent may have reported its counters.
  std::map<ServerId, std::string> versions;  // As FormatVersionHeader() gives them.
};

// Assigns its instance's versions to each enabled server of the gate, and removes the deleted ones.
// `state` must match a plan.
void UpdateGateServers(const ProxyState& state, GateServers& servers);

// The admin commands whose output GateCountTracker::Update() takes.
std::vector<std::string> GetGateCountCommands(size_t instance_count);

class GateCountTracker {
 public:
  // Adds the increase since the previous call. Ignores `output` if it is truncated, or is not from
  // `servers.pid`. The first output of an inherited process is only a baseline.
  void Update(const std::string& output, const GateServers& servers);

  RequestCountsByVersions TakeCounts() { return std::exchange(counts_, {}); }

 private:
  // A stick table entry. Its counters wrap around.
  struct TableEntry {
    uint32_t response_count = 0;
    uint32_t error_count = 0;
  };
  using Table = std::map<int, TableEntry>;  // By key.

  struct ServerCounters {
    int id = 0;
    bool is_enabled = false;
    int64_t in_flight_count = 0;
    int64_t unanswered_count = 0;  // Sent with no response headers, including those in flight.
    int64_t client_abort_count = 0;
    int64_t response_error_count = 0;
    int64_t classified_count = 0;  // Of `unanswered_count`, as abandoned or as failed.
  };

  struct Snapshot {
    int pid = 0;
    std::map<ServerId, ServerCounters> servers;
    std::map<std::string, Table> tables;  // By backend.
  };

  static Snapshot ParseSnapshot(const std::string& output);
  RequestCounts TakeResponses(const std::string& backend, int server_id, const Table& table);
  uint64_t TakeFailures(const ServerId& server, ServerCounters counters);

  Snapshot previous_;
  RequestCountsByVersions counts_;
};

}  // namespace lockstep
