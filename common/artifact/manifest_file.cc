#include "common/artifact/manifest_file.h"

#include <array>
#include <boost/endian/arithmetic.hpp>
#include <cstring>

#include "common/artifact/archive.h"
#include "common/artifact/file_tree.h"
#include "common/artifact/sha256.h"
#include "common/base/text.h"

namespace lockstep {
namespace {

constexpr std::string_view kMagicPrefix = "lockstep manifest ";
constexpr std::string_view kFirstLine = "lockstep manifest 1\n";

// Follows kFirstLine.
struct ManifestFileHeader {
  uint8_t source_type;
  boost::endian::little_uint64_t archive_bytes;
  boost::endian::little_uint64_t entry_table_bytes;
  std::array<char, kHashBytes> entry_table_hash;
};
static_assert(kFirstLine.size() + sizeof(ManifestFileHeader) == kManifestHeaderBytes);

ManifestFileHeader DecodeFileHeader(std::string_view bytes) {
  if (!bytes.starts_with(kMagicPrefix))
    ThrowInvalidInput("it is not a manifest from `lockstep pack`");
  if (bytes.size() < kManifestHeaderBytes) ThrowInvalidInput("it is truncated");
  if (!bytes.starts_with(kFirstLine)) {
    ThrowInvalidInput(
        "it starts with {}, but this program reads format 1; upgrade it, or copy it unchanged",
        Quote(bytes.substr(0, kFirstLine.size())));
  }
  ManifestFileHeader header{};
  std::memcpy(&header, bytes.data() + kFirstLine.size(), sizeof header);
  if (header.source_type > static_cast<int>(SourceType::kArchive) ||
      header.entry_table_bytes > kMaxManifestBytes) {
    ThrowInvalidInput("its header is corrupt");
  }
  return header;
}

std::array<char, kHashBytes> HashEntries(std::string_view entries) {
  Sha256 hash;
  hash.Update(entries);
  std::array<char, kHashBytes> bytes{};
  hash.Finish().copy(bytes.data(), kHashBytes);
  return bytes;
}

}  // namespace

std::string GetManifestLocation(const std::string& source, SourceType source_type) {
  return source_type == SourceType::kDirectory ? fmt::format("{}/{}", source, kManifestName)
                                               : source + ".lockstep";
}

SourceType DetectSourceType(const fs::path& source) {
  std::error_code error;
  const fs::file_status status = fs::status(source, error);
  if (fs::is_directory(status)) return SourceType::kDirectory;
  if (!fs::is_regular_file(status)) {
    ThrowInvalidInput("cannot use {}: {}", Quote(source.string()),
                      error ? error.message() : "it is neither a directory nor a regular file");
  }
  return IsArchiveName(source.native()) ? SourceType::kArchive : SourceType::kFile;
}

ManifestFile BuildManifestFile(const fs::path& source, const WorkContext& context,
                               std::string* chunk_table, bool follow_symlinks) {
  const SourceType source_type = DetectSourceType(source);
  if (source_type == SourceType::kArchive) {
    return {source_type, fs::file_size(source), WithErrorContext(source, [&] {
              return UnpackArchive(source, {.name = source}, context);
            })};
  }
  const bool is_file = source_type == SourceType::kFile;
  if (is_file)
    WithErrorContext(source, [&] { RequireNoArchive(source.filename().native(), source); });
  Manifest manifest =
      is_file ? MakeSingleFileManifest(source) : ListTree(source, context.stop, follow_symlinks);
  HashFiles(source, manifest, context, chunk_table, follow_symlinks);
  return {source_type, 0, std::move(manifest)};
}

std::string EncodeManifestFile(const ManifestFile& manifest_file) {
  std::string bytes = manifest_file.manifest.Encode(kManifestHeaderBytes);
  const std::string_view entries = std::string_view(bytes).substr(kManifestHeaderBytes);
  const ManifestFileHeader header{static_cast<uint8_t>(manifest_file.source_type),
                                  manifest_file.archive_bytes, entries.size(),
                                  HashEntries(entries)};
  std::memcpy(bytes.data() + kFirstLine.copy(bytes.data(), kFirstLine.size()), &header,
              sizeof header);
  return bytes;
}

size_t GetChunkTableOffset(std::string_view header) {
  return kManifestHeaderBytes + DecodeFileHeader(header).entry_table_bytes;
}

ManifestFile DecodeManifestFile(std::string bytes) {
  const ManifestFileHeader header = DecodeFileHeader(bytes);
  const size_t length = kManifestHeaderBytes + header.entry_table_bytes;
  if (bytes.size() < length) ThrowInvalidInput("it is truncated");
  bytes.resize(length);
  bytes.erase(0, kManifestHeaderBytes);
  if (HashEntries(bytes) != header.entry_table_hash) ThrowInvalidInput("it is corrupt");
  return {static_cast<SourceType>(header.source_type), header.archive_bytes,
          Manifest::Decode(std::move(bytes)), length};
}

}  // namespace lockstep
