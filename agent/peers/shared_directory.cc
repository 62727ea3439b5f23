#include "agent/peers/shared_directory.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "common/base/text.h"

namespace lockstep {

SharedDirectory::SharedDirectory(const fs::path& root)
    : root_(OpenFile(root, O_PATH | O_DIRECTORY)) {}

SharedDirectory::SharedDirectory(const fs::path& root, std::shared_ptr<const Manifest> manifest,
                                 const std::vector<MissingPiece>& missing_pieces, Task on_change)
    : root_(OpenFile(root, O_PATH | O_DIRECTORY)),
      manifest_(std::move(manifest)),
      on_change_(std::move(on_change)) {
  pieces_.reserve(missing_pieces.size());
  for (const MissingPiece& missing : missing_pieces) {
    pieces_.push_back({missing.id});
    remaining_bytes_ += manifest_->GetPieceBytes(missing.id);
  }
}

void SharedDirectory::PinOnlyFile(const std::string& path) {
  pinned_file_ =
      Fd(::openat(root_.get(), path.c_str(), O_RDONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
  if (!pinned_file_) ThrowFileError("create", path);
}

size_t SharedDirectory::FindPiece(PieceId id) const {
  const auto found = std::ranges::lower_bound(pieces_, id, {}, &PieceProgress::id);
  return found != pieces_.end() && found->id == id ? found - pieces_.begin() : pieces_.size();
}

void SharedDirectory::SetReadableBytes(PieceId id, uint64_t bytes) {
  {
    const std::lock_guard lock(mutex_);
    const size_t index = FindPiece(id);
    if (index == pieces_.size() || pieces_[index].readable_bytes == bytes) return;
    PieceProgress& piece = pieces_[index];
    if (bytes < piece.readable_bytes) ++piece.restart_count;
    remaining_bytes_ = remaining_bytes_ + piece.readable_bytes - bytes;
    piece.readable_bytes = bytes;
  }
  on_change_();
}

void SharedDirectory::Close() {
  {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
  }
  on_change_();
}

uint64_t SharedDirectory::GetRemainingBytes() const {
  const std::lock_guard lock(mutex_);
  return remaining_bytes_;
}

SharedDirectory::PieceProgress SharedDirectory::GetProgress(uint32_t entry_index,
                                                            uint64_t offset) const {
  const PieceId id{entry_index, static_cast<uint32_t>(offset / kPieceBytes)};
  const std::lock_guard lock(mutex_);
  const size_t index = FindPiece(id);
  if (index == pieces_.size()) return {id, kPieceBytes};
  if (is_closed_ && pieces_[index].readable_bytes <= offset % kPieceBytes)
    ThrowFailure("the fetch has ended");
  return pieces_[index];
}

// O_NONBLOCK, since opening a FIFO would block. pread() then fails on all but a regular file.
Fd SharedDirectory::OpenBeneathRoot(const std::string& path) const {
  Fd file;
  for (const std::string& name : Split(path, '/')) {
    file = Fd(::openat((file ? file : root_).get(), name.c_str(),
                       O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
    if (!file) ThrowFileError("open", path);
  }
  return file;
}

ResponseBody SharedDirectory::Read(PeerQuery query, std::span<char> buffer) const {
  const uint64_t end = query.offset + query.bytes;
  uint32_t entry_index = 0;
  if (manifest_) {
    entry_index = pinned_file_ ? 1 : manifest_->Find(query.path).value_or(0);
    if (end > (*manifest_)[entry_index].bytes) ThrowFailure("the part has no such range");
  }
  Fd file;
  std::optional<uint32_t> restart_count;  // Set once a part of the current piece has been sent.
  for (uint64_t offset = query.offset; offset < end;) {
    const PieceProgress piece = GetProgress(entry_index, offset);
    if (restart_count.value_or(piece.restart_count) != piece.restart_count)
      ThrowFailure("the piece is being fetched again");
    const uint64_t readable_end = std::min(end, piece.id.offset() + piece.readable_bytes);
    if (readable_end <= offset) {
      co_yield std::string_view();
      continue;
    }
    if (!file && !pinned_file_) file = OpenBeneathRoot(query.path);
    const ssize_t count = TEMP_FAILURE_RETRY(::pread(
        (file ? file : pinned_file_).get(), buffer.data(),
        std::min<uint64_t>(buffer.size(), readable_end - offset), static_cast<off_t>(offset)));
    if (count <= 0) ThrowFailure("the part has no such range");
    offset += count;
    restart_count = offset % kPieceBytes == 0 ? std::nullopt : std::optional(piece.restart_count);
    co_yield std::string_view(buffer.data(), count);
  }
}

}  // namespace lockstep
