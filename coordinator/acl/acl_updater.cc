#include "coordinator/acl/acl_updater.h"

#include <algorithm>
#include <ranges>

#include "common/base/text.h"
#include "common/runtime/log.h"
#include "common/storage/schema.h"

namespace lockstep {
namespace {

constexpr size_t kMaxAclBatchSize = 500;

class AclUpdater {
 public:
  AclUpdater(BlockingClient& client, std::vector<Subtree> subtrees)
      : client_(client), session_(client.session()), pending_(std::move(subtrees)) {}

  size_t Run() {
    while (!pending_.empty()) {
      client_.Synchronize();
      const auto batch_begin =
          pending_.end() - static_cast<ptrdiff_t>(std::min(pending_.size(), kMaxAclBatchSize));
      std::for_each(batch_begin, pending_.end(),
                    [this](const Subtree& subtree) { UpdateAclIfDifferent(subtree); });
      pending_.erase(batch_begin, pending_.end());
      client_.AwaitCondition([this] { return in_flight_count_ == 0; });
    }
    if (denied_paths_.empty()) return changed_count_;
    ThrowFailure(
        "permission denied: the operator cannot set the ACL of {}. If an earlier password protects "
        "that, run `lockstep access protect --previous FILE`",
        FormatTruncatedList(denied_paths_));
  }

 private:
  void UpdateAclIfDifferent(const Subtree& subtree) {
    ++in_flight_count_;
    session_.GetAcl(subtree.root, lifetime_.Guard([this, subtree](const zk::Reply& reply) {
      if (!RecordReply(subtree, reply.code)) return;
      reply.acl == client_.GetExpectedAcl(subtree.root) ? EnqueueChildren(subtree)
                                                        : WriteAcl(subtree);
    }));
  }

  void WriteAcl(const Subtree& subtree) {
    ++in_flight_count_;
    session_.SetAcl(subtree.root, client_.GetExpectedAcl(subtree.root),
                    lifetime_.Guard([this, subtree](const zk::Reply& reply) {
                      if (!RecordReply(subtree, reply.code)) return;
                      ++changed_count_;
                      EnqueueChildren(subtree);
                    }));
  }

  // Call it only after the parent's ACL is set, so that no unauthorized child can be added later.
  void EnqueueChildren(const Subtree& subtree) {
    if (subtree.depth == 0) return;
    ++in_flight_count_;
    session_.GetChildren(
        subtree.root, nullptr, lifetime_.Guard([this, subtree](const zk::Reply& reply) {
          if (!RecordReply(subtree, reply.code)) return;
          for (const std::string& name : reply.children) {
            pending_.push_back({zk::MakeChildPath(subtree.root, name), subtree.depth - 1});
          }
        }));
  }

  bool RecordReply(const Subtree& subtree, zk::Code code) {
    --in_flight_count_;
    if (code == zk::Code::kDisconnected) pending_.push_back(subtree);
    if (code >= zk::Code::kTooLarge) denied_paths_.push_back(Quote(subtree.root));
    return code == zk::Code::kOk;
  }

