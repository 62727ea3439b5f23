#include "tests/simulation/loops/scheduler.h"

#include <algorithm>

namespace lockstep::sim {

int Scheduler::RandomInt(int min_value, int max_value) {
  return min_value + static_cast<int>(random_() % static_cast<uint64_t>(max_value - min_value + 1));
}

void Scheduler::ScheduleAt(Duration time, Task event) { events_.emplace(time, std::move(event)); }

bool Scheduler::RunNext(Duration until) {
  SimLoop* chosen = nullptr;
  int runnable_count = 0;
  for (SimLoop* const loop : loops_) {
    if (loop->ready_.empty() || loop->paused_until_ > now_) continue;
    if (++runnable_count == 1 || OneIn(runnable_count)) chosen = loop;
  }
  if (!chosen) {
    if (events_.empty() || events_.begin()->first > until) {
      now_ = std::max(now_, until);
      return false;
    }
    const auto event = events_.extract(events_.begin());
    now_ = event.key();
    running_process_.clear();
    event.mapped()();
    return true;
  }
  running_process_ = chosen->name_;
  std::string error_message;
  try {
    const Task task = std::move(chosen->ready_.front());
    chosen->ready_.pop_front();
    task();
    return true;
  } catch (const Crash&) {
    error_message = "";
  } catch (const std::exception& error) {
    if (!chosen->on_termination_) throw;
    error_message = error.what();
  }
  std::function(chosen->on_termination_)(error_message);
  return true;
}

SimLoop::SimLoop(Scheduler& scheduler, std::string name,
                 std::function<void(const std::string&)> on_termination)
    : scheduler_(scheduler),
      name_(std::move(name)),
      on_termination_(std::move(on_termination)),
      clock_skew_(scheduler.RandomMilliseconds(-500, 500)) {
  scheduler_.loops_.push_back(this);
}

SimLoop::~SimLoop() { std::erase(scheduler_.loops_, this); }

WallTime SimLoop::WallTimeNow() const {
  return kSimulationStartTime + scheduler_.now() + clock_skew_;
}

Subscription SimLoop::RunAfter(Duration delay, Task task) {
  auto shared_task = std::make_shared<const Task>(std::move(task));
  scheduler_.ScheduleAfter(std::max(delay, Duration()),
                           lifetime_.Guard([this, timer = std::weak_ptr(shared_task)] {
                             if (timer.expired()) return;
                             Post([timer] {
                               if (const auto live_task = timer.lock()) (*live_task)();
                             });
                           }));
  return shared_task;
}

void SimLoop::Offload(Task work, Task done) {
  scheduler_.ScheduleAfter(scheduler_.RandomMilliseconds(0, 5),
                           MakePostCallback([run = std::move(work), callback = std::move(done)] {
                             run();
                             callback();
                           }));
}

void SimLoop::PauseFor(Duration duration) {
  paused_until_ = std::max(paused_until_, scheduler_.now() + duration);
  scheduler_.ScheduleAt(paused_until_, [] {});
}

Task SimLoop::MakePostCallback(Task task) {
  return lifetime_.Guard([this, run = std::move(task)] { Post(run); });
}

}  // namespace lockstep::sim
