#include "coordinator/cli/source_scanner.h"

#include <fcntl.h>

#include <algorithm>

#include "common/artifact/archive.h"
#include "common/artifact/file_tree.h"
#include "common/artifact/location.h"
#include "common/base/text.h"
#include "common/model/records.h"
#include "common/routing/names.h"

namespace lockstep {
namespace {

std::string NormalizeLocation(const std::string& argument, bool must_be_readable) {
  const std::string text = ExpandHome(argument);
  if (GetScheme(text) != Scheme::kPath) return ValidateSourceUrl(text);
  // `text` may contain a password, which a path error would print and --manifest would publish.
  if (text.contains("://")) {
    ThrowInvalidInput("unexpected text before a URL's scheme; write URL or SERVICE=URL");
  }
  if (must_be_readable || text.empty()) DetectSourceType(text);
  // Symlinks are not resolved, since they may be what makes the path valid on every machine. But
  // ".." is resolved, or this command's working directory would have to exist there too.
  const fs::path path = text;
  const bool has_dot_dot = std::find(path.begin(), path.end(), "..") != path.end();
  const fs::path absolute_path = has_dot_dot ? fs::weakly_canonical(fs::absolute(path))
                                             : fs::absolute(path).lexically_normal();
  return absolute_path.has_filename() ? absolute_path : absolute_path.parent_path();
}

// Few retries and a short timeout, so that the operator soon learns of an unavailable source.
SourceAccess MakeInteractiveAccess() {
  SourceAccess access = GetAccessFromEnvironment();
  access.max_attempts = 4;
  access.stall_timeout = std::chrono::seconds(15);
  return access;
}

[[noreturn]] void ThrowMissingDirectory(const Source& source) {
  ThrowInvalidInput(
      "{0} has no directory {1}; it needs one for each service, or add --from {1}=SOURCE",
      source.location, source.subdirectory);
}

std::string FindPrefixToStrip(const Manifest& manifest, int count) {
  std::string prefix;
  for (int level = 0; level < count; ++level) {
    const std::optional<std::string> next = FindOnlySubdirectory(manifest, prefix);
    if (!next) {
      ThrowInvalidInput("--strip-components {} needs {} to hold one directory and nothing else",
                        count, prefix.empty() ? "its top level" : Quote(prefix));
    }
    prefix = *next;
  }
  return prefix;
}

// A stale manifest would roll out the old data under the new label.
void RequireManifestUpToDate(const Manifest& expected, const Manifest& actual,
                             const std::string& source) {
  std::string difference = DescribeFirstDifference(expected, actual);
  if (difference.empty() && expected.Summarize().modes_digest != actual.Summarize().modes_digest) {
    difference = "a mode differs";
  }
  if (difference.empty()) return;
  ThrowInvalidInput(
      "{0} has changed since it was packed: {1}. If that is as it should be, run `lockstep pack "
      "{0}`",
      source, difference);
}

}  // namespace

std::map<std::string, Source> ResolveSources(const Spec& spec,
                                             const std::vector<std::string>& arguments,
                                             const std::vector<std::string>& manifests) {
  if (!manifests.empty() && manifests.size() != arguments.size()) {
    ThrowInvalidInput("--manifest: give one for each --from, in the same order");
  }
  return WithErrorContext("--from", [&] {
    std::map<std::string, Source> sources;
    std::optional<Source> shared;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const std::string& argument = arguments[i];
      const std::string manifest = manifests.empty() ? "" : manifests[i];
      const auto make_source = [&](const std::string& text) {
        return Source{NormalizeLocation(text, manifest.empty()), "", ExpandHome(manifest)};
      };
      const size_t equals = argument.find('=');
      const std::string service = equals == std::string::npos ? "" : argument.substr(0, equals);
      std::error_code ignored;
      if (const std::vector<std::string> shards = ListShards(spec, service); !shards.empty()) {
        Source source = make_source(argument.substr(equals + 1));
        for (const std::string& name : shards) {
          if (!spec.services.at(name).has_data)
            ThrowInvalidInput("the service {} holds no data", service);
          source.subdirectory = name == service ? "" : name;
          if (!sources.emplace(name, source).second)
            ThrowInvalidInput("the service {} is given twice", name);
        }
      } else if (IsValidName(StripShardSuffix(service)) && GetScheme(argument) == Scheme::kPath &&
                 !fs::exists(argument, ignored)) {
        ThrowInvalidInput("{}", DescribeUnknownName("service", service, GetKeys(spec.services)));
      } else if (std::exchange(shared, make_source(argument))) {
        ThrowInvalidInput(
            "only one source can be for all services; write the others as SERVICE=SOURCE");
      }
    }

    std::vector<std::string> unresolved = GetKeys(spec.services);
    std::erase_if(unresolved, [&](const std::string& service) {
      return sources.contains(service) || !spec.services.at(service).has_data;
    });
    for (const std::string& service : unresolved) {
      if (!shared)
        ThrowInvalidInput("the service {0} has no source; add --from {0}=SOURCE", service);
      sources[service] = {shared->location, service, shared->manifest_path, unresolved.size() == 1};
    }
    return sources;
  });
}

