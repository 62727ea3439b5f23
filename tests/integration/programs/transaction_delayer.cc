#include "tests/integration/programs/transaction_delayer.h"

#include <netinet/in.h>

#include <cstring>

namespace lockstep::test {
namespace {

// A message starts with its length and its request's id. A request then has its type. A reply has
// a transaction id and an error, and then the type of its first result.
constexpr size_t kInt32Bytes = 4;
constexpr size_t kRequestIdOffset = 4;
constexpr size_t kRequestTypeOffset = 8;
constexpr size_t kFirstResultOffset = 20;
constexpr int32_t kMultiRequestType = 14;
constexpr int32_t kErrorResult = -1;

int32_t ReadInt32(std::string_view bytes, size_t offset) {
  uint32_t value = 0;
  if (bytes.size() >= offset + kInt32Bytes) std::memcpy(&value, bytes.data() + offset, kInt32Bytes);
  return static_cast<int32_t>(ntohl(value));
}

}  // namespace

TransactionDelayer::TransactionDelayer(int server_port)
    : relay_(server_port, std::bind_front(&TransactionDelayer::FilterMessages, this)) {}

void TransactionDelayer::DelayNextWriteTo(std::string path) {
  delayed_path_ = std::move(path);
  state_ = State::kArmed;
}

bool TransactionDelayer::WaitUntilIntercepted() const {
  return WaitUntil([this] { return state_ == State::kIntercepted; });
}

TransactionDelayer::Result TransactionDelayer::Release() {
  state_ = State::kReleased;
  relay_.RerunFilter();
  const bool has_reply = WaitUntil([this] { return state_ == State::kIdle; });
  return has_reply ? result_.load() : Result::kNoReply;
}

// Returns the size of the complete messages in `bytes` that precede the first delayed one.
size_t TransactionDelayer::FilterMessages(Relay::Direction direction, std::string_view bytes) {
  for (size_t offset = 0;;) {
    const size_t size = kInt32Bytes + static_cast<uint32_t>(ReadInt32(bytes, offset));
    const std::string_view message = bytes.substr(offset, size);
    if (message.size() < size) return offset;
    if (direction == Relay::Direction::kToClient) {
      RecordResult(message);
    } else if (ShouldDelay(message)) {
      return offset;
    }
    offset += size;
  }
}

bool TransactionDelayer::ShouldDelay(std::string_view request) {
  const State state = state_;
  if (state == State::kReleased) state_ = State::kDelivered;
  if (state != State::kArmed) return state == State::kIntercepted;
  if (ReadInt32(request, kRequestTypeOffset) != kMultiRequestType ||
      !request.contains(delayed_path_)) {
    return false;
  }
  intercepted_request_id_ = ReadInt32(request, kRequestIdOffset);
  state_ = State::kIntercepted;
  return true;
}

void TransactionDelayer::RecordResult(std::string_view reply) {
  if (state_ != State::kDelivered || ReadInt32(reply, kRequestIdOffset) != intercepted_request_id_)
    return;
  const bool refused = ReadInt32(reply, kFirstResultOffset) == kErrorResult;
  result_ = refused ? Result::kRefused : Result::kCommitted;
  state_ = State::kIdle;
}

}  // namespace lockstep::test
