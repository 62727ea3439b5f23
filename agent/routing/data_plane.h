// The interface through which an agent controls its service's traffic. A RoutingConfig contains
// both the routes and the gate, so applying one also closes or opens the node. Owned by the Agent;
// use it on its loop only.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "common/base/units.h"
#include "common/routing/request_counts.h"
#include "common/routing/routing_config.h"

namespace lockstep {

class DataPlane {
 public:
  virtual ~DataPlane() = default;

  // The current config. Initially, the one that the previous agent process left.
  [[nodiscard]] virtual const RoutingConfig& routing_config() const = 0;

  // Persists `config` before it returns, or throws. An implementation that can apply `config`
  // without the disk does so instead of throwing.
  virtual void Apply(const RoutingConfig& config) = 0;

  // The sequence number of the current config.
  [[nodiscard]] virtual uint64_t sequence() const = 0;

  // True once the service uses no config older than `sequence`: the requests that its gate would
  // not admit have ended, and so have the calls to the nodes that it withdraws. After returning
  // false, the data plane calls its progress callback when the result may have changed.
  virtual bool HasConverged(uint64_t sequence) = 0;

  // Returns true if the data plane's files have been deleted. The next Apply() writes them again.
  virtual bool DetectDeletion() { return false; }

  // Aborts the requests that HasConverged() waits for, if the implementation can.
  virtual void AbortRequests() {}

  // True once new requests use config `sequence` or a later one. Older requests may still run.
  [[nodiscard]] virtual bool IsApplied(uint64_t /*sequence*/) const { return true; }

  // How many requests AbortRequests() has closed since the agent started.
  [[nodiscard]] virtual int GetAbortedRequestCount() const { return 0; }

  // The latest time at which an unfinished request lost its connection at the gate. It may be later
  // than the true time but never earlier, and is current once HasConverged() is true for a closed
  // gate. A change triggers the progress callback. nullopt if there was no abort, if no call port
  // adds the version header to the service's calls, or if the time is unknown.
  [[nodiscard]] virtual std::optional<Instant> GetLastAbortTime() const { return std::nullopt; }

  // Why requests cannot pass an open gate, such as "as its service refuses connections". Empty if
  // no failure is known.
  [[nodiscard]] virtual std::string DescribeFailure() const { return ""; }

  // Whether the service itself, and not only the data plane, is a cause of DescribeFailure().
  [[nodiscard]] virtual bool IsServiceDown() const { return false; }

  // Sets the /ready response of a data plane that serves it while the agent is down.
  virtual void SetReady(bool /*is_ready*/) {}

  // Whether there are requests to abort after drain_timeout although no swap is in progress. The
  // data plane waits without limit until SetDrainTimeout() is called.
  [[nodiscard]] virtual bool NeedsDrainTimeout() const { return false; }
  virtual void SetDrainTimeout(Duration /*timeout*/) {}

  // Requests without a version header that an observing gate admitted. nullopt if not counted.
  [[nodiscard]] virtual std::optional<uint64_t> unversioned_request_count() const {
    return std::nullopt;
  }

  // Whether a gate reports its requests to this agent. A change triggers the progress callback.
  [[nodiscard]] virtual bool CountsRequests() const { return false; }

  // Returns the requests that have been counted since the previous call.
  virtual RequestCountsByVersions TakeRequestCounts() { return {}; }

  // Makes TakeRequestCounts() include the requests that have been answered by now, and then calls
  // `done` from the loop, even after a failure. Returns false, without that call, if the counts are
  // always at most 100 ms old. Otherwise they are at most 2 s old without it.
  virtual bool RefreshRequestCounts(const std::function<void()>& /*done*/) { return false; }
};

}  // namespace lockstep
