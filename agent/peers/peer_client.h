// Sends requests to peers, and keeps its connections open between them. It uses no proxy, follows
// no redirect and does not retry. Calls block. Not thread-safe.
#pragma once

#include <memory>
#include <optional>
#include <stop_token>

#include "agent/peers/peer_query.h"
#include "common/artifact/piece_io.h"
#include "common/model/peers.h"

namespace lockstep {

class PeerClient {
 public:
  enum class Result {
    kComplete,
    kRefused,           // The peer responded, but not with what was asked for.
    kConnectionFailed,  // The connection failed or timed out, or a stop was requested.
  };

  PeerClient();

  // Passes the body to `sink`, whose exceptions propagate. It passes no more than the query's
  // range, and for kComplete no less. It waits for the body indefinitely, except for a status.
  Result SendRequest(const PeerEndpoint& peer, const PeerQuery& query, const Sink& sink,
                     const std::stop_token& stop);

  // Returns nullopt unless `peer` responds promptly, and has or is fetching the part.
  std::optional<uint64_t> GetRemainingBytes(const PeerEndpoint& peer, const std::string& part_id,
                                            const std::stop_token& stop);

 private:
  std::shared_ptr<void> multi_handle_;
  std::shared_ptr<void> easy_handle_;
};

}  // namespace lockstep
