// Builds and reads the index, which has one file for each service. In both, a word's id is its
// zero-based line number, and an end marker makes a truncated file fail to load.
//
//   terms/words.txt         the word
//   postings/matches.txt    the documents that contain it
//
// Each build assigns new ids, so mixing files from two builds gives wrong answers without an error.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace search {

inline constexpr const char* kDataset = "index";

// Indexes `text_directory` into `output_directory`, in the layout of `lockstep rollout --from`.
void BuildIndex(const std::filesystem::path& text_directory,
                const std::filesystem::path& output_directory);

// Each returns the lines of one service's file, indexed by word id. Throws if it cannot be read.
std::vector<std::string> ReadWords(const std::filesystem::path& version_directory);
std::vector<std::string> ReadMatches(const std::filesystem::path& version_directory);

}  // namespace search
