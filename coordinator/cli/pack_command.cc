#include "common/artifact/manifest_file.h"

#include "common/artifact/location.h"
#include "common/base/text.h"
#include "coordinator/cli/commands.h"

namespace lockstep {

ExitCode RunPack(const std::string& source_argument, bool follow_symlinks) {
  const std::string source = ExpandHome(source_argument);
  if (GetScheme(source) != Scheme::kPath)
    ThrowInvalidInput("pack works on a local copy; upload it afterwards");
  const fs::path manifest_path =
      fs::path(GetManifestLocation(source, DetectSourceType(source))).lexically_normal();
  // The temporary file of an interrupted `pack` must not be listed as data.
  std::error_code ignored;
  fs::remove(manifest_path.native() + ".new", ignored);

  ProgressCounter progress;
  std::string chunk_table;
  const ManifestFile pack =
      BuildManifestFile(source, {{}, progress}, &chunk_table, follow_symlinks);
  ReplaceFile(fs::absolute(manifest_path), EncodeManifestFile(pack) + chunk_table);
  const Artifact artifact = pack.manifest.Summarize();
  fmt::print("{}: {}, {}, {}\n", MakePrintable(manifest_path.native()),
             FormatCount(artifact.file_count, "file"), FormatBytes(artifact.total_bytes),
             artifact.digest);
  return ExitCode::kSuccess;
}

}  // namespace lockstep
