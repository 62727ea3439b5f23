// Updates the ACLs of existing znodes to match common/storage/schema.h. Everything here does
// nothing without a login, and is idempotent, so repeating a call completes an interrupted one.
// The functions block.
#pragma once

#include "coordinator/client/blocking_client.h"

namespace lockstep {

struct Subtree {
  std::string root;
  int depth = 0;
};

// `client` must be subscribed to the specs and the releases znodes of the affected datasets.
// Returns the number of znodes changed. If ZooKeeper denied any, throws after trying all others.
size_t UpdateAcls(BlockingClient& client, std::vector<Subtree> subtrees);

// Updates the znodes whose ACLs depend on the spec's "order", and their parents.
void UpdateDatasetAcls(BlockingClient& client, const Spec& spec);

// In queue order, creates the znodes that the embedded leader would otherwise have to create under
// parents that all datasets share.
void CreateEmbeddedLeaderZnodes(BlockingClient& client, const Spec& spec);

// Ends the dataset's adoption if it has a target version or a waiting rollout, by revoking the
// agents' write access to the release that they published. While they have that access, the value
// of /lockstep/releases/<dataset> is the release's version.
void RevokeAdoptionAclIfDue(BlockingClient& client, const std::string& dataset);

// Ends the adoption of each dataset once it has a finished version. Runs on the
// coordinator's loop, and logs a denied request as a warning.
class AdoptionAclRevoker {
 public:
  explicit AdoptionAclRevoker(zk::Session& session);

 private:
  void RevokeFinishedAdoptions();

  zk::Session& session_;
  zk::Mirror mirror_;
};

}  // namespace lockstep
