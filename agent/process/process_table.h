// The processes that an agent with --exec runs, and the decisions that depend only on them. The
// agent writes the table, and the supervisors read it. Pure, except for the functions that take a
// `directory`, which block and throw on failure.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "agent/haproxy/settings.h"
#include "common/base/files.h"

namespace lockstep {

using Environment = std::map<std::string, std::string>;

struct ProcessEntry {
  Versions versions;      // Empty if the instance has no process.
  std::string launch_id;  // Its supervisor stops when this changes. Empty while it is stopping.
  int port = 0;
  std::map<std::string, int> call_ports;  // By callee. They outlast the process.
  Environment environment;
  bool is_standby = false;  // The other process has the node's versions.

  [[nodiscard]] bool has_process() const { return !versions.empty(); }
  [[nodiscard]] bool is_active() const { return !launch_id.empty(); }
  bool operator==(const ProcessEntry&) const = default;
};

struct ProcessTable {
  std::string command;
  std::vector<ProcessEntry> entries = std::vector<ProcessEntry>(kInstanceCount);
  std::string directory_id;  // GetProcessDirectoryId() at the time of the write.
  bool operator==(const ProcessTable&) const = default;
};

// Returns the active instance that has all of `versions`, or nullopt if `versions` is empty. If
// both have them, returns the one that is not the standby.
std::optional<size_t> FindInstance(const ProcessTable& table, const Versions& versions);

// Returns the instance for a new process, which never replaces the one with `kept_versions`. It
// replaces any other process rather than run beside it.
size_t ChooseInstance(const ProcessTable& table, const Versions& kept_versions);

Address MakeLoopbackAddress(int port);
ServiceInstances ToServiceInstances(const ProcessTable& table);

// Returns the variables of the process of `entry`, which must have one. Those without a dataset in
// their name describe its first dataset.
Environment BuildEnvironment(const ProcessEntry& entry, const fs::path& data_dir,
                             const std::string& service, const std::string& node);

// Throws if two of `names`, which are datasets or callees, would have the same variables.
void CheckVariableSuffixes(const std::vector<std::string>& names);

// The directory of the table. It has a subdirectory for each instance.
fs::path GetProcessDirectory(const fs::path& data_dir);

// Differs after a reboot and for a copy of `directory`, where recorded pids and ports are invalid.
std::string GetProcessDirectoryId(const fs::path& directory);

// Returns nullopt if there is no table.
std::optional<ProcessTable> ReadProcessTable(const fs::path& directory);
void WriteProcessTable(const fs::path& directory, ProcessTable table);

}  // namespace lockstep
