#include "common/artifact/manifest.h"

#include <sys/stat.h>

#include <algorithm>
#include <boost/endian/arithmetic.hpp>
#include <climits>
#include <cstring>

#include "common/artifact/sha256.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace lockstep {
namespace {

using Kind = ManifestEntry::Kind;

constexpr uint64_t kMaxFileBytes = uint64_t{1} << 44;

// Followed by the entry's path and content.
struct EntryHeader {
  Kind kind;
  boost::endian::little_uint16_t mode;
  boost::endian::little_uint16_t path_bytes;
  boost::endian::little_uint32_t content_bytes;
  boost::endian::little_uint48_t bytes;
  boost::endian::little_uint40_t first_chunk;
  boost::endian::little_uint32_t chunk_count;
};
static_assert(sizeof(EntryHeader) == 24);

EntryHeader ReadEntryHeader(std::string_view bytes, size_t offset) {
  EntryHeader header;
  std::memcpy(&header, bytes.data() + offset, sizeof header);
  return header;
}

size_t GetEncodedEntryBytes(const EntryHeader& header) {
  return sizeof header + header.path_bytes + size_t{header.content_bytes};
}

std::string_view GetParentPath(std::string_view path) {
  const size_t slash = path.rfind('/');
  return path.substr(0, slash == std::string_view::npos ? 0 : slash);
}

void CheckPath(std::string_view path) {
  if (path.size() >= PATH_MAX || std::ranges::count(path, '/') > kMaxDirectoryDepth) {
    ThrowInvalidInput("{} is too long, or more than {} directories deep", Quote(path),
                      kMaxDirectoryDepth);
  }
  for (const auto component : std::views::split(path, '/')) {
    const std::string_view name(component);
    if (name.empty() || name == "." || name == ".." || name.contains('\0')) {
      ThrowInvalidInput("the path {} may lead outside the data", Quote(path));
    }
    if (name.size() > NAME_MAX)
      ThrowInvalidInput("{} has a name of over {} bytes", Quote(path), NAME_MAX);
  }
}

void CheckEntry(const ManifestEntry& entry) {
  CheckPath(entry.path);
  if (entry.bytes > kMaxFileBytes) {
    ThrowInvalidInput("{} is larger than the limit of {}", Quote(entry.path),
                      FormatBytes(kMaxFileBytes));
  }
  if (entry.kind != Kind::kSymlink) return;
  if (entry.content.empty() || entry.content.size() >= PATH_MAX || entry.content.contains('\0') ||
      !IsSymlinkContained(entry.content, static_cast<int>(std::ranges::count(entry.path, '/')))) {
    ThrowInvalidInput(
        "{} is a link to {}, which may lead outside the data; replace it with a copy, or for a "
        "directory give --follow-symlinks",
        Quote(entry.path), Quote(entry.content));
  }
}

bool IsWellFormed(const ManifestEntry& entry) {
  if (entry.mode > 0777) return false;
  if (entry.kind == Kind::kFile) return entry.content.size() == entry.piece_count() * kHashBytes;
  return entry.bytes == 0 && (entry.kind == Kind::kSymlink ||
                              (entry.kind == Kind::kDirectory && entry.content.empty()));
}

char GetDigestKind(const ManifestEntry& entry) {
  const bool is_executable = entry.kind == Kind::kFile && (entry.mode & S_IXUSR) != 0;
  return is_executable ? 'x' : static_cast<char>(entry.kind);
}

}  // namespace

uint32_t ManifestEntry::piece_count() const {
  return std::max<uint64_t>(1, (bytes + kPieceBytes - 1) / kPieceBytes);
}

uint64_t ManifestEntry::GetPieceBytes(uint32_t piece) const {
  return std::min(kPieceBytes, bytes - piece * kPieceBytes);
}

std::string_view ManifestEntry::GetPieceHash(uint32_t piece) const {
  const std::string_view hash = content.substr(piece * kHashBytes, kHashBytes);
  return hash.find_first_not_of('\0') == std::string_view::npos ? "" : hash;
}

