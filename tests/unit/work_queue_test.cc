// Which datasets the real leader reconciles after each kind of change, on a simulated ZooKeeper.
#include <gmock/gmock.h>

#include "common/controller/leader.h"
#include "common/runtime/log.h"
#include "common/storage/paths.h"
#include "tests/simulation/loops/client.h"

namespace lockstep::test {
namespace {

class PassRecorder final : public LeaderExtension {
 public:
  explicit PassRecorder(std::set<std::string>& names) : names_(names) {}

  void BeforeDecision(const Dataset& stored, CheckState& /*checks*/) override {
    names_.insert(stored.spec->dataset);
  }
  void AfterDecision(DatasetUpdate& /*desired*/) override {}

 private:
  std::set<std::string>& names_;
};

// Datasets "first" and "second" share service a. Dataset "third" has service b.
class WorkQueue : public testing::Test {
 protected:
  using Names = std::set<std::string>;

  void SetUp() override {
    log::SetSink([](log::Level /*level*/, std::string_view /*line*/) {});
    for (const auto root : {paths::kUpdated, paths::kSplits, paths::kHistory, paths::kSlotQuotas})
      CreateZnode(std::string(root));
    CreateDataset("first", "a");
    CreateDataset("second", "a");
    CreateDataset("third", "b");
    leader.emplace(loop, client, ElectionOptions{"id", "name"},
                   [this](const LeaderContext& context) {
                     request_pass_callbacks[context.dataset] = context.request_pass;
                     return std::make_unique<PassRecorder>(reconciled_names);
                   });
    ASSERT_EQ(RunAndListReconciled(), all_names);
  }

  void TearDown() override { log::SetSink(nullptr); }

  static std::string EncodeSpec(const std::string& dataset, const std::string& service) {
    Spec spec{.dataset = dataset};
    spec.services.try_emplace(service);
    return Encode(spec);
  }

  void CreateDataset(const std::string& name, const std::string& service) {
    for (const auto root :
         {paths::kVersionLabels, paths::kUpdating, paths::kNodes, paths::kPresence})
      CreateZnode(paths::BuildPath(root, name, service));
    CreateZnode(paths::BuildPath(paths::kRoutes, name));
    CreateZnode(paths::BuildPath(paths::kRollouts, name), Encode(Rollouts()));
    CreateZnode(paths::BuildPath(paths::kSpecs, name), EncodeSpec(name, service));
  }

  void CreateZnode(const std::string& path, const std::string& data = "") {
    if (!ensemble.tree().Find(sim::GetParentPath(path))) CreateZnode(sim::GetParentPath(path));
    ensemble.CommitWithoutSession({zk::Op::Create(path, data)});
  }

  Names RunAndListReconciled() {
    bool is_elapsed = false;
    const Subscription timer = loop.RunAfter(std::chrono::seconds(30), [&] { is_elapsed = true; });
    while (!is_elapsed) scheduler.RunNext(Duration::max());
    return std::exchange(reconciled_names, {});
  }

  const Names all_names{"first", "second", "third"};
  Names reconciled_names;
  std::map<std::string, Task> request_pass_callbacks;
  sim::Scheduler scheduler{1};
  sim::Ensemble ensemble{scheduler, std::chrono::seconds(10)};
  sim::SimLoop loop{scheduler, "all"};
  sim::SimClient client{scheduler, loop, ensemble};
  std::optional<Leader> leader;
};

TEST_F(WorkQueue, IsEmptyWithoutChanges) { EXPECT_EQ(RunAndListReconciled(), Names()); }

TEST_F(WorkQueue, AZnodeChangeEnqueuesItsDatasetAndOverlappingOnes) {
  ensemble.CommitWithoutSession({zk::Op::Set("/updated/first", "edited")});
  EXPECT_EQ(RunAndListReconciled(), (Names{"first", "second"}));
  EXPECT_EQ(ensemble.tree().Find("/updated/first")->znode.data, "");
}

TEST_F(WorkQueue, ALockChangeEnqueuesTheDatasetsOfItsService) {
  CreateZnode("/locks/b/contender");
  EXPECT_EQ(RunAndListReconciled(), Names{"third"});
  ensemble.CommitWithoutSession({zk::Op::Delete("/locks/b/contender")});
  EXPECT_EQ(RunAndListReconciled(), Names{"third"});
}

TEST_F(WorkQueue, ASpecChangeEnqueuesTheDatasetsOfOldAndNewServices) {
  ensemble.CommitWithoutSession({zk::Op::Set("/lockstep/specs/first", EncodeSpec("first", "b"))});
  EXPECT_EQ(RunAndListReconciled(), all_names);
  ensemble.CommitWithoutSession({zk::Op::Delete("/lockstep/specs/first")});
  EXPECT_EQ(RunAndListReconciled(), Names{"third"});
}

TEST_F(WorkQueue, AnExtensionEnqueuesOnlyItsDataset) {
  request_pass_callbacks.at("first")();
  EXPECT_EQ(RunAndListReconciled(), Names{"first"});
}

TEST_F(WorkQueue, AStandbyWithACheckHookEnqueuesAllDatasets) {
  sim::SimClient standby_client{scheduler, loop, ensemble};
  const Leader standby(loop, standby_client, {"standby", "standby", "", CheckMode::kEnabled});
  EXPECT_EQ(RunAndListReconciled(), all_names);
}

TEST_F(WorkQueue, AReconnectionEnqueuesAllDatasets) {
  client.DisconnectFor(std::chrono::seconds(1), /*silent=*/false);
  EXPECT_EQ(RunAndListReconciled(), all_names);
}

}  // namespace
}  // namespace lockstep::test
