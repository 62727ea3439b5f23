#include "agent/node_agent.h"

#include "common/storage/transaction.h"

namespace lockstep {

NodeAgent::NodeAgent(const AgentContext& context, const AgentIdentity& identity,
                     std::unique_ptr<Store> store, std::unique_ptr<HookRunner> runner,
                     const HookSettings& hooks)
    : context_(context),
      name_(identity.name),
      store_(std::move(store)),
      runner_(std::move(runner)),
      swapper_(context.loop, *store_, *runner_, context.publisher, name_, hooks, context.wake),
      registration_(context, identity,
                    {.role = {/*is_gateway=*/false, name_.service, identity.calls},
                     .presence_path = GetNodePath(paths::kPresence),
                     .caller_id = MakeNodeId(name_.service, name_.node),
                     .needs_all_pages = identity.has_multiple_datasets,
                     .get_logged_version = [this] { return swapper_.local().version; }}),
      mirror_(registration_.mirror()),
      lock_(context.loop, context.client, mirror_, name_, context.wake),
      statistics_(context.loop, context.client, context.request_monitor, name_),
      target_statistics_(context.loop, context.client, context.request_monitor,
                         {name_.dataset, name_.service, name_.node + kTargetReportSuffix}) {
  // The rollouts and the node record contain the target and the slot, so the plain-text znodes for
  // those need no watch.
  for (const auto root : {paths::kNodes, paths::kVersionLabels})
    mirror_.znodes().Subscribe(GetNodePath(root), 0);
}

void NodeAgent::ReadFromMirror() {
  if (!registration_.ReadSpec()) return;
  SubscribeToRelease();
  if (!registration_.SubscribeToRoutePages(FindRecord()) || !CheckMembership() ||
      !registration_.CheckNameOwnership() || !HasJoined())
    return;
  const Spec& spec = registration_.spec();
  context_.publisher.SetField(name_.dataset, &DatasetRoutes::protocol,
                              spec.services.at(name_.service).protocol);
  registration_.UpdateLocalRoutes(
      FindRecord(),
      IsAheadOfZooKeeper()
          ? "the local epoch exceeds ZooKeeper's; keeping this version until the next rollout"
          : "joined");
  UpdateStatisticsReporter();
  if (!IsAheadOfZooKeeper()) return ForwardAssignment();
  lock_.UpdateContention(spec, {});
  const LocalState& local = swapper_.local();
  if (ClearStaleAssignment(*FindRecord(), local).drained && !local.version.empty())
    ForwardAssignment();
}

void NodeAgent::SubscribeToRelease() {
  const Dataset& dataset = registration_.dataset();
  target_ = dataset.GetTarget(name_.service);
  // Any agent can write this node's record, so the record alone must not select a version.
  if (const std::string fallback = dataset.rollouts.GetFallbackVersion();
      !fallback.empty() && FindRecord() && FindRecord()->fallback_version == fallback) {
    target_ = fallback;
  }
  const LocalState& local = swapper_.local();
  // A rollback does not wait for the repair of the version that it replaces.
  const bool is_rollback = dataset.rollouts.is_rolling_back();
  if (!target_.empty() && !is_rollback && FindRecord() && swapper_.IsRepairDue(*FindRecord()))
    target_ = local.version;
  const std::string& release = target_.empty() && local.adopted_artifact ? local.version : target_;
  if (release == subscribed_release_) return;
  mirror_.znodes().Unsubscribe(
      paths::BuildPath(paths::kReleases, name_.dataset, subscribed_release_));
  subscribed_release_ = release;
  if (!release.empty())
    mirror_.znodes().Subscribe(paths::BuildPath(paths::kReleases, name_.dataset, release), 0);
}

// Returns false until the release of the node's own version has been read. Nothing is reported
// before that, so another fleet's data never appears in the routes.
bool NodeAgent::CheckMembership() {
  if (is_membership_checked_) return true;
  const std::string version = swapper_.local().version;
  const std::string path = paths::BuildPath(paths::kReleases, name_.dataset, version);
  if (!version.empty()) mirror_.znodes().Subscribe(path, 0);
  if (!mirror_.znodes().is_synchronized()) return false;
  swapper_.ApplyMembership(GetMembership(registration_.dataset(), name_.service, FindRecord(),
                                         registration_.identity().data_directory_id,
                                         swapper_.local()));
  if (!version.empty() && version != subscribed_release_) mirror_.znodes().Unsubscribe(path);
  is_membership_checked_ = true;
  return true;
}

void NodeAgent::ForwardAssignment() {
  const Dataset& dataset = registration_.dataset();
  const Spec& spec = registration_.spec();
  const bool rollback = dataset.rollouts.is_rolling_back();
  const Duration abort_grace = GetAbortGrace(spec, rollback);
  Assignment assignment{
      .record = *FindRecord(),
      .target = target_,
      .drain_timeout = spec.drain_timeout,
      .drain_delay =
          registration_.identity().has_load_balancer ? spec.drain_delay : Duration::zero(),
      .abort_streams = spec.cut_streams,
      .rollout_id = dataset.rollouts.active ? dataset.rollouts.active->id : "",
      .fetch_timeout = spec.fetch_timeout,
      .needs_fetch_permit = spec.max_fetching.has_value(),
      .retention = GetRetentionPolicy(dataset.rollouts, spec.kept_version_count, target_),
      .epoch = dataset.rollouts.epoch,
      .abort_grace = abort_grace,
      .abort_grace_reduction = GetAbortGrace(spec) - abort_grace,
      .fleet_id = dataset.rollouts.fleet_id,
      .is_blue_green = GetSwapMode(spec, name_.service) == SwapMode::kBlueGreen};
  if (IsAheadOfZooKeeper()) {
    // ZooKeeper's target is stale, so only a drain request is forwarded.
    assignment.record = ClearStaleAssignment(assignment.record, swapper_.local());
    assignment.target = swapper_.local().version;
    assignment.rollout_id.clear();
    assignment.retention = {};
  } else {
    if (const Artifact* artifact = FindArtifact(dataset, target_, name_.service))
      assignment.artifact = *artifact;
    lock_.UpdateContention(spec, assignment.record);
    if (const auto weights = dataset.rollouts.gate_weights.find(name_.service);
        weights != dataset.rollouts.gate_weights.end())
      assignment.gate_weights = weights->second;
    context_.publisher.SetField(name_.dataset, &DatasetRoutes::gate_weights,
                                assignment.gate_weights);
  }
  swapper_.SetAssignment(std::move(assignment), std::exchange(has_reported_failure_, false));
}

void NodeAgent::UpdateStatisticsReporter() {
  const Dataset& dataset = registration_.dataset();
  const NodeRecord& record = *FindRecord();
  std::string version;
  std::string second_version;
  if (record.sampled && dataset.IsBeingAnalyzed()) {
    // Counting starts before the gate opens, so that it includes the first requests.
    version = record.has_in_place_slot() ? record.slot->version : record.version;
    second_version =
        record.slot && !record.has_in_place_slot() ? record.slot->version : record.standby.version;
    const std::string target = dataset.rollouts.target();
    if (version == target && !second_version.empty()) std::swap(version, second_version);
    if (second_version != target) second_version.clear();
  }
  const auto set_subject = [&](StatisticsReporter& reporter, const std::string& reported_version) {
    if (reported_version.empty()) return reporter.SetReportedVersion("", "", {});
    reporter.SetReportedVersion(dataset.rollouts.active.value().id, reported_version,
                                dataset.spec->analysis.value().warm_up);
  };
  set_subject(statistics_, version);
  set_subject(target_statistics_, second_version);
}

void NodeAgent::Advance() {
  if (registration_.spec().queue_order && registration_.has_ever_joined() && !embedded_leader_) {
    const ElectionOptions options{name_.node, MakeNodeId(name_.service, name_.node), name_.dataset};
    embedded_leader_ = std::make_unique<Leader>(context_.loop, context_.client, options);
  }
  swapper_.Advance();
}

void NodeAgent::WriteChanges() {
  if (!registration_.can_write()) return;
  std::vector<zk::Op> ops;
  if (is_closed()) {
    AddDeregistrationOps(ops);
    is_deregistered_ = ops.empty();
  } else {
    Presence presence;
    presence.fetch = swapper_.fetch_status();
    if (const PeerExchange* const exchange = store_->peer_exchange())
      presence.peer_offer = exchange->GetOffer();
    registration_.AddPresenceOps(std::move(presence), ops);
    AddReportOps(ops);
    AddAdoptedArtifactOp(ops);
  }
  const bool includes_failure = swapper_.progress().failure.has_value();
  registration_.Commit(std::move(ops), [this, includes_failure](const zk::Reply& reply) {
    has_reported_failure_ = includes_failure && reply.ok();
    return HandleWriteReply(reply);
  });
}

void NodeAgent::AddReportOps(std::vector<zk::Op>& ops) {
  const NodeRecord stored = FindRecord() ? *FindRecord() : NodeRecord();
  const AgentIdentity& identity = registration_.identity();
  const ReportInput input{.stored = stored,
                          .local = swapper_.local(),
                          .progress = swapper_.progress(),
                          .address = identity.address,
                          .zone = identity.zone,
                          .data_directory_id = identity.data_directory_id,
                          .counts_requests = context_.publisher.data_plane().CountsRequests(),
                          .holds_lock = lock_.is_held(),
                          .has_joined = HasJoined(),
                          .is_ahead_of_zookeeper = IsAheadOfZooKeeper()};
  NodeRecord report = BuildReport(input);
  if (report == stored && HasJoined()) lock_.AddSlotClaimOps(report, ops);
  if (report.failure && !stored.failure) lock_.AddQuotaResetOp(ops);
  const NodeRecord record = AddEpochAndTimes(std::move(report), input);

  // Joining always writes the record, so that a decision based on the node's absence conflicts.
  if (record != stored || !HasJoined())
    ops.push_back(mirror_.MakePutOp(GetNodePath(paths::kNodes), Encode(record)));
  const zk::Znode* data_znode = mirror_.znodes().Find(GetNodePath(paths::kVersionLabels));
  if (!data_znode || data_znode->data != record.version) {
    ops.push_back(mirror_.MakePutOp(GetNodePath(paths::kVersionLabels), record.version));
  }
  if (stored.slot && !record.slot) AddSlotRemovalOp(ops);
}

void NodeAgent::AddSlotRemovalOp(std::vector<zk::Op>& ops) const {
  if (!is_slot_znode_missing_) ops.push_back(zk::Op::Delete(GetNodePath(paths::kUpdating)));
}

// The first node of each service to adopt a version publishes it, so that it can be rolled back to.
void NodeAgent::AddAdoptedArtifactOp(std::vector<zk::Op>& ops) const {
  const LocalState& local = swapper_.local();
  if (!local.adopted_artifact || !target_.empty()) return;
  const Dataset& dataset = registration_.dataset();
  const std::string path = paths::BuildPath(paths::kReleases, name_.dataset, local.version);
  if (dataset.corrupt_znodes.contains(path)) return;
  // A service that is added later may not write the release, and joins without an artifact in it.
  if (is_release_write_denied_ && !dataset.rollouts.target().empty()) return;
  Release release =
      dataset.releases.contains(local.version) ? dataset.releases.at(local.version) : Release();
  if (release.artifacts.emplace(name_.service, *local.adopted_artifact).second) {
    ops.push_back(mirror_.MakePutOp(path, Encode(release)));
  }
}

void NodeAgent::AddDeregistrationOps(std::vector<zk::Op>& ops) {
  if (!HasJoined()) return;
  // The new data may be why the node is leaving, so keep the record for the leader's failure count.
  const std::optional<Rollout>& active = registration_.dataset().rollouts.active;
  if (active && !active->rollback) return AddReportOps(ops);
  if (active && FindRecord()->failure) return;
  Transaction removal(mirror_);
  removal.RemoveNode(name_.dataset, name_.service, name_.node);
  removal.DeleteIfUnchanged(GetNodePath(paths::kPresence));
  ops.append_range(std::move(removal).TakeOps());
  if (FindRecord()->slot) AddSlotRemovalOp(ops);
}

std::string NodeAgent::HandleWriteReply(const zk::Reply& reply) {
  is_slot_znode_missing_ =
      reply.code == zk::Code::kNoNode && reply.path == GetNodePath(paths::kUpdating);
  // Lock holders race for the slot quota. Losing that race is not counted as a failure.
  if (reply.code == zk::Code::kBadVersion && reply.path.starts_with(paths::kSlotQuotas)) return "";
  if (reply.code != zk::Code::kDenied || !reply.path.starts_with(paths::kReleases))
    return DescribeWriteFailure(reply);
  is_release_write_denied_ = true;
  return fmt::format("waiting for the operator to run `lockstep access adopt {} {}`", name_.dataset,
                     swapper_.local().version);
}

void NodeAgent::Leave() {
  // One withdraw_timeout for the callers to drain, if this node is their last callee, and one for
  // them to stop sending.
  swapper_.Leave(registration_.identity().address.empty()
                     ? Duration::zero()
                     : 2 * registration_.spec().withdraw_timeout);
}

Readiness NodeAgent::GetReadiness() const {
  if (!context_.publisher.data_plane().routing_config().gate.open) return Readiness::kNotReady;
  if (swapper_.is_ready()) return Readiness::kReady;
  // A dataset that is closed while the gate is open is in its first rollout.
  return swapper_.local().is_open() ? Readiness::kNotReady : Readiness::kIgnored;
}

const NodeRecord* NodeAgent::FindRecord() const {
  const auto& nodes = registration_.dataset().service(name_.service).nodes;
  const auto found = nodes.find(name_.node);
  return found == nodes.end() ? nullptr : &found->second;
}

bool NodeAgent::IsAheadOfZooKeeper() const {
  return swapper_.local().epoch > registration_.dataset().rollouts.epoch;
}

std::string NodeAgent::GetNodePath(std::string_view root) const {
  return paths::BuildPath(root, name_.dataset, name_.service, name_.node);
}

}  // namespace lockstep
