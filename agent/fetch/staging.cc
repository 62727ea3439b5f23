#include "agent/fetch/staging.h"

#include <algorithm>

#include "agent/fetch/staging_directory.h"
#include "agent/fetch/verification.h"
#include "agent/peers/upstream_reader.h"
#include "common/artifact/archive.h"
#include "common/artifact/file_tree.h"
#include "common/artifact/location.h"
#include "common/base/text.h"

namespace lockstep {
namespace {

// Estimated disk usage of a file or directory beyond its content, including its manifest entry.
constexpr uint64_t kOverheadBytes = 4096;

// The fetched data does not match the artifact, and no single piece is known to be the cause.
struct ContentMismatchError : Error {
  using Error::Error;
};

// What the staging directory must contain.
struct ExpectedContent {
  Manifest manifest;
  HashMode hash_mode;
};

class StagingRunner {
 public:
  StagingRunner(const StagingJob& job, const WorkContext& context) : job_(job), context_(context) {}

  StageResult Run(StageOperation operation) {
    using enum StageResult::Outcome;
    try {
      const bool is_staged = RunOperation(operation);
      return {is_staged ? kDone : kNotFound, "", fetched_bytes_, is_unchanged_};
    } catch (const DiskFullError& error) {
      // The bytes that have been fetched need no more space.
      const ProgressCounter::Snapshot progress = context_.progress.GetSnapshot();
      const uint64_t written_bytes = progress.from_source ? progress.done_bytes : 0;
      return {kDiskFull, error.what(), required_bytes_ - std::min(required_bytes_, written_bytes)};
    } catch (const std::exception& error) {
      return {kFailed, error.what()};
    }
  }

 private:
  // Returns whether the version is staged.
  bool RunOperation(StageOperation operation) {
    version_directory_.CreateDirectories();
    switch (operation) {
      case StageOperation::kFindLocal:
        is_unchanged_ = VerifyLocalCopy(job_, context_);
        return is_unchanged_ || LinkIdenticalVersion();
      case StageOperation::kPrepareSwap:
        return is_unchanged_ = ReverifyAndTouchCopy(job_, context_);
      case StageOperation::kFetch:
        FetchVersion();
        return true;
      case StageOperation::kPrepareHookOutput:
        PrepareHookOutput();
        return false;
      case StageOperation::kInstallHookOutput:
        InstallHookOutput();
        return true;
    }
    return false;
  }

  [[nodiscard]] uint64_t estimated_disk_bytes() const {
    return artifact_.total_bytes + artifact_.file_count * kOverheadBytes;
  }

  // Builds the version from hard links to an identical version on this disk, without the source.
  // This also repairs a copy of this version in which the service has left extra files.
  bool LinkIdenticalVersion() {
    if (artifact_.source.empty()) return false;
    for (const std::string& version : version_directory_.ListVersions()) {
      std::optional<Manifest> manifest = version_directory_.ReadManifest(version);
      if (!manifest) continue;
      const Artifact summary = manifest->Summarize();
      // A fetch hook chooses the modes of its output.
      const bool is_same_version = version == job_.version && summary.digest == artifact_.digest;
      if (!is_same_version && !MatchesArtifact(summary, artifact_)) continue;
      version_directory_.ResumeOrResetStaging(artifact_);
      StagingDirectory staging_directory(data_path_, *manifest, context_);
      staging_directory.LinkFrom(version_directory_.GetVersionPath(version), *manifest);
      const std::vector<MissingPiece> missing_pieces = staging_directory.FindMissingPieces();
      const auto is_empty_file = [&](const MissingPiece& missing) {
        return (*manifest)[missing.id.entry_index].bytes == 0;
      };
      if (!std::ranges::all_of(missing_pieces, is_empty_file)) continue;
      // Creates the empty files, which needs no source.
      staging_directory.FetchPieces({*manifest, missing_pieces}, HashMode::kKnown, access_, {});
      Install(*std::move(manifest));
      return true;
    }
    return false;
  }

  void FetchVersion() {
    if (artifact_.source.empty())
      return CreateDirectoryDurably(version_directory_.GetVersionPath(job_.version));
    const std::jthread monitor =
        peer_fetch_ ? peer_fetch_->StartMonitor(context_.progress) : std::jthread();
    // Peers forward an archive while they fetch it, and afterwards have only its files.
    for (bool needs_archive = is_archive();;) {
      const bool resumed = version_directory_.ResumeOrResetStaging(artifact_);
      if (resumed && needs_archive && InstallUnpackedArchive()) return;
      const uint64_t earlier_peer_bytes = context_.progress.GetFetchedBytes().from_peers;
      try {
        return Install(needs_archive ? FetchArchive() : FetchFiles());
      } catch (const FormatUnavailableError&) {
        peer_fetch_->part()->ResetDirectory();
        needs_archive = !needs_archive;
      } catch (const ContentMismatchError&) {
        if (peer_fetch_) peer_fetch_->part()->ResetDirectory();
        version_directory_.ClearStaging();
        // An archive has no hashes of its own. Those of its files show which peer is faulty.
        if (needs_archive && context_.progress.GetFetchedBytes().from_peers > earlier_peer_bytes) {
          needs_archive = false;
          continue;
        }
        // The cause may be data left by an earlier attempt, or a stale HTTP cache.
        const bool may_be_cached = GetScheme(artifact_.source) == Scheme::kHttp &&
                                   !std::exchange(access_.bypass_cache, true);
        if (!resumed && !may_be_cached) throw;
      }
    }
  }

