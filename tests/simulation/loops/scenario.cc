#include "tests/simulation/loops/scenario.h"

#include <algorithm>

#include "common/model/restore_detection.h"
#include "common/runtime/log.h"
#include "common/storage/paths.h"
#include "coordinator/cli/operator_actions.h"
#include "coordinator/status/render.h"
#include "tests/simulation/loops/invariant_checker.h"
#include "tests/simulation/loops/simulated_operator.h"

namespace lockstep::sim {
namespace {

using std::chrono::seconds;

constexpr int64_t kMaxEvents = 2'000'000;

// Longer than the sum of the spec's rollout timeouts.
constexpr Duration kRecoveryPeriod = seconds(90);

class ScenarioRunner {
 public:
  ScenarioRunner(uint64_t seed, SwapMode mode) : cluster_(seed, mode) {
    log::SetSink([this](log::Level, std::string_view line) {
      cluster_.AppendLog(fmt::format("[{}] {}", scheduler_.running_process(), line));
    });
  }
  ScenarioRunner(const ScenarioRunner&) = delete;
  ScenarioRunner& operator=(const ScenarioRunner&) = delete;
  ~ScenarioRunner() { log::SetSink(nullptr); }

  ScenarioResult RunAllPhases() && {
    Deploy();
    if (cluster_.violation.empty() && cluster_.uses_hot_swaps) RollOutWithoutDowntime();
    if (cluster_.violation.empty() && cluster_.uses_blue_green_swaps) RunBlueGreenWithoutFaults();
    if (cluster_.violation.empty()) InjectFaults();
    if (cluster_.violation.empty()) Recover();
    if (!cluster_.violation.empty())
      cluster_.AppendLog(FormatStatusText({{"simulated"}, {GetStatus()}}));
    result_.violation = cluster_.violation;
    result_.log = std::move(cluster_.log);
    return std::move(result_);
  }

 private:
  struct Fault {
    const char* kind;
    int weight;
    Task inject;
  };

  void RunFor(Duration duration) {
    for (const Duration end = scheduler_.now() + duration;
         cluster_.violation.empty() && scheduler_.RunNext(end);) {
      checker_.AfterEvent();
      if (++result_.event_count == kMaxEvents)
        cluster_.violation = "progress: the fleet never becomes idle";
    }
  }

  [[nodiscard]] DatasetStatus GetStatus() const {
    const TreeSnapshot snapshot(cluster_.ensemble.tree());
    if (!snapshot.dataset().spec) return {};
    return SummarizeDataset(snapshot.mirror().fleet(), kDataset,
                            {.wall_time = kSimulationStartTime + scheduler_.now()});
  }

  [[nodiscard]] bool HasRoutesToCallees(const Host& host, const std::string& version) const {
    return std::ranges::all_of(
        cluster_.spec.services.at(host.service).calls, [&](const auto& callee) {
          const auto routes = host.routing_config().routes.find(callee);
          return routes != host.routing_config().routes.end() &&
                 std::ranges::any_of(routes->second, [&](const Route& route) {
                   return route.state == RouteState::kServing &&
                          route.versions.at(kDataset) == version;
                 });
        });
  }

  void RequireSteadyOn(const std::string& version) {
    checker_.CheckCallerRoutes();
    if (!cluster_.violation.empty()) return;
    const ZnodeTree& tree = cluster_.ensemble.tree();
    bool steady = tree.Find(paths::BuildPath(paths::kUpdated, kDataset))->znode.data == version;
    for (const auto& [address, host] : cluster_.hosts) {
      if (host.service.empty()) {
        steady = steady && host.routing_config().shares.contains(kDataset) &&
                 host.routing_config().shares.at(kDataset) == VersionShares{{version, 1}};
        continue;
      }
      steady =
          steady && HasRoutesToCallees(host, version) && host.GetOpenVersion() == version &&
          host.versions.size() <= 2 &&
          tree.Find(paths::BuildPath(paths::kUpdating, kDataset, host.service))->children.empty() &&
          tree.Find(paths::BuildPath(paths::kLocks, host.service))->children.empty();
    }
    if (!steady) cluster_.violation = "progress: the fleet did not converge on " + version;
  }

