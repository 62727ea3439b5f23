#include "agent/process/memory.h"

#include <algorithm>
#include <charconv>
#include <ranges>

#include "common/base/text.h"
#include "common/base/units.h"
#include "common/runtime/process.h"

namespace lockstep {
namespace {

constexpr uint64_t kMemoryMarginBytes = uint64_t{32} << 20;
constexpr double kMemoryMarginFactor = 1.1;

// Added to both data sizes, because the memory of a service with little data does not depend on it.
constexpr uint64_t kDataSizeOffsetBytes = uint64_t{16} << 20;

// Returns the number at the start of `text`, or nullopt if there is none, as in "max".
std::optional<uint64_t> ParseLeadingNumber(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  uint64_t value = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc()) return {};
  return value;
}

// Adds the values of the lines "KEY VALUE" and "KEY: VALUE kB" of `path` that have one of `keys`.
std::optional<uint64_t> SumByteFields(const fs::path& path,
                                      std::initializer_list<std::string_view> keys) {
  std::optional<uint64_t> sum;
  for (const std::string& line : Split(ReadFileOrEmpty(path), '\n')) {
    const size_t end = line.find_first_of(": ");
    if (end == std::string::npos || !std::ranges::contains(keys, line.substr(0, end))) continue;
    sum = sum.value_or(0) +
          ParseLeadingNumber(line.substr(end + 1)).value_or(0) * (line.ends_with("kB") ? 1024 : 1);
  }
  return sum;
}

uint64_t SubtractOrZero(uint64_t left, uint64_t right) { return left - std::min(left, right); }

uint64_t ReadCgroupAvailableBytes(const fs::path& directory) {
  const auto read_number = [&](const char* name) {
    return ParseLeadingNumber(ReadFileOrEmpty(directory / name));
  };
  // Above memory.high the kernel throttles the serving process too.
  uint64_t limit = UINT64_MAX;
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"})
    limit = std::min(limit, read_number(name).value_or(UINT64_MAX));
  if (limit == UINT64_MAX) return limit;
  const fs::path statistics = directory / "memory.stat";
  const std::optional<uint64_t> v1_usage = read_number("memory.usage_in_bytes");
  const std::optional<uint64_t> reclaimable =
      v1_usage ? SumByteFields(statistics, {"total_active_file", "total_inactive_file"})
               : SumByteFields(statistics, {"active_file", "inactive_file", "slab_reclaimable"});
  const uint64_t usage = v1_usage ? *v1_usage : read_number("memory.current").value_or(0);
  return SubtractOrZero(limit, SubtractOrZero(usage, reclaimable.value_or(0)));
}

// Proportional sizes count the pages that forked workers share only once. They are unreadable for a
// process that is not dumpable.
uint64_t ReadGroupMemory(const fs::path& pid_file) {
  const std::optional<ProcessRecord> leader = ReadPidFile(pid_file);
  if (!leader) return 0;
  uint64_t bytes = 0;
  for (const pid_t pid : ListGroupMembers(*leader)) {
    const fs::path directory = fmt::format("/proc/{}", pid);
    bytes +=
        SumByteFields(directory / "smaps_rollup", {"Pss_Anon", "Pss_Shmem"})
            .or_else([&] { return SumByteFields(directory / "status", {"RssAnon", "RssShmem"}); })
            .value_or(0);
  }
  return bytes;
}

uint64_t MeasureDirectoryBytes(const fs::path& directory) {
  uint64_t bytes = 0;
  for (const fs::directory_entry& entry :
       fs::recursive_directory_iterator(directory, fs::directory_options::skip_permission_denied)) {
    if (!entry.is_symlink() && entry.is_regular_file()) bytes += entry.file_size();
  }
  return bytes;
}

bool HasMemoryController(const std::string& names) {
  return std::ranges::contains(Split(names, ','), std::string_view("memory"));
}

// Returns the process's path in the v2 hierarchy, or in the v1 hierarchy of the memory controller.
std::optional<fs::path> FindCgroupPath(const std::string& cgroups, bool is_v2) {
  for (const std::string& line : Split(cgroups, '\n')) {
    const std::vector<std::string> fields = Split(line, ':');
    if (fields.size() < 3) continue;
    if (is_v2 ? fields[1].empty() : HasMemoryController(fields[1]))
      return line.substr(fields[0].size() + fields[1].size() + 2);
  }
  return std::nullopt;
}

}  // namespace

