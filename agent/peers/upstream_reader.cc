#include "agent/peers/upstream_reader.h"

#include "agent/fetch/verification.h"

namespace lockstep {
namespace {

// A peer restarts a piece once for each faulty node above it. After this many, it is excluded.
constexpr int kMaxPieceRestarts = 4;

// Allows for the longest path on each file, and for many directories and symlinks.
uint64_t GetMaxManifestBytes(const Artifact& artifact) {
  return std::min<uint64_t>(
      (32 << 20) + 5000 * artifact.file_count + artifact.total_bytes / kPieceBytes * kHashBytes,
      kManifestHeaderBytes + kMaxManifestBytes);
}

// MatchesArtifact() accepts any mode for the root, which a peer could use to make it writable.
Manifest ResetRootMode(const Manifest& manifest) {
  Manifest copy = MakeEmptyManifest();
  for (const ManifestEntry entry : manifest.entries() | std::views::drop(1)) copy.Add(entry);
  return copy;
}

}  // namespace

struct UpstreamReader::Connection {
  using StopForwarder = std::stop_callback<std::function<void()>>;

  Connection(const SourceAccess& access, const WorkContext& context,
             const std::stop_token& replaced)
      : on_stop(context.stop, [this] { stop.request_stop(); }),
        on_replaced(replaced, [this] { stop.request_stop(); }),
        origin(access, {stop.get_token(), context.progress}) {}

