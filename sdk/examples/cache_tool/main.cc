// cache-tool: reads and writes one key through the cache library, with or without a database.
#include <CLI/CLI.hpp>
#include <charconv>
#include <cstdio>
#include <limits>

#include "common/base/text.h"
#include "common/runtime/program.h"
#include "sdk/cache/cached_store.h"
#include "sdk/cache/open.h"

namespace {

namespace cache = lockstep::cache;
using lockstep::ExitCode;

constexpr int64_t kMaxIncrementCount = 1'000'000'000;

struct Request {
  std::string subcommand;
  std::string key;
  std::string value;
  int64_t increment_count = 1;
};

void PrintWarning(const std::string& message) {
  fmt::print(stderr, "cache-tool: {}\n", lockstep::MakePrintable(message));
}

std::optional<int64_t> ParseDecimal(std::string_view text) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

// CLI11 would parse 010 as octal.
int64_t ParseIncrementCount(std::string_view text) {
  const int64_t increment_count = ParseDecimal(text).value_or(0);
  if (increment_count < 1 || increment_count > kMaxIncrementCount) {
    lockstep::ThrowInvalidInput("--times must be a whole number from 1 to {}", kMaxIncrementCount);
  }
  return increment_count;
}

cache::Row Increment(const cache::Row& row) {
  const std::string text = row.value_or("0");
  const std::optional<int64_t> number = ParseDecimal(text);
  if (!number || *number == std::numeric_limits<int64_t>::max()) {
    lockstep::ThrowInvalidInput("the value {} is not a whole number that can be incremented",
                                lockstep::Quote(text));
  }
  return std::to_string(*number + 1);
}

// `Client` is Cache or CachedStore.
template <typename Client>
void RunRequest(Client& client, const Request& request) {
  cache::Row row;
  if (request.subcommand == "put") {
    client.Put(request.key, request.value);
    return;
  }
  if (request.subcommand == "get") {
    row = client.Get(request.key);
  } else {
    for (int64_t i = 0; i < request.increment_count; ++i)
      row = client.Update(request.key, Increment);
  }
  if (!row) lockstep::ThrowFailure("{} has no value", lockstep::Quote(request.key));
  row->push_back('\n');
  if (std::fwrite(row->data(), row->size(), 1, stdout) != 1 || std::fflush(stdout) != 0) {
    lockstep::ThrowFailure("cannot write to standard output");
  }
}

ExitCode Run(int argc, char** argv) {
  CLI::App app("Reads and writes one key through Lockstep's cache library.");
  app.require_subcommand(1)->fallthrough();
  app.footer("Exit codes: 0 done, 1 failed or no value, 2 bad input, 3 a server is unavailable.");
  std::string cache_url;
  std::string store_url;
  std::string mode = "strong";
  app.add_option("--cache", cache_url, "redis://HOST:PORT or memcached://HOST:PORT")->required();
  const CLI::Option* store_option = app.add_option(
      "--store", store_url, "mysql://USER@HOST:PORT/DATABASE or mongodb://HOST:PORT/DATABASE");
  app.add_option("--mode", mode, "How fresh reads of the store are")
      ->check(CLI::IsMember({"strong", "eventual"}))
      ->capture_default_str();

  Request request;
  const auto add_command = [&](const char* name, const char* description) {
    CLI::App* subcommand = app.add_subcommand(name, description);
    subcommand->add_option("KEY", request.key)->required();
    subcommand->callback([&request, name] { request.subcommand = name; });
    return subcommand;
  };
  add_command("get", "Print the value");
  add_command("put", "Store a value")->add_option("VALUE", request.value)->required();
  add_command("incr", "Add 1 to a number, which starts at 0, and print the result")
      ->add_option_function<std::string>(
          "--times",
          [&](const std::string& text) { request.increment_count = ParseIncrementCount(text); },
          "How many separate increments to make")
      ->type_name("N");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ExtrasError&) {
    // CLI11's message would quote the arguments, and one may be a URL with a password.
    lockstep::ThrowInvalidInput("some arguments were not expected; see --help");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? ExitCode::kSuccess : ExitCode::kInvalidInput;
  }

  cache::Cache cache_client(
      lockstep::WithErrorContext("--cache", [&] { return cache::OpenBackend(cache_url); }),
      {.on_error = PrintWarning});
  if (store_option->count() == 0) {
    RunRequest(cache_client, request);
    return ExitCode::kSuccess;
  }
  const auto open_store = [&] { return cache::OpenStore(store_url, {.create_table = true}); };
  cache::CachedStore cached_store(cache_client, lockstep::WithErrorContext("--store", open_store),
                                  mode == "strong" ? cache::Mode::kStrong : cache::Mode::kEventual);
  RunRequest(cached_store, request);
  return ExitCode::kSuccess;
}

}  // namespace

int main(int argc, char** argv) {
  return lockstep::RunProgram("cache-tool", [&] { return Run(argc, argv); });
}