SourceScanner::SourceScanner(std::function<void(const std::string&)> log_message,
                             SourceOptions options)
    : log_message_(std::move(log_message)), options_(options), access_(MakeInteractiveAccess()) {}

bool SourceScanner::WasCached(const Artifact& artifact) const {
  return cached_locations_.contains(artifact.has_manifest
                                        ? GetManifestLocation(artifact.source, artifact.source_type)
                                        : artifact.source);
}

Artifact SourceScanner::MakeArtifact(const ScanResult& scan, const Source& source) {
  const auto& [manifest_file, has_manifest] = scan;
  std::string subdirectory = manifest_file.source_type == SourceType::kFile && source.is_unshared
                                 ? ""
                                 : source.subdirectory;
  if (manifest_file.source_type == SourceType::kArchive)
    subdirectory = WithErrorContext(
        source.location, [&] { return LocateInArchive(manifest_file.manifest, source); });
  auto manifest = WithErrorContext(JoinLocation(source.location, subdirectory), [&] {
    return manifest_file.manifest.ExtractSubdirectory(subdirectory);
  });
  if (!manifest) ThrowMissingDirectory(source);
  const uint32_t entry_count = manifest->size();
  if (manifest_file.source_type == SourceType::kArchive && options_.skip_apple_metadata)
    manifest = manifest->CopyWithout(IsAppleMetadata);
  if (manifest_file.source_type == SourceType::kFile && has_manifest) {
    const std::string name = GetBaseName(source.location);
    if (IsArchiveName(name))
      ThrowInvalidInput("the manifest of {} does not list it as an archive; pack it again",
                        source.location);
    WithErrorContext(source.location, [&] { RequireNoArchive(name, ""); });
  }
  Artifact artifact = manifest->Summarize();
  artifact.source = source.location;
  artifact.source_type = manifest_file.source_type;
  artifact.subdirectory = subdirectory;
  artifact.has_manifest = has_manifest;
  artifact.archive_bytes = manifest_file.archive_bytes;
  artifact.skip_apple_metadata = manifest->size() < entry_count;
  return artifact;
}

// Returns the artifact's directory. A release's archive often has everything in one
// top-level directory, whose name changes.
std::string SourceScanner::LocateInArchive(const Manifest& manifest, const Source& source) {
  const int count = options_.strip_components;
  if (count == 0 && (source.subdirectory.empty() || manifest.Find(source.subdirectory)))
    return source.subdirectory;
  const auto [top, inserted] = top_directories_.try_emplace(source.location);
  if (inserted)
    top->second =
        count > 0 ? FindPrefixToStrip(manifest, count) : FindOnlySubdirectory(manifest, "");
  if (!top->second) return source.subdirectory;
  return source.subdirectory.empty() ? *top->second : *top->second + "/" + source.subdirectory;
}

