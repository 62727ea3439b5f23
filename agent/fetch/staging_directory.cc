#include "agent/fetch/staging_directory.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "agent/peers/upstream_reader.h"
#include "common/artifact/file_tree.h"

namespace lockstep {
namespace {

using Kind = ManifestEntry::Kind;

// Under a low max_bandwidth, many streams would each be so slow that servers drop them.
constexpr uint64_t kMinStreamBytesPerSecond = 256 << 10;

// A peer's wrong bytes are found at the end of a piece, and cost the nodes below it every piece
// that is in progress. So at most this fraction of the pieces is.
constexpr size_t kMinPiecesPerPeerStream = 8;

size_t GetStreamCount(const SourceAccess& access) {
  if (!access.throttle) return access.stream_count;
  return std::clamp<uint64_t>(access.throttle->rate() / kMinStreamBytesPerSecond, 1,
                              access.stream_count);
}

PeerResource GetPeerResource(HashMode hash_mode) {
  return hash_mode == HashMode::kUnused ? PeerResource::kArchive : PeerResource::kFile;
}

// One thread's connection to the source or to a peer, and its write buffer.
struct TransferStream {
  const fs::path& root;
  Manifest& manifest;
  const DeltaPlanner& planner;
  const HashMode hash_mode;
  const SourceAccess& access;
  const LocationResolver& get_location;
  const WorkContext context;
  PeerFetch* const peer_fetch;  // These two are both null, or both set.
  SharedDirectory* const shared_directory;
  SourceReader reader{access, context};
  const std::unique_ptr<UpstreamReader> upstream =
      peer_fetch ? std::make_unique<UpstreamReader>(*peer_fetch, access, context) : nullptr;
  uint32_t entry_index = 0;  // Of the file that is being written.
  PieceWriter writer{/*is_temporary=*/hash_mode == HashMode::kUnused,
                     peer_fetch ? std::bind_front(&TransferStream::SharePiece, this)
                                : PieceWriter::WriteCallback()};

  void FetchPiece(size_t missing_index) {
    const PieceId id = planner.missing_pieces()[missing_index].id;
    FetchWithRetry([&] { AssemblePiece(id, planner.GetSegments(missing_index)); },
                   [&] {
                     BeginPiece(id);
                     DownloadRange(id.entry_index, {.offset = id.offset(),
                                                    .bytes = manifest.GetPieceBytes(id),
                                                    .needs_range = true,
                                                    .bypass_cache = true,
                                                    .force_decoding = true});
                   });
  }

  void FetchFile(uint32_t index) {
    const auto download = [&](bool bypass_cache) {
      BeginPiece({index, 0});
      DownloadRange(index, {.bytes = manifest[index].bytes, .bypass_cache = bypass_cache});
    };
    FetchWithRetry([&] { download(false); }, [&] { download(true); });
  }

  // `refetch` trusts neither local bytes nor caches. A failure that a peer caused is never final.
  void FetchWithRetry(const auto& fetch, const auto& refetch) {
    for (bool needs_refetch = false;;) {
      try {
        if (!needs_refetch && TryFetch(fetch)) return;
        needs_refetch = true;
        return refetch();
      } catch (const PieceRetry& retry) {
        needs_refetch = needs_refetch || retry.is_hash_mismatch;
      }
    }
  }

  // Returns false if `fetch` fails in a way that a refetch may resolve: the cause may be corrupt
  // local bytes, or one bad or stale response.
  bool TryFetch(const auto& fetch) {
    try {
      fetch();
      return true;
    } catch (const DiskFullError&) {
      throw;
    } catch (const RangeUnsupportedError&) {
      throw;
    } catch (const NotFoundError&) {
      throw;
    } catch (const Error&) {
      ThrowIfStopped(context.stop);
      return false;
    }
  }

  void SharePiece(uint32_t piece, uint64_t bytes) const {
    if (shared_directory) shared_directory->SetReadableBytes({entry_index, piece}, bytes);
  }

  void BeginPiece(PieceId id) {
    entry_index = id.entry_index;
    SharePiece(id.piece_index, 0);
    if (upstream) upstream->BeginPiece();
    const ManifestEntry entry = manifest[id.entry_index];
    writer.Begin(root / entry.path, entry, id.piece_index,
                 [this](uint32_t piece, const std::string& hash) {
                   CheckPieceHash({entry_index, piece}, hash);
                   SharePiece(piece, manifest.GetPieceBytes({entry_index, piece}));
                 });
  }

