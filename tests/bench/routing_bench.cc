// Measures the SDK's overhead per request: one Gate::Enter and one selection among 1,000 callees.
// At this rate the gate times only a sample of the requests.
#include <benchmark/benchmark.h>

#include <string>
#include <thread>

#include "sdk/routing/gate.h"
#include "sdk/routing/router.h"

namespace lockstep {
namespace {

constexpr int kCalleeCount = 1000;

// A node's gate and router halfway through a rollout. The version labels have the default length.
struct RoutingState {
  RoutingState() {
    const Versions old_versions{{"index", "2025-01-01T00:00:00Z"}};
    const Versions new_versions{{"index", "2025-01-02T00:00:00Z"}};
    RoutingConfig config{.gate = {true, new_versions, {"index"}}};
    for (int i = 0; i < kCalleeCount; ++i) {
      const std::string name = "postings-" + std::to_string(i);
      config.routes["postings"].push_back(
          {name, name + ":80", i % 2 == 0 ? old_versions : new_versions, RouteState::kServing});
    }
    router.Apply(config);
    gate.Apply(config.gate);
    AddVersionIfMissing(version_header, "index", new_versions.at("index"));
    // Until a process has had a second thread, the C library skips its atomic instructions.
    std::thread([] {}).join();
  }

  Gate gate;
  Router router{&gate};
  std::string version_header;
};

void MeasureRequests(benchmark::State& state, RoutingState& routing_state) {
  for ([[maybe_unused]] auto iteration : state) {
    const Ticket ticket = routing_state.gate.Enter(routing_state.version_header);
    Call call = routing_state.router.Start("postings", ticket.stamp());
    if (!ticket || !call.Next()) {
      state.SkipWithError("the gate refused the request, or the router found no node");
      break;
    }
  }
}

// All threads use one Gate and Router. sdk_cost.py matches the names of both benchmarks.
void Shared(benchmark::State& state) {
  static RoutingState routing_state;
  MeasureRequests(state, routing_state);
}

// The baseline: each thread has its own Gate and Router, which shows the hardware's own contention.
void PerThread(benchmark::State& state) {
  RoutingState routing_state;
  MeasureRequests(state, routing_state);
}

// The CPU column is the cost of one request; the Time column is divided by the thread count.
BENCHMARK(Shared)->Threads(1)->Threads(2);
BENCHMARK(PerThread)->Threads(2);

}  // namespace
}  // namespace lockstep
