// The PeerExchange of a DiskStore, which owns it. Keeps a PartCatalog equal to the versions on the
// disk, and holds the fetch in progress. Use it on the agent's loop only.
#pragma once

#include <memory>

#include "agent/peers/part_catalog.h"
#include "agent/peers/peer_exchange.h"
#include "agent/store/version_directory.h"

namespace lockstep {

class PeerFetch;

// Returns "" if the version has no manifest. Blocks, and may be called on any thread.
std::string ReadPartId(const VersionDirectory& version_directory, const std::string& version);

class DiskPeerExchange final : public PeerExchange {
 public:
  // Blocks while it reads the manifest of each version.
  DiskPeerExchange(std::shared_ptr<PartCatalog> catalog, VersionDirectory version_directory,
                   std::string dataset, Duration stall_timeout);

  [[nodiscard]] PeerOffer GetOffer() const override { return catalog_->GetOffer(); }
  [[nodiscard]] Subscription BeginFetch(const std::string& version,
                                        const Artifact& artifact) override;
  void SetPlan(const PeerPlan* plan, bool may_read_origin) override;
  [[nodiscard]] bool HasUsablePeer() const override;
  [[nodiscard]] std::set<std::string> ListBypassedAddresses() const override;
  bool ReleaseVersion(const std::string& version) override {
    return catalog_->RemoveVersionIfUnused(version);
  }

  // Null unless a fetch has begun.
  [[nodiscard]] const std::shared_ptr<PeerFetch>& fetch() const { return fetch_; }

  // An empty `part_id` withdraws `version`, even while peers read it.
  void OfferVersion(const std::string& version, const std::string& part_id);

 private:
  const std::shared_ptr<PartCatalog> catalog_;
  const VersionDirectory version_directory_;
  const std::string dataset_;
  const Duration stall_timeout_;
  std::shared_ptr<PeerFetch> fetch_;
};

}  // namespace lockstep
