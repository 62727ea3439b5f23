#include "common/artifact/archive.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <boost/algorithm/string/predicate.hpp>
#include <clocale>
#include <map>

#include "common/artifact/file_tree.h"
#include "common/artifact/piece_io.h"
#include "common/base/text.h"

namespace lockstep {
namespace {

using Kind = ManifestEntry::Kind;
using Locale = std::remove_pointer_t<locale_t>;
using ArchiveReader = std::unique_ptr<archive, decltype(&archive_read_free)>;

constexpr size_t kReadBytes = size_t{256} << 10;

// An archive may expand to max(kMaxExpansionRatio * its size, kMinExpansionLimitBytes).
constexpr uint64_t kMaxExpansionRatio = 500;
constexpr uint64_t kMinExpansionLimitBytes = uint64_t{256} << 20;

std::string_view GetFileName(std::string_view path) { return path.substr(path.rfind('/') + 1); }

// Whether `name` may be that of an archive with a missing or altered suffix, such as
// "data.tar.gz.1" or "download". False for zip-based formats such as "model.pt".
bool MayBeArchiveName(std::string_view name) {
  // A numeric suffix, as in "build-1.2", is not an extension.
  const size_t dot = name.rfind('.');
  const bool has_extension =
      dot != std::string_view::npos && name.find_first_not_of("0123456789-_", dot + 1) != name.npos;
  const auto is_in_name = [&](const char* substring) { return boost::icontains(name, substring); };
  return !has_extension || HasAnySuffix(name, {".gz", ".zst", ".xz", ".bz2"}) ||
         std::ranges::any_of(std::initializer_list{".tar", ".tgz", ".zip"}, is_in_name);
}

// Removes "." and empty components. Throws for an absolute path or a ".." component.
std::string NormalizeEntryPath(const char* name) {
  if (!name) ThrowInvalidInput("an entry has a name that cannot be read");
  std::vector<std::string> components = Split(name, '/');
  if (*name == '/' || std::ranges::contains(components, std::string_view(".."))) {
    ThrowInvalidInput("the path {} may lead outside the data", Quote(name));
  }
  std::erase_if(components,
                [](const std::string& component) { return component.empty() || component == "."; });
  return Join(components, "/");
}

void EnableTar(archive* reader) {
  archive_read_support_format_tar(reader);
  archive_read_support_filter_gzip(reader);
  archive_read_support_filter_zstd(reader);
  archive_read_support_filter_xz(reader);
  archive_read_support_filter_bzip2(reader);
}

bool HasArchiveContent(const fs::path& path) {
  const Fd file = OpenFile(path, O_RDONLY);
  const ArchiveReader reader(archive_read_new(), &archive_read_free);
  EnableTar(reader.get());
  archive_read_support_format_zip_streamable(reader.get());
  archive_entry* header = nullptr;
  if (archive_read_open_fd(reader.get(), file.get(), kReadBytes) != ARCHIVE_OK) return false;
  const int result = archive_read_next_header(reader.get(), &header);
  return result == ARCHIVE_OK || result == ARCHIVE_WARN;
}

class Unpacker {
 public:
  Unpacker(const fs::path& path, const UnpackOptions& options, const WorkContext& context)
      : options_(options),
        context_(context),
        archive_bytes_(InputFile(path, /*follow_link=*/true).size()),
        file_(OpenFile(path, O_RDONLY)) {
    archive* const reader = reader_.get();
    if (is_zip_) {
      // Only a zip's central directory has the modes and symlinks.
      archive_read_support_format_zip_seekable(reader);
    } else {
      EnableTar(reader);
    }
    if (archive_read_open_fd(reader, file_.get(), kReadBytes) != ARCHIVE_OK) ThrowCorruptArchive();
  }

  Manifest Run() && {
    context_.progress.Begin(false, options_.output_directory.empty() ? 0 : options_.max_bytes);
    AddDirectory("");
    while (archive_entry* const header = ReadNextHeader()) {
      const std::string name = current_entry_ = NormalizeEntryPath(archive_entry_pathname(header));
      EnforceExpansionLimits(header);
      if (const auto path = GetPathInArtifact(name)) ProcessEntry(*path, header);
    }
    // When extracting, the agent verifies the content against the digest instead.
    if (options_.output_directory.empty()) RequireChecksum();
    if (!has_found_entry_ && !options_.subdirectory.empty())
      ThrowInvalidInput("it has no directory {}", options_.subdirectory);
    for (const auto& [path, mode] : directory_modes_) manifest_.Add({path, Kind::kDirectory, mode});
    manifest_.SortAndValidate();
    AddHardLinks();
    return std::move(manifest_);
  }

