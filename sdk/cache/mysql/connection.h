// One MySQL or MariaDB session, for one thread at a time. Every operation has a deadline. It never
// reconnects.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "sdk/cache/failure.h"
#include "sdk/cache/net/url.h"
#include "sdk/cache/row.h"

struct st_mysql;

namespace lockstep::cache::internal {

// Thrown on a deadlock or a lock wait timeout.
struct LockConflictFailure : Failure {
  using Failure::Failure;
};

class MysqlConnection {
 public:
  struct Result {
    std::vector<Row> first_cells;     // The first cell of each statement's result.
    uint64_t affected_row_count = 0;  // By the last statement.
  };

  // Throws an Error for a wrong user, password or database.
  MysqlConnection(const Url& url, Instant deadline);

  // Runs statements that are separated by semicolons, up to the first that fails. After a failure
  // the connection is not reusable; closing it rolls back.
  Result Run(const std::string& statements, Instant deadline);

  // Makes the pool close this connection when it is returned.
  void MarkNotReusable() { reusable_ = false; }

  [[nodiscard]] const std::string& server_description() const { return server_description_; }
  [[nodiscard]] int fd() const;
  [[nodiscard]] bool reusable() const { return reusable_; }

 private:
  template <typename Value, typename Start, typename... Args>
  Value RunNonBlocking(Start start, int (*resume)(Value*, st_mysql*, int), Instant deadline,
                       Args... args);
  [[noreturn]] void ThrowLastError() const;

  const std::string server_description_;
  const std::unique_ptr<st_mysql, void (*)(st_mysql*)> session_;
  bool reusable_ = true;
  bool timed_out_ = false;
};

// Returns a hexadecimal SQL literal, which is valid in any character set and SQL mode.
std::string ToSqlLiteral(std::string_view bytes);

}  // namespace lockstep::cache::internal
