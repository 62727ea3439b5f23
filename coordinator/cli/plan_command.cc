#include <algorithm>

#include "common/base/text.h"
#include "common/base/user_json.h"
#include "common/routing/names.h"
#include "common/runtime/log.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/rollback_target.h"
#include "coordinator/cli/rollout_request.h"
#include "coordinator/client/blocking_client.h"
#include "coordinator/client/console.h"
#include "coordinator/status/render.h"

namespace lockstep {
namespace {

std::map<std::string, int> ParseServiceSizes(const Spec& spec,
                                             const std::vector<std::string>& arguments) {
  std::map<std::string, int> sizes;
  int total_nodes = 0;
  for (const std::string& argument : arguments) {
    const std::vector<std::string> name_and_count = Split(argument, '=');
    if (name_and_count.size() != 2) ThrowInvalidInput("{} is not SERVICE=COUNT", Quote(argument));
    const std::vector<std::string> shards = ListShards(spec, name_and_count[0]);
    if (shards.empty())
      ThrowInvalidInput("{}",
                        DescribeUnknownName("service", name_and_count[0], GetKeys(spec.services)));
    for (const std::string& service : shards) {
      if (sizes.contains(service)) ThrowInvalidInput("the service {} is given twice", service);
      total_nodes += sizes[service] = ParseInteger(name_and_count[1], 1, kMaxNodes);
    }
  }
  for (const auto& [service, unused] : spec.services) {
    if (!sizes.contains(service))
      ThrowInvalidInput("{0} has no size; add --nodes {0}=COUNT", service);
  }
  if (total_nodes > kMaxNodes)
    ThrowInvalidInput("{} nodes are above the limit of {}", total_nodes, kMaxNodes);
  return sizes;
}

struct PlanInput {
  Dataset dataset;
  std::map<std::string, MeanDurations> mean_durations;  // By service.
  std::string rollback_version;                         // Set with --rollback.
};

PlanInput ReadPlanInput(const zk::SessionOptions& zookeeper, const PlanArgs& args) {
  const std::string& argument = args.dataset_or_spec_file;
  std::error_code ignored;
  if (!args.nodes.empty() || argument.contains('/') ||
      (argument.ends_with(".json") && fs::exists(argument, ignored))) {
    if (args.rollback)
      ThrowInvalidInput("--rollback needs a live dataset, and {} is a spec file", Quote(argument));
    const Spec spec = ReadSpec(UserJson::Load(argument));
    const auto sizes =
        WithErrorContext("--nodes", [&] { return ParseServiceSizes(spec, args.nodes); });
    return {MakeSyntheticDataset(spec, sizes, "old")};
  }
  BlockingClient client(zookeeper);
  PlanInput input{client.RequireDataset(argument, ReadPurpose::kForecast)};
  if (args.rollback)
    input.rollback_version = ReadRollbackTarget(client, argument, client.loop().WallTimeNow());
  try {
    input.mean_durations = client.ReadHistoryReport(argument).GetLatestMeanDurations();
  } catch (const Error& error) {
    log::Warn("{}", error.what());
  }
  return input;
}

}  // namespace

ExitCode RunPlan(const zk::SessionOptions& zookeeper, const PlanArgs& args) {
  const Rollout limits = ParseRolloutLimits(args.limits);
  const auto [dataset, mean_durations, rollback_version] = ReadPlanInput(zookeeper, args);
  const std::string& name = dataset.spec->dataset;
  for (const auto& [service, unused] : dataset.spec->services) {
    const auto& nodes = dataset.service(service).nodes;
    if (std::ranges::all_of(nodes, [](const auto& node) { return node.second.lost; })) {
      ThrowInvalidInput(
          "{} has no live node of the service {}; start its agents, or plan offline with "
          "`lockstep plan SPEC.json --nodes {}=COUNT`",
          name, service, service);
    }
  }

  // Plan the remainder of the active rollout, or else a new version whose label cannot be real.
  Rollout rollout = dataset.rollouts.active.value_or(Rollout{.version = "(next)"});
  if (args.rollback && !(rollout.rollback && rollout.version == rollback_version))
    rollout = {.version = rollback_version, .rollback = true};
  rollout.CopyLimitsFrom(limits);
  if (const auto reason = ExplainInfeasibility(dataset, rollout)) {
    ThrowInvalidInput("a {} of {} would be refused: {}", args.rollback ? "rollback" : "rollout",
                      name, *reason);
  }
  const PlanReport report = MakePlanReport(dataset, rollout, mean_durations);
  Print(args.json ? FormatPlanJson(report) : FormatPlanText(report));
  return ExitCode::kSuccess;
}

}  // namespace lockstep
