// The Backend for Redis 6.2 or later: one primary, or a cluster, which is detected on connecting.
#pragma once

#include <memory>
#include <string>

#include "sdk/cache/backend.h"

namespace lockstep::cache {

// redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE][?seed=HOST:PORT&...]
// Seeds are further nodes of a cluster, which are tried if the first is down.
std::shared_ptr<Backend> OpenRedis(const std::string& url, const BackendOptions& options = {});

}  // namespace lockstep::cache
