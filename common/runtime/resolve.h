// Host name resolution. Thread-safe.
#pragma once

#include <optional>
#include <string>

namespace lockstep {

bool IsIpAddress(const std::string& host);

// Returns an IP address of `host`, preferring IPv4, or nullopt if the lookup fails. Blocks unless
// `host` is already an IP address.
std::optional<std::string> ResolveHost(const std::string& host);

}  // namespace lockstep
