// Reads the text corpus, splits it into words, and formats the search result for a word.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

namespace search {

using WordCounts = std::unordered_map<std::string, size_t>;

// A word is a run of letters, digits and non-ASCII bytes, lowercased and truncated to 64 bytes.
std::string NormalizeWord(std::string word);

// Calls `visit` for every text file below `directory`, sorted by path. `name` is the relative path,
// with control characters replaced. Skips binary and unreadable files, and symlinks to directories.
// Throws if it finds no words.
void ReadCorpus(const std::filesystem::path& directory,
                const std::function<void(const std::string& name, const WordCounts& words)>& visit);

// The number of documents that contain a word, and the ten with the most occurrences.
class Matches {
 public:
  // Of documents with equal counts, the one added first ranks higher.
  void Add(const std::string& document, size_t count);

  // One line, such as "2 documents\tGPL-3 (14)\tGPL-2 (9)".
  [[nodiscard]] std::string Describe() const;

 private:
  struct Hit {
    std::string document;
    size_t count;
  };

  size_t document_count_ = 0;
  std::vector<Hit> top_hits_;
};

}  // namespace search