Manifest Manifest::Decode(std::string bytes) {
  Manifest manifest;
  manifest.bytes_ = std::move(bytes);
  const std::string_view encoded = manifest.bytes_;
  for (size_t offset = 0; offset < encoded.size();
       offset += GetEncodedEntryBytes(ReadEntryHeader(encoded, offset))) {
    const size_t remaining_bytes = encoded.size() - offset;
    if (remaining_bytes < sizeof(EntryHeader) ||
        remaining_bytes < GetEncodedEntryBytes(ReadEntryHeader(encoded, offset)))
      ThrowInvalidInput("an entry is truncated");
    if (manifest.size() > kMaxManifestEntries)
      ThrowInvalidInput("it lists more than {} files", kMaxManifestEntries);
    manifest.offsets_.push_back(offset);
    const ManifestEntry entry = manifest[manifest.size() - 1];
    CheckEntry(entry);
    if (!IsWellFormed(entry)) ThrowInvalidInput("the entry for {} is malformed", Quote(entry.path));
  }
  manifest.SortAndValidate();
  return manifest;
}

std::string Manifest::Encode(size_t prefix_bytes) const {
  std::string sorted(prefix_bytes, '\0');
  sorted.reserve(prefix_bytes + bytes_.size());
  for (const uint32_t offset : offsets_)
    sorted.append(bytes_, offset, GetEncodedEntryBytes(ReadEntryHeader(bytes_, offset)));
  return sorted;
}

void Manifest::Add(ManifestEntry entry) {
  CheckEntry(entry);
  const bool is_file = entry.kind == Kind::kFile;
  const mode_t required_bits = is_file ? S_IRUSR : entry.path.empty() ? S_IRWXU : S_IRUSR | S_IXUSR;
  const EntryHeader header{
      entry.kind,
      entry.kind == Kind::kSymlink ? 0777 : (entry.mode & 0777) | required_bits,
      entry.path.size(),
      is_file ? entry.piece_count() * kHashBytes : entry.content.size(),
      is_file ? entry.bytes : 0,
      entry.first_chunk,
      entry.chunk_count};
  const size_t end = bytes_.size() + GetEncodedEntryBytes(header);
  if (size() > kMaxManifestEntries || end > kMaxManifestBytes) {
    ThrowInvalidInput("with {} the data exceeds the limit of {} files, or of {} for the manifest",
                      Quote(entry.path), kMaxManifestEntries, FormatBytes(kMaxManifestBytes));
  }
  offsets_.push_back(bytes_.size());
  bytes_.append(reinterpret_cast<const char*>(&header), sizeof header);
  bytes_.append(entry.path).append(entry.content).resize(end);
}

void Manifest::SortAndValidate() {
  const auto get_path = [this](uint32_t offset) {
    return std::string_view(bytes_).substr(offset + sizeof(EntryHeader),
                                           ReadEntryHeader(bytes_, offset).path_bytes);
  };
  if (!std::ranges::is_sorted(offsets_, {}, get_path)) std::ranges::sort(offsets_, {}, get_path);
  if (size() == 0 || !(*this)[0].path.empty() || (*this)[0].kind != Kind::kDirectory) {
    ThrowInvalidInput("its root is not a directory");
  }
  std::string_view checked_parent;
  for (uint32_t index = 1; index < size(); ++index) {
    const std::string_view path = get_path(offsets_[index]);
    if (path == get_path(offsets_[index - 1]))
      ThrowInvalidInput("{} is a duplicate path", Quote(path));
    if (std::exchange(checked_parent, GetParentPath(path)) == GetParentPath(path)) continue;
    if (const auto parent = Find(checked_parent);
        !parent || (*this)[*parent].kind != Kind::kDirectory) {
      ThrowInvalidInput("{} is below {}, which is not a directory", Quote(path),
                        Quote(checked_parent));
    }
  }
}

ManifestEntry Manifest::operator[](uint32_t index) const {
  const EntryHeader header = ReadEntryHeader(bytes_, offsets_[index]);
  const char* const path = bytes_.data() + offsets_[index] + sizeof header;
  return {{path, header.path_bytes},
          header.kind,
          header.mode,
          header.bytes,
          {path + header.path_bytes, header.content_bytes},
          header.first_chunk,
          header.chunk_count};
}

std::optional<uint32_t> Manifest::Find(std::string_view path) const {
  const auto indexes = std::views::iota(uint32_t{0}, size());
  const auto found =
      std::ranges::lower_bound(indexes, path, {}, [this](uint32_t i) { return (*this)[i].path; });
  if (found == indexes.end() || (*this)[*found].path != path) return std::nullopt;
  return *found;
}

