// A Relay in front of a test's ZooKeeper that delays one transaction, so that it arrives stale.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

#include "tests/support/relay.h"

namespace lockstep::test {

// For a single client. The session timeout must exceed the delay.
class TransactionDelayer {
 public:
  explicit TransactionDelayer(int server_port);

  [[nodiscard]] std::string address() const { return relay_.address(); }

  // Delays the next transaction that contains `path`, and every later request of the client.
  void DelayNextWriteTo(std::string path);
  [[nodiscard]] bool WaitUntilIntercepted() const;

  enum class Result { kNoReply, kCommitted, kRefused };

  // Delivers the delayed transaction, and waits for ZooKeeper's reply.
  [[nodiscard]] Result Release();

 private:
  enum class State { kIdle, kArmed, kIntercepted, kReleased, kDelivered };

  size_t FilterMessages(Relay::Direction direction, std::string_view bytes);
  bool ShouldDelay(std::string_view request);
  void RecordResult(std::string_view reply);

  std::string delayed_path_;
  int32_t intercepted_request_id_ = 0;
  std::atomic<State> state_ = State::kIdle;
  std::atomic<Result> result_ = Result::kNoReply;
  Relay relay_;  // Last, because its thread uses the other members.
};

}  // namespace lockstep::test