  void Deploy() {
    for (Program& program : cluster_.programs) cluster_.Start(program);
    operator_.ApplySpec();
    RunFor(seconds(2));
    RollOutWithoutFaults();
  }

  void RollOutWithoutDowntime() {
    checker_.ForbidDowntime(true);
    RollOutWithoutFaults();
    checker_.ForbidDowntime(false);
  }

  // Two rollouts, of which the second has to end a long retention, and then perhaps a rollback.
  void RunBlueGreenWithoutFaults() {
    checker_.ForbidDowntime(cluster_.CanAllNodesLoadStandby());
    checker_.ForbidFailedRequests(true);
    RollOutWithoutFaults();
    if (scheduler_.OneIn(2)) RollOutWithoutFaults();
    if (cluster_.violation.empty() && scheduler_.OneIn(2)) RollBackWithoutFaults();
    if (scheduler_.OneIn(2)) {
      RunFor(cluster_.spec.retain_previous);
      RequireNoStandbys();
    }
    checker_.ForbidFailedRequests(false);
    checker_.ForbidDowntime(false);
  }

  void RollBackWithoutFaults() {
    const std::vector<std::string> good_versions = checker_.stored().rollouts.good_versions;
    if (cluster_.spec.retain_previous == kLongRetention) {
      checker_.ExpectRollbackWithoutLoad(good_versions.back());
      ++result_.fault_counts["(a rollback during retention)"];
    }
    operator_.RollBack();
    RunFor(seconds(20));
    checker_.ExpectRollbackWithoutLoad("");
    RequireSteadyOn(good_versions.at(good_versions.size() - 2));
    RequireNoStandbys();
    operator_.UpdateDataset("resume --unpin", UnpinDataset);
  }

  void RequireNoStandbys() {
    for (const auto& [address, host] : cluster_.hosts) {
      if (cluster_.violation.empty() && (host.loaded.size() > 1 || host.state.standby != Standby()))
        cluster_.violation = "progress: " + host.id() + " still holds a second version";
    }
  }

  void RollOutWithoutFaults() {
    const std::string version = operator_.MakeNextVersion();
    operator_.RollOut(version, false);
    RunFor(seconds(20));
    RequireSteadyOn(version);
  }

  // Each seed enables a random subset of the fault kinds, so that no kind always masks another.
  void InjectFaults() {
    const auto choose_fault_one_in = [&](int one_in) { return scheduler_.OneIn(3) ? one_in : 0; };
    cluster_.fault_settings = {choose_fault_one_in(60), choose_fault_one_in(150),
                               choose_fault_one_in(40), choose_fault_one_in(60),
                               choose_fault_one_in(3)};
    if (cluster_.uses_blue_green_swaps)
      cluster_.fault_settings.hook_hang_one_in = choose_fault_one_in(60);
    // Sometimes rolls out three versions first, so that a rollback can target a version that
    // retention has removed from the disks.
    for (int count = scheduler_.OneIn(4) ? 3 : 0; count > 0 && cluster_.violation.empty();
         --count) {
      operator_.RollOut(operator_.MakeNextVersion(), false);
      RunFor(seconds(10));
    }
    std::vector<Fault> weighted_faults;
    for (const Fault& fault : ListFaults()) {
      if (scheduler_.OneIn(2)) weighted_faults.insert(weighted_faults.end(), fault.weight, fault);
    }
    const Fault rollout{"rollout", 0, [this] { RollOut(); }};
    weighted_faults.insert(weighted_faults.end(), weighted_faults.size() / 6 + 1, rollout);
    if (scheduler_.OneIn(8))
      weighted_faults.insert(weighted_faults.end(), 2, {"restore", 0, [this] { Restore(); }});
    RollOut();
    for (int remaining_count = scheduler_.RandomInt(3, 16);
         remaining_count > 0 && cluster_.violation.empty(); --remaining_count) {
      RunFor(scheduler_.RandomMilliseconds(0, scheduler_.OneIn(5) ? 5000 : 500));
      if (backups_.size() < 2 && scheduler_.OneIn(3)) backups_.push_back(cluster_.ensemble.tree());
      const Fault& fault = scheduler_.PickRandom(weighted_faults);
      cluster_.AppendLog(std::string("! ") + fault.kind);
      ++result_.fault_counts[fault.kind];
      fault.inject();
    }
    RunFor(seconds(3));
    cluster_.fault_settings = {.failing_hooks = cluster_.fault_settings.failing_hooks};
  }

