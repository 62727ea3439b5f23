// Sends a ZooKeeper request from a test and blocks until it has a reply.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>

#include "common/runtime/asio_loop.h"
#include "common/zookeeper/client.h"

namespace lockstep::test {

// Runs `loop` and repeats `send_request` after each connection loss until ZooKeeper replies. Throws
// if `client` does not connect within `connect_timeout`.
inline zk::Reply RetryUntilReply(AsioLoop& loop, const zk::Client& client, Duration connect_timeout,
                                 const std::function<void(zk::ReplyCallback)>& send_request) {
  for (;;) {
    if (!loop.RunUntil([&] { return client.connected(); }, connect_timeout)) {
      throw std::runtime_error("timed out connecting to the test's ZooKeeper");
    }
    std::optional<zk::Reply> reply;
    send_request([&](zk::Reply received_reply) { reply = std::move(received_reply); });
    loop.RunUntil([&] { return reply.has_value(); });
    if (reply->code != zk::Code::kDisconnected) return *reply;
  }
}

}  // namespace lockstep::test
