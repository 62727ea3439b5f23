#include "agent/peers/shared_part.h"

#include <algorithm>

namespace lockstep {

Manifest SharedPart::InstalledVersion::ReadManifest() const {
  std::optional<Manifest> manifest = version_directory.ReadManifest(version);
  if (!manifest) ThrowFailure("the manifest of {} is unreadable", version);
  return *std::move(manifest);
}

// The chunk table is not stored, but chunking the files again gives the same records. `offset` and
// `end` must be at file boundaries.
ResponseBody SharedPart::InstalledVersion::ComputeChunkRecords(uint64_t offset,
                                                               uint64_t end) const {
  const Manifest manifest = ReadManifest();
  for (const ManifestEntry entry : manifest.entries()) {
    if (entry.chunk_count == 0 || entry.first_chunk * kChunkRecordBytes != offset) continue;
    const InputFile file(version_directory.GetVersionPath(version) / entry.path);
    for (uint32_t piece = 0; piece < entry.piece_count(); ++piece) {
      std::string records;
      SplitIntoChunks(file, piece * kPieceBytes, entry.GetPieceBytes(piece),
                      [&](auto chunk) { records += EncodeChunk(FingerprintChunk(chunk)); });
      records.resize(std::min<uint64_t>(records.size(), end - offset));
      offset += records.size();
      co_yield records;
      if (offset == end) co_return;
    }
  }
  ThrowFailure("the part has no such chunk records");
}

void SharedPart::State::CloseDirectories() const {
  if (files) files->Close();
  if (archive) archive->Close();
}

SharedPart::State SharedPart::GetState() const {
  const std::lock_guard lock(mutex_);
  if (state_.is_abandoned) ThrowFailure("the fetch has ended");
  return state_;
}

void SharedPart::UpdateState(const std::function<void(State&)>& update) {
  {
    const std::lock_guard lock(mutex_);
    update(state_);
  }
  on_change_();
}

void SharedPart::ShareManifest(const Manifest& manifest) {
  const auto copy = std::make_shared<const Manifest>(manifest);
  UpdateState([&](State& state) { state.manifest = copy; });
}

void SharedPart::ShareChunkRecords(uint64_t offset, std::string_view records) {
  UpdateState([&](State&) { chunk_records_.emplace(offset, records); });
}

std::shared_ptr<SharedDirectory> SharedPart::ShareDirectory(
    PeerResource resource, const fs::path& root, const Manifest& manifest,
    const std::vector<MissingPiece>& missing_pieces) {
  const bool is_archive = resource == PeerResource::kArchive;
  const auto directory = std::make_shared<SharedDirectory>(
      root, is_archive ? std::make_shared<const Manifest>(manifest) : GetState().manifest,
      missing_pieces, on_change_);
  if (is_archive) directory->PinOnlyFile(std::string(manifest[1].path));
  UpdateState([&](State& state) {
    (is_archive ? state.archive : state.files) = directory;
    if (state.is_abandoned) directory->Close();
  });
  return directory;
}

void SharedPart::ResetDirectory() {
  UpdateState([](State& state) {
    state.CloseDirectories();
    state.files = state.archive = nullptr;
  });
}

void SharedPart::MarkComplete(const VersionDirectory& version_directory,
                              const std::string& version) {
  const auto files = std::make_shared<SharedDirectory>(version_directory.GetVersionPath(version));
  const auto installed = std::make_shared<const InstalledVersion>(version_directory, version);
  UpdateState([&](State& state) {
    state.CloseDirectories();
    state = {.files = files, .archive = state.archive, .installed = installed};
    chunk_records_.clear();
  });
}

void SharedPart::CloseArchive() {
  const std::lock_guard lock(mutex_);
  state_.archive = nullptr;
}

void SharedPart::SetStalled(bool is_stalled) {
  const std::lock_guard lock(mutex_);
  state_.is_stalled = is_stalled;
}

void SharedPart::MarkAbandoned() {
  UpdateState([](State& state) {
    if (state.installed) return;
    state.is_abandoned = true;
    state.CloseDirectories();
  });
}

uint64_t SharedPart::GetRemainingBytes() const {
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<SharedDirectory>& directory = state_.files ? state_.files : state_.archive;
  return directory ? directory->GetRemainingBytes() : kUnknownRemainingBytes;
}

ResponseBody SharedPart::Read(PeerQuery query, std::span<char> buffer) const {
  switch (query.resource) {
    case PeerResource::kManifest:
      return ReadManifest();
    case PeerResource::kChunks:
      return ReadChunkRecords(query.offset, query.offset + query.bytes);
    case PeerResource::kStatus:
      return ReadStatus();
    default:
      return ReadDirectory(std::move(query), buffer);
  }
}

ResponseBody SharedPart::ReadStatus() const {
  if (GetState().is_stalled) ThrowFailure("this node cannot read the origin");
  const std::string text = std::to_string(GetRemainingBytes());
  co_yield text;
}

ResponseBody SharedPart::ReadManifest() const {
  State state = GetState();
  for (; !state.manifest && !state.installed; state = GetState()) co_yield std::string_view();
  const std::string bytes = EncodeManifestFile(
      {.manifest = state.installed ? state.installed->ReadManifest() : *state.manifest});
  co_yield bytes;
}

std::string SharedPart::CopyChunkRecords(uint64_t offset, uint64_t end) const {
  const std::lock_guard lock(mutex_);
  const auto next = chunk_records_.upper_bound(offset);
  if (next == chunk_records_.begin()) return "";
  const auto& [start, records] = *std::prev(next);
  return records.substr(std::min<uint64_t>(offset - start, records.size()), end - offset);
}

ResponseBody SharedPart::ReadChunkRecords(uint64_t offset, uint64_t end) const {
  while (offset < end) {
    const State state = GetState();
    if (state.installed) {
      co_yield std::ranges::elements_of(state.installed->ComputeChunkRecords(offset, end));
      co_return;
    }
    const std::string records = CopyChunkRecords(offset, end);
    if (records.empty() && (state.files || state.archive))
      ThrowFailure("this node has not read those records");
    offset += records.size();
    co_yield records;
  }
}

ResponseBody SharedPart::ReadDirectory(PeerQuery query, std::span<char> buffer) const {
  const bool is_archive = query.resource == PeerResource::kArchive;
  State state = GetState();
  // A node that is fetching the archive has the files once it has unpacked it.
  for (; !state.files && !(is_archive && state.archive); state = GetState())
    co_yield std::string_view();
  const std::shared_ptr<SharedDirectory> directory = is_archive ? state.archive : state.files;
  if (!directory) ThrowFailure("this node has no archive");
  co_yield std::ranges::elements_of(directory->Read(std::move(query), buffer));
}

}  // namespace lockstep