Artifact SourceScanner::Scan(const Source& source) {
  try {
    Artifact artifact;
    if (!source.manifest_path.empty()) {
      const ScanResult* const found = FindManifest(fs::absolute(source.manifest_path));
      if (!found) ThrowInvalidInput("--manifest {} is missing", source.manifest_path);
      artifact = MakeArtifact(*found, source);
    } else if (GetScheme(source.location) == Scheme::kCustom) {
      ThrowInvalidInput(
          "only the agents' fetch hooks can read {}, so name a copy of its manifest with "
          "--manifest",
          source.location);
    } else {
      artifact = GetScheme(source.location) == Scheme::kPath ? ScanPath(source) : ScanUrl(source);
    }
    const Release release{{{"", artifact}}};
    if (Decode<Release>(Encode(release)) != release)
      ThrowInvalidInput("{} is not UTF-8", Quote(artifact.location()));
    return artifact;
  } catch (const std::exception& error) {
    ThrowInvalidInput("--from: {}", error.what());
  }
}

Artifact SourceScanner::ScanPath(const Source& source) {
  if (DetectSourceType(source.location) != SourceType::kDirectory)
    return MakeArtifact(ScanFile(source.location), source);
  const std::string directory = JoinLocation(source.location, source.subdirectory);
  if (std::error_code ignored; !fs::is_directory(directory, ignored)) ThrowMissingDirectory(source);
  const Manifest actual = ListAndHashTree(directory, work_context_, options_.follow_symlinks);
  for (const Source& candidate :
       {Source{directory}, Source{GetParentLocation(directory), GetBaseName(directory)}}) {
    const ScanResult* const listed =
        FindManifest(GetManifestLocation(candidate.location, SourceType::kDirectory));
    const auto manifest =
        listed ? listed->manifest_file.manifest.ExtractSubdirectory(candidate.subdirectory)
               : std::nullopt;
    if (!manifest) continue;
    RequireManifestUpToDate(*manifest, actual, candidate.location);
    return MakeArtifact(*listed, candidate);
  }
  Artifact artifact = actual.Summarize();
  artifact.source = directory;
  artifact.follow_symlinks = options_.follow_symlinks;
  artifact.modified_ns = std::ranges::max(GetModificationTimes(directory, actual));
  return artifact;
}

Artifact SourceScanner::ScanUrl(const Source& source) {
  const std::string directory = JoinLocation(source.location, source.subdirectory);
  const std::string parent = GetParentLocation(directory);
  const bool is_archive = IsArchiveName(GetBaseName(source.location));
  if (!is_archive) {
    if (const ScanResult* const found = FindDirectoryManifest(directory)) {
      RequireParentManifestMatch(found->manifest_file.manifest, directory);
      return MakeArtifact(*found, {directory});
    }
    const ScanResult* const found = FindDirectoryManifest(parent);
    const auto index =
        found ? found->manifest_file.manifest.Find(GetBaseName(directory)) : std::nullopt;
    if (index && found->manifest_file.manifest[*index].kind == ManifestEntry::Kind::kDirectory) {
      return MakeArtifact(*found, {parent, GetBaseName(directory)});
    }
    if (found && !source.subdirectory.empty()) ThrowMissingDirectory(source);
  }
  try {
    const bool may_be_file = source.subdirectory.empty() || source.is_unshared || is_archive;
    if (!may_be_file || GetParentLocation(source.location).empty()) {
      // Expected to throw, with the server's error message.
      reader_.ReadManifestFile(GetManifestLocation(source.location, SourceType::kDirectory));
    }
    const ScanResult* const found =
        FindManifest(GetManifestLocation(source.location, SourceType::kFile));
    return MakeArtifact(found ? *found : ScanFile(source.location), source);
  } catch (const UnauthorizedError&) {
    throw;
  } catch (const NotFoundError& error) {
    if (is_archive) throw;
    ThrowInvalidInput(
        "{}. A directory is served by its manifest: run `lockstep pack` on it, and upload {} too",
        error.what(), kManifestName);
  }
}

