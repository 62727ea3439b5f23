// The Store for a MongoDB collection. A prepared write is an intent field in the row's document: a
// strong load that sees one is not cached, and the commit applies only if it is still there.
#pragma once

#include <memory>
#include <string>

#include "sdk/cache/store.h"

namespace lockstep::cache {

// `url` is any MongoDB connection string. The database defaults to "lockstep".
// The first call sets the driver's log handler, to one that writes warnings to standard error.
std::shared_ptr<Store> OpenMongodb(const std::string& url, const StoreOptions& options = {});

}  // namespace lockstep::cache
