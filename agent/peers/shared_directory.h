// A directory whose files peers may read, possibly while its pieces are still being fetched. The
// fetch reports its progress from worker threads, and PeerServer reads. Thread-safe.
#pragma once

#include <generator>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "agent/fetch/delta_planner.h"
#include "agent/peers/peer_query.h"
#include "common/runtime/loop.h"

namespace lockstep {

// The blocks of a response. Each is valid until the next is requested. An empty block means that
// the reader must wait for a change. Throws if the rest of the response cannot be produced.
// Without the allocator argument, GCC warns of a mismatched operator delete.
using ResponseBody = std::generator<std::string_view, void, std::allocator<char>>;

class SharedDirectory {
 public:
  // For a complete directory. It may be renamed afterwards. Throws if `root` cannot be opened.
  explicit SharedDirectory(const fs::path& root);

  // For a directory that has all of `manifest` but `missing_pieces`, which must be sorted. Calls
  // `on_change` on any thread.
  SharedDirectory(const fs::path& root, std::shared_ptr<const Manifest> manifest,
                  const std::vector<MissingPiece>& missing_pieces, Task on_change);

  // Creates and opens the file at `path`, which Read() then reads for any query, even after it has
  // been deleted. Call it before other threads use this object.
  void PinOnlyFile(const std::string& path);

  // Sets how many leading bytes of a piece may be read. Report the whole piece only once its hash
  // has been checked: a peer that receives a whole piece excludes this node if it is wrong. A lower
  // value than before aborts the responses that have sent a part of the piece.
  void SetReadableBytes(PieceId id, uint64_t bytes);

  // Aborts the responses that wait for more bytes, now or later.
  void Close();

  [[nodiscard]] uint64_t GetRemainingBytes() const;

  // Reads a range of the regular file at `query.path`, through `buffer`. Follows no symlink. This
  // object must outlive the result.
  [[nodiscard]] ResponseBody Read(PeerQuery query, std::span<char> buffer) const;

 private:
  struct PieceProgress {
    PieceId id;
    uint32_t readable_bytes = 0;
    uint32_t restart_count = 0;
  };

  // Returns the index into `pieces_`, or its size if the piece was never missing.
  [[nodiscard]] size_t FindPiece(PieceId id) const;

  // Throws if the byte at `offset` will never become readable.
  [[nodiscard]] PieceProgress GetProgress(uint32_t entry_index, uint64_t offset) const;

  [[nodiscard]] Fd OpenBeneathRoot(const std::string& path) const;

  const Fd root_;
  Fd pinned_file_;
  const std::shared_ptr<const Manifest> manifest_;  // Null for a complete directory.
  const Task on_change_ = [] {};
  mutable std::mutex mutex_;
  std::vector<PieceProgress> pieces_;
  uint64_t remaining_bytes_ = 0;
  bool is_closed_ = false;
};

}  // namespace lockstep