  std::stop_source stop;  // Requested when the fetch is stopped or the upstream replaced.
  StopForwarder on_stop;
  StopForwarder on_replaced;
  SourceReader origin;
};

UpstreamReader::UpstreamReader(PeerFetch& fetch, const SourceAccess& access,
                               const WorkContext& context)
    : fetch_(fetch), access_(access), context_(context) {}

UpstreamReader::~UpstreamReader() = default;

void UpstreamReader::UpdateUpstream() {
  if (connection_ && !connection_->stop.stop_requested()) return;
  // An error of the origin no longer describes this fetch.
  if (connection_ && !upstream_.peer) context_.progress.SetLastError("");
  upstream_ = fetch_.WaitForUpstream(context_.stop);
  connection_ = std::make_unique<Connection>(access_, context_, upstream_.replaced);
}

void UpstreamReader::RunOnUpstream(const std::function<bool(const PeerEndpoint&)>& read_peer,
                                   const std::function<void(SourceReader&)>& read_origin) {
  const Subscription read = fetch_.TrackRead();
  for (;;) {
    UpdateUpstream();
    is_in_sink_ = false;
    if (upstream_.peer) {
      if (read_peer(*upstream_.peer)) return;
      continue;
    }
    try {
      return read_origin(connection_->origin);
    } catch (const FormatUnavailableError&) {
      if (!fetch_.HandleOriginFailure()) throw;
    } catch (const Error&) {
      if (is_in_sink_ || !(connection_->stop.stop_requested() || fetch_.HandleOriginFailure()))
        throw;
    }
  }
}

PeerClient::Result UpstreamReader::SendRequest(const PeerEndpoint& peer, PeerQuery query,
                                               const Sink& sink) {
  query.part_id = fetch_.part_id();
  response_bytes_ = 0;
  const Sink throttled_sink = [&](std::string_view bytes) {
    response_bytes_ += bytes.size();
    fetch_.AddReceivedBytes(bytes.size());
    sink(bytes);
    if (access_.throttle) access_.throttle->Acquire(bytes.size(), context_.stop);
  };
  return client_.SendRequest(peer, query, throttled_sink, connection_->stop.get_token());
}

std::optional<Manifest> UpstreamReader::ReadManifest(
    const Artifact& artifact, const std::function<void(SourceReader&)>& read_origin) {
  std::optional<Manifest> result;
  const auto read_peer = [&](const PeerEndpoint& peer) {
    std::string bytes;
    const PeerClient::Result status = SendRequest(
        peer, {.resource = PeerResource::kManifest, .bytes = GetMaxManifestBytes(artifact)},
        [&](std::string_view block) { bytes += block; });
    if (status != PeerClient::Result::kComplete) {
      if (!connection_->stop.stop_requested())
        fetch_.ExcludePeer(peer, PeerExclusion::kUnavailable, "does not have the manifest");
      return false;
    }
    Manifest manifest;
    const bool is_decoded =
        TryRun(context_.stop, [&] { manifest = DecodeManifestFile(std::move(bytes)).manifest; });
    const Artifact summary = manifest.Summarize();
    if (!is_decoded || !MatchesArtifact(summary, artifact)) {
      fetch_.ExcludePeer(peer, PeerExclusion::kFaulty, "sent another manifest than was published");
      return false;
    }
    result = summary.modes_digest == artifact.modes_digest ? std::move(manifest)
                                                           : ResetRootMode(manifest);
    return true;
  };
  RunOnUpstream(read_peer, read_origin);
  return result;
}

void UpstreamReader::ReadChunkRecords(uint64_t offset, uint64_t bytes, const Sink& sink) {
  // A peer that has no base version has read no records, but is still the one to read the data
  // from.
  const auto read_peer = [&](const PeerEndpoint& /*current*/) {
    for (const PeerEndpoint& peer : fetch_.ListUsablePeers()) {
      SendRequest(peer, {.resource = PeerResource::kChunks, .offset = offset, .bytes = bytes},
                  sink);
      offset += response_bytes_;
      bytes -= response_bytes_;
      if (bytes == 0) return true;
    }
    return !connection_->stop.stop_requested();
  };
  RunOnUpstream(read_peer, [](SourceReader&) {});
}

void UpstreamReader::Read(PeerResource resource, std::string_view path, const std::string& location,
                          ReadSpan span, const Sink& sink) {
  const Sink advancing_sink = [&](std::string_view bytes) {
    span.offset += bytes.size();
    span.bytes -= bytes.size();
    has_peer_bytes_ = has_peer_bytes_ || is_reading_peer();
    if (!is_reading_peer()) fetch_.AddReceivedBytes(bytes.size());
    is_in_sink_ = true;
    sink(bytes);
    is_in_sink_ = false;
  };
  const auto read_peer = [&](const PeerEndpoint& peer) {
    if (span.bytes == 0) return true;
    const PeerClient::Result result = SendRequest(
        peer, {"", resource, std::string(path), span.offset, span.bytes}, advancing_sink);
    if (span.bytes > 0) HandlePeerFailure(peer, resource, result);
    return span.bytes == 0;
  };
  RunOnUpstream(read_peer, [&](SourceReader& origin) {
    if (location.empty()) throw FormatUnavailableError();
    if (span.bytes > 0) origin.Read(location, span, advancing_sink);
  });
}

void UpstreamReader::HandlePeerFailure(const PeerEndpoint& peer, PeerResource resource,
                                       PeerClient::Result result) {
  const std::stop_token stop = connection_->stop.get_token();
  const bool is_running = client_.GetRemainingBytes(peer, fetch_.part_id(), stop).has_value();
  if (stop.stop_requested()) return;
  const bool was_refused = result == PeerClient::Result::kRefused;
  if (is_running && was_refused && resource == PeerResource::kArchive)
    throw FormatUnavailableError();
  // A running peer ends a response early if what it has sent of the piece turns out to be wrong.
  if (is_running && !was_refused && ++restart_count_ <= kMaxPieceRestarts) throw PieceRetry(false);
  restart_count_ = 0;
  fetch_.ExcludePeer(peer, PeerExclusion::kUnavailable,
                     is_running ? "cannot send the data" : "has stopped serving the data");
}

void UpstreamReader::HandlePieceHash(bool is_correct, uint64_t piece_bytes) {
  if (is_correct) restart_count_ = 0;
  if (is_correct) return;
  // If the origin has been altered, a peer that was too slow may still have the piece.
  if (!has_peer_bytes_ && (upstream_.peer || !fetch_.HandleOriginFailure())) return;
  if (upstream_.peer && response_bytes_ >= piece_bytes)
    fetch_.ExcludePeer(*upstream_.peer, PeerExclusion::kFaulty, "sent wrong bytes");
  throw PieceRetry(true);
}

}  // namespace lockstep
