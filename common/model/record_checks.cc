#include "common/model/record_checks.h"

#include <algorithm>
#include <cctype>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/model/route_codec.h"
#include "common/routing/names.h"

namespace lockstep {
namespace {

// A fetch hook passes `source` to another program, which must not parse it as an option.
void CheckSource(const std::string& source) {
  const size_t scheme = source.find("://");
  const bool url = scheme != std::string::npos && IsValidVersion(source.substr(0, scheme)) &&
                   source.find(':') == scheme;
  if (source.find('\0') != std::string::npos || !(url || source.starts_with('/'))) {
    ThrowInvalidInput("the source {} is neither a full path nor a URL", Quote(source));
  }
}

// Callers send `token` to `address`, where another server might interpret a line as a command.
void CheckAckEndpoint(const AckEndpoint& endpoint) {
  if (!endpoint.address.empty()) ParseAddress(endpoint.address);
  const auto is_token_character = [](unsigned char c) {
    return std::isalnum(c) || c == '.' || c == '_' || c == '-';
  };
  if (!std::ranges::all_of(endpoint.token, is_token_character))
    ThrowInvalidInput("inbox.token: expected only letters, digits, '.', '_' and '-'");
}

// The upper bound ensures that later additions to `counter` cannot overflow.
void CheckCounter(int64_t counter) {
  if (counter < 0 || counter > int64_t{1} << 53) ThrowInvalidInput("{} is out of range", counter);
}

}  // namespace

void CheckRecord(const Spec& spec) {
  CheckDatasetName(spec.dataset);
  ValidateSpec(spec);
}

void CheckRecord(const Release& release) {
  for (const auto& [service, artifact] : release.artifacts) {
    if (!artifact.source.empty()) CheckSource(artifact.source);
    const auto is_unsafe = [](const std::string& name) {
      return name.empty() || name == ".." || name.contains('\0');
    };
    if (!artifact.subdirectory.empty() &&
        std::ranges::any_of(Split(artifact.subdirectory, '/'), is_unsafe)) {
      ThrowInvalidInput("{} is not a valid subdirectory", Quote(artifact.subdirectory));
    }
  }
}

void CheckRecord(const Presence& presence) { CheckAckEndpoint(presence.ack_endpoint); }

void CheckRecord(const Rollouts& rollouts) {
  CheckCounter(rollouts.epoch);
  for (const std::string& version : rollouts.good_versions) CheckVersion(version);
  for (const auto& [service, weights] : rollouts.gate_weights) {
    for (const auto& [version, weight] : weights) {
      if (weight < 0 || weight > 1)
        ThrowInvalidInput("gate_weights: expected a number from 0 to 1, got {}", weight);
    }
  }
  if (!rollouts.updated_version.empty()) CheckVersion(rollouts.updated_version);
  for (const auto* rollout : {&rollouts.active, &rollouts.waiting}) {
    if (!*rollout) continue;
    CheckName("rollout", (*rollout)->id);
    CheckVersion((*rollout)->version);
    CheckCounter((*rollout)->epoch);
    if (!(*rollout)->fallback_version.empty()) CheckVersion((*rollout)->fallback_version);
  }
}

void CheckRecord(const History& history) {
  for (const Event& event : history.events) {
    if (event.result) CheckName("rollout", event.rollout);
    if (!event.version.empty()) CheckVersion(event.version);
  }
}

void CheckRecord(const NodeRecord& node) {
  CheckCounter(node.epoch);
  if (!node.address.empty()) ParseAddress(node.address);
  if (!node.version.empty()) CheckVersion(node.version);
  if (!node.fallback_version.empty()) CheckVersion(node.fallback_version);
  if (node.standby != Standby()) CheckVersion(node.standby.version);
  if (!node.allowed_standby.empty()) CheckVersion(node.allowed_standby);
  if (node.slot) CheckVersion(node.slot->version);
  if (node.withdrawal) CheckCounter(node.withdrawal->round);
}

void CheckRecord(const SlotQuota& quota) {
  if (quota.remaining_count > 0) CheckVersion(quota.version);
}

void CheckRecord(const RoutePage& page) {
  for (const auto& [node, route] : page.nodes) {
    CheckName("node", node);
    ParseAddress(route.address);
    if (!route.version.empty()) CheckVersion(route.version);
    if (!route.standby_version.empty()) CheckVersion(route.standby_version);
  }
}

void CheckRecord(const RoutesHeader& header) {
  const AckRound& round = header.round;
  CheckPageStates(header.overlay);
  for (const OverlayEntry& entry : header.overlay.state_table) {
    if (!entry.version.empty()) CheckVersion(entry.version);
    if (!entry.standby_version.empty()) CheckVersion(entry.standby_version);
  }
  CheckCounter(round.number);
  CheckAckEndpoint(round.ack_endpoint);
  const auto [page_count, subscribed_page_count] = round.paging;
  if (subscribed_page_count < 1 || subscribed_page_count > page_count || page_count > kMaxPages)
    ThrowInvalidInput("paging: expected 1 <= reach <= pages <= {}, got {} and {}", kMaxPages,
                      subscribed_page_count, page_count);
}

void CheckRecord(const TrafficSplit& split) {
  for (const auto& [version, share] : split.shares) CheckVersion(version);
  for (const auto& [version, share] : split.capacity_shares) CheckVersion(version);
  if (split.limit) CheckVersion(split.limit->version);
}

}  // namespace lockstep