 private:
  [[noreturn]] void ThrowCorruptArchive() const {
    const char* const cause = archive_error_string(reader_.get());
    if (cause && std::string_view(cause).ends_with("too much memory for decoding")) {
      ThrowInvalidInput(
          "its zstd window is above the limit of 128 MiB; compress it with --long=27 or less");
    }
    if (cause && std::string_view(cause).starts_with("Unsupported ZIP compression method")) {
      ThrowInvalidInput("{}: {}; make the zip with deflate, as `zip -r` does, or use a tar",
                        Quote(current_entry_), cause);
    }
    ThrowInvalidInput("it is corrupt, truncated or not an archive of this type{}: {}",
                      current_entry_.empty() ? "" : ", at " + Quote(current_entry_),
                      cause ? cause : "unexpected end of file");
  }

  archive_entry* ReadNextHeader() {
    ThrowIfStopped(context_.stop);
    archive_entry* header = nullptr;
    const int result = archive_read_next_header(reader_.get(), &header);
    // A warning is about a name's character set.
    if (result == ARCHIVE_OK || result == ARCHIVE_WARN) return header;
    // libarchive reports a normal end for a tar that is truncated between two entries.
    const bool has_end_marker = is_zip_ || archive_filter_bytes(reader_.get(), 0) >
                                               archive_read_header_position(reader_.get());
    if (result != ARCHIVE_EOF || !has_end_marker) ThrowCorruptArchive();
    return nullptr;
  }

  // The checksum is at the end of the compressed stream, which the tar reader may not reach.
  void RequireChecksum() {
    const int filter = archive_filter_code(reader_.get(), 0);
    if (filter == ARCHIVE_FILTER_NONE) return;
    ::lseek(file_.get(), 0, SEEK_SET);
    if (filter == ARCHIVE_FILTER_GZIP) return RequireGzipChecksum();
    const ArchiveReader raw(archive_read_new(), &archive_read_free);
    archive_read_support_filter_by_code(raw.get(), filter);
    archive_read_support_format_raw(raw.get());
    archive_entry* header = nullptr;
    la_ssize_t count = -1;
    if (archive_read_open_fd(raw.get(), file_.get(), kReadBytes) == ARCHIVE_OK &&
        archive_read_next_header(raw.get(), &header) == ARCHIVE_OK) {
      while ((count = archive_read_data(raw.get(), buffer_.data(), kReadBytes)) > 0)
        ThrowIfStopped(context_.stop);
    }
    if (count < 0) ThrowInvalidInput("it is corrupt or truncated: its checksum does not match");
  }

  // libarchive never verifies the gzip checksum, so a corrupt file would be published.
  void RequireGzipChecksum() {
    const std::unique_ptr<gzFile_s, int (*)(gzFile)> gzip(::gzdopen(::dup(file_.get()), "r"),
                                                          &::gzclose);
    if (!gzip) ThrowFileError("read", options_.name);
    while (::gzread(gzip.get(), buffer_.data(), kReadBytes) > 0) ThrowIfStopped(context_.stop);
    int error = Z_OK;
    ::gzerror(gzip.get(), &error);
    if (error != Z_OK)
      ThrowInvalidInput("it is corrupt or truncated: its gzip checksum does not match");
  }

  // Called before each entry is read. Entries outside `subdirectory` count too, since they are also
  // decompressed.
  void EnforceExpansionLimits(archive_entry* header) {
    const uint64_t limit = std::max(kMinExpansionLimitBytes, kMaxExpansionRatio * archive_bytes_);
    const auto bytes = static_cast<uint64_t>(archive_entry_size(header));
    if (bytes > limit - expanded_bytes_) {
      ThrowInvalidInput(
          "with {} it expands past the limit of {}, for an archive of {}; use a directory instead",
          Quote(current_entry_), FormatBytes(limit), FormatBytes(archive_bytes_));
    }
    expanded_bytes_ += bytes;
    if (++entry_count_ + directory_modes_.size() > 2 * kMaxManifestEntries) {
      ThrowInvalidInput("it exceeds the limit of {} files", kMaxManifestEntries);
    }
  }

  [[nodiscard]] std::optional<std::string> GetPathInArtifact(const std::string& name) const {
    const std::string& subdirectory = options_.subdirectory;
    if (subdirectory.empty()) return name;
    if (name == subdirectory) return "";
    if (name.starts_with(subdirectory + "/")) return name.substr(subdirectory.size() + 1);
    return std::nullopt;
  }

