// Computes how long a rollout over main.cc's agents would take if only the reloads took time. The
// schedule comes from the leader's real decision code.
//
// Usage: ideal_schedule SPEC.json NODES_PER_SERVICE RELOAD_MS. It prints milliseconds.
#include "common/base/error.h"
#include "common/base/user_json.h"
#include "common/controller/reconcile.h"
#include "common/routing/names.h"
#include "common/runtime/program.h"
#include "common/scheduler/forecast.h"
#include "tests/bench/in_process_agents/reload_time.h"

namespace lockstep::bench {
namespace {

Dataset MakeStagedDataset(const Spec& spec, int node_count) {
  Dataset dataset = MakeSyntheticDataset(spec, {}, "old");
  dataset.rollouts.active = {.id = "1", .version = "new"};
  for (const auto& [name, unused] : spec.services) {
    for (int number = 1; number <= node_count; ++number) {
      const std::string node = fmt::format("{}-{}", name, number);
      dataset.services[name].present[node];
      dataset.services[name].nodes[node] = {
          {.version = "old", .staged = "new", .phase = Phase::kServing},
          {.allowed_version = "old"}};
    }
  }
  return dataset;
}

Duration ComputeRolloutDuration(Dataset dataset, Duration mean_reload_time) {
  std::multimap<Duration, std::pair<std::string, std::string>> reloading;
  Duration now{};
  while (dataset.rollouts.active) {
    const Dataset before = dataset;
    dataset = Reconcile({dataset}).desired;
    for (auto& [name, service] : dataset.services) {
      for (auto& [node, record] : service.nodes) {
        record.phase = record.is_allowed_to_serve() ? Phase::kServing : Phase::kClosed;
        if (!record.slot || std::exchange(record.slot->started, true)) continue;
        reloading.insert(
            {now + GetReloadTime(MakeNodeId(name, node), mean_reload_time), {name, node}});
      }
    }
    if (dataset != before) continue;
    if (reloading.empty()) ThrowFailure("the rollout is held");
    const auto next = reloading.extract(reloading.begin());
    now = next.key();
    NodeRecord& record = dataset.services.at(next.mapped().first).nodes.at(next.mapped().second);
    record.version = "new";
    record.slot.reset();
    record.withdrawal.reset();
  }
  return now;
}

ExitCode Run(const std::vector<std::string>& arguments) {
  if (arguments.size() != 3)
    ThrowInvalidInput("usage: ideal_schedule SPEC.json NODES_PER_SERVICE RELOAD_MS");
  const Dataset dataset = MakeStagedDataset(ReadSpec(UserJson::Load(arguments[0])),
                                            ParseInteger(arguments[1], 1, kMaxNodes));
  fmt::print(
      "{}\n",
      ComputeRolloutDuration(dataset, Duration(ParseInteger(arguments[2], 0, 60'000))).count());
  return ExitCode::kSuccess;
}

}  // namespace
}  // namespace lockstep::bench

int main(int argc, char** argv) {
  return lockstep::RunProgram("ideal_schedule",
                              [&] { return lockstep::bench::Run({argv + 1, argv + argc}); });
}
