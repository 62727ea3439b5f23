// Compatibility with records that an older or newer release of Lockstep has written.
#include <nlohmann/json.hpp>

#include "tests/integration/programs/cluster.h"

namespace lockstep::test {
namespace {

using Compatibility = Cluster;

TEST_F(Compatibility, ApplyNamesTheAgentsThatLackAFeature) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const std::string old_agent_presence =
      Encode(Presence{.capabilities = Capabilities::ForFirstRelease()});
  const StringList presence_paths{"/lockstep/gateways/index/front",
                                  "/lockstep/presence/index/b/b9"};
  for (const std::string& path : presence_paths)
    CommitOp(zk::Op::Create(path, old_agent_presence, zk::Op::Mode::kEphemeral));

  const std::string spec_before = ReadZnodeData("/lockstep/specs/index");
  const fs::path spec_path = WriteSpec(kPairServices, R"("abort_grace": "1m")");
  EXPECT_TRUE(StartLockstep({"apply", spec_path})
                  .WaitForExit(2, R"("abort_grace" needs the capability abort_grace; )"
                                  "first upgrade lockstep-agent on b/b9, "));
  EXPECT_EQ(ReadZnodeData("/lockstep/specs/index"), spec_before);
  CommitOp(zk::Op::Delete(presence_paths[1]));
  EXPECT_TRUE(StartLockstep({"apply", spec_path}).WaitForExit(2, "front"));
  CommitOp(zk::Op::Delete(presence_paths[0]));
  EXPECT_TRUE(StartLockstep({"apply", spec_path}).WaitForExit(0, "changed"));
  CommitOp(zk::Op::Create(presence_paths[0], old_agent_presence, zk::Op::Mode::kEphemeral));
  EXPECT_TRUE(StartLockstep({"status"}).WaitForExit(0, "is ignored by gateway front"));
}

TEST_F(Compatibility, ARolloutKeepsTheFieldsOfANewerVersion) {
  ASSERT_NO_FATAL_FAILURE(DeployPair());
  const StringList paths{"/lockstep/nodes/index/a/a1", "/lockstep/rollouts/index",
                         "/lockstep/history/index"};
  for (const std::string& path : paths) {
    auto record = nlohmann::json::parse(ReadZnodeData(path));
    record["added_later"] = {{"path", path}};
    CommitOp(zk::Op::Set(path, record.dump()));
  }
  ASSERT_TRUE(StartRollout("T2").WaitForExit(0));
  ASSERT_TRUE(StartLockstep({"rollback", "index"}).WaitForExit(0));
  for (const std::string& path : paths)
    EXPECT_EQ(nlohmann::json::parse(ReadZnodeData(path))["added_later"]["path"], path);
}

}  // namespace
}  // namespace lockstep::test
