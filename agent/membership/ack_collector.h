// Collects the acknowledgements that callers send to a withdrawn node, so that one ZooKeeper write
// stores all of them. Use it on its loop only.
#pragma once

#include <string>

#include "agent/network/datagram_transport.h"
#include "common/model/records.h"

namespace lockstep {

std::string FormatAckMessage(const AckRound& round, const std::string& caller);

// How long a caller retries the collector before it writes its acknowledgement to ZooKeeper. Grows
// with `expected_count`: a burst delays the collector, and mass timeouts would overload ZooKeeper.
Duration GetAckTimeout(int64_t expected_count);

class AckCollector {
 public:
  // `wake` is called when batch() has changed.
  AckCollector(Loop& loop, DatagramTransport& transport, std::string token, Task wake);

  [[nodiscard]] const AckEndpoint& endpoint() const { return endpoint_; }

  // Incremented whenever batch() changes. The batch may be too long to compare on every pass.
  [[nodiscard]] uint64_t revision() const { return revision_; }

  // Updated when all expected callers have acknowledged, or when the flush timer fires.
  [[nodiscard]] const AckBatch& batch() const { return batch_; }

  // Call it for a new session, which may restart the round numbers, and at the end of a rollout.
  void Reset() {
    received_ = batch_ = {};
    received_bytes_ = 0;
    ++revision_;
  }

 private:
  bool OnMessage(std::string_view message);
  void Flush();

  Loop& loop_;
  const AckEndpoint endpoint_;
  const Task wake_;
  AckBatch received_;
  size_t received_bytes_ = 0;  // Encoded size of `received_.callers`.
  AckBatch batch_;
  uint64_t revision_ = 0;
  Subscription timer_;
  Subscription listener_;
};

}  // namespace lockstep
