// The interface through which a Stager fetches from peers, and keeps the versions that peers are
// reading. A Store provides it if the agent has --peer-address. Use it on the agent's loop only.
#pragma once

#include <string>

#include "common/model/artifact.h"
#include "common/model/peers.h"
#include "common/runtime/loop.h"

namespace lockstep {

class PeerExchange {
 public:
  virtual ~PeerExchange() = default;

  [[nodiscard]] virtual PeerOffer GetOffer() const = 0;

  // Until the result is destroyed, peers may ask for `artifact`, and StageOperation::kFetch goes
  // through peers.
  [[nodiscard]] virtual Subscription BeginFetch(const std::string& version,
                                                const Artifact& artifact) = 0;

  // These three require such a fetch. A null `plan` keeps the previous one.
  virtual void SetPlan(const PeerPlan* plan, bool may_read_origin) = 0;
  [[nodiscard]] virtual bool HasUsablePeer() const = 0;
  [[nodiscard]] virtual std::set<std::string> ListBypassedAddresses() const = 0;

  // Stops offering `version` so that it can be removed. Returns false, and changes nothing, while a
  // peer is fetching it.
  virtual bool ReleaseVersion(const std::string& version) = 0;
};

}  // namespace lockstep
