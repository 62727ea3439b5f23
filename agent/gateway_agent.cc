#include "agent/gateway_agent.h"

#include <algorithm>

#include "common/storage/paths.h"

namespace lockstep {

GatewayAgent::GatewayAgent(const AgentContext& context, const AgentIdentity& identity)
    : context_(context),
      registration_(context, identity,
                    {.role = {/*is_gateway=*/true, identity.name.service, identity.calls},
                     .presence_path = paths::BuildPath(paths::kGateways, identity.name.dataset,
                                                       identity.name.node),
                     .caller_id = MakeGatewayId(identity.name.node),
                     .needs_all_pages = true}) {
  registration_.mirror().znodes().Subscribe(paths::BuildPath(paths::kSplits, identity.name.dataset),
                                            0);
}

void GatewayAgent::ReadFromMirror() {
  if (registration_.ReadSpec() && registration_.SubscribeToRoutePages(/*record=*/nullptr) &&
      registration_.CheckNameOwnership() && registration_.OwnsPresenceZnode())
    registration_.UpdateLocalRoutes(/*record=*/nullptr, "joined");
}

void GatewayAgent::WriteChanges() {
  if (!registration_.can_write()) return;
  Presence presence;
  if (!has_drain_delay_elapsed_) presence.calls = registration_.callees();
  std::vector<zk::Op> ops;
  registration_.AddPresenceOps(std::move(presence), ops);
  registration_.Commit(std::move(ops), DescribeWriteFailure);
}

void GatewayAgent::Leave() {
  is_leaving_ = true;
  const Duration delay = registration_.identity().has_load_balancer
                             ? registration_.spec().drain_delay
                             : Duration::zero();
  leave_timer_ = context_.loop.RunAfter(delay, [this] {
    has_drain_delay_elapsed_ = true;
    context_.wake();
    // Rollouts wait for a gateway that disappears without notice. This delay lets the
    // coordinator see that it no longer calls any service.
    leave_timer_ = context_.loop.RunAfter(Duration(250), [this] { is_deregistered_ = true; });
  });
}

Readiness GatewayAgent::GetReadiness() const {
  if (is_leaving_) return Readiness::kNotReady;
  if (!context_.publisher.data_plane().routing_config().shares.empty()) return Readiness::kReady;
  // The dataset has no capacity, but the services that the gateway routes to may still answer.
  const auto is_available = [&](const std::string& name) {
    return registration_.dataset().split.available_services.contains(name);
  };
  const std::vector<std::string>& callees = registration_.callees();
  return !callees.empty() && std::ranges::all_of(callees, is_available) ? Readiness::kReady
                                                                        : Readiness::kIgnored;
}

}  // namespace lockstep
