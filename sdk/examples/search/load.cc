#include "sdk/examples/search/load.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <unordered_set>

#include "common/base/text.h"
#include "sdk/examples/search/client.h"
#include "sdk/examples/search/corpus.h"
#include "sdk/routing/agent_link.h"

namespace search {
namespace {

using lockstep::FormatCount;
using lockstep::Quote;

constexpr size_t kMaxQueries = 5000;
constexpr size_t kMaxPrintedErrors = 3;

struct TestQuery {
  std::string word;
  std::string expected_answer;
};

std::vector<std::string> SampleWords(const std::filesystem::path& text_directory) {
  std::unordered_set<std::string> all_words;
  ReadCorpus(text_directory, [&](const std::string&, const WordCounts& counts) {
    for (const auto& [word, count] : counts) all_words.insert(word);
  });
  std::vector<std::string> sample;
  std::ranges::sample(all_words, std::back_inserter(sample), kMaxQueries,
                      std::mt19937(std::random_device{}()));
  return sample;
}

// The expected answers are computed from the corpus, without ids or an index.
std::vector<TestQuery> PrepareQueries(const std::filesystem::path& text_directory) {
  std::unordered_map<std::string, Matches> matches;
  for (const std::string& word : SampleWords(text_directory)) matches.try_emplace(word);
  ReadCorpus(text_directory, [&](const std::string& name, const WordCounts& counts) {
    for (const auto& [word, count] : counts) {
      if (const auto sampled = matches.find(word); sampled != matches.end()) {
        sampled->second.Add(name, count);
      }
    }
  });
  std::vector<TestQuery> queries;
  queries.reserve(matches.size());
  for (const auto& [word, word_matches] : matches)
    queries.push_back({word, word_matches.Describe()});
  return queries;
}

// Returns the document count and the top hit of `answer`.
std::string SummarizeAnswer(const std::string& answer) {
  std::vector<std::string> parts = lockstep::Split(answer, '\t');
  parts.resize(std::min<size_t>(parts.size(), 2));
  return lockstep::MakePrintable(lockstep::Join(parts, ", led by "));
}

// Thread-safe.
class RequestStatistics {
 public:
  void RecordReply(const TestQuery& query, const Reply& reply) {
    const std::lock_guard lock(mutex_);
    ++request_count_;
    if (reply.status != 200) {
      if (++failure_count_ > kMaxPrintedErrors) return;
      fmt::print("failure: {} got {}: {}\n", Quote(query.word), reply.status, reply.body);
      return;
    }
    if (++answer_counts_[reply.stamp] == 1) fmt::print("first answer from {}\n", reply.stamp);
    if (reply.body != query.expected_answer && ++wrong_answer_count_ <= kMaxPrintedErrors) {
      fmt::print("wrong: {} is in {}; the answer was {}\n", Quote(query.word),
                 SummarizeAnswer(query.expected_answer), SummarizeAnswer(reply.body));
    }
  }

  bool PrintReport(const LoadGeneratorOptions& options) {
    const std::lock_guard lock(mutex_);
    for (const auto& [stamp, count] : answer_counts_) {
      fmt::print("{} from {}\n", FormatCount(count, "answer"), stamp);
    }
    fmt::print("\nrequests:      {}\nfailures:      {}\nwrong answers: {}\n", request_count_,
               failure_count_, wrong_answer_count_);
    const std::string failure_reason = GetFailureReason(options);
    if (!failure_reason.empty()) {
      fmt::print("FAILED: {}.\n", failure_reason);
    } else if (options.expect_wrong_answers) {
      fmt::print(
          "Wrong answers are the expected result: without pairing, requests mix versions.\n");
    } else if (options.expect_failures) {
      fmt::print("Passed: some requests failed, as expected, and every answer matched the text.\n");
    } else {
      fmt::print("Passed: no request failed, and every answer matched the text.\n");
    }
    return failure_reason.empty();
  }

 private:
  // Empty if the run passed.
  [[nodiscard]] std::string GetFailureReason(const LoadGeneratorOptions& options) const {
    if (request_count_ == 0) return "no request was sent";
    if (failure_count_ > 0 && !options.expect_failures) return "some requests failed";
    if (failure_count_ == 0 && options.expect_failures)
      return "failures were expected, and there were none";
    if (wrong_answer_count_ > 0 && !options.expect_wrong_answers)
      return "some answers did not match the text";
    if (answer_counts_.size() < options.min_version_count) {
      return fmt::format("answers came from {}, not {}",
                         FormatCount(answer_counts_.size(), "version"), options.min_version_count);
    }
    if (wrong_answer_count_ == 0 && options.expect_wrong_answers) {
      return "wrong answers were expected, and there were none";
    }
    return "";
  }

  std::mutex mutex_;
  size_t request_count_ = 0;
  size_t failure_count_ = 0;
  size_t wrong_answer_count_ = 0;
  std::map<std::string, size_t> answer_counts_;  // By stamp.
};

}  // namespace

bool RunLoadGenerator(const LoadGeneratorOptions& options,
                      const std::function<void()>& wait_for_stop) {
  const std::vector<TestQuery> queries = PrepareQueries(options.text_directory);
  const auto interval =
      std::chrono::microseconds(1'000'000) * options.client_count / options.requests_per_second;
  lockstep::AgentLink gateway_link(options.data_dir);
  RequestStatistics statistics;

  const auto run_client = [&](const std::stop_token& stop_token) {
    std::mt19937 random_engine(std::random_device{}());
    while (!stop_token.stop_requested()) {
      const auto next_request_time = std::chrono::steady_clock::now() + interval;
      const TestQuery& query = queries[random_engine() % queries.size()];
      statistics.RecordReply(
          query, SendQuery(gateway_link.router().StartAtFrontDoor("terms"), query.word));
      std::this_thread::sleep_until(next_request_time);
    }
  };

  fmt::print("sending up to {} a second, over {}\n",
             FormatCount(options.requests_per_second, "request"),
             FormatCount(queries.size(), "word"));
  std::vector<std::jthread> clients(options.client_count);
  for (std::jthread& client : clients) client = std::jthread(run_client);
  wait_for_stop();
  for (std::jthread& client : clients) client.request_stop();
  clients.clear();
  return statistics.PrintReport(options);
}

}  // namespace search