  [[nodiscard]] bool is_archive() const { return artifact_.source_type == SourceType::kArchive; }

  // An earlier attempt may have stopped during the flush, after the archive had been removed.
  bool InstallUnpackedArchive() {
    if (fs::exists(version_directory_.download_path())) return false;
    Manifest actual;
    if (!TryRun(context_.stop, [&] { actual = ListAndHashTree(data_path_, context_); }))
      return false;
    if (!MatchesArtifact(actual.Summarize(), artifact_)) return false;
    version_directory_.Install(job_.version, std::move(actual));
    return true;
  }

  // Reading a local source directly would bypass max_bandwidth.
  [[nodiscard]] bool CanReadSourceDirectly() const {
    return GetScheme(artifact_.source) == Scheme::kPath && !access_.throttle;
  }

  Manifest FetchFiles() {
    ExpectedContent expected =
        peer_fetch_ ? ReadContentFromUpstream() : ReadContentFromSource(reader_);
    const std::string directory = JoinLocation(artifact_.source, artifact_.subdirectory);
    PopulateDirectory(data_path_, expected, 0, [&](std::string_view path) {
      if (is_archive()) return std::string();
      return artifact_.source_type == SourceType::kFile ? artifact_.source
                                                        : JoinLocation(directory, path);
    });
    if (expected.hash_mode == HashMode::kUnknown) RequireMatchingContent(expected.manifest);
    return std::move(expected.manifest);
  }

  ExpectedContent ReadContentFromSource(SourceReader& reader) {
    if (is_archive()) throw FormatUnavailableError();
    return artifact_.has_manifest ? ReadManifest(reader) : ListSource();
  }

  ExpectedContent ReadContentFromUpstream() {
    ExpectedContent expected{.hash_mode = HashMode::kKnown};
    std::optional<Manifest> manifest = upstream_->ReadManifest(
        artifact_, [&](SourceReader& origin) { expected = ReadContentFromSource(origin); });
    if (manifest) expected.manifest = *std::move(manifest);
    if (expected.hash_mode == HashMode::kKnown) {
      peer_fetch_->part()->ShareManifest(expected.manifest);
    } else {
      peer_fetch_->IgnorePlans();
    }
    return expected;
  }

  [[nodiscard]] std::string manifest_location() const {
    return GetManifestLocation(artifact_.source, artifact_.source_type);
  }

  ExpectedContent ReadManifest(SourceReader& reader) {
    for (const bool bypass_cache : {false, true}) {
      ManifestFile file = reader.ReadManifestFile(manifest_location(), bypass_cache);
      std::optional<Manifest> manifest = std::move(file.manifest);
      if (!artifact_.subdirectory.empty())
        manifest = manifest->ExtractSubdirectory(artifact_.subdirectory);
      if (!manifest || !MatchesArtifact(manifest->Summarize(), artifact_)) continue;
      chunk_table_offset_ = file.chunk_table_offset;
      return {*std::move(manifest), HashMode::kKnown};
    }
    ThrowFailure(
        "{} is not the manifest that was published; was it packed again? A cache may also be stale",
        manifest_location());
  }

  void ReadSourceChunkTable(SourceReader& reader, uint64_t offset, uint64_t bytes,
                            const Sink& sink) {
    if (chunk_table_offset_ == 0) {
      std::string header;
      reader.Read(manifest_location(), {.bytes = kManifestHeaderBytes},
                  [&](std::string_view block) { header += block; });
      chunk_table_offset_ = GetChunkTableOffset(header);
    }
    reader.Read(manifest_location(),
                {.offset = chunk_table_offset_ + offset, .bytes = bytes, .needs_range = true},
                sink);
  }

