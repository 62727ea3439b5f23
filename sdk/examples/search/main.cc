// A small search engine in two services, and a load generator that checks it. To put your own
// service behind Lockstep, start from node.cc (serving) and client.cc (calling).
#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>

#include "common/base/error.h"
#include "common/base/units.h"
#include "sdk/cache/open.h"
#include "sdk/examples/search/index.h"
#include "sdk/examples/search/load.h"
#include "sdk/examples/search/services.h"

namespace search {
namespace {

using lockstep::ExitCode;

constexpr const char* kDefaultTextDirectory = "/usr/share/common-licenses";

// Returns a function that waits for SIGTERM or SIGINT. Call this before starting any thread.
std::function<void()> BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return [signals] {
    int signal_number = 0;
    sigwait(&signals, &signal_number);
  };
}

CLI::App* AddServiceCommand(CLI::App& app, const char* name, const char* description,
                            NodeOptions& node_options) {
  CLI::App* command = app.add_subcommand(name, description);
  command->add_option("--data-dir", node_options.data_dir, "The agent's data directory")
      ->required();
  command->add_option("--host", node_options.host, "Where to listen")->capture_default_str();
  command->add_option("--port", node_options.port, "By default, any free port")
      ->check(CLI::Range(0, 65535));
  command->add_option_function<std::string>(
      "--warm-up",
      [&](const std::string& text) {
        node_options.warm_up_duration = lockstep::ParseDuration(text);
      },
      "How long to report ill health after a load, such as 500ms");
  command->add_flag("--unpaired", node_options.unpaired,
                    "Ignore versions, to show what goes wrong");
  return command;
}

CLI::App* AddLoadCommand(CLI::App& app, LoadGeneratorOptions& load_options) {
  CLI::App* command = app.add_subcommand("load", "Send and check searches until stopped");
  command->option_defaults()->always_capture_default();
  command->add_option("--data-dir", load_options.data_dir, "A gateway agent's data directory")
      ->required();
  command->add_option("--text", load_options.text_directory, "The directory that was indexed");
  command->add_option("--clients", load_options.client_count, "Requests at once")
      ->check(CLI::Range(1, 256));
  command->add_option("--rate", load_options.requests_per_second, "Requests a second")
      ->check(CLI::Range(1, 1'000'000));
  command->add_option("--versions", load_options.min_version_count,
                      "Fail unless this many versions answer");
  command->add_flag("--expect-wrong-answers", load_options.expect_wrong_answers,
                    "Fail unless some answer is wrong");
  command->add_flag("--expect-failures", load_options.expect_failures,
                    "Fail unless some request fails");
  return command;
}

void RunTerms(const NodeOptions& node_options, const std::string& cache_url,
              const std::vector<std::string>& hot_words) {
  const auto run_node = [&](WordIdCache* id_cache) {
    const VersionLoader load_version = [&](const auto& version_directory) {
      return LoadTerms(version_directory, node_options.unpaired, id_cache);
    };
    RunNode(node_options, load_version, BlockStopSignals());
  };
  if (cache_url.empty()) return run_node(nullptr);
  const auto print_warning = [](const std::string& message) {
    fmt::print(stderr, "{}\n", message);
  };
  lockstep::cache::Cache cache(lockstep::cache::OpenBackend(cache_url),
                               {.on_error = print_warning});
  WordIdCache id_cache{{cache, "word ids", {kDataset}}, hot_words};
  run_node(&id_cache);
}

ExitCode Run(int argc, char** argv) {
  CLI::App app("A small search engine that shows how to use the Lockstep SDK.");
  app.require_subcommand(1);

  std::filesystem::path text_directory = kDefaultTextDirectory;
  std::filesystem::path output_directory;
  CLI::App* index_command = app.add_subcommand("index", "Build an index, with new ids each time");
  index_command->add_option("--text", text_directory, "The directory to index")
      ->capture_default_str();
  index_command
      ->add_option("--out", output_directory, "Where to put one directory for each service")
      ->required();

  NodeOptions node_options;
  CLI::App* terms_command =
      AddServiceCommand(app, "terms", "Serve words, calling postings", node_options);
  std::string cache_url;
  std::vector<std::string> hot_words;
  CLI::Option* cache_option =
      terms_command->add_option("--cache", cache_url, "Where to cache ids, as a URL");
  terms_command->add_option("--hot", hot_words, "Words to cache before opening on a version")
      ->needs(cache_option);
  const CLI::App* postings_command =
      AddServiceCommand(app, "postings", "Serve the documents of each id", node_options);
  LoadGeneratorOptions load_options{.text_directory = kDefaultTextDirectory};
  AddLoadCommand(app, load_options);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? ExitCode::kSuccess : ExitCode::kInvalidInput;
  }

  if (*index_command) {
    BuildIndex(text_directory, output_directory);
  } else if (*terms_command) {
    RunTerms(node_options, cache_url, hot_words);
  } else if (*postings_command) {
    RunNode(node_options, LoadPostings, BlockStopSignals());
  } else if (!RunLoadGenerator(load_options, BlockStopSignals())) {
    return ExitCode::kFailed;
  }
  return ExitCode::kSuccess;
}

}  // namespace
}  // namespace search

int main(int argc, char** argv) {
  // Scripts wait for lines of the output, and a peer may close its connection at any time.
  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  std::signal(SIGPIPE, SIG_IGN);
  try {
    return static_cast<int>(search::Run(argc, argv));
  } catch (const std::exception& error) {
    fmt::print(stderr, "search-example: {}\n", error.what());
    const auto* lockstep_error = dynamic_cast<const lockstep::Error*>(&error);
    return static_cast<int>(lockstep_error ? lockstep_error->code() : lockstep::ExitCode::kFailed);
  }
}
