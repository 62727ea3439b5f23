// Reads from the current upstream of a PeerFetch, and continues at the same offset on the next one
// if that is replaced. Each thread of the fetch has its own. Calls block. They throw an Error only
// if the origin fails, if their callback throws one, or if a stop is requested.
#pragma once

#include "agent/peers/peer_client.h"
#include "agent/peers/peer_fetch.h"

namespace lockstep {

// The current piece must be fetched again from its start, because of a peer.
struct PieceRetry : std::exception {
  explicit PieceRetry(bool mismatch) : is_hash_mismatch(mismatch) {}
  bool is_hash_mismatch;
};

// The source is an archive, and the upstream has only the other format of the part: the files if it
// is a peer, or the archive if it is the origin.
struct FormatUnavailableError : std::exception {};

class UpstreamReader {
 public:
  // All three must outlive it.
  UpstreamReader(PeerFetch& fetch, const SourceAccess& access, const WorkContext& context);
  ~UpstreamReader();

  // Returns the manifest of the first peer whose manifest matches `artifact`. If the upstream is
  // the origin, calls `read_origin` instead and returns nullopt.
  std::optional<Manifest> ReadManifest(const Artifact& artifact,
                                       const std::function<void(SourceReader&)>& read_origin);

  // Reads as much of this range of the chunk table as the peers have. Never reads the origin.
  void ReadChunkRecords(uint64_t offset, uint64_t bytes, const Sink& sink);

  // Reads `span` of the file at `path`, or of the archive. `location` is that file at the origin,
  // or empty if the origin lacks it. Throws PieceRetry and FormatUnavailableError.
  void Read(PeerResource resource, std::string_view path, const std::string& location,
            ReadSpan span, const Sink& sink);

  // Whether the bytes that a sink is receiving are from a peer.
  [[nodiscard]] bool is_reading_peer() const { return upstream_.peer.has_value(); }

  void BeginPiece() { has_peer_bytes_ = false; }

  // Throws PieceRetry if the hash of a piece of `piece_bytes` is wrong and a peer sent any of it.
  // Excludes a peer that sent all of it in one response, which it does only for a verified piece.
  void HandlePieceHash(bool is_correct, uint64_t piece_bytes);

 private:
  struct Connection;

  // Calls one of the functions for the current upstream, until `read_peer` returns true or
  // `read_origin` returns.
  void RunOnUpstream(const std::function<bool(const PeerEndpoint&)>& read_peer,
                     const std::function<void(SourceReader&)>& read_origin);
  void UpdateUpstream();
  PeerClient::Result SendRequest(const PeerEndpoint& peer, PeerQuery query, const Sink& sink);

  // Returns if `peer` has been replaced or is now excluded. Otherwise throws as Read() does.
  void HandlePeerFailure(const PeerEndpoint& peer, PeerResource resource,
                         PeerClient::Result result);

  PeerFetch& fetch_;
  const SourceAccess& access_;
  const WorkContext& context_;
  PeerClient client_;
  PeerFetch::Upstream upstream_;
  std::unique_ptr<Connection> connection_;  // For `upstream_`.
  bool is_in_sink_ = false;
  bool has_peer_bytes_ = false;  // In the current piece.
  uint64_t response_bytes_ = 0;  // Of the latest response from a peer.
  int restart_count_ = 0;        // Since the last correct piece.
};

}  // namespace lockstep
