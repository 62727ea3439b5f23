// A request from one agent to another, and its form as an HTTP request target. docs/reference.md
// describes the protocol. Pure.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

enum class PeerResource {
  kStatus,    // The number of bytes of the part that the peer lacks, in decimal.
  kManifest,  // The part's manifest file, without a chunk table.
  kChunks,    // A range of the chunk table.
  kArchive,   // A range of the archive that the peer is fetching.
  kFile,      // A range of one file.
};

// The status of a peer that has not yet determined what it lacks.
inline constexpr uint64_t kUnknownRemainingBytes = UINT64_MAX;

struct PeerQuery {
  std::string part_id;
  PeerResource resource = PeerResource::kStatus;
  std::string path;  // For kFile, relative to the part's root.
  uint64_t offset = 0;
  uint64_t bytes = 0;  // Without a range, the most that the client accepts. That is not sent.

  [[nodiscard]] bool has_range() const { return resource >= PeerResource::kChunks; }
  bool operator==(const PeerQuery&) const = default;
};

// Returns a URL such as http://ADDRESS/DIGEST/files/a/b?offset=0&bytes=100.
std::string FormatPeerUrl(const std::string& address, const PeerQuery& query);

// Returns nullopt if `target` is malformed, or has a path that could lead outside the part.
std::optional<PeerQuery> ParsePeerTarget(std::string_view target);

}  // namespace lockstep
