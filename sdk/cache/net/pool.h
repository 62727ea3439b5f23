// A bounded pool of connections to one server, opened on demand. Borrow throws NotSentFailure if it
// times out or cannot connect. The pool must outlive every PooledConnection.
#pragma once

#include <poll.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "sdk/cache/core/checks.h"
#include "sdk/cache/core/fair_semaphore.h"
#include "sdk/cache/failure.h"
#include "sdk/cache/net/socket.h"

namespace lockstep::cache::internal {

// Thread-safe. Connection must have fd() and reusable(). The latter is false after an interrupted
// request, since a late reply must never be read as the reply to another request.
template <typename Connection>
class Pool {
 public:
  using ConnectFunction = std::function<std::unique_ptr<Connection>(Instant deadline)>;

  class PooledConnection {
   public:
    PooledConnection(PooledConnection&&) noexcept = default;
    ~PooledConnection() {
      if (!connection_ || !connection_->reusable()) return;
      const std::lock_guard lock(pool_.mutex_);
      if (generation_ == pool_.generation_)
        pool_.idle_.push_back({std::move(connection_), Clock::now()});
    }

    Connection* operator->() const { return connection_.get(); }
    Connection& operator*() const { return *connection_; }

   private:
    friend class Pool;
    PooledConnection(Pool& pool, FairSemaphore::Permit permit, uint64_t generation,
                     std::unique_ptr<Connection> connection)
        : pool_(pool),
          permit_(std::move(permit)),
          generation_(generation),
          connection_(std::move(connection)) {}

    Pool& pool_;
    FairSemaphore::Permit permit_;
    uint64_t generation_;
    std::unique_ptr<Connection> connection_;
  };

  Pool(std::string server_description, size_t max_connections, ConnectFunction connect)
      : server_description_(std::move(server_description)),
        connect_(std::move(connect)),
        semaphore_(max_connections) {
    CheckPositive("max_connections", max_connections);
  }

  PooledConnection Borrow(Instant deadline) {
    FairSemaphore::Permit permit = semaphore_.Acquire(deadline);
    if (!permit)
      throw NotSentFailure(server_description_ + ": no connection became available in time");
    const uint64_t generation = generation_;
    for (;;) {
      IdleConnection idle = PopIdleConnection();
      if (!idle.connection)
        return PooledConnection(*this, std::move(permit), generation, OpenConnection(deadline));
      if (!IsClosedByPeer(idle))
        return PooledConnection(*this, std::move(permit), generation, std::move(idle.connection));
    }
  }

  // Closes the idle connections now, and the borrowed ones when they are returned.
  void DiscardConnections() {
    const std::lock_guard lock(mutex_);
    ++generation_;
    idle_.clear();
  }

 private:
  struct IdleConnection {
    std::unique_ptr<Connection> connection;
    Instant idle_since;
  };

  std::unique_ptr<Connection> OpenConnection(Instant deadline) const {
    try {
      return connect_(deadline);
    } catch (const Failure& failure) {
      throw NotSentFailure(failure.what());
    }
  }

  // Requests are never resent, so a server restart must be detected before sending.
  static bool IsClosedByPeer(const IdleConnection& idle) {
    return Clock::now() - idle.idle_since > Duration(1) &&
           AwaitEvents(idle.connection->fd(), POLLIN, Instant()) != 0;
  }

  IdleConnection PopIdleConnection() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return {};
    IdleConnection most_recent = std::move(idle_.back());
    idle_.pop_back();
    return most_recent;
  }

  const std::string server_description_;
  const ConnectFunction connect_;
  FairSemaphore semaphore_;
  std::mutex mutex_;
  std::vector<IdleConnection> idle_;
  std::atomic<uint64_t> generation_ = 0;
};

}  // namespace lockstep::cache::internal
