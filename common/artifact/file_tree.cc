#include "common/artifact/file_tree.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "common/artifact/piece_io.h"
#include "common/base/text.h"

namespace lockstep {
namespace {

using Kind = ManifestEntry::Kind;

// Up to this many entries are flushed individually, which does not flush other programs' writes.
// For more, one syncfs is much faster.
constexpr size_t kMaxIndividualFlushes = 64;

// Adds `file` to `manifest` as `path`, and returns its status.
struct stat AddTreeEntry(const fs::path& file, const std::string& path, bool follow_symlinks,
                         Manifest& manifest) {
  struct stat status{};
  if ((follow_symlinks ? ::stat : ::lstat)(file.c_str(), &status) != 0)
    ThrowFileError(follow_symlinks ? "follow" : "inspect", file);
  if (S_ISDIR(status.st_mode)) {
    manifest.Add({path, Kind::kDirectory, status.st_mode});
  } else if (S_ISLNK(status.st_mode)) {
    manifest.Add({path, Kind::kSymlink, 0, 0, fs::read_symlink(file).native()});
  } else if (!S_ISREG(status.st_mode)) {
    ThrowInvalidInput(
        "{} is a device, pipe or socket; only files, directories and links are supported",
        Quote(path));
  } else if (file.filename() != kManifestName) {
    manifest.Add({path, Kind::kFile, status.st_mode, static_cast<uint64_t>(status.st_size)});
  }
  return status;
}

}  // namespace

Manifest ListTree(const fs::path& root, const std::stop_token& stop, bool follow_symlinks) {
  struct stat status{};
  if (::stat(root.c_str(), &status) != 0) ThrowFileError("read the directory", root);
  Manifest manifest;
  manifest.Add({.kind = Kind::kDirectory, .mode = status.st_mode});
  std::vector<std::pair<dev_t, ino_t>> ancestors{{status.st_dev, status.st_ino}};
  // `prefix` is empty or ends with a slash.
  const auto list_directory = [&](this const auto& recurse, const std::string& prefix) -> void {
    std::error_code error;
    for (fs::directory_iterator iterator(root / prefix, error), end; !error && iterator != end;
         iterator.increment(error)) {
      ThrowIfStopped(stop);
      const std::string path = prefix + iterator->path().filename().native();
      const struct stat added = AddTreeEntry(iterator->path(), path, follow_symlinks, manifest);
      if (!S_ISDIR(added.st_mode)) continue;
      const std::pair identity(added.st_dev, added.st_ino);
      if (follow_symlinks && std::ranges::contains(ancestors, identity))
        ThrowInvalidInput("{} is a link to a directory that contains it", Quote(path + "/"));
      ancestors.push_back(identity);
      recurse(path + "/");
      ancestors.pop_back();
    }
    if (error)
      ThrowInvalidInput("cannot read the directory {}: {}", Quote("./" + prefix), error.message());
  };
  WithErrorContext(root, [&] { list_directory(""); });
  manifest.SortAndValidate();
  return manifest;
}

Manifest MakeSingleFileManifest(std::string_view name, mode_t mode, uint64_t bytes) {
  Manifest manifest = MakeEmptyManifest();
  manifest.Add({name, Kind::kFile, mode, bytes});
  manifest.SortAndValidate();
  return manifest;
}

Manifest MakeSingleFileManifest(const fs::path& file) {
  struct stat status{};
  if (::stat(file.c_str(), &status) != 0) ThrowFileError("read", file);
  return MakeSingleFileManifest(file.filename().native(), status.st_mode, status.st_size);
}

void ForEachPiece(const Manifest& manifest, std::span<const PieceId> pieces,
                  const WorkContext& context, const std::function<void(size_t, PieceId)>& visit) {
  uint64_t total_bytes = 0;
  for (const PieceId id : pieces) total_bytes += manifest.GetPieceBytes(id);
  context.progress.Begin(false, total_bytes);
  ParallelFor(pieces.size(), context.stop, [&](size_t index) {
    visit(index, pieces[index]);
    context.progress.Add(manifest.GetPieceBytes(pieces[index]));
  });
}

void HashFiles(const fs::path& source, Manifest& manifest, const WorkContext& context,
               std::string* chunk_table, bool follow_symlinks) {
  std::error_code ignored;
  const bool is_file = fs::is_regular_file(source, ignored);
  const std::vector<PieceId> pieces = manifest.ListPieces();
  std::vector<std::string> records(chunk_table ? pieces.size() : 0);
  ForEachPiece(manifest, pieces, context, [&](size_t index, PieceId id) {
    const ManifestEntry entry = manifest[id.entry_index];
    const InputFile file(is_file ? source : source / entry.path, is_file || follow_symlinks);
    if (file.size() != entry.bytes) ThrowFailure("{} is still being written", Quote(entry.path));
    if (!chunk_table || entry.bytes <= kMaxChunkBytes)
      return manifest.SetHash(id, file.ComputeHash(id.offset(), manifest.GetPieceBytes(id)));
    Sha256 hash;
    SplitIntoChunks(file, id.offset(), manifest.GetPieceBytes(id), [&](std::string_view chunk) {
      hash.Update(chunk);
      records[index] += EncodeChunk(FingerprintChunk(chunk));
    });
    manifest.SetHash(id, hash.Finish());
  });
  // Joins the records of each piece into one table.
  uint64_t first_chunk = 0;
  for (const auto& [id, piece_records] : std::views::zip(pieces, records)) {
    if (piece_records.empty()) continue;
    if (id.piece_index == 0) first_chunk = chunk_table->size() / kChunkRecordBytes;
    *chunk_table += std::exchange(piece_records, {});
    manifest.SetChunks(id.entry_index, first_chunk,
                       chunk_table->size() / kChunkRecordBytes - first_chunk);
  }
}

Manifest ListAndHashTree(const fs::path& root, const WorkContext& context, bool follow_symlinks) {
  Manifest manifest = ListTree(root, context.stop, follow_symlinks);
  HashFiles(root, manifest, context, nullptr, follow_symlinks);
  return manifest;
}

std::vector<int64_t> GetModificationTimes(const fs::path& root, const Manifest& manifest) {
  std::vector<int64_t> times(manifest.size());
  for (uint32_t index = 0; index < manifest.size(); ++index) {
    if (const auto status = ReadFileStat(GetEntryPath(root, manifest[index])))
      times[index] = ToNanoseconds(status->st_mtim);
  }
  return times;
}

void CreateWritableDirectory(const fs::path& path) {
  if (::mkdir(path.c_str(), S_IRWXU) == 0) return;
  if (errno != EEXIST || ::chmod(path.c_str(), S_IRWXU) != 0)
    ThrowFileError("create the directory", path);
}

void ApplySymlinksAndModes(const fs::path& root, const Manifest& manifest) {
  // In reverse order, so that a directory's contents are complete before it becomes read-only.
  for (const ManifestEntry& entry : manifest.entries() | std::views::reverse) {
    if (entry.kind == Kind::kFile && entry.mode == GetStagingMode(entry)) continue;
    const std::string path = GetEntryPath(root, entry);
    if (entry.kind == Kind::kSymlink) {
      if (::symlink(std::string(entry.content).c_str(), path.c_str()) != 0) {
        ThrowFileError("create the link", path);
      }
    } else if (::chmod(path.c_str(), GetInstalledMode(entry)) != 0) {
      ThrowFileError("set the mode of", path);
    }
  }
}

mode_t GetInstalledMode(const ManifestEntry& entry) {
  return entry.mode | (entry.path.empty() ? 0755 : 0);
}

void FlushTree(const fs::path& root, const Manifest& manifest) {
  if (manifest.size() > kMaxIndividualFlushes) {
    if (::syncfs(OpenFile(root, O_RDONLY).get()) != 0) ThrowFileError("flush", root);
    return;
  }
  for (uint32_t index = manifest.size(); index-- > 0;) {
    if (manifest[index].kind != Kind::kSymlink) SyncPath(root / manifest[index].path);
  }
}

}  // namespace lockstep
