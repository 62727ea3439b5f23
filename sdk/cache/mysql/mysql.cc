#include "sdk/cache/mysql/mysql.h"

#include "sdk/cache/mysql/connection.h"
#include "sdk/cache/mysql/table.h"
#include "sdk/cache/net/pool.h"

namespace lockstep::cache {
namespace {

using Connection = internal::MysqlConnection;
using PooledConnection = internal::Pool<Connection>::PooledConnection;
using internal::ToSqlLiteral;

// An Aurora reader sets only innodb_read_only.
constexpr const char* kReadOnlyCheckSuffix = "; SELECT IF(@@innodb_read_only, 'ON', @@read_only)";

// Runs `statements` and returns the first cell of each. Throws if the server is then read-only.
std::vector<Row> RunAndRequirePrimary(Connection& connection, const std::string& statements,
                                      Instant deadline) {
  std::vector<Row> first_cells =
      connection.Run(statements + kReadOnlyCheckSuffix, deadline).first_cells;
  if (first_cells.back() != "0" && first_cells.back() != "OFF") {
    connection.MarkNotReusable();  // A new connection may reach the new primary.
    ThrowCacheFailure(Fault::kUnavailable, "{} is read-only, so it is not the primary",
                      connection.server_description());
  }
  return first_cells;
}

class Transaction : public PreparedWrite {
 public:
  explicit Transaction(PooledConnection connection) : connection_(std::move(connection)) {}

  ~Transaction() override {
    if (ended_ || !connection_->reusable()) return;
    try {
      EndTransaction("ROLLBACK", Clock::now() + std::chrono::seconds(1));
    } catch (const std::exception&) {
      // The connection is closed instead, which also rolls back.
    }
  }

  Connection::Result Run(const std::string& statements, Instant deadline) {
    return connection_->Run(statements, deadline);
  }

  bool Commit(Instant deadline) override {
    EndTransaction("COMMIT", deadline);
    return true;
  }

 private:
  void EndTransaction(std::string_view statement, Instant deadline) {
    ended_ = true;
    Run(fmt::format("{} AND NO CHAIN NO RELEASE; SET SESSION wait_timeout = DEFAULT", statement),
        deadline);
  }

  const PooledConnection connection_;
  bool ended_ = false;
};

class MysqlStore : public Store {
 public:
  MysqlStore(internal::Url url, const StoreOptions& options)
      : url_(std::move(url)),
        options_(internal::ValidateSettings(options)),
        pool_("MySQL at " + url_.address.ToString(), options.max_connections,
              [this](Instant deadline) { return Connect(deadline); }) {}

  [[nodiscard]] std::string name() const override {
    return fmt::format("mysql/{}/{}", url_.path, options_.table);
  }

  TableId Identify(Instant deadline) override {
    return internal::EnsureTable(*pool_.Borrow(deadline), options_, deadline);
  }

  Loaded Load(std::string_view key, Mode mode, Instant deadline) override {
    const std::string query = fmt::format("{}; {}{}", table_id_query_, BuildSelect(key),
                                          mode == Mode::kStrong ? " LOCK IN SHARE MODE" : "");
    const PooledConnection connection = pool_.Borrow(deadline);
    for (;;) {
      // A switchover leaves pooled connections open, to what is then a replica that may lag.
      std::vector<Row> first_cells = RunAndRequirePrimary(*connection, query, deadline);
      if (const Row& table_id = first_cells.at(0)) {
        return {.row = std::move(first_cells.at(1)), .table = internal::ParseTableId(*table_id)};
      }
      internal::EnsureTable(*connection, options_, deadline);
    }
  }

  std::unique_ptr<PreparedWrite> Prepare(std::string_view key, const Edit& edit,
                                         Instant deadline) override {
    auto transaction = std::make_unique<Transaction>(pool_.Borrow(deadline));
    // wait_timeout makes the server close a stalled session, which releases its row lock.
    std::string begin_statements =
        fmt::format("SET SESSION wait_timeout = {}; BEGIN; ", options_.stall_timeout.count());
    try {
      Row current_row;
      if (edit.reads_row) {
        // FOR UPDATE alone would not block other writers of an absent row.
        const std::string lock_statement =
            std::exchange(begin_statements, "") + BuildUpsert(key, "", "k = k");
        if (transaction->Run(lock_statement, deadline).affected_row_count == 0) {
          current_row =
              transaction->Run(BuildSelect(key) + " FOR UPDATE", deadline).first_cells.back();
        }
      }
      const Row new_row = edit.change(current_row);
      const std::string write_statement =
          new_row ? BuildUpsert(key, *new_row, "v = VALUES(v)") : BuildDelete(key);
      if (transaction->Run(begin_statements + write_statement + "; " + table_id_query_, deadline)
              .first_cells.back()) {
        return transaction;
      }
    } catch (const internal::LockConflictFailure&) {
      return nullptr;
    }
    // The table has changed since this connection checked it.
    transaction.reset();
    Identify(deadline);
    return nullptr;
  }

 private:
  [[nodiscard]] std::string BuildSelect(std::string_view key) const {
    return fmt::format("SELECT v FROM `{}` WHERE k = {}", options_.table, ToSqlLiteral(key));
  }

  [[nodiscard]] std::string BuildDelete(std::string_view key) const {
    return fmt::format("DELETE FROM `{}` WHERE k = {}", options_.table, ToSqlLiteral(key));
  }

  [[nodiscard]] std::string BuildUpsert(std::string_view key, std::string_view value,
                                        std::string_view on_duplicate) const {
    return fmt::format("INSERT INTO `{}` (k, v) VALUES ({}, {}) ON DUPLICATE KEY UPDATE {}",
                       options_.table, ToSqlLiteral(key), ToSqlLiteral(value), on_duplicate);
  }

  [[nodiscard]] std::unique_ptr<Connection> Connect(Instant deadline) const {
    auto connection = std::make_unique<Connection>(url_, deadline);
    RunAndRequirePrimary(*connection,
                         "SET SESSION autocommit = 1, sql_mode = 'STRICT_ALL_TABLES'; "
                         "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ",
                         deadline);
    internal::EnsureTable(*connection, options_, deadline);
    return connection;
  }

  const internal::Url url_;
  const StoreOptions options_;
  const std::string table_id_query_ = internal::BuildTableIdQuery(options_.table);
  internal::Pool<Connection> pool_;
};

}  // namespace

std::shared_ptr<Store> OpenMysql(const std::string& url, const StoreOptions& options) {
  internal::Url parsed_url = internal::ParseUrl(url, 3306);
  if (parsed_url.user.empty() || parsed_url.path.empty() || !parsed_url.seeds.empty()) {
    ThrowInvalidInput("a MySQL URL has the form mysql://USER[:PASSWORD]@HOST[:PORT]/DATABASE");
  }
  return std::make_shared<MysqlStore>(std::move(parsed_url), options);
}

}  // namespace lockstep::cache
