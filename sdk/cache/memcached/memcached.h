// The Backend for memcached 1.6.10 or later: one server, with no proxy in between.
#pragma once

#include <memory>
#include <string>

#include "sdk/cache/backend.h"

namespace lockstep::cache {

// memcached://HOST[:PORT]
std::shared_ptr<Backend> OpenMemcached(const std::string& url, const BackendOptions& options = {});

}  // namespace lockstep::cache
