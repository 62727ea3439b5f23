// The production Loop, built on Boost.Asio. Tasks run on the thread that calls RunUntil. This
// header includes no Asio headers.
#pragma once

#include <functional>
#include <memory>

#include "common/runtime/loop.h"

namespace boost::asio {
class io_context;
}

namespace lockstep {

class AsioLoop final : public Loop {
 public:
  AsioLoop();
  // Waits for offloaded work, and discards pending tasks.
  ~AsioLoop() override;

  [[nodiscard]] Instant Now() const override;
  [[nodiscard]] WallTime WallTimeNow() const override { return GetWallTime(); }
  void Post(Task task) override;
  [[nodiscard]] Subscription RunAfter(Duration delay, Task task) override;
  void Offload(Task work, Task done) override;

  // Runs tasks until `condition` returns true. Exceptions from tasks propagate to the caller.
  void RunUntil(const std::function<bool()>& condition);

  // Like the above, but returns false if `timeout` expires first.
  bool RunUntil(const std::function<bool()>& condition, Duration timeout);

  // Counts SIGINT, SIGTERM and SIGHUP in interrupt_count() instead of terminating the process.
  void CatchInterrupts();
  [[nodiscard]] int interrupt_count() const;
  [[nodiscard]] bool interrupted() const { return interrupt_count() > 0; }

  // For sockets.
  boost::asio::io_context& context();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep
