#include "common/routing/version_header.h"

#include <algorithm>

#include "common/routing/names.h"

namespace lockstep {
namespace {

constexpr size_t kMaxVersionHeaderBytes = 4096;

struct VersionHeaderEntry {
  std::string_view dataset;
  std::string_view version;
};

VersionHeaderEntry ConsumeHeaderEntry(std::string_view& header) {
  std::string_view item = header.substr(0, header.find(','));
  header.remove_prefix(std::min(item.size() + 1, header.size()));
  while (item.starts_with(' ')) item.remove_prefix(1);
  while (item.ends_with(' ')) item.remove_suffix(1);
  const size_t equals = item.find('=');
  if (equals == std::string_view::npos) return {item, {}};
  return {item.substr(0, equals), item.substr(equals + 1)};
}

}  // namespace

bool IsValidVersionHeader(std::string_view header) {
  if (header.size() > kMaxVersionHeaderBytes || header.ends_with(',')) return false;
  for (std::string_view rest = header; !rest.empty();) {
    const VersionHeaderEntry entry = ConsumeHeaderEntry(rest);
    if (!IsValidName(entry.dataset) || !IsValidVersion(entry.version)) return false;
    // Reject two versions of one dataset, since readers would disagree on which applies.
    if (FindVersion(header, entry.dataset) != entry.version) return false;
  }
  return true;
}

std::optional<std::string_view> FindVersion(std::string_view header, std::string_view dataset) {
  while (!header.empty()) {
    if (const VersionHeaderEntry entry = ConsumeHeaderEntry(header); entry.dataset == dataset)
      return entry.version;
  }
  return std::nullopt;
}

bool MatchesVersions(std::string_view header, const Versions& versions) {
  return std::ranges::all_of(versions, [&](const auto& served) {
    const std::optional<std::string_view> requested = FindVersion(header, served.first);
    return !requested || *requested == served.second;
  });
}

void AddVersionIfMissing(std::string& header, std::string_view dataset, std::string_view version) {
  if (FindVersion(header, dataset)) return;
  header.append(header.empty() ? "" : ", ").append(dataset).append("=").append(version);
}

std::string FormatVersionHeader(const Versions& versions) {
  std::string header;
  for (const auto& [dataset, version] : versions) {
    if (!version.empty()) AddVersionIfMissing(header, dataset, version);
  }
  return header;
}

Versions ParseVersionHeader(std::string_view header) {
  Versions versions;
  while (!header.empty()) {
    const VersionHeaderEntry entry = ConsumeHeaderEntry(header);
    versions.emplace(entry.dataset, entry.version);
  }
  return versions;
}

}  // namespace lockstep
