// Maps --from and --manifest to a source for each service, and determines a source's content: of a
// path by reading every byte, of a URL from its manifest. Blocks the calling thread on I/O.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/artifact/source_reader.h"
#include "common/model/spec.h"

namespace lockstep {

struct Source {
  std::string location;       // An absolute path or a URL.
  std::string subdirectory;   // The service's directory within a shared `location`.
  std::string manifest_path;  // A local manifest to read instead of `location`.
  bool is_unshared = false;   // No other service uses `location`, so it may be a single file.
};

// Each argument is SOURCE, with a subdirectory per service, or SERVICE=SOURCE. A sharded service's
// source has a subdirectory per shard. `manifests` is empty or has one entry per argument. Throws
// kInvalidInput unless every service with data gets a source. Reads no data.
std::map<std::string, Source> ResolveSources(const Spec& spec,
                                             const std::vector<std::string>& arguments,
                                             const std::vector<std::string>& manifests);

struct SourceOptions {
  int strip_components = 0;  // Applies to archives.
  bool follow_symlinks = false;
  bool skip_apple_metadata = true;
};

// Caches its results, so a location that several services share is read once.
class SourceScanner {
 public:
  // `log_message` is called before a slow operation.
  explicit SourceScanner(std::function<void(const std::string&)> log_message,
                         SourceOptions options = {});

  // Throws kInvalidInput if `source` is unreadable, unsafe, or changed since it was packed.
  Artifact Scan(const Source& source);

  // Whether Scan() got `artifact` from an HTTP cache, although it asked to bypass caches.
  [[nodiscard]] bool WasCached(const Artifact& artifact) const;

 private:
  struct ScanResult {
    ManifestFile manifest_file;
    bool has_manifest = false;
  };

  Artifact MakeArtifact(const ScanResult& scan, const Source& source);
  std::string LocateInArchive(const Manifest& manifest, const Source& source);
  Artifact ScanPath(const Source& source);
  Artifact ScanUrl(const Source& source);
  void RequireParentManifestMatch(const Manifest& own_manifest, const std::string& directory);
  const ScanResult* FindManifest(const std::string& manifest_location);
  const ScanResult* FindDirectoryManifest(const std::string& directory);
  const ScanResult& ScanFile(const std::string& location);
  ManifestFile DownloadAndBuildManifest(const std::string& url);

  const std::function<void(const std::string&)> log_message_;
  const SourceOptions options_;
  const SourceAccess access_;
  ProgressCounter progress_;
  const WorkContext work_context_{{}, progress_};
  SourceReader reader_{access_, work_context_};
  std::map<std::string, std::optional<ScanResult>> results_;
  std::set<std::string> cached_locations_;
  std::map<std::string, std::optional<std::string>> top_directories_;  // By archive.
};

}  // namespace lockstep
