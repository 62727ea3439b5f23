// Reads, chunks and writes the pieces of a file, through buffers that fit in the CPU cache. Calls
// block, and I/O failures throw Error.
#pragma once

#include <boost/endian/arithmetic.hpp>
#include <functional>
#include <memory>
#include <string_view>

#include "common/artifact/manifest.h"
#include "common/artifact/sha256.h"
#include "common/base/files.h"

namespace lockstep {

// Receives bytes in order. The view is valid only during the call.
using Sink = std::function<void(std::string_view)>;

// A regular file that is open for reading.
class InputFile {
 public:
  // Throws, without blocking, if `path` is not a regular file.
  explicit InputFile(fs::path path, bool follow_link = false);

  [[nodiscard]] uint64_t size() const { return size_; }

  // Read takes at most kMaxReadBytes, and throws if the file ends before the range does. Its result
  // is valid until this thread's next read of any InputFile.
  static constexpr size_t kMaxReadBytes = size_t{256} << 10;
  [[nodiscard]] std::string_view Read(uint64_t offset, size_t bytes) const;

  // Passes a range of any length to `sink`.
  void Stream(uint64_t offset, uint64_t bytes, const Sink& sink) const;

  // Returns the SHA-256 of a range of any length.
  [[nodiscard]] std::string ComputeHash(uint64_t offset, uint64_t bytes) const;

  // Returns the start of the first hole (unwritten range) at or after `offset`.
  [[nodiscard]] uint64_t FindNextHole(uint64_t offset) const;

 private:
  fs::path path_;
  Fd file_;
  uint64_t size_ = 0;
};

// A file of at most this size is fetched whole.
inline constexpr size_t kMaxChunkBytes = size_t{64} << 10;
inline constexpr size_t kMinChunkBytes = size_t{8} << 10;  // Except for the last chunk of a piece.

// Has the layout of a record in the chunk table. `id` is only a hint for finding reusable data; the
// SHA-256 of the containing piece verifies it.
struct Chunk {
  boost::endian::little_uint64_t id;
  boost::endian::little_uint32_t bytes;
};
inline constexpr size_t kChunkRecordBytes = 12;
static_assert(sizeof(Chunk) == kChunkRecordBytes);

// Passes each chunk of the byte range, which must be one piece, to `sink`. The boundaries depend on
// the content, so an insertion moves only the nearby ones.
void SplitIntoChunks(const InputFile& file, uint64_t offset, uint64_t bytes, const Sink& sink);

Chunk FingerprintChunk(std::string_view bytes);

// Convert between a Chunk and its record in the chunk table.
std::string EncodeChunk(Chunk chunk);
Chunk DecodeChunk(std::string_view record);

// A file's mode while it is being written. For most files it equals the final mode.
mode_t GetStagingMode(const ManifestEntry& entry);

// Writes a file sequentially from a piece boundary, and hashes each piece from the bytes written.
class PieceWriter {
 public:
  using PieceCallback = std::function<void(uint32_t piece, const std::string& hash)>;
  using WriteCallback = std::function<void(uint32_t piece, uint64_t written_bytes)>;

  // If `is_temporary`, the data is not hashed and no early writeback is started. With `on_write`,
  // writes are shorter, and each but the last of a piece is reported.
  explicit PieceWriter(bool is_temporary = false, WriteCallback on_write = nullptr)
      : is_temporary_(is_temporary), on_write_(std::move(on_write)) {}

  // Creates the file if necessary, and sets its mode to GetStagingMode(entry). If `path` is empty,
  // the data is only hashed. For an empty file, calls `on_piece` immediately.
  void Begin(const fs::path& path, const ManifestEntry& entry, uint32_t piece,
             PieceCallback on_piece);

  // `bytes` must not extend past the entry's size.
  void Append(std::string_view bytes);

 private:
  void EndPiece();

  static constexpr size_t kWriteBytes = size_t{256} << 10;
  static constexpr size_t kReportedWriteBytes = size_t{32} << 10;
  const bool is_temporary_;
  const WriteCallback on_write_;
  const std::unique_ptr<char[]> buffer_ = std::make_unique_for_overwrite<char[]>(kWriteBytes);
  size_t buffered_ = 0;
  Sha256 hash_;
  fs::path path_;
  Fd file_;
  ManifestEntry entry_;
  uint32_t piece_ = 0;
  uint64_t remaining_bytes_ = 0;  // Of the current piece.
  PieceCallback on_piece_;
};

}  // namespace lockstep
