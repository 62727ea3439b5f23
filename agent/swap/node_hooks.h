// The hooks that an agent runs around a swap, and their settings. NodeHooks runs one dataset's
// hooks with their LOCKSTEP_* variables. It borrows the `HookRunner`; use it on the agent's loop
// only.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>

#include "common/runtime/coroutine.h"
#include "common/runtime/hook_runner.h"
#include "common/runtime/log.h"

namespace lockstep {

// kMemory is built in: it passes if a second version fits in memory.
enum class Hook { kFetch, kVerify, kDrain, kReload, kHealth, kUndrain, kLoad, kUnload, kMemory };

inline std::string_view GetHookName(Hook hook) {
  return std::array{"fetch",   "verify", "drain",  "reload", "health",
                    "undrain", "load",   "unload", "memory"}
      .at(static_cast<size_t>(hook));
}

// Replaced by the version in `health_expect`.
inline constexpr std::string_view kVersionPlaceholder = "{version}";

struct HookSettings {
  std::map<Hook, std::string> actions;  // Each a shell command or an HTTP URL.
  Duration timeout = std::chrono::minutes(5);
  Duration health_timeout = std::chrono::minutes(1);
  std::string health_expect;  // Required health output. Empty, or has kVersionPlaceholder once.
  std::optional<Duration> health_interval = std::chrono::seconds(5);  // nullopt is "off".
  // For how long `health` must keep passing after a reload. ReadConfig chooses the default.
  std::optional<Duration> settle_time;
  // With --exec, the reload, load and unload hooks start and stop processes.
  bool runs_processes = false;
};

struct NodeName {
  std::string dataset;
  std::string service;
  std::string node;

  // As in "index a/a1".
  [[nodiscard]] std::string label() const;
  [[nodiscard]] log::Subject MakeLogSubject(std::string version) const;
};

class NodeHooks {
 public:
  struct HookContext {
    std::string version;
    std::string previous_version;
    std::string data_path;
    std::string source;           // Only for the fetch hook.
    bool expects_version = true;  // Only for the health hook: health_expect applies.
    bool operator==(const HookContext&) const = default;
  };

  // `wake` is called when a hook ends. It must defer its work, so that the result is handled first.
  NodeHooks(HookRunner& runner, NodeName name, HookSettings settings, Task wake)
      : runner_(runner),
        name_(std::move(name)),
        settings_(std::move(settings)),
        wake_(std::move(wake)) {}

  // If `hook` is not configured, succeeds without suspending.
  Coroutine<HookResult> CallHook(Hook hook, HookContext context, Duration timeout);

  [[nodiscard]] bool HasHook(Hook hook) const { return settings_.actions.contains(hook); }
  [[nodiscard]] const HookSettings& settings() const { return settings_; }
  [[nodiscard]] const NodeName& name() const { return name_; }

 private:
  HookRunner& runner_;
  const NodeName name_;
  const HookSettings settings_;
  const Task wake_;
};

}  // namespace lockstep
