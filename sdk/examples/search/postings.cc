#include <charconv>

#include "sdk/examples/search/index.h"
#include "sdk/examples/search/services.h"

namespace search {

RequestHandler LoadPostings(const std::filesystem::path& version_directory) {
  return [matches = ReadMatches(version_directory)](
             const std::string& query, const lockstep::Ticket&, lockstep::Router&) -> Reply {
    size_t id = 0;
    const char* const end = query.data() + query.size();
    const std::from_chars_result parsed = std::from_chars(query.data(), end, id);
    if (parsed.ec != std::errc() || parsed.ptr != end) return {400, "an id is a whole number"};
    // Ids come from the same version's word list, so a missing one is a fault of the index.
    if (id >= matches.size()) return {500, "the index has no entry for this id"};
    return {200, matches[id]};
  };
}

}  // namespace search