  void CheckPieceHash(PieceId id, const std::string& hash) {
    const ManifestEntry entry = manifest[id.entry_index];
    const bool is_correct =
        hash_mode != HashMode::kKnown || hash == entry.GetPieceHash(id.piece_index);
    if (upstream) upstream->HandlePieceHash(is_correct, entry.GetPieceBytes(id.piece_index));
    if (hash_mode != HashMode::kKnown) manifest.SetHash(id, hash);
    if (is_correct) return;
    ThrowFailure(
        "{} has been altered since it was published: the SHA-256 of bytes {} to {} differs",
        get_location(entry.path), id.offset(), id.offset() + entry.GetPieceBytes(id.piece_index));
  }

  void AssemblePiece(PieceId id, const std::vector<Segment>& segments) {
    BeginPiece(id);
    for (const Segment& segment : segments) {
      if (segment.base_file == Segment::kSource) {
        DownloadRange(id.entry_index,
                      {.offset = segment.offset, .bytes = segment.bytes, .needs_range = true});
        continue;
      }
      const InputFile local_file(segment.base_file == Segment::kStaging
                                     ? root / manifest[id.entry_index].path
                                     : planner.GetBaseFilePath(segment.base_file));
      local_file.Stream(segment.offset, segment.bytes, [&](auto bytes) { writer.Append(bytes); });
    }
  }