std::vector<PieceId> Manifest::ListPieces() const {
  std::vector<PieceId> piece_ids;
  for (uint32_t index = 0; index < size(); ++index) {
    const ManifestEntry entry = (*this)[index];
    if (entry.kind != Kind::kFile) continue;
    for (uint32_t piece = 0; piece < entry.piece_count(); ++piece)
      piece_ids.push_back({index, piece});
  }
  return piece_ids;
}

void Manifest::SetHash(PieceId id, std::string_view hash) {
  const auto content_offset = (*this)[id.entry_index].content.data() - bytes_.data();
  hash.copy(bytes_.data() + content_offset + id.piece_index * kHashBytes, kHashBytes);
}

void Manifest::SetChunks(uint32_t index, uint64_t first, uint32_t count) {
  EntryHeader header = ReadEntryHeader(bytes_, offsets_[index]);
  header.first_chunk = first;
  header.chunk_count = count;
  std::memcpy(bytes_.data() + offsets_[index], &header, sizeof header);
}

std::optional<Manifest> Manifest::ExtractSubdirectory(std::string_view directory) const {
  if (directory.empty()) return *this;
  const auto root = Find(directory);
  if (!root || (*this)[*root].kind != Kind::kDirectory) return std::nullopt;
  Manifest subtree;
  subtree.Add({.kind = Kind::kDirectory, .mode = (*this)[*root].mode});
  for (ManifestEntry entry : entries() | std::views::drop(*root + 1)) {
    if (!entry.path.starts_with(directory)) break;
    if (entry.path[directory.size()] != '/') continue;
    entry.path.remove_prefix(directory.size() + 1);
    subtree.Add(entry);
  }
  return subtree;
}

Manifest Manifest::CopyWithout(bool (*is_excluded)(const ManifestEntry&)) const {
  Manifest remaining;
  for (const ManifestEntry& entry : entries()) {
    if (!is_excluded(entry)) remaining.Add(entry);
  }
  return remaining;
}

Artifact Manifest::Summarize() const {
  Artifact artifact;
  Sha256 digest;
  std::string modes;
  for (const auto& [index, entry] : std::views::enumerate(entries())) {
    fmt::format_to(std::back_inserter(modes), "{:03o}", entry.mode);
    if (index == 0) continue;
    const bool is_file = entry.kind == Kind::kFile;
    digest.Update(fmt::format("{}{}{}{}{}", GetDigestKind(entry), entry.path, '\0',
                              is_file ? EncodeHex(entry.content) : std::string(entry.content),
                              '\0'));
    artifact.file_count += is_file ? 1 : 0;
    artifact.total_bytes += entry.bytes;
  }
  artifact.digest = "sha256:" + EncodeHex(digest.Finish());
  digest.Update(modes);
  artifact.modes_digest = EncodeHex(digest.Finish());
  digest.Update(std::string_view(modes).substr(std::min<size_t>(3, modes.size())));
  artifact.entry_modes_digest = EncodeHex(digest.Finish());
  return artifact;
}

Manifest MakeEmptyManifest() {
  Manifest manifest;
  manifest.Add({.kind = Kind::kDirectory, .mode = 0755});
  return manifest;
}

std::string DescribeFirstDifference(const Manifest& expected, const Manifest& actual) {
  for (uint32_t index = 1; index < std::max(expected.size(), actual.size()); ++index) {
    if (index < expected.size() &&
        (index == actual.size() || expected[index].path < actual[index].path)) {
      return Quote(expected[index].path) + " is missing";
    }
    const ManifestEntry actual_entry = actual[index];
    if (index == expected.size() || actual_entry.path < expected[index].path) {
      return Quote(actual_entry.path) + " is new";
    }
    const ManifestEntry expected_entry = expected[index];
    if (actual_entry.bytes != expected_entry.bytes) {
      return fmt::format("{} has {} bytes instead of {}", Quote(actual_entry.path),
                         actual_entry.bytes, expected_entry.bytes);
    }
    if (GetDigestKind(actual_entry) != GetDigestKind(expected_entry) ||
        actual_entry.content != expected_entry.content) {
      return Quote(actual_entry.path) + " has been altered";
    }
  }
  return "";
}

bool IsSymlinkContained(const fs::path& target, int depth) {
  // Reject ".." after a named component, which may itself be a symlink.
  bool descended = false;
  for (const fs::path& component : target) {
    if (component == ".." && (descended || --depth < 0)) return false;
    if (component != ".." && component != ".") descended = true;
  }
  return target.is_relative();
}

}  // namespace lockstep
