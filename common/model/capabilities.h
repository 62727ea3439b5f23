// The features that an agent must implement before a dataset may use them. Pure.
//
// Each agent lists its capabilities in its presence record. To add one, extend the enum and the
// table in capabilities.cc; docs/internals.md says when that is necessary.
#pragma once

#include <bitset>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace lockstep {

struct Dataset;
struct Spec;

enum class Capability {
  kCutStreams,
  kExclusiveLock,
  kGrpc,
  kHotSwap,
  kObserveGate,
  kQueueOrder,
  // Version 0.1 has those above, and does not list them.
  kUnknownFields,  // Keeps the fields that it does not know when it rewrites a record.
  kAbortGrace,
  kSourceOptions,  // Implements an Artifact's symlink, subdirectory and Apple metadata options.
  kVerifyDataOnRetry,
  kCount,
};

class Capabilities {
 public:
  static Capabilities ForThisProgram();
  static Capabilities ForFirstRelease();

  // Ignores the names that this program does not know.
  static Capabilities FromNames(const std::set<std::string>& names);

  [[nodiscard]] std::set<std::string> GetNames() const;
  [[nodiscard]] bool Contains(Capability capability) const {
    return bits_.test(static_cast<size_t>(capability));
  }
  bool operator==(const Capabilities&) const = default;

 private:
  std::bitset<static_cast<size_t>(Capability::kCount)> bits_;
};

// The names of the capabilities that the settings in `spec` need.
std::set<std::string> GetRequiredCapabilities(const Spec& spec);

struct UnsupportedSetting {
  std::string reason;
  std::vector<std::string> agents;  // Their ids.
};

// The ids of the connected agents and gateways without `capability`.
std::vector<std::string> FindAgentsLacking(const Dataset& dataset, Capability capability);

// The first setting in `spec` that an agent or gateway connected to `dataset` lacks.
std::optional<UnsupportedSetting> FindUnsupportedSetting(const Dataset& dataset, const Spec& spec);

// Whether a default that needs `capability` may take effect. A node whose agent is disconnected
// may run any version, so the default also waits until that node returns or counts as lost.
bool IsSupportedByAllAgents(const Dataset& dataset, Capability capability);

}  // namespace lockstep