  BlockingClient& client_;
  zk::Session& session_;
  std::vector<Subtree> pending_;
  std::vector<std::string> denied_paths_;
  size_t in_flight_count_ = 0;
  size_t changed_count_ = 0;
  Lifetime lifetime_;
};

// `releases_znode` is /lockstep/releases/<dataset>, as last read.
void RevokeAdoptionAcl(zk::Session& session, const std::string& dataset,
                       const zk::Znode& releases_znode, zk::ReplyCallback done) {
  const std::string path = paths::BuildPath(paths::kReleases, dataset);
  const std::string release = paths::BuildPath(path, releases_znode.data);
  // Clear the znode's value last, so that an interrupted revocation is retried.
  session.SetAcl(release, MakeAcl(session.options().login.value(), release),
                 [&session, clear_marker = zk::Op::Set(path, "", releases_znode.version),
                  on_done = std::move(done)](const zk::Reply& reply) {
                   if (!reply.ok() && reply.code != zk::Code::kNoNode) return on_done(reply);
                   session.Commit({clear_marker}, on_done);
                 });
}

}  // namespace

size_t UpdateAcls(BlockingClient& client, std::vector<Subtree> subtrees) {
  return client.session().options().login ? AclUpdater(client, std::move(subtrees)).Run() : 0;
}

void UpdateDatasetAcls(BlockingClient& client, const Spec& spec) {
  std::vector<Subtree> subtrees;
  for (const ZnodeKind& kind : GetZnodeKinds()) {
    int depth = kind.depth - 1;
    while (depth >= 0 && kind.leader_permissions[depth] == 0) --depth;
    if (depth < 0) continue;
    subtrees.push_back({std::string(kind.root)});
    subtrees.push_back({paths::BuildPath(kind.root, spec.dataset), depth});
  }
  // `lockstep lock` can create these before the rest of the tree exists.
  subtrees.push_back({std::string(paths::kLocks)});
  for (const std::string& service : GetKeys(spec.services)) {
    subtrees.push_back({paths::BuildPath(paths::kLocks, service)});
  }
  UpdateAcls(client, std::move(subtrees));
}

void CreateEmbeddedLeaderZnodes(BlockingClient& client, const Spec& spec) {
  if (!client.session().options().login || !spec.queue_order) return;
  auto kinds = std::views::filter(GetZnodeKinds(), &ZnodeKind::is_precreated_for_queue_order);
  for (const ZnodeKind& kind : kinds) {
    client.CreatePath(kind.root);
    client.Subscribe(paths::BuildPath(kind.root, spec.dataset));
  }
  client.CommitWithRetry([&](Transaction& writes) {
    for (const ZnodeKind& kind : kinds)
      writes.CreateIfMissing(paths::BuildPath(kind.root, spec.dataset),
                             kind.encode_initial_value());
  });
}

void RevokeAdoptionAclIfDue(BlockingClient& client, const std::string& dataset) {
  if (!client.session().options().login) return;
  const std::string path = paths::BuildPath(paths::kReleases, dataset);
  client.Subscribe(path);
  const auto revoke = [&]() -> std::optional<zk::Reply> {
    const FleetMirror& mirror = client.mirror();
    const Rollouts& rollouts = mirror.dataset(dataset).rollouts;
    if (mirror.GetText(path).empty() || (rollouts.target().empty() && !rollouts.waiting))
      return std::nullopt;
    return client.AwaitReply([&](zk::ReplyCallback done) {
      RevokeAdoptionAcl(client.session(), dataset, *mirror.znodes().Find(path), std::move(done));
    });
  };
  client.WriteWithRetry(revoke, fmt::format("close the adopted release of {} to agents", dataset));
}

AdoptionAclRevoker::AdoptionAclRevoker(zk::Session& session)
    : session_(session),
      mirror_(session, {[](const auto&...) {}, [this] { RevokeFinishedAdoptions(); }}) {
  if (!session.options().login) return;
  mirror_.Subscribe(std::string(paths::kReleases), 1);
  mirror_.Subscribe(std::string(paths::kUpdated), 1);
}

void AdoptionAclRevoker::RevokeFinishedAdoptions() {
  for (const std::string& dataset : mirror_.GetChildren(std::string(paths::kReleases))) {
    const zk::Znode* releases_znode = mirror_.Find(paths::BuildPath(paths::kReleases, dataset));
    const zk::Znode* updated = mirror_.Find(paths::BuildPath(paths::kUpdated, dataset));
    if (!releases_znode || releases_znode->data.empty() || !updated || updated->data.empty())
      continue;
    RevokeAdoptionAcl(
        session_, dataset, *releases_znode,
        [dataset, version = releases_znode->data](const zk::Reply& reply) {
          if (reply.ok())
            log::Info({dataset, "", version}, "agents can no longer write the release {}", version);
          if (reply.code < zk::Code::kTooLarge) return;
          log::Warn({dataset, "", version}, "cannot close the release {} to agents: {}", version,
                    zk::DescribeCode(reply.code));
        });
  }
}

}  // namespace lockstep
