#include "common/base/error.h"
#include "sdk/cache/memcached/memcached.h"
#include "sdk/cache/open.h"
#include "sdk/cache/redis/redis.h"

namespace lockstep::cache {

std::shared_ptr<Backend> OpenBackend(const std::string& url,
                                     [[maybe_unused]] const BackendOptions& options) {
  if (url.starts_with("redis://")) {
#ifdef LOCKSTEP_CACHE_REDIS
    return OpenRedis(url, options);
#else
    ThrowInvalidInput("this program was built without Redis, which needs hiredis");
#endif
  }
  if (url.starts_with("memcached://")) {
#ifdef LOCKSTEP_CACHE_MEMCACHED
    return OpenMemcached(url, options);
#else
    ThrowInvalidInput("this program was built without memcached");
#endif
  }
  ThrowInvalidInput("a cache's URL must begin with redis:// or memcached://");
}

}  // namespace lockstep::cache
