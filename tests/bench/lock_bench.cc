// Measures lock throughput. Each contender has a session and a thread, and releases the lock
// as soon as it has acquired it.
//
// Usage: lock_bench ADDRESS sequential|exclusive. Each input line, "PATH CONTENDERS MILLISECONDS",
// is answered with "HAND_OFFS NANOSECONDS LONGEST_WAIT_NANOSECONDS". A hand-off is an acquisition
// by a contender other than the previous holder.
#include <atomic>
#include <iostream>
#include <latch>
#include <list>
#include <thread>

#include "common/base/error.h"
#include "common/base/identity.h"
#include "common/runtime/asio_loop.h"
#include "common/runtime/program.h"
#include "common/zookeeper/lock.h"
#include "common/zookeeper/session.h"

namespace lockstep {
namespace {

struct Contender {
  explicit Contender(const std::string& address)
      : session(loop, {address, std::chrono::minutes(1)}) {
    if (!loop.RunUntil([&] { return session.connected(); }, std::chrono::minutes(1))) {
      ThrowFailure("cannot reach ZooKeeper at {}", address);
    }
  }

  void SendAndWaitForReply(const std::function<void(zk::ReplyCallback)>& send_request) {
    bool has_reply = false;
    send_request([&](const zk::Reply& /*reply*/) { has_reply = true; });
    loop.RunUntil([&] { return has_reply; });
  }

  AsioLoop loop;
  zk::Session session;
};

class LockBenchmark {
 public:
  LockBenchmark(zk::LockKind kind, std::string path) : kind_(kind), path_(std::move(path)) {}

  std::string Run(std::list<Contender>& contenders, size_t contender_count, Duration duration) {
    contenders.front().SendAndWaitForReply(
        [&](auto done) { contenders.front().session.CreatePath(path_, std::move(done)); });
    std::vector<std::jthread> threads;
    for (Contender& contender : contenders) {
      if (threads.size() < contender_count) threads.emplace_back([&] { Contend(contender); });
    }
    const Instant started_at = std::chrono::steady_clock::now();
    end_time_ = started_at + duration;
    start_latch_.count_down();
    threads.clear();
    const std::chrono::nanoseconds elapsed = std::chrono::steady_clock::now() - started_at;
    return fmt::format("{} {} {}", handoff_count_.load(), elapsed.count(),
                       max_wait_.load().count());
  }

 private:
  void Contend(Contender& contender) {
    Instant requested_at;
    bool is_finished = false;
    std::unique_ptr<zk::Lock> lock;
    const auto request_lock = [&] {
      requested_at = contender.loop.Now();
      is_finished = requested_at >= end_time_;
      if (!is_finished) lock->Acquire(1);
    };
    lock = zk::MakeLock(kind_, contender.loop, contender.session, path_, GenerateRandomId(), [&] {
      if (!lock->held()) return;
      RecordAcquisition(contender, contender.loop.Now() - requested_at);
      lock->Release();
      request_lock();
    });
    start_latch_.wait();
    request_lock();
    contender.loop.RunUntil([&] { return is_finished && lock->znode_path().empty(); });
    contender.SendAndWaitForReply(
        [&](auto on_reply) { contender.session.Sync(std::move(on_reply)); });
  }

  void RecordAcquisition(const Contender& contender, std::chrono::nanoseconds wait_time) {
    max_wait_ = std::max(max_wait_.load(), wait_time);
    if (last_holder_.exchange(&contender) != &contender) ++handoff_count_;
  }

  const zk::LockKind kind_;
  const std::string path_;
  std::latch start_latch_{1};
  Instant end_time_;
  std::atomic<int64_t> handoff_count_ = 0;
  std::atomic<std::chrono::nanoseconds> max_wait_{};
  std::atomic<const Contender*> last_holder_ = nullptr;
};

ExitCode ProcessRequests(const std::vector<std::string>& arguments) {
  if (arguments.size() != 2) ThrowInvalidInput("usage: lock_bench ADDRESS sequential|exclusive");
  const auto kind =
      arguments[1] == "exclusive" ? zk::LockKind::kExclusive : zk::LockKind::kSequential;
  std::list<Contender> contenders;
  std::string path;
  size_t contender_count = 0;
  for (int milliseconds = 0; std::cin >> path >> contender_count >> milliseconds;) {
    while (contenders.size() < contender_count) contenders.emplace_back(arguments[0]);
    std::cout << LockBenchmark(kind, path).Run(contenders, contender_count, Duration(milliseconds))
              << std::endl;
  }
  return ExitCode::kSuccess;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::RunProgram("lock_bench",
                              [&] { return lockstep::ProcessRequests({argv + 1, argv + argc}); });
}
