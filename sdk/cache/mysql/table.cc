#include "sdk/cache/mysql/table.h"

#include "common/base/text.h"
#include "sdk/cache/core/entry.h"

namespace lockstep::cache::internal {
namespace {

constexpr std::string_view kTableComment = "lockstep rows, format 1";
constexpr size_t kIdKeyBytes = kMaxKeyBytes + 1;

std::string BuildIdKeyExpression() {
  return fmt::format("RPAD('lockstep table id', {}, '.')", kIdKeyBytes);
}

// A value that information_schema must report for the table.
struct SchemaRule {
  std::string_view property;
  std::string expected;
  std::string_view expression;
  std::string_view view;
  std::string_view condition = "TRUE";
};

// Other engines have no row locks. Another column type or unique key may treat two keys as equal,
// or change a value's bytes.
std::vector<SchemaRule> GetSchemaRules() {
  return {{"engine", "InnoDB", "engine", "tables"},
          {"comment", std::string(kTableComment), "table_comment", "tables"},
          {"type of k", fmt::format("varbinary({})", kIdKeyBytes), "column_type", "columns",
           "column_name = 'k'"},
          {"type of v", "mediumblob", "column_type", "columns", "column_name = 'v'"},
          {"unique keys", "k",
           "GROUP_CONCAT(column_name, IF(sub_part IS NULL, '', ' in part') ORDER BY column_name)",
           "statistics", "non_unique = 0"}};
}

void CheckSchema(MysqlConnection& connection, const StoreOptions& options, Instant deadline) {
  const std::vector<SchemaRule> rules = GetSchemaRules();
  std::vector<std::string> queries;
  queries.reserve(rules.size());
  for (const SchemaRule& rule : rules) {
    queries.push_back(
        fmt::format("SELECT {} FROM information_schema.{} "
                    "WHERE table_schema = DATABASE() AND table_name = '{}' AND {}",
                    rule.expression, rule.view, options.table, rule.condition));
  }
  const auto run_queries = [&] {
    return connection.Run(Join(queries, "; "), deadline).first_cells;
  };
  std::vector<Row> actual_values = run_queries();
  if (!actual_values.front() && options.create_table) {
    connection.Run(fmt::format("CREATE TABLE IF NOT EXISTS `{}` (k VARBINARY({}) PRIMARY KEY, "
                               "v MEDIUMBLOB NOT NULL) ENGINE = InnoDB COMMENT = '{}'",
                               options.table, kIdKeyBytes, kTableComment),
                   deadline);
    actual_values = run_queries();
  }
  if (!actual_values.front())
    ThrowInvalidInput("{} has no table {}", connection.server_description(), options.table);
  for (size_t i = 0; i < rules.size(); ++i) {
    if (actual_values.at(i) == rules[i].expected) continue;
    ThrowInvalidInput("{}: table {}: the {} must be {}, not {}", connection.server_description(),
                      options.table, rules[i].property, Quote(rules[i].expected),
                      Quote(actual_values[i].value_or("")));
  }
}

}  // namespace

std::string BuildTableIdQuery(const std::string& table) {
  return fmt::format(
      "SELECT v FROM `{}` WHERE k = {} AND COLLATION(k) = 'binary' "
      "AND COLLATION(v) = 'binary'",
      table, BuildIdKeyExpression());
}

TableId ParseTableId(const std::string& cell) {
  TableId id;
  if (cell.size() != id.size())
    ThrowCacheFailure(Fault::kDamaged, "the table's id is not {} bytes", id.size());
  cell.copy(id.data(), id.size());
  return id;
}

TableId EnsureTable(MysqlConnection& connection, const StoreOptions& options, Instant deadline) {
  CheckSchema(connection, options, deadline);
  const std::string id_query = BuildTableIdQuery(options.table);
  Row id = connection.Run(id_query, deadline).first_cells.back();
  if (!id) {
    const Id random_id = GenerateId();
    const std::string insert_statement =
        fmt::format("INSERT IGNORE INTO `{}` (k, v) VALUES ({}, {}); ", options.table,
                    BuildIdKeyExpression(), ToSqlLiteral({random_id.data(), random_id.size()}));
    id = connection.Run(insert_statement + id_query, deadline).first_cells.back();
  }
  if (!id)
    ThrowCacheFailure(Fault::kUnavailable, "{}: table {} has no id row after inserting one",
                      connection.server_description(), options.table);
  return ParseTableId(*id);
}

}  // namespace lockstep::cache::internal
