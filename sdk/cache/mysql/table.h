// The table's schema and random id. The id is stored as a row whose key is one byte longer than any
// user key, so it is replicated with the other rows and deleted when the table is emptied.
#pragma once

#include "sdk/cache/mysql/connection.h"
#include "sdk/cache/store.h"

namespace lockstep::cache::internal {

// Returns a cheap query for the id. It selects no row once the table has been emptied, recreated or
// altered to compare keys as text; the caller must then call EnsureTable.
std::string BuildTableIdQuery(const std::string& table);
TableId ParseTableId(const std::string& cell);

// Creates the table if `options.create_table` is set, throws an Error if its schema is wrong, and
// inserts an id if it has none. Returns the id.
TableId EnsureTable(MysqlConnection& connection, const StoreOptions& options, Instant deadline);

}  // namespace lockstep::cache::internal
