// The host and port of a server.
#pragma once

#include <fmt/core.h>

#include <string>

namespace lockstep::cache::internal {

struct Address {
  std::string host;  // An IPv6 address has no brackets.
  int port = 0;

  [[nodiscard]] std::string ToString() const { return fmt::format("{}:{}", host, port); }
  auto operator<=>(const Address&) const = default;
};

}  // namespace lockstep::cache::internal