  void ProcessEntry(const std::string& path, archive_entry* header) {
    has_found_entry_ = true;
    const mode_t type = archive_entry_filetype(header);
    const char* const hard_link_target = archive_entry_hardlink(header);
    const Kind kind = type == AE_IFDIR   ? Kind::kDirectory
                      : type == AE_IFLNK ? Kind::kSymlink
                                         : Kind::kFile;
    if (options_.skip_apple_metadata && IsAppleMetadata({path, kind}))
      return AddParentsOfSkipped(path);
    if (archive_entry_is_encrypted(header))
      ThrowInvalidInput("{} is encrypted; make the zip without a password", Quote(current_entry_));
    if (type == AE_IFDIR) {
      AddDirectory(path) = archive_entry_perm(header);
      return;
    }
    if (path.empty()) ThrowInvalidInput("{} is not a directory", Quote(current_entry_));
    if (type != AE_IFLNK && fs::path(path).filename() == kManifestName) return;
    AddDirectory(fs::path(path).parent_path());
    if (hard_link_target) {
      const auto target = GetPathInArtifact(NormalizeEntryPath(hard_link_target));
      if (!target) {
        ThrowInvalidInput("{} is a hard link to {}, outside its part; use tar --hard-dereference",
                          Quote(current_entry_), Quote(hard_link_target));
      }
      hard_links_.emplace_back(path, *target);
    } else if (type == AE_IFLNK) {
      const char* const target = archive_entry_symlink(header);
      manifest_.Add({path, Kind::kSymlink, 0, 0, target ? target : ""});
    } else if (type == AE_IFREG) {
      AddFile({path, Kind::kFile, archive_entry_perm(header),
               static_cast<uint64_t>(archive_entry_size(header))},
              header);
    } else {
      ThrowInvalidInput(
          "{} is a device, pipe or socket; only files, directories and links are supported",
          Quote(current_entry_));
    }
  }

  void AddParentsOfSkipped(fs::path path) {
    do {
      path = path.parent_path();
    } while (IsAppleMetadata({path.native(), Kind::kDirectory}));
    AddDirectory(path);
  }

  // Also adds the parents, which an archive need not list. Returns a reference to the mode.
  mode_t& AddDirectory(const std::string& path) {
    if (const auto existing = directory_modes_.find(path); existing != directory_modes_.end())
      return existing->second;
    Manifest().Add({path, Kind::kDirectory});  // Checks the limits on depth and length.
    if (!path.empty()) AddDirectory(fs::path(path).parent_path());
    if (!options_.output_directory.empty())
      CreateWritableDirectory(options_.output_directory / path);
    return directory_modes_[path] = 0755;
  }

  // No symlink has been created yet, so nothing can be written through one.
  void AddFile(const ManifestEntry& entry, archive_entry* header) {
    if (entry.bytes > options_.max_bytes - total_bytes_ ||
        ++file_count_ > options_.max_file_count) {
      ThrowInvalidInput("with {} it contains more than was published", Quote(current_entry_));
    }
    total_bytes_ += entry.bytes;
    manifest_.Add(entry);
    writer_.Begin(options_.output_directory.empty() ? "" : options_.output_directory / entry.path,
                  entry, 0, [this](uint32_t piece, const std::string& hash) {
                    manifest_.SetHash({manifest_.size() - 1, piece}, hash);
                  });
    uint64_t remaining = entry.bytes;
    const auto consume = [&](size_t count) {
      ThrowIfStopped(context_.stop);
      writer_.Append({buffer_.data(), count});
      context_.progress.Add(count);
      remaining -= count;
    };
    // Read to the end of the entry, where libarchive verifies a zip's checksum.
    while (const la_ssize_t count = archive_read_data(reader_.get(), buffer_.data(), kReadBytes)) {
      if (count < 0 || static_cast<uint64_t>(count) > remaining) ThrowCorruptArchive();
      consume(count);
    }
    if (remaining == 0) return;
    if (archive_entry_sparse_count(header) == 0) ThrowCorruptArchive();
    // libarchive leaves out a hole at the end of a sparse file.
    std::ranges::fill(buffer_, '\0');
    while (const size_t count = std::min<uint64_t>(remaining, kReadBytes)) consume(count);
  }

