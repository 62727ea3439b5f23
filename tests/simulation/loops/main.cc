// Usage: simulate [--hot | --blue-green] FIRST_SEED [COUNT]. Prints the invariant violations and
// the totals, and with one seed also the full log. Without an option, it simulates draining swaps.
#include <fmt/core.h>

#include "common/routing/names.h"
#include "common/runtime/program.h"
#include "tests/simulation/loops/scenario.h"

namespace lockstep::sim {
namespace {

constexpr int kMaxSeeds = 1'000'000'000;
constexpr int kMaxFailedSeeds = 20;

// Every Nth seed runs twice, to detect use of a real clock or real randomness in the loops.
constexpr int kReplayInterval = 100;

ExitCode Simulate(std::vector<std::string> arguments) {
  SwapMode mode = SwapMode::kDrain;
  if (std::erase(arguments, "--hot") > 0) {
    mode = SwapMode::kHot;
  } else if (std::erase(arguments, "--blue-green") > 0) {
    mode = SwapMode::kBlueGreen;
  }
  if (arguments.empty() || arguments.size() > 2)
    ThrowInvalidInput("usage: simulate [--hot | --blue-green] FIRST_SEED [COUNT]");
  const int first = ParseInteger(arguments[0], 0, kMaxSeeds);
  const int count = arguments.size() == 2 ? ParseInteger(arguments[1], 1, kMaxSeeds) : 1;
  ScenarioResult total;
  int seed_count = 0;
  int failed_count = 0;
  for (; seed_count < count && failed_count < kMaxFailedSeeds; ++seed_count) {
    const int seed = first + seed_count;
    ScenarioResult result = RunScenario(seed, mode);
    if (seed % kReplayInterval == 0 && RunScenario(seed, mode).log != result.log)
      result.violation = "determinism: a second run produced a different log";
    if (count == 1) {
      for (const std::string& line : result.log) fmt::print("{}\n", line);
    }
    if (!result.violation.empty()) fmt::print("seed {}: {}\n", seed, result.violation);
    std::fflush(stdout);
    failed_count += result.violation.empty() ? 0 : 1;
    total.event_count += result.event_count;
    for (const auto& [kind, fault_count] : result.fault_counts)
      total.fault_counts[kind] += fault_count;
  }
  fmt::print("{} seeds, {} events, {} violated an invariant\n", seed_count, total.event_count,
             failed_count);
  for (const auto& [kind, fault_count] : total.fault_counts)
    fmt::print("{:9} {}\n", fault_count, kind);
  return failed_count == 0 ? ExitCode::kSuccess : ExitCode::kFailed;
}

}  // namespace
}  // namespace lockstep::sim

int main(int argc, char** argv) {
  return lockstep::RunProgram("simulate",
                              [&] { return lockstep::sim::Simulate({argv + 1, argv + argc}); });
}
