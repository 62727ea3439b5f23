#include "sdk/cache/open.h"

// Makes the linker find every client.
bool CanOpenCacheAndStore(const char* cache_url, const char* store_url) {
  return lockstep::cache::OpenBackend(cache_url) && lockstep::cache::OpenStore(store_url);
}
