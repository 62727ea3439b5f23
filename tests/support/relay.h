// A loopback TCP proxy that injects network faults between a client and a test's own server.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "common/base/files.h"
#include "tests/support/test_utils.h"

namespace lockstep::test {

// Forwards on its own thread. Each method has taken effect when it returns.
class Relay {
 public:
  enum class Direction { kToServer, kToClient };

  // Gets the bytes of one connection that have been received and not yet forwarded, and returns how
  // many of them to forward. It gets the others again later. Runs on the relay's thread.
  using Filter = std::function<size_t(Direction, std::string_view bytes)>;

  // Starts forwarding to 127.0.0.1:`server_port`.
  explicit Relay(int server_port, Filter filter = nullptr);
  ~Relay();

  [[nodiscard]] std::string address() const { return port_.address(); }

  // Closes every connection, and each new one until Heal(). Clients notice at once.
  void ResetConnections() { SetMode(Mode::kResetting); }

  // Closes every connection and permanently refuses new ones.
  void StopListening();

  [[nodiscard]] int accepted_count() const { return accepted_count_; }

  // Drops all bytes and closes nothing. Clients notice only by their own timeouts.
  void Partition() { SetMode(Mode::kPartitioned); }

  // Forwards requests to the server and discards its replies.
  void DropReplies() { SetMode(Mode::kDroppingReplies); }

  // Resumes forwarding. Closes each connection that lost bytes, since its stream is incomplete.
  void Heal() { SetMode(Mode::kHealthy); }

  // Makes the relay's thread pass the withheld bytes to the filter again. Does not wait for that.
  void RerunFilter() const { WakeThread(); }

 private:
  enum class Mode { kHealthy, kResetting, kPartitioned, kDroppingReplies };

  struct Peer {
    Fd socket;
    std::string withheld_bytes;  // Received from this peer, and not yet passed by the filter.
    std::string unsent_bytes;    // To be sent to this peer.
  };

  struct ProxiedConnection {
    Peer client;
    Peer server;
    bool has_lost_bytes = false;
  };

  void SetMode(Mode mode);
  void WakeThread() const;
  void Run();
  void Accept();
  bool ForwardBytes(ProxiedConnection& connection, Direction direction, bool should_drop) const;

  const int server_port_;
  const Filter filter_;
  const ReservedPort port_;
  Fd listener_;
  Fd wakeup_event_;

  std::atomic<int> accepted_count_ = 0;

  std::mutex mutex_;
  Mode mode_ = Mode::kHealthy;
  bool stopping_ = false;
  std::list<ProxiedConnection> connections_;
  std::thread thread_;
};

}  // namespace lockstep::test
