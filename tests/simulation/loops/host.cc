#include "tests/simulation/loops/host.h"

#include <algorithm>

#include "common/base/error.h"

namespace lockstep::sim {
namespace {

// Runs `write`, injecting a disk error, or a crash before or after it becomes durable.
template <typename Write>
void WriteDurably(const SimEnvironment& environment, Host& host, Write write) {
  if (environment.scheduler.OneIn(environment.fault_settings.disk_error_one_in)) {
    host.slow_until =
        std::max(host.slow_until, environment.scheduler.now() + std::chrono::seconds(1));
    ThrowFailure("cannot write: Input/output error");
  }
  if (environment.scheduler.OneIn(environment.fault_settings.crash)) throw Crash();
  write();
  if (environment.scheduler.OneIn(environment.fault_settings.crash)) throw Crash();
}

class SimStore final : public Store {
 public:
  SimStore(const SimEnvironment& environment, SimLoop& loop, Host& host)
      : environment_(environment), loop_(loop), host_(host) {}

  LocalState Load() override { return host_.state; }
  void Save(const LocalState& state) override {
    WriteDurably(environment_, host_, [&] { host_.state = state; });
  }

  void Stage(const std::string& version, const Artifact& /*artifact*/, StageOperation operation,
             std::function<void(const StageResult&)> done) override {
    is_cancelled_ = false;
    const bool is_check_only =
        operation == StageOperation::kFindLocal || operation == StageOperation::kPrepareSwap;
    RunAfterDelay(is_check_only ? 10 : 300,
                  [this, version, is_check_only, callback = std::move(done)] {
                    using enum StageResult::Outcome;
                    if (host_.HasIntactVersion(version))
                      return callback({.outcome = kDone, .is_unchanged = true});
                    if (is_check_only) return callback({kNotFound});
                    if (environment_.fault_settings.deleted_sources.contains(version))
                      return callback({kFailed, "it is missing"});
                    if (environment_.scheduler.OneIn(environment_.fault_settings.disk_error_one_in))
                      return callback({kDiskFull});
                    if (is_cancelled_ && environment_.scheduler.OneIn(2))
                      return callback({kFailed, "stopped"});
                    std::erase(host_.versions, version);
                    host_.versions_with_wrong_content.erase(version);
                    host_.versions.insert(host_.versions.begin(), version);
                    callback({kDone});
                  });
  }
  void CancelStage() override { is_cancelled_ = true; }
  [[nodiscard]] FetchProgress GetProgress() const override { return {}; }
  [[nodiscard]] uint64_t GetFreeBytes() const override { return 0; }
  [[nodiscard]] std::vector<std::string> ListVersions() const override { return host_.versions; }

  void RemoveOldVersions(std::vector<std::string> versions, bool /*clear_staging*/,
                         Task done) override {
    std::erase(versions, host_.current);
    RunAfterDelay(50, [this, removed_versions = std::move(versions), callback = std::move(done)] {
      for (const std::string& version : removed_versions) std::erase(host_.versions, version);
      callback();
    });
  }

  std::string GetCurrentVersion() override { return host_.current; }
  void SwitchSymlink(const std::string& version) override {
    if (!std::ranges::contains(host_.versions, version)) ThrowFailure("{} has gone", version);
    WriteDurably(environment_, host_, [&] {
      host_.current = version;
      host_.is_data_lost = false;
    });
  }
  [[nodiscard]] std::string GetVersionPath(const std::string& version) const override {
    return version;
  }
  [[nodiscard]] std::string GetHookOutputPath() const override { return "hook_output"; }

 private:
  void RunAfterDelay(int max_delay_ms, Task task) {
    if (std::exchange(busy_, true)) throw std::logic_error("the store was given two jobs at once");
    job_ = loop_.RunAfter(environment_.scheduler.RandomMilliseconds(0, max_delay_ms),
                          [this, run = std::move(task)] {
                            busy_ = false;
                            run();
                          });
  }

  const SimEnvironment environment_;
  SimLoop& loop_;
  Host& host_;
  bool is_cancelled_ = false;
  bool busy_ = false;
  Subscription job_;
};

class SimDataPlane final : public DataPlane {
 public:
  SimDataPlane(const SimEnvironment& environment, SimLoop& loop, Host& host, Task on_progress)
      : environment_(environment), host_(host) {
    host.on_progress = loop.MakePostCallback(std::move(on_progress));
  }

  [[nodiscard]] const RoutingConfig& routing_config() const override {
    return host_.routing_config();
  }
  [[nodiscard]] uint64_t sequence() const override { return host_.routing_configs.rbegin()->first; }
  bool HasConverged(uint64_t sequence) override {
    return host_.routing_configs.begin()->first >= sequence;
  }

  void Apply(const RoutingConfig& config) override {
    if (config == host_.routing_config()) return;
    WriteDurably(environment_, host_, [&] {
      Scheduler& scheduler = environment_.scheduler;
      const uint64_t old_sequence = sequence();
      host_.routing_configs[old_sequence + 1] = config;
      const bool slow = scheduler.OneIn(environment_.fault_settings.slow_request_one_in);
      const Duration drain_time =
          slow ? scheduler.RandomMilliseconds(1000, 6000) : scheduler.RandomMilliseconds(0, 30);
      if (slow) host_.slow_until = std::max(host_.slow_until, scheduler.now() + drain_time);
      scheduler.ScheduleAfter(drain_time, [&host = host_, old_sequence] {
        host.routing_configs.erase(old_sequence);
        host.on_progress();
      });
    });
  }

 private:
  const SimEnvironment environment_;
  Host& host_;
};

class SimHooks final : public HookRunner {
 public:
  SimHooks(const SimEnvironment& environment, SimLoop& loop, Host& host)
      : environment_(environment), loop_(loop), host_(host) {}

  Subscription Run(const HookCall& call, std::function<void(HookResult)> done) override {
    Scheduler& scheduler = environment_.scheduler;
    const FaultSettings& faults = environment_.fault_settings;
    const std::string version = call.variables.at("VERSION");
    const auto failing_hook = faults.failing_hooks.find(version);
    bool fails = (failing_hook != faults.failing_hooks.end() &&
                  failing_hook->second == (call.name == "load" ? "reload" : call.name)) ||
                 scheduler.OneIn(faults.hook_failure_one_in);
    Duration duration = scheduler.RandomMilliseconds(0, 80);
    if (scheduler.OneIn(faults.hook_hang_one_in)) {
      duration = std::min(scheduler.RandomMilliseconds(1000, 16'000), call.timeout);
      fails = fails || duration == call.timeout;
    }
    return loop_.RunAfter(
        duration, [finish = StartHook(call.name, version), fails, callback = std::move(done)] {
          callback({finish(fails) && !fails ? "" : "exited with 1"});
        });
  }

 private:
  // Applies the effects of a hook's start, which remain if the hook is killed. Returns a function
  // that applies the effects of its end, and returns false if the service's state makes it fail.
  std::function<bool(bool fails)> StartHook(const std::string& hook, const std::string& version) {
    if (hook == "reload") {
      host_.loaded.clear();
      return MakeLoadCompletion(host_.current);
    }
    if (hook == "load") {
      ++host_.load_hook_count;
      if (!std::ranges::contains(host_.versions, version)) return [](bool) { return false; };
      host_.loaded.try_emplace(version, LoadState::kPartial);
      return MakeLoadCompletion(version);
    }
    if (hook == "unload" && host_.loaded.contains(version))
      host_.loaded[version] = LoadState::kPartial;
    if (hook == "drain") ++host_.drain_hook_count;
    return [this, hook, version](bool) {
      // Also after a failure, because the agent does not repeat this hook.
      if (hook == "unload") host_.loaded.erase(version);
      if (hook == "memory") return environment_.scheduler.now() >= host_.low_memory_until;
      return hook != "health" ||
             host_.GetLoadState(version).value_or(LoadState::kPartial) != LoadState::kPartial;
    };
  }

  std::function<bool(bool fails)> MakeLoadCompletion(const std::string& version) {
    return [this, version, content = host_.ReadContent(version)](bool fails) {
      if (!fails && !version.empty()) host_.loaded[version] = content;
      return true;
    };
  }

  const SimEnvironment environment_;
  SimLoop& loop_;
  Host& host_;
};

class SimTransport final : public DatagramTransport {
 public:
  SimTransport(const SimEnvironment& environment, SimLoop& loop, Host& host)
      : environment_(environment), loop_(loop), host_(host) {}

  [[nodiscard]] std::string address() const override { return GetHostAddress(host_); }

  Subscription Listen(std::function<bool(std::string_view)> listener) override {
    auto shared_listener =
        std::make_shared<const std::function<bool(std::string_view)>>(std::move(listener));
    host_.datagram_listeners.push_back(shared_listener);
    return shared_listener;
  }

  Subscription Send(const std::string& address, std::string message, Duration timeout,
                    std::function<void(bool)> done) override {
    Scheduler& scheduler = environment_.scheduler;
    const auto is_accepted = std::make_shared<bool>(false);
    const bool lost = scheduler.OneIn(environment_.fault_settings.lost_datagram_one_in);
    if (!lost) {
      scheduler.ScheduleAfter(
          scheduler.RandomMilliseconds(0, 5),
          [&destination = environment_.hosts.at(address), text = std::move(message), is_accepted] {
            for (const auto& subscriber : destination.datagram_listeners) {
              if (const auto listener = subscriber.lock()) *is_accepted |= (*listener)(text);
            }
          });
    }
    const bool is_ack_lost = scheduler.OneIn(environment_.fault_settings.lost_datagram_one_in);
    return loop_.RunAfter(lost || is_ack_lost ? timeout : Duration(10),
                          [is_accepted, is_ack_lost, callback = std::move(done)] {
                            callback(*is_accepted && !is_ack_lost);
                          });
  }

 private:
  const SimEnvironment environment_;
  SimLoop& loop_;
  Host& host_;
};

}  // namespace

std::string Host::GetOpenVersion() const {
  const GateState& gate = routing_config().gate;
  return gate.open ? gate.versions.at(kDataset) : "";
}

LoadState Host::ReadContent(const std::string& version) const {
  return versions_with_wrong_content.contains(version) ? LoadState::kWrongContent
                                                       : LoadState::kLoaded;
}

std::optional<LoadState> Host::GetLoadState(const std::string& version) const {
  const auto found = loaded.find(version);
  return found == loaded.end() ? std::nullopt : std::optional(found->second);
}

bool Host::HasIntactVersion(const std::string& version) const {
  return std::ranges::contains(versions, version) && !versions_with_wrong_content.contains(version);
}

std::set<std::string> ListGateVersions(const GateState& gate) {
  if (!gate.open) return {};
  if (gate.standby_versions.empty()) return {gate.versions.at(kDataset)};
  return {gate.versions.at(kDataset), gate.standby_versions.at(kDataset)};
}

std::string GetDatasetVersion(const Versions& versions) {
  const auto found = versions.find(kDataset);
  return found == versions.end() ? "" : found->second;
}

void RestartService(Host& host) {
  std::set<std::string> versions{host.current};
  // A promotion changes `current` and the routing configuration at different times.
  if (const RoutingConfig& config = host.routing_config();
      !config.standby_outbound_versions.empty()) {
    versions.insert({GetDatasetVersion(config.outbound_versions),
                     GetDatasetVersion(config.standby_outbound_versions)});
  }
  versions.erase("");
  // A service cannot start without its data, so its state is left unchanged.
  const auto is_on_disk = [&](const std::string& version) {
    return std::ranges::contains(host.versions, version);
  };
  if (host.is_data_lost || !std::ranges::all_of(versions, is_on_disk)) return;
  host.loaded.clear();
  for (const std::string& version : versions) host.loaded[version] = host.ReadContent(version);
  host.routing_configs.erase(host.routing_configs.begin(), std::prev(host.routing_configs.end()));
}

std::string GetHostAddress(const Host& host) { return host.name + ":80"; }

std::unique_ptr<DatagramTransport> MakeSimTransport(const SimEnvironment& environment,
                                                    SimLoop& loop, Host& host) {
  return std::make_unique<SimTransport>(environment, loop, host);
}

Platform MakeSimPlatform(const SimEnvironment& environment, SimLoop& loop, Host& host,
                         DatagramTransport& transport) {
  return {fmt::format("{0}.{1}:{0}:{1}", host.name, host.directory_generation),
          host.name,
          std::to_string(environment.scheduler.RandomInt(0, 1'000'000'000)),
          &transport,
          [&](Task progress_callback) {
            return std::make_unique<SimDataPlane>(environment, loop, host,
                                                  std::move(progress_callback));
          },
          [&](const std::string&) { return std::make_unique<SimStore>(environment, loop, host); },
          [&](const std::string&) { return std::make_unique<SimHooks>(environment, loop, host); }};
}

}  // namespace lockstep::sim
