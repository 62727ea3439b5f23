// The directory in which a version is assembled. Reuses files that are already on this disk, and
// fetches the remaining pieces over parallel streams. Every call blocks, and throws on an I/O
// error.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "agent/fetch/delta_planner.h"

namespace lockstep {

class PeerFetch;

enum class HashMode {
  kKnown,    // Each piece is checked against the manifest.
  kUnknown,  // The computed hashes are stored in the manifest.
  kUnused,   // For an archive, whose unpacked content is checked instead.
};

// Returns the location in the source of the file at `path` in the manifest, or "" if
// only peers have it.
using LocationResolver = std::function<std::string(std::string_view path)>;

class StagingDirectory {
 public:
  // Creates the directories. Keeps the files that an earlier attempt left in `root` if `manifest`
  // lists them, and removes the others.
  StagingDirectory(fs::path root, Manifest& manifest, const WorkContext& context);

  // Hard-links each file that has the same content and mode in `base_manifest`.
  void LinkFrom(const fs::path& base_directory, const Manifest& base_manifest);

  // Hashes the existing data and returns the missing pieces in order. Afterwards, no file with a
  // missing piece is hard-linked to another version.
  std::vector<MissingPiece> FindMissingPieces();

  // Fetches the missing pieces of `planner`, and checks each hash as the piece is written. Throws
  // an error that names the file if the source lacks it or its hash differs. With `peer_fetch`,
  // reads from its upstream, and shares each piece as it is written.
  void FetchPieces(const DeltaPlanner& planner, HashMode hash_mode, const SourceAccess& access,
                   const LocationResolver& get_location, PeerFetch* peer_fetch = nullptr);

 private:
  void RemoveUnexpectedEntries(const std::string& prefix);
  [[nodiscard]] std::optional<MissingPiece> CheckPiece(PieceId id) const;

  enum class FileState : char { kAbsent, kLeftover, kLinked };

  const fs::path root_;
  Manifest& manifest_;
  const WorkContext& context_;
  std::vector<FileState> states_;
};

}  // namespace lockstep
