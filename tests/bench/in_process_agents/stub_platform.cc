#include "tests/bench/in_process_agents/stub_platform.h"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "common/base/identity.h"

namespace lockstep::bench {
namespace {

class StubStore final : public Store {
 public:
  explicit StubStore(Loop& loop) : loop_(loop) {}

  LocalState Load() override { return {}; }
  void Save(const LocalState& /*state*/) override {}
  void Stage(const std::string& version, const Artifact& /*artifact*/, StageOperation /*operation*/,
             std::function<void(const StageResult&)> done) override {
    if (std::ranges::count(versions_, version) == 0) versions_.insert(versions_.begin(), version);
    loop_.Post([callback = std::move(done)] { callback({StageResult::Outcome::kDone}); });
  }
  void CancelStage() override {}
  [[nodiscard]] FetchProgress GetProgress() const override { return {}; }
  [[nodiscard]] uint64_t GetFreeBytes() const override { return 0; }
  [[nodiscard]] std::vector<std::string> ListVersions() const override { return versions_; }
  void RemoveOldVersions(std::vector<std::string> versions, bool /*clear_staging*/,
                         Task done) override {
    for (const std::string& version : versions) std::erase(versions_, version);
    loop_.Post(std::move(done));
  }
  std::string GetCurrentVersion() override { return current_version_; }
  void SwitchSymlink(const std::string& version) override { current_version_ = version; }
  [[nodiscard]] std::string GetVersionPath(const std::string& version) const override {
    return version;
  }
  [[nodiscard]] std::string GetHookOutputPath() const override { return ""; }

 private:
  Loop& loop_;
  std::vector<std::string> versions_;
  std::string current_version_;
};

std::vector<std::string> ListVersionsWithShare(const GateState& gate) {
  std::vector<std::string> versions;
  if (gate.open && gate.standby_share < 1) versions.append_range(std::views::values(gate.versions));
  if (gate.standby_share > 0) versions.append_range(std::views::values(gate.standby_versions));
  return versions;
}

// Keeps the gate state and discards the routes, which the real data plane writes to disk.
class StubDataPlane final : public DataPlane {
 public:
  explicit StubDataPlane(GateCounts& gate_counts) : gate_counts_(gate_counts) {}

  [[nodiscard]] const RoutingConfig& routing_config() const override { return config_; }
  void Apply(const RoutingConfig& config) override {
    for (const std::string& version : ListVersionsWithShare(config.gate)) ++gate_counts_[version];
    for (const std::string& version : ListVersionsWithShare(config_.gate)) {
      if (--gate_counts_[version] == 0) fmt::print(stderr, "no gate gives {} a share\n", version);
    }
    config_.gate = config.gate;
    ++sequence_;
  }
  [[nodiscard]] uint64_t sequence() const override { return sequence_; }
  bool HasConverged(uint64_t /*sequence*/) override { return true; }

 private:
  GateCounts& gate_counts_;
  RoutingConfig config_;
  uint64_t sequence_ = 0;
};

class DelayHookRunner final : public HookRunner {
 public:
  DelayHookRunner(Loop& loop, Duration delay) : loop_(loop), delay_(delay) {}

  Subscription Run(const HookCall& /*call*/, std::function<void(HookResult)> done) override {
    return loop_.RunAfter(delay_, [callback = std::move(done)] { callback({}); });
  }

 private:
  Loop& loop_;
  const Duration delay_;
};

}  // namespace

Platform MakeStubPlatform(Loop& loop, DatagramTransport& transport, GateCounts& gate_counts,
                          const std::string& node_id, Duration hook_duration) {
  return {GenerateRandomId(),
          node_id,
          GenerateRandomId(),
          &transport,
          [&gate_counts](const Task&) { return std::make_unique<StubDataPlane>(gate_counts); },
          [&loop](const std::string&) { return std::make_unique<StubStore>(loop); },
          [&loop, hook_duration](const std::string&) {
            return std::make_unique<DelayHookRunner>(loop, hook_duration);
          }};
}

}  // namespace lockstep::bench
