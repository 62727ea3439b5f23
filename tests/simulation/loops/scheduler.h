// Simulated time, and the event loops of simulated processes. Everything runs on one thread, and
// one seed determines every random choice.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "common/runtime/loop.h"

namespace lockstep::sim {

// Thrown to terminate a process during a task. The product catches only std::exception.
struct Crash {};

class SimLoop;

inline constexpr WallTime kSimulationStartTime{std::chrono::days(20'000)};

class Scheduler {
 public:
  explicit Scheduler(uint64_t seed) : random_(seed) {}

  // These do not use the standard distributions, which differ between libraries.
  int RandomInt(int min_value, int max_value);
  bool OneIn(int count) { return count > 0 && RandomInt(1, count) == 1; }
  Duration RandomMilliseconds(int min_value, int max_value) {
    return Duration(RandomInt(min_value, max_value));
  }
  template <typename List>
  auto& PickRandom(List& list) {
    return *std::next(list.begin(), RandomInt(0, static_cast<int>(list.size()) - 1));
  }

  [[nodiscard]] Duration now() const { return now_; }

  // Schedules an event outside any process, such as a network delivery. Equal times run in order.
  void ScheduleAt(Duration time, Task event);
  void ScheduleAfter(Duration delay, Task event) { ScheduleAt(now_ + delay, std::move(event)); }

  // Runs one task of a random process or, if none is ready, the next event due by `until`. Returns
  // false if there was nothing to run.
  bool RunNext(Duration until);

  // The process whose task is running; empty during an event.
  [[nodiscard]] const std::string& running_process() const { return running_process_; }

 private:
  friend class SimLoop;

  std::mt19937_64 random_;
  Duration now_{};
  std::multimap<Duration, Task> events_;
  std::vector<SimLoop*> loops_;
  std::string running_process_;
};

class SimLoop final : public Loop {
 public:
  // `on_termination` gets the message of an exception thrown by a task, or an empty string for a
  // Crash. It may destroy the loop.
  SimLoop(Scheduler& scheduler, std::string name,
          std::function<void(const std::string&)> on_termination = nullptr);
  ~SimLoop() override;

  [[nodiscard]] Instant Now() const override { return Instant() + scheduler_.now(); }
  [[nodiscard]] WallTime WallTimeNow() const override;
  void Post(Task task) override { ready_.push_back(std::move(task)); }
  [[nodiscard]] Subscription RunAfter(Duration delay, Task task) override;
  void Offload(Task work, Task done) override;

  // Tasks stay queued during the pause.
  void PauseFor(Duration duration);

  // Returns a callback for scheduler events, which posts `task` if this loop still exists.
  [[nodiscard]] Task MakePostCallback(Task task);

 private:
  friend class Scheduler;

  Scheduler& scheduler_;
  const std::string name_;
  const std::function<void(const std::string&)> on_termination_;
  const Duration clock_skew_;
  std::deque<Task> ready_;
  Duration paused_until_{};
  Lifetime lifetime_;
};

}  // namespace lockstep::sim
