// Parses a server URL. Error messages never quote the URL, since it may contain a password.
#pragma once

#include <string>
#include <vector>

#include "sdk/cache/net/address.h"

namespace lockstep::cache::internal {

// Percent escapes are decoded.
struct Url {
  std::string user;
  std::string password;
  Address address;
  std::string path;            // Without its leading slash.
  std::vector<Address> seeds;  // From "?seed=HOST:PORT&seed=...", the only query that is read.
};

Url ParseUrl(const std::string& text, int default_port);

}  // namespace lockstep::cache::internal
