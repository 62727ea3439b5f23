#include "sdk/examples/search/index.h"

#include <algorithm>
#include <fstream>
#include <random>

#include "common/base/error.h"
#include "common/base/files.h"
#include "common/base/text.h"
#include "sdk/examples/search/corpus.h"

namespace search {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWordsFile = "words.txt";
constexpr const char* kMatchesFile = "matches.txt";
constexpr const char* kEndMarker = "# end";  // No word or list of matches starts with "#".

void WriteLines(const fs::path& path, const std::vector<std::string>& words,
                const std::function<std::string(const std::string& word)>& format_line) {
  fs::create_directories(path.parent_path());
  std::ofstream file(path);
  for (const std::string& word : words) file << format_line(word) << '\n';
  file << kEndMarker << '\n';
  if (!file.flush()) lockstep::ThrowFileError("write", path);
}

std::vector<std::string> ReadLines(const fs::path& path) {
  std::ifstream file(path);
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) lines.push_back(line);
  if (!file.eof()) lockstep::ThrowFileError("read", path);
  if (lines.empty() || lines.back() != kEndMarker) {
    lockstep::ThrowFailure("{} is cut short, after {}", path.filename().string(),
                           lockstep::FormatCount(lines.size(), "line"));
  }
  lines.pop_back();
  return lines;
}

}  // namespace

void BuildIndex(const fs::path& text_directory, const fs::path& output_directory) {
  size_t document_count = 0;
  std::unordered_map<std::string, Matches> matches;
  ReadCorpus(text_directory, [&](const std::string& name, const WordCounts& counts) {
    ++document_count;
    for (const auto& [word, count] : counts) matches[word].Add(name, count);
  });

  // A real indexer's ids shift as the text changes. Shuffling has that effect on unchanged text.
  std::vector<std::string> words = lockstep::GetKeys(matches);
  std::ranges::shuffle(words, std::mt19937(std::random_device{}()));

  WriteLines(output_directory / "terms" / kWordsFile, words,
             [](const std::string& word) { return word; });
  WriteLines(output_directory / "postings" / kMatchesFile, words,
             [&](const std::string& word) { return matches.at(word).Describe(); });
  fmt::print("Indexed {} in {}.\n", lockstep::FormatCount(words.size(), "distinct word"),
             lockstep::FormatCount(document_count, "document"));
}

std::vector<std::string> ReadWords(const fs::path& version_directory) {
  return ReadLines(version_directory / kWordsFile);
}

std::vector<std::string> ReadMatches(const fs::path& version_directory) {
  return ReadLines(version_directory / kMatchesFile);
}

}  // namespace search
