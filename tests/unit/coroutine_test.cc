// Tests Coroutine on the simulator's loop. Most failures here are lifetime errors, which only
// `scripts/sanitize address` reports.
#include "common/runtime/coroutine.h"

#include <gtest/gtest.h>

#include <stdexcept>
#include <string>

#include "tests/simulation/loops/scheduler.h"

namespace lockstep {
namespace {

class CoroutineTest : public testing::Test {
 protected:
  void RunUntil(int time_ms) {
    while (scheduler_.RunNext(Duration(time_ms))) {
    }
  }

  Coroutine<std::string> ReturnAfter(int delay_ms, std::string text) {
    if (delay_ms > 0) co_await Sleep(loop_, Duration(delay_ms));
    co_return text;
  }

  // Appends `text` to `trace_` after 10 ms and again after 20 ms.
  Coroutine<> AppendTwice(std::string text) {
    trace_ += co_await ReturnAfter(10, text);
    trace_ += co_await ReturnAfter(10, text);
  }

  Coroutine<> CallAfter(int delay_ms, Task callback) {
    // Allocates on the heap, so that AddressSanitizer detects a use after `callback` has destroyed
    // the coroutine frame.
    const std::string local(100, 'x');
    co_await ReturnAfter(delay_ms, "");
    callback();
    trace_ += local.back();
  }

  // Traces "x" after `callback`, and "y" only if `callback` has not cancelled the coroutine.
  Coroutine<> CallNested(int delay_ms, Task callback) {
    co_await CallAfter(delay_ms, std::move(callback));
    trace_ += "y";
  }

  // Awaits an operation that `callback_` completes and `operation_` observes.
  Coroutine<> AwaitOperation(Task before_start = [] {}) {
    before_start();
    trace_ += co_await AwaitCallback<std::string>([this](auto done) {
      callback_ = std::move(done);
      Subscription operation = std::make_shared<char>();
      operation_ = operation;
      return operation;
    });
  }

  sim::Scheduler scheduler_{1};
  sim::SimLoop loop_{scheduler_, "test"};
  std::string trace_;
  std::function<void(std::string)> callback_;
  std::weak_ptr<const void> operation_;
  Coroutine<> coroutine_;
};

TEST_F(CoroutineTest, RunsInSimulatedTime) {
  EXPECT_FALSE(coroutine_.is_running());
  coroutine_.Start(AppendTwice("a"));
  RunUntil(19);
  EXPECT_EQ(trace_, "a");
  EXPECT_TRUE(coroutine_.is_running());
  RunUntil(20);
  EXPECT_EQ(trace_, "aa");
  EXPECT_FALSE(coroutine_.is_running());
}

TEST_F(CoroutineTest, RunsOnlyWhenStartedAndMayFinishSynchronously) {
  Coroutine<> pending = CallNested(0, [] {});
  EXPECT_EQ(trace_, "");
  coroutine_.Start(std::move(pending));
  EXPECT_EQ(trace_, "xy");
  EXPECT_FALSE(coroutine_.is_running());
}

TEST_F(CoroutineTest, StartCancelsThePreviousCoroutinesTimer) {
  coroutine_.Start(AppendTwice("a"));
  RunUntil(15);
  coroutine_.Start(AppendTwice("b"));
  RunUntil(100);
  EXPECT_EQ(trace_, "abb");
}

TEST_F(CoroutineTest, ReturnsTheCallbacksArgumentAndReleasesTheSubscription) {
  coroutine_.Start(AwaitOperation());
  callback_("result");
  EXPECT_EQ(trace_, "result");
  EXPECT_TRUE(operation_.expired());
}

TEST_F(CoroutineTest, CancellationReleasesTheSubscriptionAndIgnoresALateCallback) {
  coroutine_.Start(AwaitOperation());
  EXPECT_FALSE(operation_.expired());
  coroutine_ = {};
  EXPECT_TRUE(operation_.expired());
  callback_("late");
  EXPECT_EQ(trace_, "");
}

TEST_F(CoroutineTest, StartsNoOperationAfterCancellingItself) {
  coroutine_.Start(AwaitOperation([this] { coroutine_ = {}; }));
  EXPECT_FALSE(callback_);
}

TEST_F(CoroutineTest, ACallbackMayDestroyTheRunningCoroutine) {
  for (const int delay_ms : {0, 10}) {
    trace_.clear();
    auto owner = std::make_unique<Coroutine<>>();
    owner->Start(CallNested(delay_ms, [&] { owner.reset(); }));
    RunUntil(10 * delay_ms);
    EXPECT_EQ(trace_, "x");
  }
}

TEST_F(CoroutineTest, ACallbackMayRestartTheRunningCoroutine) {
  for (const int delay_ms : {0, 10}) {
    trace_.clear();
    coroutine_.Start(CallNested(delay_ms, [this] { coroutine_.Start(AppendTwice("b")); }));
    RunUntil(100 + 10 * delay_ms);
    EXPECT_EQ(trace_, "xbb");
  }
}

TEST_F(CoroutineTest, AnExceptionPropagatesOutOfStartOrTheLoop) {
  const Task fail = [] { throw std::runtime_error("failed"); };
  EXPECT_THROW(coroutine_.Start(CallNested(0, fail)), std::runtime_error);
  coroutine_.Start(CallNested(10, fail));
  EXPECT_THROW(RunUntil(100), std::runtime_error);
  EXPECT_FALSE(coroutine_.is_running());
  EXPECT_EQ(trace_, "");
}

TEST_F(CoroutineTest, AnExceptionAfterACancellationIsNotLost) {
  const auto cancel_and_fail = [this] {
    coroutine_ = {};
    throw std::runtime_error("after the cancellation");
  };
  coroutine_.Start(CallNested(10, cancel_and_fail));
  EXPECT_THROW(RunUntil(100), std::runtime_error);
}

TEST_F(CoroutineTest, ASimulatedCrashTerminatesTheProcess) {
  bool has_terminated = false;
  sim::SimLoop loop(scheduler_, "crashing", [&](const std::string&) { has_terminated = true; });
  const auto crash = [&]() -> Coroutine<> {
    co_await Sleep(loop, Duration(1));
    throw sim::Crash();
  };
  coroutine_.Start(crash());
  RunUntil(100);
  EXPECT_TRUE(has_terminated);
}

TEST_F(CoroutineTest, ReturnsAWorkersResultUnlessCancelled) {
  const auto append = [this](std::string text) -> Coroutine<> {
    trace_ += co_await RunOnWorker(loop_, [text] { return text; });
  };
  coroutine_.Start(append(std::string(100, 'a')));
  coroutine_.Start(append("b"));
  RunUntil(100);
  EXPECT_EQ(trace_, "b");
}

}  // namespace
}  // namespace lockstep
