// Fuzzes the decoding of manifest entries, which come from a server before their digest is known.
#include <algorithm>

#include "common/artifact/manifest_file.h"
#include "common/base/text.h"
#include "tests/fuzz/input.h"

namespace lockstep::fuzz {
namespace {

std::string EncodeValidManifest() {
  Manifest manifest = MakeEmptyManifest();
  manifest.Add({"a", ManifestEntry::Kind::kDirectory, 0755});
  manifest.Add({"a/bb", ManifestEntry::Kind::kFile, 0644, kPieceBytes + 1});
  manifest.Add({"a/cc", ManifestEntry::Kind::kSymlink, 0, 0, "../a/bb"});
  manifest.SortAndValidate();
  return manifest.Encode();
}

void RequireSafe(const Manifest& manifest) {
  for (uint32_t index = 1; index < manifest.size(); ++index) {
    const ManifestEntry entry = manifest[index];
    const fs::path path = entry.path;
    Require(path.is_relative() && path.lexically_normal() == path && *path.begin() != "..",
            "an entry's path is inside the root");
    const auto parent = manifest.Find(path.parent_path().native());
    Require(parent && manifest[*parent].kind == ManifestEntry::Kind::kDirectory,
            "an entry's parent is a directory");
    if (entry.kind != ManifestEntry::Kind::kSymlink) continue;
    const fs::path target = (path.parent_path() / entry.content).lexically_normal();
    Require(target.is_relative() && *target.begin() != "..",
            "a symlink's target is inside the root");
  }
  Require(DescribeFirstDifference(manifest, Manifest::Decode(manifest.Encode())).empty(),
          "a manifest round-trips");
  Require(manifest.Summarize().file_count < manifest.size(), "the root is not counted as a file");
}

}  // namespace

void FuzzOneInput(std::string_view input) {
  static const std::string valid_bytes = EncodeValidManifest();
  std::string bytes = valid_bytes;
  if (ConsumeChoice(input, 2) == 0) {
    IsAccepted([&] { DecodeManifestFile("lockstep manifest 1\n" + std::string(input)); });
    bytes += input;
  } else {
    while (!input.empty()) {
      const size_t offset = ConsumeChoice(input, bytes.size());
      bytes[offset] = static_cast<char>(ConsumeChoice(input, 256));
    }
  }
  IsAccepted([&] {
    const Manifest manifest = Manifest::Decode(bytes);
    RequireSafe(manifest);
    if (const auto inner = manifest.ExtractSubdirectory("a")) RequireSafe(*inner);
  });
}

}  // namespace lockstep::fuzz