  std::vector<Fault> ListFaults() {
    const auto random_duration = [this] {
      return scheduler_.RandomMilliseconds(1, scheduler_.OneIn(3) ? 16'000 : 1500);
    };
    const auto make_program_fault = [this, random_duration](auto inject) {
      return [this, random_duration, inject] {
        Program& program = scheduler_.PickRandom(cluster_.programs);
        const Duration duration = random_duration();
        if (!program.instance) return;
        cluster_.AppendLog(fmt::format("  {}, for {}", program.name, FormatDuration(duration)));
        cluster_.MarkDisrupted(program, duration);
        inject(program, duration);
      };
    };
    const auto make_node_command_fault = [this](const char* command, auto decide) {
      return [this, command, decide] {
        const Host& host = scheduler_.PickRandom(cluster_.hosts).second;
        if (!host.service.empty()) RunNodeCommand(command, host, decide);
      };
    };
    const auto make_host_fault = [this](void (ScenarioRunner::*inject)(Program&)) {
      return [this, inject] {
        Program& program = scheduler_.PickRandom(cluster_.programs);
        if (!program.instance || !program.instance->agent || program.host->service.empty()) return;
        cluster_.AppendLog("  " + program.name);
        // Restores the sources, because this fault could delete the only copy of the stable
        // version, which would be reported as a violation.
        cluster_.fault_settings.deleted_sources.clear();
        (this->*inject)(program);
        checker_.AfterEvent();
      };
    };
    const auto drain = [](DatasetUpdate& dataset, const NodeRef& node) {
      DrainNode(dataset, node, false);
    };
    std::vector<Fault> faults{
        {"kill", 4, make_program_fault([this](Program& program, Duration duration) {
           cluster_.Kill(program, duration);
         })},
        {"power cut", 2, make_program_fault([this](Program& program, Duration duration) {
           cluster_.Kill(program, duration);
           if (program.host) RestartService(*program.host);
         })},
        {"hang", 2, make_program_fault([](Program& program, Duration duration) {
           program.instance->loop.PauseFor(duration);
         })},
        {"freeze", 3, make_program_fault([](Program& program, Duration duration) {
           program.instance->loop.PauseFor(duration);
           program.instance->client.DisconnectFor(duration, true);
         })},
        {"partition", 4, make_program_fault([this](Program& program, Duration duration) {
           program.instance->client.DisconnectFor(duration, scheduler_.OneIn(2));
         })},
        {"leave", 1, make_program_fault([this](Program& program, Duration duration) {
           cluster_.Leave(program, duration);
         })},
        {"lost replies", 3,
         [this] {
           for (Program& program : cluster_.programs) {
             if (program.instance && scheduler_.OneIn(2)) program.instance->client.LoseNextReply();
           }
         }},
        {"outage", 1, [this, random_duration] { cluster_.ensemble.StopFor(random_duration()); }},
        {"mass expiry", 1, [this] { cluster_.ensemble.ExpireAllSessions(); }},
        {"deleted lock", 1, [this] { DeleteContender(); }},
        {"rollback", 2,
         [this] {
           if (operator_.RollBack()) checker_.OnRolloutRequested();
         }},
        {"rollback without a source", 2, [this] { RollBackWithoutSource(); }},
        {"foreign node", 1, make_host_fault(&ScenarioRunner::ReplaceWithForeignNode)},
        {"lost data directory", 1, make_host_fault(&ScenarioRunner::DeleteDataDirectory)},
        {"pause", 1, [this] { operator_.UpdateDataset("pause", PauseRollouts); }},
        {"resume", 2, [this] { operator_.UpdateDataset("resume", ResumeRollouts); }},
        {"node drain", 1, make_node_command_fault("drain", drain)},
        {"node resume", 1, make_node_command_fault("resume", ResumeNode)},
        {"node retry", 1, make_node_command_fault("retry", RetryNode)},
    };
    if (cluster_.uses_blue_green_swaps) {
      faults.push_back({"low memory", 4, [this] {
                          scheduler_.PickRandom(cluster_.hosts).second.low_memory_until =
                              scheduler_.now() + scheduler_.RandomMilliseconds(1000, 30'000);
                        }});
    }
    return faults;
  }

  template <typename Decide>
  void RunNodeCommand(const std::string& command, const Host& host, Decide decide) {
    operator_.UpdateDataset("node " + command + " " + host.id(), [&](DatasetUpdate& dataset) {
      if (!dataset.service(host.service).nodes.contains(host.name))
        ThrowInvalidInput("unknown node");
      decide(dataset, NodeRef{host.service, host.name});
    });
  }

  void RollOut() {
    const std::string version = operator_.MakeNextVersion();
    if (scheduler_.OneIn(4)) {
      const std::array hooks{"verify", "reload", "health"};
      cluster_.fault_settings.failing_hooks[version] = scheduler_.PickRandom(hooks);
    }
    if (operator_.RollOut(version, scheduler_.OneIn(2))) checker_.OnRolloutRequested();
  }

  void RollBackWithoutSource() {
    const Rollouts& rollouts = checker_.stored().rollouts;
    if (rollouts.good_versions.size() < 2 || (rollouts.active && rollouts.active->rollback)) return;
    const std::string version = rollouts.good_versions[scheduler_.RandomInt(
        0, static_cast<int>(rollouts.good_versions.size()) - 2)];
    if (!operator_.RollBack(version)) return;
    cluster_.fault_settings.deleted_sources.insert(version);
    checker_.OnRolloutRequested();
    ++result_.fault_counts["(a rollback's source was deleted)"];
  }

  // Replaces the host with a machine whose image has another fleet's data under the stable label.
  void ReplaceWithForeignNode(Program& program) {
    const Dataset& stored = checker_.stored();
    const std::string version = stored.rollouts.stable();
    // Without a finished rollout, a foreign node is indistinguishable from a wiped ZooKeeper.
    if (version.empty() || has_restored_) return;
    Host& host = *program.host;
    cluster_.Kill(program, scheduler_.RandomMilliseconds(0, 3000));
    std::vector<zk::Op> removals;
    for (const auto root :
         {paths::kNodes, paths::kVersionLabels, paths::kUpdating, paths::kPresence}) {
      const std::string path = paths::BuildPath(root, kDataset, host.service, host.name);
      if (cluster_.ensemble.tree().Find(path)) removals.push_back(zk::Op::Delete(path));
    }
    if (!cluster_.ensemble.serving() || !cluster_.ensemble.CommitWithoutSession(removals).ok())
      return;
    ++host.directory_generation;
    host.state = {.version = version,
                  .digest = "sha256:foreign",
                  .gate_phase = GatePhase::kServing,
                  .epoch = int64_t{1} << 50,
                  .fleet_id = scheduler_.OneIn(2) ? "foreign" : ""};
    host.versions = {host.current = version};
    host.versions_with_wrong_content = {version};
    host.is_data_lost = false;
    host.routing_configs = {{host.routing_configs.rbegin()->first + 1, {}}};
    RestartService(host);
    has_foreign_node_ = true;
    ++result_.fault_counts["(a foreign node joined)"];
  }

  void DeleteDataDirectory(Program& program) {
    Host& host = *program.host;
    host.versions.clear();
    host.versions_with_wrong_content.clear();
    host.current.clear();
    host.is_data_lost = true;
    if (scheduler_.OneIn(2)) {
      return program.instance->loop.Post(
          [&instance = *program.instance] { instance.agent->DetectDeletion(); });
    }
    cluster_.Kill(program, scheduler_.RandomMilliseconds(0, 3000));
    host.state = {};
    ++host.directory_generation;
  }

  // Deletes a random contender's znode in a leader election or a service's lock.
  void DeleteContender() {
    std::vector<std::string> contenders;
    for (const auto& [path, node] : cluster_.ensemble.tree().nodes()) {
      if (path.find("-lock-") != std::string::npos) contenders.push_back(path);
    }
    if (contenders.empty() || !cluster_.ensemble.serving()) return;
    cluster_.ensemble.CommitWithoutSession({zk::Op::Delete(scheduler_.PickRandom(contenders))});
  }

  // Restores a random backup. The first backup is empty, which simulates a wipe.
  void Restore() {
    // A foreign node that has not joined yet would look like a node that is ahead of the backup.
    if (has_foreign_node_) return;
    has_restored_ = true;
    cluster_.fault_settings.deleted_sources.clear();
    cluster_.ensemble.Restore(scheduler_.PickRandom(backups_));
    checker_.OnRestore();
    RunFor(scheduler_.RandomMilliseconds(6000, 12'000));
    operator_.ApplySpec();
  }

  void Recover() {
    RunFor(kRecoveryPeriod);
    operator_.ApplySpec();
    RunFor(kRecoveryPeriod);
    checker_.CheckCallerRoutes();
    if (!cluster_.violation.empty()) return;
    const DatasetStatus status = GetStatus();
    if (status.state != DatasetState::kSteady && status.state != DatasetState::kEmpty &&
        std::ranges::all_of(status.blockers, &std::string::empty, &Blocker::suggested_action)) {
      cluster_.violation = "progress: the rollout is blocked, and status suggests no action";
      return;
    }

    // Follow the runbook, then roll out a valid version.
    for (const auto& [address, host] : cluster_.hosts) {
      const auto& nodes = checker_.stored().service(host.service).nodes;
      const auto record = nodes.find(host.name);
      if (record != nodes.end() && record->second.drained)
        RunNodeCommand("resume", host, ResumeNode);
    }
    if (checker_.stored().rollouts.paused) operator_.UpdateDataset("resume", ResumeRollouts);
    if (checker_.stored().rollouts.pinned) operator_.UpdateDataset("resume --unpin", UnpinDataset);
    RunFor(kRecoveryPeriod);
    const std::vector<Blocker> blockers = GetStatus().blockers;
    if (const auto& active = checker_.stored().rollouts.active;
        active && active->rollback &&
        std::ranges::contains(blockers, std::string_view("min_capacity"), &Blocker::rule)) {
      ++result_.fault_counts["(a rollback's floor had to be lowered)"];
      operator_.RollOut(std::string(active->version), false, 0);
      RunFor(kRecoveryPeriod);
    }
    const std::string version = operator_.MakeNextVersion();
    checker_.OnRolloutRequested();
    if (!operator_.RollOut(version, true)) {
      ++result_.fault_counts["(the floor had to be lowered)"];
      operator_.RollOut(version, true, 0);
    }
    RunFor(kRecoveryPeriod);
    const auto suggests_skip_step = [](const Blocker& blocker) {
      return blocker.suggested_action.find("--skip-step") != std::string::npos;
    };
    if (std::ranges::any_of(GetStatus().blockers, suggests_skip_step)) {
      // With three versions in the fleet, the pairing rule may allow no canary.
      ++result_.fault_counts["(a step had to be skipped)"];
      operator_.UpdateDataset("resume --skip-step", SkipStep);
      RunFor(kRecoveryPeriod);
    }
    RequireSteadyOn(version);
    RequireNoStandbys();
  }

  SimulatedCluster cluster_;
  Scheduler& scheduler_ = cluster_.scheduler;
  InvariantChecker checker_{cluster_};
  SimulatedOperator operator_{cluster_};
  std::vector<ZnodeTree> backups_ = std::vector<ZnodeTree>(1);
  ScenarioResult result_;
  bool has_restored_ = false;
  bool has_foreign_node_ = false;
};

}  // namespace

ScenarioResult RunScenario(uint64_t seed, SwapMode mode) {
  return ScenarioRunner(seed, mode).RunAllPhases();
}

}  // namespace lockstep::sim
