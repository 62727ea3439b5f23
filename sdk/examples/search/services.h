// The two services. Each function loads that service's index file and returns its request handler.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "sdk/cache/versioned_cache.h"
#include "sdk/examples/search/node.h"

namespace search {

// Shares the ids of words between nodes, as one would the results of a costly lookup. An id from
// another version's index would give a wrong answer.
struct WordIdCache {
  lockstep::cache::VersionedCache ids;
  std::vector<std::string> hot_words;  // Cached before the node opens on a version.
};

// Maps a word to its id and calls `postings` for the documents. `cache` may be null.
RequestHandler LoadTerms(const std::filesystem::path& version_directory, bool unpaired,
                         WordIdCache* cache);

// Maps an id to its documents.
RequestHandler LoadPostings(const std::filesystem::path& version_directory);

}  // namespace search
