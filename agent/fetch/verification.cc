#include "agent/fetch/verification.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <chrono>

#include "common/artifact/file_tree.h"
#include "common/artifact/source_reader.h"
#include "common/base/text.h"

namespace lockstep {
namespace {

using Kind = ManifestEntry::Kind;

// Returns the status of `path` if it has the kind, size and link target of `entry`.
std::optional<struct stat> StatIfMatching(const std::string& path, const ManifestEntry& entry) {
  const auto status = ReadFileStat(path);
  if (!status) return std::nullopt;
  if (entry.kind == Kind::kDirectory) return S_ISDIR(status->st_mode) ? status : std::nullopt;
  if (std::error_code ignored; entry.kind == Kind::kSymlink)
    return fs::read_symlink(path, ignored).native() == entry.content ? status : std::nullopt;
  const bool has_same_size = std::cmp_equal(status->st_size, entry.bytes);
  return S_ISREG(status->st_mode) && has_same_size ? status : std::nullopt;
}

// Whether each entry of `manifest` exists under `root` with the same kind and content. Ignores
// modes and extra files. Hashes only the files whose ctime is after `verified_at_ns` (Unix
// nanoseconds), so 0 hashes all of them.
bool IsIntact(const fs::path& root, const Manifest& manifest, int64_t verified_at_ns,
              const WorkContext& context) {
  std::vector<PieceId> pieces;
  for (uint32_t index = 0; index < manifest.size(); ++index) {
    ThrowIfStopped(context.stop);
    const ManifestEntry entry = manifest[index];
    const auto status = StatIfMatching(GetEntryPath(root, entry), entry);
    if (!status) return false;
    if (entry.kind != Kind::kFile || ToNanoseconds(status->st_ctim) <= verified_at_ns) continue;
    for (uint32_t piece = 0; piece < entry.piece_count(); ++piece) pieces.push_back({index, piece});
  }
  return TryRun(context.stop, [&] {
    ForEachPiece(manifest, pieces, context, [&](size_t, PieceId id) {
      const ManifestEntry entry = manifest[id.entry_index];
      const InputFile file(GetEntryPath(root, entry));
      if (file.ComputeHash(id.offset(), manifest.GetPieceBytes(id)) !=
          entry.GetPieceHash(id.piece_index))
        ThrowFailure("{} differs", entry.path);
    });
  });
}

// Resets the modes that differ from those in `manifest`. Ignores chmod errors.
void RestoreModes(const fs::path& root, const Manifest& manifest) {
  for (const ManifestEntry& entry : manifest.entries()) {
    const std::string path = GetEntryPath(root, entry);
    const auto status = StatIfMatching(path, entry);
    if (status && entry.kind != Kind::kSymlink &&
        (status->st_mode & 0777) != GetInstalledMode(entry))
      ::chmod(path.c_str(), GetInstalledMode(entry));
  }
}

// Makes each entry newer than its counterpart under `previous_root`, for a service that compares
// modification times. A file that is hard-linked to its counterpart keeps its time.
void UpdateModificationTimes(const fs::path& root, const Manifest& manifest,
                             const fs::path& previous_root) {
  constexpr int64_t kMinIncreaseNs = 1'000'000;
  const int64_t now_ns =
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  for (const ManifestEntry& entry : manifest.entries()) {
    const std::string path = GetEntryPath(root, entry);
    int64_t time_ns = now_ns;
    if (const auto previous_status = ReadFileStat(GetEntryPath(previous_root, entry))) {
      const auto own_status = previous_status->st_nlink > 1 || root == previous_root
                                  ? ReadFileStat(path)
                                  : std::nullopt;
      if (own_status && own_status->st_ino == previous_status->st_ino &&
          own_status->st_dev == previous_status->st_dev)
        continue;
      // The clock may have been set back.
      time_ns = std::max(time_ns, ToNanoseconds(previous_status->st_mtim) + kMinIncreaseNs);
    }
    const std::array<timespec, 2> times{
        {{0, UTIME_OMIT}, {time_ns / kNanosecondsPerSecond, time_ns % kNanosecondsPerSecond}}};
    // This fails only for a file that a hook has given to another user.
    ::utimensat(AT_FDCWD, path.c_str(), times.data(), AT_SYMLINK_NOFOLLOW);
  }
}

// Returns the manifest of the copy in `directory` if its digest matches `job.artifact`.
std::optional<Manifest> ReadVerifiedManifest(const StagingJob& job, const fs::path& directory,
                                             const WorkContext& context) {
  std::optional<Manifest> stored = job.version_directory.ReadManifest(job.version);
  const Artifact summary = stored ? stored->Summarize() : Artifact();
  if (!stored || summary.digest != job.artifact.digest) {
    Manifest actual = ListAndHashTree(directory, context);
    if (actual.Summarize().digest != job.artifact.digest) return std::nullopt;
    return actual;
  }
  if (MatchesArtifact(summary, job.artifact)) RestoreModes(directory, *stored);
  if (job.version != job.current_version &&
      ListTree(directory, context.stop).size() != stored->size())
    return std::nullopt;
  return IsIntact(directory, *stored, 0, context) ? stored : std::nullopt;
}

std::string DescribeModifiedFiles(const Manifest& actual, const Artifact& artifact) {
  if (artifact.modified_ns == 0) return "";
  const std::vector<int64_t> times = GetModificationTimes(artifact.source, actual);
  std::vector<std::string> changed;
  for (uint32_t index = actual.size(); index-- > 0;) {
    if (times[index] > artifact.modified_ns)
      changed.push_back(Quote(index ? actual[index].path : "."));
  }
  return changed.empty() ? "" : "; changed since then: " + FormatTruncatedList(changed);
}

}  // namespace

bool MatchesArtifact(const Artifact& summary, const Artifact& artifact) {
  const bool has_same_modes =
      artifact.entry_modes_digest.empty()
          ? artifact.modes_digest.empty() || summary.modes_digest == artifact.modes_digest
          : summary.entry_modes_digest == artifact.entry_modes_digest;
  return summary.digest == artifact.digest && summary.total_bytes == artifact.total_bytes &&
         has_same_modes;
}

std::string DescribeMismatch(const Manifest& actual, const Artifact& artifact, SourceAccess access,
                             const WorkContext& context, const fs::path& hook_output) {
  const Artifact summary = actual.Summarize();
  if (summary.digest == artifact.digest) {
    return "a file's mode differs. Restore the modes, or run `lockstep pack` on the source, whose "
           "manifest then sets them on every node";
  }
  std::error_code ignored;
  const bool has_own_manifest =
      !hook_output.empty() && fs::exists(hook_output / kManifestName, ignored);
  if (has_own_manifest || artifact.has_manifest) {
    const std::string location = has_own_manifest
                                     ? (hook_output / kManifestName).native()
                                     : GetManifestLocation(artifact.source, artifact.source_type);
    access.max_attempts = 1;
    access.missing_timeout = Duration::zero();
    try {
      const Manifest whole = SourceReader(access, context).ReadManifestFile(location).manifest;
      const auto expected =
          whole.ExtractSubdirectory(has_own_manifest ? "" : artifact.subdirectory);
      if (expected && MatchesArtifact(expected->Summarize(), artifact))
        return DescribeFirstDifference(*expected, actual);
    } catch (const Error&) {
      // Fall back to comparing the totals.
    }
  }
  const bool use_modification_times = hook_output.empty() && !artifact.has_manifest;
  return fmt::format("its SHA-256 differs; it has {} and {} bytes, and had {} and {} bytes{}",
                     FormatCount(summary.file_count, "file"), summary.total_bytes,
                     artifact.file_count, artifact.total_bytes,
                     use_modification_times ? DescribeModifiedFiles(actual, artifact) : "");
}

bool VerifyLocalCopy(const StagingJob& job, const WorkContext& context) {
  const fs::path directory = job.version_directory.GetVersionPath(job.version);
  if (!fs::exists(directory)) return false;
  if (job.artifact.source.empty()) {
    // There is no digest, but the output of a fetch hook has a stored manifest.
    const std::optional<Manifest> stored = job.version_directory.ReadManifest(job.version);
    return !stored || IsIntact(directory, *stored, 0, context);
  }
  try {
    std::optional<Manifest> manifest = ReadVerifiedManifest(job, directory, context);
    if (!manifest) return false;
    ::chmod(directory.c_str(), GetInstalledMode((*manifest)[0]));
    job.version_directory.WriteManifest(job.version, *std::move(manifest));
    return true;
  } catch (const std::exception&) {
    ThrowIfStopped(context.stop);
    return false;
  }
}

bool ReverifyAndTouchCopy(const StagingJob& job, const WorkContext& context) {
  const VersionDirectory& version_directory = job.version_directory;
  const fs::path directory = version_directory.GetVersionPath(job.version);
  std::optional<Manifest> manifest = version_directory.ReadManifest(job.version);
  if (manifest) {
    if (!IsIntact(directory, *manifest, version_directory.GetVerificationTime(job.version),
                  context))
      return false;
  } else {
    // The artifact has no data, or the disk was too full to store its manifest.
    if (!VerifyLocalCopy(job, context)) return false;
    manifest =
        job.artifact.source.empty() ? MakeEmptyManifest() : ListTree(directory, context.stop);
  }
  UpdateModificationTimes(directory, *manifest,
                          job.current_version.empty()
                              ? version_directory.staging_data_path()
                              : version_directory.GetVersionPath(job.current_version));
  version_directory.RecordVerification(job.version);
  return true;
}

}  // namespace lockstep
