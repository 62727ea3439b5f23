#include "sdk/cache/mysql/connection.h"

#include <mysql.h>
#include <mysqld_error.h>
#include <poll.h>
#include <sys/socket.h>

#include <new>

#include "sdk/cache/net/socket.h"

namespace lockstep::cache::internal {
namespace {

MYSQL* CreateSession() {
  // Otherwise mysql_init initializes the library, which is not thread-safe.
  static const int init_status = mysql_library_init(0, nullptr, nullptr);
  MYSQL* const session = init_status == 0 ? mysql_init(nullptr) : nullptr;
  if (!session) throw std::bad_alloc();
  return session;
}

}  // namespace

// Runs a *_start and *_cont pair of the non-blocking client API to completion.
template <typename Value, typename Start, typename... Args>
Value MysqlConnection::RunNonBlocking(Start start, int (*resume)(Value*, MYSQL*, int),
                                      Instant deadline, Args... args) {
  Value value{};
  for (int wait_flags = start(&value, session_.get(), args...); wait_flags != 0;) {
    const int events =
        (wait_flags & MYSQL_WAIT_READ ? POLLIN : 0) | (wait_flags & MYSQL_WAIT_WRITE ? POLLOUT : 0);
    timed_out_ = AwaitEvents(fd(), events, deadline) == 0;
    if (timed_out_) ::shutdown(fd(), SHUT_RDWR);
    const int ready_flags = timed_out_ ? MYSQL_WAIT_TIMEOUT : wait_flags & ~MYSQL_WAIT_TIMEOUT;
    wait_flags = resume(&value, session_.get(), ready_flags);
  }
  return value;
}

MysqlConnection::MysqlConnection(const Url& url, Instant deadline)
    : server_description_("MySQL at " + url.address.ToString()),
      session_(CreateSession(), mysql_close) {
  const unsigned protocol = MYSQL_PROTOCOL_TCP;
  const unsigned local_infile_enabled = 0;
  mysql_options(session_.get(), MYSQL_OPT_NONBLOCK, nullptr);
  mysql_options(session_.get(), MYSQL_OPT_PROTOCOL, &protocol);
  mysql_options(session_.get(), MYSQL_OPT_LOCAL_INFILE, &local_infile_enabled);
  if (!RunNonBlocking(mysql_real_connect_start, mysql_real_connect_cont, deadline,
                      url.address.host.c_str(), url.user.c_str(), url.password.c_str(),
                      url.path.c_str(), url.address.port, nullptr, CLIENT_MULTI_STATEMENTS)) {
    ThrowLastError();
  }
}

MysqlConnection::Result MysqlConnection::Run(const std::string& statements, Instant deadline) {
  MYSQL* const session = session_.get();
  reusable_ = false;
  int status = RunNonBlocking(mysql_real_query_start, mysql_real_query_cont, deadline,
                              statements.data(), statements.size());
  Result result;
  while (status == 0) {
    const std::unique_ptr<MYSQL_RES, decltype(&mysql_free_result)> rows(
        RunNonBlocking(mysql_store_result_start, mysql_store_result_cont, deadline),
        mysql_free_result);
    if (!rows && mysql_field_count(session) != 0) break;
    Row& cell = result.first_cells.emplace_back();
    if (MYSQL_ROW row = rows ? mysql_fetch_row(rows.get()) : nullptr; row && row[0]) {
      cell.emplace(row[0], mysql_fetch_lengths(rows.get())[0]);
    }
    if (!mysql_more_results(session)) {
      result.affected_row_count = mysql_affected_rows(session);
      reusable_ = !timed_out_;
      return result;
    }
    status = RunNonBlocking(mysql_next_result_start, mysql_next_result_cont, deadline);
  }
  ThrowLastError();
}

int MysqlConnection::fd() const { return mysql_get_socket(session_.get()); }

void MysqlConnection::ThrowLastError() const {
  const std::string message =
      fmt::format("{}: {}", server_description_,
                  timed_out_ ? "no answer in time" : mysql_error(session_.get()));
  switch (mysql_errno(session_.get())) {
    case ER_LOCK_DEADLOCK:
    case ER_LOCK_WAIT_TIMEOUT:
      throw LockConflictFailure(Fault::kBusy, message);
    case ER_ACCESS_DENIED_ERROR:
    case ER_DBACCESS_DENIED_ERROR:
    case ER_TABLEACCESS_DENIED_ERROR:
    case ER_BAD_DB_ERROR:
      ThrowInvalidInput("{}", message);
    default:
      throw Failure(Fault::kUnavailable, message);
  }
}

std::string ToSqlLiteral(std::string_view bytes) {
  std::string digits(2 * bytes.size() + 1, '\0');
  digits.resize(mysql_hex_string(digits.data(), bytes.data(), bytes.size()));
  return "X'" + digits + "'";
}

}  // namespace lockstep::cache::internal
