// Serves the agent's parts to its peers over HTTP, on its own listener and its own low-priority
// thread. It limits the number of connections, their duration and the size of a request. Its
// functions are thread-safe. It must outlive its catalogs and their parts.
#pragma once

#include <memory>

#include "agent/peers/part_catalog.h"
#include "common/artifact/source_access.h"
#include "common/routing/names.h"

namespace lockstep {

class PeerServer {
 public:
  // Throws if it cannot listen on `address`. A null `throttle` means no limit on uploads.
  PeerServer(const Address& address, std::shared_ptr<Throttle> throttle);
  ~PeerServer();

  // Returns an empty catalog with a new token.
  std::shared_ptr<PartCatalog> AddCatalog();

  [[nodiscard]] uint64_t GetUploadedBytes() const;

 private:
  class Listener;
  const std::unique_ptr<Listener> listener_;
};

}  // namespace lockstep
