#include "tests/simulation/loops/simulated_operator.h"

#include "common/model/restore_detection.h"
#include "common/storage/schema.h"
#include "coordinator/cli/dataset_writes.h"
#include "coordinator/cli/rollout_request.h"

namespace lockstep::sim {

using zk::Op;
using zk::ReplyCallback;

class TreeSnapshot::Reader final : public zk::Client {
 public:
  explicit Reader(const ZnodeTree& tree) : tree_(tree) {}

  void DeliverReplies() {
    for (; !pending_replies_.empty(); pending_replies_.pop_front()) pending_replies_.front()();
  }

  [[nodiscard]] bool connected() const override { return true; }
  [[nodiscard]] int64_t session_id() const override { return -1; }
  Subscription Subscribe(std::function<void(zk::Event)> /*listener*/) override { return nullptr; }
  void Get(const std::string& path, Task /*watch*/, ReplyCallback done) override {
    pending_replies_.emplace_back([node = tree_.Find(path), callback = std::move(done)] {
      if (!node) return callback({zk::Code::kNoNode});
      callback({zk::Code::kOk, node->znode, {node->children.begin(), node->children.end()}});
    });
  }
  void Exists(const std::string& path, Task watch, ReplyCallback done) override {
    Get(path, watch, done);
  }
  void GetChildren(const std::string& path, Task watch, ReplyCallback done) override {
    Get(path, watch, done);
  }
  void Commit(std::vector<Op> /*ops*/, ReplyCallback /*done*/) override {
    ThrowFailure("a snapshot is read-only");
  }
  void CreatePath(const std::string& /*path*/, ReplyCallback done) override { Commit({}, done); }
  void Sync(ReplyCallback done) override { Get("/", nullptr, done); }

 private:
  const ZnodeTree& tree_;
  std::deque<Task> pending_replies_;
};

TreeSnapshot::TreeSnapshot(const ZnodeTree& tree)
    : reader_(std::make_unique<Reader>(tree)),
      mirror_(std::make_unique<FleetMirror>(*reader_, [] {})) {
  mirror_->znodes().Subscribe("/", 6);
  reader_->DeliverReplies();
}

TreeSnapshot::~TreeSnapshot() = default;

bool SimulatedOperator::RunCommand(
    const std::string& text,
    const std::function<std::vector<Op>(const TreeSnapshot&, const Attribution&)>& decide) {
  if (!cluster_.ensemble.serving()) return false;
  try {
    const Attribution attribution{"operator", kSimulationStartTime + cluster_.scheduler.now()};
    std::vector<Op> ops = decide(TreeSnapshot(cluster_.ensemble.tree()), attribution);
    cluster_.AppendLog("$ " + text);
    const zk::Reply reply = cluster_.ensemble.CommitWithoutSession(std::move(ops));
    if (!reply.ok()) cluster_.violation = fmt::format("{} could not write {}", text, reply.path);
    return true;
  } catch (const Error& error) {
    cluster_.AppendLog(fmt::format("$ {}: {}", text, error.what()));
    return false;
  }
}

bool SimulatedOperator::ApplySpec() {
  const auto create = [&](std::string_view path) {
    if (cluster_.ensemble.serving())
      cluster_.ensemble.CommitWithoutSession({Op::Create(std::string(path))});
  };
  create("/lockstep");
  for (const ZnodeKind& kind : GetZnodeKinds()) {
    if (kind.precreated != Precreated::kNothing) create(kind.root);
  }
  return RunCommand("apply", [&](const TreeSnapshot& snapshot, const Attribution& attribution) {
    Transaction writes(snapshot.mirror());
    AddApplyWrites(writes, cluster_.spec, attribution);
    return std::move(writes).TakeOps();
  });
}

bool SimulatedOperator::UpdateDataset(const std::string& command,
                                      const std::function<void(DatasetUpdate&)>& decide) {
  return RunCommand(command, [&](const TreeSnapshot& snapshot, const Attribution& attribution) {
    DatasetUpdate dataset{snapshot.dataset(), attribution};
    if (!dataset.spec) ThrowInvalidInput("unknown dataset");
    decide(dataset);
    Transaction writes(snapshot.mirror());
    if (!dataset.new_events.empty()) AddDatasetWrites(writes, kDataset, dataset);
    std::vector<Op> ops = std::move(writes).TakeOps();
    for (const auto& [version, release] : dataset.releases) {
      if (snapshot.dataset().releases.contains(version)) continue;
      ops.push_back(
          Op::Create(paths::BuildPath(paths::kReleases, kDataset, version), Encode(release)));
    }
    return ops;
  });
}

bool SimulatedOperator::SubmitRolloutRequest(const std::string& text, Rollout rollout) {
  rollout.id = "r" + std::to_string(++request_count_);
  return UpdateDataset(text, [&](DatasetUpdate& dataset) {
    rollout.requested = dataset.author;
    if (rollout.rollback && !FindNodesWithNewerEpoch(dataset).empty())
      ThrowInvalidInput("give --to");
    if (rollout.version.empty()) rollout.version = ChooseRollbackTarget(dataset);
    Release& release = dataset.releases[rollout.version];
    for (const auto& [service, unused] : dataset.spec->services) {
      release.artifacts[service] = {"/" + rollout.version, "sha256:" + rollout.version};
    }
    SubmitRollout(dataset, rollout, release,
                  rollout.rollback ? DataOrigin::kInferred : DataOrigin::kExplicit);
  });
}

bool SimulatedOperator::RollOut(const std::string& version, bool preempt,
                                std::optional<double> min_capacity) {
  return SubmitRolloutRequest(
      fmt::format("rollout {}{}{}", version, preempt ? " --now" : "",
                  min_capacity ? " --min-capacity" : ""),
      {.version = version, .min_capacity = min_capacity, .preempt = preempt});
}

bool SimulatedOperator::RollBack(const std::string& version) {
  return SubmitRolloutRequest("rollback " + version, {.version = version, .rollback = true});
}

}  // namespace lockstep::sim