  void ReadChunkTable(uint64_t offset, uint64_t bytes, const Sink& sink) {
    if (!peer_fetch_) return ReadSourceChunkTable(reader_, offset, bytes, sink);
    const Sink sharing_sink = [&](std::string_view records) {
      peer_fetch_->part()->ShareChunkRecords(offset, records);
      offset += records.size();
      bytes -= records.size();
      sink(records);
    };
    upstream_->ReadChunkRecords(offset, bytes, sharing_sink);
    if (bytes == 0 || !artifact_.has_manifest) return;
    // The origin may be gone. The records only save bandwidth, so the fetch does not wait for it.
    SourceAccess access = access_;
    access.max_attempts = 2;
    access.missing_timeout = {};
    SourceReader reader(access, context_);
    TryRun(context_.stop, [&] { ReadSourceChunkTable(reader, offset, bytes, sharing_sink); });
  }

  // Retries for up to `missing_timeout` while the source, or some of its files, is absent.
  Manifest ListLocalSource() {
    constexpr Duration kPollInterval{500};
    const Instant deadline = std::chrono::steady_clock::now() + access_.missing_timeout;
    for (;; SleepUntil(std::chrono::steady_clock::now() + kPollInterval, context_.stop)) {
      const bool is_last_attempt = std::chrono::steady_clock::now() >= deadline;
      try {
        Manifest listed =
            artifact_.source_type == SourceType::kFile
                ? MakeSingleFileManifest(artifact_.source)
                : ListTree(artifact_.source, context_.stop, artifact_.follow_symlinks);
        if (is_last_attempt || listed.Summarize().file_count >= artifact_.file_count) return listed;
        context_.progress.SetLastError(artifact_.source + " has fewer files than were published");
      } catch (const Error& error) {
        if (is_last_attempt) throw;
        context_.progress.SetLastError(error.what());
      }
    }
  }

  ExpectedContent ListSource() {
    // With no manifest, a URL can only be one file.
    if (GetScheme(artifact_.source) != Scheme::kPath) {
      return {MakeSingleFileManifest(GetBaseName(artifact_.source), 0644, artifact_.total_bytes),
              HashMode::kUnknown};
    }
    Manifest listed = ListLocalSource();
    // Reading the source twice is worthwhile only if a local version can be reused.
    if (CanReadSourceDirectly() && !version_directory_.ListVersions().empty()) {
      Manifest hashed = listed;
      // If a file cannot be read, the transfer waits for that file.
      if (TryRun(context_.stop, [&] {
            HashFiles(artifact_.source, hashed, context_, nullptr, artifact_.follow_symlinks);
          })) {
        RequireMatchingContent(hashed);
        return {std::move(hashed), HashMode::kKnown};
      }
    }
    const Artifact totals = listed.Summarize();
    if (totals.file_count != artifact_.file_count || totals.total_bytes != artifact_.total_bytes)
      ThrowMismatch(listed);
    return {std::move(listed), HashMode::kUnknown};
  }

  Manifest FetchArchive() {
    // Files from peers are kept until the archive is here, in case the peers return first.
    if (!peer_fetch_) RemoveTree(data_path_);
    fs::path archive = artifact_.source;
    if (CanReadSourceDirectly() && !peer_fetch_) {
      // Waits if it is missing.
      reader_.Read(artifact_.source, {.bytes = 1}, [](std::string_view) {});
    } else {
      const std::string name = GetBaseName(artifact_.source);
      archive = version_directory_.download_path() / name;
      ExpectedContent download{MakeSingleFileManifest(name, 0600, artifact_.archive_bytes),
                               HashMode::kUnused};
      PopulateDirectory(version_directory_.download_path(), download, estimated_disk_bytes(),
                        [&](std::string_view) { return artifact_.source; });
    }
    RemoveTree(data_path_);
    RequireFreeSpace(estimated_disk_bytes(), artifact_.file_count);
    Manifest actual;
    try {
      actual = UnpackArchive(archive,
                             {archive, artifact_.subdirectory, data_path_, artifact_.total_bytes,
                              artifact_.file_count, artifact_.skip_apple_metadata},
                             context_);
    } catch (const Error& error) {
      if (error.code() != ExitCode::kInvalidInput) throw;
      ThrowFailure<ContentMismatchError>("{}: {}", artifact_.source, error.what());
    }
    RequireMatchingContent(actual);
    return actual;
  }