uint64_t EstimateCopyBytes(const ServingUsage& serving, uint64_t target_data_bytes) {
  const double ratio = static_cast<double>(target_data_bytes + kDataSizeOffsetBytes) /
                       static_cast<double>(serving.data_bytes + kDataSizeOffsetBytes);
  const double bytes = serving.memory_bytes > 0 ? static_cast<double>(serving.memory_bytes) * ratio
                                                : static_cast<double>(target_data_bytes);
  return static_cast<uint64_t>(bytes * kMemoryMarginFactor) + kMemoryMarginBytes;
}

std::vector<fs::path> ListCgroupDirectories(const std::string& cgroups, const std::string& mounts) {
  std::vector<fs::path> directories;
  for (const std::string& line : Split(mounts, '\n')) {
    // ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS [TAGS...] - TYPE SOURCE SUPER_OPTIONS
    const std::vector<std::string> fields = Split(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    const bool is_v1 = type == "cgroup" && HasMemoryController(fields.back());
    if (!is_v1 && type != "cgroup2") continue;
    const fs::path relative_path =
        FindCgroupPath(cgroups, !is_v1).value_or("").lexically_relative(fields[3]);
    if (relative_path.empty() || *relative_path.begin() == "..") continue;
    directories.emplace_back(fields[4]);
    for (const fs::path& name : relative_path) {
      if (name != ".") directories.push_back(directories.back() / name);
    }
  }
  return directories;
}

uint64_t ReadAvailableMemory(const fs::path& root) {
  uint64_t bytes = SumByteFields(root / "proc/meminfo", {"MemAvailable"}).value_or(UINT64_MAX);
  for (const fs::path& directory :
       ListCgroupDirectories(ReadFileOrEmpty(root / "proc/self/cgroup"),
                             ReadFileOrEmpty(root / "proc/self/mountinfo")))
    bytes = std::min(bytes, ReadCgroupAvailableBytes(root / directory.relative_path()));
  return bytes;
}

HookResult MemoryCheck::Run(const MemoryQuery& query) try {
  const std::lock_guard lock(mutex_);
  std::erase_if(data_sizes_, [](const auto& entry) { return !fs::exists(entry.first); });
  ServingUsage serving{.memory_bytes = ReadGroupMemory(query.serving_pid_file)};
  if (serving.memory_bytes > 0) serving.data_bytes = GetDataBytes(query.serving_paths);
  const uint64_t needed_bytes = EstimateCopyBytes(serving, GetDataBytes(query.target_paths));
  const uint64_t available_bytes = ReadAvailableMemory();
  if (needed_bytes <= available_bytes) return {};
  return {.error_message =
              fmt::format("a second copy needs about {} of memory, and {} is available",
                          FormatBytes(needed_bytes), FormatBytes(available_bytes))};
} catch (const std::exception& error) {
  return {.error_message =
              fmt::format("the memory of a second copy cannot be estimated: {}", error.what()),
          .is_conclusive = false};
}

uint64_t MemoryCheck::GetDataBytes(const std::vector<fs::path>& paths) {
  uint64_t bytes = 0;
  for (const fs::path& path : paths) {
    if (!data_sizes_.contains(path)) data_sizes_.emplace(path, MeasureDirectoryBytes(path));
    bytes += data_sizes_.at(path);
  }
  return bytes;
}

}  // namespace lockstep