  void AddHardLinks() {
    if (hard_links_.empty()) return;
    const Manifest targets = manifest_;
    for (const auto& [path, target] : hard_links_) {
      const auto index = targets.Find(target);
      if (!index || targets[*index].kind == Kind::kDirectory) {
        ThrowInvalidInput("{} is a hard link to {}, which is not a file in the archive",
                          Quote(path), Quote(target));
      }
      ManifestEntry entry = targets[*index];
      entry.path = path;
      manifest_.Add(entry);
      const fs::path& root = options_.output_directory;
      if (root.empty() || entry.kind == Kind::kSymlink) continue;
      if (::link((root / target).c_str(), (root / path).c_str()) != 0)
        ThrowFileError("link", root / path);
    }
    manifest_.SortAndValidate();
  }

  const UnpackOptions& options_;
  const WorkContext& context_;
  const bool is_zip_ = HasAnySuffix(options_.name, {".zip"});
  // The thread's locale for the life of this object. In the C locale, libarchive returns a tar's
  // names unchanged, but drops a zip's UTF-8 names.
  const std::unique_ptr<Locale, void (*)(locale_t)> name_locale_{
      ::newlocale(LC_CTYPE_MASK, is_zip_ ? "C.UTF-8" : "C", nullptr), &::freelocale};
  const std::unique_ptr<Locale, locale_t (*)(locale_t)> locale_to_restore_{
      ::uselocale(name_locale_.get()), &::uselocale};
  const uint64_t archive_bytes_;
  const Fd file_;
  const ArchiveReader reader_{archive_read_new(), &archive_read_free};
  std::string buffer_ = std::string(kReadBytes, '\0');
  PieceWriter writer_;

  Manifest manifest_;
  std::map<std::string, mode_t> directory_modes_;
  std::vector<std::pair<std::string, std::string>> hard_links_;
  std::string current_entry_;
  bool has_found_entry_ = false;
  uint64_t entry_count_ = 0;
  uint64_t expanded_bytes_ = 0;
  uint64_t file_count_ = 0;
  uint64_t total_bytes_ = 0;
};

}  // namespace

bool HasAnySuffix(std::string_view name, std::initializer_list<std::string_view> suffixes) {
  return std::ranges::any_of(
      suffixes, [&](std::string_view suffix) { return boost::iends_with(name, suffix); });
}

bool IsArchiveName(std::string_view name) {
  return HasAnySuffix(name, {".tar", ".tar.gz", ".tar.gzip", ".tgz", ".tar.zst", ".tar.zstd",
                             ".tzst", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tbz", ".zip"});
}

bool IsAppleMetadata(const ManifestEntry& entry) {
  if (entry.kind == Kind::kFile && GetFileName(entry.path).starts_with("._")) return true;
  return std::ranges::any_of(std::views::split(entry.path, '/'),
                             [](const auto name) { return std::string_view(name) == "__MACOSX"; });
}

std::optional<std::string> FindOnlySubdirectory(const Manifest& manifest,
                                                const std::string& directory) {
  const std::string prefix = directory.empty() ? "" : directory + "/";
  std::optional<std::string> subdirectory;
  for (const ManifestEntry& entry : manifest.entries() | std::views::drop(1)) {
    if (!entry.path.starts_with(prefix) || entry.path.substr(prefix.size()).contains('/')) continue;
    if (IsAppleMetadata(entry) || GetFileName(entry.path) == ".DS_Store") continue;
    if (subdirectory || entry.kind != Kind::kDirectory) return std::nullopt;
    subdirectory = entry.path;
  }
  return subdirectory;
}

void RequireNoArchive(std::string_view name, const fs::path& path) {
  constexpr const char* kAlternative = "To deliver the file as it is, put it in a directory";
  if (HasAnySuffix(name, {".tar.br", ".tar.lz", ".tar.lz4", ".tar.lzma", ".tar.lzo", ".tar.z",
                          ".7z", ".rar"}))
    ThrowInvalidInput("this kind of archive cannot be unpacked; use .tar.gz, .tar.zst or .zip. {}",
                      kAlternative);
  if (path.empty() || !MayBeArchiveName(name) || !HasArchiveContent(path)) return;
  ThrowInvalidInput(
      "it is an archive, but its name does not end like one. To have it unpacked, end the name "
      "with .tar, .tar.gz or the like, or .zip. {}",
      kAlternative);
}

Manifest UnpackArchive(const fs::path& archive, const UnpackOptions& options,
                       const WorkContext& context) {
  return Unpacker(archive, options, context).Run();
}

}  // namespace lockstep
