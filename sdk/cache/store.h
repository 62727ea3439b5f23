// The database behind a CachedStore. Implement it to use a schema or a database of your own.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "sdk/cache/row.h"

namespace lockstep::cache {

enum class Mode {
  kStrong,    // No read is older than the last acknowledged write.
  kEventual,  // A read may be stale, for a bounded time.
};

struct Loaded {
  Row row;
  bool cacheable = true;
  TableId table{};  // The Store::Identify value of the table that `row` was read from.
};

struct Edit {
  Change change;
  bool reads_row = true;  // If false, `change` ignores its argument, so the row need not be read.
};

// A write that is not yet visible to readers. Destroying it before Commit aborts the write.
class PreparedWrite {
 public:
  virtual ~PreparedWrite() = default;

  // Returns false if the write was aborted and will never take effect. Throws if that is unknown.
  virtual bool Commit(Instant deadline) = 0;
};

// Must be thread-safe. Throw a Failure when the database fails: an error is not an absent row.
class Store {
 public:
  virtual ~Store() = default;

  // The key namespace of these rows in the cache. It must be the same in every process.
  [[nodiscard]] virtual std::string name() const = 0;

  // Needed only if unrelated tables can have the same name. A cached row is served only to readers
  // of the table that it came from. Called once; after that, Loaded::table updates the id.
  virtual TableId Identify(Instant /*deadline*/) { return {}; }

  // In strong mode, returns the latest committed row. While a prepared write of `key` can still
  // commit, it must either wait for the outcome or set Loaded::cacheable to false.
  virtual Loaded Load(std::string_view key, Mode mode, Instant deadline) = 0;

  // Returns null on a conflict with another writer; the caller then retries. No other write of
  // `key` may commit between the read of the row passed to `edit` and this write's commit.
  virtual std::unique_ptr<PreparedWrite> Prepare(std::string_view key, const Edit& edit,
                                                 Instant deadline) = 0;
};

// For the stores that come with the library.
struct StoreOptions {
  std::string table = "lockstep_rows";  // Or collection. Up to 64 letters, digits and underscores.
  bool create_table = false;
  size_t max_connections = 16;

  // How long a writer that stalls between prepare and commit may block others on its key.
  std::chrono::seconds stall_timeout{5};

  // MongoDB's driver takes no deadline: this is its connect, socket and server selection timeout.
  Duration silence_timeout = std::chrono::seconds(10);
};

}  // namespace lockstep::cache
