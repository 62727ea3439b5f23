// Proves repeatedly for how long a held lock cannot pass to another contender.
//
// The proof is an acknowledged write that checks the lock's znode. A read is insufficient, because
// a follower that is partitioned from its leader still answers reads. While no lock is held,
// periodic reads give LeaseCalculator the recent send times from which it computes the first lease.
// If a request goes unanswered, the session moves to another server long before the client itself
// would notice. Runs on the loop's thread.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>

#include "common/zookeeper/session.h"
#include "coordinator/lock/lease_calculator.h"

namespace lockstep {

class LeaseKeeper {
 public:
  // Construct it before `session` has connected.
  LeaseKeeper(Loop& loop, zk::Session& session)
      : loop_(loop),
        session_(session),
        session_subscription_(session.Subscribe([this](zk::Event event) {
          timer_ = nullptr;
          request_lifetime_.Reset();
          if (event != zk::Event::kConnected) return;
          calculator_.emplace(session_.connect_time(), session_.timeout());
          SendRequest();
        })) {}

  // `on_renewed` gets each lease on the znode `holder_znode_path`, starting with the first whose
  // `terminate_at` is more than a tenth of the session timeout away.
  void StartRenewing(std::string holder_znode_path, std::function<void(const Lease&)> on_renewed) {
    holder_znode_path_ = std::move(holder_znode_path);
    on_renewed_ = std::move(on_renewed);
    lease_granted_ = false;
    SendRequest();
  }

  void StopRenewing() {
    holder_znode_path_.clear();
    SendRequest();
  }

 private:
  void SendRequest() {
    if (!session_.connected()) return;
    request_lifetime_.Reset();
    timer_ = loop_.RunAfter(session_.timeout() / 8 * (1 << timeout_count_), [this] {
      timeout_count_ = std::min(timeout_count_ + 1, 3);
      session_.Reconnect();
    });
    auto on_reply =
        request_lifetime_.Guard(std::bind_front(&LeaseKeeper::OnReply, this, loop_.Now()));
    if (holder_znode_path_.empty()) return session_.Exists("/", nullptr, std::move(on_reply));
    // The read is answered at once, so the next lease can count from it even if writes are slow.
    session_.Exists(
        "/", nullptr,
        request_lifetime_.Guard([this, send_time = loop_.Now()](const zk::Reply& reply) {
          if (reply.code != zk::Code::kDisconnected)
            calculator_->RecordReply(send_time, loop_.Now());
        }));
    session_.Commit({zk::Op::Check(holder_znode_path_)}, std::move(on_reply));
  }

  void OnReply(Instant send_time, const zk::Reply& reply) {
    const Duration timeout = session_.timeout();
    timer_ = loop_.RunAfter(holder_znode_path_.empty() ? timeout / 5 : timeout / 20,
                            [this] { SendRequest(); });
    if (reply.code == zk::Code::kDisconnected) return;
    const Instant now = loop_.Now();
    if (now - send_time < timeout / 8) timeout_count_ = 0;
    calculator_->RecordReply(send_time, now);
    if (holder_znode_path_.empty() || !reply.ok()) return;
    // After this process has been suspended, the first leases may expire too soon to start the
    // command.
    const Lease lease = calculator_->ComputeLease(send_time);
    lease_granted_ = lease_granted_ || lease.terminate_at > now + timeout / 10;
    if (lease_granted_) on_renewed_(lease);
  }

  Loop& loop_;
  zk::Session& session_;
  std::string holder_znode_path_;  // Empty while no lock is held.
  std::function<void(const Lease&)> on_renewed_;
  bool lease_granted_ = false;
  std::optional<LeaseCalculator> calculator_;
  int timeout_count_ = 0;  // Consecutive. Each doubles the next timeout, to allow for a slow disk.
  Subscription timer_;     // For the next request, or the timeout of the pending one.
  Subscription session_subscription_;
  Lifetime request_lifetime_;  // Only the latest request counts.
};

}  // namespace lockstep
