// Reads bytes from a path, web server or S3, and retries after stalls and dropped connections.
// Calls block, and throw Error for a permanent failure or when a stop is requested.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/artifact/manifest_file.h"
#include "common/artifact/parallel_work.h"
#include "common/artifact/piece_io.h"
#include "common/artifact/source_access.h"
#include "common/artifact/source_errors.h"

namespace lockstep {

struct ReadSpan {
  uint64_t offset = 0;
  uint64_t bytes = UINT64_MAX;         // Fewer if the file ends sooner.
  std::optional<uint64_t> file_bytes;  // A file of any other size is an error.
  bool needs_range = false;   // Throw RangeUnsupportedError instead of skipping to `offset`.
  bool bypass_cache = false;  // Ask HTTP caches for the origin's current content.
  // Decode a Content-Encoding even if the encoded size equals `file_bytes`, which may be
  // coincidence.
  bool force_decoding = false;
};

// Not thread-safe. Reuses its connection between reads. The SourceAccess must outlive it.
class SourceReader {
 public:
  SourceReader(const SourceAccess& access, WorkContext context)
      : access_(access), context_(std::move(context)) {}

  // Passes each byte to `sink` once, in order. Every error message names `location`, and includes
  // no secrets and no free-form text from the server.
  void Read(const std::string& location, ReadSpan span, const Sink& sink);

  // Reads the manifest file at `location`, without its chunk table.
  ManifestFile ReadManifestFile(const std::string& location, bool bypass_cache = false);

  // Whether the last response was HTML, such as a directory index or a login form.
  [[nodiscard]] bool WasHtml() const;

  // Whether the last response came from a cache, according to its Age header.
  [[nodiscard]] bool WasCached() const;

 private:
  // Advances `span` by the bytes passed to `sink`.
  void ReadUrl(const std::string& location, ReadSpan& span, const Sink& sink);

  const SourceAccess& access_;
  const WorkContext context_;
  std::unique_ptr<void, void (*)(void*)> curl_{nullptr, nullptr};  // Created by ReadUrl().
  std::string encoded_location_;  // The last location whose response had to be decoded.
};

}  // namespace lockstep
