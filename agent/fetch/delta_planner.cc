#include "agent/fetch/delta_planner.h"

#include <algorithm>
#include <mutex>

#include "common/artifact/file_tree.h"

namespace lockstep {
namespace {

// Up to this many unneeded chunk records are read, to merge two range requests.
constexpr uint64_t kMaxSkippedRecords = 1024;

// Bounds the memory of one request, unless a single file has more records.
constexpr uint64_t kMaxRecordsPerRequest = 100'000;

bool HasContentHash(const ManifestEntry& entry) {
  return entry.kind == ManifestEntry::Kind::kFile && entry.bytes > 0 &&
         !entry.GetPieceHash(0).empty();
}

void AppendSegment(Segment next, std::vector<Segment>& segments) {
  if (next.bytes == 0) return;
  Segment* const last = segments.empty() ? nullptr : &segments.back();
  if (last && last->base_file == next.base_file && last->offset + last->bytes == next.offset) {
    last->bytes += next.bytes;
  } else {
    segments.push_back(next);
  }
}

// Merges source requests that are less than `max_distance` bytes apart.
std::vector<Segment> CoalesceRequests(const std::vector<Segment>& segments, uint64_t max_distance) {
  std::vector<Segment> coalesced;
  size_t requests_end = 0;  // Index into `coalesced`, one past the last request.
  for (Segment next : segments) {
    if (next.base_file == Segment::kSource && requests_end > 0) {
      const Segment last = coalesced[requests_end - 1];
      if (next.offset - (last.offset + last.bytes) < max_distance) {
        next = {last.offset, static_cast<uint32_t>(next.offset + next.bytes - last.offset)};
        coalesced.resize(requests_end - 1);
      }
    }
    coalesced.push_back(next);
    if (next.base_file == Segment::kSource) requests_end = coalesced.size();
  }
  return coalesced;
}

}  // namespace

ContentIndex::ContentIndex(const Manifest& manifest) : manifest_(manifest) {
  for (uint32_t index = 0; index < manifest.size(); ++index) {
    if (HasContentHash(manifest[index])) files_.push_back(index);
  }
  std::ranges::stable_sort(files_, {}, [&](uint32_t index) { return manifest[index].content; });
}

std::optional<uint32_t> ContentIndex::Find(const ManifestEntry& entry) const {
  if (!HasContentHash(entry)) return std::nullopt;
  const auto matches = std::ranges::equal_range(files_, entry.content, {},
                                                [&](uint32_t i) { return manifest_[i].content; });
  if (matches.empty()) return std::nullopt;
  const auto same_path = std::ranges::lower_bound(matches, entry.path, {},
                                                  [&](uint32_t i) { return manifest_[i].path; });
  return same_path == matches.end() ? matches.back() : *same_path;
}

std::vector<Segment> PlanSegments(std::span<const Segment> chunks, uint64_t start,
                                  uint32_t written_bytes) {
  std::vector<Segment> segments;
  AppendSegment({start, written_bytes, Segment::kStaging}, segments);
  for (Segment chunk : chunks) {
    if (chunk.base_file == Segment::kSource) chunk.offset = start;
    start += chunk.bytes;
    const uint32_t covered_bytes = std::min(written_bytes, chunk.bytes);
    written_bytes -= covered_bytes;
    AppendSegment({chunk.offset + covered_bytes, chunk.bytes - covered_bytes, chunk.base_file},
                  segments);
  }
  for (uint64_t max_distance = 16 << 10;
       std::ranges::count(segments, Segment::kSource, &Segment::base_file) > kMaxRequestsPerPiece;
       max_distance += max_distance / 2) {
    segments = CoalesceRequests(segments, max_distance);
  }
  return segments;
}

void DeltaPlanner::FindReusableChunks(const ChunkTableReader& read_table,
                                      const fs::path& base_directory, Manifest base_manifest,
                                      const WorkContext& context) {
  base_directory_ = base_directory;
  base_manifest_ = std::move(base_manifest);
  const ContentIndex contents(manifest_);
  std::vector<PieceId> base_pieces = base_manifest_.ListPieces();
  std::erase_if(base_pieces, [&](PieceId id) {
    const ManifestEntry entry = base_manifest_[id.entry_index];
    if (entry.bytes <= kMinChunkBytes) return true;
    const auto identical_file = contents.Find(entry);
    return identical_file && !std::ranges::binary_search(missing_pieces_, *identical_file, {},
                                                         &MissingPiece::entry_index);
  });
  if (base_pieces.empty()) return;
  try {
    ReadChunkTable(read_table);
  } catch (const RangeUnsupportedError&) {
    return;
  }
  if (!chunk_ids_.empty()) ScanBasePieces(base_pieces, context);
  chunk_ids_ = decltype(chunk_ids_)();
}

void DeltaPlanner::ReadChunkTable(const ChunkTableReader& read_table) {
  const auto get_entry = [&](size_t missing_index) {
    return manifest_[missing_pieces_[missing_index].entry_index()];
  };
  std::vector<size_t> files;  // The first missing piece of each file that has chunk records.
  for (size_t i = 0; i < missing_pieces_.size(); ++i) {
    if (i > 0 && missing_pieces_[i].entry_index() == missing_pieces_[i - 1].entry_index()) continue;
    // The digest does not cover `chunk_count`, so it is validated here.
    const ManifestEntry entry = get_entry(i);
    const uint64_t max_chunk_count = entry.bytes / kMinChunkBytes + entry.piece_count();
    if (entry.chunk_count > 0 && entry.chunk_count <= max_chunk_count) files.push_back(i);
  }
  chunk_ranges_.resize(missing_pieces_.size());
  for (auto file = files.begin(), batch_end = file; file != files.end();) {
    const uint64_t first = get_entry(*file).first_chunk;
    uint64_t end = first;
    for (; batch_end != files.end(); ++batch_end) {
      const ManifestEntry next = get_entry(*batch_end);
      if (next.first_chunk - end > kMaxSkippedRecords || end - first > kMaxRecordsPerRequest) break;
      end = next.first_chunk + next.chunk_count;
    }
    const size_t length = (end - first) * kChunkRecordBytes;
    std::string records;
    records.reserve(length);
    read_table(first * kChunkRecordBytes, length,
               [&](std::string_view bytes) { records += bytes; });
    if (records.size() < length) return;
    for (; file != batch_end; ++file) {
      const ManifestEntry entry = get_entry(*file);
      AddChunks(*file,
                std::string_view(records).substr((entry.first_chunk - first) * kChunkRecordBytes,
                                                 entry.chunk_count * kChunkRecordBytes));
    }
  }
}

// Assigns one file's `records` to its missing pieces, the first of which is at `missing_index`.
void DeltaPlanner::AddChunks(size_t missing_index, std::string_view records) {
  const uint32_t index = missing_pieces_[missing_index].entry_index();
  uint64_t offset = 0;
  for (; missing_index < missing_pieces_.size(); ++missing_index) {
    const PieceId id = missing_pieces_[missing_index].id;
    if (id.entry_index != index) break;
    const uint64_t end = id.offset() + manifest_.GetPieceBytes(id);
    const auto first = static_cast<uint32_t>(chunks_.size());
    uint64_t covered_bytes = 0;
    for (; offset < end && !records.empty(); records.remove_prefix(kChunkRecordBytes)) {
      const Chunk chunk = DecodeChunk(records);
      if (std::exchange(offset, offset + chunk.bytes) < id.offset()) continue;
      chunk_ids_.emplace_back(chunk.id, chunks_.size());
      chunks_.push_back({.bytes = chunk.bytes});
      covered_bytes += chunk.bytes;
    }
    if (covered_bytes == end - id.offset())
      chunk_ranges_[missing_index] = {first, chunks_.size() - first};
  }
}

void DeltaPlanner::ScanBasePieces(const std::vector<PieceId>& base_pieces,
                                  const WorkContext& context) {
  std::ranges::sort(chunk_ids_);
  std::mutex mutex;
  const auto match_chunk = [&](Chunk chunk, uint64_t offset, uint32_t base_file) {
    auto next = std::ranges::lower_bound(chunk_ids_, std::pair(chunk.id.value(), uint32_t{0}));
    const std::lock_guard lock(mutex);
    for (; next != chunk_ids_.end() && next->first == chunk.id; ++next) {
      Segment& segment = chunks_[next->second];
      if (segment.base_file != Segment::kSource) return;
      if (segment.bytes == chunk.bytes)
        segment = {offset, chunk.bytes, static_cast<int32_t>(base_file)};
    }
  };
  ForEachPiece(base_manifest_, base_pieces, context, [&](size_t, PieceId id) {
    uint64_t offset = id.offset();
    try {
      const InputFile file(base_directory_ / base_manifest_[id.entry_index].path);
      SplitIntoChunks(file, offset, base_manifest_.GetPieceBytes(id), [&](std::string_view chunk) {
        match_chunk(FingerprintChunk(chunk), offset, id.entry_index);
        offset += chunk.size();
      });
    } catch (const Error&) {
      // The chunks of an unreadable base file are fetched from the source.
    }
  });
}

std::vector<Segment> DeltaPlanner::GetSegments(size_t missing_index) const {
  const auto& [id, written_bytes] = missing_pieces_[missing_index];
  if (!chunk_ranges_.empty() && chunk_ranges_[missing_index].second > 0) {
    const auto [first, count] = chunk_ranges_[missing_index];
    return PlanSegments(std::span(chunks_).subspan(first, count), id.offset(), written_bytes);
  }
  const Segment whole_piece{.bytes = static_cast<uint32_t>(manifest_.GetPieceBytes(id))};
  return PlanSegments({&whole_piece, 1}, id.offset(), written_bytes);
}

}  // namespace lockstep
