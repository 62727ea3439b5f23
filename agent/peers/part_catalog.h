// The parts of one dataset that an agent offers to its peers, and the token that grants access to
// them. DiskStore changes it on the agent's loop, and PeerServer looks parts up. Thread-safe.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "common/model/peers.h"
#include "common/runtime/loop.h"

namespace lockstep {

class SharedPart;

class PartCatalog {
 public:
  // `on_change` is passed to each SharedPart.
  PartCatalog(PeerEndpoint endpoint, Task on_change)
      : endpoint_(std::move(endpoint)), on_change_(std::move(on_change)) {}

  [[nodiscard]] const PeerEndpoint& endpoint() const { return endpoint_; }
  [[nodiscard]] PeerOffer GetOffer() const;

  // Returns a part that is not yet in the catalog.
  [[nodiscard]] std::shared_ptr<SharedPart> CreatePart() const;

  // Offers `part` while it is being fetched, in place of any version with `part_id`. A null `part`
  // ends that.
  void SetIncompletePart(const std::string& part_id, std::shared_ptr<SharedPart> part);

  // `part` must be complete.
  void AddVersion(const std::string& version, const std::string& part_id,
                  std::shared_ptr<SharedPart> part);
  void RemoveVersion(const std::string& version);

  // Like RemoveVersion(), but returns false and keeps the version while a peer is fetching it.
  bool RemoveVersionIfUnused(const std::string& version);

  // Call it periodically, to free the disk space of the archives that peers no longer read.
  void CloseUnusedArchives();

  // Returns null if no part has `part_id`. The part is in use while the result exists, and for a
  // few seconds after this call.
  std::shared_ptr<SharedPart> AcquirePart(const std::string& part_id);

 private:
  struct Entry {
    std::string part_id;
    std::shared_ptr<SharedPart> part;
    Instant in_use_until;
  };

  const PeerEndpoint endpoint_;
  const Task on_change_;
  mutable std::mutex mutex_;
  Entry incomplete_;
  std::map<std::string, Entry> versions_;
};

}  // namespace lockstep