  // Fills `root` with `expected`. Requires `extra_bytes` of additional free space for later use.
  void PopulateDirectory(const fs::path& root, ExpectedContent& expected, uint64_t extra_bytes,
                         const LocationResolver& get_location) {
    auto& [manifest, hash_mode] = expected;
    std::vector<std::string> versions;
    if (hash_mode == HashMode::kKnown) versions = version_directory_.ListVersions();
    StagingDirectory staging_directory(root, manifest, context_);
    for (const std::string& version : versions) {
      if (const auto base_manifest = version_directory_.ReadManifest(version))
        staging_directory.LinkFrom(version_directory_.GetVersionPath(version), *base_manifest);
    }
    const std::vector<MissingPiece> missing_pieces = staging_directory.FindMissingPieces();
    uint64_t new_file_count = 0;
    for (const MissingPiece& missing : missing_pieces) {
      extra_bytes += manifest.GetPieceBytes(missing.id) - missing.written_bytes;
      new_file_count += missing.id.piece_index == 0 && missing.written_bytes == 0 ? 1 : 0;
    }
    RequireFreeSpace(extra_bytes + new_file_count * kOverheadBytes, new_file_count);

    DeltaPlanner delta_planner(manifest, missing_pieces);
    if (artifact_.has_manifest && !is_archive() && !missing_pieces.empty() && !versions.empty()) {
      const std::string base =
          job_.current_version.empty() ? versions.front() : job_.current_version;
      if (auto base_manifest = version_directory_.ReadManifest(base)) {
        delta_planner.FindReusableChunks(std::bind_front(&StagingRunner::ReadChunkTable, this),
                                         version_directory_.GetVersionPath(base),
                                         *std::move(base_manifest), context_);
      }
    }
    // Without hashes, nothing can be shared until the whole version has been verified.
    staging_directory.FetchPieces(delta_planner, hash_mode, access_, get_location,
                                  hash_mode == HashMode::kUnknown ? nullptr : peer_fetch_);
    fetched_bytes_ += context_.progress.GetSnapshot().done_bytes;
  }

  void PrepareHookOutput() {
    version_directory_.ClearStaging();
    RequireFreeSpace(estimated_disk_bytes(), artifact_.file_count);
    version_directory_.ResumeOrResetStaging(artifact_);
    CreateWritableDirectory(data_path_);
    fs::permissions(data_path_, fs::perms(0755));
  }

  void InstallHookOutput() {
    Manifest actual = ListAndHashTree(data_path_, context_);
    if (!artifact_.source.empty() && actual.Summarize().digest != artifact_.digest) {
      const std::string difference =
          DescribeMismatch(actual, artifact_, access_, context_, data_path_);
      version_directory_.ClearStaging();
      ThrowFailure("the fetch hook's output is not what was published: {}", difference);
    }
    // The hook may have made the directory read-only, which would prevent the rename.
    fs::permissions(data_path_, fs::perms(GetInstalledMode(actual[0])));
    version_directory_.Install(job_.version, std::move(actual));
  }

  void Install(Manifest manifest) {
    ApplySymlinksAndModes(data_path_, manifest);
    // Removed before the flush, which would otherwise write the archive to disk.
    RemoveTree(version_directory_.download_path());
    version_directory_.Install(job_.version, std::move(manifest));
  }

  void RequireMatchingContent(const Manifest& actual) const {
    const Artifact summary = actual.Summarize();
    const bool has_same_modes = artifact_.entry_modes_digest.empty() ||
                                summary.entry_modes_digest == artifact_.entry_modes_digest;
    if (summary.digest != artifact_.digest || !has_same_modes) ThrowMismatch(actual);
  }

  [[noreturn]] void ThrowMismatch(const Manifest& actual) const {
    ThrowFailure<ContentMismatchError>("{} is not what was published: {}", artifact_.location(),
                                       DescribeMismatch(actual, artifact_, access_, context_));
  }

  void RequireFreeSpace(uint64_t bytes, uint64_t file_count) {
    context_.progress.Begin(false, 0);
    const FreeSpace free_space = version_directory_.GetFreeSpace();
    required_bytes_ = bytes + free_space.reserved_bytes;
    if (file_count > free_space.inode_count) {
      ThrowFailure<DiskFullError>("it has inodes for {} of {}", free_space.inode_count,
                                  FormatCount(file_count, "new file"));
    }
    if (bytes > 0 && required_bytes_ > free_space.bytes) throw DiskFullError(ExitCode::kFailed, "");
  }

  const StagingJob& job_;
  const VersionDirectory& version_directory_ = job_.version_directory;
  const fs::path data_path_ = version_directory_.staging_data_path();
  const Artifact& artifact_ = job_.artifact;
  const WorkContext& context_;
  SourceAccess access_ = job_.access;
  SourceReader reader_{access_, context_};
  PeerFetch* const peer_fetch_ = job_.peer_fetch.get();
  const std::unique_ptr<UpstreamReader> upstream_ =
      peer_fetch_ ? std::make_unique<UpstreamReader>(*peer_fetch_, access_, context_) : nullptr;
  uint64_t chunk_table_offset_ = 0;  // In the source's manifest file. 0 until that has been read.
  uint64_t fetched_bytes_ = 0;
  bool is_unchanged_ = false;
  uint64_t required_bytes_ = artifact_.total_bytes;
};

}  // namespace

StageResult RunStaging(const StagingJob& job, StageOperation operation,
                       const WorkContext& context) {
  return StagingRunner(job, context).Run(operation);
}

}  // namespace lockstep
