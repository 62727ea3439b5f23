#include "agent/membership/registration.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/routing/names.h"
#include "common/runtime/log.h"
#include "common/storage/paths.h"

namespace lockstep {
namespace {

// Longer than ZooKeeper's default maxSessionTimeout of 40 seconds.
constexpr Duration kOldSessionTimeout = std::chrono::minutes(1);

}  // namespace

std::string DescribeWriteFailure(const zk::Reply& reply) {
  if (reply.ok()) return "";
  return fmt::format("waiting: cannot write {}: {}", reply.path, zk::DescribeCode(reply.code));
}

Registration::Registration(const AgentContext& context, AgentIdentity identity, Options options)
    : context_(context),
      identity_(std::move(identity)),
      options_(std::move(options)),
      mirror_(context.client, context.wake),
      route_subscriber_(context.loop, mirror_, context.publisher, context.transport,
                        identity_.name.dataset, options_.caller_id, options_.needs_all_pages,
                        context.wake),
      collector_(context.loop, context.transport, identity_.token, context.wake),
      events_(context.client.Subscribe([this](zk::Event event) {
        if (event != zk::Event::kExpired) return;
        route_subscriber_.ResetAcks();
        collector_.Reset();
      })) {
  for (const auto root : {paths::kSpecs, paths::kRollouts})
    mirror_.znodes().Subscribe(paths::BuildPath(root, identity_.name.dataset), 0);
  mirror_.znodes().Subscribe(options_.presence_path, 0);
}

bool Registration::ReadSpec() {
  can_write_ = false;
  if (is_writing_ || !mirror_.znodes().is_synchronized()) return false;
  // While joining is blocked, the service keeps its data and routes.
  const auto& denied = mirror_.znodes().unreadable();
  const std::string blocker =
      denied.empty() ? DescribeJoinBlocker(dataset(), identity_.name.dataset, options_.role)
                     : "waiting: permission denied to read znode " + *denied.begin();
  if (!blocker.empty()) {
    LogIfChanged(blocker);
  } else if (dataset().spec != spec_) {
    spec_ = *dataset().spec;
    SubscribeToCallees();
  }
  return blocker.empty();
}

void Registration::SubscribeToCallees() {
  const std::vector<std::string> callees =
      ListCallees(dataset(), options_.role,
                  GetKeys(context_.publisher.GetDatasetRoutes(identity_.name.dataset).callees));
  route_subscriber_.SubscribeToCallees(callees);
  for (const std::string& call : options_.role.calls) {
    if (std::ranges::contains(callees, call)) continue;
    log::Warn(identity_.name.MakeLogSubject(""), "this dataset gives --call {} no routes: {}", call,
              DescribeUnknownName("callee", call,
                                  options_.role.is_gateway ? GetKeys(spec_.services) : callees));
  }
}

bool Registration::SubscribeToRoutePages(const NodeRecord* record) {
  if (mirror_.znodes().is_synchronized()) route_subscriber_.UpdatePageSubscriptions(record);
  return mirror_.znodes().is_synchronized();
}

bool Registration::CheckNameOwnership() {
  const zk::Znode* znode = mirror_.znodes().Find(options_.presence_path);
  can_write_ = !znode || OwnsPresenceZnode();
  if (can_write_) {
    old_session_timer_ = nullptr;
    return true;
  }
  const auto other = Decode<Presence>(znode->data);
  const bool was_displaced = joined_session_ == context_.client.session_id();
  // The same directory id means this agent's earlier session, unless it displaced the current one.
  can_write_ = other.data_directory_id == identity_.data_directory_id && !was_displaced;
  if (can_write_) return true;
  // At the same host and path, the directory has been deleted or its disk replaced.
  if (other.location != identity_.location || was_displaced || is_session_wait_expired_) {
    ThrowInvalidInput(
        "{}: another agent has this name, on {}. Give this one its own --node; or, if that one "
        "has just died, start again once its ZooKeeper session has expired",
        identity_.name.label(), other.location);
  }
  if (!old_session_timer_) {
    old_session_timer_ = context_.loop.RunAfter(kOldSessionTimeout, [this] {
      is_session_wait_expired_ = true;
      context_.wake();
    });
  }
  LogIfChanged(
      "waiting for the ZooKeeper session of the agent that had the previous data directory to end");
  return false;
}

bool Registration::OwnsPresenceZnode() const {
  const zk::Znode* presence = mirror_.znodes().Find(options_.presence_path);
  return presence && presence->ephemeral_owner == context_.client.session_id();
}

void Registration::UpdateLocalRoutes(const NodeRecord* record, const std::string& status) {
  joined_session_ = context_.client.session_id();
  if (backoff_.failure_count() == 0) LogIfChanged(status);

  const std::string& name = identity_.name.dataset;
  RoutingPublisher& publisher = context_.publisher;
  publisher.SetField(name, &DatasetRoutes::has_callers,
                     dataset().HasCallers(identity_.name.service));
  publisher.SetField(name, &DatasetRoutes::observe_only, spec_.observe_only);
  publisher.SetField(name, &DatasetRoutes::has_stable_version,
                     !dataset().rollouts.stable().empty());
  route_subscriber_.UpdateRoutes(record);
  // Without this reset, every node's presence znode would eventually list all of its callers.
  const bool is_rollout_active = dataset().rollouts.active.has_value();
  if (std::exchange(is_rollout_active_, is_rollout_active) && !is_rollout_active &&
      !(record && record->withdrawal))
    collector_.Reset();
}

void Registration::AddPresenceOps(Presence presence, std::vector<zk::Op>& ops) {
  presence.data_directory_id = identity_.data_directory_id;
  presence.location = identity_.location;
  presence.acks = route_subscriber_.Acknowledge(spec_.withdraw_timeout);
  presence.ack_endpoint = collector_.endpoint();
  presence.unversioned_request_count = context_.publisher.data_plane().unversioned_request_count();
  if (std::exchange(batch_revision_, collector_.revision()) != collector_.revision() ||
      presence != presence_) {
    presence_ = presence;
    presence.ack_batch = collector_.batch();
    presence_text_ = Encode(presence);
  }
  const std::string& path = options_.presence_path;
  const zk::Znode* znode = mirror_.znodes().Find(path);
  if (!OwnsPresenceZnode()) {
    if (znode) ops.push_back(zk::Op::Delete(path, znode->version));
    ops.push_back(zk::Op::Create(path, presence_text_, zk::Op::Mode::kEphemeral));
  } else if (znode->data != presence_text_) {
    ops.push_back(zk::Op::Set(path, presence_text_, znode->version));
  }
}

void Registration::Commit(std::vector<zk::Op> ops, ReplyHandler on_reply) {
  if (ops.empty()) return;
  is_writing_ = true;
  std::vector<std::string> changed_paths;
  // Prefetches only while writes succeed: each read adds a watch, and a failed write fires none, so
  // watches would accumulate.
  for (const zk::Op& op : ops) {
    if (op.kind == zk::Op::Kind::kSet && backoff_.failure_count() == 0)
      changed_paths.push_back(op.path);
  }
  // Whatever the outcome, the next pass reads the stored state again and starts from it.
  auto on_written = [this, on_reply = std::move(on_reply)](const zk::Reply& reply) {
    const std::string failure_message = on_reply(reply);
    is_writing_ = false;
    if (backoff_.RecordResult(context_.loop, !failure_message.empty(), context_.wake))
      LogIfChanged(failure_message);
    context_.wake();
  };
  context_.client.Commit(std::move(ops), lifetime_.Guard(std::move(on_written)));
  for (const std::string& path : changed_paths) mirror_.znodes().Prefetch(path);
}

void Registration::LogIfChanged(const std::string& message) {
  if (std::exchange(last_message_, message) == message) return;
  log::Info(identity_.name.MakeLogSubject(options_.get_logged_version()), "{}", message);
}

}  // namespace lockstep
