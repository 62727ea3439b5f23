#include "common/model/capabilities.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/model/dataset.h"

namespace lockstep {
namespace {

struct CapabilityInfo {
  const char* name;  // As stored.
  // The spec's setting that needs it, as the user writes it. Both are null if there is none.
  const char* setting = nullptr;
  bool (*is_required_by)(const Spec&) = nullptr;
};

bool UsesGrpc(const Spec& spec) {
  return std::ranges::contains(spec.services | std::views::values, Protocol::kGrpc,
                               &ServiceSpec::protocol);
}

// In the order of the enum.
constexpr auto kCapabilityTable = std::to_array<CapabilityInfo>({
    {"cut_streams", R"("cut_streams": true)", [](const Spec& spec) { return spec.cut_streams; }},
    {"exclusive_lock", R"("lock": "exclusive")",
     [](const Spec& spec) { return spec.exclusive_lock; }},
    {"grpc", R"("protocol": "grpc")", UsesGrpc},
    {"hot_swap", R"("swap": "hot")",
     [](const Spec& spec) { return spec.swap_mode == SwapMode::kHot; }},
    {"observe_gate", R"("gate": "observe")", [](const Spec& spec) { return spec.observe_only; }},
    {"queue_order", R"("order": "queue")", [](const Spec& spec) { return spec.queue_order; }},
    {"unknown_fields"},
    {"abort_grace", R"("abort_grace")",
     [](const Spec& spec) { return spec.abort_grace.has_value(); }},
    {"source_options"},
    {"verify_request"},
    {"blue_green", R"("swap": "blue-green")", HasBlueGreenService},
});
static_assert(kCapabilityTable.size() == static_cast<size_t>(Capability::kCount));

}  // namespace

std::vector<std::string> FindAgentsLacking(const Dataset& dataset, Capability capability) {
  std::vector<std::string> ids;
  for (const auto& [service, state] : dataset.services) {
    for (const auto& [node, presence] : state.present) {
      if (!presence.capabilities.Contains(capability)) ids.push_back(MakeNodeId(service, node));
    }
  }
  for (const auto& [gateway, presence] : dataset.gateways) {
    if (!presence.capabilities.Contains(capability)) ids.push_back(MakeGatewayId(gateway));
  }
  return ids;
}

Capabilities Capabilities::ForThisProgram() {
  Capabilities capabilities;
  capabilities.bits_.set();
  return capabilities;
}

Capabilities Capabilities::ForFirstRelease() {
  Capabilities capabilities;
  capabilities.bits_ = (1U << static_cast<unsigned>(Capability::kUnknownFields)) - 1;
  return capabilities;
}

Capabilities Capabilities::FromNames(const std::set<std::string>& names) {
  Capabilities capabilities;
  for (const auto [index, info] : std::views::enumerate(kCapabilityTable)) {
    capabilities.bits_[index] = names.contains(info.name);
  }
  return capabilities;
}

std::set<std::string> Capabilities::GetNames() const {
  std::set<std::string> names;
  for (const auto [index, info] : std::views::enumerate(kCapabilityTable)) {
    if (bits_[index]) names.insert(info.name);
  }
  return names;
}

std::set<std::string> GetRequiredCapabilities(const Spec& spec) {
  std::set<std::string> names;
  for (const CapabilityInfo& info : kCapabilityTable) {
    if (info.is_required_by && info.is_required_by(spec)) names.insert(info.name);
  }
  return names;
}

std::optional<UnsupportedSetting> FindUnsupportedSetting(const Dataset& dataset, const Spec& spec) {
  for (const auto [index, info] : std::views::enumerate(kCapabilityTable)) {
    if (!info.is_required_by || !info.is_required_by(spec)) continue;
    const auto ids = FindAgentsLacking(dataset, static_cast<Capability>(index));
    if (ids.empty()) continue;
    return UnsupportedSetting{fmt::format("{} needs the capability {}", info.setting, info.name),
                              ids};
  }
  return std::nullopt;
}

bool IsSupportedByAllAgents(const Dataset& dataset, Capability capability) {
  const auto is_disconnected = [](const NodeRecord& node, bool present) {
    return !present && !node.lost;
  };
  return FindAgentsLacking(dataset, capability).empty() &&
         dataset.FindNodes(is_disconnected).empty();
}

}  // namespace lockstep
