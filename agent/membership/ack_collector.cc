#include "agent/membership/ack_collector.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <sstream>

namespace lockstep {
namespace {

constexpr std::string_view kAckMessagePrefix = "lockstep-ack-1";

// Keeps the presence znode far below ZooKeeper's size limit. Further callers write to ZooKeeper.
constexpr size_t kMaxAckBatchBytes = 400'000;
constexpr size_t kMaxCallerIdBytes = 210;

}  // namespace

std::string FormatAckMessage(const AckRound& round, const std::string& caller) {
  return fmt::format("{} {} {} {} {}", kAckMessagePrefix, round.ack_endpoint.token, round.number,
                     round.expected_ack_count, caller);
}

Duration GetAckTimeout(int64_t expected_count) {
  return Duration(std::clamp<int64_t>(100 + expected_count / 2, 100, 2000));
}

AckCollector::AckCollector(Loop& loop, DatagramTransport& transport, std::string token, Task wake)
    : loop_(loop),
      endpoint_(transport.address().empty() ? AckEndpoint()
                                            : AckEndpoint{transport.address(), std::move(token)}),
      wake_(std::move(wake)),
      listener_(transport.Listen([this](std::string_view message) { return OnMessage(message); })) {
}

bool AckCollector::OnMessage(std::string_view message) {
  std::istringstream stream{std::string(message)};
  std::string prefix;
  std::string token;
  int64_t round = 0;
  size_t expected_count = 0;
  std::string caller;
  std::getline(stream >> prefix >> token >> round >> expected_count >> std::ws, caller);
  if (!stream || prefix != kAckMessagePrefix || token != endpoint_.token ||
      round < received_.round || caller.size() > kMaxCallerIdBytes) {
    return false;
  }
  if (round > received_.round) {
    received_ = {round};
    received_bytes_ = 0;
  }
  if (received_bytes_ >= kMaxAckBatchBytes) return false;
  if (received_.callers.insert(caller).second)
    received_bytes_ += caller.size() + std::strlen(R"("",)");
  if (received_.callers.size() >= expected_count || received_bytes_ >= kMaxAckBatchBytes) {
    Flush();
  } else if (!timer_) {
    // Longer than the callers' timeout.
    timer_ = loop_.RunAfter(GetAckTimeout(static_cast<int64_t>(expected_count)) + Duration(50),
                            [this] { Flush(); });
  }
  return true;
}

void AckCollector::Flush() {
  timer_ = nullptr;
  batch_ = received_;
  ++revision_;
  wake_();
}

}  // namespace lockstep
