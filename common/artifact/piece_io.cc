#include "common/artifact/piece_io.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace lockstep {
namespace {

// One position in 8,192 is a boundary, so with kMinChunkBytes a chunk averages 16 KiB.
constexpr int kBoundaryBits = 13;

// Returns the length of the first chunk of `data`. Uses a gear hash, with a window of 64 bytes.
size_t FindChunkBoundary(std::string_view data) {
  static const std::array<uint64_t, 256> gears = [] {
    std::array<uint64_t, 256> table{};
    for (unsigned char byte = 0; uint64_t& gear : table) {
      gear = XXH3_64bits(&byte, 1);
      ++byte;
    }
    return table;
  }();
  const size_t end = std::min(data.size(), kMaxChunkBytes);
  uint64_t hash = 0;
  for (size_t index = kMinChunkBytes - 64; index < end; ++index) {
    hash = (hash << 1) + gears[static_cast<unsigned char>(data[index])];
    if (hash >> (64 - kBoundaryBits) == 0 && index >= kMinChunkBytes) return index;
  }
  return end;
}

}  // namespace

InputFile::InputFile(fs::path path, bool follow_link)
    : path_(std::move(path)),
      file_(OpenFile(path_, O_RDONLY | O_NONBLOCK | (follow_link ? 0 : O_NOFOLLOW))) {
  struct stat status{};
  if (::fstat(file_.get(), &status) != 0) ThrowFileError("inspect", path_);
  if (!S_ISREG(status.st_mode)) ThrowFailure("{} is not a regular file", path_.string());
  size_ = status.st_size;
}

std::string_view InputFile::Read(uint64_t offset, size_t bytes) const {
  thread_local const auto buffer = std::make_unique_for_overwrite<char[]>(kMaxReadBytes);
  for (size_t read_bytes = 0; read_bytes < bytes;) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(::pread(file_.get(), buffer.get() + read_bytes, bytes - read_bytes,
                                   static_cast<off_t>(offset + read_bytes)));
    if (count < 0) ThrowFileError("read", path_);
    if (count == 0) ThrowFailure("{} became shorter while it was read", path_.string());
    read_bytes += count;
  }
  return {buffer.get(), bytes};
}

void InputFile::Stream(uint64_t offset, uint64_t bytes, const Sink& sink) const {
  for (uint64_t streamed_bytes = 0; streamed_bytes < bytes; streamed_bytes += kMaxReadBytes) {
    sink(Read(offset + streamed_bytes, std::min(kMaxReadBytes, bytes - streamed_bytes)));
  }
}

std::string InputFile::ComputeHash(uint64_t offset, uint64_t bytes) const {
  // Reused, because creating it is costly compared with hashing a small file.
  thread_local Sha256 hash;
  try {
    Stream(offset, bytes, [](std::string_view block) { hash.Update(block); });
  } catch (...) {
    hash.Finish();
    throw;
  }
  return hash.Finish();
}

uint64_t InputFile::FindNextHole(uint64_t offset) const {
  const off_t hole = ::lseek(file_.get(), static_cast<off_t>(offset), SEEK_HOLE);
  return hole < 0 ? offset : hole;
}

void SplitIntoChunks(const InputFile& file, uint64_t offset, uint64_t bytes, const Sink& sink) {
  for (const uint64_t end = offset + bytes; offset < end;) {
    std::string_view data = file.Read(offset, std::min(InputFile::kMaxReadBytes, end - offset));
    const bool is_last_read = offset + data.size() == end;
    while (!data.empty()) {
      const size_t length = FindChunkBoundary(data);
      // The chunk may continue in the next read.
      if (length == data.size() && !is_last_read) break;
      sink(data.substr(0, length));
      data.remove_prefix(length);
      offset += length;
    }
  }
}

Chunk FingerprintChunk(std::string_view bytes) {
  return {XXH3_64bits(bytes.data(), bytes.size()), static_cast<uint32_t>(bytes.size())};
}

std::string EncodeChunk(Chunk chunk) {
  return {reinterpret_cast<const char*>(&chunk), sizeof chunk};
}

Chunk DecodeChunk(std::string_view record) {
  Chunk chunk;
  std::memcpy(&chunk, record.data(), sizeof chunk);
  return chunk;
}

mode_t GetStagingMode(const ManifestEntry& entry) {
  return (entry.mode & 0777) | S_IRUSR | S_IWUSR;
}

void PieceWriter::Begin(const fs::path& path, const ManifestEntry& entry, uint32_t piece,
                        PieceCallback on_piece) {
  path_ = path;
  file_ = path.empty() ? Fd() : OpenFile(path, O_WRONLY | O_CREAT | O_NOFOLLOW, 0600);
  if (file_ && ::fchmod(file_.get(), GetStagingMode(entry)) != 0)
    ThrowFileError("set the mode of", path);
  if (file_ && piece > 0 &&
      ::lseek(file_.get(), static_cast<off_t>(piece * kPieceBytes), SEEK_SET) < 0)
    ThrowFileError("write", path);
  entry_ = entry;
  piece_ = piece;
  remaining_bytes_ = entry.GetPieceBytes(piece);
  buffered_ = 0;
  hash_.Finish();
  on_piece_ = std::move(on_piece);
  if (entry.bytes == 0) EndPiece();
}

void PieceWriter::Append(std::string_view bytes) {
  while (!bytes.empty()) {
    std::string_view slice = bytes.substr(0, std::min(remaining_bytes_, kWriteBytes - buffered_));
    bytes.remove_prefix(slice.size());
    remaining_bytes_ -= slice.size();
    const bool should_write =
        buffered_ + slice.size() >= (on_write_ ? kReportedWriteBytes : kWriteBytes) ||
        remaining_bytes_ == 0;
    // A slice that is a whole write bypasses the buffer.
    if (!should_write || buffered_ > 0) {
      buffered_ += slice.copy(buffer_.get() + buffered_, slice.size());
      if (!should_write) continue;
      slice = {buffer_.get(), std::exchange(buffered_, 0)};
    }
    if (!is_temporary_) hash_.Update(slice);
    if (file_) WriteAll(file_, path_, slice);
    if (remaining_bytes_ == 0) {
      EndPiece();
    } else if (on_write_) {
      on_write_(piece_, entry_.GetPieceBytes(piece_) - remaining_bytes_);
    }
  }
}

void PieceWriter::EndPiece() {
  const auto bytes = static_cast<off_t>(entry_.GetPieceBytes(piece_));
  // Start writeback now, so that the final flush has little left to wait for.
  if (file_ && !is_temporary_ && bytes >= off_t{kWriteBytes}) {
    ::sync_file_range(file_.get(), static_cast<off_t>(piece_ * kPieceBytes), bytes,
                      SYNC_FILE_RANGE_WRITE);
  }
  on_piece_(piece_++, hash_.Finish());
  if (piece_ < entry_.piece_count()) remaining_bytes_ = entry_.GetPieceBytes(piece_);
}

}  // namespace lockstep
