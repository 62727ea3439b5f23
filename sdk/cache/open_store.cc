#include "common/base/error.h"
#include "sdk/cache/mongodb/mongodb.h"
#include "sdk/cache/mysql/mysql.h"
#include "sdk/cache/open.h"

namespace lockstep::cache {

std::shared_ptr<Store> OpenStore(const std::string& url,
                                 [[maybe_unused]] const StoreOptions& options) {
  if (url.starts_with("mysql://")) {
#ifdef LOCKSTEP_CACHE_MYSQL
    return OpenMysql(url, options);
#else
    ThrowInvalidInput("this program was built without MySQL, which needs MariaDB Connector/C");
#endif
  }
  if (url.starts_with("mongodb://") || url.starts_with("mongodb+srv://")) {
#ifdef LOCKSTEP_CACHE_MONGODB
    return OpenMongodb(url, options);
#else
    ThrowInvalidInput("this program was built without MongoDB, which needs libmongoc");
#endif
  }
  ThrowInvalidInput("a store's URL must begin with mysql:// or mongodb://");
}

}  // namespace lockstep::cache
