#include "agent/haproxy/gate_counts.h"

#include <algorithm>
#include <cstdlib>
#include <ranges>

#include "agent/haproxy/layout.h"
#include "common/base/text.h"

namespace lockstep {
namespace {

static_assert(kLatencyBucketCount <= layout::kCountKeysPerServer);

// Bounds the memory if TakeCounts() is not called.
constexpr size_t kMaxUntakenVersions = 256;

// Returns the number that follows `label` in `line`, or 0.
int64_t ParseNumberAfter(const std::string& line, std::string_view label) {
  const size_t index = line.find(label);
  return index == std::string::npos ? 0 : std::atoll(line.c_str() + index + label.size());
}

}  // namespace

void UpdateGateServers(const ProxyState& state, GateServers& servers) {
  std::erase_if(servers.versions,
                [&](const auto& entry) { return !state.servers.contains(entry.first); });
  for (const auto& [id, server] : state.servers) {
    if (!server.enabled || !layout::IsGateBackend(id.backend)) continue;
    const size_t instance = std::ranges::contains(layout::GetGateBackends(0), id.backend) ? 0 : 1;
    const std::string& header =
        state.variables.at(layout::GetInstanceName(layout::kVersionHeaderVariable, instance));
    servers.versions[id] = header == layout::kEmptyValue ? "" : header;
  }
}

std::vector<std::string> GetGateCountCommands(size_t instance_count) {
  std::vector<std::string> commands;
  for (size_t instance = 0; instance < instance_count; ++instance) {
    for (const std::string& backend : layout::GetGateBackends(instance)) {
      commands.push_back(fmt::format("show stat {} 4 -1", backend));
      commands.push_back(fmt::format("show table {}", backend));
    }
  }
  // Last, so that a process id in the output shows that the counters are complete.
  commands.emplace_back("show info");
  return commands;
}

GateCountTracker::Snapshot GateCountTracker::ParseSnapshot(const std::string& output) {
  Snapshot snapshot;
  std::vector<std::string> columns;
  std::string backend;  // Of the latest row of statistics, which precedes its table.
  for (const std::string& line : Split(output, '\n')) {
    if (line.starts_with("Pid: ")) {
      snapshot.pid = static_cast<int>(ParseNumberAfter(line, "Pid: "));
    } else if (line.starts_with("# pxname,")) {
      columns = Split(line, ',');
    } else if (line.starts_with("0x")) {
      // "0x55e0: key=128 use=0 exp=0 gpc0=3 http_req_cnt=8"
      snapshot.tables[backend][static_cast<int>(ParseNumberAfter(line, " key="))] = {
          .response_count = static_cast<uint32_t>(ParseNumberAfter(line, " http_req_cnt=")),
          .error_count = static_cast<uint32_t>(ParseNumberAfter(line, " gpc0="))};
    } else if (line.ends_with(',')) {
      const std::vector<std::string> cells = Split(line, ',');
      const auto get_text = [&](const char* column) {
        const auto index =
            static_cast<size_t>(std::ranges::find(columns, column) - columns.begin());
        return index < cells.size() ? cells[index] : "";
      };
      const auto get_number = [&](const char* column) {
        return std::atoll(get_text(column).c_str());
      };
      backend = cells.front();
      // `stot` includes failed connection attempts, which the gate turns into refusals.
      const int64_t sent_count =
          get_number("stot") - get_number("wredis") - get_number("wretr") - get_number("econ");
      snapshot.servers[{backend, get_text("svname")}] = {
          .id = static_cast<int>(get_number("sid")),
          .is_enabled = !get_text("status").starts_with("MAINT"),
          .in_flight_count = get_number("scur"),
          .unanswered_count = sent_count - get_number("req_tot"),
          .client_abort_count = get_number("cli_abrt"),
          .response_error_count = get_number("eresp")};
    }
  }
  return snapshot;
}

void GateCountTracker::Update(const std::string& output, const GateServers& servers) {
  Snapshot snapshot = ParseSnapshot(output);
  if (snapshot.pid == 0 || snapshot.pid != servers.pid) return;
  const bool is_baseline = previous_.pid != snapshot.pid && servers.is_inherited;
  if (previous_.pid != snapshot.pid) previous_ = {.pid = snapshot.pid};
  std::erase_if(previous_.servers,
                [&](const auto& entry) { return !snapshot.servers.contains(entry.first); });
  for (const auto& [server, counters] : snapshot.servers) {
    const auto versions = servers.versions.find(server);
    const bool is_known = versions != servers.versions.end();
    // The job that enabled this server has not finished. A later call takes its counts.
    if (!is_known && counters.is_enabled && !is_baseline) continue;
    RequestCounts increase =
        TakeResponses(server.backend, counters.id, snapshot.tables[server.backend]);
    // A request without a response has no latency, and must not count as slow.
    const uint64_t failure_count = TakeFailures(server, counters);
    increase.latency_buckets.front() += failure_count;
    increase.error_count += failure_count;
    if (!is_known || is_baseline || increase == RequestCounts()) continue;
    if (counts_.size() >= kMaxUntakenVersions) counts_.clear();
    counts_[versions->second] += increase;
  }
  // Includes the entries of deleted servers, whose ids will be reused.
  if (is_baseline) previous_.tables = std::move(snapshot.tables);
}

RequestCounts GateCountTracker::TakeResponses(const std::string& backend, int server_id,
                                              const Table& table) {
  RequestCounts increase;
  for (size_t bucket = 0; bucket < kLatencyBucketCount; ++bucket) {
    const auto found =
        table.find((server_id * layout::kCountKeysPerServer) + static_cast<int>(bucket));
    if (found == table.end()) continue;
    const auto& [key, entry] = *found;
    const TableEntry previous = std::exchange(previous_.tables[backend][key], entry);
    increase.latency_buckets[bucket] = entry.response_count - previous.response_count;
    increase.error_count += entry.error_count - previous.error_count;
  }
  return increase;
}

// Returns how many more requests have failed with no response. `eresp` alone is not that number. It
// counts a reset twice, includes failures after the headers, and omits a connection that the
// service closes if the client's connection was reused. So the unanswered requests give it bounds.
uint64_t GateCountTracker::TakeFailures(const ServerId& server, ServerCounters counters) {
  ServerCounters& previous = previous_.servers[server];
  int64_t unclassified_count =
      std::max<int64_t>(counters.unanswered_count - previous.classified_count, 0);
  unclassified_count -= std::clamp<int64_t>(
      counters.client_abort_count - previous.client_abort_count, 0, unclassified_count);
  const int64_t failure_count = std::clamp(
      counters.response_error_count - previous.response_error_count,
      std::max<int64_t>(unclassified_count - counters.in_flight_count, 0), unclassified_count);
  counters.classified_count = counters.unanswered_count - unclassified_count + failure_count;
  previous = counters;
  // The agent itself closes requests on a disabled server.
  return counters.is_enabled ? static_cast<uint64_t>(failure_count) : 0;
}

}  // namespace lockstep
