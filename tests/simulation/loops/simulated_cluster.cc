#include "tests/simulation/loops/simulated_cluster.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

namespace lockstep::sim {
namespace {

using std::chrono::seconds;

constexpr Duration kSessionTimeout = seconds(2);

void AddBlueGreenSettings(Scheduler& scheduler, Spec& spec) {
  spec.retain_previous =
      scheduler.OneIn(2) ? kLongRetention : scheduler.RandomMilliseconds(0, 2000);
  if (scheduler.OneIn(2)) {
    for (auto& [name, service] : spec.services) {
      if (scheduler.OneIn(2)) service.blue_green = false;
    }
    scheduler.PickRandom(spec.services).second.blue_green.reset();
  }
  if (!spec.steps.empty() && scheduler.OneIn(2)) spec.steps.front().traffic = 0.05;
  if (!spec.steps.empty() && scheduler.OneIn(2))
    spec.steps.push_back({{.fraction = 1}, scheduler.RandomMilliseconds(0, 1000), 0.5});
}

Spec MakeRandomSpec(Scheduler& scheduler, SwapMode mode) {
  const bool hot_swaps = mode == SwapMode::kHot;
  Spec spec{.dataset = kDataset,
            .withdraw_timeout = seconds(1),
            .drain_timeout = seconds(4),
            .swap_timeout = seconds(12),
            .absent_grace = seconds(4),
            .fetch_timeout = seconds(30),
            .forget_after = scheduler.OneIn(4) ? seconds(8) : seconds(3600),
            .queue_order = scheduler.OneIn(hot_swaps ? 2 : 4),
            .kept_version_count = scheduler.RandomInt(1, 2)};
  spec.swap_mode = mode;
  const int count = spec.queue_order || hot_swaps ? 1 : scheduler.RandomInt(1, 3);
  for (int number = 0; number < count; ++number) {
    const std::string name(1, static_cast<char>('a' + number));
    if (number > 0) scheduler.PickRandom(spec.services).second.calls.push_back(name);
    spec.services[name].max_parallel = {scheduler.OneIn(3) ? 2 : 1};
  }
  spec.exclusive_lock = spec.queue_order && scheduler.OneIn(3);
  if (spec.exclusive_lock) spec.services.at("a").max_parallel = {1};
  spec.pause_on_failure = spec.queue_order || scheduler.OneIn(5);
  if (scheduler.OneIn(4)) spec.max_fetching = {scheduler.RandomInt(1, 2)};
  if (!spec.queue_order && scheduler.OneIn(4))
    spec.steps = {{{1}, Duration(scheduler.RandomInt(0, 1000))}};
  if (!spec.queue_order && scheduler.OneIn(4)) spec.max_failures = {1};
  if (scheduler.OneIn(3)) spec.subset_size = 1;
  if (mode == SwapMode::kBlueGreen) AddBlueGreenSettings(scheduler, spec);
  return spec;
}

}  // namespace

SimulatedCluster::SimulatedCluster(uint64_t seed, SwapMode mode)
    : uses_hot_swaps(mode == SwapMode::kHot),
      uses_blue_green_swaps(mode == SwapMode::kBlueGreen),
      scheduler(seed),
      ensemble(scheduler, kSessionTimeout),
      spec(MakeRandomSpec(scheduler, mode)) {
  ensemble.max_latency_ms = scheduler.OneIn(4) ? 25 : 3;
  ensemble.max_follower_lag_ms = scheduler.OneIn(3) ? 100 : 0;
  const bool has_zones = scheduler.OneIn(5);
  double max_floor = 1;
  for (const auto& [service, unused] : spec.services)
    max_floor = std::min(max_floor, AddServiceHosts(service, has_zones));
  spec.min_capacity = max_floor * (scheduler.OneIn(2) ? 1 : 0.5);
  AddHost({"", "gateway"});
  for (int number = 1; number <= (spec.queue_order ? 0 : 2); ++number) {
    programs.push_back({"coordinator" + std::to_string(number)});
  }
}

double SimulatedCluster::AddServiceHosts(const std::string& service, bool has_zones) {
  const bool is_blue_green = GetSwapMode(spec, service) == SwapMode::kBlueGreen;
  const int size =
      scheduler.RandomInt(is_blue_green ? 1 : 2, 6 - static_cast<int>(spec.services.size()));
  bool has_draining_node = false;
  for (int number = 1; number <= size; ++number) {
    Host host{service, service + std::to_string(number),
              has_zones ? std::to_string(number % 2) : ""};
    host.has_load_hook = is_blue_green && (size == 1 || !scheduler.OneIn(12));
    host.has_reload_hook = !host.has_load_hook || scheduler.OneIn(2);
    host.runs_processes = host.has_load_hook && host.has_reload_hook && scheduler.OneIn(2);
    has_draining_node = has_draining_node || !host.has_load_hook;
    AddHost(std::move(host));
  }
  return has_draining_node ? 1 - 1.0 / size : 1;
}

bool SimulatedCluster::CanAllNodesLoadStandby() const {
  return std::ranges::all_of(hosts | std::views::values, [](const Host& host) {
    return host.service.empty() || host.has_load_hook;
  });
}

void SimulatedCluster::AddHost(Host host) {
  const std::string address = GetHostAddress(host);
  Host& added = hosts[address] = std::move(host);
  programs.push_back({added.id(), &added});
}

void SimulatedCluster::Start(Program& program) {
  if (program.instance) return;
  const auto on_termination = [this, &program](const std::string& error_message) {
    if (!error_message.empty() && violation.empty())
      violation = program.name + " exited: " + error_message;
    if (program.host && scheduler.OneIn(3)) RestartService(*program.host);
    Kill(program, scheduler.RandomMilliseconds(0, 1500));
  };
  AppendLog(program.name + " starts");
  ++program.start_count;
  program.leaving = false;
  MarkDisrupted(program, {});
  program.instance =
      std::make_unique<ProgramInstance>(scheduler, ensemble, program.name, on_termination);
  ProgramInstance& instance = *program.instance;
  instance.session_subscription = instance.client.Subscribe([this, &program](zk::Event event) {
    program.instance->ever_connected |= event == zk::Event::kConnected;
    MarkDisrupted(program, {});
  });
  instance.loop.Post([this, &program, &instance] {
    if (program.host) return StartAgent(program);
    const std::string id = fmt::format("{}.{}", program.name, program.start_count);
    instance.leader =
        std::make_unique<Leader>(instance.loop, instance.client, ElectionOptions{id, program.name});
  });
}

void SimulatedCluster::StartAgent(Program& program) {
  ProgramInstance& instance = *program.instance;
  Host& host = *program.host;
  AgentConfig config{.gateway = host.service.empty(),
                     .service = host.service,
                     .node = host.name,
                     .zone = host.zone};
  HookSettings& hooks = config.datasets[kDataset].hooks;
  if (!config.gateway) {
    config.address = GetHostAddress(host);
    hooks.health_timeout = Duration(300);
    hooks.runs_processes = host.runs_processes;
    std::vector configured{Hook::kVerify, Hook::kDrain, Hook::kHealth, Hook::kUndrain};
    if (host.has_reload_hook) configured.push_back(Hook::kReload);
    if (host.has_load_hook)
      configured.insert(configured.end(), {Hook::kLoad, Hook::kUnload, Hook::kMemory});
    for (const Hook hook : configured) hooks.actions[hook] = "simulated";
  }
  instance.transport = MakeSimTransport(environment_, instance.loop, host);
  try {
    instance.agent = std::make_unique<Agent>(
        instance.loop, instance.client, config,
        MakeSimPlatform(environment_, instance.loop, host, *instance.transport));
  } catch (const Error&) {
    throw Crash();  // On a disk error.
  }
}

void SimulatedCluster::Kill(Program& program, Duration downtime) {
  AppendLog(fmt::format("{} ends, for {}", program.name, FormatDuration(downtime)));
  program.instance.reset();
  MarkDisrupted(program, downtime);
  scheduler.ScheduleAfter(downtime, [this, &program] { Start(program); });
}

void SimulatedCluster::Leave(Program& program, Duration downtime) {
  if (!program.instance || !program.instance->agent || std::exchange(program.leaving, true)) return;
  AppendLog(program.name + " leaves");
  program.instance->loop.Post([&instance = *program.instance] { instance.agent->Leave(); });
  ScheduleKillAfterDeparture(program, downtime, Duration::max());
}

void SimulatedCluster::ScheduleKillAfterDeparture(Program& program, Duration downtime,
                                                  Duration deadline) {
  scheduler.ScheduleAfter(Duration(100), [this, &program, downtime, deadline,
                                          initial_start_count = program.start_count] {
    if (!program.instance || program.start_count != initial_start_count) return;
    const Agent& agent = *program.instance->agent;
    if (agent.is_deregistered() || scheduler.now() >= deadline) return Kill(program, downtime);
    ScheduleKillAfterDeparture(
        program, downtime,
        agent.is_closed() ? std::min(deadline, scheduler.now() + kSessionTimeout) : deadline);
  });
}

void SimulatedCluster::MarkDisrupted(Program& program, Duration duration) {
  program.disrupted_until = std::max(program.disrupted_until, scheduler.now() + duration);
}

void SimulatedCluster::AppendLog(const std::string& line) {
  log.push_back(
      fmt::format("{:8.3f} {}", std::chrono::duration<double>(scheduler.now()).count(), line));
}

}  // namespace lockstep::sim
