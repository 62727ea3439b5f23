// Best-effort short messages between agents. Correctness never depends on their delivery. Use a
// transport on its loop only.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/routing/names.h"
#include "common/runtime/asio_loop.h"

namespace lockstep {

class DatagramTransport {
 public:
  virtual ~DatagramTransport() = default;

  // The listening address as IP:PORT, or empty if it is not listening.
  [[nodiscard]] virtual std::string address() const = 0;

  // A message is confirmed to its sender if any listener returns true. Duplicates are possible.
  [[nodiscard]] virtual Subscription Listen(std::function<bool(std::string_view)> listener) = 0;

  // Calls `done` on the loop, within `timeout`, with whether the message was confirmed.
  [[nodiscard]] virtual Subscription Send(const std::string& address, std::string message,
                                          Duration timeout, std::function<void(bool)> done) = 0;
};

// Port 0 in `listen_address` selects any free port. If the address is absent or cannot be bound,
// the transport only sends.
std::unique_ptr<DatagramTransport> MakeUdpTransport(AsioLoop& loop,
                                                    const std::optional<Address>& listen_address);

}  // namespace lockstep
