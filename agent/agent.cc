#include "agent/agent.h"

#include <algorithm>

#include "agent/gateway_agent.h"
#include "agent/node_agent.h"
#include "common/base/text.h"
#include "common/runtime/log.h"
#include "common/storage/paths.h"

namespace lockstep {

Agent::Agent(Loop& loop, zk::Client& client, const AgentConfig& config, const Platform& platform)
    : loop_(loop),
      client_(client),
      wakeup_(loop, [this] { RunReconcilePass(); }),
      data_plane_(platform.make_data_plane([this] { wakeup_.Schedule(); })),
      publisher_(*data_plane_),
      request_monitor_(loop, *data_plane_) {
  const AgentContext context{loop,
                             client,
                             publisher_,
                             *platform.transport,
                             request_monitor_,
                             [this] { wakeup_.Schedule(); }};
  for (const auto& [dataset, settings] : config.datasets) {
    const AgentIdentity identity{NodeName{dataset, config.service, config.node},
                                 config.address,
                                 platform.data_directory_id,
                                 platform.location,
                                 platform.ack_token_prefix + dataset,
                                 GetKeys(config.proxy.calls),
                                 config.http.has_value(),
                                 config.zone,
                                 config.datasets.size() > 1};
    if (config.gateway) {
      agents_.push_back(std::make_unique<GatewayAgent>(context, identity));
      continue;
    }
    // Must precede make_runner(), whose hook directory is inside the store's directory.
    std::unique_ptr<Store> store = platform.make_store(dataset);
    auto node = std::make_unique<NodeAgent>(context, identity, std::move(store),
                                            platform.make_runner(dataset), settings.hooks);
    swappers_.push_back(&node->swapper());
    agents_.push_back(std::move(node));
  }
  wakeup_.Schedule();
}

bool Agent::is_ready() const {
  return std::ranges::contains(agents_, Readiness::kReady, &DatasetAgent::GetReadiness) &&
         !std::ranges::contains(agents_, Readiness::kNotReady, &DatasetAgent::GetReadiness);
}

bool Agent::HasJoined() const {
  return std::ranges::any_of(
      agents_, [](const auto& agent) { return agent->registration().has_ever_joined(); });
}

Duration Agent::GetDrainTimeout() const {
  Duration max_timeout{};
  for (const auto& agent : agents_)
    max_timeout = std::max(max_timeout, agent->registration().spec().drain_timeout);
  return max_timeout;
}

void Agent::DetectDeletion() {
  for (Swapper* swapper : swappers_) swapper->DetectDeletion();
  if (!data_plane_->DetectDeletion()) return;
  publisher_.MarkStale();
  wakeup_.Schedule();
}

void Agent::Leave() {
  for (const auto& agent : agents_) agent->Leave();
  wakeup_.Schedule();
}

bool Agent::is_closed() const { return std::ranges::all_of(agents_, &DatasetAgent::is_closed); }

bool Agent::is_deregistered() const {
  return std::ranges::all_of(agents_, &DatasetAgent::is_deregistered);
}

void Agent::RunReconcilePass() {
  for (const auto& agent : agents_) agent->ReadFromMirror();
  for (const auto& agent : agents_) agent->Advance();
  // Also before the first Publish(), which may start a proxy that takes over /ready.
  if (!has_started_) data_plane_->SetReady(is_ready());
  try {
    publisher_.Publish();
    last_error_.clear();
  } catch (const std::exception& error) {
    if (last_error_ != error.what()) log::Warn("{}", last_error_ = error.what());
    retry_timer_ = loop_.RunAfter(std::chrono::seconds(1), [this] { wakeup_.Schedule(); });
  }
  data_plane_->SetReady(is_ready());
  UpdateDrainTimeout();
  // A node whose proxy cannot start must not join, because it would count as down.
  // Sequence 0 precedes every config, so this tests only whether the data plane has started.
  has_started_ = has_started_ || data_plane_->HasConverged(0);
  if (!has_started_) return;
  for (const auto& agent : agents_) agent->WriteChanges();
}

void Agent::UpdateDrainTimeout() {
  if (!data_plane_->NeedsDrainTimeout()) return spec_mirror_.reset();
  if (!spec_mirror_)
    spec_mirror_ = std::make_unique<FleetMirror>(client_, [this] { wakeup_.Schedule(); });
  std::optional<Duration> max_timeout;
  for (const auto& agent : agents_) {
    const std::string& dataset = agent->registration().identity().name.dataset;
    spec_mirror_->znodes().Subscribe(paths::BuildPath(paths::kSpecs, dataset), 0);
    if (const auto& spec = spec_mirror_->dataset(dataset).spec)
      max_timeout = std::max(max_timeout.value_or(Duration::zero()), spec->drain_timeout);
  }
  if (max_timeout && spec_mirror_->znodes().is_synchronized())
    data_plane_->SetDrainTimeout(*max_timeout);
}

}  // namespace lockstep
