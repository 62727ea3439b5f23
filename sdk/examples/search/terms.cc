#include <unordered_map>
#include <utility>

#include "sdk/examples/search/corpus.h"
#include "sdk/examples/search/index.h"
#include "sdk/examples/search/services.h"

namespace search {
namespace {

using lockstep::cache::Row;
using WordIds = std::unordered_map<std::string, size_t>;

Row FindId(const WordIds& ids, const std::string& word) {
  const auto found = ids.find(word);
  return found == ids.end() ? Row() : std::to_string(found->second);
}

}  // namespace

RequestHandler LoadTerms(const std::filesystem::path& version_directory, bool unpaired,
                         WordIdCache* cache) {
  WordIds ids;
  size_t next_id = 0;
  for (std::string& word : ReadWords(version_directory)) ids.emplace(std::move(word), next_id++);

  // This runs in the reload or load hook, so the version opens only once the cache is warm.
  if (cache) {
    for (const std::string& hot_word : cache->hot_words) {
      const std::string word = NormalizeWord(hot_word);
      cache->ids.Warm({{kDataset, version_directory.filename()}}, word,
                      [&] { return FindId(ids, word); });
    }
  }

  return [ids = std::move(ids), unpaired, cache](const std::string& query,
                                                 const lockstep::Ticket& ticket,
                                                 lockstep::Router& router) -> Reply {
    const std::string word = NormalizeWord(query);
    const auto find_id = [&] { return FindId(ids, word); };
    const Row id = cache ? cache->ids.Get(ticket, word, find_id) : find_id();
    if (!id) return {200, Matches().Describe()};

    // The id is valid only on a node with the same version, which the ticket's stamp selects. An
    // empty stamp selects any serving node, as a plain load balancer would.
    const std::string_view stamp = unpaired ? "" : ticket.stamp();
    return SendQuery(router.Start("postings", stamp), *id);
  };
}

}  // namespace search
