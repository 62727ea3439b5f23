// Sends commands to the primary of one MongoDB database, through a pool of connections.
#pragma once

#include <mongoc/mongoc.h>

#include <atomic>
#include <memory>
#include <string>

#include "sdk/cache/core/fair_semaphore.h"
#include "sdk/cache/store.h"

namespace lockstep::cache::internal {

template <auto kDestroy>
struct Deleter {
  void operator()(auto* object) const { kDestroy(object); }
};

// Owns a bson_t, or null. Held as void, since a template argument would drop bson_t's alignment.
class Document {
 public:
  explicit Document(bson_t* owned = nullptr) : owned_(owned) {}
  [[nodiscard]] bson_t* get() const { return static_cast<bson_t*>(owned_.get()); }
  explicit operator bool() const { return owned_ != nullptr; }

 private:
  static void Free(void* owned) { bson_destroy(static_cast<bson_t*>(owned)); }
  std::unique_ptr<void, Deleter<Free>> owned_;
};

// Thread-safe. No command is ever sent twice.
class MongodbClient {
 public:
  MongodbClient(const std::string& url, const StoreOptions& options);

  // Linearizable in strong mode.
  Document Read(Document command, Mode mode, Instant deadline);

  // Returns once a majority has the write on disk. Returns null for a duplicate key or collection.
  Document Write(Document command, Instant deadline);

  [[nodiscard]] const std::string& database() const { return database_; }

 private:
  Document Run(Document command, Instant deadline);
  bool IsReplicaSet(Instant deadline);

  std::string server_description_;
  std::string database_;
  FairSemaphore semaphore_;
  std::unique_ptr<mongoc_client_pool_t, Deleter<mongoc_client_pool_destroy>> pool_;
  std::atomic<bool> known_replicated_ = false;
};

}  // namespace lockstep::cache::internal