// If the two manifests differ, one was copied from an older version, and it is unknown which.
void SourceScanner::RequireParentManifestMatch(const Manifest& own_manifest,
                                               const std::string& directory) {
  const std::string parent = GetParentLocation(directory);
  std::optional<Manifest> listed;
  try {
    if (const ScanResult* const found = FindDirectoryManifest(parent))
      listed = found->manifest_file.manifest.ExtractSubdirectory(GetBaseName(directory));
  } catch (const Error&) {
    // The source's parent directory need not be readable.
  }
  if (!listed || DescribeFirstDifference(*listed, own_manifest).empty()) return;
  ThrowInvalidInput("{} and {} disagree: {}. Pack both again, or remove one",
                    GetManifestLocation(parent, SourceType::kDirectory),
                    GetManifestLocation(directory, SourceType::kDirectory),
                    DescribeFirstDifference(*listed, own_manifest));
}

const SourceScanner::ScanResult* SourceScanner::FindManifest(const std::string& manifest_location) {
  try {
    if (!results_.contains(manifest_location)) {
      results_[manifest_location] =
          ScanResult{reader_.ReadManifestFile(manifest_location, /*bypass_cache=*/true), true};
      if (reader_.WasCached()) cached_locations_.insert(manifest_location);
    }
  } catch (const UnauthorizedError&) {
    // A server may deny access to the locations near a source that are only probed for manifests.
    if (GetScheme(manifest_location) == Scheme::kPath) throw;
  } catch (const NotFoundError&) {
    // Cached below as nullopt.
  }
  const std::optional<ScanResult>& found = results_[manifest_location];
  return found ? &*found : nullptr;
}

// `directory` is a URL, or "" for the parent of a host or bucket.
const SourceScanner::ScanResult* SourceScanner::FindDirectoryManifest(
    const std::string& directory) {
  if (directory.empty()) return nullptr;
  return FindManifest(GetManifestLocation(directory, SourceType::kDirectory));
}

// `location` is a file or an archive.
const SourceScanner::ScanResult& SourceScanner::ScanFile(const std::string& location) {
  std::optional<ScanResult>& found = results_[location];
  if (found) return *found;
  if (GetScheme(location) != Scheme::kPath)
    return found.emplace(ScanResult{DownloadAndBuildManifest(location)});
  ManifestFile manifest_file = BuildManifestFile(location, work_context_);
  const ScanResult* const listed =
      FindManifest(GetManifestLocation(location, manifest_file.source_type));
  if (listed)
    RequireManifestUpToDate(listed->manifest_file.manifest, manifest_file.manifest, location);
  return found.emplace(ScanResult{std::move(manifest_file), listed != nullptr});
}

ManifestFile SourceScanner::DownloadAndBuildManifest(const std::string& url) {
  const std::string name = GetBaseName(url);
  reader_.Read(url, {.bytes = 1}, [](std::string_view) {});
  if (reader_.WasHtml() && !name.ends_with(".html") && !name.ends_with(".htm")) {
    throw NotFoundError(ExitCode::kInvalidInput, url + " answers with a web page");
  }
  MakeSingleFileManifest(name, 0644, 0);  // Throws if `name` is not a valid file name.
  log_message_(
      fmt::format("{} has no manifest, so it is read once here; `lockstep pack` saves that", url));
  // An O_TMPFILE has no name, so it is deleted however this process exits.
  const fs::path directory = fs::temp_directory_path();
  const Fd temp_file = OpenFile(directory, O_TMPFILE | O_RDWR, 0600);
  uint64_t bytes = 0;
  reader_.Read(url, {.bypass_cache = true}, [&](std::string_view chunk) {
    WriteAll(temp_file, directory, chunk);
    bytes += chunk.size();
  });
  if (reader_.WasCached()) cached_locations_.insert(url);
  const fs::path path = fmt::format("/proc/self/fd/{}", temp_file.get());
  if (IsArchiveName(name)) {
    return {SourceType::kArchive, bytes, WithErrorContext(url, [&] {
              return UnpackArchive(path, {.name = name}, work_context_);
            })};
  }
  WithErrorContext(url, [&] { RequireNoArchive(name, path); });
  ManifestFile manifest_file{SourceType::kFile, 0, MakeSingleFileManifest(name, 0644, bytes)};
  HashFiles(path, manifest_file.manifest, work_context_);
  return manifest_file;
}

}  // namespace lockstep
