#include "agent/peers/part_catalog.h"

#include "agent/peers/shared_part.h"

namespace lockstep {
namespace {

// A peer that is not reading, as while it scans its own disk, still asks for the status more often.
constexpr Duration kUseTimeout = std::chrono::seconds(5);

}  // namespace

PeerOffer PartCatalog::GetOffer() const {
  const std::lock_guard lock(mutex_);
  PeerOffer offer{endpoint_};
  for (const auto& [version, entry] : versions_) offer.part_ids.insert(entry.part_id);
  return offer;
}

std::shared_ptr<SharedPart> PartCatalog::CreatePart() const {
  return std::make_shared<SharedPart>(on_change_);
}

void PartCatalog::SetIncompletePart(const std::string& part_id, std::shared_ptr<SharedPart> part) {
  const std::lock_guard lock(mutex_);
  incomplete_ = {part_id, std::move(part)};
}

void PartCatalog::AddVersion(const std::string& version, const std::string& part_id,
                             std::shared_ptr<SharedPart> part) {
  const std::lock_guard lock(mutex_);
  Entry& entry = versions_[version];
  entry = {part_id, std::move(part), std::max(entry.in_use_until, incomplete_.in_use_until)};
}

void PartCatalog::RemoveVersion(const std::string& version) {
  const std::lock_guard lock(mutex_);
  versions_.erase(version);
}

bool PartCatalog::RemoveVersionIfUnused(const std::string& version) {
  const std::lock_guard lock(mutex_);
  const auto found = versions_.find(version);
  if (found == versions_.end()) return true;
  const Entry& entry = found->second;
  if (entry.part.use_count() > 1 || std::chrono::steady_clock::now() < entry.in_use_until)
    return false;
  versions_.erase(found);
  return true;
}

void PartCatalog::CloseUnusedArchives() {
  const std::lock_guard lock(mutex_);
  const Instant now = std::chrono::steady_clock::now();
  for (auto& [version, entry] : versions_) {
    // A response can take longer than the timeout, which counts from its end.
    if (entry.part.use_count() > 1) entry.in_use_until = now + kUseTimeout;
    if (now >= entry.in_use_until) entry.part->CloseArchive();
  }
}

std::shared_ptr<SharedPart> PartCatalog::AcquirePart(const std::string& part_id) {
  const std::lock_guard lock(mutex_);
  const auto acquire = [](Entry& entry) {
    entry.in_use_until = std::chrono::steady_clock::now() + kUseTimeout;
    return entry.part;
  };
  if (incomplete_.part && incomplete_.part_id == part_id) return acquire(incomplete_);
  for (auto& [version, entry] : versions_) {
    if (SatisfiesPartId(entry.part_id, part_id)) return acquire(entry);
  }
  return nullptr;
}

}  // namespace lockstep
