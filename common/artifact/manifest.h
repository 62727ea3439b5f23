// Manifest, the list of a directory tree's entries with their hashes, and the digest computed from
// it. docs/reference.md specifies both encodings. Does no I/O. Invalid entries throw Error.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/files.h"
#include "common/model/artifact.h"

namespace lockstep {

inline constexpr size_t kMaxManifestEntries = 2'000'000;
inline constexpr int kMaxDirectoryDepth = 64;
inline constexpr size_t kMaxManifestBytes = size_t{512} << 20;

// Files are hashed in pieces, so that one file can be fetched, checked and resumed in parallel.
inline constexpr uint64_t kPieceBytes = uint64_t{8} << 20;

// Regular files with this name are excluded from the data, at any depth.
inline constexpr std::string_view kManifestName = "lockstep.manifest";

// `path` and `content` point into the Manifest, and are invalidated by Manifest::Add.
struct ManifestEntry {
  enum class Kind : char { kDirectory = 'd', kFile = 'f', kSymlink = 'l' };

  std::string_view path;  // Relative to the root. Empty for the root itself.
  Kind kind = Kind::kFile;
  mode_t mode = 0;           // Permission bits only.
  uint64_t bytes = 0;        // The size of a regular file.
  std::string_view content;  // A link's target, or the SHA-256 of each piece of a file.
  uint64_t first_chunk = 0;  // An index into the chunk table that `lockstep pack` writes.
  uint32_t chunk_count = 0;

  // An empty file has one piece.
  [[nodiscard]] uint32_t piece_count() const;
  [[nodiscard]] uint64_t GetPieceBytes(uint32_t piece) const;

  // Returns "" if the hash has not been set.
  [[nodiscard]] std::string_view GetPieceHash(uint32_t piece) const;
};

struct PieceId {
  uint32_t entry_index = 0;
  uint32_t piece_index = 0;

  [[nodiscard]] uint64_t offset() const { return piece_index * kPieceBytes; }
  auto operator<=>(const PieceId&) const = default;
};

// Entries are kept in their encoded form, so that millions need little more memory than their
// paths.
class Manifest {
 public:
  // Throws for a malformed entry, and for anything that SortAndValidate() rejects.
  static Manifest Decode(std::string bytes);

  // The result starts with `prefix_bytes` zero bytes for the caller to overwrite.
  [[nodiscard]] std::string Encode(size_t prefix_bytes = 0) const;

  // A file with empty `content` gets unset hashes. Adds the owner's read permission and, for a
  // directory, search permission. Throws for a path that may escape the root or exceeds a limit.
  void Add(ManifestEntry entry);

  // Sorts by path, so the root is first and a directory precedes its contents. Throws for a
  // duplicate path, and for an entry whose parent is not a listed directory.
  void SortAndValidate();

  [[nodiscard]] uint32_t size() const { return offsets_.size(); }
  [[nodiscard]] ManifestEntry operator[](uint32_t index) const;
  [[nodiscard]] auto entries() const {
    return std::views::iota(uint32_t{0}, size()) |
           std::views::transform([this](uint32_t index) { return (*this)[index]; });
  }
  [[nodiscard]] uint64_t GetPieceBytes(PieceId id) const {
    return (*this)[id.entry_index].GetPieceBytes(id.piece_index);
  }
  [[nodiscard]] std::optional<uint32_t> Find(std::string_view path) const;
  [[nodiscard]] std::vector<PieceId> ListPieces() const;

  // Threads may call SetHash concurrently for different pieces.
  void SetHash(PieceId id, std::string_view hash);
  void SetChunks(uint32_t index, uint64_t first, uint32_t count);

  // Returns the subtree rooted at `directory`, or nullopt if there is no such directory.
  [[nodiscard]] std::optional<Manifest> ExtractSubdirectory(std::string_view directory) const;

  // `is_excluded` must also be true for all descendants of an excluded directory.
  [[nodiscard]] Manifest CopyWithout(bool (*is_excluded)(const ManifestEntry&)) const;

  // Returns an Artifact with the digests, the file count and the total size set.
  [[nodiscard]] Artifact Summarize() const;

 private:
  std::string bytes_;
  std::vector<uint32_t> offsets_;
};

// Returns a manifest with only the root directory.
Manifest MakeEmptyManifest();

// Describes the first entry that makes the digests differ, as in `"a/b" is missing`. Returns "" if
// there is none.
std::string DescribeFirstDifference(const Manifest& expected, const Manifest& actual);

// Whether a symlink to `target`, `depth` directories below the root, resolves inside the root
// regardless of other symlinks.
bool IsSymlinkContained(const fs::path& target, int depth);

}  // namespace lockstep
