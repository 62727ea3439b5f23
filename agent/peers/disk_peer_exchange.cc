#include "agent/peers/disk_peer_exchange.h"

#include "agent/peers/peer_fetch.h"

namespace lockstep {

std::string ReadPartId(const VersionDirectory& version_directory, const std::string& version) {
  const std::optional<Manifest> manifest = version_directory.ReadManifest(version);
  return manifest ? MakePartId(manifest->Summarize()) : "";
}

DiskPeerExchange::DiskPeerExchange(std::shared_ptr<PartCatalog> catalog,
                                   VersionDirectory version_directory, std::string dataset,
                                   Duration stall_timeout)
    : catalog_(std::move(catalog)),
      version_directory_(std::move(version_directory)),
      dataset_(std::move(dataset)),
      stall_timeout_(stall_timeout) {
  for (const std::string& version : version_directory_.ListVersions())
    OfferVersion(version, ReadPartId(version_directory_, version));
}

Subscription DiskPeerExchange::BeginFetch(const std::string& version, const Artifact& artifact) {
  fetch_ = std::make_shared<PeerFetch>(MakePartId(artifact), catalog_->CreatePart(), stall_timeout_,
                                       log::Subject{.dataset = dataset_, .version = version});
  catalog_->SetIncompletePart(fetch_->part_id(), fetch_->part());
  return {this, [](DiskPeerExchange* self) {
            self->catalog_->SetIncompletePart("", nullptr);
            std::exchange(self->fetch_, nullptr)->part()->MarkAbandoned();
          }};
}

void DiskPeerExchange::SetPlan(const PeerPlan* plan, bool may_read_origin) {
  fetch_->SetPlan(plan, may_read_origin);
}

bool DiskPeerExchange::HasUsablePeer() const { return !fetch_->ListUsablePeers().empty(); }

std::set<std::string> DiskPeerExchange::ListBypassedAddresses() const {
  return fetch_->ListBypassedAddresses();
}

void DiskPeerExchange::OfferVersion(const std::string& version, const std::string& part_id) {
  if (part_id.empty()) return catalog_->RemoveVersion(version);
  // The responses that wait for the fetch continue from the installed version.
  const std::shared_ptr<SharedPart> part = fetch_ && SatisfiesPartId(part_id, fetch_->part_id())
                                               ? fetch_->part()
                                               : catalog_->CreatePart();
  if (TryRun({}, [&] { part->MarkComplete(version_directory_, version); }))
    catalog_->AddVersion(version, part_id, part);
}

}  // namespace lockstep
