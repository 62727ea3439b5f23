// The Store for an InnoDB table in MySQL or MariaDB. A prepared write is an open transaction, whose
// row lock blocks strong loads.
#pragma once

#include <memory>
#include <string>

#include "sdk/cache/store.h"

namespace lockstep::cache {

// mysql://USER[:PASSWORD]@HOST[:PORT]/DATABASE, which must be the primary.
std::shared_ptr<Store> OpenMysql(const std::string& url, const StoreOptions& options = {});

}  // namespace lockstep::cache
