#include "agent/process/process_table.h"

#include <sys/stat.h>

#include <algorithm>
#include <cctype>

#include "agent/store/data_directory.h"
#include "agent/store/version_directory.h"
#include "common/base/stored_format.h"
#include "common/runtime/process.h"

namespace lockstep {

void MapFields(auto& fields, ProcessEntry& entry) {
  fields.Required("versions", entry.versions);
  fields.Required("launch_id", entry.launch_id);
  fields.Required("port", entry.port);
  fields.Required("call_ports", entry.call_ports);
  fields.Required("environment", entry.environment);
  fields.Required("standby", entry.is_standby);
}

void MapFields(auto& fields, ProcessTable& table) {
  fields.Required("command", table.command);
  fields.Required("instances", table.entries);
  fields.Required("directory_id", table.directory_id);
}

namespace {

// The supervisors of an earlier release keep reading the table after an upgrade.
constexpr StoredFormat kProcessTableFormat{.number = 1};
constexpr const char* kProcessTableFileName = "instances.json";
constexpr size_t kMaxProcessTableBytes = size_t{4} << 20;

// "word-list@0" becomes "WORD_LIST_0".
std::string ToVariableSuffix(std::string name) {
  for (char& character : name) {
    const auto byte = static_cast<unsigned char>(character);
    character = std::isalnum(byte) ? static_cast<char>(std::toupper(byte)) : '_';
  }
  return name;
}

}  // namespace

std::optional<size_t> FindInstance(const ProcessTable& table, const Versions& versions) {
  std::optional<size_t> found;
  for (size_t index = 0; index < kInstanceCount && !versions.empty(); ++index) {
    const ProcessEntry& entry = table.entries[index];
    if (entry.is_active() && std::ranges::includes(entry.versions, versions) &&
        (!found || table.entries[*found].is_standby))
      found = index;
  }
  return found;
}

size_t ChooseInstance(const ProcessTable& table, const Versions& kept_versions) {
  if (const std::optional<size_t> kept = FindInstance(table, kept_versions)) return 1 - *kept;
  return table.entries[1].has_process() ? 1 : 0;
}

Address MakeLoopbackAddress(int port) { return {"127.0.0.1", port}; }

ServiceInstances ToServiceInstances(const ProcessTable& table) {
  ServiceInstances instances;
  for (size_t index = 0; index < kInstanceCount; ++index) {
    const ProcessEntry& entry = table.entries[index];
    instances[index].versions = entry.versions;
    if (entry.has_process()) instances[index].backend = MakeLoopbackAddress(entry.port);
    for (const auto& [callee, port] : entry.call_ports)
      instances[index].calls[callee] = MakeLoopbackAddress(port);
  }
  return instances;
}

Environment BuildEnvironment(const ProcessEntry& entry, const fs::path& data_dir,
                             const std::string& service, const std::string& node) {
  const size_t shard_separator = service.find('@');
  Environment environment{
      {"PORT", std::to_string(entry.port)},
      {"LOCKSTEP_SERVICE", StripShardSuffix(service)},
      {"LOCKSTEP_SHARD",
       shard_separator == std::string::npos ? "" : service.substr(shard_separator + 1)},
      {"LOCKSTEP_NODE", node}};
  for (const auto& [dataset, version] : entry.versions) {
    const std::string path = VersionDirectory(data_dir / dataset).GetVersionPath(version);
    environment.insert({{"LOCKSTEP_DATASET", dataset},
                        {"LOCKSTEP_VERSION", version},
                        {"LOCKSTEP_DATA_PATH", path},
                        {"LOCKSTEP_VERSION_" + ToVariableSuffix(dataset), version},
                        {"LOCKSTEP_DATA_PATH_" + ToVariableSuffix(dataset), path}});
  }
  for (const auto& [callee, port] : entry.call_ports) {
    environment.emplace("LOCKSTEP_CALL_" + ToVariableSuffix(callee),
                        "http://" + FormatAddress(MakeLoopbackAddress(port)));
  }
  return environment;
}

void CheckVariableSuffixes(const std::vector<std::string>& names) {
  std::map<std::string, std::string> names_by_suffix;
  for (const std::string& name : names) {
    const auto [other, inserted] = names_by_suffix.emplace(ToVariableSuffix(name), name);
    if (!inserted) {
      ThrowInvalidInput("{} and {} are both {} in the name of an environment variable; rename one",
                        other->second, name, other->first);
    }
  }
}

fs::path GetProcessDirectory(const fs::path& data_dir) {
  return data_dir / kPrivateDirectory / "exec";
}

std::string GetProcessDirectoryId(const fs::path& directory) {
  struct stat status{};
  if (::stat(directory.c_str(), &status) != 0) ThrowFileError("read", directory);
  return fmt::format("{}:{}", ReadBootId(), status.st_ino);
}

std::optional<ProcessTable> ReadProcessTable(const fs::path& directory) {
  const fs::path path = directory / kProcessTableFileName;
  if (!fs::exists(path)) return std::nullopt;
  const std::string text = ReadFile(path, kMaxProcessTableBytes);
  try {
    auto table = DecodeDocument<ProcessTable>(text, kProcessTableFormat);
    if (table.entries.size() != kInstanceCount)
      ThrowFailure("it has {} instances, not {}", table.entries.size(), kInstanceCount);
    return table;
  } catch (const Error& error) {
    ThrowInvalidInput("{}: {}\nIf it cannot be repaired, delete it: the service is then restarted",
                      path.string(), error.what());
  }
}

void WriteProcessTable(const fs::path& directory, ProcessTable table) {
  CreateDirectoryDurably(directory);
  table.directory_id = GetProcessDirectoryId(directory);
  ReplaceFile(directory / kProcessTableFileName, EncodeDocument(table, kProcessTableFormat) + "\n",
              0600);
}

}  // namespace lockstep
