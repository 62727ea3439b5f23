// The load generator: sends searches through a gateway and checks each answer against the corpus.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>

namespace search {

struct LoadGeneratorOptions {
  std::filesystem::path data_dir;        // Of a gateway agent.
  std::filesystem::path text_directory;  // The indexed corpus, unchanged since indexing.
  int client_count = 4;
  int requests_per_second = 500;  // Maximum requests per second over all clients.
  size_t min_version_count = 2;   // The run fails if fewer versions answered.
  bool expect_wrong_answers = false;
  bool expect_failures = false;
};

// Runs until `wait_for_stop` returns. Prints "sending" as it starts, "first answer from STAMP" for
// each version, and at the end the counts and the result. Returns true if the run passed.
[[nodiscard]] bool RunLoadGenerator(const LoadGeneratorOptions& options,
                                    const std::function<void()>& wait_for_stop);

}  // namespace search