  void DownloadRange(uint32_t index, ReadSpan span) {
    if (span.bytes == 0) return;
    const ManifestEntry entry = manifest[index];
    span.file_bytes = entry.bytes;
    const Sink sink = [&](std::string_view bytes) {
      context.progress.AddFetched(bytes.size(), upstream && upstream->is_reading_peer());
      writer.Append(bytes);
    };
    if (!upstream) return reader.Read(get_location(entry.path), span, sink);
    upstream->Read(GetPeerResource(hash_mode), entry.path, get_location(entry.path), span, sink);
  }
};

}  // namespace

StagingDirectory::StagingDirectory(fs::path root, Manifest& manifest, const WorkContext& context)
    : root_(std::move(root)), manifest_(manifest), context_(context), states_(manifest.size()) {
  RemoveUnexpectedEntries("");
  for (const ManifestEntry& entry : manifest.entries() | std::views::drop(1)) {
    if (entry.kind == Kind::kDirectory) CreateWritableDirectory(root_ / entry.path);
  }
}

void StagingDirectory::RemoveUnexpectedEntries(const std::string& prefix) {
  CreateWritableDirectory(root_ / prefix);
  for (const fs::directory_entry& item : fs::directory_iterator(root_ / prefix)) {
    ThrowIfStopped(context_.stop);
    const std::string path = prefix + item.path().filename().native();
    const auto index = manifest_.Find(path);
    const ManifestEntry entry = index ? manifest_[*index] : ManifestEntry{.kind = Kind::kSymlink};
    struct stat status{};
    if (::lstat(item.path().c_str(), &status) != 0) ThrowFileError("inspect", item.path());
    if (S_ISDIR(status.st_mode) && entry.kind == Kind::kDirectory) {
      RemoveUnexpectedEntries(path + "/");
    } else if (S_ISREG(status.st_mode) && entry.kind == Kind::kFile && status.st_nlink == 1 &&
               static_cast<uint64_t>(status.st_size) <= entry.bytes &&
               ::chmod(item.path().c_str(), GetStagingMode(entry)) == 0) {
      states_[*index] = FileState::kLeftover;
    } else {
      RemoveTree(item.path());
    }
  }
}

void StagingDirectory::LinkFrom(const fs::path& base_directory, const Manifest& base_manifest) {
  const ContentIndex contents(base_manifest);
  std::vector<std::pair<uint32_t, uint32_t>> identical_files;  // Own index and base index.
  for (uint32_t index = 0; index < manifest_.size(); ++index) {
    if (states_[index] != FileState::kAbsent) continue;
    if (const auto base_index = contents.Find(manifest_[index]))
      identical_files.emplace_back(index, *base_index);
  }
  ParallelFor(identical_files.size(), context_.stop, [&](size_t task) {
    const auto [index, base_index] = identical_files[task];
    const ManifestEntry entry = manifest_[index];
    const fs::path from = base_directory / base_manifest[base_index].path;
    const auto status = ReadFileStat(from.native());
    // A file that cannot be linked is fetched.
    if (status && status->st_mode == (S_IFREG | entry.mode) &&
        std::cmp_equal(status->st_size, entry.bytes) &&
        ::link(from.c_str(), (root_ / entry.path).c_str()) == 0)
      states_[index] = FileState::kLinked;
  });
}

std::optional<MissingPiece> StagingDirectory::CheckPiece(PieceId id) const {
  const ManifestEntry entry = manifest_[id.entry_index];
  const uint64_t bytes = entry.GetPieceBytes(id.piece_index);
  try {
    const InputFile file(root_ / entry.path);
    // A hole in a linked file is content. A hole in a leftover file is unwritten data.
    const bool is_leftover = states_[id.entry_index] == FileState::kLeftover;
    const uint64_t written_bytes =
        is_leftover ? std::min(bytes, file.FindNextHole(id.offset()) - id.offset()) : bytes;
    if (written_bytes < bytes || entry.GetPieceHash(id.piece_index).empty()) {
      return MissingPiece{id, static_cast<uint32_t>(written_bytes)};
    }
    if (file.ComputeHash(id.offset(), bytes) == entry.GetPieceHash(id.piece_index))
      return std::nullopt;
  } catch (const Error&) {
    // An unreadable piece is fetched.
  }
  return MissingPiece{id};
}

std::vector<MissingPiece> StagingDirectory::FindMissingPieces() {
  const auto is_absent = [&](PieceId id) { return states_[id.entry_index] == FileState::kAbsent; };
  std::vector<PieceId> present_pieces = manifest_.ListPieces();
  std::erase_if(present_pieces, is_absent);
  std::vector<std::optional<MissingPiece>> results(present_pieces.size());
  ForEachPiece(manifest_, present_pieces, context_,
               [&](size_t index, PieceId id) { results[index] = CheckPiece(id); });

  std::vector<MissingPiece> missing_pieces;
  for (const MissingPiece& missing : results | std::views::join) {
    FileState& state = states_[missing.id.entry_index];
    if (state == FileState::kLeftover) missing_pieces.push_back(missing);
    if (state != FileState::kLinked) continue;
    // Repairing a hard-linked file in place would modify the version that is being served.
    fs::remove(root_ / manifest_[missing.id.entry_index].path);
    state = FileState::kAbsent;
  }
  const auto leftover_count = std::ssize(missing_pieces);
  for (const PieceId id : manifest_.ListPieces()) {
    if (is_absent(id)) missing_pieces.push_back({id});
  }
  std::ranges::inplace_merge(missing_pieces, missing_pieces.begin() + leftover_count, {},
                             &MissingPiece::entry_index);
  return missing_pieces;
}

void StagingDirectory::FetchPieces(const DeltaPlanner& planner, HashMode hash_mode,
                                   const SourceAccess& access, const LocationResolver& get_location,
                                   PeerFetch* peer_fetch) {
  const std::vector<MissingPiece>& missing_pieces = planner.missing_pieces();
  std::shared_ptr<SharedDirectory> shared_directory;
  size_t stream_count = GetStreamCount(access);
  if (peer_fetch) {
    shared_directory = peer_fetch->part()->ShareDirectory(GetPeerResource(hash_mode), root_,
                                                          manifest_, missing_pieces);
    stream_count =
        std::clamp<size_t>(missing_pieces.size() / kMinPiecesPerPeerStream, 1, stream_count);
  }
  const auto run_tasks = [&](size_t task_count, uint64_t bytes, const auto& fetch) {
    context_.progress.Begin(true, bytes);
    // Peers go in the manifest's order, so that each asks for what its upstream is receiving.
    std::atomic<size_t> next_in_order = 0;
    const auto run_stream = [&](const TaskClaimer& claim_task, const std::stop_token& stop) {
      TransferStream stream{root_,
                            manifest_,
                            planner,
                            hash_mode,
                            access,
                            get_location,
                            {stop, context_.progress},
                            peer_fetch,
                            shared_directory.get()};
      while (const auto task = claim_task()) fetch(stream, peer_fetch ? next_in_order++ : *task);
    };
    RunInParallel(task_count, stream_count, context_.stop, run_stream);
  };
  std::vector<char> is_fetched(missing_pieces.size());
  uint64_t bytes = 0;
  for (size_t missing_index = 0; missing_index < missing_pieces.size(); ++missing_index) {
    for (const Segment& segment : planner.GetSegments(missing_index))
      bytes += segment.base_file == Segment::kSource ? segment.bytes : 0;
  }
  try {
    return run_tasks(missing_pieces.size(), bytes, [&](TransferStream& stream, size_t task) {
      stream.FetchPiece(task);
      is_fetched[task] = 1;
    });
  } catch (const RangeUnsupportedError&) {
    bytes = 0;
  }

  // The source ignores ranges, so each incomplete file is fetched whole.
  std::vector<uint32_t> files;
  for (size_t missing_index = 0; missing_index < missing_pieces.size(); ++missing_index) {
    const uint32_t index = missing_pieces[missing_index].id.entry_index;
    if (is_fetched[missing_index] || (!files.empty() && files.back() == index)) continue;
    files.push_back(index);
    bytes += manifest_[index].bytes;
  }
  run_tasks(files.size(), bytes,
            [&](TransferStream& stream, size_t file) { stream.FetchFile(files[file]); });
}

}  // namespace lockstep
