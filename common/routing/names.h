// Validation and parsing of names, version labels, integers and addresses. Names are used in znode
// paths, file paths and HTTP headers, so only characters that are safe in all three are accepted.
// The Check and Parse functions throw an Error on invalid input.
#pragma once

#include <string>
#include <string_view>

namespace lockstep {

// For datasets, services and nodes: up to 100 letters, digits, '.', '_' and '-', starting with a
// letter or digit.
bool IsValidName(std::string_view text);

// A version may also contain ':' and '+', as timestamps and build labels do.
bool IsValidVersion(std::string_view text);

// Each returns `text`, or throws an Error that states the violated rule.
std::string CheckName(std::string_view kind, std::string_view text);
std::string CheckDatasetName(std::string_view text);
std::string CheckVersion(std::string_view text);

// Each shard counts as a service, named "<service>@<shard>". Shards are numbered from 0.
inline constexpr int kMaxShards = 256;
std::string ShardName(std::string_view service, int shard);

// Returns `service` without any "@<shard>" suffix.
std::string StripShardSuffix(std::string_view service);

// Accepts the name of a service or of a shard.
std::string CheckServiceName(std::string_view text);

// Parses an integer from `min_value` to `max_value`, inclusive.
int ParseInteger(std::string_view text, int min_value, int max_value);

struct Address {
  std::string host;  // An IPv6 address has no brackets here.
  int port = 0;
};

// Reads HOST:PORT or [IPV6]:PORT.
Address ParseAddress(std::string_view text);
std::string FormatAddress(const Address& address);

// As ParseAddress, but also accepts a bare port, which means 127.0.0.1.
Address ParseLocalAddress(std::string_view text);

}  // namespace lockstep
