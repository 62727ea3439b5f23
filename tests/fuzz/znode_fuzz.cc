// Fuzzes manually edited znode records. Either decoding rejects a record, or the leader, agent and
// status code must handle it without crashing.
#include <array>
#include <nlohmann/json.hpp>

#include "agent/routing/compose.h"
#include "agent/swap/swap_decisions.h"
#include "common/controller/reconcile.h"
#include "common/model/route_codec.h"
#include "common/scheduler/forecast.h"
#include "coordinator/status/render.h"
#include "tests/fuzz/input.h"

namespace lockstep::fuzz {
namespace {

using nlohmann::json;

// Returns a dataset in mid-rollout, with the optional fields set.
Dataset MakeValidDataset() {
  const Spec spec{.dataset = "index",
                  .services = {{"a", {.calls = {"b"}}}, {"b", {}}},
                  .steps = {{{2}, Duration(1000)}},
                  .max_fetching = NodeCount{1}};
  Dataset dataset = MakeSyntheticDataset(spec, {{"a", 3}, {"b", 3}}, "T1");
  dataset.rollouts.active = {
      .id = "r2", .version = "T2", .min_capacity = 0.5, .max_parallel = NodeCount{1}, .step = 0};
  dataset.rollouts.waiting = {.id = "r3", .version = "T3"};
  for (auto& [name, service] : dataset.services) {
    for (auto& [node, record] : service.nodes) {
      record.address = "host:1";
      record.staged = "T2";
    }
  }
  dataset.services.at("b").present.at("1").fetch = {"T2", FetchStage::kTransferring, 1, 2, 1};
  return Reconcile({dataset}).desired;
}

json ConsumeValue(std::string_view& input) {
  static const json values = json::parse(R"([null, true, false, 0, 1, 2, 7, -1, 0.5, -0.5, 1e300,
    2147483647, -2147483648, 9223372036854775807, "", "a", "b", "T1", "T2", "T3", "../x", "50%",
    "closed", "draining", "serving", "queued", "no_room", [], ["a"], ["T2"], ["T3", "T1"], {},
    {"a": 2}, {"T1": ["b"]}, {"T2": ["a", "b"]}, {"T1": -1}, {"since": 0, "over": true},
    {"by": "x", "at": 9223372036854775807}, {"round": 1, "cleared": true},
    {"version": "T2", "message": "", "output": "", "excused": false, "noted": false},
    {"version": "T3", "permits": 1, "started": true, "hot": true, "own": true}])");
  return values.at(ConsumeChoice(input, values.size()));
}

template <typename Record>
void MutateRecord(Record& record, std::string_view& input) {
  json fields = json::parse(Encode(record));
  json* field = &fields;
  do {
    field =
        &*std::next(field->begin(), static_cast<ptrdiff_t>(ConsumeChoice(input, field->size())));
  } while (field->is_structured() && !field->empty() && ConsumeChoice(input, 4) != 0);
  *field = ConsumeValue(input);
  IsAccepted([&] { record = Decode<Record>(fields.dump()); });
}

void MutateRoutes(ServiceState& service, std::string_view& input) {
  RoutesHeader routes_header{service.round, {{{"T1"}, {"T2"}}, {"2a1b"}}};
  MutateRecord(routes_header, input);
  service.round = routes_header.round;
  RouteCodec codec;
  const auto ignore_change = [](const std::string& /*node*/) {};
  const RouteTable routes = BuildRouteTable(service);
  for (const auto& [name, page] : codec.PlanWrites(routes, {}, false).pages)
    codec.ApplyPage(name, page, ignore_change);
  codec.ApplyHeader(routes_header, ignore_change);
  const RouteWrites writes = codec.PlanWrites(routes, routes_header.round.paging, true);
  Require(IsAccepted([&] { CheckPageStates(writes.overlay); }), "a planned overlay is valid");
}

void MutateDataset(Dataset& dataset, std::string_view& input) {
  ServiceState& service = dataset.services.at(ConsumeChoice(input, 2) == 0 ? "a" : "b");
  const std::string node = std::to_string(1 + ConsumeChoice(input, 3));
  switch (ConsumeChoice(input, 8)) {
    case 0:
      return MutateRecord(*dataset.spec, input);
    case 1:
    case 2:
      return MutateRecord(dataset.rollouts, input);
    case 3:
      return MutateRoutes(service, input);
    case 4:
      return ConsumeChoice(input, 2) == 0 ? MutateRecord(service.present[node], input)
                                          : void(service.present.erase(node));
    default:
      return MutateRecord(service.nodes.at(node), input);
  }
}

void CheckStatusRendering(const Dataset& dataset) {
  const FleetStatus status{{}, {SummarizeDataset({{"index", dataset}}, "index", {})}};
  Require(!FormatStatusText(status).empty() && json::accept(FormatStatusJson(status)),
          "status renders as text and JSON");
  Require(Encode(dataset.rollouts).size() > 2, "the rollouts record can be encoded");
  IsAccepted([&] {
    SimulateRollout(dataset, dataset.rollouts.active.value_or(Rollout{.version = "T9"}));
  });
}

void CheckAgentDecisions(const Dataset& dataset) {
  const LocalState local{.version = "T1", .gate_phase = GatePhase::kServing};
  RoutingInputs inputs;
  for (const auto& [name, service] : dataset.services) {
    for (const auto& [node, route] : BuildRouteTable(service))
      inputs.routes_by_dataset["index"].callees[name].nodes.emplace(node, route);
    for (const auto& [node, record] : service.nodes) {
      const Assignment assignment{record, dataset.GetTarget(name, record)};
      const LocalState next = ApplyStep(GetNextStep(local, {}, assignment), local, assignment);
      Require(AdvanceNodeRecord(record, next, {}, true).version == next.version,
              "a node reports its version");
    }
  }
  const RoutingConfig config = ComposeRoutingConfig(inputs);
  Require(DecodeRoutingConfig(EncodeRoutingConfig(config)) == config, "routes.json round-trips");
}

}  // namespace

void FuzzOneInput(std::string_view input) {
  static const Dataset valid_dataset = MakeValidDataset();
  Dataset dataset = valid_dataset;
  for (int mutation_count = 0; mutation_count < 12 && !input.empty(); ++mutation_count)
    MutateDataset(dataset, input);
  LeaderMemory memory;
  ClockReading clock_reading{Instant(), WallTime(std::chrono::days(20'000))};
  for (int pass = 0; pass < 3; ++pass) {
    CheckStatusRendering(dataset);
    Decision decision = Reconcile({dataset, {}, clock_reading, memory});
    dataset = std::move(decision.desired);
    memory = std::move(decision.memory);
    CheckAgentDecisions(dataset);
    clock_reading = {clock_reading.now + std::chrono::hours(1),
                     clock_reading.wall_time + std::chrono::hours(1)};
  }
}

}  // namespace lockstep::fuzz
