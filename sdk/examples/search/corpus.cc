#include "sdk/examples/search/corpus.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <fstream>
#include <string_view>

#include "common/base/error.h"
#include "common/base/text.h"

namespace search {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxWordBytes = 64;
constexpr size_t kMaxHits = 10;

bool IsWordByte(unsigned char byte) { return byte >= 0x80 || std::isalnum(byte) != 0; }

std::vector<fs::path> ListFiles(const fs::path& directory) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry :
       fs::recursive_directory_iterator(directory, fs::directory_options::skip_permission_denied)) {
    std::error_code ignored_error;
    if (entry.is_regular_file(ignored_error)) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

// Reads in blocks, so a file may be of any size. A NUL byte marks it as binary, with no words.
WordCounts CountWords(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  WordCounts counts;
  std::string word;
  const auto finish_word = [&] {
    if (!word.empty()) ++counts[NormalizeWord(word)];
    word.clear();
  };
  std::array<char, 16384> block;
  while (file.read(block.data(), block.size()).gcount() > 0) {
    for (const char byte : std::string_view(block.data(), file.gcount())) {
      if (byte == '\0') return {};
      if (!IsWordByte(byte)) {
        finish_word();
      } else if (word.size() < kMaxWordBytes) {
        word += byte;
      }
    }
  }
  finish_word();
  return counts;
}

// Tabs and newlines separate hits and answers, so a name must contain neither.
std::string ReplaceControlCharacters(std::string name) {
  std::ranges::replace_if(name, [](unsigned char byte) { return std::iscntrl(byte) != 0; }, '?');
  return name;
}

}  // namespace

std::string NormalizeWord(std::string word) {
  word.resize(std::min(word.size(), kMaxWordBytes));
  for (char& byte : word) byte = static_cast<char>(std::tolower(static_cast<unsigned char>(byte)));
  return word;
}

void ReadCorpus(const fs::path& directory,
                const std::function<void(const std::string&, const WordCounts&)>& visit) {
  const std::string printable_path = lockstep::MakePrintable(directory.string());
  if (!fs::is_directory(directory))
    lockstep::ThrowInvalidInput("{} is not a directory", printable_path);
  bool has_words = false;
  for (const fs::path& path : ListFiles(directory)) {
    const WordCounts words = CountWords(path);
    if (words.empty()) continue;
    has_words = true;
    visit(ReplaceControlCharacters(path.lexically_relative(directory)), words);
  }
  if (!has_words)
    lockstep::ThrowInvalidInput("{} holds no readable text file with a word in it", printable_path);
}

void Matches::Add(const std::string& document, size_t count) {
  ++document_count_;
  const auto position =
      std::ranges::find_if(top_hits_, [&](const Hit& hit) { return hit.count < count; });
  top_hits_.insert(position, {document, count});
  if (top_hits_.size() > kMaxHits) top_hits_.pop_back();
}

std::string Matches::Describe() const {
  std::string line = lockstep::FormatCount(document_count_, "document");
  for (const Hit& hit : top_hits_) line += fmt::format("\t{} ({})", hit.document, hit.count);
  return line;
}

}  // namespace search
