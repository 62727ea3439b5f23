// Plans a delta transfer: finds the files and chunks that a base version on this disk can supply.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "common/artifact/source_reader.h"

namespace lockstep {

// A piece that is absent from the staging directory, or does not match its hash.
struct MissingPiece {
  PieceId id;
  uint32_t written_bytes = 0;  // Leading bytes that an earlier attempt wrote; unverified.

  [[nodiscard]] uint32_t entry_index() const { return id.entry_index; }
};

// Looks up a manifest's files by content hash. Empty files are not indexed.
class ContentIndex {
 public:
  explicit ContentIndex(const Manifest& manifest);

  // Prefers the file with the same path.
  [[nodiscard]] std::optional<uint32_t> Find(const ManifestEntry& entry) const;

 private:
  const Manifest& manifest_;
  std::vector<uint32_t> files_;
};

struct Segment {
  static constexpr int32_t kSource = -1;
  static constexpr int32_t kStaging = -2;  // Bytes that an earlier attempt wrote at this offset.

  uint64_t offset = 0;  // In the file that the segment is read from.
  uint32_t bytes = 0;
  int32_t base_file = kSource;  // kSource, kStaging or an index into the base manifest.
  bool operator==(const Segment&) const = default;
};

// Above this count, the round trips cost more than the bytes that they save.
inline constexpr int kMaxRequestsPerPiece = 64;

// Plans how one piece is assembled from local bytes and range requests. Pure. `chunks` are the
// chunks of the piece at offset `start`, in order. The `offset` of a kSource chunk is ignored. The
// first `written_bytes` bytes are taken from the staging directory.
std::vector<Segment> PlanSegments(std::span<const Segment> chunks, uint64_t start,
                                  uint32_t written_bytes);

// Borrows `manifest` and `missing_pieces`, which must outlive it.
class DeltaPlanner {
 public:
  // Until FindReusableChunks() has run, every segment is fetched from the source.
  DeltaPlanner(const Manifest& manifest, const std::vector<MissingPiece>& missing_pieces)
      : manifest_(manifest), missing_pieces_(missing_pieces) {}

  // Passes a range of the chunk table to the sink. It may stop early if the rest is unavailable.
  using ChunkTableReader = std::function<void(uint64_t offset, uint64_t bytes, const Sink& sink)>;

  // Reads the chunk table's records for the missing pieces, then scans the files of
  // `base_manifest` that were not reused whole. Blocks. Finds nothing if the source ignores ranges.
  void FindReusableChunks(const ChunkTableReader& read_table, const fs::path& base_directory,
                          Manifest base_manifest, const WorkContext& context);

  // These are thread-safe.
  [[nodiscard]] const std::vector<MissingPiece>& missing_pieces() const { return missing_pieces_; }
  [[nodiscard]] std::vector<Segment> GetSegments(size_t missing_index) const;
  [[nodiscard]] fs::path GetBaseFilePath(int32_t base_file) const {
    return base_directory_ / base_manifest_[base_file].path;
  }

 private:
  void ReadChunkTable(const ChunkTableReader& read_table);
  void AddChunks(size_t missing_index, std::string_view records);
  void ScanBasePieces(const std::vector<PieceId>& base_pieces, const WorkContext& context);

  const Manifest& manifest_;
  const std::vector<MissingPiece>& missing_pieces_;
  fs::path base_directory_;
  Manifest base_manifest_;
  std::vector<Segment> chunks_;
  std::vector<std::pair<uint64_t, uint32_t>> chunk_ids_;  // Chunk id and index into `chunks_`.
  // For each missing piece, its first index into `chunks_` and its chunk count.
  std::vector<std::pair<uint32_t, uint32_t>> chunk_ranges_;
};

}  // namespace lockstep
