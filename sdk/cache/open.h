// Selects a back end or a store by URL scheme, among those that were built. Neither connects before
// its first request. To link only one, call its own function, such as OpenRedis.
#pragma once

#include <memory>
#include <string>

#include "sdk/cache/backend.h"
#include "sdk/cache/store.h"

namespace lockstep::cache {

// redis:// or memcached://. In Lockstep::cache_backends.
std::shared_ptr<Backend> OpenBackend(const std::string& url, const BackendOptions& options = {});

// mysql://, mongodb:// or mongodb+srv://. In Lockstep::cache_stores.
std::shared_ptr<Store> OpenStore(const std::string& url, const StoreOptions& options = {});

}  // namespace lockstep::cache
