#include <fcntl.h>

#include "common/base/files.h"
#include "common/base/text.h"
#include "common/routing/names.h"
#include "common/storage/schema.h"
#include "common/storage/zookeeper_options.h"
#include "coordinator/acl/acl_updater.h"
#include "coordinator/cli/commands.h"
#include "coordinator/client/console.h"

namespace lockstep {
namespace {

constexpr int kMaxAclDepth = 32;

void RequireOperatorFile(const zk::SessionOptions& zookeeper) {
  if (!zookeeper.login) {
    ThrowInvalidInput(
        "this needs the operator's file in --zk-auth-file or LOCKSTEP_ZK_AUTH_FILE; `lockstep "
        "access create DIRECTORY` makes one");
  }
  RequireRole(zookeeper, {zk::Role::kOperator});
}

}  // namespace

ExitCode RunAccessCreate(const std::string& directory) {
  if (directory.empty()) ThrowInvalidInput("DIRECTORY is empty");
  std::map<fs::path, std::string> files;
  for (auto& [role, text] : GenerateAuthFiles()) {
    const fs::path path = fs::path(directory) / fmt::format("{}.json", ToString(role));
    if (std::error_code ignored; fs::exists(fs::symlink_status(path, ignored))) {
      ThrowInvalidInput("{} exists, and its password may be in use; choose another directory",
                        path.string());
    }
    files[path] = std::move(text);
  }
  if (!fs::is_directory(directory)) CreatePrivateDirectory(directory);
  for (const auto& [path, text] : files) {
    WriteAll(OpenFile(path, O_WRONLY | O_CREAT | O_EXCL, 0600), path, text);
    SyncPath(path);
    Print(fmt::format("wrote {}\n", path.string()));
  }
  SyncPath(directory);
  return ExitCode::kSuccess;
}

ExitCode RunAccessProtect(const zk::SessionOptions& zookeeper,
                          const std::optional<std::string>& previous_auth_file) {
  RequireOperatorFile(zookeeper);
  zk::SessionOptions combined_options = zookeeper;
  if (previous_auth_file) {
    zk::SessionOptions previous;
    WithErrorContext("--previous", [&] {
      ConfigureLogin(previous, previous_auth_file);
      RequireRole(previous, {zk::Role::kOperator});
    });
    combined_options.login->credentials.push_back(previous.login->credentials.front());
    combined_options.login->file += " or " + *previous_auth_file;
  }
  BlockingClient client(combined_options);
  client.AllowUnprotectedTree();
  for (const auto root : {paths::kSpecs, paths::kRollouts, paths::kReleases})
    client.Subscribe(root, 1);
  const std::set<std::string> datasets =
      client.Synchronize().znodes().GetChildren(std::string(paths::kSpecs));

  // Without a chroot, "/" is shared with the ensemble's other users, so its ACL is not changed.
  size_t changed_count = 0;
  if (!zk::ParseEnsemble(zookeeper.address).chroot.empty())
    changed_count += UpdateAcls(client, {{"/"}});
  std::vector<Subtree> subtrees;
  for (const std::string& root : GetKeys(GetTopLevelZnodeDepths())) {
    client.CreatePath(root);
    subtrees.push_back({root, kMaxAclDepth});
  }
  changed_count += UpdateAcls(client, std::move(subtrees));
  for (const std::string& name : datasets) {
    if (const auto spec = client.Synchronize().dataset(name).spec)
      CreateEmbeddedLeaderZnodes(client, *spec);
    RevokeAdoptionAclIfDue(client, name);
  }
  Print(fmt::format("{} is protected; changed the ACL of {}\n", zookeeper.address,
                    FormatCount(changed_count, "znode")));
  return ExitCode::kSuccess;
}

ExitCode RunAccessAdopt(const zk::SessionOptions& zookeeper, const std::string& dataset,
                        const std::string& version) {
  RequireOperatorFile(zookeeper);
  const std::string releases_path = paths::BuildPath(paths::kReleases, CheckDatasetName(dataset));
  CheckVersion(version);
  BlockingClient client(zookeeper);
  client.RequireDataset(dataset);
  client.Subscribe(releases_path, 1);
  client.CommitWithRetry([&](Transaction& writes) {
    const Rollouts& rollouts = writes.mirror().dataset(dataset).rollouts;
    if (!rollouts.target().empty() || rollouts.waiting)
      ThrowInvalidInput("{} already has a version, so its agents have none to publish", dataset);
    writes.PutIfDifferent(releases_path, version);
    writes.CreateIfMissing(paths::BuildPath(releases_path, version), Encode(Release()));
  });
  UpdateAcls(client, {{releases_path, 1}});
  Print(fmt::format("{}: agents started with --adopt {} may publish that version\n", dataset,
                    version));
  return ExitCode::kSuccess;
}

}  // namespace lockstep
